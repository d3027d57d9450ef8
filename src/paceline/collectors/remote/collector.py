"""Where the threads that serve agents meet the training loop."""

import threading
import time
from collections.abc import Mapping

import numpy as np

from paceline.collectors.remote.backlog import Backlog
from paceline.collectors.remote.ledger import Ledger
from paceline.collectors.remote.offer import Offer
from paceline.collectors.remote.recording import Recording
from paceline.experience import Experience
from paceline.weights import Weights
from paceline.wire import relay_pb2 as pb
from paceline.wire.codec import encode_weights
from paceline.wire.fragments import Fragments
from paceline.wire.terms import RelayError

# The learner turns to a backlog's leftovers when no steps have come for the first of these
# times, or when it has waited the second for a batch.
_SILENCE_SECONDS, _PATIENCE_SECONDS = 0.3, 2.0


class Closed(Exception):  # noqa: N818 - it is how a server stops, not a failure
    """Ends the training loop, which leaves a checkpoint."""


class StoppedError(RelayError):
    pass


class RemoteCollector:
    def __init__(
        self,
        offers: Mapping[str, Offer],
        ledger: Ledger,
        steps_left: int,
        recording: Recording | None,
    ) -> None:
        self.offers, self.ledger = offers, ledger
        self.backlogs = {name: Backlog(offer.batching) for name, offer in offers.items()}
        self.weights: dict[str, tuple[Weights, pb.Weights]] = {}
        self.finished = False  # the run takes no more steps
        self._steps_left, self._recording = steps_left, recording
        self._reported_drops, self._heard_at, self._closed = 0, 0.0, False
        self._changed = threading.Condition()

    def request(self, weights: dict[str, Weights]) -> None:
        for name, own in weights.items():
            if name not in self.weights or self.weights[name][0].version != own.version:
                message = encode_weights(own)
                with self._changed:
                    self.backlogs[name].advance(own.version)
                    self.weights[name] = (own, message)

    def receive(self) -> Experience:
        asked_at = time.monotonic()
        with self._changed:
            while not (batches := self._take(asked_at)):
                queued = any(backlog.steps for backlog in self.backlogs.values())
                self._changed.wait(_SILENCE_SECONDS if queued else None)
            dropped = sum(backlog.dropped.total() for backlog in self.backlogs.values())
        dropped, self._reported_drops = dropped - self._reported_drops, dropped
        return Experience(
            {name: batch.rollouts(self.offers[name].blueprint) for name, batch in batches.items()},
            sum(map(len, batches.values())),
            masked=frozenset(n for n, batch in batches.items() if not batch.steps["masks"].all()),
            dropped=dropped,
        )

    def close(self) -> None:
        """From any thread: `receive` raises Closed from now on."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def submit(
        self, policy: str, client: str, fragments: Fragments, sequence: int | None
    ) -> tuple[pb.Intake, int]:
        """Queue a client's steps. Returns what became of them, and how many were too old.

        With a `sequence`, the client keeps steps that find no room. Without, they are lost.
        """
        backlog = self.backlogs[policy]
        with self._changed:
            if self.finished:
                return pb.FINISHED, 0
            if sequence is not None and sequence <= self.ledger.note(client):
                return pb.TAKEN, 0
            if self._closed and self._steps_left > 0 and sequence is not None:
                raise StoppedError("It has stopped training. Keep the steps for its next start.")
            crowded = backlog.make_room()
            if backlog.full:
                backlog.dropped["no_room"] += len(fragments) if sequence is None else 0
                return pb.FULL, 0
            # A server that went back to a checkpoint hears of versions that it has yet to reach.
            versions = fragments.steps["versions"]
            np.minimum(versions, backlog.version, out=versions)
            too_old = backlog.add(fragments)
            self.ledger.note(client, sequence or 0)
            self._heard_at = time.monotonic()
            self._changed.notify()
        if self._recording:
            self._recording.add(policy, client, fragments)
        return pb.CROWDED if crowded else pb.TAKEN, too_old

    def _take(self, asked_at: float) -> dict[str, Fragments]:
        if self._closed:
            raise Closed
        now = time.monotonic()
        leftovers = now - self._heard_at >= _SILENCE_SECONDS or now - asked_at >= _PATIENCE_SECONDS
        available = {name: own.available(leftovers) for name, own in self.backlogs.items()}
        # A run's last update does not wait for a full batch, which may never come.
        batches, last = {}, sum(available.values()) >= self._steps_left
        for name, backlog in self.backlogs.items():
            if backlog.ready(leftovers) or last:
                most = min(available[name], self._steps_left) if last else self._steps_left
                if batch := backlog.take(most, leftovers):
                    batches[name] = batch
                    self._steps_left -= len(batch)
        return batches
