"""An agent's bounded buffer of fragments that wait to be sent."""

import threading
from collections import deque

from paceline.relay.episode_buffer import Fragment

MOST_BYTES = 256 << 20
_HEAD_BYTES = 64  # what a fragment adds to a message, beyond its records


class SendBuffer:
    """A bounded queue. When it is full, it drops the oldest steps, which are the least useful."""

    def __init__(self, most_steps: int) -> None:
        self.steps = self.dropped = 0
        self.has_news = threading.Event()  # set when there is something new to send
        self._most_steps, self._bytes = most_steps, 0
        self._fragments: deque[Fragment] = deque()
        self._lock = threading.Lock()

    def put(self, fragment: Fragment) -> None:
        with self._lock:
            self._fragments.append(fragment)
            self.steps += fragment.length
            self._bytes += len(fragment.records)
            while (self.steps > self._most_steps or self._bytes > MOST_BYTES) and (
                len(self._fragments) > 1
            ):
                self.dropped += self._pop().length
        if not self.has_news.is_set():
            self.has_news.set()

    def take(self, room: int) -> list[Fragment]:
        """The oldest fragment, and as many after it as fit in a message of `room` bytes."""
        taken: list[Fragment] = []
        with self._lock:
            while self._fragments:
                room -= len(self._fragments[0].records) + _HEAD_BYTES
                if room < 0 and taken:
                    break
                taken.append(self._pop())
        return taken

    def count_lost(self, steps: int) -> None:
        with self._lock:
            self.dropped += steps

    def _pop(self) -> Fragment:
        fragment = self._fragments.popleft()
        self.steps -= fragment.length
        self._bytes -= len(fragment.records)
        return fragment
