"""The bandit: its probabilities, its loss, what it learns and what it forgets."""

from itertools import product

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from offers import Offers, observation, some_rows
from toys import Bandit, Toy, column, saved_arrays, timeless, train

import paceline
from paceline.algorithms import bandit
from paceline.algorithms.change_points import Look, find_change, span_to_check
from paceline.algorithms.hold import Hold
from paceline.data.seeds import random_states
from paceline.data.storage import read_tree
from paceline.engines.categorical_gaussian import CategoricalGaussian
from paceline.engines.epsilon_greedy import EpsilonGreedy
from paceline.engines.inverse_gap import InverseGap, JointInverseGap
from paceline.runtime.jit import kernel


def floats(*values):
    return np.array(values, np.float32)


def fit(env, **options):
    return train(env, algo="bandit", **{"rollout_len": 8, "hidden": (32, 32)} | options)


def mean_reward(run, start, stop):
    steps, returns = (np.array(column(run, n)) for n in ("TotalEnvInteracts", "AverageEpRet"))
    return returns[(steps > start) & (steps <= stop)].mean()


def test_a_choice_is_tried_by_the_inverse_of_its_gap_but_never_below_the_floor():
    distribution = InverseGap(np.array([5]), floats(0.04, 60))
    chances = distribution.probabilities(floats(9, 1, 0.9, 1, -99), np.arange(5) > 0)
    assert chances == pytest.approx([0, 1 - 0.1 - 0.25 - 0.01, 1 / (4 + 6), 1 / 4, 0.04 / 4])


def test_a_joint_networks_gaps_are_those_of_whole_actions():
    """The combinations (0, 0), (0, 1), (1, 0) and (1, 1) are worth 0, 1, 2 and 4."""
    distribution = JointInverseGap(np.array([2, 2]), floats(0, 1))
    chances = distribution.probabilities(floats(1, 0, 0, 0, -1, 0, 2, 4), np.ones(4, bool))
    assert chances == pytest.approx([1 / 5, 4 / 5, 1 / 4, 3 / 4])


@kernel()
def sample_many(distribution, outputs, mask, random, actions):
    """Fill in `actions`. Returns the probability of each, by `sample` and by `chance`."""
    chances, scratch = np.empty((2, len(actions))), np.empty(2, np.float32)
    for row in range(len(actions)):
        log_prob, _ = distribution.sample(outputs, mask, random[row], 0.0, actions[row])
        chances[0, row] = np.exp(log_prob)
        chances[1, row] = distribution.chance(outputs, mask, actions[row], scratch)
    return chances


@pytest.mark.parametrize(
    ("kind", "parameters", "width"),
    [(JointInverseGap, (0.1, 3), 11), (EpsilonGreedy, (0.3,), 5), (CategoricalGaussian, (), 5)],
)
def test_actions_come_as_often_as_their_stated_chance(kind, parameters, width):
    distribution, actions = kind(np.array([3, 2]), floats(*parameters)), np.zeros((40_000, 2), "f4")
    outputs, mask = floats(*np.random.default_rng(0).normal(size=width)), np.arange(5) != 1
    sampled, stated = sample_many(distribution, outputs, mask, random_states(0, 40_000), actions)
    np.testing.assert_allclose(sampled, stated, rtol=1e-5)
    by_choice = distribution.probabilities(outputs, mask)
    for first, second in product(range(3), range(2)):
        rows, chance = (actions == (first, second)).all(1), by_choice[first] * by_choice[3 + second]
        assert rows.mean() == pytest.approx(chance, abs=0.01)
        np.testing.assert_allclose(stated[rows], chance, rtol=1e-5)


def branches():
    mask = np.array([1, 0, 1, 1, 1], np.int8)
    return Bandit(MultiDiscrete([3, 2]), lambda a: float((a[0] == 2) == a[1]) + a[1] / 4, mask=mask)


