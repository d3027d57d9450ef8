"""A discount and a lambda that follow the episodes seen.

A short horizon lets less noise into the advantages, above all that of other agents' exploration.
But it must reach the reward, even where no observation lets a critic carry that back.
"""

from dataclasses import dataclass

from paceline.data.sample_batch import Ending
from paceline.data.steps import Records

# With many agents, each horizon, 1 / (1 - x), is the longest of: a floor; a share of an episode, up
# to a ceiling; and a multiple of the steps from one reward to the next.
_RULES = {"gamma": (10.0, 0.4, 100.0, 3.0), "lam": (3.0, 0.13, 20.0, 1.0)}
_NEWEST_SHARE = 0.1  # of an update, in the running mean


@dataclass
class Horizon:
    """The running mean length of one policy's episodes."""

    updates: int = 0
    length: float = 0.0

    def follow(self, heads: Records) -> None:
        self.updates += 1
        share = max(_NEWEST_SHARE, 1 / self.updates)
        lengths, ended = heads["first_steps"] + heads["lengths"], heads["endings"] != Ending.OPEN
        if ended.any():
            self.length += share * (float(lengths[ended].mean()) - self.length)
        self.length = max(self.length, float(lengths[~ended].mean()) if not ended.all() else 0)

    def for_many_agents(self, reward_spacing: float) -> dict[str, float]:
        """`gamma` and `lam`. Until a reward has stood out, they span the episode."""
        spacing = min(reward_spacing or self.length, self.length)
        return {
            name: 1 - 1 / max(floor, min(part * self.length, ceiling), multiple * spacing)
            for name, (floor, part, ceiling, multiple) in _RULES.items()
        }

    def least_gamma(self, reward_spacing: float) -> float:
        """The discount that reaches from one reward to the next."""
        return 1 - 1 / max(1.0, _RULES["gamma"][-1] * min(reward_spacing, self.length))
