"""Joining rewards to decisions by id.

Decisions wait on disk, so memory is level however many there are, and none is settled early to
make room. They are settled strictly in the order of their keys. Clicks come at once and misses only
when the wait is over, so any other order would show more clicks than there are.
"""

import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.data.decisions import CHOICE, Decision, Reward, Settled, Side, choices_of
from paceline.data.model_spec import ModelSpec
from paceline.data.sources import Source
from paceline.relay.server.intake.deadlines import Deadlines
from paceline.relay.server.intake.join import REQUEST, Join, Row, agree
from paceline.relay.server.intake.ledger_file import LedgerFile, State, tag_of
from paceline.relay.server.intake.recording import Recording
from paceline.relay.server.intake.recording_columns import STEP_COLUMNS
from paceline.wire import relay_pb2 as pb

_MOST_ROWS, _MOST_BYTES = 2000, 4 << 20  # at a time, so that no request waits long for its turn
_COUNTS = [field.name for field in pb.DecisionCounts.DESCRIPTOR.fields if field.name != "made"]


class Found(NamedTuple):
    """What is known of one decision."""

    id: str
    time: float
    step: Any  # one step record, with its features, pixels, masks and actions
    side: Side
    version: int
    probability: float | None
    reward: float | None
    state: str  # the name of a State, in lower case
    metrics: Mapping[str, float]


