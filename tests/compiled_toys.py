"""Small compiled environments."""

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import paceline


class Corridor(paceline.CompiledEnv):
    observation_space = Box(0, 1, (1,), np.float32)
    action_space = Discrete(2)
    state = np.dtype([("x", "i8")])
    params = {"length": 10}  # noqa: RUF012
    max_episode_steps = 50

    @staticmethod
    def reset_state(s, p, rng):
        s.x = rng.integers(0, 3)

    @staticmethod
    def step_state(s, p, action, rng):
        s.x = max(0, s.x + 2 * action - 1)
        return -1.0, s.x >= p.length

    @staticmethod
    def observe(s, p, obs):
        obs[0] = s.x / p.length


class Shelves(paceline.CompiledEnv):
    """Masks, chance, arrays, both kinds of ending, and names that a NumPy record has already."""

    observation_space = Box(-np.inf, np.inf, (2, 3), np.float32)
    action_space = MultiDiscrete([3, 2], start=[1, 0])
    state = np.dtype([("size", "f4", 3), ("shape", "?", 3), ("item", "i2")])
    params = {"mean": 1.0, "max": [1.0, 2.0, 3.0]}  # noqa: RUF012
    max_episode_steps = 7

    @staticmethod
    def reset_state(s, p, rng):
        s.size[:], s.shape, s.item = p.max, True, 0

    @staticmethod
    def step_state(s, p, action, rng):
        shelf = action[0] - 1
        assert s.shape[shelf], "illegal action"
        s.shape[:] = True
        s.shape[shelf] = False
        s.size[shelf] += p.mean * rng.normal() + rng.uniform(-1, 1)
        s.item += action[1]
        return s.size[shelf] * p.mean, rng.random() < 0.1

    @staticmethod
    def observe(s, p, obs):
        obs[0] = s.size
        obs[1, 0] = s.item

    @staticmethod
    def mask(s, p, legal):
        legal[:3] = s.shape


class Faulty(Corridor):
    """Goes wrong at the third step, in the way that `fault` chooses."""

    state = np.dtype([("x", "f8"), ("t", "i8"), ("cells", "f8", 3)])
    params = {"fault": 0}  # noqa: RUF012

    @staticmethod
    def reset_state(s, p, rng):
        s.x, s.t = 0.0, 0

    @staticmethod
    def step_state(s, p, action, rng):
        s.t += 1
        reward = 0.0
        if p.fault == 0:
            s.cells[s.t] = 1.0
        elif p.fault == 1:
            reward = 1.0 / (3 - s.t)
        elif p.fault == 2:
            reward = 7 % (3 - s.t)
        elif p.fault == 3:
            reward = np.sqrt(2.5 - s.t)
        elif p.fault == 4:
            s.x = np.log(2.5 - s.t)
        elif s.t == 3:
            raise ValueError("out of stock")
        return reward, False
