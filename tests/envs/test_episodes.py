"""Endings, truncations and resets, as they reach the learner."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Toy, column, spying, train

import paceline
from paceline.algorithms.reinforce import Reinforce, Vpg

LEARN_VALUES = {"steps": 40_000, "gamma": 0.9, "rollout_len": 50, "lr": 3e-3}


class Constant(Toy):
    def observe(self):
        return np.ones(1, np.float32)


class Varied(Toy):
    """Episodes of 2 to 40 steps."""

    def reset(self, *, seed=None, options=None):
        outcome = super().reset(seed=seed)
        self.length = self.np_random.integers(2, 41)
        return outcome


def vector(make, mode, copies=4):
    return lambda: SyncVectorEnv([make] * copies, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "limit", "normalize_returns"),
    [(lambda: Constant(5, truncates=True), None, True), (lambda: Constant(10**9), 5, False)],
    ids=["by the environment", "by max_episode_steps"],
)
def test_a_time_limit_does_not_cap_the_value(env, limit, normalize_returns):
    run = train(env, max_episode_steps=limit, normalize_returns=normalize_returns, **LEARN_VALUES)
    assert run.history[-1]["AverageVVals"] == pytest.approx(10, abs=0.05)
    assert run.history[-1]["EpLen"] == 5


def test_a_true_ending_caps_the_value():
    last = train(Toy, **LEARN_VALUES).history[-1]
    assert last["MaxVVals"] == pytest.approx(4.0951, abs=0.02)
    assert last["MinVVals"] == pytest.approx(1, abs=0.02)
    assert last["ExplainedVar"] > 0.99


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("ending", ["terminated", "truncated", "max_episode_steps"])
def test_every_autoreset_mode_gives_the_same_transitions(mode, ending):
    def make():
        return Toy(99) if ending == "max_episode_steps" else Toy(3, ending == "truncated")

    spy, limit = spying(), 3 if ending == "max_episode_steps" else None
    # With frozen weights the value is a fixed function, which tells what was bootstrapped from.
    frozen = {"lr": 0, "normalize_obs": False, "normalize_returns": False}
    train(lambda: Toy(4), algo=(reference := spying()), **frozen)
    value_of = reference.seen[0].values[:4]
    env = vector(make, mode) if mode else make
    run = train(env, algo=spy, max_episode_steps=limit, rollout_len=7, **frozen)

    for steps in spy.seen:
        counts = steps.features[:, 0].astype(int)
        assert set(counts) == {0, 1, 2}
        assert (steps.rewards == 1).all()
        assert steps.ends[counts == 2].all()
        expected = np.where((counts == 2) & (ending == "terminated"), 0, value_of[counts + 1])
        assert (steps.next_values == expected).all()
    assert column(run, "TotalEnvInteracts") == list(np.cumsum([len(s.ends) for s in spy.seen]))
    assert set(column(run, "EpLen")) == set(column(run, "AverageEpRet")) == {3}


def test_a_vector_environment_that_resets_only_as_a_whole_is_truncated_too():
    run = train(lambda: CartPoleVectorEnv(4), max_episode_steps=6)
    assert set(column(run, "MaxEpRet")) == {6}


def test_a_registered_vector_entry_point_is_used():
    sizes = []

    def make_vector(num_envs):
        sizes.append(num_envs)
        return SyncVectorEnv([Toy] * num_envs)

    gymnasium.register("Batched-v0", entry_point=Toy, vector_entry_point=make_vector)
    train("Batched-v0", num_envs=7)
    assert sizes[-1] == 7


@pytest.mark.parametrize("algorithm", [Reinforce, Vpg])
def test_the_last_reward_reaches_the_return_discounted_by_gamma_alone(algorithm):
    class PaysAtTheEnd(Toy):
        def pay(self, action):
            return 8.0 * (self.t == 3)

    spy = spying(algorithm)
    train(lambda: PaysAtTheEnd(4), algo=spy, gamma=0.5, lam=0.3, episodes_per_update=4)
    assert spy.returns[-1] == pytest.approx([1, 2, 4, 8] * 4, abs=1e-4)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_whole_episode_algorithms_train_on_every_episode_whole(mode):
    spy = spying(Vpg)
    env = vector(Varied, mode) if mode else Varied
    run = train(env, algo=spy, episodes_per_update=6, rollout_len=8, gamma=1, steps=1000)
    for steps, returns, row in zip(spy.seen, spy.returns, run.history, strict=True):
        assert steps.ends.sum() == row["Episodes"] == 6
        firsts = np.flatnonzero(steps.features[:, 0] == 0)
        assert list(returns[firsts]) == list(np.diff(firsts, append=len(returns)))
        assert returns[firsts].mean() == pytest.approx(row["AverageEpRet"])
        assert row["PolicyLag"] == 0


def test_whole_episode_algorithms_leave_no_step_untrained():
    taken = []

    class Counted(Varied):
        def pay(self, action):
            taken.append(self.t)
            return 1.0

    run = train(Counted, algo="vpg", episodes_per_update=6, steps=1000)
    assert len(taken) == run.history[-1]["TotalEnvInteracts"]


def test_an_endless_episode_is_refused_where_whole_ones_are_needed(monkeypatch):
    monkeypatch.setattr("paceline.acting.actor.LONGEST_WHOLE_EPISODE", 500)
    with pytest.raises(paceline.PacelineError, match=r"500 steps.*Set max_episode_steps"):
        train(lambda: Toy(10**9), algo="vpg", num_envs=1, episodes_per_update=1)
