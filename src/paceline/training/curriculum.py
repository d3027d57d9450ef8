"""Letting replayed steps give way when `call_envs` has changed the task."""

from collections.abc import Mapping
from typing import Any

from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner

# Changes within this share of the run so far count as one gradual change.
_GRADUAL_SHARE = 0.2
# A ramp has at least so many changes in this share of the run so far, so each is likely small.
_RAMP_CHANGES, _RAMP_SHARE = 10, 0.5


class Curriculum:
    """The moments at which calls changed the environments. Part of the checkpoint.

    After a single change, a replay buffer keeps only the steps since. A ramp changes the task at
    every update, and that rule would leave nothing to learn from. So while changes keep coming,
    the buffer goes back to the earliest of those that are recent.
    """

    def __init__(self) -> None:
        self.due: set[int] = set()  # the first rollouts after changes, until they are learned from
        self._changes: dict[str, list[int]] = {}  # by policy: the slots that came before each

    def describe(self) -> dict[str, Any]:
        return {"due": sorted(self.due), "changes": list(self._changes.items())}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.due, self._changes = set(saved["due"]), dict(saved["changes"])

    def advance(self, rollout: int, learners: Mapping[str, Learner], least_slots: int) -> bool:
        """Before the update that learns from `rollout`. Says whether a change came just before."""
        changed = rollout in self.due
        self.due.discard(rollout)
        for name, learner in learners.items():
            if isinstance(learner, ReplayLearner) and (changed or name in self._changes):
                added, changes = learner.replay.added, self._changes.setdefault(name, [])
                if changed:
                    changes.append(added)
                while len(changes) > 1 and changes[0] < (1 - _RAMP_SHARE) * added:
                    del changes[0]
                learner.replay.keep_latest(max(added - _first_kept(changes, added), least_slots))
        return changed


def _first_kept(changes: list[int], added: int) -> int:
    """The number of the oldest slot that still counts as being from the present task."""
    if len(changes) >= _RAMP_CHANGES:
        return changes[0]
    return next((slot for slot in changes if slot >= (1 - _GRADUAL_SHARE) * added), changes[-1])