@pytest.mark.parametrize("env", [branches, Offers])
def test_the_fused_gradient_is_pytorchs(env, monkeypatch):
    """After one step, Adam's first moment is a tenth of the gradient."""

    def any_hold(learner, slots):
        width = 11 if env is branches else 4
        return Hold(np.random.default_rng(0).normal(size=(len(slots), width)).astype("f4"), 0.7)

    monkeypatch.setattr(bandit.BanditLearner, "_hold", any_hold)
    monkeypatch.setattr(bandit, "_MOST_EFFORT", 1)
    options = {"steps": 32, "learning_starts": 31, "updates_per_step": 1, "minibatch_size": 200}
    runs = [fit(env, engine=engine, **options) for engine in ("fused", "torch")]
    assert column(runs[0], "GradSteps") == [1]
    states = [read_tree(max((run.path / "checkpoints").iterdir()), "checkpoint") for run in runs]
    fused, torch = (state["learners"]["agent"]["engine"]["first_moments"] for state in states)
    assert np.count_nonzero(fused) > len(fused) / 10
    np.testing.assert_allclose(fused, torch, rtol=2e-3, atol=1e-5 * np.abs(torch).max())
    for name in ("LossV", "AverageVVals", "GradNorm"):
        assert column(runs[0], name) == pytest.approx(column(runs[1], name), rel=1e-3)


