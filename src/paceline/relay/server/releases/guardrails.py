"""How much traffic the canary may have, so that all traffic together stays within the margins."""

from typing import Any

import numpy as np

from paceline.relay.server.releases.evidence import Tally, extend_windows, needed
from paceline.relay.server.releases.outcomes import GUARDRAILS, Doubles
from paceline.relay.server.releases.trial import CLEARLY

_USABLE = 0.5  # a shrunken canary aims at this share of the room, as its rise is only an estimate
_LEAST_ROOM = 0.25  # the share of a margin that is the canary's, however much the release uses
_LEAST_SHARE = 1e-4  # enough to find out, in the end, that newer versions are harmless


class CanaryLimit:
    """Shrinks the canary after a breach, and lets it grow back as it is shown to be harmless.

    The learner knows nothing of guardrails, so the next candidate is likely to repeat a breach.
    The limit therefore outlasts a trial, and its evidence is that of all recent candidates.
    """

    def __init__(self, margins: Doubles) -> None:
        self._margins, self.share = margins, 1.0
        self.causes = np.zeros(len(margins), bool)  # the guardrails for which it has shrunk
        self._windows = Tally.empty(1, 1 + len(margins))

    def add(self, canary: Tally, release_rises: Doubles, full_share: float) -> Doubles | None:
        """Count new outcomes of the canary against the reference, and change `share` if need be.
        Returns the canary's rise in each metric, if it has shrunk."""
        self._windows = windows = extend_windows(self._windows, canary)
        room = self._room(release_rises)
        evidence = windows.evidence_above(np.append(0, self._margins))[:, GUARDRAILS]
        if (breached := evidence.max(axis=0) >= needed(CLEARLY)).any():
            clearest = evidence.argmax(axis=0), np.arange(len(room))
            rises = np.where(breached, windows.difference[:, GUARDRAILS][clearest], 0.0)
            if self.shrink(rises, release_rises, full_share):
                return rises
        if self.share < full_share:
            harmless = windows.evidence_below(np.append(0, _USABLE * room / (2 * self.share)))
            if (
                harmless[:, GUARDRAILS].max(axis=0) >= needed(CLEARLY)
            ).all() and not breached.any():
                self._change(2 * self.share if 2 * self.share < full_share else 1.0)
        return None

    def shrink(self, rises: Doubles, release_rises: Doubles, full_share: float) -> bool:
        """Make room for a canary with these rises. Returns False if it is small enough already."""
        breached = rises > self._margins
        bearable = (_USABLE * self._room(release_rises)[breached] / rises[breached]).min(initial=1)
        share = max(min(float(bearable), full_share / 2), _LEAST_SHARE)
        self.causes = self.causes | breached
        if share > 0.8 * self.share:  # so that noise in the estimate does not keep changing it
            return False
        self._change(share)
        return True

    def state(self) -> dict[str, Any]:
        return {"share": self.share, "causes": self.causes, "windows": np.array(self._windows)}

    def restore(self, state: dict[str, Any]) -> None:
        self.share, self.causes = state["share"], state["causes"]
        self._windows = Tally._make(state["windows"])

    def _room(self, release_rises: Doubles) -> Doubles:
        return np.clip(self._margins - release_rises, _LEAST_ROOM * self._margins, self._margins)

    def _change(self, share: float) -> None:
        self.share, self._windows = share, Tally.empty(1, 1 + len(self._margins))
        self.causes = self.causes & (share < 1)
