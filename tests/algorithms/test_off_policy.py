"""SAC and DQN: their maths, and all that works with them in a local run."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Bandit, Spot, TakeTurns, Toy, column, command, saved_arrays, timeless, train

import paceline
from paceline import PacelineError
from paceline.algorithms.dqn import Dqn, DqnLoss
from paceline.data.storage import read_tree

SMALL = {"hidden": (24, 24), "learning_starts": 64, "minibatch_size": 32}
TASKS = {"sac": "Pendulum-v1", "dqn": lambda: gymnasium.make("CartPole-v1")}
BOTH = pytest.mark.parametrize("algo", TASKS)


def small(algo, env=None, **options):
    return train(env or TASKS[algo], algo=algo, **SMALL | options)


def learner_state(run):
    latest = max((run.path / "checkpoints").iterdir())
    return read_tree(latest, "checkpoint")["learners"]["agent"]["engine"]


class Wander(Toy):
    """Random observations, rewards, endings and masks, so that every term of a loss matters."""

    observation_space = Box(-np.inf, np.inf, (3,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.length, self.truncates = self.np_random.integers(2, 9), self.np_random.random() < 0.5
        return super().reset()

    def observe(self):
        return self.np_random.normal(5, 3, 3).astype(np.float32)

    def info(self):
        mask = self.np_random.random(5) < 0.6
        mask[[self.np_random.integers(3), 3 + self.np_random.integers(2)]] = True
        return {"action_mask": mask} if isinstance(self.action_space, MultiDiscrete) else {}

    def pay(self, action):
        return self.np_random.normal() + float(np.sum(action))


SPACES = {"sac": Box(-1, 3, (2,)), "dqn": MultiDiscrete([3, 2])}


@BOTH
@pytest.mark.parametrize(("activation", "minibatch_size"), [("relu", 7), ("tanh", 300)])
def test_the_fused_gradient_is_pytorchs(algo, activation, minibatch_size, monkeypatch):
    """After one step, Adam's first moment is a tenth of the gradient."""
    if activation == "tanh":  # with the large-margin loss of a warm start

        def held_loss(_, learner, hold, random):
            return DqnLoss(learner.spec.actions.branches, hold.actions, 0.5, 0.3)

        monkeypatch.setattr(Dqn, "loss", held_loss)
    options = {"steps": 64, "learning_starts": 63, "updates_per_step": 1, "n_step": 2}
    options |= {"activation": activation, "minibatch_size": minibatch_size, "max_grad_norm": None}
    runs = [
        small(algo, lambda: Wander(SPACES[algo]), engine=e, **options) for e in ("fused", "torch")
    ]
    assert column(runs[0], "GradSteps") == [1]
    fused, torch = (learner_state(run)["first_moments"] for run in runs)
    assert np.count_nonzero(fused) > len(fused) / 4
    np.testing.assert_allclose(fused, torch, rtol=2e-3, atol=1e-5 * np.abs(torch).max())
    for name in ("LossV", "AverageVVals", "GradNorm", "LossPi", "Entropy"):
        assert column(runs[0], name) == pytest.approx(column(runs[1], name), rel=1e-3, nan_ok=True)


@BOTH
def test_both_engines_take_the_same_steps_and_move_their_targets_alike(algo):
    options = {"steps": 64, "learning_starts": 34, "activation": "tanh", "tau": 0.1}
    runs = [
        small(algo, lambda: Wander(SPACES[algo]), engine=e, **options) for e in ("fused", "torch")
    ]
    fused, torch = map(learner_state, runs)
    assert np.abs(fused["targets"] - fused["parameters"]).max() > 1e-3
    np.testing.assert_allclose(fused["parameters"], torch["parameters"], atol=2e-4)
    np.testing.assert_allclose(fused["targets"], torch["targets"], atol=2e-4)


@BOTH
def test_neither_threads_nor_actors_change_the_weights(algo):
    ways = [{"threads": 1}, {"threads": 2}, {"threads": 5, "actors": 2}]
    first, *others = (saved_arrays(small(algo, minibatch_size=300, **way)) for way in ways)
    assert others == [first, first]


@pytest.mark.parametrize(("truncates", "value"), [(False, 3.0), (True, 6.0)])
def test_a_value_goes_on_past_a_time_limit_only(truncates, value):
    class Still(Toy):
        def observe(self):
            return np.zeros(1, np.float32)

        def pay(self, action):
            return 3.0

    run = small("dqn", lambda: Still(1, truncates), gamma=0.5, tau=0.1, steps=2000, lr=3e-3)
    assert run.policy.value([0]) == pytest.approx(value, rel=0.05)


