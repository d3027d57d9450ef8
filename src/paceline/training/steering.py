"""What the user has done to a run between its updates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.data.values import decode, encode
from paceline.envs.answers import Answer
from paceline.envs.calls import EnvCall
from paceline.runs.progress import Row


class Turn(NamedTuple):
    """One run of the body of the user's loop."""

    row: Row
    first_call: int  # the number of calls that came before it


class Steering:
    """The effects of a Trainer's `set`, `call_envs` and `log`. Part of the checkpoint."""

    def __init__(self) -> None:
        self.changes: dict[str, Any] = {}  # of options
        self.calls: list[EnvCall] = []
        self.logged: Row = {}
        self.cut_short: Turn | None = None  # by an error, so that a resume gives its row again

    def describe(self) -> dict[str, Any]:
        values = encode((self.changes, self.logged), "An option")
        turn = self.cut_short and encode(tuple(self.cut_short), "A row")
        return {"values": values, "calls": list(self.calls), "cut_short": turn}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.changes, self.logged = decode(saved["values"])
        self.calls = [EnvCall(*call) for call in saved["calls"]]
        self.cut_short = Turn(*decode(saved["cut_short"])) if saved.get("cut_short") else None

    def changes_task(self, call: EnvCall, answers: list[Answer]) -> bool:
        """Whether a call that is not yet among `calls` has changed the environments.

        Where that is out of sight, it has if it returned nothing and is no mere repetition.
        """
        if any(answer.changed for answer in answers):
            return True
        if not any(answer.changed is None and answer.value is None for answer in answers):
            return False
        last = next((other for other in reversed(self.calls) if other.name == call.name), None)
        arguments = decode(call.arguments)
        return not (last and any(arguments) and repr(decode(last.arguments)) == repr(arguments))
