"""What passes between the trainer and a learner process."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline.collectors.service import Service
from paceline.envs import Pulse
from paceline.imports import Reference
from paceline.training.placement import Placement
from paceline.training.scoreboard import Lesson


@dataclass(frozen=True)
class Assignment:
    """How one learner begins."""

    rank: int
    placement: Placement  # with this learner's device
    algorithm: bytes  # pickled, since `algorithm_source` may have to be imported first
    algorithm_source: Reference | None
    checkpoint: dict[str, Any]
    restarts: int  # of its actors: unless 0, they start new episodes

    def open(self, pulse: Pulse) -> Service:
        from paceline.training.group.member import Member  # the trainer needs no PyTorch

        return Member(self, pulse)


class Report(NamedTuple):
    """One learner's account of an update."""

    lessons: dict[str, Lesson]  # the steps and episodes of its shard, with the figures of all
    checksum: int  # of its weights
    learners: dict[str, Any] | None  # the state of each policy's Learner, from learner 0 only
