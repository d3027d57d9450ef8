"""Which version of one policy is released, which is on trial, and the way back."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, auto

import numpy as np

from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner
from paceline.data.weights import Weights
from paceline.relay.server.options import ReleaseOptions
from paceline.relay.server.releases.folder import History, ReleaseFolder, Snapshot
from paceline.relay.server.releases.score_order import ScoreOrder
from paceline.relay.server.releases.sequential_test import SequentialTest, Verdict
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import RelayError

KEPT_RELEASES, KEPT_EVENTS = 10, 1000
_FROZEN_REMEMBERED = 32
_TRIAL_BITS = 52  # JavaScript rounds whole numbers above 2^53


class NoEarlierReleaseError(RelayError):
    pass


class Rewind(Enum):
    """Why a learner has started again from the released policy."""

    ROLLBACK = auto()  # by hand, or after a candidate that was clearly worse
    RESTART = auto()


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
        had_canary: bool,
    ) -> None:
        """`say` gets the news of each decision, once it has taken effect. With `had_canary`, the
        learner's checkpoint comes from a server that did not release every update."""
        self._learner, self._folder, self._options, self._say = learner, folder, options, say
        self._lock, self._order = threading.Lock(), ScoreOrder()
        self._news: list[str] = []
        self._trial: _Trial | None = None
        self._test: SequentialTest | None = None  # the last against this release
        first_trial = secrets.randbits(_TRIAL_BITS) + 1
        self._trial_ids = range(first_trial, first_trial)  # all so far
        self._frozen: deque[int] = deque(maxlen=_FROZEN_REMEMBERED)
        self._learner_version = version = learner.weights().version
        history = folder.read(version, needed=had_canary and options.canary < 1 and version > 0)
        self.history = self._saved = self._carry_on(history, from_scratch)
        folder.write(self.history)
        self._latest = self.history.releases[-1]
        self._publish()

    def offer(self, weights: Weights) -> None:
        """The learner's, after an update."""
        snapshot = Snapshot(weights, deepcopy(self._learner.state()))
        with self._lock:
            self._learner_version = weights.version
            if weights.version <= self.history.learner_version:
                return  # the released weights, or an update that a rollback has overtaken
            self._folder.note_version(weights.version)
            self._latest = snapshot
            if self._options.canary == 1:
                releases = [self.history.releases[-1], snapshot]
                self.history = replace(
                    self.history, releases=releases, learner_version=weights.version
                )
            self._publish()

    def rewind_learner(self) -> Rewind | None:
        """Have the learner start again from the released policy, if that is due. Says why."""
        with self._lock:
            history, version = self.history, self._learner_version
            if version >= history.learner_version:
                return None
            self._learner_version = history.learner_version
        state = deepcopy(history.releases[-1].learner)
        self._learner.restore(state | {"version": history.learner_version})
        if isinstance(self._learner, ReplayLearner):
            self._learner.forget_steps_after(state)
        return Rewind.ROLLBACK if version < history.withdrawn.stop else Rewind.RESTART

    def vouches_for(self, weights: Weights) -> bool:
        """Whether a version that the learner has made is sure to have been released for good."""
        return self._options.canary == 1 and weights.version not in self.history.withdrawn

    def promote(self) -> pb.ReleaseReply:
        with self._deciding():
            before, candidate = self.served.released, self.served.candidate
            if candidate is not before:
                self._release(self._trial.candidate if self._trial else self._latest, "on request")
            return pb.ReleaseReply(before=before.version, after=candidate.version)

    def rollback(self) -> pb.ReleaseReply:
        with self._deciding():
            *earlier, current = self.history.releases
            if not earlier:
                raise NoEarlierReleaseError(
                    f"Version {current.version} is the earliest release that is kept, so there is "
                    "none to go back to."
                )
            news = f"Rolled back from version {current.version} to {earlier[-1].version}"
            self._rewind(news, replace(self.history, releases=earlier), current)
            return pb.ReleaseReply(before=current.version, after=earlier[-1].version)

    def score(self, report: pb.ScoreRequest) -> None:
        with self._deciding():
            if report.trial not in self._trial_ids and (report.trial or report.scores):
                raise RelayError(
                    f"There has been no trial {report.trial} of this policy since the server "
                    "started. Send the number in Canary.trial unchanged."
                )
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

    def save(self) -> Weights:
        """Catch the disk up, and return the released weights."""
        with self._lock:
            if self.history is not self._saved:
                self._commit(self.history)
            return self.history.releases[-1].weights

    def _carry_on(self, history: History | None, from_scratch: bool) -> History:
        """The history to start with. The learner skips the version numbers that a kill has used
        up, since agents and recordings know those as other weights."""
        weights, used = self._learner.weights(), self._folder.latest_version()
        if history is None:
            first = self._renumber(used + 1 if used > weights.version else weights.version)
            began = _event(f"Began at version {first.version}")
            return History(
                [first], first.version, from_scratch and not weights.version, events=[began]
            )
        untrained = not (history.learner_version or weights.version)
        if untrained and not np.array_equal(
            weights.parameters, history.releases[-1].weights.parameters
        ):  # killed before its first checkpoint, and now given another init_from or seed
            first = self._renumber(used + 1)
            return replace(
                history, releases=[first], learner_version=first.version, from_scratch=from_scratch
            )
        if used > max(weights.version, history.learner_version):
            if weights.version <= history.learner_version:  # so `rewind_learner` will be due
                return replace(history, learner_version=used + 1)
            self._renumber(used + 1)
        return history

    def _renumber(self, version: int) -> Snapshot:
        state = deepcopy(self._learner.state()) | {"version": version}
        if version != self._learner_version:
            self._learner.restore(deepcopy(state))
            self._learner_version = version
        return Snapshot(self._learner.weights(), state)

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """Hold the lock. The news waits until it is free, so that `say` may call `save`."""
        with self._lock:
            yield
            news, self._news = self._news, []
        for text in news:
            self._say(text)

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

    def _rewind(self, news: str, history: History, release: Snapshot | None = None) -> None:
        """Go back to the last release of `history`, which may withdraw the current `release`."""
        # No version is ever used twice, and the next may be in the making.
        version = max(self._learner_version, history.learner_version) + 2
        withdrawn = range(history.releases[-1].version + 1, version)
        self._decide(news, replace(history, learner_version=version, withdrawn=withdrawn), release)
        self._latest = history.releases[-1]
        self._publish()

    def _decide(self, news: str, history: History, withdrawn: Snapshot | None = None) -> None:
        events = [*history.events, _event(news)][-KEPT_EVENTS:]
        self._commit(replace(history, events=events), withdrawn)
        self._trial = None
        self._news.append(news)

    def _commit(self, history: History, withdrawn: Snapshot | None = None) -> None:
        self._folder.write(history, withdrawn)
        self.history = self._saved = history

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
        self._trial_ids = range(self._trial_ids.start, self._trial_ids.stop + 1)
        self._trial = _Trial(self._trial_ids[-1], self._latest, self._test)
        self._order.clear()


def _event(text: str) -> tuple[str, str]:
    return datetime.now().astimezone().isoformat(timespec="seconds"), text
