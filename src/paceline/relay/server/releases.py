"""Which version of one policy is released, which is on trial, and the way back."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime

from paceline.algorithms.base import Learner
from paceline.data.weights import Weights
from paceline.relay.server.options import ReleaseOptions
from paceline.relay.server.release_folder import History, ReleaseFolder, Snapshot
from paceline.relay.server.score_order import ScoreOrder
from paceline.relay.server.sequential_test import SequentialTest, Verdict
from paceline.relay.server.served_versions import ServedVersions
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import RelayError

KEPT_RELEASES, KEPT_EVENTS = 10, 1000
_FROZEN_REMEMBERED = 32


class NoEarlierReleaseError(RelayError):
    pass


@dataclass(frozen=True)
class _Trial:
    id: int
    candidate: Snapshot
    test: SequentialTest


class Releases:
    """One policy's released version, its candidate, and the decisions between them.

    Any thread may decide on a release, which is on disk before any agent hears of it. Only the
    training thread touches the learner, in `offer` and `rewind_learner`.

    Where every update is released at once, the disk follows at each `save`.
    """

    def __init__(
        self,
        learner: Learner,
        folder: ReleaseFolder,
        options: ReleaseOptions,
        say: Callable[[str], None],
        *,
        from_scratch: bool,
    ) -> None:
        self._learner, self._folder, self._options, self._say = learner, folder, options, say
        self._lock, self._order = threading.Lock(), ScoreOrder()
        self._trial: _Trial | None = None
        self._test: SequentialTest | None = None  # the last against this release
        self._saved_at = time.monotonic()
        self._frozen: deque[int] = deque(maxlen=_FROZEN_REMEMBERED)
        first = Snapshot(learner.weights(), deepcopy(learner.state()))
        began = _event(f"Began at version {first.version}")
        history = folder.read() or History([first], first.version, False, events=[began])
        if not (history.learner_version or first.version):  # init_from may have changed since
            history = replace(history, releases=[first], from_scratch=from_scratch)
        folder.write(history)
        self.history = self._saved = history
        self._latest, self._learner_version = history.releases[-1], first.version
        self._publish()

    def offer(self, weights: Weights) -> None:
        """The learner's, after an update."""
        snapshot = Snapshot(weights, deepcopy(self._learner.state()))
        with self._lock:
            self._learner_version = weights.version
            if weights.version <= self.history.learner_version:
                return  # the released weights, or an update that a rollback has overtaken
            self._latest = snapshot
            if self._options.canary == 1:
                releases = [self.history.releases[-1], snapshot]
                self.history = replace(
                    self.history, releases=releases, learner_version=weights.version
                )
            self._publish()

    def rewind_learner(self) -> bool:
        """Have the learner start again from the released policy, if that is due. Says whether."""
        history = self.history
        if due := self._learner_version < history.learner_version:
            state = deepcopy(history.releases[-1].learner)
            self._learner.restore(state | {"version": history.learner_version})
        return due

    def promote(self) -> pb.ReleaseReply:
        with self._lock:
            before, candidate = self.served.released, self.served.candidate
            if candidate is not before:
                self._release(self._trial.candidate if self._trial else self._latest, "on request")
            return pb.ReleaseReply(before=before.version, after=candidate.version)

    def rollback(self) -> pb.ReleaseReply:
        with self._lock:
            *earlier, current = self.history.releases
            if not earlier:
                raise NoEarlierReleaseError(
                    f"Version {current.version} is the earliest release that is kept, so there is "
                    "none to go back to."
                )
            news = f"Rolled back from version {current.version} to {earlier[-1].version}"
            self._rewind(news, replace(self.history, releases=earlier))
            return pb.ReleaseReply(before=current.version, after=earlier[-1].version)

    def score(self, report: pb.ScoreRequest) -> None:
        with self._lock:
            if not (trial := self._trial):
                return
            if report.trial != trial.id:  # so it has no open episode of this one
                report = pb.ScoreRequest(caller=report.caller, open_age=0)
            for candidate, total in self._order.add(report):
                verdict = trial.test.add(candidate, total)
                if not verdict and self._latest is not trial.candidate and trial.test.futile:
                    verdict = Verdict.UNDECIDED
                if verdict:
                    return self._conclude(trial, verdict)

    def save(self, every: float = 0.0) -> None:
        """Catch the disk up. Where every update is a release, only `every` so many seconds."""
        due = self._options.canary < 1 or time.monotonic() - self._saved_at >= every
        with self._lock:
            if due and self.history is not self._saved:
                self._commit(self.history)

    def _conclude(self, trial: _Trial, verdict: Verdict) -> None:
        ours, theirs = trial.test.candidate, trial.test.released
        finding = (
            f"{verdict.value}: it scored {ours.mean:.4g} in {ours.count:,} episodes, against "
            f"{theirs.mean:.4g} in {theirs.count:,}"
        )
        if verdict is Verdict.BETTER:
            self._release(trial.candidate, f"as {finding}")
        elif verdict is Verdict.WORSE:
            news = f"Took learning back from version {trial.candidate.version}, as {finding}"
            self._rewind(news, self.history)
        else:
            self._trial = None
            self._publish()

    def _release(self, snapshot: Snapshot, reason: str) -> None:
        releases = [*self.history.releases, snapshot][-KEPT_RELEASES:]
        history = replace(
            self.history, releases=releases, learner_version=snapshot.version, candidates=0
        )
        self._decide(f"Released version {snapshot.version}, {reason}", history)
        self._test = None
        self._publish()

    def _rewind(self, news: str, history: History) -> None:
        # No version is ever used twice, and the next may be in the making.
        version = max(self._learner_version, history.learner_version) + 2
        self._decide(news, replace(history, learner_version=version))
        self._latest = history.releases[-1]
        self._publish()

    def _decide(self, news: str, history: History) -> None:
        self._commit(replace(history, events=[*history.events, _event(news)][-KEPT_EVENTS:]))
        self._trial = None
        self._say(news)

    def _commit(self, history: History) -> None:
        self._folder.write(history)
        self.history, self._saved, self._saved_at = history, history, time.monotonic()

    def _publish(self) -> None:
        options, released, latest = self._options, self.history.releases[-1], self._latest
        if options.auto_promote and not self._trial and latest is not released:
            self._begin_trial()
        candidate = self._trial.candidate if self._trial else latest
        for snapshot in (released, candidate) if self._trial else (released,):
            if snapshot.version not in self._frozen:
                self._frozen.append(snapshot.version)
        canary = pb.Canary(
            share=options.canary,
            trial=self._trial.id if self._trial else 0,
            block_steps=options.block_steps,
            candidate=candidate.version,
            latest=latest.version,
        )
        self.served = ServedVersions(
            *(released.weights, candidate.weights, latest.weights),
            canary if options.canary < 1 else pb.Canary(),
            self.history.learner_version,
            tuple(self._frozen),
        )

    def _begin_trial(self) -> None:
        self.history = replace(self.history, candidates=self.history.candidates + 1)
        half = self._options.canary / 2  # the other half plays the latest version, unscored
        first = SequentialTest(half / (1 - half), self.history.candidates)
        self._test = self._test.following() if self._test else first
        self._trial = _Trial(secrets.randbits(62) + 1, self._latest, self._test)
        self._order.clear()


def _event(text: str) -> tuple[str, str]:
    return datetime.now().astimezone().isoformat(timespec="seconds"), text
