"""What becomes of decisions and rewards, given what came before them under the same ids."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.data.decisions import Reward
from paceline.relay.server.intake.deadlines import Deadlines
from paceline.relay.server.intake.ledger_file import LedgerFile, State

REQUEST = ("features", "pixels", "masks")  # the fields of a step that come before its action


@dataclass
class Row:
    """A row of the ledger's `decisions`. Once it is forgotten, only its key is known."""

    key: int
    made: Any
    state: int | None = State.WAITING.value
    reward: float | None = None
    metrics: str | None = None
    id: str | None = None
    choice: bytes | None = None
    step: bytes | None = None


class Join:
    """One request's decisions and rewards. It reads what the ledger has under their ids, works out
    the changes in memory, and then writes them.

    Attributes:
        counts: What to add to the DecisionCounts of these names.
    """

    def __init__(
        self, file: LedgerFile, deadlines: Deadlines, step_type: np.dtype[Any], tags: Iterable[int]
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._file, self._due, self._step_type = file, deadlines.due, step_type
        self._latest: dict[int, Row] = {}  # these three are by tag
        self._strays: dict[int, Sequence[Any]] = {}
        self._new_strays: dict[int, Sequence[Any]] = {}
        self._changed: dict[int, Row] = {}  # by key
        self._new_ids: list[tuple[int, int]] = []
        self._claimed: list[int] = []
        for tag, key, made, state, *stray in file.read_many(
            "tag, key, made, state, given, strays.reward, strays.metrics, counted",
            "(SELECT value AS tag FROM json_each(?)) LEFT JOIN strays USING (tag) "
            "LEFT JOIN ids USING (tag) LEFT JOIN decisions USING (key) "
            "WHERE key NOT NULL OR given NOT NULL",
            str(list(tags)),
        ):
            if key is not None:
                self._latest[tag] = Row(key, made, state)
            if stray[0] is not None:
                self._strays[tag] = stray

    def add_decision(self, tag: int, row: Row, settled: int) -> None:
        """Decisions must be added before rewards. `settled` is as in the Ledger."""
        other = self._latest.get(tag)
        if other and other.made is not None and row.made <= self._due(other.made):
            return self._add_again(row, other, settled)
        if stray := self._strays.pop(tag, None):
            given, reward, metrics, counted = stray
            self._claimed.append(tag)
            if row.made <= self._due(given) and given <= self._due(row.made):
                row.state, row.reward, row.metrics = State.REWARDED.value, reward, metrics
            elif not counted:
                self.counts["late_rewards" if given > row.made else "unmatched_rewards"] += 1
        self._latest[tag] = self._changed[row.key] = row
        self._new_ids.append((tag, row.key))
        self.counts["waiting"] += 1

    def add_reward(self, tag: int, reward: Reward) -> None:
        row = self._latest.get(tag)
        metrics = json.dumps(reward.metrics) if reward.metrics else None
        if tag in self._strays or (row and row.state == State.REWARDED):
            self.counts["repeated_rewards"] += 1
        elif not row:
            self._strays[tag] = self._new_strays[tag] = (reward.time, reward.value, metrics, 0)
        elif row.made is None or row.state == State.DEFAULTED or reward.time > self._due(row.made):
            self.counts["late_rewards"] += 1
        elif row.state == State.WAITING:
            row.state, row.reward, row.metrics = State.REWARDED.value, reward.value, metrics
            self._changed[row.key] = row

    def write(self) -> None:
        """Call this within a transaction."""
        file = self._file
        file.write_many(
            "INSERT INTO decisions VALUES {} ON CONFLICT (key) DO UPDATE "
            "SET state = excluded.state, reward = excluded.reward, metrics = excluded.metrics",
            [vars(row).values() for row in self._changed.values()],
        )
        file.write_many("REPLACE INTO ids VALUES {}", self._new_ids)
        file.write_many("DELETE FROM strays WHERE tag IN (VALUES {})", list(zip(self._claimed)))
        strays = [(tag, *stray) for tag, stray in self._new_strays.items()]
        file.write_many("INSERT INTO strays VALUES {}", strays)

    def _add_again(self, row: Row, other: Row, settled: int) -> None:
        if other.step is None:
            ((other.step,),) = self._file.read(
                "SELECT step FROM decisions WHERE key = ?", other.key
            )
        if agree(self._step_type, row.step, other.step, (*REQUEST, "actions")):
            self.counts["repeated"] += 1
            return
        self.counts["conflicting"] += 1
        # Nobody can tell which of the two a reward is for. But a settled one has been used.
        if other.key > settled and other.state != State.CONFLICTING:
            other.state, other.reward, other.metrics = State.CONFLICTING.value, None, None
            self._changed[other.key] = other
            self.counts.update(conflicting=1, waiting=-1)


def agree(step_type: np.dtype[Any], first: Any, second: Any, fields: Sequence[str]) -> bool:
    """Whether the bytes of two step records have the same values in these fields."""
    steps = np.frombuffer(first + second, step_type)
    return all(np.array_equal(*steps[field]) for field in fields)
