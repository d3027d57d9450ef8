"""A trial: whether a frozen candidate beats the release, and stays within every guardrail."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from paceline.data.steps import Flags
from paceline.relay.server.releases.evidence import Tally, needed
from paceline.relay.server.releases.folder import Snapshot
from paceline.relay.server.releases.outcomes import GUARDRAILS, REWARD, Doubles

# The chance of wrongly promoting a candidate, summed over all those tested against one release.
_ERROR_BUDGET = 0.05
CLEARLY = 0.01  # the chance that a candidate is wrongly judged clearly worse, or in breach
_WORSE_MARGIN = 0.2  # "clearly worse" also needs a gap of this many standard deviations
_FEWEST_PLAYS = 50  # a candidate is not promoted on fewer outcomes of its own than this
_LEAD_PATIENCE = 8  # a candidate with a slight lead gets this many times the usual patience


class Verdict(Enum):
    BETTER = "better"
    WORSE = "clearly worse"
    BREACH = "in breach of a guardrail"
    UNDECIDED = "not shown to be better"


@dataclass
class Trial:
    """The evidence about one candidate."""

    candidate: Snapshot
    number: int  # counts the candidates against this release, from 1
    margins: Doubles  # of the guardrails
    against_release: Tally  # decides on the reward
    against_reference: Tally  # decides on the guardrails, so that margins do not add up

    @classmethod
    def begin(cls, candidate: Snapshot, number: int, margins: Doubles) -> "Trial":
        empty = Tally.empty(1 + len(margins))
        return cls(candidate, number, margins, empty, empty)

    @property
    def has_evidence(self) -> bool:
        return bool(self.against_release.count[REWARD])

    @property
    def leads(self) -> bool:
        tally = self.against_release
        return bool(tally.difference[REWARD] > tally.standard_error[REWARD])

    @property
    def progress(self) -> Doubles:
        """For the reward and then each guardrail, the share of the needed evidence that is in.

        Promotion needs all of them, so it is wrong only if a false one has passed. So each can
        have the whole of this candidate's level.
        """
        level = _ERROR_BUDGET / (self.number * (self.number + 1))  # all levels sum to the budget
        evidence = self.against_reference.evidence_below(np.r_[0, self.margins])
        evidence[REWARD] = self.against_release.evidence_above(0)[REWARD]
        most = min(1, self.against_release.plays[REWARD] / _FEWEST_PLAYS)
        return np.clip(evidence / needed(level), 0, most)

    @property
    def breached(self) -> Flags:
        """For each guardrail, whether the candidate is clearly past its margin."""
        evidence = self.against_reference.evidence_above(np.r_[0, self.margins])
        return evidence[GUARDRAILS] >= needed(CLEARLY)

    def verdict(self, patience: float) -> Verdict | None:
        """What the evidence says so far. `patience` is how many outcomes of its own a candidate
        gets to take the lead in, before a newer one is a better use of the traffic."""
        tally, progress = self.against_release, self.progress
        if self.breached.any():
            return Verdict.BREACH
        if (progress == 1).all():
            return Verdict.BETTER
        gain, error, plays = (
            x[REWARD] for x in (tally.difference, tally.standard_error, tally.plays)
        )
        far_behind = gain < -_WORSE_MARGIN * tally.deviation[REWARD]
        if far_behind and tally.evidence_below(0)[REWARD] >= needed(CLEARLY):
            return Verdict.WORSE
        if not self.has_evidence or plays < patience:
            return None
        # The longer a candidate has played, the more of a lead it needs to go on.
        lead = 0 if plays < 2 * patience else 1 if plays < _LEAD_PATIENCE * patience else 2
        rises = self.against_reference.difference - 2 * self.against_reference.standard_error
        if gain <= lead * error or (rises[GUARDRAILS] > self.margins).any():
            return Verdict.UNDECIDED
        return None
