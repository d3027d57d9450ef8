"""Starting from a policy, and copying a teacher."""

import math
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from crowds import Scripted
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from toys import LINE, Bandit, Drift, Recall, Spot, TakeTurns, Toy, column, saved_arrays, train

import paceline
from paceline import PacelineError, Trainer
from paceline.cli import main

OBS = np.array([103, 2], np.float32)
QUICK = {"quiet": True, "steps": 20_000}


def balance(obs):
    return int(obs[2] + 0.5 * obs[3] + 0.02 * obs[0] + 0.1 * obs[1] > 0)


@pytest.mark.parametrize("form", ["folder", "file", "policy"])
def test_a_run_begins_as_the_policy_that_it_starts_from(form):
    old = train(Drift, hidden=(8, 4), activation="relu")
    start = {"folder": old.path, "file": f"{old.path}/policy.safetensors", "policy": old.policy}[
        form
    ]
    with Trainer(Drift, init_from=start, out="new", quiet=True) as trainer:
        assert trainer.policy.act(OBS)["push"] == pytest.approx(old.policy.act(OBS)["push"])
        assert trainer.policy.value(OBS) == pytest.approx(old.policy.value(OBS), rel=1e-5)
    origin = "init.safetensors" if form == "policy" else str(Path(start).absolute())
    assert f'init_from = "{origin}"' in Path("new/config.toml").read_text()
    assert saved_arrays(old) == saved_arrays(SimpleNamespace(path="new"))


def test_a_warm_start_resumes_exactly_without_its_source():
    old = train(Drift)
    unbroken = train(Drift, init_from=old.path, steps=1280)
    stopped = train(Drift, init_from=old.path, steps=1280, callback=lambda row: row["Epoch"] < 4)
    old.path.rename("gone")
    assert saved_arrays(paceline.resume(stopped.path, env=Drift)) == saved_arrays(unbroken)
    assert column(unbroken, "StopIter")[:3] == [0, 0, 10]


@pytest.mark.parametrize("model", ["cnn", "grid"])
def test_images_keep_their_scale_in_a_warm_start(model):
    old = train(Spot, model=model, hidden=8)
    image = Spot().reset()[0]
    with Trainer(Spot, init_from=old.policy, quiet=True) as trainer:
        assert trainer.policy.probabilities(image) == pytest.approx(old.policy.probabilities(image))


def test_a_policy_that_does_not_fit_is_refused_with_both_sides():
    old = train(Drift).path
    with pytest.raises(PacelineError, match=r"trained on Box\(-inf, inf, \(2,\).*has Box.*\(1,\)"):
        train(Toy, init_from=old)
    with pytest.raises(PacelineError, match=r"hidden \(64, 64\), and this run \(8,\)"):
        train(Drift, init_from=old, hidden=8)
    with pytest.raises(PacelineError, match="no policy at"):
        train(Drift, init_from="nowhere")


def test_an_option_that_had_no_effect_on_the_policy_may_be_given_again():
    def make():
        return Bandit(Discrete(2), observation_space=Discrete(3))

    old = train(make, normalize_obs=False)
    assert len(train(make, init_from=old.path, normalize_obs=False).history) == 4


def test_a_narrow_policy_explores_again_only_where_the_task_has_changed():
    def aiming(target):
        return lambda: Bandit(Box(-1, 1, (1,)), lambda action: 1 - abs(action[0] - target))

    old = train(aiming(0.2), log_std_init=-2, steps=2000).policy

    def entropy(target, **options):
        return train(aiming(target), init_from=old, steps=128, **options).history[1]["Entropy"]

    assert entropy(0.2) < -0.4
    assert entropy(0.9) > 0.7
    assert entropy(0.9, log_std_init=-2) < -0.4


def test_a_central_critic_starts_anew_beside_the_old_actor():
    def make():
        return Scripted({"a_0": [(0, 3)], "a_1": [(0, 3)]})

    old = train(make).policy
    new = train(make, algo="mappo", init_from=old, steps=1).policy
    assert new.probabilities([0, 1]) == pytest.approx(old.probabilities([0, 1]), abs=1e-4)
    with pytest.raises(PacelineError, match="global state"):
        new.value([0, 1])


@pytest.mark.parametrize(("old", "new"), [("ippo", "mappo"), ("mappo", "ippo")])
def test_a_model_with_shared_layers_is_refused_a_critic_with_other_inputs(old, new):
    def make():
        return Scripted({"a_0": [(0, 3)], "a_1": [(0, 3)]})

    policy = train(make, algo=old, model="lstm", steps=1).policy
    with pytest.raises(PacelineError, match="global state of size"):
        train(make, algo=new, init_from=policy, steps=1)


def test_dagger_copies_a_rule_and_ppo_does_not_wreck_the_copy():
    copy = paceline.imitate(balance, "CartPole-v1", steps=4000, quiet=True)
    assert paceline.evaluate(copy.policy, "CartPole-v1", 5).mean_return == 500
    assert copy.history[-1]["HeldOutLoss"] < 0.3
    with pytest.raises(PacelineError, match="init_from"):
        copy.policy.value(np.zeros(4))
    with pytest.raises(PacelineError, match="init_from"):
        paceline.resume(copy.path)
    tuned = paceline.train("CartPole-v1", init_from=copy.path, steps=30_000, quiet=True)
    assert np.nanmin(column(tuned, "AverageEpRet")) > 400


