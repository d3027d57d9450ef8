"""A SAC or DQN run that starts from a policy keeps what it has, and still improves on it."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toys import Bandit, column, saved_arrays

import paceline
from paceline.algorithms.hold import Easing

QUIET = {"quiet": True, "threads": 1}
SMALL = {"hidden": (24,), "minibatch_size": 32, "actors": 0, **QUIET}


def climb(obs):
    return np.array([1 if obs[1] >= 0 else -1], np.float32)


def steer(obs):
    return 2 if obs[1] >= 0 else 0


@pytest.mark.parametrize(
    ("algo", "env", "rule", "steps", "least"),
    [
        ("sac", "MountainCarContinuous-v0", climb, 4000, 80),
        ("dqn", "MountainCar-v0", steer, 30_000, -160),
    ],
)
def test_the_copy_of_a_good_rule_stays_good(algo, env, rule, steps, least):
    copy = paceline.imitate(rule, env, algo=algo, steps=3000, epochs=10, hidden=(48, 48), **QUIET)
    judging = {"eval_every": steps // 6, "eval_episodes": 3}
    options = {"algo": algo, "init_from": copy.path, "steps": steps, "actors": 0}
    run = paceline.train(env, **options | judging | QUIET)
    assert np.nanmin(column(run, "AverageTestEpRet")) > least


def target(algo, best):
    """A task of one step whose `best` action is 0 or 1."""
    space = Discrete(2) if algo == "dqn" else Box(0, 1, (1,))
    return lambda: Bandit(space, lambda action: 1 - abs(np.sum(action) - best), Box(-1, 1, (1,)))


@pytest.mark.parametrize(("algo", "steps"), [("sac", 14_000), ("dqn", 30_000)])
def test_the_copy_of_a_poor_rule_is_left_behind(algo, steps):
    poor = np.array([0.2]) if algo == "sac" else 0
    env, pairs = target(algo, 1), [([x], poor) for x in np.linspace(-1, 1, 20)]
    copy = paceline.imitate(pairs, env, algo=algo, steps=20_000, hidden=(24,), **QUIET)
    run = paceline.train(env, algo=algo, init_from=copy.path, steps=steps, **SMALL)
    assert np.sum(run.policy.act([0])) > 0.9


def test_a_policy_whose_task_has_changed_is_not_held_to():
    old = paceline.train(target("dqn", 0), algo="dqn", steps=2000, **SMALL)
    new = paceline.train(target("dqn", 1), algo="dqn", init_from=old.path, steps=2000, **SMALL)
    assert [old.policy.act([0]), new.policy.act([0])] == [0, 1]


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_held_run_resumes_exactly(engine, monkeypatch):
    monkeypatch.setattr("paceline.algorithms.off_policy.FITTING_STEPS", 20)
    source = paceline.train("Pendulum-v1", algo="sac", steps=64, **SMALL)
    options = {"algo": "sac", "init_from": source.path, "steps": 384, "engine": engine, **SMALL}
    options |= {"updates_per_step": 0.25}
    whole = paceline.train("Pendulum-v1", **options)
    stopped = paceline.train("Pendulum-v1", callback=lambda row: row["Epoch"] < 4, **options)
    assert saved_arrays(paceline.resume(stopped.path, quiet=True)) == saved_arrays(whole)


def test_the_hold_tightens_when_returns_fall_and_ends_when_they_have_risen():
    easing, noise = Easing(), np.random.default_rng(0).uniform(-1, 1, 8)

    def play(mean, updates):
        for _ in range(updates):
            easing.follow(mean + noise, share=0.02, progress=0.1)

    play(100, 60)
    assert (easing.strength, easing.over) == (0, False)
    play(90, 1)
    assert easing.strength > 0.1
    play(100, 60)
    assert easing.strength > 0  # it now eases at half the pace
    play(110, 30)
    assert easing.over
