"""Letting replayed steps give way when `call_envs` has changed the task."""

from collections.abc import Mapping
from typing import Any

from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner

# Changes within this share of the run so far count as one gradual change.
_GRADUAL_SHARE = 0.2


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
                while len(changes) > 1 and changes[0] < (1 - _GRADUAL_SHARE) * added:
                    del changes[0]
                learner.replay.keep_latest(max(added - changes[0], least_slots))
        return changed
