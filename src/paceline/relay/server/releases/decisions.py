"""Which version of one policy is released, which is on trial, and how to roll back."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from paceline.algorithms.base import Learner
from paceline.data.decisions import RULE_VERSION, Settled, Side
from paceline.data.weights import Weights
from paceline.errors import FileError
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.releases import findings, lineage, status
from paceline.relay.server.releases.folder import History, ReleaseFolder, Snapshot
from paceline.relay.server.releases.judge import Judge
from paceline.relay.server.releases.outcomes import GUARDRAILS, REWARD, Outcomes, ScoreOrder
from paceline.relay.server.releases.served_versions import ServedVersions, SideReturns
from paceline.relay.server.releases.trial import Trial, Verdict
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import CallError, RelayError

_KEPT_RELEASES, _KEPT_FROZEN_VERSIONS = 10, 32
# Recent updates and candidates stay in memory for `promote`, within both of these limits.
_KEPT_SNAPSHOTS, _KEPT_PARAMETERS = 128, 2_000_000
_TRIAL_BITS = 52  # JavaScript rounds whole numbers above 2^53
_OUTCOMES_A_LOOK = 256
# The outcomes of its own that the first candidate gets, to take the lead in. Each trial that ends
# undecided adds as many for the next, so that even a small gain shows in the end.
_EPISODE_PATIENCE, _DECISION_PATIENCE = 30, 200
_RULE_SHARE, _RULE_SHARE_AFTER_A_FALL = 0.05, 0.2
_SECONDS_BETWEEN_SAVES = 10.0  # of the evidence; a crash loses that much of it


class Releases:
    """One policy's released version, its candidate, and the decisions between them.

    Any thread may promote, roll back or report outcomes. Each decision is on disk before any agent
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
        warn: Callable[[str], None],
        *,
        had_canary: bool = False,
        one_step: bool = False,
    ) -> None:
        """`announce` gets a sentence about each change of the release, and `warn` one about drift
        or a breach. `had_canary` says that the learner's checkpoint comes from a server that did
        not release every update. A `one_step` learner learns from the decisions of all sides."""
        self._learner, self._folder, self._options = learner, folder, options
        self._announce, self._warn, self._one_step = announce, warn, one_step
        self._untold: list[tuple[Callable[[str], None], str]] = []
        self._lock, self._order = threading.Lock(), ScoreOrder()
        self._frozen: deque[int] = deque(maxlen=_KEPT_FROZEN_VERSIONS)
        self._rejected: int | None = None  # the latest version that has failed its trial
        weights = learner.weights()
        kept = max(2, min(_KEPT_SNAPSHOTS, _KEPT_PARAMETERS // len(weights.parameters)))
        self._updates, self._candidates = deque[Snapshot](maxlen=kept), deque[Snapshot](maxlen=4)

        needed = had_canary and options.canary < 1 and weights.version > 0
        stored, warm_start = folder.read(weights.version, needed=needed), bool(options.init_from)
        history = lineage.starting_history(
            learner, stored, folder.latest_version(), warm_start=warm_start
        )
        if history.has_rule:
            self._options = options.protecting()
        else:
            earliest = history.first or history.releases[0]
            history = replace(history, first=earliest if options.guardrails else None)
        self._commit(history)
        self._judge = Judge(folder.spec, options.guardrails)
        self._restore_evidence()
        first = secrets.randbits(_TRIAL_BITS) + 1
        self._trial_ids = range(first, first + bool(self._judge.trial))  # all since this start
        self._learner_version = learner.weights().version
        self._latest = history.released or self._snapshot(learner.weights())
        self._publish()

    @property
    def canary(self) -> float:
        """The option as it stands now, since a rule changes its default."""
        return self._options.canary

    def offer(self, weights: Weights) -> None:
        """Take the learner's weights after an update. They become the latest version."""
        snapshot = self._snapshot(weights)
        with self._deciding():
            history, self._learner_version = self.history, weights.version
            if weights.version <= max(history.learner_version, self._latest.version):
                return  # these weights are known already, or a rollback has withdrawn this update
            self._folder.note_version(weights.version)
            self._latest = snapshot
            self._updates.append(snapshot)
            if self.canary == 1 and not (history.paused or history.held):
                if not history.released:
                    return self._release(snapshot, "as canary is 1")
                releases = [snapshot] if history.has_rule else [history.released, snapshot]
                self.history = replace(history, releases=releases, learner_version=weights.version)
            elif self._one_step and self._is_outgrown():
                self._judge.end_trial()
            self._publish()

    def rewind_learner(self) -> bool:
        """Reset the learner to the released policy, if a rollback or a crash has made the learner
        out of date. Returns True only if it was reset because of a rollback."""
        with self._lock:
            history, version = self.history, self._learner_version
            if version >= history.learner_version:
                return False
            self._learner_version = history.learner_version
        lineage.rewind(self._learner, history)
        return version < history.withdrawn.stop

    def was_released(self, weights: Weights) -> bool:
        """Whether these weights of the learner were certainly released, and not rolled back."""
        history, version = self.history, weights.version
        reached = version <= history.released_version and not history.has_rule
        return self.canary == 1 and reached and version not in history.withdrawn

    def adopt_rule(self) -> None:
        """Make the user's rule the run's first release, unless a policy has been released."""
        if self.history.has_rule:
            return
        with self._deciding():
            history = self.history
            if history.has_rule:
                return
            news, releases = "The rule is the release, until a policy has beaten it", []
            if len(history.releases) > 1 or (self._latest.version and not history.from_scratch):
                releases = history.releases
                news = f"Version {history.released_version} stays, and is tried against the rule"
            self._change_release(news, "", releases=releases, has_rule=True, first=None)
            self._options = self._options.protecting()
            self._judge.change_reference()
            self._publish()

    def promote(self, version: int | None = None) -> pb.ReleaseReply:
        with self._deciding():
            before, trial = self.history.released_version, self._judge.trial
            if version is None:
                version = (trial.candidate if trial else self._latest).version
            if version == RULE_VERSION != before and self.history.has_rule:
                self._return_to_reference(f"Released the rule in place of version {before}", "")
            elif version != before:
                self._release(self._find(version), "on request")
            return pb.ReleaseReply(before=before, after=version)

    def rollback(self) -> pb.ReleaseReply:
        with self._deciding():
            history = self.history
            before, earlier = history.released_version, history.releases[:-1]
            if not (history.released and (earlier or history.has_rule)):
                raise CallError(
                    f"{findings.name(before).capitalize()} is the earliest release that is kept, "
                    "so there is none to go back to.",
                    "FAILED_PRECONDITION",
                )
            after = earlier[-1].version if earlier else RULE_VERSION
            news = f"Rolled back from version {before} to {after if earlier else 'the rule'}"
            # At a canary of 1 without a rule, holding would leave the learner with no fresh steps.
            held = self._options.auto_promote or not earlier
            if earlier:
                self._folder.write_snapshot(history.released)  # it stays on disk for good
                self._go_back(news, "rollbacks", earlier, held=held)
            else:
                self._return_to_reference(news, "rollbacks", held=held)
            return pb.ReleaseReply(before=before, after=after)

    def pause(self) -> pb.ReleaseReply:
        return self._switch("Paused: all traffic goes to the release", paused=True)

    def unpause(self) -> pb.ReleaseReply:
        return self._switch("Unpaused", paused=False, held=False)

    def score(self, report: pb.ScoreRequest) -> None:
        """Count a client's scores of episodes, and act on what they show."""
        with self._deciding():
            if report.trial not in self._trial_ids and (report.trial or report.scores):
                raise RelayError(
                    f"There has been no trial {report.trial} of this policy since the server "
                    "started. Send the number in Canary.trial unchanged."
                )
            if report.trial != self.served.canary.trial:  # none of its open episodes counts
                report = pb.ScoreRequest(caller=report.caller, open_age=0)
            if (scores := list(self._order.add(report))) and (served := self.served).canary.trial:
                versions = [served.released_version, served.candidate.version, 0, RULE_VERSION]
                shares, guardrails = np.array(served.shares), len(self._judge.guardrails)
                outcomes = Outcomes.of_episodes(scores, shares, versions, guardrails)
                self._weigh(outcomes, _EPISODE_PATIENCE)

    def settle(self, settled: Settled) -> None:
        """Count decisions by id, in the order of their making, and act on what they show."""
        with self._deciding():
            judge, self._evidence_changed = self._judge, True
            judge.note(settled)
            if drifts := judge.features.add(settled.steps, self._trained_ranges()):
                self._tell_of(findings.drift(drifts))
            self._weigh(Outcomes.of_decisions(settled, judge.guardrails), _DECISION_PATIENCE)

    def status(self, returns: SideReturns) -> pb.PolicyStatus:
        with self._lock:
            served, judge = self.served, self._judge
            reply = status.describe(self.history, served, judge, returns.describe(served))
            reply.canary = min(self.canary, judge.limit.share)
            reply.promotable.extend(self._promotable())
            return reply

    def save(self) -> Weights | None:
        """Write the history if it has changed. Returns the released weights; None for the rule."""
        with self._lock:
            if self.history is not self._saved:
                self._commit(self.history)
            return self.history.released.weights if self.history.released else None

    def save_evidence(self, *, now: bool = False) -> None:
        """Write the evidence if it has changed, and is due or wanted `now`."""
        if now or self.canary < 1:  # the count of candidates must be on disk first
            self.save()
        with self._lock:
            if self._evidence_changed and (now or time.monotonic() >= self._evidence_due):
                self._evidence_due = time.monotonic() + _SECONDS_BETWEEN_SAVES
                self._folder.write_evidence({"about": self._about(), **self._judge.state()})
                self._evidence_changed = False

    def _restore_evidence(self) -> None:
        self._evidence_changed, self._evidence_due = False, 0.0
        try:
            if stored := self._folder.read_evidence():
                self._judge.restore(stored, same_release=stored["about"] == self._about())
        except FileError as error:
            self._warn(f"The trial and the figures start again. {error}")
        if not self._options.auto_promote:
            self._judge.end_trial()

    def _about(self) -> list[int | None]:
        """What stored evidence must agree with. A crash can leave it behind the history."""
        history = self.history
        versions = [history.released_version, history.reference_version, history.withdrawn.stop]
        return [*versions, history.candidates]

    def _snapshot(self, weights: Weights) -> Snapshot:
        return Snapshot(weights, deepcopy(self._learner.state()), self._judge.features.seen)

    def _promotable(self) -> list[int]:
        in_memory = {snapshot.version for snapshot in (*self._candidates, self._latest)}
        rule = {RULE_VERSION} if self.history.has_rule else set()
        others = in_memory | rule | self._folder.stored_versions()
        return sorted(others - {self.history.released_version})

    def _find(self, version: int) -> Snapshot:
        for snapshot in (*self.history.releases, *self._candidates, *self._updates, self._latest):
            if snapshot.version == version:
                return snapshot
        if version in self._folder.stored_versions():
            return self._folder.read_snapshot(version)
        choices = ", ".join(map(str, self._promotable()[-20:]))
        fix = f"Name one of these: {choices}." if choices else "There is no other version yet."
        raise CallError(f"Version {version} is not kept, or never was. {fix}", "NOT_FOUND")

    def _trained_ranges(self) -> NDArray[np.float32] | None:
        """None where the release is the rule, is untrained, or changes with every update."""
        history, released = self.history, self.history.released
        if not released or self.canary == 1 or (history.from_scratch and not released.version):
            return None
        if released.ranges is None:
            return self._judge.features.range_of(released.weights)
        return released.ranges

    def _is_outgrown(self) -> bool:
        """Whether to try the latest version, though the trial has not run its course."""
        if not (trial := self._judge.trial) or not (trial.has_evidence or self._judge.canary_plays):
            return True
        return self._latest.version >= 2 * trial.candidate.version and not trial.leads

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """Hold the lock, and announce decisions only afterwards, since `announce` calls `save`."""
        try:
            with self._lock:
                try:
                    yield
                finally:
                    untold, self._untold = self._untold, []
        finally:
            for tell, text in untold:
                tell(text)

    def _weigh(self, all_outcomes: Outcomes, patience: int) -> None:
        judge, self._evidence_changed = self._judge, True
        for first in range(0, len(all_outcomes.values), _OUTCOMES_A_LOOK):
            outcomes, history = (
                all_outcomes.part(slice(first, first + _OUTCOMES_A_LOOK)),
                self.history,
            )
            released, shares = history.released_version, self._shares()
            rises = judge.add(outcomes, released, history.reference_version, self.canary)
            if judge.trial and judge.trial.has_evidence and history.candidates < judge.trial.number:
                self.history = replace(history, candidates=judge.trial.number)
            by_release = outcomes.played[
                :, Side.RULE if released == RULE_VERSION else Side.RELEASED
            ]
            if fall := judge.rewards.add(outcomes.values[by_release, REWARD]):
                self._tell_of(findings.fall(fall, released))
                judge.undecided = 0
                if judge.trial and judge.trial.progress[REWARD] < 1:  # it knows only the old world
                    self._next_candidate()
            if not history.paused and (case := judge.case_against_release()):
                reference = findings.name(history.reference_version or 0)
                news = f"{reference.capitalize()} has taken over from version {released}, as {case}"
                self._return_to_reference(news, "takeovers")
            elif judge.trial and (verdict := judge.trial.verdict(patience * (1 + judge.undecided))):
                self._conclude(judge.trial, verdict)
            if rises is not None:
                self._tell_of(findings.shrunk(judge, rises))
            if self._shares() != shares:
                self._publish()

    def _conclude(self, trial: Trial, verdict: Verdict) -> None:
        judge, history, version = self._judge, self.history, trial.candidate.version
        if verdict is Verdict.BETTER:
            if not (history.paused or history.held):
                self._release(trial.candidate, f"as {findings.scores(trial, verdict)}")
        elif verdict is Verdict.WORSE and history.released and not self._one_step:
            news = (
                f"Took learning back from version {version}, as {findings.scores(trial, verdict)}"
            )
            self._go_back(news, "", history.releases)
        elif verdict is Verdict.UNDECIDED:
            judge.undecided += self._next_candidate() and not judge.rewards.fall
        else:
            if verdict is Verdict.BREACH:
                rises = trial.against_reference.difference[GUARDRAILS] * trial.breached
                judge.limit.shrink(rises, judge.release_rises, self.canary)
                self._tell_of(findings.withdrawn(judge, rises, version), "withdrawals")
            self._rejected = version
            judge.end_trial()
            self._publish()

    def _next_candidate(self) -> bool:
        """Put the latest version on trial, if it is newer. Returns whether it was."""
        trial = self._judge.trial
        if trial and self._latest.version <= trial.candidate.version:
            return False
        self._judge.end_trial()
        self._publish()
        return True

    def _release(self, snapshot: Snapshot, reason: str) -> None:
        history, trial, version = self.history, self._judge.trial, snapshot.version
        earlier = [release for release in history.releases if release.version != version]
        self._change_release(
            f"Released version {version}, {reason}",
            "promotions",
            trial if trial and trial.candidate.version == version else None,
            releases=[*earlier, snapshot][-_KEPT_RELEASES:],
            learner_version=max(version, history.learner_version),
            withdrawn=range(0) if version in history.withdrawn else history.withdrawn,
        )
        self._publish()

    def _return_to_reference(self, news: str, kind: str, held: bool = False) -> None:
        """Release the rule, or else the first release. Learning goes on, to catch up."""
        history = self.history
        if history.released:
            self._folder.write_snapshot(history.released)  # it stays on disk for good
        releases = [history.first] if history.first else []
        self._change_release(news, kind, releases=releases, held=held or history.held)
        self._publish()

    def _go_back(self, news: str, kind: str, releases: list[Snapshot], held: bool = False) -> None:
        """Make the last of `releases` the current release, and withdraw every later version."""
        # Add 2, since an update under way may take the next number, and none may be used twice.
        version = max(self._learner_version, self.history.learner_version) + 2
        self._change_release(
            news,
            kind,
            releases=releases,
            learner_version=version,
            withdrawn=range(releases[-1].version + 1, version),
            held=held or self.history.held,
        )
        self._latest = releases[-1]
        self._updates.clear()
        self._publish()

    def _change_release(
        self, news: str, kind: str, winner: Trial | None = None, **changes: object
    ) -> None:
        """Store a decision, which ends any trial. The caller then publishes it."""
        history = replace(self.history, **changes).with_event(news, kind)  # type: ignore[arg-type]
        is_new = history.released_version != self.history.released_version
        self._commit(replace(history, candidates=0) if is_new else history)
        self._judge.end_trial()
        if is_new:
            self._judge.change_release(winner)
        self._evidence_due = 0.0
        self._untold.append((self._announce, news))

    def _switch(self, news: str, **flags: bool) -> pb.ReleaseReply:
        with self._deciding():
            history, version = self.history, self.history.released_version
            if any(getattr(history, name) != value for name, value in flags.items()):
                self._commit(replace(history, **flags).with_event(news))  # type: ignore[arg-type]
                self._untold.append((self._announce, news))
                self._publish()
            return pb.ReleaseReply(before=version, after=version)

    def _tell_of(self, warning: str, kind: str = "") -> None:
        self.history, self._evidence_due = self.history.with_event(warning, kind), 0.0
        self._untold.append((self._warn, warning))

    def _commit(self, history: History) -> None:
        self._folder.write(history)
        self.history = self._saved = history

    def _shares(self) -> tuple[float, float]:
        """The canary's share of the traffic now, and the reference's beside the release."""
        history, judge, canary = self.history, self._judge, self.canary
        if history.paused or (canary == 1 and (history.released or history.held)):
            return 0.0, 0.0
        # A one-step learner needs no traffic of its own, so a version that has failed gets none.
        failed = self._one_step and self._latest.version == self._rejected
        share = 0.0 if failed else min(canary, judge.limit.share)
        if history.reference_version in (None, history.released_version):
            return share, 0.0
        # After a fall the rule may be the better again, and more traffic shows that sooner.
        wanted = _RULE_SHARE_AFTER_A_FALL if judge.rewards.fall else min(_RULE_SHARE, canary)
        return share, min(wanted, (1 - canary) / 2) if canary else 0.0

    def _publish(self) -> None:
        """Replace `served`, from which every reply to an agent takes its weights."""
        options, history, judge = self._options, self.history, self._judge
        untried = self._latest.version not in (history.released_version, self._rejected)
        if options.auto_promote and untried and not judge.trial:
            judge.trial = Trial.begin(self._latest, history.candidates + 1, judge.margins)
            self._candidates.append(self._latest)
            self._trial_ids = range(self._trial_ids.start, self._trial_ids.stop + 1)
            self._order.clear()
        (share, rule_share), trial = self._shares(), judge.trial
        latest = history.released if self.canary == 1 and history.released else self._latest
        candidate = trial.candidate if trial else latest
        if whole_canary_on_trial := bool(trial) and self._one_step:
            latest = candidate
        for snapshot in (history.released, trial and candidate):
            if snapshot and snapshot.version not in self._frozen:
                self._frozen.append(snapshot.version)
        reference = history.first if rule_share else None
        canary = pb.Canary(
            share=share,
            trial=self._trial_ids[-1] if trial else 0,
            block_steps=options.block_steps,
            candidate=candidate.version,
            latest=latest.version,
            rule_is_release=not history.released,
            rule_share=rule_share,
            candidate_share=share if whole_canary_on_trial else None,
            reference=reference.version if reference else None,
        )
        self.served = ServedVersions(
            *((history.released or candidate).weights, candidate.weights, latest.weights),
            reference.weights if reference else None,
            canary if self.canary < 1 or history.has_rule else pb.Canary(),
            history.learner_version,
            tuple(self._frozen) if self.canary < 1 else (),
        )
