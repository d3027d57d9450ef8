"""Where uploads meet the training loop.

The threads that answer clients call `submit`, which puts an upload in the journal, the recording
and its policy's queue. The training thread calls `receive`, which takes batches from the queues.
Decisions by id reach the same queues from the ledger, through `take_decisions`.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from paceline.data.experience import Experience
from paceline.data.sample_batch import Ending, SampleBatch
from paceline.data.sources import Source
from paceline.data.weights import Weights
from paceline.errors import FileError
from paceline.relay.server.intake.experience_queue import select
from paceline.relay.server.intake.journal import Backlog, Journal, SequenceTracker, Upload
from paceline.relay.server.intake.recording import Recording
from paceline.relay.server.intake.served_policy import ServedPolicy
from paceline.relay.throttle import Throttle
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import CallError, RelayError

# The learner turns to steps that have waited through several updates when no new steps have come
# for _SILENCE_SECONDS, or when it has waited _PATIENCE_SECONDS for a batch.
_SILENCE_SECONDS, _PATIENCE_SECONDS = 0.3, 2.0


class Closed(Exception):  # noqa: N818 - it is how a server stops, not a failure
    """Raised by `receive` to end the training loop, which then writes a checkpoint."""


class RemoteCollector:
    """A Collector whose experience is whatever remote agents submit.

    An upload is in the journal before it has any effect, and in the recording before its reply.
    """

    def __init__(
        self,
        policies: Mapping[str, ServedPolicy],
        sequences: SequenceTracker,
        journal: Journal,
        recording: Recording | None,
        steps_left: int,
        housekeeping: Callable[[], None],
        warn: Throttle,
    ) -> None:
        """`receive` calls `housekeeping` before each update, and regularly while it waits."""
        self.policies, self.sequences, self.warn = policies, sequences, warn
        self.finished = False  # whether the run has all the steps that it wants
        self.closed = False  # whether training has ended, for that or any other reason
        self._queues = {name: policy.queue for name, policy in policies.items()}
        self._journal, self._housekeeping = journal, housekeeping
        self._steps_left, self._recording = steps_left, recording
        self._reported_drops, self._heard_at = 0, 0.0
        self._changed, self._saved_at = threading.Condition(), time.monotonic()

    def submit(self, upload: Upload) -> tuple[pb.Intake, int]:
        """Store and queue an upload. Returns what became of it, and how many steps were too old.

        If an upload with a sequence number is refused, its client sends it again. Uploads without
        one come from the Act call. They are lost if refused, and the caller must `flush_recording`.
        """
        sent = upload.batch
        rewarded = select(sent, sent.steps["sources"] != Source.EXPIRED.value)
        try:
            if self._recording and self._recording.failing:
                self._recording.flush()
            outcome = self._take_in(upload._replace(batch=rewarded), len(sent) - len(rewarded))
            # A resent upload is flushed too, as the flush after its first arrival may have failed.
            if self._recording and upload.sequence:
                self._recording.flush()
        except FileError as error:
            self.warn("disk", f"Steps are refused, as they cannot be stored. {error}")
            if upload.sequence:
                message = f"It cannot store steps, so keep them. {error}"
                raise CallError(message, "UNAVAILABLE") from None
            with self._changed:
                self._queues[upload.policy].dropped["no_room"] += len(rewarded)
            return pb.FULL, 0
        self._warn_of_waste(self.policies[upload.policy], rewarded)
        return outcome

    def _take_in(self, upload: Upload, expired: int) -> tuple[pb.Intake, int]:
        name, client, sequence, batch = upload
        policy, queue, entry = self.policies[name], self._queues[name], upload.encode()
        with self._changed:
            if self.finished:
                return pb.FINISHED, 0
            if sequence and sequence <= self.sequences.note(client):
                return pb.TAKEN, 0
            if self.closed and self._steps_left > 0 and sequence:
                message = "It has stopped training. Keep the steps for its next start."
                raise CallError(message, "UNAVAILABLE")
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
            policy.returns.add(batch, policy.releases.served)
            queue.dropped["expired"] += expired
            too_old = self._enqueue(policy, batch)
            self.sequences.note(client, sequence)
        return pb.CROWDED if crowded else pb.TAKEN, too_old

    def take_decisions(self, policy: ServedPolicy, skipped: int = 0) -> None:
        """Queue settled decisions while there is room. The rest wait in the ledger. Only one
        thread at a time may call this for a policy. `skipped` is as in `recover`."""
        while policy.ledger and policy.queued_key < policy.ledger.settled:
            with self._changed:
                policy.queue.make_room()
                room = policy.queue.capacity - policy.queue.steps
                if self.finished or self.closed or room <= 0:
                    return
            if not (settled := policy.ledger.read_settled(policy.queued_key, room)):
                return
            with self._changed:
                self._enqueue(policy, settled.batch(), skipped)
                policy.queued_key = int(settled.keys[-1])

    def _enqueue(self, policy: ServedPolicy, batch: SampleBatch, skipped: int = 0) -> int:
        """Call with the lock held. Returns how many steps were too old."""
        policy.received += len(batch)
        learnable = policy.learnable(batch, skipped)
        too_old = policy.enqueue(learnable, skipped)
        if len(learnable):
            self._heard_at = time.monotonic()
            self._changed.notify()
        return too_old

    def _warn_of_waste(self, policy: ServedPolicy, batch: SampleBatch) -> None:
        if not (self._recording or policy.replays or batch.sampled.all()):
            self.warn(
                "recorded",
                "Steps of episode.record are thrown away. To keep them for imitate, start the "
                "server with record=True. sac and dqn learn from them.",
            )
        canary = policy.releases.served.canary
        if canary.trial:
            heads = batch.heads[batch.heads["endings"] == Ending.TERMINATED]
            if (heads["first_steps"] + heads["lengths"] > canary.block_steps).any():
                self.warn(
                    "blocks",
                    f"Episodes end after more than {canary.block_steps:,} steps, so trials compare "
                    "their blocks, not their returns. Raise block_steps above the longest.",
                )

    def flush_recording(self) -> bool:
        """Returns False, after a warning, if some steps could not be written to the recording."""
        try:
            if self._recording:
                self._recording.flush()
        except FileError as error:
            self.warn("disk", f"Some steps wait in the journal to be recorded. {error}")
            return False
        return True

    def score(self, policy: ServedPolicy, report: pb.ScoreRequest) -> None:
        try:
            policy.releases.score(report)
        except FileError as error:  # not the client's fault, so its call still succeeds
            self.warn("disk", f"The trial goes on, as its verdict cannot be saved. {error}")

    def status(self) -> pb.StatusReply:
        with self._changed:
            state = "finished" if self.finished else "stopped" if self.closed else "training"
            policies = [policy.status() for policy in self.policies.values()]
        return pb.StatusReply(state=state, agents=self.sequences.count_present(), policies=policies)

    def request(self, weights: dict[str, Weights]) -> None:
        for name, latest in weights.items():
            policy = self.policies[name]
            if policy.queue.version != latest.version:
                with self._changed:
                    policy.queue.advance(latest.version)
                    policy.updated_at = time.monotonic()
                policy.releases.offer(latest)

    def receive(self) -> Experience:
        asked_at = time.monotonic()
        while True:
            self._housekeeping()
            with self._changed:
                if batches := self._take_batches(asked_at):
                    dropped = sum(queue.dropped.total() for queue in self._queues.values())
                    break
                self._changed.wait(_SILENCE_SECONDS)
        dropped, self._reported_drops = dropped - self._reported_drops, dropped
        steps = sum(map(len, batches.values()))
        rewards = sum(float(batch.steps["rewards"].sum(dtype=float)) for batch in batches.values())
        episodes = sum(len(batch.finished_episodes()[0]) for batch in batches.values())
        return Experience(
            batches,
            steps,
            masked=frozenset(
                n for n in batches if self.policies[n].spec.was_masked(batches[n].steps)
            ),
            dropped=dropped,
            metrics={"RewardPerStep": rewards / steps, "Episodes": episodes},
            current={name: self._queues[name].current for name in batches},
        )

    def _take_batches(self, asked_at: float) -> dict[str, SampleBatch]:
        if self.closed:
            raise Closed
        now = time.monotonic()
        leftovers = now - self._heard_at >= _SILENCE_SECONDS or now - asked_at >= _PATIENCE_SECONDS
        available = {name: queue.available(leftovers) for name, queue in self._queues.items()}
        # A run's last update does not wait for a full batch, which may never come.
        batches, last = {}, sum(available.values()) >= self._steps_left
        for name, queue in self._queues.items():
            if queue.ready(leftovers) or last:
                most = min(available[name], self._steps_left) if last else self._steps_left
                if batch := queue.take(most, leftovers):
                    batches[name] = batch
                    self._steps_left -= len(batch)
        return batches

    def roll_back(self, policy: str) -> None:
        with self._changed:
            self._queues[policy].roll_back()

    def close(self) -> None:
        """Make `receive` raise Closed from now on. Any thread may call this."""
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def needs_checkpoint(self, seconds: float) -> bool:
        """Whether a checkpoint is due, so that the journal and the ledgers may forget steps."""
        unsaved = any(policy.queued_key > policy.saved_key for policy in self.policies.values())
        overdue = unsaved and time.monotonic() - self._saved_at >= seconds
        return overdue or self._journal.needs_checkpoint(seconds)

    @contextmanager
    def checkpointing(self, backlog: Backlog) -> Iterator[None]:
        """Put the queues in `backlog` while the caller writes a checkpoint. Afterwards, delete the
        journal entries that the checkpoint has made needless."""
        with self._changed:
            backlog.mark, backlog.pieces = self._journal.mark(), []
            backlog.keys = {name: policy.queued_key for name, policy in self.policies.items()}
            waiting = {name: queue.waiting() for name, queue in self._queues.items()}
        for name, batches in waiting.items():
            backlog.add(name, batches)
        yield
        backlog.pieces, self._saved_at = [], time.monotonic()
        for name, key in backlog.keys.items():
            self.policies[name].saved_key = key
        if self.flush_recording():
            self._journal.delete_before(backlog.mark)

    def recover(self, backlog: Backlog, skipped: Mapping[str, int]) -> None:
        """At startup, queue the steps not yet learned at the checkpoint, and record any that a
        crash left unrecorded. `skipped` is how many version numbers each learner has skipped."""
        for piece in backlog.pieces:
            if upload := self._decode(piece.tobytes()):
                self.policies[upload.policy].enqueue(upload.batch, skipped[upload.policy])
        backlog.pieces, recording = [], self._recording
        for number, entry in self._journal.read(backlog.mark):
            if upload := self._decode(entry):
                name, client, sequence, batch = upload
                self.sequences.note(client, sequence, present=False)
                if recording and number >= recording.marks[name].uploads:
                    recording.add(number, upload)
                if number >= backlog.mark:
                    policy = self.policies[name]
                    policy.enqueue(policy.learnable(batch, skipped[name]), skipped[name])
        for name, policy in self.policies.items():
            policy.queued_key = policy.saved_key = backlog.keys.get(name, 0)
            self.take_decisions(policy, skipped[name])
        self.flush_recording()

    def _decode(self, stored: bytes) -> Upload | None:
        """Returns None, after a warning, for an invalid upload. Actions that the server sampled
        are stored unchecked, and a bad one must not prevent every later start."""
        try:
            return Upload.decode(stored, {name: p.spec for name, p in self.policies.items()})
        except RelayError as error:
            self.warn("stored", f"Some steps from before the restart are left out: {error}")
            return None
