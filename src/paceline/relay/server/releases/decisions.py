"""Which version of one policy is released, which is on trial, and how to roll back."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from datetime import datetime

import numpy as np

from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner
from paceline.data.weights import Weights
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.releases.folder import History, ReleaseFolder, Snapshot
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.relay.server.releases.trial import ScoreOrder, SequentialTest, Verdict
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import CallError, RelayError

_KEPT_RELEASES, _KEPT_EVENTS, _KEPT_FROZEN_VERSIONS = 10, 1000, 32
_TRIAL_BITS = 52  # JavaScript rounds whole numbers above 2^53


class Releases:
    """One policy's released version, its candidate, and the decisions between them.

    Any thread may promote, roll back or report scores. Each decision is on disk before any agent
    hears of it. With `canary` at 1, every update is released at once, and only written at the next
    `save`. Only the training thread touches the learner, in `offer` and `rewind_learner`.
    """

    history: History

    def __init__(
        self,
        learner: Learner,
        folder: ReleaseFolder,
        options: ServeOptions,
        announce: Callable[[str], None],
        had_canary: bool,
    ) -> None:
        """`announce` gets a sentence about each decision that has taken effect. `had_canary` says
        that the learner's checkpoint comes from a server that did not release every update."""
        self._learner, self._folder, self._options = learner, folder, options
        self._announce, self._unannounced = announce, list[str]()
        self._lock, self._order = threading.Lock(), ScoreOrder()
        self._candidate: Snapshot | None = None  # the version on trial, if any
        self._test: SequentialTest | None = None  # the latest test against the current release
        first_trial = secrets.randbits(_TRIAL_BITS) + 1
        self._trial_ids = range(first_trial, first_trial)  # every trial since the server started
        self._frozen: deque[int] = deque(maxlen=_KEPT_FROZEN_VERSIONS)
        self._learner_version = version = learner.weights().version
        stored = folder.read(version, needed=had_canary and options.canary < 1 and version > 0)
        self._commit(self._starting_history(stored))
        self._latest = self.history.releases[-1]
        self._publish()

    def offer(self, weights: Weights) -> None:
        """Take the learner's weights after an update. They become the latest version."""
        snapshot = Snapshot(weights, deepcopy(self._learner.state()))
        with self._lock:
            self._learner_version = weights.version
            if weights.version <= self.history.learner_version:
                return  # these are the released weights, or a rollback has withdrawn this update
            self._folder.note_version(weights.version)
            self._latest = snapshot
            if self._options.canary == 1:
                releases = [self.history.releases[-1], snapshot]
                self.history = replace(
                    self.history, releases=releases, learner_version=weights.version
                )
            self._publish()

    def rewind_learner(self) -> bool:
        """Reset the learner to the released policy, if a rollback or a crash has made the learner
        out of date. Returns True only if it was reset because of a rollback."""
        with self._lock:
            history, version = self.history, self._learner_version
            if version >= history.learner_version:
                return False
            self._learner_version = history.learner_version
        state = deepcopy(history.releases[-1].learner)
        self._learner.restore(state | {"version": history.learner_version})
        if isinstance(self._learner, ReplayLearner):
            self._learner.forget_steps_after(state)
        return version < history.withdrawn.stop

    def was_released(self, weights: Weights) -> bool:
        """Whether these weights of the learner were certainly released, and not rolled back."""
        return self._options.canary == 1 and weights.version not in self.history.withdrawn

    def promote(self) -> pb.ReleaseReply:
        with self._deciding():
            before, candidate = self.history.releases[-1], self._candidate or self._latest
            if candidate is not before:
                self._release(candidate, "on request")
            return pb.ReleaseReply(before=before.version, after=candidate.version)

    def rollback(self) -> pb.ReleaseReply:
        with self._deciding():
            *earlier, current = self.history.releases
            if not earlier:
                raise CallError(
                    f"Version {current.version} is the earliest release that is kept, so there is "
                    "none to go back to.",
                    "FAILED_PRECONDITION",
                )
            self._folder.write_snapshot(current)  # a withdrawn release stays on disk for good
            news = f"Rolled back from version {current.version} to {earlier[-1].version}"
            self._go_back(news, earlier)
            return pb.ReleaseReply(before=current.version, after=earlier[-1].version)

    def score(self, report: pb.ScoreRequest) -> None:
        """Count a client's scores in the trial, and act on the verdict if one is reached."""
        with self._deciding():
            if report.trial not in self._trial_ids and (report.trial or report.scores):
                raise RelayError(
                    f"There has been no trial {report.trial} of this policy since the server "
                    "started. Send the number in Canary.trial unchanged."
                )
            candidate, test = self._candidate, self._test
            if not (candidate and test):
                return
            if report.trial != self._trial_ids[-1]:  # the client has no open episode in this trial
                report = pb.ScoreRequest(caller=report.caller, open_age=0)
            for is_candidate, total in self._order.add(report):
                verdict = test.add(is_candidate, total)
                if not verdict and self._latest is not candidate and test.futile:
                    verdict = Verdict.UNDECIDED
                if verdict:
                    return self._conclude(candidate, test, verdict)

    def save(self) -> Weights:
        """Write the history if it has changed, and return the released weights."""
        with self._lock:
            if self.history is not self._saved:
                self._commit(self.history)
            return self.history.releases[-1].weights

    def _starting_history(self, stored: History | None) -> History:
        """The history to start from. After a crash, the learner skips the version numbers used
        since its checkpoint, because agents and recordings know those numbers as other weights."""
        weights, used = self._learner.weights(), self._folder.latest_version()
        from_scratch = self._options.init_from is None and not weights.version
        if stored is None:
            first = self._renumber(used + 1 if used > weights.version else weights.version)
            began = _event(f"Began at version {first.version}")
            return History([first], first.version, from_scratch, events=[began])
        untrained = not (stored.learner_version or weights.version)
        released = stored.releases[-1].weights
        if untrained and not np.array_equal(weights.parameters, released.parameters):
            # The server was killed before its first checkpoint, and has a new init_from or seed.
            first = self._renumber(used + 1)
            return replace(
                stored, releases=[first], learner_version=first.version, from_scratch=from_scratch
            )
        if used > max(weights.version, stored.learner_version):
            if weights.version <= stored.learner_version:  # `rewind_learner` will renumber it
                return replace(stored, learner_version=used + 1)
            self._renumber(used + 1)
        return stored

    def _renumber(self, version: int) -> Snapshot:
        state = deepcopy(self._learner.state()) | {"version": version}
        if version != self._learner_version:
            self._learner.restore(deepcopy(state))
            self._learner_version = version
        return Snapshot(self._learner.weights(), state)

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """Hold the lock, and announce decisions only afterwards, since `announce` calls `save`."""
        with self._lock:
            yield
            news, self._unannounced = self._unannounced, []
        for text in news:
            self._announce(text)

    def _conclude(self, snapshot: Snapshot, test: SequentialTest, verdict: Verdict) -> None:
        candidate, released = test.candidate, test.released
        finding = (
            f"{verdict.value}: it scored {candidate.mean:.4g} in {candidate.count:,} episodes, "
            f"against {released.mean:.4g} in {released.count:,}"
        )
        if verdict is Verdict.BETTER:
            self._release(snapshot, f"as {finding}")
        elif verdict is Verdict.WORSE:
            news = f"Took learning back from version {snapshot.version}, as {finding}"
            self._go_back(news, self.history.releases)
        else:
            self._candidate = None
            self._publish()

    def _release(self, snapshot: Snapshot, reason: str) -> None:
        releases = [*self.history.releases, snapshot][-_KEPT_RELEASES:]
        history = replace(
            self.history, releases=releases, learner_version=snapshot.version, candidates=0
        )
        self._decide(f"Released version {snapshot.version}, {reason}", history)
        self._test = None
        self._publish()

    def _go_back(self, news: str, releases: list[Snapshot]) -> None:
        """Make the last of `releases` the current release, and withdraw every later version."""
        # Add 2, since an update under way may take the next number, and none may be used twice.
        version = max(self._learner_version, self.history.learner_version) + 2
        withdrawn = range(releases[-1].version + 1, version)
        self._decide(
            news,
            replace(self.history, releases=releases, learner_version=version, withdrawn=withdrawn),
        )
        self._latest = releases[-1]
        self._publish()

    def _decide(self, news: str, history: History) -> None:
        self._commit(replace(history, events=[*history.events, _event(news)][-_KEPT_EVENTS:]))
        self._candidate = None
        self._unannounced.append(news)

    def _commit(self, history: History) -> None:
        self._folder.write(history)
        self.history = self._saved = history

    def _publish(self) -> None:
        """Replace `served`, from which every reply to an agent takes its weights."""
        options, released, latest = self._options, self.history.releases[-1], self._latest
        if options.auto_promote and not self._candidate and latest is not released:
            self._begin_trial()
        candidate = self._candidate or latest
        for snapshot in (released, self._candidate or released):
            if snapshot.version not in self._frozen:
                self._frozen.append(snapshot.version)
        canary = pb.Canary(
            share=options.canary,
            trial=self._trial_ids[-1] if self._candidate else 0,
            block_steps=options.block_steps,
            candidate=candidate.version,
            latest=latest.version,
        )
        self.served = ServedVersions(
            *(released.weights, candidate.weights, latest.weights),
            canary if options.canary < 1 else pb.Canary(),
            self.history.learner_version,
            tuple(self._frozen) if options.canary < 1 else (),
        )

    def _begin_trial(self) -> None:
        self.history = replace(self.history, candidates=self.history.candidates + 1)
        half = self._options.canary / 2  # the other half of the canary plays the latest version
        first = SequentialTest(half / (1 - half), self.history.candidates)
        self._test = self._test.for_next_candidate() if self._test else first
        self._trial_ids = range(self._trial_ids.start, self._trial_ids.stop + 1)
        self._candidate = self._latest
        self._order.clear()


def _event(text: str) -> tuple[str, str]:
    return datetime.now().astimezone().isoformat(timespec="seconds"), text
