"""The environments that the stored runs name. Changing one makes those runs impossible to resume.

They only add and multiply, so that every processor replays an episode to the same bits.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import AECEnv, ParallelEnv

import paceline


class Corridor(gymnasium.Env):
    """Step left, stay or step right, to the far end. One of the three is forbidden each time."""

    def __init__(self, length=4):
        self.length = length
        self.observation_space, self.action_space = Box(-9, 9, (3,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        observation, mask = self.look()
        return observation, {"action_mask": mask}

    def step(self, action):
        self.place, self.time = max(0, self.place + int(action) - 1), self.time + 1
        (observation, mask), arrived = self.look(), self.place == self.length
        return observation, arrived - 0.125, arrived, self.time == 11, {"action_mask": mask}

    def look(self):
        forbidden = self.np_random.integers(3)
        observation = np.array([self.place, self.time / 4, forbidden], np.float32)
        return observation, np.arange(3) != forbidden


class Drift(gymnasium.Env):
    """Push a point to the origin. It never ends by itself."""

    observation_space, action_space = Box(-99, 99, (2,)), Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.np_random.integers(-8, 9, 2).astype(np.float32) / 4
        return self.point, {}

    def step(self, action):
        self.point = self.point + action / 4
        return self.point, -float(np.abs(self.point).sum()), False, False, {}


class Slide(Drift):
    """The same with one control, which pushes the point along a diagonal."""

    action_space = Box(-2, 2, (1,))


class Switches(gymnasium.Env):
    """Set two switches to the positions that are shown. Each one that is right earns its prize."""

    observation_space, action_space = Box(0, 9, (2,)), MultiDiscrete([3, 2])

    def __init__(self, prizes=(1.0, 1.0)):
        self.prizes = prizes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = float(np.sum((action == self.shown) * self.prizes)), self.time + 1
        return self.look(), reward, self.time == 7, False, {}

    def look(self):
        self.shown = self.np_random.integers([3, 2])
        return self.shown.astype(np.float32)


class Tank(paceline.CompiledEnv):
    """Keep a leaking tank at its mark."""

    observation_space, action_space = Box(-99, 99, (2,)), Discrete(3)
    state = np.dtype([("level", "f8"), ("last", "i1")])
    params = {"mark": 2.0, "flows": np.array([0.0, 0.5, 1.0])}  # noqa: RUF012 - as in the manual
    max_episode_steps = 7

    @staticmethod
    def reset_state(s, p, rng):
        s.level = rng.integers(0, 5)

    @staticmethod
    def step_state(s, p, action, rng):
        s.level += p.flows[action] - rng.integers(0, 3) / 2
        s.last = action
        return -abs(s.level - p.mark), False

    @staticmethod
    def observe(s, p, obs):
        obs[0], obs[1] = s.level, s.last


class Screen(gymnasium.Env):
    """Name the lit column of an image."""

    observation_space = Dict(camera=Box(0, 255, (5, 5, 1), np.uint8), clock=Discrete(8))
    action_space = Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = float(action == self.lit), self.time + 1
        return self.look(), reward, self.time == 7, False, {}

    def look(self):
        self.lit = self.np_random.integers(5)
        camera = self.np_random.integers(0, 64, (5, 5, 1), np.uint8)
        camera[:, self.lit] = 255
        return {"camera": camera, "clock": self.time}


class Panel(gymnasium.Env):
    """Every other kind of space, nested."""

    observation_space = Tuple([Box(0, 9, (2,), np.int32), MultiBinary(2), MultiDiscrete([2, 3])])
    action_space = Dict(
        dial=Box(0, 5, (1,)),
        gear=Discrete(3, start=-1),
        keys=MultiDiscrete([3, 2]),
        lamps=MultiBinary(2),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        reward = float(action["gear"] + action["keys"][0] - action["lamps"][1] + action["dial"][0])
        return self.look(), reward, self.time == 5, False, {}

    def look(self):
        draw = self.np_random.integers
        return draw(0, 10, 2, np.int32), draw(0, 2, 2, np.int8), draw([2, 3])


class Chase(ParallelEnv):
    """Two hunters guess where one runner goes, on a ring."""

    metadata, render_mode = {"render_modes": []}, None
    possible_agents = ("hunter_0", "hunter_1", "runner_0")

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(2 if agent == "runner_0" else 3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.places = self.np_random.integers(4, size=3)
        return self.look(), self.each({})

    def step(self, actions):
        self.places = (self.places + [actions[agent] for agent in self.agents]) % 4
        self.time += 1
        caught = (self.places[:2] == self.places[2]).astype(float)
        rewards = dict(zip(self.agents, [*caught, -caught.sum()], strict=True))
        if self.time == 7:
            self.agents = []
        return self.look(), rewards, self.each(False), self.each(self.time == 7), self.each({})

    def state(self):
        return self.places.astype(np.float32)

    def look(self):
        places = zip(self.possible_agents, self.places, strict=True)
        return {agent: np.array([place, self.time], np.float32) for agent, place in places}

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


class Nim(AECEnv):
    """Take one to three stones in turn. Whoever takes the last wins."""

    metadata, render_mode = {"render_modes": []}, None
    possible_agents = ("player_1", "player_2")

    def observation_space(self, agent):
        return Dict(observation=Box(0, 20, (1,)), action_mask=Box(0, 1, (3,), np.int8))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.agents, self.stones = list(self.possible_agents), self.np_random.integers(12, 20)
        self.rewards, self._cumulative_rewards = self.each(0.0), self.each(0.0)
        self.terminations, self.truncations = self.each(False), self.each(False)
        self.infos, self.agent_selection = self.each({}), "player_1"

    def observe(self, agent):
        mask = (np.arange(3) < self.stones).astype(np.int8)
        return {"observation": np.array([self.stones], np.float32), "action_mask": mask}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.stones -= action + 1
        self.agent_selection = self.agents[1 - self.agents.index(mover)]
        if not self.stones:
            self.rewards, self.terminations = self.each(-1.0) | {mover: 1.0}, self.each(True)
            self._accumulate_rewards()

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)
