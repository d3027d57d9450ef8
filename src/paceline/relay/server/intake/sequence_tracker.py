"""Which requests of which clients have taken effect."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable

MOST_CLIENTS = 10_000
PRESENT_SECONDS = 5.0  # an Agent calls about once a second, or more


class SequenceTracker:
    """Each client's latest sequence number.

    Part of the checkpoint and of the journal, so that a request that is sent again after a
    restart is neither learned nor recorded twice.
    """

    def __init__(self) -> None:
        # Each client's latest sequence number and when it last called, the longest silent first.
        self._clients: OrderedDict[str, tuple[int, float]] = OrderedDict()
        self._lock = threading.Lock()

    def note(self, client: str, sequence: int = 0) -> int:
        """Record a call, and that `sequence` took effect. Returns the latest that has."""
        return self.remember(client, sequence, time.monotonic())

    def remember(self, client: str, sequence: int, called_at: float = -math.inf) -> int:
        """The same for a call at that time, or by default before this server started."""
        with self._lock:
            latest = max(sequence, self._clients.pop(client, (0, 0.0))[0])
            self._clients[client] = (latest, called_at)
            if len(self._clients) > MOST_CLIENTS:
                self._clients.popitem(last=False)
            return latest

    def present(self) -> int:
        since = time.monotonic() - PRESENT_SECONDS
        with self._lock:
            return sum(called > since for _, called in self._clients.values())

    def describe(self) -> list[tuple[str, int]]:
        """Pairs, as clients' names must not become keys, which a stored file gives meaning to."""
        with self._lock:
            return [(client, latest) for client, (latest, _) in self._clients.items() if latest]

    def restore(self, sequences: Iterable[tuple[str, int]]) -> None:
        self._clients = OrderedDict((c, (int(latest), -math.inf)) for c, latest in sequences)
