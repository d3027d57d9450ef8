"""The thread that settles decisions, and passes them to releases, learner and recording.

The learner and the recording each have a position in the ledger, which is stored together with what
they have taken: in the checkpoint, and in the newest Parquet file. The ledger keeps all that lies
beyond either. So after a kill, or a full disk, each just goes on from its position.
"""

import threading
import time
import traceback

from paceline.errors import FileError
from paceline.relay.server.intake.collector import RemoteCollector
from paceline.relay.server.intake.ledger import Ledger
from paceline.relay.server.intake.recording import Recording
from paceline.relay.server.intake.served_policy import ServedPolicy

_SETTLE_SECONDS = 0.02
_RECORD_SECONDS = 0.5  # less often, since each write replaces a whole Parquet file


class Settler:
    """Works for one policy, from its construction until `close`."""

    def __init__(
        self,
        policy: ServedPolicy,
        ledger: Ledger,
        collector: RemoteCollector,
        recording: Recording | None,
    ) -> None:
        self._policy, self._ledger, self._collector = policy, ledger, collector
        self._recording, self._recorded_at = recording, 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="paceline-ledger", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Settle and pass on all that can be, and stop."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        jobs = (
            self._settle,
            self._feed_learner,
            self._record_and_tidy,
            self._ledger.file.write_back,
        )
        closing = False
        while not closing:
            closing = self._closing.wait(_SETTLE_SECONDS)
            for job in jobs:
                try:
                    job()
                except FileError as error:
                    self._collector.warn("disk", f"Decisions wait to be passed on. {error}")
                except Exception:  # say so and go on, since nobody would see this thread die
                    self._collector.warn("ledger", traceback.format_exc())

    def _settle(self) -> None:
        ledger, after = self._ledger, self._ledger.settled
        while ledger.settle():
            if settled := ledger.read_settled(after):
                self._policy.releases.settle(settled)
            if len(settled or ()) < ledger.most_rows and not self._closing.is_set():
                return
            after = ledger.settled

    def _feed_learner(self) -> None:
        self._collector.take_decisions(self._policy)

    def _record_and_tidy(self) -> None:
        if time.monotonic() - self._recorded_at < _RECORD_SECONDS and not self._closing.is_set():
            return
        self._recorded_at = time.monotonic()
        ledger, recording, name = self._ledger, self._recording, self._policy.name
        used = unrecorded = ledger.settled
        if recording:
            # The ledger notes the position too, since the user may move the files away.
            used = max(recording.marks[name].decisions, ledger.file.notes.get("recorded", 0))
            while settled := ledger.read_settled(used, recording.decisions_per_file(name)):
                recording.write_decisions(name, settled)
                used = int(settled.keys[-1])
                with ledger.file.transaction():
                    ledger.file.note(recorded=used)
            unrecorded = recording.dropped_decisions(name)
        if not self._collector.finished:
            needless = self._policy.saved_key
            if self._collector.closed and not self._closing.is_set():
                # The server goes on deciding without a learner. So that the ledger stays bounded,
                # it keeps only one full queue for the next start.
                needless = max(needless, ledger.key_before_latest(self._policy.queue.capacity))
            used = min(used, needless)
        while ledger.tidy(used, unrecorded) and not self._closing.is_set():
            time.sleep(0.001)  # a lock is not fair, so give requests their turn
