"""Which episodes of a log a policy has learned from, so that it is never judged on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]  # an evenly spread hash for each episode, or each single decision
Flags = NDArray[np.bool_]

ASIDE_EVERY = 4  # one episode in this many is kept aside. Policy files depend on it.
_MOST_KEYS = 16_384


def is_aside(keys: Keys) -> Flags:
    return np.asarray(keys % ASIDE_EVERY == 0)


@dataclass(frozen=True)
class SeenEpisodes:
    """The keys that a policy has learned from. Of a large log, it holds only the smallest ones,
    which are a random sample: enough to recognise the log, or a part of it."""

    keys: Keys  # sorted
    kept_aside: bool  # if so, the policy has seen no key that `is_aside`

    @classmethod
    def of(cls, keys: Keys) -> "SeenEpisodes":
        return cls(np.sort(keys)[:_MOST_KEYS], not is_aside(keys).any())

    def unseen(self, keys: Keys) -> Flags:
        """For each episode of a log, whether the policy has certainly not learned from it."""
        seen = np.isin(keys, self.keys)
        if len(self.keys) < _MOST_KEYS:
            return ~seen
        suspect = ~(is_aside(keys) & self.kept_aside)
        in_sample = keys <= self.keys[-1]
        is_another_log = (suspect & in_sample).any() and not seen.any()
        return np.asarray(~seen & (is_another_log | in_sample | ~suspect))

    def describe(self) -> dict[str, Any]:
        return {"keys": self.keys.view(np.uint8), "kept_aside": self.kept_aside}

    @classmethod
    def rebuild(cls, description: dict[str, Any] | None) -> "SeenEpisodes | None":
        if not description:
            return None
        keys = np.array(description["keys"], np.uint8).view(np.uint64)
        return cls(keys, bool(description["kept_aside"]))
