"""Where the threads that serve agents meet the training loop."""

import threading
import time
from collections.abc import Callable, Mapping

from paceline.data.experience import Experience
from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.weights import Weights
from paceline.errors import FileError
from paceline.relay.server.intake.backlog import Backlog, Queued, Upload
from paceline.relay.server.intake.journal import Journal
from paceline.relay.server.intake.recording import Recording
from paceline.relay.server.intake.selection import select
from paceline.relay.server.intake.sequence_tracker import SequenceTracker
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.throttle import Throttle
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import EXPIRED, RECORDED, RelayError

# The learner turns to a queue's leftovers when no steps have come for the first of these
# times, or when it has waited the second for a batch.
_SILENCE_SECONDS, _PATIENCE_SECONDS = 0.3, 2.0


class Closed(Exception):  # noqa: N818 - it is how a server stops, not a failure
    """Ends the training loop, which leaves a checkpoint."""


class StoppedError(RelayError):
    pass


class RemoteCollector:
    """A Collector whose experience is whatever remote agents submit.

    An upload is in the journal before it has any effect, and in the recording before its reply.
    """

    def __init__(
        self,
        policies: Mapping[str, ServedPolicy],
        sequences: SequenceTracker,
        journal: Journal,
        steps_left: int,
        recording: Recording | None,
        housekeeping: Callable[[], None],
        warn: Throttle,
    ) -> None:
        """The training thread calls `housekeeping` between updates, however long they are apart."""
        self.policies, self.sequences, self.warn = policies, sequences, warn
        self.queues = {name: policy.queue for name, policy in policies.items()}
        self.finished = False  # the run takes no more steps
        self._journal, self._housekeeping = journal, housekeeping
        self._steps_left, self._recording = steps_left, recording
        self._reported_drops, self._heard_at, self._closed = 0, 0.0, False
        self._changed = threading.Condition()

    def request(self, weights: dict[str, Weights]) -> None:
        for name, own in weights.items():
            policy = self.policies[name]
            if policy.queue.version != own.version:
                with self._changed:
                    policy.advance(own)
                policy.releases.offer(own)

    def receive(self) -> Experience:
        asked_at = time.monotonic()
        while True:
            self._housekeeping()
            with self._changed:
                if batches := self._take(asked_at):
                    dropped = sum(queue.dropped.total() for queue in self.queues.values())
                    break
                self._changed.wait(_SILENCE_SECONDS)
        dropped, self._reported_drops = dropped - self._reported_drops, dropped
        steps = sum(map(len, batches.values()))
        rewards = sum(float(batch.steps["rewards"].sum(dtype=float)) for batch in batches.values())
        episodes = sum(len(batch.finished_episodes()[0]) for batch in batches.values())
        return Experience(
            batches,
            steps,
            masked=frozenset(n for n, batch in batches.items() if not batch.steps["masks"].all()),
            dropped=dropped,
            metrics={"RewardPerStep": rewards / steps, "Episodes": episodes},
            current={name: self.queues[name].current for name in batches},
        )

    def close(self) -> None:
        """From any thread: `receive` raises Closed from now on."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def submit(
        self, policy: str, client: str, batch: SampleBatch, sequence: int | None
    ) -> tuple[pb.Intake, int]:
        """Queue a client's steps. Returns what became of them, and how many were too old.

        With a `sequence`, the client keeps steps that cannot be taken. Without, they are lost to
        the learner, and the caller must `flush_recording` before it answers the client.
        """
        arrived = select(batch, batch.steps["versions"] != EXPIRED)
        upload = Upload(policy, client, sequence or 0, arrived)
        try:
            if self._recording and self._recording.failing:
                self._recording.flush()
            outcome = self._take_in(upload, expired=len(batch) - len(arrived))
            if self._recording and sequence:  # also for a resend, whose first try may be waiting
                self._recording.flush()
        except FileError as error:
            self.warn("disk", f"Steps are refused, as they cannot be stored. {error}")
            if sequence:
                raise StoppedError(f"It cannot store steps, so keep them. {error}") from None
            with self._changed:
                self.queues[policy].dropped["no_room"] += len(arrived)
            return pb.FULL, 0
        self._warn_of_waste(policy, arrived)
        return outcome

    def flush_recording(self) -> bool:
        """Says whether all that the journal held is now recorded, or need not be."""
        try:
            if self._recording:
                self._recording.flush()
        except FileError as error:
            self.warn("disk", f"Some steps wait in the journal to be recorded. {error}")
            return False
        return True

    def recover(self, backlog: Backlog, skipped: Mapping[str, int]) -> None:
        """At a start: take in again what the checkpoint has not learned, and record what a kill
        left unrecorded. Each learner has `skipped` some version numbers."""
        for upload in filter(None, map(self._decode, backlog.restored())):
            self.policies[upload.policy].enqueue(upload.batch, skipped[upload.policy])
        recording = self._recording
        recorded = {name: recording.uploads_held(name) for name in skipped} if recording else {}
        for number, entry in self._journal.read(backlog.mark):
            if not (journaled := self._decode(entry)):
                continue
            name, client, sequence, batch = journaled
            self.sequences.remember(client, sequence)
            if recording and number >= recorded[name]:
                recording.add(number, journaled)
            if number >= backlog.mark:
                policy = self.policies[name]
                policy.enqueue(policy.for_learner(batch, skipped[name]), skipped[name])
        self.flush_recording()

    def look_at_queues(self) -> tuple[int, Queued]:
        """For a checkpoint: a mark in the journal, and the steps that wait at that moment."""
        with self._changed:
            return self._journal.mark(), {name: own.waiting() for name, own in self.queues.items()}

    def forget_uploads_before(self, mark: int) -> None:
        """Once a checkpoint with that mark is on disk."""
        if self.flush_recording():
            self._journal.delete_before(mark)

    def roll_back(self, policy: str) -> None:
        with self._changed:
            self.queues[policy].roll_back()

    def score(self, policy: str, report: pb.ScoreRequest) -> None:
        try:
            self.policies[policy].releases.score(report)
        except FileError as error:  # no fault of the client's
            self.warn("disk", f"The trial goes on, as its verdict cannot be saved. {error}")

    def status(self) -> pb.StatusReply:
        with self._changed:
            state = "finished" if self.finished else "stopped" if self._closed else "training"
            policies = [policy.status() for policy in self.policies.values()]
        return pb.StatusReply(state=state, agents=self.sequences.present(), policies=policies)

    def _decode(self, stored: bytes) -> Upload | None:
        """The server's own samples are stored unchecked, and one must not prevent every start."""
        specs = {name: policy.endpoint.spec for name, policy in self.policies.items()}
        try:
            return Upload.decode(stored, specs)
        except RelayError as error:
            self.warn("stored", f"Some steps from before the restart are left out: {error}")
            return None

    def _take_in(self, upload: Upload, expired: int) -> tuple[pb.Intake, int]:
        name, client, sequence, batch = upload
        queue, entry = self.queues[name], upload.encode()
        with self._changed:
            if self.finished:
                return pb.FINISHED, 0
            if sequence and sequence <= self.sequences.note(client):
                return pb.TAKEN, 0
            if self._closed and self._steps_left > 0 and sequence:
                raise StoppedError("It has stopped training. Keep the steps for its next start.")
            crowded = queue.make_room()
            if queue.full and sequence:
                return pb.FULL, 0
            if self._recording:
                self._recording.add(self._journal.append(entry), upload)
            elif not queue.full:
                self._journal.append(entry)
            if queue.full:
                queue.dropped["no_room"] += len(batch)
                return pb.FULL, 0
            for_learner, too_old = self.policies[name].take_in(batch, expired)
            self.sequences.note(client, sequence)
            if for_learner:
                self._heard_at = time.monotonic()
                self._changed.notify()
        return pb.CROWDED if crowded else pb.TAKEN, too_old

    def _warn_of_waste(self, policy: str, batch: SampleBatch) -> None:
        kept = self._recording or self.policies[policy].endpoint.batching.replays
        if not kept and (batch.steps["versions"] == RECORDED).any():
            self.warn(
                "recorded",
                "Steps of episode.record are thrown away. To keep them for imitate, start the "
                "server with record=True. sac and dqn learn from them.",
            )
        canary = self.policies[policy].releases.served.canary
        if canary.trial:
            heads = batch.heads[batch.heads["endings"] == Ending.TERMINATED]
            if (heads["first_steps"] + heads["lengths"] > canary.block_steps).any():
                self.warn(
                    "blocks",
                    f"Episodes end after more than {canary.block_steps:,} steps, so trials compare "
                    "their blocks, not their returns. Raise block_steps above the longest.",
                )

    def _take(self, asked_at: float) -> dict[str, SampleBatch]:
        if self._closed:
            raise Closed
        now = time.monotonic()
        leftovers = now - self._heard_at >= _SILENCE_SECONDS or now - asked_at >= _PATIENCE_SECONDS
        available = {name: own.available(leftovers) for name, own in self.queues.items()}
        # A run's last update does not wait for a full batch, which may never come.
        batches, last = {}, sum(available.values()) >= self._steps_left
        for name, queue in self.queues.items():
            if queue.ready(leftovers) or last:
                most = min(available[name], self._steps_left) if last else self._steps_left
                if batch := queue.take(most, leftovers):
                    batches[name] = batch
                    self._steps_left -= len(batch)
        return batches
