"""What a run kept for one task gives way to the next, and stays while the task does."""

import threading
from functools import partial

import numpy as np
import pytest
from crowds import Scripted
from gymnasium.vector import AsyncVectorEnv
from toys import Toy, column, saved_arrays, train

import paceline
from paceline import Trainer

DQN = {"algo": "dqn", "num_envs": 4, "rollout_len": 16, "learning_starts": 64, "hidden": (16,)}
DQN |= {"actors": 0, "quiet": True}


class Lever(Toy):
    """One step, which pays for the `good` action."""

    def __init__(self, good=0):
        super().__init__(length=1)
        self.good = good

    def pay(self, action):
        return float(action == self.good)

    def choose(self, good):
        self.good = good

    def flip(self):
        self.good = 1 - self.good
        return self.good

    def describe(self, what):
        return getattr(self, what)


class RemoteLever(Lever):
    """Keeps its setting where no attribute shows it."""

    def __init__(self):
        super().__init__()
        self.simulator = threading.local()

    def choose(self, good):
        self.simulator.good = good


def sizes(env, body, **options):
    with Trainer(env, **DQN | {"steps": 512} | options) as trainer:
        for row in trainer:
            body(trainer, row["Epoch"])
    return column(trainer.run, "ReplaySize")


def test_a_resume_with_other_arguments_learns_from_the_new_task_alone():
    run = paceline.train(Lever, steps=1280, **DQN)
    assert run.policy.act([0]) == 0
    run = paceline.resume(run.path, env=Lever, env_kwargs={"good": 1}, steps=2048)
    assert run.history[-1]["ReplaySize"] == 2048 - 1280
    assert run.policy.act([0]) == 1


def test_another_evaluation_costs_only_the_best_score():
    options = DQN | {"steps": 512, "eval_every": 128, "eval_episodes": 1}
    stopped = paceline.train(Toy, callback=lambda row: row["Epoch"] < 4, **options)
    resumed = paceline.resume(stopped.path, env=Toy, eval_env_kwargs={"length": 2})
    assert saved_arrays(resumed) == saved_arrays(paceline.train(Toy, **options))
    assert (resumed.path / "best-until-256.safetensors").exists()


def test_calls_for_the_old_task_do_not_override_the_new_arguments():
    with Trainer(Lever, steps=128, out="run", **DQN) as trainer:
        trainer.call_envs("choose", 1)
        list(trainer)
    with Trainer.resume("run", env=Lever, env_kwargs={"good": 7}) as trainer:
        assert trainer.call_envs("good") == [7] * 4


def test_past_selves_and_their_ratings_stay_with_the_old_game():
    def game(length):
        return Scripted({"player_0": [(0, length)], "player_1": [(0, length)]})

    run = train(game, env_kwargs={"length": 2}, past_selves=0.5, steps=64 * 11)
    with Trainer.resume(run.path, env=game, env_kwargs={"length": 3}, steps=10**4) as trainer:
        snapshots = next(iter(trainer._state.request(0).values())).past_selves
    assert [weights.version for weights, _ in snapshots] == [11]


@pytest.mark.parametrize(
    ("env", "call"),
    [
        (Lever, ("choose", 1)),
        (Lever, ("flip",)),
        (RemoteLever, ("choose", 1)),
        (partial(AsyncVectorEnv, [Lever] * 4, autoreset_mode="SameStep"), ("choose", 1)),
    ],
    ids=["setter", "no arguments", "simulator", "other processes"],
)
def test_a_call_that_changes_the_task_drops_the_steps_before_it(env, call):
    seen = sizes(env, lambda trainer, epoch: epoch == 4 and trainer.call_envs(*call))
    assert seen == [64, 128, 192, 256, 128, 128, 192, 256]


@pytest.mark.parametrize("env", [Lever, RemoteLever])
def test_a_call_that_reads_or_changes_nothing_keeps_them(env):
    def body(trainer, epoch):
        trainer.call_envs("good")
        trainer.call_envs("describe", "good" if epoch % 2 else "length")
        trainer.call_envs("choose", int(epoch >= 2))

    assert sizes(env, body) == [64, 128, 128, 128, 192, 256, 320, 384]


def test_rollouts_that_a_lag_had_asked_for_belong_to_the_old_task():
    seen = sizes(Lever, lambda trainer, epoch: epoch == 3 and trainer.call_envs("flip"), max_lag=1)
    assert seen == [64, 128, 192, 256, 128, 128, 192, 256]


def test_a_ramp_keeps_its_recent_steps_and_resumes_exactly():
    def ramp(trainer, until=None):
        with trainer:
            for row in trainer:
                trainer.call_envs("choose", row["Epoch"] / 100)
                if row["Epoch"] == until:
                    break
        return trainer.run

    unbroken = ramp(Trainer(Lever, steps=64 * 30, **DQN))
    assert unbroken.history[-1]["ReplaySize"] == 64 * 15
    stopped = ramp(Trainer(Lever, steps=64 * 30, **DQN), until=24)
    resumed = ramp(Trainer.resume(stopped.path, env=Lever))
    assert column(resumed, "ReplaySize") == column(unbroken, "ReplaySize")
    assert saved_arrays(resumed) == saved_arrays(unbroken)


def test_the_best_policy_of_a_curriculum_is_from_its_latest_level():
    with Trainer(Lever, steps=512, num_envs=4, rollout_len=16, actors=0, quiet=True) as trainer:
        for row in trainer:
            if row["Epoch"] == 4:
                trainer.call_envs("choose", np.nan)  # which nothing earns
    best = paceline.load(trainer.run.path / "best.safetensors")
    assert best._file.policies["agent"].weights.version == 7


class Gauge(Toy):
    """Pays for saying which of two readings it shows."""

    def __init__(self, zero=0):
        super().__init__(length=1)
        self.zero = zero

    def observe(self):
        self.side = int(self.np_random.integers(2))
        return np.float32([self.zero + self.side])

    def pay(self, action):
        return float(action == self.side)


@pytest.mark.parametrize("how", ["resume", "init_from"])
def test_observations_far_from_those_of_the_old_task_get_a_scale_of_their_own(how):
    old, new = train(Gauge, steps=1024), {"env_kwargs": {"zero": 500}, "steps": 2048}
    if how == "resume":
        run = paceline.resume(old.path, env=Gauge, **new)
    else:
        run = train(Gauge, init_from=old.path, **new)
    assert [run.policy.act([500]), run.policy.act([501])] == [0, 1]
    assert run.history[-1]["AverageEpRet"] > 0.8
