"""The versions that may replace the release, and how the traffic is shared out."""

import secrets
from collections import deque

from paceline.data.decisions import RULE_VERSION
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.releases.folder import ReleaseFolder
from paceline.relay.server.releases.history import History, Snapshot
from paceline.relay.server.releases.judge import Judge
from paceline.relay.server.releases.served_versions import ServedVersions
from paceline.relay.server.releases.trial import Trial
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import CallError

_KEPT_FROZEN_VERSIONS, _KEPT_CANDIDATES = 32, 4
# Recent updates stay in memory for `promote`, within both of these limits.
_KEPT_UPDATES, _KEPT_PARAMETERS = 128, 2_000_000
_TRIAL_BITS = 52  # JavaScript rounds whole numbers above 2^53
# The rule's share beside a released policy. Guardrails are measured against it, so they need more.
# After a fall the rule may be the better again, and more traffic shows that sooner.
_RULE_SHARE, _GUARDED_RULE_SHARE, _RULE_SHARE_AFTER_A_FALL = 0.03, 0.05, 0.2
_MOST_LISTED = 20


class Contenders:
    """Keeps the latest versions, and puts them on trial. `Releases` holds the lock."""

    def __init__(
        self, latest: Snapshot, judge: Judge, folder: ReleaseFolder, one_step: bool
    ) -> None:
        """A `one_step` learner learns from all sides, so its latest version need not play."""
        self._judge, self._folder, self._one_step = judge, folder, one_step
        kept = min(_KEPT_UPDATES, _KEPT_PARAMETERS // len(latest.weights.parameters))
        self._updates = deque([latest], maxlen=max(kept, 1))
        self._candidates: deque[Snapshot] = deque(maxlen=_KEPT_CANDIDATES)
        self._frozen: deque[int] = deque(maxlen=_KEPT_FROZEN_VERSIONS)
        self._failed: int | None = None  # the latest version that has failed its trial
        first = secrets.randbits(_TRIAL_BITS) + 1
        self.trial_ids = range(first, first + bool(judge.trial))  # of all since the server started

    @property
    def latest(self) -> Snapshot:
        return self._updates[-1]

    def add(self, update: Snapshot) -> None:
        self._updates.append(update)
        if not (trial := self._judge.trial):
            return
        # A bandit counts the changes of the world. Evidence from before one says little now.
        if update.learner.get("changes") != trial.candidate.learner.get("changes"):
            self.end_trial()
        elif not trial.frozen:
            trial.candidate = update

    def start_again_from(self, release: Snapshot) -> None:
        self._updates.clear()
        self._updates.append(release)

    def end_trial(self, *, failed: bool = False) -> bool:
        """End the trial if its candidate has `failed`, or a newer version is there to be tried."""
        trial = self._judge.trial
        if not trial or not (failed or self.latest.version > trial.first_version):
            return False
        if failed:
            self._failed = trial.candidate.version
        self._candidates.append(trial.candidate)
        self._judge.end_trial()
        return True

    def promotable(self, history: History) -> list[int]:
        versions = {snapshot.version for snapshot in (*self._recent_candidates(), self.latest)}
        versions |= self._folder.stored_versions() | ({RULE_VERSION} if history.has_rule else set())
        return sorted(versions - {history.released_version})[-_MOST_LISTED:]

    def find(self, version: int, history: History) -> Snapshot:
        for snapshot in (*history.releases, *self._recent_candidates(), *self._updates):
            if snapshot.version == version:
                return snapshot
        if version in self._folder.stored_versions():
            return self._folder.read_snapshot(version)
        choices = ", ".join(map(str, self.promotable(history)))
        fix = f"Name one of these: {choices}." if choices else "There is no other version yet."
        raise CallError(f"Version {version} is not kept, or never was. {fix}", "NOT_FOUND")

    def shares(self, history: History, canary: float) -> tuple[float, float]:
        """The canary's share of the traffic now, and the reference's beside the release."""
        if history.paused or (canary == 1 and (history.released or history.held)):
            return 0.0, 0.0
        withdrawn = self._one_step and self.latest.version == self._failed
        share = 0.0 if withdrawn else min(canary, self._judge.limit.share)
        if not canary or history.reference_version in (None, history.released_version):
            return share, 0.0
        usual = min(_GUARDED_RULE_SHARE if self._judge.guardrails else _RULE_SHARE, canary)
        wanted = _RULE_SHARE_AFTER_A_FALL if self._judge.rewards.fall else usual
        return share, min(wanted, (1 - canary) / 2)

    def serve(self, history: History, options: ServeOptions) -> ServedVersions:
        """Begin a trial if one is due, and return what the agents are to play."""
        judge, released, at_once = self._judge, history.released, options.canary == 1
        untried = self.latest.version not in (history.released_version, self._failed)
        if options.auto_promote and untried and not judge.trial:
            number, frozen = history.candidates + 1, not self._one_step
            judge.trial = Trial.begin(self.latest, number, judge.margins, frozen)
            self.trial_ids = range(self.trial_ids.start, self.trial_ids.stop + 1)
        (share, rule_share), trial = self.shares(history, options.canary), judge.trial
        latest = released if at_once and released else self.latest
        candidate = trial.candidate if trial else latest
        if whole_canary_on_trial := bool(trial) and self._one_step:
            latest = candidate
        for snapshot in (released, trial.candidate if trial else None):
            if snapshot and snapshot.version not in self._frozen:
                self._frozen.append(snapshot.version)
        reference = history.first if rule_share else None
        canary = pb.Canary(
            share=share,
            trial=self.trial_ids[-1] if trial else 0,
            block_steps=options.block_steps,
            candidate=candidate.version,
            latest=latest.version,
            rule_is_release=not released,
            rule_share=rule_share,
            candidate_share=share if whole_canary_on_trial else None,
            reference=reference.version if reference else None,
        )
        return ServedVersions(
            *((released or candidate).weights, candidate.weights, latest.weights),
            reference.weights if reference else None,
            pb.Canary() if at_once and not history.has_rule else canary,
            history.learner_version,
            () if at_once else tuple(self._frozen),
        )

    def _recent_candidates(self) -> list[Snapshot]:
        trial = self._judge.trial
        return [*self._candidates, trial.candidate] if trial else [*self._candidates]
