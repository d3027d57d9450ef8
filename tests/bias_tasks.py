"""Small tasks whose best policy is known, and where a common shortcut picks another.

Each is a choice between two actions, `best` and the other. With `continuous`, the action is one
number from -1 to 1, and the chance or the share of the second action rises evenly with it.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv


class Choice(gymnasium.Env):
    """Only the first step's choice is judged. The observation is the time, unless it is hidden."""

    observation_space = Box(0, 1, (2,))
    length, best = 1, 0

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        share = (float(action[0]) + 1) / 2 if self.continuous else float(action)
        reward = self.pay(share)
        self.t += 1
        return self.observe(), reward, self.t == self.length, False, {}

    def observe(self):
        return np.array([self.t == 0, self.t / self.length], np.float32)

    def is_solved_by(self, policy):
        action = policy.act(self.reset(seed=0)[0])
        return bool(action[0] > 0 if self.continuous else action) == bool(self.best)


class Gamble(Choice):
    """The second action pays `usual` more than the first, and `rare` on top with some `chance`."""

    def __init__(self, usual, rare, chance, continuous=False):
        super().__init__(continuous)
        self.usual, self.rare, self.chance = usual, rare, chance
        self.best = int(usual + rare * chance > 0)

    def pay(self, share):
        struck = self.np_random.random() < share * self.chance
        return share * self.usual + struck * self.rare + self.np_random.normal(0, 0.2)


def rare_loss(continuous=False):
    return Gamble(1, -2000, 0.002, continuous)


def rare_gain(continuous=False):
    return Gamble(-1, 400, 0.01, continuous)


def loss_worth_risking(continuous=False):
    """Its shortcut is to make too much of what is rare."""
    return Gamble(1, -100, 0.002, continuous)


class LateReward(Choice):
    """Take 1 now, or 3 at the last step. If `shown`, the observation tells which was chosen."""

    best = 1

    def __init__(self, continuous=False, length=80, shown=True):
        super().__init__(continuous)
        self.length, self.shown, self.waiting = length, shown, 0.0

    def pay(self, share):
        if self.t == 0:
            self.waiting = share
            return 1 - share
        return 3 * self.waiting if self.t == self.length - 1 else 0.0

    def observe(self):
        seen = super().observe()
        if self.t and self.shown:
            seen[0] = self.waiting / 2
        return seen


class Neighbours(Choice):
    """The second action costs a little at the first step, and pays well at every later one."""

    length = 10

    def pay(self, share):
        return -share if self.t == 0 else 2 * share


class Coupled(gymnasium.Env):
    """Two switches pay only if they differ, so neither has a best setting of its own."""

    observation_space, action_space = Box(0, 1, (1,)), MultiDiscrete([2, 3])
    prizes = ((0, 1, 0), (1.5, 0, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(self.prizes[action[0]][action[1]]), True, False, {}

    def is_solved_by(self, policy):
        return policy.act(self.reset()[0]).tolist() == [1, 0]


class Team(ParallelEnv):
    """Two agents, each with a copy of a task to itself."""

    metadata, possible_agents = {"name": "team"}, ("agent_0", "agent_1")

    def __init__(self, make):
        self.state_space = Box(0, 1, (4,))
        self.tasks = {agent: make() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.tasks[agent].observation_space

    def action_space(self, agent):
        return self.tasks[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents, seeds = list(self.tasks), (seed, seed and seed + 10**6)
        return self._by_part(
            t.reset(seed=s) for t, s in zip(self.tasks.values(), seeds, strict=True)
        )

    def state(self):
        return np.concatenate([task.observe() for task in self.tasks.values()])

    def step(self, actions):
        parts = self._by_part(task.step(actions[agent]) for agent, task in self.tasks.items())
        self.agents = [agent for agent, ended in parts[2].items() if not ended]
        return parts

    def _by_part(self, results):
        return tuple(
            dict(zip(self.tasks, part, strict=True)) for part in zip(*results, strict=True)
        )
