"""What becomes of a decision or a reward, given what came before it under the same id."""

import json
import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paceline.data.decisions import Reward
from paceline.relay.server.intake.deadlines import Deadlines
from paceline.relay.server.intake.ledger_file import State, tag_of

REQUEST = ("features", "pixels", "masks")  # the fields of a step that come before its action


class Entry(NamedTuple):
    """A decision, as the ledger's columns of these names."""

    key: int
    made: float
    id: str
    choice: bytes
    step: bytes


@dataclass(frozen=True)
class Join:
    """Works within a transaction, and adds to `counts` under the names in DecisionCounts."""

    step_type: np.dtype[Any]
    deadlines: Deadlines
    guardrails: Sequence[str]

    def add_decision(
        self, db: sqlite3.Connection, counts: Counter[str], entry: Entry, settled: int
    ) -> tuple[int, int]:
        """Store a decision under the first free key from its own on. Returns that key, and the
        change in the number of decisions that wait. `settled` is as in the Ledger."""
        key, made, tag, due = entry.key, entry.made, tag_of(entry.id), self.deadlines.due
        other, other_made, other_state, other_step, given, counted, *reward = db.execute(
            "SELECT key, made, state, step, given, counted, strays.reward, strays.metrics "
            "FROM (SELECT ? AS tag) LEFT JOIN strays USING (tag) LEFT JOIN ids USING (tag) "
            "LEFT JOIN decisions USING (key)",
            (tag,),
        ).fetchone()
        if other_made is not None and made <= due(other_made):
            if self.same(other_step, entry.step, (*REQUEST, "actions")):
                counts["repeated"] += 1
                return key, 0
            # Nobody can tell which of the two a reward is for. But a settled one has been used.
            withdrawn = int(other > settled and other_state != State.CONFLICTING)
            if withdrawn:
                update = "UPDATE decisions SET state = ?, reward = NULL WHERE key = ?"
                db.execute(update, (State.CONFLICTING.value, other))
            counts["conflicting"] += 1 + withdrawn
            return key, -withdrawn

        outcome: tuple[object, ...] = (State.WAITING.value, None, None)
        if given is not None:
            db.execute("DELETE FROM strays WHERE tag = ?", (tag,))
            if made <= due(given) and given <= due(made):
                outcome = (State.REWARDED.value, *reward)
            elif not counted:
                counts["late_rewards" if given > made else "unmatched_rewards"] += 1
        insert = "INSERT OR IGNORE INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        while not db.execute(insert, (key, made, *outcome, *entry[2:])).rowcount:
            key += 1
        db.execute("REPLACE INTO ids VALUES (?, ?)", (tag, key))
        return key, 1

    def add_reward(self, db: sqlite3.Connection, counts: Counter[str], reward: Reward) -> None:
        tag = tag_of(reward.id)
        outcome = (reward.value, json.dumps(reward.metrics) if reward.metrics else None)
        key, made, state = db.execute(
            "SELECT key, made, state FROM ids LEFT JOIN decisions USING (key) WHERE tag = ?", (tag,)
        ).fetchone() or (None, None, None)
        if key is None:
            insert = "INSERT OR IGNORE INTO strays VALUES (?, ?, ?, ?, 0)"
            if not db.execute(insert, (tag, reward.time, *outcome)).rowcount:
                counts["repeated_rewards"] += 1
        elif state == State.REWARDED:
            counts["repeated_rewards"] += 1
        elif state in (None, State.DEFAULTED) or reward.time > self.deadlines.due(made):
            counts["late_rewards"] += 1
        elif state == State.WAITING:
            update = "UPDATE decisions SET state = ?, reward = ?, metrics = ? WHERE key = ?"
            db.execute(update, (State.REWARDED.value, *outcome, key))
        if any(name not in reward.metrics for name in self.guardrails):
            counts["incomplete_rewards"] += 1

    def same(self, first: bytes, second: bytes, fields: Sequence[str]) -> bool:
        """Whether two step records agree in these fields."""
        steps = np.frombuffer(first + second, self.step_type)
        return all(np.array_equal(*steps[field]) for field in fields)
