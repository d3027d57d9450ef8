"""A user's own file, which workers get as text. So it imports none of its neighbours."""

import os
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import psutil

import paceline


def claim(file):
    """Whether this is the one process that gets to remove it."""
    try:
        file.unlink()
    except FileNotFoundError:
        return False
    return True


class Watched(gymnasium.Wrapper):
    """CartPole that leaves a file in `folder` for each process that steps or closes it, and has
    whichever fault a file there names, once."""

    def __init__(self, folder):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.folder, self.steps = Path(folder), 0

    def step(self, action):
        self.steps += 1
        (self.folder / f"stepped-{os.getpid()}").touch()
        if self.steps % 16 == 8 and claim(self.folder / "raise"):
            raise RuntimeError("the pole snapped")
        if claim(self.folder / "hang"):
            time.sleep(600)
        return super().step(action)

    def close(self):
        (self.folder / f"closed-{os.getpid()}").touch()


class Curious(paceline.Algorithm):
    """Reads the whole batch, has a loss of its own, and keeps state between updates."""

    defaults: ClassVar = {"epochs": 2}
    updates = 0

    def advantages(self, steps, options):
        advantages, returns = super().advantages(steps, options)
        novelty = np.abs(steps.features - steps.features.mean(axis=0)).sum(axis=1)
        return advantages + novelty, returns

    def value_loss(self, batch, options):
        return (batch.values - batch.returns).abs().mean()

    def metrics(self, steps, options):
        return {"Pushes": steps.actions.sum(), "Told": self.updates}

    def after_update(self, row):
        self.updates = row["Epoch"]


class DiesOnce(paceline.Algorithm):
    """Kills the first learner to reach its fourth estimate, if it finds a file "die"."""

    calls = 0

    def advantages(self, steps, options):
        self.calls += 1
        if self.calls == 4 and claim(Path("die")):
            psutil.Process().kill()
        return super().advantages(steps, options)
