"""What chose a step's action, and how that is encoded in messages and stored files."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Source(IntEnum):
    """The `sources` field of a step. Only a POLICY step has a meaningful version."""

    POLICY = 0  # the policy sampled the action
    PAST_SELF = 1  # an earlier snapshot of the policy chose the action, in self-play
    RECORDED = 2  # the user's program chose the action, and gave it to `Episode.record`
    EXPIRED = 3  # the step's reward never came, so nothing may be learned from it

    @property
    def code(self) -> int:
        """The number that messages and files hold as the version of a step with this source."""
        return -self.value


def encode_versions(steps: NDArray[Any]) -> NDArray[np.int64]:
    """Merge the steps' versions and sources into one column, for messages and stored files.

    It holds the version of each step that the policy sampled, and `Source.code` for the rest.
    """
    sources = steps["sources"]
    return np.where(sources == Source.POLICY.value, steps["versions"], -sources.astype(np.int64))


def decode_versions(codes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Undo `encode_versions`. A step that the policy did not sample gets version 0."""
    versions = np.maximum(codes, 0)
    return versions, (versions - codes).astype(np.uint8)
