"""An agent's decisions and rewards by id that the server has not confirmed yet."""

import logging
import pickle
import threading
import time
from collections import deque
from typing import NamedTuple

from paceline.data.decisions import RULE_VERSION, Decision, Reward, Side
from paceline.data.model_spec import ModelSpec
from paceline.errors import PacelineError
from paceline.relay.choosing import Chooser, Unweighed, weigh
from paceline.relay.client.send_buffer import MOST_BYTES
from paceline.relay.throttle import Throttle

log = logging.getLogger("paceline.agent")

# The most that a message takes for a decision beyond its step and its id, for a reward beyond its
# id and its metrics, and for a metric beyond its name.
_DECISION_BYTES, _REWARD_BYTES, _METRIC_BYTES = 96, 32, 16
_BYTES_A_CHARACTER = 4


class Unread(NamedTuple):
    """A decision of the rule or the program, made before the agent knew the server's spaces."""

    id: str
    step: bytes  # (observation, action, mask, probability), pickled as a copy
    time: float
    side: Side

    def read(self, chooser: Chooser) -> Decision:
        decision = chooser.record(self.id, *pickle.loads(self.step))._replace(time=self.time)
        if self.side is Side.RECORDED:
            return decision
        chances, shares = (*decision.chances[: Side.RULE], 1.0), (0.0, 0.0, 0.0, 1.0)
        return decision._replace(
            side=Side.RULE, version=RULE_VERSION, chances=chances, shares=shares
        )


class Parcel(NamedTuple):
    """What one upload takes from the outbox. It is sent again, unchanged, until it is confirmed."""

    decisions: list[Decision]
    rewards: list[Reward]


class Outbox:
    """Two bounded queues, each of which drops its oldest entries when it is full.

    Decisions never crowd rewards out: a lost reward would turn a click into a miss, while a lost
    decision only leaves less to learn from. Any thread may add, and only the uploader's takes.
    """

    def __init__(self, most: int, has_news: threading.Event) -> None:
        self.parcel: Parcel | None = None  # the one under way
        self.decisions_sent = self.decisions_dropped = self.rewards_sent = self.rewards_dropped = 0
        self.added = 0  # decisions and rewards, ever
        self.unconfirmed = 0  # decisions and rewards, in the queues or in the parcel
        self._decisions: deque[Decision | Unweighed | Unread] = deque()
        self._rewards: deque[Reward] = deque()
        self._most, self._bytes, self._has_news = max(most, 1), 0, has_news
        self._lock, self._warn = threading.Lock(), Throttle(log.warning)

    def add_decision(self, decision: Decision | Unweighed | Unread) -> None:
        with self._lock:
            self._decisions.append(decision)
            self._bytes += len(decision.step)
            self.added, self.unconfirmed = self.added + 1, self.unconfirmed + 1
            while len(self._decisions) > self._most or self._bytes > MOST_BYTES:
                self._bytes -= len(self._decisions.popleft().step)
                self._count_dropped(1, 0)
        if not self._has_news.is_set():
            self._has_news.set()

    def add_reward(self, reward: Reward) -> None:
        with self._lock:
            self._rewards.append(reward)
            self.added, self.unconfirmed = self.added + 1, self.unconfirmed + 1
            if len(self._rewards) > self._most:
                self._rewards.popleft()
                self._count_dropped(0, 1)
        if not self._has_news.is_set():
            self._has_news.set()

    def age(self) -> float:
        """The seconds since the oldest entry outside the parcel was added, or 0."""
        with self._lock:
            now = time.time()
            times = [queue[0].time for queue in (self._decisions, self._rewards) if queue]
        return now - min([now, *times])

    def pack(self, spec: ModelSpec, room: int, *, at_least_one: bool) -> None:
        """Make a parcel of the oldest entries that fit in `room` bytes of a message."""
        decisions: list[Decision | Unweighed | Unread] = []
        rewards: list[Reward] = []
        decision_bytes = _DECISION_BYTES + spec.step_type.itemsize
        with self._lock:
            while self._decisions or self._rewards:
                if is_reward := self._reward_is_next():
                    reward = self._rewards[0]
                    text = len(reward.id) + sum(map(len, reward.metrics))
                    size = _REWARD_BYTES + _METRIC_BYTES * len(reward.metrics)
                else:
                    text, size = len(self._decisions[0].id), decision_bytes
                room -= size + _BYTES_A_CHARACTER * text
                if room < 0 and (decisions or rewards or not at_least_one):
                    break
                if is_reward:
                    rewards.append(self._rewards.popleft())
                else:
                    decisions.append(self._decisions.popleft())
                    self._bytes -= len(decisions[-1].step)
        if decisions or rewards:
            self.parcel = Parcel(weigh(self._read(decisions, spec)), rewards)

    def settle(self, *, taken: bool) -> None:
        """Forget the parcel, which the server has `taken`, or else never will."""
        parcel = self.parcel or Parcel([], [])
        decisions, rewards = len(parcel.decisions), len(parcel.rewards)
        with self._lock:
            self.parcel = None
            if taken:
                self.decisions_sent += decisions
                self.rewards_sent += rewards
                self.unconfirmed -= decisions + rewards
            else:
                self._count_dropped(decisions, rewards)

    def discard(self) -> int:
        """Drop all that is unconfirmed, and return how much that was."""
        lost = self.unconfirmed
        self.settle(taken=False)
        with self._lock:
            self._count_dropped(len(self._decisions), len(self._rewards))
            self._decisions, self._rewards, self._bytes = deque(), deque(), 0
        return lost

    def _reward_is_next(self) -> bool:
        rewards, decisions = self._rewards, self._decisions
        return bool(rewards) and not (decisions and decisions[0].time <= rewards[0].time)

    def _read(
        self, decisions: list[Decision | Unweighed | Unread], spec: ModelSpec
    ) -> list[Decision | Unweighed]:
        chooser, readable = Chooser(spec, 0), []
        for decision in decisions:
            try:
                readable.append(
                    decision.read(chooser) if isinstance(decision, Unread) else decision
                )
            except PacelineError as error:
                self._warn("unread", f"The decision {decision.id!r} is dropped. {error}")
                with self._lock:
                    self._count_dropped(1, 0)
        return readable

    def _count_dropped(self, decisions: int, rewards: int) -> None:
        self.decisions_dropped += decisions
        self.rewards_dropped += rewards
        self.unconfirmed -= decisions + rewards
