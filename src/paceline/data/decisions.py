"""One-step decisions and their rewards, which a server joins by id."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.data.sample_batch import SampleBatch
from paceline.data.steps import Flags, Records

RULE_VERSION = -1  # the version of a decision that the user's rule made
_NEARLY_CERTAIN = -1e-30  # stands for the logarithm of 1, since 0 means "unknown"


class Side(IntEnum):
    """What chose an action. The first four share the traffic, and index `chances` and `shares`."""

    RELEASED = 0
    CANDIDATE = 1  # a frozen snapshot, on trial
    LATEST = 2
    RULE = 3
    RECORDED = 4  # the program chose by itself


class Decision(NamedTuple):
    """One decision, in a form that is cheap to make. The fields after `step` are a CHOICE."""

    id: str
    step: bytes  # one record of `ModelSpec.step_type`, without a reward
    time: float  # when it was made, in seconds since 1970, by this process's clock
    side: int
    version: int  # of the policy that chose; RULE_VERSION; or -2 if the program chose
    probability: float  # of the action, over all sides together; NaN if unknown
    chances: Sequence[float]  # of the action, under each side; NaN where unknown
    shares: Sequence[float]  # of the traffic, for each side
    versions: Sequence[int]  # that each side played


# How a decision was made. Ledgers store these records, so the layout must not change.
CHOICE = np.dtype(
    [
        ("time", "<f8"),
        ("side", "u1"),
        ("version", "<i8"),
        ("probability", "<f8"),
        ("chances", "<f4", (4,)),
        ("shares", "<f4", (4,)),
        ("versions", "<i8", (4,)),
    ]
)


class Reward(NamedTuple):
    """The outcome of the decision with the same id."""

    id: str
    value: float
    metrics: Mapping[str, float]
    time: float  # when it was given, as for a Decision


@dataclass(frozen=True)
class Settled:
    """Decisions whose rewards are final, in the order in which they were made."""

    ids: list[str]
    steps: Records  # with their rewards; only a policy's own choice has the source POLICY
    choices: Records  # a CHOICE for each
    rewarded: Flags  # False where no reward came, so that the step has `default_reward`
    metrics: list[Mapping[str, float]]
    # Their places in the server's ledger, which rise. They are the episodes' numbers too.
    keys: NDArray[np.int64] = field(default_factory=lambda: np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.ids)

    def metric(self, name: str) -> NDArray[np.float64]:
        """One metric of every decision: 0 where no reward came, and NaN where a reward lacks it."""
        given = np.array([metrics.get(name, math.nan) for metrics in self.metrics], float)
        return np.where(self.rewarded, given, 0.0)

    def batch(self) -> SampleBatch:
        """The decisions as episodes of one step."""
        batch = SampleBatch.of_episodes(self.steps, np.arange(len(self)))
        batch.heads["returns"], batch.heads["episodes"] = self.steps["rewards"], self.keys
        return batch


def recorded_log_prob(probability: float | None) -> float:
    """What `log_probs` holds for a step that the program chose. It is 0 only if unknown."""
    if probability is None or math.isnan(probability):
        return 0.0
    return math.log(probability) or _NEARLY_CERTAIN


def choices_of(decisions: Sequence[Decision]) -> NDArray[Any]:
    return np.array([decision[2:] for decision in decisions], CHOICE)
