import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toys import Bandit, Toy, train

import paceline


class Turning(Toy):
    """Pays for action 1, until it has been played for a while. Then it only costs."""

    played = 0

    def pay(self, action):
        self.played += 1
        return float(action) if self.played < 1000 else -1.0


class Picking(Toy):
    action_space = Discrete(3)

    def pay(self, action):
        return float(action == 1)


def cartpole():
    return gymnasium.make("CartPole-v1")


def aim():
    return Bandit(Box(-1, 1, (2,)), lambda action: -float(np.abs(action - 0.2).sum()))


FAILING = {
    "the same return, 5": (Toy, {}),
    "Set max_episode_steps": (lambda: Toy(10**9), {}),
    "entropy has collapsed": (cartpole, {"lr": 1.0, "target_kl": None, "ent_coef": 0, "seed": 1}),
    "far below its best": (Turning, {}),
    "log_std_init": (aim, {"log_std_init": 2}),
}


@pytest.mark.parametrize("words", FAILING)
def test_a_failing_run_says_so_once_even_across_a_resume(words, capsys):
    env, options = FAILING[words]
    run = train(env, steps=8000, rollout_len=32, epochs=3, **options)
    assert capsys.readouterr().err.count(words) == 1
    paceline.resume(run.path, env=env, steps=9000, quiet=True)
    assert (run.path / "run.log").read_text().count(words) == 1


@pytest.mark.parametrize(
    "env",
    [
        cartpole,
        aim,
        Picking,  # ends with no entropy
        lambda: Bandit(Box(-1, 1, (1,)), lambda action: float(action[0])),  # ends at its bound
        "classic/tictactoe-v3",
    ],
)
def test_a_run_that_learns_stays_silent(env, capsys):
    train(env, steps=8000, rollout_len=64, lr=3e-3)
    assert capsys.readouterr().err == ""


def test_a_harder_level_is_no_fall(capsys):
    class Levels(Toy):
        cost = 0

        def harden(self):
            self.cost = 2

        def pay(self, action):
            return float(action) - self.cost

    with paceline.Trainer(Levels, steps=8000, num_envs=4, rollout_len=32, quiet=True) as trainer:
        for row in trainer:
            if row["Epoch"] == 30:
                trainer.call_envs("harden")
    assert capsys.readouterr().err == ""


def test_a_run_that_ends_before_its_first_gradient_step_says_so(capsys):
    paceline.train(cartpole, algo="dqn", steps=200, learning_starts=200, quiet=True)
    assert capsys.readouterr().err.count("it will learn nothing") == 1


def test_a_ruined_warm_start_says_so_and_keeps_the_policy_that_it_began_with(capsys):
    def reach():
        return gymnasium.wrappers.TransformReward(aim(), lambda reward: reward + 1)

    options = {"algo": "sac", "hidden": (16,), "minibatch_size": 32, "quiet": True}
    options["max_grad_norm"] = 10  # or the ruinous rate would overflow the weights
    first = paceline.train(reach, steps=3000, **options)
    run = paceline.train(reach, init_from=first.path, steps=3000, lr=30, eval_every=1000, **options)
    began, best, last = (
        paceline.evaluate(policy, reach, 1).mean_return
        for policy in (first.policy, run.path / "best.safetensors", run.policy)
    )
    assert last < began - 0.1  # where a diverged policy ends up varies with the processor
    assert best == began
    assert "far below its best" in capsys.readouterr().err
