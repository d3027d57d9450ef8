"""A trial: whether a frozen candidate beats the release, and stays within every guardrail."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from paceline.data.steps import Flags
from paceline.relay.server.releases.evidence import Tally, needed
from paceline.relay.server.releases.history import Snapshot
from paceline.relay.server.releases.outcomes import GUARDRAILS, REWARD, Doubles

# The chance of wrongly promoting a candidate, summed over all those tested against one release.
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
    def passed(self) -> Flags:
        """For the reward and then each guardrail, whether the evidence is enough to promote."""
        evidence = self.against_release.evidence_above(0)
        if len(self.margins):
            within = self.against_reference.evidence_below(self._limits)
            evidence[GUARDRAILS] = within[GUARDRAILS]
        enough_plays = self.against_release.plays[REWARD] >= _FEWEST_PLAYS
        return np.asarray((evidence >= needed(self._level)) & enough_plays)

    @property
    def progress(self) -> float:
        """The share of the needed outcomes that are in, if the estimates so far are right."""
        reward, metrics = self.against_release, self.against_reference
        room, reach = self._limits - metrics.difference, metrics.interval(self._level)[1]
        reach -= metrics.difference
        room[REWARD] = reward.difference[REWARD]
        reach[REWARD] = room[REWARD] - reward.interval(self._level)[0][REWARD]
        shares = np.clip(room / np.maximum(reach, 1e-100), 0, 1) ** 2  # reach falls as a root
        return float(min(*shares, reward.plays[REWARD] / _FEWEST_PLAYS))

    @property
    def breached(self) -> Flags:
        """For each guardrail, whether the candidate is clearly past its margin."""
        evidence = self.against_reference.evidence_above(self._limits)
        return evidence[GUARDRAILS] >= needed(CLEARLY)

    def verdict(self, patience: float) -> Verdict | None:
        """What the evidence says so far. `patience` is how many outcomes of its own a candidate
        gets to take the lead in, before a newer one is a better use of the traffic."""
        tally = self.against_release
        if len(self.margins) and self.breached.any():
            return Verdict.BREACH
        if self.passed.all():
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

    def summary(self) -> str:
        tally = self.against_release
        low, high = (end[REWARD] for end in tally.interval())
        return (
            f"it scored {tally.mean[REWARD]:.4g} in {tally.plays[REWARD]:,.0f} tries, against "
            f"{tally.control_mean[REWARD]:.4g} in {tally.control_plays[REWARD]:,.0f}; the "
            f"difference is {low:+.3g} to {high:+.3g}, at 95%"
        )

    @property
    def _level(self) -> float:
        """All candidates' levels sum to the budget. A promotion needs the reward and every
        guardrail to pass, so it is wrong only if a false one has, and each can have all of this."""
        return _ERROR_BUDGET / (self.number * (self.number + 1))

    @property
    def _limits(self) -> Doubles:
        return np.append(0, self.margins)