class Ledger:
    """One policy's decisions by id. Any thread may call it. Each method may raise a FileError."""

    def __init__(
        self, path: Path, policy: str, spec: ModelSpec, terms: pb.Terms, recording: Recording | None
    ) -> None:
        self.file = file = LedgerFile(path)
        self._step, self._terms = spec.step_type, terms
        self._policy, self._recording = policy, recording
        self.most_rows = min(_MOST_ROWS, _MOST_BYTES // self._step.itemsize + 1)
        agents, alive_at = json.loads(file.notes.get("agents", "[]")), file.notes.get("alive", 0)
        self._deadlines = Deadlines(terms.reward_wait, alive_at, agents)
        self._guardrails = set(terms.guardrails)
        self._last_unnamed = 0  # the key of the latest decision that came without a caller
        ((self._highest_key, self._waiting),) = file.read(
            "SELECT coalesce(max(key), 0), count(nullif(state, ?)) FROM decisions WHERE key > ?",
            *(State.CONFLICTING, self.settled),
        )

    @property
    def settled(self) -> int:
        """The key up to which all decisions are settled. Those that come later get higher keys."""
        return int(self.file.notes.get("settled", 0))

    def add(
        self,
        decisions: Sequence[Decision],
        rewards: Sequence[Reward],
        caller: pb.Caller | None = None,
    ) -> None:
        """Store decisions and rewards, all or none. A `caller`'s request takes effect only once."""
        tags = [tag_of(one.id) for part in (decisions, rewards) for one in part]
        with self.file.lock:
            # Without a caller, the client hears of its decisions only now, so their wait begins.
            made = now = time.time()
            key = self._last_unnamed
            self._deadlines.notice_stall(now)
            if caller:
                known = self.file.read("SELECT * FROM senders WHERE client = ?", caller.client)
                _, sequence, made, key = known[0] if known else ("", "0", 0.0, 0)
                if caller.sequence <= int(sequence):
                    return
            join = Join(self.file, self._deadlines, self._step, tags)
            for tag, row in zip(tags, self._rows(decisions, made, key), strict=False):
                join.add_decision(tag, row, self.settled)
                made, key = row.made, row.key
            for tag, reward in zip(tags[len(decisions) :], rewards, strict=True):
                join.add_reward(tag, reward)
                join.counts["incomplete_rewards"] += not self._guardrails <= reward.metrics.keys()
            waiting = join.counts.pop("waiting", 0)  # a start counts these, which saves a write
            with self.file.transaction():
                join.write()
                self.file.count(**join.counts)
                if caller:
                    sender = (caller.client, str(caller.sequence), made, key)
                    self.file.write("REPLACE INTO senders VALUES (?, ?, ?, ?)", *sender)
            self._waiting, self._highest_key = self._waiting + waiting, max(self._highest_key, key)
            if not caller:
                self._last_unnamed = key
            elif decisions:
                self._deadlines.note_arrival(decisions[0].time, now)

    def hear(self, client: str, unsent_age: float | None, now: float) -> None:
        """Note what an agent has yet to send. Call this after `add`, for the same request."""
        with self.file.lock:
            if self._deadlines.hear(client, unsent_age, now):
                with self.file.transaction():
                    self.file.note(agents=json.dumps(self._deadlines.agents))

    def earlier(self, id_: str) -> Decision | None:
        """The decision with this id, if one was made within `reward_wait`."""
        query = "SELECT made, choice, step FROM ids JOIN decisions USING (key) WHERE tag = ?"
        with self.file.lock:
            for made, choice, step in self.file.read(query, tag_of(id_)):
                self._deadlines.notice_stall(now := time.time())
                if now <= self._deadlines.due(made):
                    return Decision(id_, step, made, *np.frombuffer(choice, CHOICE).item()[1:])
        return None

    def same_request(self, first: Decision, second: Decision) -> bool:
        """Whether two decisions have the same observation and mask."""
        return agree(self._step, first.step, second.step, REQUEST)

    def find(self, id_: str) -> Found | None:
        """The latest decision with this id, from the ledger or else from the recording."""
        rows = self.file.read(
            "SELECT key, made, state, reward, metrics, choice, step "
            "FROM ids LEFT JOIN decisions USING (key) WHERE tag = ?",
            tag_of(id_),
        )
        if not rows:
            return None
        key, made, state, reward, metrics, choice, step = rows[0]
        if made is None:
            row = self._recording.find_decision(self._policy, key) if self._recording else None
            return self._from_recording(row) if row else None
        _, side, version, probability, *_ = np.frombuffer(choice, CHOICE).item()
        return Found(
            *(id_, made, np.frombuffer(step, self._step)[0], Side(side), version),
            None if math.isnan(probability) else probability,
            *(reward, State(state).name.lower(), json.loads(metrics or "{}")),
        )

    def counts(self) -> pb.DecisionCounts:
        with self.file.lock:
            counts = {name: self.file.notes.get(name, 0) for name in _COUNTS}
            counts["waiting"] = self._waiting
        kinds = ("waiting", "rewarded", "defaulted", "conflicting")
        return pb.DecisionCounts(made=sum(counts[kind] for kind in kinds), **counts)

    def settle(self) -> bool:
        """Move `settled` past some decisions whose rewards are final. Returns whether it moved."""
        with self.file.lock:
            overdue = self._deadlines.overdue_before(self._deadlines.horizon(time.time()))
            if (first := self.settled) >= self._highest_key:
                return False
            # The row that stops the others is found first. That is quick when it is the next one.
            ((stop,),) = self.file.read(
                "SELECT (SELECT key FROM (SELECT key, state, made FROM decisions WHERE key > ? "
                "ORDER BY key LIMIT ?) WHERE state = ? AND made >= ? LIMIT 1)",
                *(first, self.most_rows, State.WAITING, overdue),
            )
            ((last, count, rewarded, unrewarded),) = self.file.read(
                "SELECT max(key), count(*), sum(state = ?), sum(state = ?) FROM (SELECT key, state "
                "FROM decisions WHERE key > ? AND key < ? ORDER BY key LIMIT ?)",
                *(State.REWARDED, State.WAITING, first, stop or math.inf, self.most_rows),
            )
            if not count:
                return False
            with self.file.transaction():
                self.file.write(
                    "UPDATE decisions SET state = ?, reward = ? "
                    "WHERE key > ? AND key <= ? AND state = ?",
                    *(State.DEFAULTED, self._terms.default_reward, first, last, State.WAITING),
                )
                self.file.note(settled=last)
                self.file.count(rewarded=rewarded, defaulted=unrewarded)
            self._waiting -= rewarded + unrewarded
            return True

    def read_settled(self, after: int, most: int = _MOST_ROWS) -> Settled | None:
        """Up to `most` of the settled decisions whose keys are above `after`."""
        if after >= self.settled:
            return None
        rows = self.file.read_many(
            "key, made, state, reward, json(coalesce(metrics, '{}')), id, hex(choice), hex(step)",
            "(SELECT * FROM decisions WHERE key > ? AND key <= ? AND state != ? "
            "ORDER BY key LIMIT ?)",
            *(after, self.settled, State.CONFLICTING, min(most, self.most_rows)),
        )
        if not rows:
            return None
        keys, times, states, rewards, metrics, ids, *blobs = zip(*sorted(rows), strict=True)
        choices, steps = (
            np.frombuffer(bytearray.fromhex("".join(column)), record)
            for column, record in zip(blobs, (CHOICE, self._step), strict=True)
        )
        choices["time"], steps["rewards"] = times, rewards
        sampled = (choices["version"] >= 0) & (choices["side"] != Side.RECORDED.value)
        steps["versions"] = np.where(sampled, choices["version"], 0)
        steps["sources"] = np.where(sampled, Source.POLICY.value, Source.RECORDED.value)
        rewarded = np.array(states) == State.REWARDED.value
        return Settled(list(ids), steps, choices, rewarded, list(metrics), np.array(keys))

    def key_before_latest(self, count: int) -> int:
        """The key that precedes the latest `count` settled decisions, or 0 if there are no more."""
        query = "SELECT key FROM decisions WHERE key <= ? ORDER BY key DESC LIMIT 1 OFFSET ?"
        rows = self.file.read(query, self.settled, count)
        return int(rows[0][0]) if rows else 0

    def tidy(self, used: int, unrecorded: int) -> bool:
        """Forget some of what is no longer needed. Returns whether much is left to forget.

        Args:
            used: The key up to which the recording and the learner's checkpoint have all decisions.
            unrecorded: The key up to which the recording has dropped them, or never had them.
        """
        with self.file.lock:
            now, deadlines = time.time(), self._deadlines
            overdue = max(deadlines.overdue_before(deadlines.horizon(now)), 0)
            used = min(used, int(overdue * 1e9))
            # An id is kept a little longer, so that a late reward is known as such.
            unrecorded = min(unrecorded, used, int((overdue - deadlines.wait - 60) * 1e9))
            with self.file.transaction():
                self.file.note(agents=json.dumps(deadlines.agents), alive=now)
                return self.file.forget(used, unrecorded, overdue, self.most_rows)

    def _rows(self, decisions: Sequence[Decision], made: float, key: int) -> list[Row]:
        """Rows with keys that are not taken. `made` and `key` are those of the sender's last."""
        rows, key, shift = [], max(key, self.settled), 1
        choices = choices_of(decisions).view(f"V{CHOICE.itemsize}").tolist()
        for decision, choice in zip(decisions, choices, strict=True):
            # Requests take different times to arrive, which must not swap their decisions.
            made = max(made, decision.time)
            key = max(key + 1, int(made * 1e9))
            rows.append(Row(key, made, id=decision.id, choice=choice, step=decision.step))
        while rows and rows[0].key <= self._highest_key:
            ((taken,),) = self.file.read(
                "SELECT count(*) FROM decisions WHERE key IN (SELECT value FROM json_each(?))",
                str([row.key for row in rows]),
            )
            if not taken:
                break
            for row in rows:
                row.key += shift
            shift *= 2  # late uploads get consecutive keys, so a long stretch may be taken
        return rows

    def _from_recording(self, row: dict[str, Any]) -> Found:
        step = np.zeros(1, self._step)[0]
        for field, column in STEP_COLUMNS.items():
            step[field] = row.get(column, 0)  # a field of no width has no column
        state = State.REWARDED if row["rewarded"] else State.DEFAULTED
        return Found(
            *(row["id"], row["time"].timestamp(), step, Side[row["side"].upper()], row["version"]),
            *(row["probability"], row["reward"], state.name.lower(), dict(row["metrics"])),
        )
