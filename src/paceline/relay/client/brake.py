"""Slowing down a loop that decides faster than its server can learn.

A simulation or a replay can make 20,000 decisions a second. Unchecked, it would be over before the
server had learned from its first tenth.
"""

import math
import time

from paceline.relay.client.outbox import Outbox

# The decisions and rewards a second that are allowed while the server is behind. A web worker never
# comes near the first. The second is for a server in the same process, which a busy loop keeps
# from the GIL, so that it catches up only while the loop sleeps.
_RATE, _RATE_BESIDE_SERVER = 4000, 400
_MOST_BACKLOG = 500
_BURST_SECONDS, _LONGEST_SLEEP = 0.05, 0.01
_SILENT_SECONDS = 1.0  # a remote server that has not answered for so long is away, not just behind


class Brake:
    """Threads share it without a lock, since a race only makes one sleep a little wrong."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._unlearned, self._rate, self._until = outbox, 0, _RATE, -math.inf
        self._calls, self._due = 0, -math.inf  # when those calls are due, at the allowed rate

    def hear(self, unlearned: int, *, same_process: bool) -> None:
        """Note a reply of the server, which has `unlearned` decisions waiting for its learner."""
        self._unlearned, self._rate = unlearned, _RATE_BESIDE_SERVER if same_process else _RATE
        self._until = math.inf if same_process else time.monotonic() + _SILENT_SECONDS

    def release(self) -> None:
        """The server is away, so waiting for it would gain nothing."""
        self._until = -math.inf

    def apply(self) -> None:
        earlier, self._calls, now = self._calls, self._outbox.added, time.monotonic()
        if self._outbox.unconfirmed + self._unlearned > _MOST_BACKLOG and now < self._until:
            due = max(self._due, now - _BURST_SECONDS) + (self._calls - earlier) / self._rate
            self._due = due = min(due, now + _LONGEST_SLEEP)
            if due > now:
                time.sleep(due - now)
