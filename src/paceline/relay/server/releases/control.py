"""Which version of one policy is released: promotions, rollbacks, and the verdicts of trials."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

from paceline.algorithms.base import Learner
from paceline.data.decisions import RULE_VERSION, Settled
from paceline.data.weights import Weights
from paceline.errors import FileError
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.releases import lineage, status
from paceline.relay.server.releases.contenders import Contenders
from paceline.relay.server.releases.folder import ReleaseFolder
from paceline.relay.server.releases.history import History, Snapshot, name_of
from paceline.relay.server.releases.judge import Judge
from paceline.relay.server.releases.outcomes import REWARD, Outcomes, ScoreOrder
from paceline.relay.server.releases.served_versions import SideReturns
from paceline.relay.server.releases.trial import Trial, Verdict
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import CallError, RelayError

_EPISODES_A_LOOK, _DECISIONS_A_LOOK = 256, 1024  # at most
# How many outcomes of its own the first candidate gets, to take the lead in.
_EPISODE_PATIENCE, _DECISION_PATIENCE = 30, 500
_SECONDS_BETWEEN_SAVES = 10.0  # of the evidence; a crash loses that much of it

Say = Callable[[str], None]


class Releases:
    """One policy's released version, and every decision that changes it.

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
        announce: Say,
        warn: Say,
        *,
        had_canary: bool = False,
        one_step: bool = False,
    ) -> None:
        """`announce` gets a sentence about each change of the release, and `warn` one about drift
        or a breach. `had_canary` says that the learner's checkpoint comes from a server that did
        not release every update. `one_step` is the algorithm's."""
        self._learner, self._folder, self._one_step = learner, folder, one_step
        self._announce, self._warn, self._untold = announce, warn, list[tuple[Say, str]]()
        self._lock, self._order = threading.Lock(), ScoreOrder()
        self._commit(lineage.open_history(learner, folder, options, had_canary))
        self._options = options.protecting() if self.history.has_rule else options
        self._judge = judge = Judge(folder.spec, options.guardrails, self._note_warning)
        self._evidence_changed, self._evidence_due = False, 0.0
        try:
            if stored := folder.read_evidence():
                judge.restore(stored, self.history)
        except FileError as error:
            warn(f"The trial and the figures start again. {error}")
        if not self._options.auto_promote:
            judge.end_trial()
        self._learner_version = learner.weights().version
        latest = self.history.released or self._snapshot(learner.weights())
        self._contenders = Contenders(latest, judge, folder, one_step)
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
            if weights.version <= max(history.learner_version, self._contenders.latest.version):
                return  # these weights are known already, or a rollback has withdrawn this update
            self._folder.note_version(weights.version)
            self._contenders.add(snapshot)
            if self.canary == 1 and not (history.paused or history.held):
                if not history.released:
                    return self._release(snapshot, "as canary is 1")
                releases = [snapshot] if history.has_rule else [history.released, snapshot]
                self.history = replace(history, releases=releases, learner_version=weights.version)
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
        """Make the user's rule the run's first release, unless a released policy has played."""
        if self.history.has_rule:  # this is asked for every HTTP request, so it takes no lock
            return
        with self._deciding():
            if (history := self.history).has_rule:
                return
            has_served = self._contenders.latest.version and not history.from_scratch
            news = f"Version {history.released_version} stays, and is tried against the rule"
            # Releases that nobody chose, and that only watched the program decide, are untested.
            only_watched = self._judge.only_recorded and not history.counts.get("promotions")
            if only_watched or (len(history.releases) == 1 and not has_served):
                history = replace(history, releases=[])
                news = "The rule is the release, until a policy has beaten it"
            self._store(replace(history, has_rule=True, first=None), news)
            self._options = self._options.protecting()
            self._judge.change_reference()
            self._publish()

    def promote(self, version: int | None = None) -> pb.ReleaseReply:
        with self._deciding():
            history, trial = self.history, self._judge.trial
            before = history.released_version
            if version is None:
                version = (trial.candidate if trial else self._contenders.latest).version
            if version != before and version == RULE_VERSION and history.has_rule:
                self._decide(history.with_reference_released(), "Released the rule, on request")
            elif version != before:
                self._release(self._contenders.find(version, history), "on request")
            return pb.ReleaseReply(before=before, after=version)

    def rollback(self) -> pb.ReleaseReply:
        with self._deciding():
            history = self.history
            before, earlier = history.released_version, history.releases[:-1]
            if earlier:
                history = history.taken_back(earlier, self._learner_version)
            elif history.released and history.has_rule:
                history = history.with_reference_released()
            else:
                raise CallError(
                    f"{name_of(before).capitalize()} is the earliest release that is kept, so "
                    "there is none to go back to.",
                    "FAILED_PRECONDITION",
                )
            after = history.released_version
            news = f"Rolled back from version {before} to {after if earlier else 'the rule'}"
            # At a canary of 1, holding a policy would leave the learner with no fresh steps.
            held = self._options.auto_promote or not earlier
            self._decide(replace(history, held=held), news, "rollbacks")
            return pb.ReleaseReply(before=before, after=after)

    def pause(self) -> pb.ReleaseReply:
        return self._switch("Paused: all traffic goes to the release", paused=True)

    def unpause(self) -> pb.ReleaseReply:
        return self._switch("Unpaused", paused=False)

    def score(self, report: pb.ScoreRequest) -> None:
        """Count a client's scores of episodes, and act on what they show."""
        with self._deciding():
            served = self.served
            if report.trial not in self._contenders.trial_ids and (report.trial or report.scores):
                raise RelayError(
                    f"There has been no trial {report.trial} of this policy since the server "
                    "started. Send the number in Canary.trial unchanged."
                )
            if report.trial != served.canary.trial:  # none of the client's open episodes counts
                report = pb.ScoreRequest(caller=report.caller, open_age=0)
            if scores := list(self._order.add(report, served.canary.trial)):
                outcomes = Outcomes.of_episodes(scores, served, len(self._judge.guardrails))
                for part in outcomes.parts(_EPISODES_A_LOOK):
                    self._weigh(part, _EPISODE_PATIENCE)

    def settle(self, settled: Settled) -> None:
        """Count decisions by id, in the order of their making, and act on what they show."""
        with self._deciding():
            history, self._evidence_changed = self.history, True
            is_untrained = history.from_scratch and not history.released_version
            frozen = None if is_untrained or self.canary == 1 else history.released
            for part in self._judge.watch(settled, frozen).parts(_DECISIONS_A_LOOK):
                self._weigh(part, _DECISION_PATIENCE)

    def status(self, returns: SideReturns) -> pb.PolicyStatus:
        with self._lock:
            served, judge = self.served, self._judge
            reply = status.describe(self.history, served, judge, returns.describe(served))
            reply.canary = min(self.canary, judge.limit.share)
            reply.promotable.extend(self._contenders.promotable(self.history))
            return reply

    def save(self) -> Weights | None:
        """Write the history if it has changed. Returns the released weights; None for the rule."""
        with self._lock:
            if self.history is not self._saved:
                self._commit(self.history)
            return self.history.released.weights if self.history.released else None

    def save_evidence(self, *, now: bool = False) -> None:
        """Write the evidence if it has changed, and is due or wanted `now`."""
        if now or self.canary < 1:  # the count of candidates must survive a crash
            self.save()
        try:
            with self._lock:
                if self._evidence_changed and (now or time.monotonic() >= self._evidence_due):
                    self._evidence_due = time.monotonic() + _SECONDS_BETWEEN_SAVES
                    self._folder.write_evidence(self._judge.state(self.history))
                    self._evidence_changed = False
        except FileError as error:  # evidence can be gathered again, so training goes on
            self._warn(f"A restart would set the trial back. {error}")

    def _snapshot(self, weights: Weights) -> Snapshot:
        return Snapshot(weights, deepcopy(self._learner.state()), self._judge.features.seen)

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """Hold the lock, and announce decisions only afterwards, since `announce` calls `save`."""
        with self._lock:
            yield
            untold, self._untold = self._untold, []
        for say, text in untold:
            say(text)

    def _weigh(self, outcomes: Outcomes, patience: int) -> None:
        judge, contenders, self._evidence_changed = self._judge, self._contenders, True
        has_fallen = judge.add(outcomes, self.history, self.canary)
        history, trial = self.history, judge.trial
        if trial and trial.has_evidence and history.candidates < trial.number:
            self.history = history = replace(history, candidates=trial.number)
        if not history.paused and (case := judge.case_against_release()):
            restored = history.with_reference_released()
            winner, loser = (name_of(h.released_version) for h in (restored, history))
            news = f"{winner.capitalize()} has taken over from {loser}, as {case}"
            self._decide(restored, news, "takeovers")
        elif trial and has_fallen and not trial.passed[REWARD]:
            contenders.end_trial()  # its candidate knows only the world as it was
        elif trial and (verdict := trial.verdict(patience * judge.patience)):
            self._conclude(trial, verdict)
        shares = (self.served.canary.share, self.served.canary.rule_share)
        if judge.trial is not trial or contenders.shares(self.history, self.canary) != shares:
            self._publish()

    def _conclude(self, trial: Trial, verdict: Verdict) -> None:
        judge, history, version = self._judge, self.history, trial.candidate.version
        if verdict is Verdict.BETTER:
            if not (history.paused or history.held):
                self._release(trial.candidate, f"as better: {trial.summary()}")
        elif verdict is Verdict.UNDECIDED:
            if self._contenders.end_trial() and not judge.rewards.fall:
                judge.undecided += 1
        elif verdict is Verdict.BREACH:
            self._note_warning(judge.shrink_for(trial, self.canary), "withdrawals")
            self._contenders.end_trial(failed=True)
        elif history.released and not self._one_step:
            news = f"Took learning back from version {version}, as clearly worse: {trial.summary()}"
            self._decide(history.taken_back(history.releases, self._learner_version), news)
        else:  # a rule has no weights to go back to, and a bandit would lose all that it knows
            self._contenders.end_trial(failed=True)

    def _release(self, snapshot: Snapshot, reason: str) -> None:
        news = f"Released version {snapshot.version}, {reason}"
        self._decide(self.history.with_release(snapshot), news, "promotions")

    def _switch(self, news: str, paused: bool) -> pb.ReleaseReply:
        with self._deciding():
            history, version = self.history, self.history.released_version
            held = history.held and paused
            if (paused, held) != (history.paused, history.held):
                self._store(replace(history, paused=paused, held=held), news)
                self._publish()
            return pb.ReleaseReply(before=version, after=version)

    def _decide(self, history: History, news: str, kind: str = "") -> None:
        """Make `history` the current one, which ends any trial."""
        withdraws = history.withdrawn and history.withdrawn != self.history.withdrawn
        for release in self.history.releases if kind != "promotions" else ():
            if not any(release is kept for kept in history.releases):
                self._folder.keep_for_good(release)
        self._store(history, news, kind)
        self._judge.end_trial()
        if withdraws:
            self._contenders.start_again_from(history.releases[-1])
        self._publish()

    def _store(self, history: History, news: str, kind: str = "") -> None:
        is_new = history.released_version != self.history.released_version
        history = history.with_event(news, kind)
        self._commit(replace(history, candidates=0) if is_new else history)
        if is_new:
            self._judge.change_release(history.released_version)
        self._untold.append((self._announce, news))
        self._evidence_due = 0.0

    def _note_warning(self, warning: str, kind: str = "") -> None:
        self.history, self._evidence_due = self.history.with_event(warning, kind), 0.0
        self._untold.append((self._warn, warning))

    def _commit(self, history: History) -> None:
        self._folder.write(history)
        self.history = self._saved = history

    def _publish(self) -> None:
        """Replace `served`, from which every reply to an agent takes its weights."""
        self.served = self._contenders.serve(self.history, self._options)
