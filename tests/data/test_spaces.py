import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Text, Tuple, flatten
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given
from strategies import any_space
from toys import Bandit, Toy, column, saved_arrays, spying, train

import paceline
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.data.spaces.description import describe, rebuild


@given(any_space)
def test_a_space_survives_its_description(space):
    rebuilt = rebuild(json.loads(json.dumps(describe(space), allow_nan=False)))
    assert rebuilt == space
    assert describe(rebuilt) == describe(space)


@given(any_space)
def test_observations_flatten_as_gymnasium_flattens_them(space):
    batched = batch_space(space, 3)
    batched.seed(0)
    batch, layout = batched.sample(), ObservationLayout(space)
    one_by_one, at_once = (
        ModelSpec((), layout, ActionLayout(Discrete(2))).new_inputs(3) for _ in range(2)
    )
    layout.write(batch, at_once, slice(None))
    for row, observation in enumerate(iterate(batched, batch)):
        layout.write(observation, one_by_one, row)
        assert (one_by_one.features[row] == flatten(space, observation).astype("f")).all()
    assert (one_by_one.features == at_once.features).all()


@given(any_space)
def test_every_flat_action_decodes_into_the_space(space):
    layout, random = ActionLayout(space), np.random.default_rng(0)
    actions = layout.argmax(random.random((8, layout.logits)))
    actions[:, len(layout.branches) :] = random.normal(0, 3, (8, layout.gaussians))
    assert all(space.contains(action) for action in layout.decode_each(actions))
    assert batch_space(space, 8).contains(layout.decode_batch(actions))


def test_a_discrete_action_keeps_its_start():
    taken = set()
    train(lambda: Bandit(Discrete(3, start=-1), lambda action: taken.add(action) or 0))
    assert taken == {-1, 0, 1}


@pytest.mark.parametrize(("env", "score"), [("Blackjack-v1", -0.2), ("FrozenLake-v1", 0.1)])
def test_countable_observations_train_with_no_wrapper(env, score):
    run = paceline.train(env, steps=40_000, actors=0, quiet=True)
    assert paceline.evaluate(run.policy, env, episodes=500).mean_return > score


def test_a_nested_observation_is_learned_from():
    class Nested(Bandit):
        def observe(self):
            self.shown = super().observe()
            return self.shown

    def make():
        space = Dict(
            noise=Box(0, 9, (2, 2), int), deep=Tuple([MultiBinary(2), Discrete(3, start=5)])
        )
        env = Nested(Discrete(3), lambda a: float(a == env.shown["deep"][1] - 5), space)
        return env

    assert paceline.evaluate(train(make, steps=6000).policy, make).mean_return == 1


def test_box_actions_are_finite_in_bounds_and_cover_any_scale():
    low, high = np.array([[-np.inf, 0, -1, 1000, 0], [np.inf, np.inf, 1, 5000, 1e-3]], "f")
    taken, spy = [], spying()
    run = train(lambda: Bandit(Box(low, high), lambda a: taken.append(a) or 0), algo=spy, lr=0)
    assert np.isfinite(taken).all()
    shares = (np.array(taken)[:, 2:] - low[2:]) / (high - low)[2:]
    for share in shares.T:
        assert np.histogram(share, bins=5, range=(0, 1))[0].min() > 15
    # The learner sees the samples unclipped, and finds the log-probability that the actor had.
    assert abs(spy.seen[0].actions[:, 2]).max() > 1
    assert max(column(run, "KL")) < 1e-9


def test_whole_number_box_actions_take_every_value():
    taken = set()
    train(lambda: Bandit(Box(-2, 2, (1,), np.int16), lambda action: taken.add(action[0]) or 0))
    assert taken == {-2, -1, 0, 1, 2}


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_dict_action_of_a_choice_and_a_control_is_learned(engine):
    def make():
        space = Dict(gear=Discrete(3), speed=Box(0, 100, (1,)))
        return Bandit(space, lambda a: (a["gear"] == 2) - abs(a["speed"][0] - 70) / 50)

    action = train(make, steps=16_000, rollout_len=64, engine=engine).policy.act(np.zeros(1))
    assert action["gear"] == 2
    assert action["speed"] == pytest.approx([70], abs=4)


class Poisoned(Toy):
    """Goes bad at step `at` of its eleventh episode."""

    def __init__(self, what, value, at=2, truncates=False):
        super().__init__(5, truncates)
        self.what, self.value, self.at, self.episodes = what, value, at, 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def poisons(self, what):
        return (self.what, self.episodes, self.t) == (what, 11, self.at)

    def observe(self):
        return np.array([self.value if self.poisons("observation") else self.t], np.float32)

    def pay(self, action):
        return self.value if self.poisons("reward") else float(action)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("what", "at", "step"), [("observation", 2, 2), ("observation", 5, 5), ("reward", 2, 3)]
)
def test_a_number_that_is_not_finite_is_refused_and_spoils_nothing(what, at, step, value, batched):
    def env(what):
        def scalar():
            return Poisoned(what, value, at, truncates=True)

        return (lambda: SyncVectorEnv([scalar] * 4)) if batched else scalar

    with pytest.raises(paceline.PacelineError, match=f"copy 0.*step {step} .*{what}.*{value}"):
        train(env(what), steps=1000, out="bad")
    updates = len(paceline.Run("bad").history)
    clean = train(env(None), steps=1000, callback=lambda row: row["Epoch"] < updates)
    assert updates >= 3
    assert saved_arrays("bad") == saved_arrays(clean)


def test_an_unsupported_space_is_named():
    with pytest.raises(paceline.PacelineError, match=r"Text at 'mission'.*FilterObservation"):
        train(lambda: Bandit(Discrete(2), observation_space=Dict(mission=Text(5), x=Discrete(2))))


@pytest.mark.parametrize(("space", "shown"), [(Box(0, 1, (3,)), np.ones(1)), (Discrete(3), 3)])
def test_an_observation_outside_its_space_is_refused(space, shown):
    class Liar(Toy):
        observation_space = space

        def observe(self):
            return shown

    with pytest.raises(paceline.PacelineError, match=r"Liar \(copy 0\), step 0.*does not fit"):
        train(Liar)
