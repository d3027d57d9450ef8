"""Small environments with known answers, and ways to watch a run."""

import ctypes
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from safetensors.numpy import load_file

import paceline

TOYS = Path(__file__)
LINE = Box(-np.inf, np.inf, (1,))


def train(env, **options):
    """A small, quiet run in this process."""
    small = {"steps": 256, "num_envs": 4, "rollout_len": 16, "actors": 0, "quiet": True}
    return paceline.train(env, **small | options)


def command(*words, **settings):
    words = [sys.executable, "-m", "paceline", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, check=False, **settings)


def saved_arrays(run):
    """The weights and normaliser of a run's latest policy."""
    file = Path(getattr(run, "path", run)) / "policy.safetensors"
    return {name: array.tobytes() for name, array in load_file(file).items()}


def column(run, name):
    return [row[name] for row in run.history]


def timeless(run):
    """The history without the columns that depend on the clock."""
    return [
        {k: v for k, v in row.items() if k not in ("Time", "StepsPerSec")} for row in run.history
    ]


def spying(base=paceline.Algorithm):
    """An algorithm that keeps what each update's estimator saw and gave."""

    class Spy(base):
        def __init__(self):
            self.seen, self.returns = [], []

        def advantages(self, steps, options):
            advantages, returns = super().advantages(steps, options)
            self.seen.append(steps)
            self.returns.append(returns)
            return advantages, returns

    return Spy()


class Toy(gymnasium.Env):
    """Shows its step, pays 1 a step, and ends after `length` steps."""

    observation_space = LINE
    action_space = Discrete(2)

    def __init__(self, length=5, truncates=False):
        self.length, self.truncates = length, truncates

    def observe(self):
        return np.array([self.t], np.float32)

    def info(self):
        return {}

    def pay(self, action):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.t < self.length, "stepped after its end"
        assert self.action_space.contains(action), action
        reward = self.pay(action)
        self.t += 1
        over = self.t == self.length
        ending = (over and not self.truncates, over and self.truncates)
        return self.observe(), reward, *ending, self.info()


class Bandit(Toy):
    """One step, in any spaces, paid by a function of the action."""

    def __init__(self, action_space, pay=lambda action: 0.0, observation_space=LINE, mask=None):
        super().__init__(length=1)
        self.action_space, self.observation_space = action_space, observation_space
        self.pay, self.mask = pay, mask

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def info(self):
        return {} if self.mask is None else {"action_mask": self.mask}


class TakeTurns(Toy):
    """Only action t % 3 is legal at step t. The mask comes by info, observation or method."""

    action_space = Discrete(3)

    def __init__(self, by="info", dtype=np.int8, **settings):
        super().__init__(**settings)
        self.by, self.dtype = by, dtype
        if by == "observation":
            self.observation_space = Dict(seen=LINE, action_mask=Box(0, 1, (3,), dtype))
        if by == "method":
            self.action_masks = self.mask

    def mask(self):
        return (np.arange(3) == self.t % 3).astype(self.dtype)

    def observe(self):
        seen = np.zeros(1, np.float32)
        return {"seen": seen, "action_mask": self.mask()} if self.by == "observation" else seen

    def info(self):
        return {"action_mask": self.mask()} if self.by == "info" else {}

    def pay(self, action):
        assert action == self.t % 3, "illegal action"
        return 1.0


class Drift(Toy):
    """Deterministic given its seed, with episodes of many lengths and mixed actions."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Dict(push=Box(-1, 1, (1,)), side=Discrete(2))

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.length, self.truncates = self.np_random.integers(3, 40), self.np_random.random() < 0.5
        self.t, self.x = 0, self.np_random.normal()
        return self.observe(), {}

    def observe(self):
        return np.array([100 + 10 * self.x, self.t], np.float32)

    def pay(self, action):
        self.x += 0.3 * action["push"][0] + 0.1 * action["side"] + self.np_random.normal(0, 0.1)
        return -abs(self.x)


class Spot(Toy):
    """Pays for saying which half of an image is lit."""

    def __init__(self, shape=(8, 8, 3)):
        super().__init__(length=1)
        self.observation_space = Box(0, 255, shape, np.uint8)

    def observe(self):
        self.side = self.np_random.integers(2)
        image = np.zeros(self.observation_space.shape, np.uint8)
        np.array_split(image, 2, axis=1)[self.side][...] = 255
        return image

    def pay(self, action):
        return float(action == self.side)


class Recall(Toy):
    """Shows a cue, allows only waiting (action 2) for a while, then asks for the cue."""

    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.t, self.cue, self.length = 0, self.np_random.integers(2), self.np_random.integers(3, 7)
        return np.array([2 * self.cue - 1], np.float32), self.info()

    def observe(self):
        return np.zeros(1, np.float32)

    def info(self):
        asking = self.t == self.length - 1
        return {"action_mask": np.array([asking, asking, not asking])}

    def pay(self, action):
        assert self.info()["action_mask"][action], "illegal action"
        return float(action == self.cue)


def scalar_cartpole():
    return gymnasium.make("CartPole-v1")


class Freezes(Toy):
    """Hangs once a file called "freeze" appears. On Linux, whose kernel can end such an actor with
    its trainer, it does not even let go of the GIL."""

    def pay(self, action):
        if Path("freeze").exists():
            Path("frozen").touch()
            (ctypes.PyDLL(None) if sys.platform == "linux" else time).sleep(600)
        return 1.0