class Trap(Toy):
    """From state 0, one step leads to state 1, where action 1 pays 10. But an episode that is cut
    off in state 1 may not take it there, so state 0 is worth only what action 0 pays next."""

    def __init__(self):
        super().__init__(length=1)

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.start = self.np_random.integers(2)
        self.truncates = not self.start
        return super().reset()

    def observe(self):
        return np.array([self.start or self.t], np.float32)

    def info(self):
        return {"action_mask": np.array([1, not self.t], np.int8)}

    def pay(self, action):
        return self.start * (1.0 + 9 * action)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_target_respects_the_mask_of_a_final_observation(mode):
    env = (lambda: SyncVectorEnv([Trap] * 4, autoreset_mode=mode)) if mode else Trap
    policy = small("dqn", env, gamma=1, epsilon=1, tau=0.1, steps=2500, lr=3e-3).policy
    assert [policy.value([1]), policy.value([0])] == pytest.approx([10, 1], abs=0.5)


def test_dqn_explores_only_legal_actions():
    run = small("dqn", TakeTurns, epsilon=0.5)  # which asserts it
    assert run.policy.probabilities([0], mask=[0, 1, 1]).tolist() in (
        [0, 0.75, 0.25],
        [0, 0.25, 0.75],
    )


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_sac_finds_the_best_action_whatever_the_unit_of_reward(unit):
    def make():
        space = Dict(a=Box(0, 10, (1,)), b=Box(-1, 1, (1,)))
        return Bandit(
            space, lambda act: -unit * (abs(act["a"][0] - 7) / 5 + abs(act["b"][0] + 0.5))
        )

    action = small("sac", make, steps=3000, lr=3e-3).policy.act([0])
    assert [action["a"][0] / 5, action["b"][0]] == pytest.approx([1.4, -0.5], abs=0.15)


class Corridor(Toy):
    """Eight steps along a line, each with a cost for its effort. Only the last step pays, by how
    near the walker is to 1. So without bootstrapping, the best early action is to stand still."""

    observation_space, action_space = Box(-9, 9, (2,)), Box(-1, 1, (1,))

    def __init__(self):
        super().__init__(length=8)

    def observe(self):
        if not self.t:
            self.position = 0.0
        return np.float32([self.position, self.t / 8])

    def pay(self, action):
        self.position += float(action[0]) / 4
        arrival = 1 - abs(self.position - 1) if self.t == 7 else 0.0
        return arrival - 0.02 * float(action[0]) ** 2


def test_sac_learns_a_task_of_many_steps_from_scratch():
    """The best return is 0.96. The first step has that value only if targets bootstrap."""
    policy = small("sac", Corridor, steps=3000, lr=3e-3, tau=0.05, gamma=1).policy
    assert paceline.evaluate(policy, Corridor, 1).mean_return > 0.85
    assert policy.value([0, 0]) == pytest.approx(0.96, abs=0.2)


@pytest.mark.parametrize("model", [{"model": "cnn"}, {"filters": (4,)}], ids=["cnn", "grid"])
def test_dqn_learns_from_images(model):
    run = small("dqn", Spot, steps=800, lr=1e-3, **model)
    assert paceline.evaluate(run.policy, Spot, 20).mean_return == 1


@BOTH
@pytest.mark.parametrize(
    ("engine", "buffer_size"), [("fused", 100_000), ("fused", 90), ("torch", 200)]
)
def test_a_resumed_run_ends_as_an_unbroken_one(algo, engine, buffer_size):
    options = {"steps": 320, "engine": engine, "buffer_size": buffer_size, "updates_per_step": 0.3}
    whole = small(algo, **options)
    stopped = small(algo, callback=lambda row: row["Epoch"] < 3, **options)
    resumed = paceline.resume(stopped.path, env=TASKS[algo], quiet=True)
    assert saved_arrays(resumed) == saved_arrays(whole)
    assert timeless(resumed) == timeless(whole)


def wide():
    return Bandit(Discrete(2), float, Box(-1, 1, (1000,)))


def test_a_checkpoint_writes_only_new_steps_and_old_files_go():
    written, options = {}, {"checkpoint_every": 0, "keep_checkpoints": 2, "buffer_size": 400}

    def note(row):
        for file in Path("run/replay").glob("*"):
            assert written.setdefault(file.name, file.stat().st_mtime_ns) == file.stat().st_mtime_ns

    small("dqn", wide, steps=1600, out="run", callback=note, **options)
    assert len(written) > 40
    assert sum(f.stat().st_size for f in Path("run/replay").iterdir()) < 1.4 * 400 * 4000
    stopped = small("dqn", wide, steps=1600, callback=lambda row: row["Epoch"] < 13, **options)
    assert saved_arrays(paceline.resume(stopped.path, env=wide, quiet=True)) == saved_arrays("run")


