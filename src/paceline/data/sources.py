"""What chose a step's action, and how messages and stored files say so."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Source(IntEnum):
    """The `sources` field of a step. Only a POLICY step has a meaningful version."""

    POLICY = 0  # the policy sampled the action
    PAST_SELF = 1  # an earlier snapshot of the policy played this seat, in self-play
    RECORDED = 2  # the user's program chose the action, and gave it to `Episode.record`
    EXPIRED = 3  # the step's reward never came, so nothing may be learned from it

    @property
    def code(self) -> int:
        """The number that messages and stored files give such a step in place of a version."""
        return -self.value


def encode_versions(steps: NDArray[Any]) -> NDArray[np.int64]:
    """The one column that stands for versions and sources in messages and stored files.

    It holds the version of each step that the policy sampled, and `Source.code` for the rest.
    """
    sources = steps["sources"]
    return np.where(sources == Source.POLICY.value, steps["versions"], -sources.astype(np.int64))


def decode_versions(codes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Split a column of `encode_versions` into versions and sources. A code gives version 0."""
    versions = np.maximum(codes, 0)
    return versions, (versions - codes).astype(np.uint8)