def test_every_kind_of_action_is_cloned_from_pairs():
    space = Dict(
        box=Box(10, 20, (2,)),
        count=Box(0, 5, (1,), int),
        one=Discrete(3, start=-1),
        many=MultiDiscrete([2, 3]),
        bits=MultiBinary(2),
    )

    def teacher(x):
        high = int(x > 0)
        box = [15 + 4 * x, 11]
        return {
            "box": box,
            "count": [4 * high],
            "one": 2 * high - 1,
            "many": [high, 2],
            "bits": [1, high],
        }

    pairs = (([x], teacher(x)) for x in np.random.default_rng(0).uniform(-1, 1, 500))
    run = paceline.imitate(
        pairs, observation_space=LINE, action_space=space, quiet=True, steps=50_000
    )
    for x in (-0.7, 0.6):
        for key, value in run.policy.act([x]).items():
            assert value == pytest.approx(teacher(x)[key], abs=0.4)
    assert run.history[-1]["HeldOutLoss"] < run.history[0]["HeldOutLoss"]


def test_a_teacher_is_given_masks_and_must_keep_to_them():
    run = paceline.imitate(lambda obs, mask: mask.argmax(), TakeTurns, steps=100, quiet=True)
    assert paceline.evaluate(run.policy, TakeTurns, 2).mean_return == 5
    with pytest.raises(PacelineError, match="chose 0, which the mask forbids"):
        paceline.imitate(lambda obs: 0, TakeTurns, steps=100, quiet=True)


class Remembers:
    def reset(self):
        self.cue = None

    def __call__(self, obs, mask):
        self.cue = int(obs[0] > 0) if self.cue is None else self.cue
        return 2 if mask[2] else self.cue


def test_a_teacher_with_a_memory_is_copied_into_an_lstm():
    options = {"model": "lstm", "hidden": 16, "quiet": True, "lr": 0.02}
    run = paceline.imitate(Remembers(), Recall, steps=2000, epochs=6, **options)
    assert paceline.evaluate(run.policy, Recall, 30).mean_return == 1

    def pairs():
        env, teacher = Recall(), Remembers()
        for seed in range(100):
            (obs, info), over = env.reset(seed=seed), teacher.reset()
            while not over:
                action = teacher(obs, info["action_mask"])
                yield obs, action, info["action_mask"]
                obs, _, over, _, info = env.step(action)
            yield None

    run = paceline.imitate(pairs(), Recall, steps=12_000, **options)
    assert paceline.evaluate(run.policy, Recall, 30).mean_return == 1


def test_a_servers_recorded_episodes_are_cloned():
    spaces = (Box(-1, 1, (1,)), Discrete(2))
    pairs = [([x], int(x > 0)) for x in np.linspace(-1, 1, 200)]
    keys = dict(zip(("observation_space", "action_space"), spaces, strict=True))
    teacher = paceline.imitate(pairs, **keys, **QUICK)
    options = {"address": "127.0.0.1:0", "record": True, "out": "live", "quiet": True}
    with (
        paceline.Server(*spaces, init_from=teacher.path, **options) as server,
        paceline.Agent(server.address) as agent,
    ):
        for obs, _ in pairs:
            episode = agent.episode()
            episode.act(obs)
            episode.end()
    assert paceline.imitate("live", **QUICK).policy.act_batch([[-0.5], [0.5]]) == [0, 1]


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        ([], "no examples"),
        ([([0.0], 0), ([0.0], 2)], r"Example 1.*action 2 does not fit"),
        ([([math.nan], 0)], r"Example 0.*holds nan"),
        ([([0.0], 0, [0, 1])], "mask forbids its action"),
        ([[0.0]], r"should be \(observation, action\)"),
    ],
)
def test_a_bad_example_is_named_before_anything_is_written(pairs, words, tmp_path):
    with pytest.raises(PacelineError, match=words):
        paceline.imitate(pairs, observation_space=LINE, action_space=Discrete(2))
    assert not any(tmp_path.iterdir())


def test_imitation_is_a_command_whose_run_is_an_ordinary_one(capsys):
    Path("rule.py").write_text("def lean(obs):\n    return int(obs[2] + obs[3] > 0)\n")
    assert main(["imitate", "rule.py:lean", "CartPole-v1", "--steps", "500", "--out", "copy"]) == 0
    assert main(["eval", "copy", "--episodes", "2"]) == 0
    assert main(["eval", "rule.py:lean", "--env", "CartPole-v1", "--episodes", "2"]) == 0
    assert main(["report", "copy"]) == 0
    assert capsys.readouterr().out.count("95% confidence interval") == 2
    assert "HeldOutLoss" in Path("report.html").read_text()


def test_imitate_refuses_what_it_cannot_use():
    with pytest.raises(PacelineError, match="needs an environment"):
        paceline.imitate(balance)
    with pytest.raises(PacelineError, match="no use for gamma"):
        paceline.imitate(balance, lambda: gymnasium.make("CartPole-v1"), gamma=0.5)
    with pytest.raises(PacelineError, match="Pairs need their spaces"):
        paceline.imitate([([0.0], 0)])
    with pytest.raises(PacelineError, match="was trained on"):
        paceline.imitate(train(Toy).policy, lambda: Bandit(Discrete(3)))
