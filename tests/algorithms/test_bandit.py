"""The bandit: its probabilities, its loss, what it learns and what it forgets."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from offers import Offers, observation, some_rows
from toys import Toy, train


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
    policy = train(lambda: Choice(unit, offset), algo="bandit", steps=500).policy
    assert [policy.act([x]) for x in (-0.6, 0.6)] == [0, 1]
    assert (policy.value([0.6]) - offset) / unit == pytest.approx(0.6, abs=0.15)
    chances = policy.probabilities([0.6])
    assert chances.min() >= 0.0033
    assert chances[1] > 0.95


def test_it_chooses_among_candidates():
    policy = train(Offers, algo="bandit", steps=1000).policy
    rows = [some_rows(6, seed) for seed in range(20)]
    taken = [r[policy.act(observation(r)), 0] for r in rows]
    assert np.mean(taken) > np.mean([r[:, 0].max() for r in rows]) - 0.03
