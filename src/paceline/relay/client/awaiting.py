"""Holding each step back until its reward has come."""

import logging
import math
import threading
import time
from collections import OrderedDict, deque
from typing import Any

from paceline.data.sample_batch import Ending
from paceline.data.sources import Source
from paceline.engines.base import Floats
from paceline.relay.episode_buffer import EpisodeBuffer
from paceline.relay.throttle import Throttle
from paceline.wire.protocol import RelayError

log = logging.getLogger("paceline.agent")

# Warn when at least this many steps have expired, and they are at least this share of recent steps.
_MANY, _MANY_SHARE = 10, 0.01

Waiting = OrderedDict[int, "AwaitingBuffer"]  # an episode's steps that have no reward yet


class RewardWaits:
    """Tracks an agent's recent steps, and expires those that wait too long for a reward."""

    def __init__(self, actions: int, seconds: float) -> None:
        self.expired, self.worst = 0, math.inf  # `worst` is the lowest reward so far
        self._actions, self._seconds = actions, seconds
        self._steps: deque[tuple[Waiting, int, float]] = deque()
        self._lately_due = self._lately_expired = 0
        self._lock, self._warn = threading.Lock(), Throttle(log.warning)

    def add(self, waiting: Waiting, step: int) -> None:
        self._steps.append((waiting, step, time.monotonic() + self._seconds))

    def expire_overdue(self) -> None:
        """Expire steps past the action or time limit. The caller must hold no episode's lock."""
        with self._lock:
            steps, now = self._steps, time.monotonic()
            while steps and (len(steps) - 1 > self._actions or steps[0][2] < now):
                self._lately_due += 1
                self._lately_expired += self._expire_oldest()
            if self._lately_expired >= _MANY:
                if self._lately_expired >= _MANY_SHARE * self._lately_due:
                    self._warn_of_bias()
                self._lately_due = self._lately_expired = 0

    def expire_all(self) -> None:
        with self._lock:
            while self._steps:
                self._expire_oldest()

    def disown(self) -> None:
        """In a forked child: forget the parent's steps, and its lock, which may be held."""
        self._steps, self._lock = deque(), threading.Lock()

    def _expire_oldest(self) -> bool:
        waiting, step, _ = self._steps.popleft()
        if (buffer := waiting.get(step)) is None:
            return False
        with buffer.lock:
            if expires := step in waiting:
                buffer.expire(step)
                self.expired += 1
        return expires

    def _warn_of_bias(self) -> None:
        self._warn(
            "expired",
            f"{self.expired:,} steps have expired without a reward, and are not learned from. If "
            "bad news is the slowest, that biases the policy. Call reward once for each step, "
            f"with 0 if need be, or raise await_actions ({self._actions:,}) or await_seconds "
            f"({self._seconds:g}).",
        )


class AwaitingBuffer(EpisodeBuffer):
    """An EpisodeBuffer that sends a step once it and all earlier steps are rewarded or expired."""

    _first_bytes = 0  # thousands of short episodes may wait at once

    def __init__(self, waits: RewardWaits, lock: threading.Lock, *arguments: Any) -> None:
        """`lock` is the episode's lock, and `arguments` are those of an EpisodeBuffer."""
        super().__init__(*arguments)
        self.lock, self._waits = lock, waits
        self._window = self._cut_at = None
        self._waiting: Waiting = OrderedDict()
        self._expired_before, self._ending = self.sent, Ending.OPEN

    def credit(self, slot: int, value: float) -> None:
        step = self.sent + slot
        if step in self._waiting:
            self._waits.worst = min(self._waits.worst, value)
            self._settle(step, value)
        elif step >= self._expired_before:  # a reward for an expired step is ignored
            raise RelayError(
                f"Step {step:,} has had its reward. With await_rewards, the first call of reward "
                "settles a step, so add its parts up first."
            )

    def expire(self, step: int) -> None:
        """Give up on a step's reward. A trial counts the worst reward so far in its place, so
        that a candidate policy cannot gain from rewards that go missing."""
        self._table.records["sources"][step - self.sent] = Source.EXPIRED
        self._expired_before = step + 1
        self._settle(step, self._waits.worst if self._waits.worst < math.inf else 0.0)

    def finish(self, ending: Ending) -> None:
        self._ending = ending
        self._send_settled()

    def interrupt(self) -> None:
        for step in list(self._waiting):
            self.expire(step)
        super().interrupt()

    def _advance(self, rnn_state: Floats | None) -> None:
        self._waiting[self.steps] = self
        self._waits.add(self._waiting, self.steps)
        super()._advance(rnn_state)

    def _settle(self, step: int, reward: float) -> None:
        super().credit(step - self.sent, reward)
        del self._waiting[step]
        self._send_settled()

    def _send_settled(self) -> None:
        if self._ending is not Ending.OPEN and not self._waiting:
            self._send(self.held, self._ending)
        elif not self._whole_episodes:
            # Keep the latest step: its observation is the one that the fragment bootstraps from.
            settled = next(iter(self._waiting), self.steps - 1) - self.sent
            if settled >= self._terms.fragment_len:
                self._send(settled, Ending.OPEN)
