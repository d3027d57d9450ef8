"""The shop of inventory.py as a compiled environment. docs/compiled.md goes through it.

paceline train examples/compiled_inventory.py:Inventory
"""

import gymnasium
import numpy as np

import paceline

MAX_ORDER, LEAD_TIME = 15, 4


class Inventory(paceline.CompiledEnv):
    observation_space = gymnasium.spaces.Box(0, np.inf, (LEAD_TIME,), np.float32)
    action_space = gymnasium.spaces.Discrete(MAX_ORDER + 1)
    state = np.dtype([("stock", "i8", LEAD_TIME)])  # on the shelf, then on its way
    params = {"mean_demand": 5.0, "holding": 1.0, "penalty": 4.0}  # noqa: RUF012
    max_episode_steps = 200

    @staticmethod
    def reset_state(s, p, rng):
        s.stock[:] = round(p.mean_demand)

    @staticmethod
    def step_state(s, p, action, rng):
        shelf, demand = s.stock[0], rng.poisson(p.mean_demand)
        left, lost = max(shelf - demand, 0), max(demand - shelf, 0)
        for day in range(LEAD_TIME - 1):
            s.stock[day] = s.stock[day + 1]
        s.stock[-1] = action
        s.stock[0] += left
        return -(p.holding * left + p.penalty * lost), False

    @staticmethod
    def observe(s, p, obs):
        obs[:] = s.stock
