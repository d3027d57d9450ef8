"""Choosing gamma and lambda from the length of episodes and the spacing of rewards.

A decay factor x has a horizon of 1 / (1 - x) steps. A short horizon keeps noise, such as other
agents' exploration, out of the advantages. But the horizon must reach from an action to its reward,
since a critic cannot carry the reward back if the observations show no sign of it.
"""

from dataclasses import dataclass

from paceline.data.sample_batch import Ending
from paceline.data.steps import Records

_GAMMA_SPACINGS = 3.0  # gamma's horizon, as a multiple of the steps between two rewards
_NEWEST_SHARE = 0.1  # the least weight of the latest update in the running mean


@dataclass
class Horizon:
    """The running mean length of one policy's episodes, and the horizons that suit it."""

    updates: int = 0
    length: float = 0.0

    def follow(self, heads: Records) -> None:
        """Take in a batch's trajectories. Episodes that are still open give a lower bound."""
        self.updates += 1
        share = max(_NEWEST_SHARE, 1 / self.updates)
        lengths, ended = heads["first_steps"] + heads["lengths"], heads["endings"] != Ending.OPEN
        if ended.any():
            self.length += share * (float(lengths[ended].mean()) - self.length)
        if not ended.all():
            self.length = max(self.length, float(lengths[~ended].mean()))

    def for_many_agents(self, reward_spacing: float) -> dict[str, float]:
        """Return `gamma` and `lam`. Each horizon is a bounded fraction of the episode length, or
        longer if rewards are far apart. A `reward_spacing` of 0 (unknown) means one episode."""
        spacing = min(reward_spacing or self.length, self.length)
        gamma_steps = max(10.0, min(0.4 * self.length, 100.0), _GAMMA_SPACINGS * spacing)
        lam_steps = max(3.0, min(0.13 * self.length, 20.0), spacing)
        return {"gamma": 1 - 1 / gamma_steps, "lam": 1 - 1 / lam_steps}

    def least_gamma(self, reward_spacing: float) -> float:
        """The discount whose horizon is _GAMMA_SPACINGS times the steps between two rewards."""
        return 1 - 1 / max(1.0, _GAMMA_SPACINGS * min(reward_spacing, self.length))
