"""Small PettingZoo environments with known answers."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

METADATA = {"render_modes": []}


class Scripted(ParallelEnv):
    """Each agent lives through the given (first step, last step + 1) spans, seeing the clock and
    earning 1 a step. A span of no length is an agent that ends before it can act."""

    metadata, render_mode = METADATA, None

    def __init__(self, lives, truncates=False):
        self.lives, self.truncates, self.possible_agents = lives, truncates, list(lives)

    def observation_space(self, agent):
        return Box(0, 99, (2,))

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agents):
        return {a: np.array([self.possible_agents.index(a), self.t], np.float32) for a in agents}

    def living(self):
        return [a for a, spans in self.lives.items() if any(s <= self.t < e for s, e in spans)]

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = self.living()
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.t += 1
        ended = [a for a, spans in self.lives.items() if any(e == self.t for _, e in spans)]
        self.agents = self.living()
        everyone = [*ended, *self.agents]
        done, never = {a: a in ended for a in everyone}, dict.fromkeys(everyone, False)
        endings = (never, done) if self.truncates else (done, never)
        rewards = {agent: float(agent in actions) for agent in everyone}
        return self.observe(everyone), rewards, *endings, {agent: {} for agent in everyone}


class Secret(Scripted):
    """The reward is a number that no single agent sees. With `shared`, each sees the other's."""

    def __init__(self, shared=False):
        super().__init__({"agent_0": [(0, 1)], "agent_1": [(0, 1)]})
        self.shared = shared

    def reset(self, seed=None, options=None):
        self.secret = np.random.default_rng(seed).uniform(0, 99, 2).astype(np.float32)
        return super().reset()

    def observe(self, agents):
        others = self.secret[::-1] * self.shared
        return {a: np.array([others[int(a[-1])], 0], np.float32) for a in agents}

    def state(self):
        if self.shared:
            raise NotImplementedError
        return self.secret

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, dict(zip(self.possible_agents, self.secret, strict=True)), *rest