class Choice(Toy):
    """One decision among three, of which the best is 0 for a negative number and otherwise 1."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(3)

    def __init__(self, unit=1.0, offset=0.0):
        super().__init__(length=1)
        self.unit, self.offset = unit, offset

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return super().reset()

    def observe(self):
        return np.array([self.x], np.float32)

    def pay(self, action):
        mean = (-self.x, self.x, -0.5)[action]
        return self.offset + self.unit * (mean + self.np_random.normal(0, 0.2))


@pytest.mark.parametrize(("unit", "offset"), [(1e-4, 0), (1e3, -1e5)])
def test_it_learns_mean_rewards_from_a_few_hundred_decisions_in_any_units(unit, offset):
    policy = fit(lambda: Choice(unit, offset), steps=500).policy
    assert [policy.act([x]) for x in (-0.6, 0.6)] == [0, 1]
    assert (policy.value([0.6]) - offset) / unit == pytest.approx(0.6, abs=0.15)
    chances = policy.probabilities([0.6])
    assert chances.min() >= 0.0033
    assert chances[1] > 0.95


def test_it_chooses_among_candidates_and_says_that_it_ignores_later_steps(capsys):
    policy = fit(Offers, steps=600).policy
    rows = [some_rows(6, seed) for seed in range(20)]
    taken = [some[policy.act(observation(some)), 0] for some in rows]
    assert np.mean(taken) > np.mean([some[:, 0].max() for some in rows]) - 0.03
    assert capsys.readouterr().err.count("ignores what an action does to later steps") == 1


def test_it_learns_choices_that_depend_on_each_other_and_exports_them():
    policy = fit(branches, steps=400).policy
    mask, obs = np.array([[1, 0, 1, 1, 1]], bool), np.zeros((1, 1), np.float32)
    assert policy.act(obs[0], mask[0]).tolist() == [2, 1]
    policy.export_onnx("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = dict(zip((port.name for port in session.get_inputs()), (obs, mask), strict=True))
    assert session.run(None, inputs)[0].tolist() == [[2, 1]]


def test_ppo_names_the_bandit_where_every_episode_has_one_step(capsys):
    train(Toy, steps=3000, rollout_len=128, epochs=1)
    assert "bandit" not in capsys.readouterr().err
    train(Choice, steps=1024, rollout_len=128, epochs=1)
    assert capsys.readouterr().err.count('algo="bandit"') == 1


class Gamble(Choice):
    """Action 0 pays most, but one time in fifty it costs so much that it is the worst."""

    def pay(self, action):
        return (-500.0 if self.np_random.random() < 0.02 else 3.0, 1.0, -1.0)[action]


def test_rare_disasters_count_in_full_and_are_no_change_of_the_world():
    run = fit(Gamble, steps=4000)
    assert {run.policy.act([x]) for x in np.linspace(-1, 1, 9)} == {1}
    assert column(run, "Changes")[-1] == 0


class Outage(Choice):
    """Backend 0 is the quickest, except while it is ten times slower."""

    def __init__(self, slow=range(250, 750)):
        super().__init__()
        self.slow, self.requests = slow, 0

    def pay(self, action):
        self.requests += 1  # of this copy, which is one of four
        latency = (100 if self.requests in self.slow else 10, 20, 30)[action]
        return -latency * self.np_random.uniform(0.7, 1.3)


def test_a_backend_is_avoided_while_it_is_slow_and_taken_again_afterwards(capsys):
    run = fit(Outage, steps=7000)
    assert mean_reward(run, 500, 1000) > -11
    assert mean_reward(run, 1300, 3000) > -22
    assert mean_reward(run, 6500, 7000) > -11
    assert capsys.readouterr().err.count("The rewards have changed") >= 2


def change_in(errors, gaps=None, has_past=False):
    """The decisions take four actions in turn."""
    actions = np.arange(len(errors))[:, None] % 4
    look = Look(errors, np.zeros(len(errors)) if gaps is None else gaps, actions)
    return find_change(look, 1, has_past=has_past)


def test_only_a_lasting_shift_of_the_errors_is_a_change():
    random, times = np.random.default_rng(0), np.arange(2000)
    for errors in (random.normal(size=2000), (random.random(2000) < 0.01) * 10 - 0.1):
        assert change_in(errors, has_past=True) is None
        assert change_in(errors - 1000 * (times == 1990)) is None
        assert change_in(errors - 2 * (times >= 1900)) in range(1895, 1906)
        assert [change_in(errors + 2, has_past=past) for past in (False, True)] == [None, 0]


def test_a_small_shift_is_a_change_only_if_it_differs_between_actions():
    errors, times = np.random.default_rng(0).normal(size=2000), np.arange(2000)
    assert change_in(errors - 0.5 * (times >= 1000)) is None
    assert change_in(errors - 1.0 * (times >= 1000) * (times % 2)) in range(900, 1100)


def test_a_few_good_tries_of_an_avoided_action_are_a_change_unless_it_always_had_them():
    errors, gaps = np.random.default_rng(0).normal(size=8000), np.zeros(8000)
    gaps[::100] = 5
    errors[7000::100] += 5
    assert change_in(errors, gaps) == 7000
    errors[:7000:100] += 5
    assert change_in(errors, gaps) is None


def test_longer_looks_are_rarer():
    counts = [(0, 127), (127, 128), (128, 255), (250, 260), (383, 384), (2**20 - 1, 2**20)]
    assert [span_to_check(*pair) for pair in counts] == [0, 1024, 0, 2048, 1024, 16384]


def test_a_resumed_run_ends_as_an_unbroken_one_even_across_a_change(monkeypatch):
    def change_once(look, noise, has_past):
        return 100 if len(look.errors) == 256 else None

    monkeypatch.setattr(bandit, "find_change", change_once)
    first = fit(Choice, steps=128)
    whole, part = (fit(Choice, steps=steps, init_from=first.path) for steps in (512, 192))
    for steps in (320, 512):
        part = paceline.resume(part.path, env=Choice, steps=steps, quiet=True)
    assert column(whole, "Changes")[-1] >= 1
    assert saved_arrays(part) == saved_arrays(whole)
    np.testing.assert_equal(timeless(part), timeless(whole))


def test_a_trained_policy_goes_on_without_a_dip():
    run = fit(Choice, steps=1000, init_from=fit(Choice, steps=2000).path, seed=1)
    assert min(mean_reward(run, start, start + 250) for start in range(0, 1000, 250)) > 0.42
    assert column(run, "Changes")[-1] == 0


def test_a_trained_policy_is_soon_dropped_in_another_world():
    before = fit(lambda: Outage(range(0)), steps=3000)
    run = fit(lambda: Outage(range(10**6)), steps=600, init_from=before.path)
    assert mean_reward(run, 300, 600) > -25


def test_a_cloned_rule_goes_on_without_a_dip_and_is_then_beaten():
    def rule(obs, mask=None):
        return int(obs[0] > 0.5)  # earns 0.375, where the best earns 0.5

    cloned = paceline.imitate(rule, Choice, algo="bandit", steps=4000, hidden=(32, 32), quiet=True)
    run = fit(Choice, steps=3000, init_from=cloned.path)
    assert mean_reward(run, 0, 500) > 0.32
    assert mean_reward(run, 2000, 3000) > 0.45


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [("Pendulum-v1", {}, "needs discrete actions"), (Choice, {"gamma": 0.9}, "no use for gamma")],
)
def test_what_does_not_apply_is_refused(env, options, words):
    with pytest.raises(paceline.PacelineError, match=words):
        fit(env, **options)
