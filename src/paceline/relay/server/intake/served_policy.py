"""All that a server holds of one policy."""

import time
from dataclasses import replace

import numpy as np

from paceline.data.sample_batch import SampleBatch
from paceline.data.weights import Weights
from paceline.relay.server.intake.endpoint import PolicyEndpoint
from paceline.relay.server.intake.experience_queue import ExperienceQueue
from paceline.relay.server.intake.selection import learnable, select
from paceline.relay.server.releases.decisions import Releases
from paceline.relay.server.releases.side_returns import SideReturns
from paceline.wire import relay_pb2 as pb

_EVENTS_SHOWN = 10


class ServedPolicy:
    """A policy's endpoint, releases, queue and counts. The collector's lock guards the latter."""

    def __init__(self, name: str, endpoint: PolicyEndpoint, releases: Releases) -> None:
        self.name, self.endpoint, self.releases = name, endpoint, releases
        self.queue = ExperienceQueue(endpoint.batching)
        self._returns, self._received, self._updated_at = SideReturns(), 0, time.monotonic()

    def advance(self, weights: Weights) -> None:
        self.queue.advance(weights.version)
        self._updated_at = time.monotonic()

    def take_in(self, batch: SampleBatch, expired: int) -> tuple[int, int]:
        """Returns how many of the steps are for the learner, and how many of those are too old."""
        self._received += len(batch)
        self.queue.dropped["expired"] += expired
        self._returns.add(batch, self.releases.served)
        batch = self.for_learner(batch)
        return len(batch), self.enqueue(batch)

    def for_learner(self, batch: SampleBatch, skipped: int = 0) -> SampleBatch:
        """The steps to learn from. Since they came, a restart has `skipped` so many versions."""
        critic = not self.endpoint.fragment_config.whole_episodes
        versions, withdrawn = batch.steps["versions"], self.releases.history.withdrawn
        sent, kept = len(batch), (versions < withdrawn.start) | (versions >= withdrawn.stop)
        batch = select(batch, kept, may_cut=critic)
        self.queue.dropped["rollback"] += sent - len(batch)
        if self.endpoint.batching.replays:
            return batch
        oldest = self.queue.version - skipped - self.endpoint.release_lag
        return learnable(batch, self.releases.served, oldest, critic=critic)

    def enqueue(self, batch: SampleBatch, skipped: int = 0) -> int:
        """Returns how many steps were too old. Versions that were `skipped` do not age them."""
        versions, latest = batch.steps["versions"], self.queue.version
        # Agents that come from another run may name versions that this one has yet to reach.
        if skipped or (versions > latest).any():
            batch = replace(batch, steps=batch.steps.copy())  # the recording keeps the true ones
            later = np.where(versions >= 0, versions + skipped, versions)
            batch.steps["versions"] = np.minimum(later, latest)
        return self.queue.add(batch)

    def status(self) -> pb.PolicyStatus:
        served, queue, events = self.releases.served, self.queue, self.releases.history.events
        return pb.PolicyStatus(
            policy=self.name,
            released=served.released.version,
            latest=queue.version,
            canary=served.canary.share if served.canary.block_steps else 1,
            received=self._received,
            learned=queue.learned,
            queued=queue.steps,
            dropped=queue.dropped,
            lag=queue.lag,
            seconds_since_update=time.monotonic() - self._updated_at,
            sides=self._returns.describe(served),
            history=[pb.ReleaseEvent(time=at, text=text) for at, text in events[-_EVENTS_SHOWN:]],
        )
