"""All that a server holds of one policy."""

import time

import numpy as np

from paceline.data.sample_batch import SampleBatch
from paceline.data.weights import Weights
from paceline.relay.server.endpoint import PolicyEndpoint
from paceline.relay.server.experience_queue import ExperienceQueue
from paceline.relay.server.releases import Releases
from paceline.relay.server.selection import learnable
from paceline.relay.server.side_returns import SideReturns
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
        served, queue = self.releases.served, self.queue
        self._received += len(batch)
        queue.dropped["expired"] += expired
        self._returns.add(batch, served)
        if not self.endpoint.batching.replays:
            oldest = queue.version - self.endpoint.release_lag
            critic = not self.endpoint.fragment_config.whole_episodes
            batch = learnable(batch, served, oldest, critic=critic)
        # A server that went back to a checkpoint hears of versions that it has yet to reach.
        np.minimum(batch.steps["versions"], queue.version, out=batch.steps["versions"])
        return len(batch), queue.add(batch)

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
