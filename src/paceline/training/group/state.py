"""The trainer's copy of what a group of learners has learned."""

from dataclasses import dataclass, field

import numpy as np

from paceline.blueprint import Blueprint
from paceline.engines import make_engine
from paceline.experience import Experience
from paceline.learning.learner import Learner
from paceline.runs.progress import Row
from paceline.training.group.assignment import Report
from paceline.training.scoreboard import Lesson
from paceline.training.state import RunState


@dataclass(frozen=True)
class Learned(Experience):
    """An update that has been made. Its rollouts stayed with the learners."""

    reports: list[Report] = field(default_factory=list)


class GroupState(RunState):
    """Its learners do no learning. They hold a copy of the group's state after every update,
    for checkpoints and for restarting the group."""

    last_row: Row | None = None  # that the group's copies of the algorithm have yet to see

    def learn(self, experience: Experience) -> dict[str, Lesson]:
        assert isinstance(experience, Learned)
        reports = experience.reports
        for name, saved in (reports[0].learners or {}).items():
            self.learners[name].restore(saved)
        return {name: _join([r.lessons[name] for r in reports]) for name in reports[0].lessons}

    def after_update(self, row: Row) -> None:
        super().after_update(row)
        self.last_row = row

    def _new_learner(self, blueprint: Blueprint, seed: int) -> Learner:
        options = self.options.model_copy(update={"device": "cpu"})
        engine = make_engine(blueprint, options, self.algorithm, seed)
        return Learner(blueprint, self.algorithm, options, engine, seed)


def _join(shards: list[Lesson]) -> Lesson:
    return Lesson(
        sum(shard.steps for shard in shards),
        shards[0].figures,
        np.concatenate([shard.episode_returns for shard in shards]),
        np.concatenate([shard.episode_lengths for shard in shards]),
    )
