"""A trial: whether a candidate beats the release, and stays within every guardrail.

A candidate is frozen, so that what is released is what was tested. But a bandit learns much during
a trial, and a version from its start would be out of date by its end. So a bandit's candidate
follows the learner until half of the evidence is in, and is frozen only then. That earlier evidence
counts for the reward, if the frozen version also leads by itself. It never counts for a guardrail.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from paceline.data.steps import Flags
from paceline.relay.server.releases.evidence import Tally, needed
from paceline.relay.server.releases.history import Snapshot
from paceline.relay.server.releases.outcomes import GUARDRAILS, REWARD, Doubles

# The chance of a wrong promotion, summed over all trials against one release.
_ERROR_BUDGET = 0.05
CLEARLY = 0.01  # the chance that a candidate is wrongly judged clearly worse, or in breach
_WORSE_MARGIN = 0.2  # "clearly worse" also needs a gap of this many standard deviations
_FEWEST_PLAYS = 50  # a candidate is not promoted on fewer outcomes of its own than this
_LEAD_PATIENCE = 8  # a candidate with a slight lead gets this many times the usual patience


class Verdict(Enum):
    BETTER = auto()
    WORSE = auto()
    BREACH = auto()  # of a guardrail
    UNDECIDED = auto()


@dataclass
class Trial:
    """The evidence about one candidate."""

    candidate: Snapshot
    number: int  # counts the trials against this release, from 1
    first_version: int  # the candidate's, when the trial began
    frozen: bool
    margins: Doubles  # of the guardrails
    against_release: Tally  # these two are of the whole trial
    against_reference: Tally
    # Since the candidate was frozen: its reward against the release's, and its metrics against the
    # reference's, so that margins do not add up.
    own: Tally

    @classmethod
    def begin(cls, candidate: Snapshot, number: int, margins: Doubles, frozen: bool) -> "Trial":
        empty = Tally.empty(1 + len(margins))
        return cls(candidate, number, candidate.version, frozen, margins, empty, empty, empty)

    def add(self, whole: tuple[Tally, Tally], own: tuple[Tally, Tally]) -> None:
        """Count outcomes, each against the release and against the reference: those of all the
        trial's versions, and those of the frozen one."""
        self.against_release = self.against_release.merged(whole[0])
        self.against_reference = self.against_reference.merged(whole[1])
        is_reward = np.arange(1 + len(self.margins)) == REWARD
        self.own = self.own.merged(Tally._make(np.where(is_reward, own[0], own[1])))
        if not self.frozen:
            self.frozen = self.against_release.evidence_above(0)[REWARD] >= needed(self._level) / 2

    @property
    def has_evidence(self) -> bool:
        return bool(self.against_release.outcomes[REWARD])

    @property
    def metrics(self) -> Tally:
        """The tally that says most about the present candidate's guardrails."""
        return self.own if self.frozen else self.against_reference

    @property
    def passed(self) -> Flags:
        """For the reward and then each guardrail, whether the evidence is enough to promote."""
        own, evidence = self.own, self.against_release.evidence_above(0)
        if own.difference[REWARD] <= own.standard_error[REWARD]:
            evidence[REWARD] = 0
        if len(self.margins):
            evidence[GUARDRAILS] = own.evidence_below(self._limits)[GUARDRAILS]
        return np.asarray((evidence >= needed(self._level)) & (own.plays[REWARD] >= _FEWEST_PLAYS))

    @property
    def progress(self) -> float:
        """The share of the needed outcomes that are in, if the estimates so far are right."""
        reward, own = self.against_release, self.own
        room, reach = self._limits - own.difference, own.interval(self._level)[1] - own.difference
        room[REWARD] = reward.difference[REWARD]
        reach[REWARD] = room[REWARD] - reward.interval(self._level)[0][REWARD]
        shares = np.clip(room / np.maximum(reach, 1e-100), 0, 1) ** 2  # reach falls as a root
        return float(min(*shares, 1 if self.passed.all() else 0.99))

    @property
    def breached(self) -> Flags:
        """For each guardrail, whether the candidate is clearly past its margin."""
        return self.metrics.evidence_above(self._limits)[GUARDRAILS] >= needed(CLEARLY)

    def verdict(self, patience: float) -> Verdict | None:
        """What the evidence says so far. `patience` is how many outcomes of its own a candidate
        gets to take the lead in, before a new trial is a better use of the traffic."""
        if len(self.margins) and self.breached.any():
            return Verdict.BREACH
        if self.passed.all():
            return Verdict.BETTER
        tally = self.own if self.frozen else self.against_release
        gain, plays = tally.difference[REWARD], tally.plays[REWARD]
        far_behind = gain < -_WORSE_MARGIN * tally.deviation[REWARD]
        if far_behind and tally.evidence_below(0)[REWARD] >= needed(CLEARLY):
            return Verdict.WORSE
        if plays < patience:
            return None
        # The longer a candidate has played, the more of a lead it needs to go on.
        lead = 0 if plays < 2 * patience else 1 if plays < _LEAD_PATIENCE * patience else 2
        least_rises = (self.metrics.difference - 2 * self.metrics.standard_error)[GUARDRAILS]
        if gain <= lead * tally.standard_error[REWARD] or (least_rises > self.margins).any():
            return Verdict.UNDECIDED
        return None

    def summary(self) -> str:
        tally = self.against_release
        low, high = (end[REWARD] for end in tally.interval())
        return (
            f"it scored {tally.mean[REWARD]:.4g} in {tally.plays[REWARD]:,.0f} tries, against "
            f"{tally.control_mean[REWARD]:.4g} in {tally.control_plays[REWARD]:,.0f}; without the "
            f"luck of which side got what, the difference is {tally.difference[REWARD]:+.3g} "
            f"({low:+.3g} to {high:+.3g}, at 95%)"
        )

    def describe(self) -> dict[str, Any]:
        return {
            "candidate": self.candidate.describe(),
            "place": [self.number, self.first_version, bool(self.frozen)],
            "tallies": np.array([self.against_release, self.against_reference, self.own]),
        }

    @classmethod
    def rebuild(cls, tree: dict[str, Any], margins: Doubles) -> "Trial":
        (number, first_version, frozen), tallies = tree["place"], map(Tally._make, tree["tallies"])
        candidate = Snapshot.rebuild(tree["candidate"])
        return cls(candidate, number, first_version, frozen, margins, *tallies)

    @property
    def _level(self) -> float:
        """All trials' levels sum to the budget. A promotion needs the reward and every guardrail
        to pass, so it is wrong only if a false one has, and each can have all of this."""
        return _ERROR_BUDGET / (self.number * (self.number + 1))

    @property
    def _limits(self) -> Doubles:
        return np.append(0, self.margins)
