"""A discount and a lambda that follow the episodes seen.

With many agents, the others' exploration is noise in every return, and a short horizon lets in less
of it. But it must reach the reward, even where no observation lets a critic carry that back.
"""

from dataclasses import dataclass

import numpy as np

from paceline.data.sample_batch import Ending, SampleBatch

COLUMNS = {"gamma": "Gamma", "lam": "Lam"}
# Each horizon, 1 / (1 - x), is the longest of: a floor; a share of an episode, up to a ceiling; and
# a multiple of the steps from one reward to the next.
_RULES = {"gamma": (10.0, 0.4, 100.0, 3.0), "lam": (3.0, 0.13, 20.0, 1.0)}
_NEWEST_SHARE = 0.1  # of an update, in the running means


@dataclass
class Horizon:
    """Running means of one policy's episodes and rewards."""

    updates: int = 0
    length: float = 0.0
    # Of a reward's distance from the usual one, so that a cost for each step does not count.
    size: float = 0.0
    square: float = 0.0

    def follow(self, batch: SampleBatch) -> dict[str, float]:
        """Take a batch in, and return `gamma` and `lam` for it."""
        self.updates += 1
        share, heads = max(_NEWEST_SHARE, 1 / self.updates), batch.heads
        lengths, ended = heads["first_steps"] + heads["lengths"], heads["endings"] != Ending.OPEN
        if ended.any():
            self.length += share * (float(lengths[ended].mean()) - self.length)
        self.length = max(self.length, float(lengths[~ended].mean()) if not ended.all() else 0)
        rewards = batch.steps["rewards"].astype(float)
        gaps = np.abs(rewards - np.median(rewards))
        self.size += share * (float(gaps.mean()) - self.size)
        self.square += share * (float(np.square(gaps).mean()) - self.square)
        # If one step in n pays, this is n.
        spacing = min(self.square / self.size / self.size if self.size else np.inf, self.length)
        return {
            name: 1 - 1 / max(floor, min(part * self.length, ceiling), multiple * spacing)
            for name, (floor, part, ceiling, multiple) in _RULES.items()
        }