def test_a_damaged_or_lost_part_of_the_buffer_is_named_and_the_run_goes_on(capsys):
    run = small("dqn", wide, steps=256, buffer_size=1000)
    first, *_ = sorted((run.path / "replay").iterdir())
    first.write_bytes(first.read_bytes()[:-9])
    assert paceline.resume(run.path, env=wide, steps=320).history[-1]["ReplaySize"] == 320 - 32
    assert first.name in capsys.readouterr().err
    shutil.rmtree(run.path / "replay")
    assert paceline.resume(run.path, env=wide, steps=384).history[-1]["TotalEnvInteracts"] == 384


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("CartPole-v1", {"algo": "sac"}, "needs continuous.* dqn, ppo"),
        ("Pendulum-v1", {"algo": "dqn"}, "needs discrete.* sac, ppo"),
        (lambda: Bandit(Box(-np.inf, np.inf, (1,))), {"algo": "sac"}, "finite.*choose from ppo"),
        ("Pendulum-v1", {"algo": "sac", "clip": 0.1, "epochs": 10}, "no use for clip, epochs"),
        ("CartPole-v1", {"algo": "dqn", "target_entropy": 1}, "no use for target_entropy"),
        ("CartPole-v1", {"buffer_size": 10}, "ppo has no use for buffer_size"),
        ("CartPole-v1", {"algo": "dqn", "model": "lstm"}, "recurrent"),
        ("CartPole-v1", {"algo": "dqn", "learners": 2}, "only one learner"),
        ("CartPole-v1", {"algo": "dqn", "minibatch_size": None}, "cannot be none"),
        ("CartPole-v1", {"algo": "dqn", "buffer_size": 10**13}, "GiB of memory.*buffer_size"),
        ("CartPole-v1", {"algo": "dqn", "replay_from": "nowhere"}, "nowhere"),
    ],
)
def test_what_does_not_apply_is_refused_before_anything_is_written(env, options, words):
    with pytest.raises(PacelineError, match=words):
        train(env, **options)
    assert not Path("runs").exists()


def test_the_trainer_can_change_how_often_it_learns():
    sizes = {"num_envs": 4, "rollout_len": 16, "steps": 256, "quiet": True}
    with paceline.Trainer("Pendulum-v1", algo="sac", **sizes | SMALL) as trainer:
        for row in trainer:
            trainer.set(updates_per_step=0.25 * row["Epoch"])
        with pytest.raises(PacelineError, match="cannot change clip"):
            trainer.set(clip=0.1)
    assert column(trainer.run, "GradSteps") == [0, 16, 48, 96]


def test_evaluation_during_training_plays_the_current_policy():
    def make():
        return Bandit(Box(-1, 1, (1,)), lambda action: -((action[0] - 0.3) ** 2), Box(0, 0, (1,)))

    run = small("sac", make, eval_every=128, eval_episodes=20)
    earlier, last = (run.history[row]["AverageTestEpRet"] for row in (1, -1))
    assert abs(earlier - last) > 0.005
    assert last == pytest.approx(make().pay(run.policy.act([0])), rel=1e-4)


@BOTH
def test_a_compiled_environment_trains_and_the_policy_exports_and_reports(algo):
    env = {"sac": "paceline/Pendulum-v1", "dqn": "paceline/CartPole-v1"}[algo]
    run = small(algo, env, steps=1024)
    run.policy.export_onnx("policy.onnx")
    seen = np.random.default_rng(0).normal(0, 0.2, (20, 3 + (algo == "dqn"))).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": seen})
    assert len(np.unique(actions)) > 1
    np.testing.assert_allclose(actions, paceline.load(run.path).act_batch(seen), atol=1e-5)
    assert command("report", run.path, "--out", "page.html").returncode == 0
    assert {"sac": "Alpha", "dqn": "Epsilon"}[algo] in Path("page.html").read_text()


def test_a_copied_rule_stays_good_under_dqn():
    def lean(obs):
        return int(obs[2] + obs[3] > 0)

    copy = paceline.imitate(lean, "CartPole-v1", algo="dqn", steps=5000, quiet=True)
    run = train("CartPole-v1", algo="dqn", init_from=copy.path, steps=3000)
    assert run.history[-1]["GradSteps"] > 2000
    assert paceline.evaluate(run.policy, "CartPole-v1", 5).mean_return > 200


def test_init_from_across_families_names_the_way_and_that_way_works():
    ppo = paceline.imitate(lambda obs: [obs[1]], "Pendulum-v1", steps=1000, quiet=True)
    with pytest.raises(PacelineError, match=r"imitate\(policy, env, algo='sac'\)"):
        train("Pendulum-v1", algo="sac", init_from=ppo.path)
    copy = paceline.imitate(ppo.policy, "Pendulum-v1", algo="sac", steps=1000, quiet=True)
    policy = train("Pendulum-v1", algo="sac", init_from=copy.path, minibatch_size=32).policy
    assert policy.act([-0.8, 0.6, 0])[0] == pytest.approx(0.6, abs=0.25)
