"""Handing a log's rows to a learner, in a run that has no environment."""

from dataclasses import dataclass

import numpy as np

from paceline.data.experience import Experience
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch, take
from paceline.data.sources import Source
from paceline.data.weights import Weights
from paceline.logs import Log


@dataclass
class DatasetCollector:
    """The Collector of a run with no environment. It hands the whole dataset to the first update,
    and empty batches to the later ones, so the learner must keep what it is given."""

    batches: dict[str, SampleBatch]
    steps: int  # how many examples an update trains on; this is added to the run's step count
    masked: frozenset[str]  # the policies whose examples have action masks

    def request(self, weights: dict[str, Weights]) -> None:
        pass

    def receive(self) -> Experience:
        batches = self.batches
        # An empty slice is a view that would keep the dataset in memory. `join` makes a copy.
        self.batches = {name: SampleBatch.join([b.split(0)[0]] * 2) for name, b in batches.items()}
        return Experience(batches, self.steps, self.masked)

    def close(self) -> None:
        pass


def examples_of(log: Log, spec: ModelSpec) -> SampleBatch:
    """The steps to imitate. Where a server recorded a program's steps among its own policy's, they
    are only the program's."""
    batch = log.batch_for(spec)
    steps, begins = batch.steps, np.roll(batch.ends(), 1)
    recorded = steps["sources"] == Source.RECORDED
    if recorded.any() and not recorded.all():
        steps = take(steps, np.flatnonzero(recorded))
        begins = (begins | ~np.roll(recorded, 1))[recorded]
    return SampleBatch.of_episodes(steps, np.flatnonzero(begins))
