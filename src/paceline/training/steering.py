"""What the user has done to a run between its updates, through a Trainer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner
from paceline.data.values import decode, encode
from paceline.envs.calls import Answer, EnvCall
from paceline.runs.progress import Row

# Changes of the task within the latest fifth of the run so far count as one gradual change.
_GRADUAL_SHARE = 0.2
# Ten or more changes within the latest half of the run are a ramp: each is probably small.
_RAMP_CHANGES, _RAMP_SHARE = 10, 0.5


class Turn(NamedTuple):
    """One pass through the body of the user's `for row in trainer` loop."""

    row: Row
    first_call: int  # the number of `call_envs` that came before this pass


class Steering:
    """The effects of a Trainer's `set`, `call_envs` and `log`. Part of the checkpoint."""

    def __init__(self) -> None:
        self.changes: dict[str, Any] = {}  # new values of options
        self.calls: list[EnvCall] = []
        self.logged: Row = {}
        self.cut_short: Turn | None = None  # a pass that an error interrupted; a resume repeats it

    def describe(self) -> dict[str, Any]:
        values = encode((self.changes, self.logged), "An option")
        turn = self.cut_short and encode(tuple(self.cut_short), "A row")
        return {"values": values, "calls": list(self.calls), "cut_short": turn}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.changes, self.logged = decode(saved["values"])
        self.calls = [EnvCall(*call) for call in saved["calls"]]
        self.cut_short = Turn(*decode(saved["cut_short"])) if saved.get("cut_short") else None

    def changes_task(self, call: EnvCall, answers: list[Answer]) -> bool:
        """Whether a new call, not yet among `calls`, has changed the environments.

        If an environment's attributes cannot be compared, the call counts as a change when it
        returned None and did not just repeat the arguments of the last call of that method.
        """
        if any(answer.changed for answer in answers):
            return True
        if not any(answer.changed is None and answer.value is None for answer in answers):
            return False
        last = next((past for past in reversed(self.calls) if past.name == call.name), None)
        arguments = decode(call.arguments)
        return not (last and any(arguments) and repr(decode(last.arguments)) == repr(arguments))


class Curriculum:
    """Drops replay steps that a `call_envs` has made obsolete. Part of the checkpoint.

    After a single change, a replay buffer keeps only the steps since. A ramp changes the task at
    every update, and that rule would leave nothing to learn from. So while changes keep coming,
    the buffer keeps the steps since the earliest recent change.
    """

    def __init__(self) -> None:
        self.due: set[int] = set()  # the number of the first rollout after each pending change
        # For each policy: the value of its replay buffer's `added` count at each change.
        self._changes: dict[str, list[int]] = {}

    def describe(self) -> dict[str, Any]:
        return {"due": sorted(self.due), "changes": list(self._changes.items())}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.due, self._changes = set(saved["due"]), dict(saved["changes"])

    def advance(self, rollout: int, learners: Mapping[str, Learner], least_slots: int) -> bool:
        """Trim the replay buffers before learning from `rollout`. True if the task just changed."""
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
