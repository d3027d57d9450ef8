"""Slowing down a loop that decides faster than its server can learn.

A simulation or a replay can make 20,000 decisions a second. Unchecked, it would be over before the
server had learned from its first tenth. A web worker never comes near the rate that is allowed
here, so the brake does not touch it.
"""

import math
import time

from paceline.relay.client.outbox import Outbox

_CALLS_A_SECOND = 4000  # of decisions and rewards together, while the server is behind
_MOST_BACKLOG = 500
_BURST_SECONDS, _LONGEST_SLEEP = 0.05, 0.005
_SILENT_SECONDS = 1.0  # a server that has not answered for so long is away, and not just behind


class Brake:
    """Threads share it without a lock, since a race only makes one sleep a little wrong."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._unlearned, self._heard_at = outbox, 0, -math.inf
        self._calls, self._due = 0, -math.inf  # when those calls are due, at the allowed rate

    def hear(self, unlearned: int) -> None:
        """Note a reply of the server, which has `unlearned` decisions waiting for its learner."""
        self._unlearned, self._heard_at = unlearned, time.monotonic()

    def apply(self) -> None:
        earlier, self._calls, now = self._calls, self._outbox.added, time.monotonic()
        is_behind = self._outbox.unconfirmed + self._unlearned > _MOST_BACKLOG
        if is_behind and now - self._heard_at < _SILENT_SECONDS:
            due = max(self._due, now - _BURST_SECONDS) + (self._calls - earlier) / _CALLS_A_SECOND
            self._due = due = min(due, now + _LONGEST_SLEEP)
            if due > now:
                time.sleep(due - now)
