"""An agent's bounded buffer of fragments that wait to be sent."""

import threading
from collections import deque

from paceline.wire.fragments import Piece

MOST_BYTES = 256 << 20
_HEAD_BYTES = 64  # what a fragment adds to a message, beyond its records


class Outbox:
    """When it is full the oldest steps make way, being of the least use to the learner."""

    def __init__(self, most_steps: int) -> None:
        self.steps = self.dropped = 0
        self.stirred = threading.Event()  # set when there is something new to send
        self._most_steps, self._bytes = most_steps, 0
        self._pieces: deque[Piece] = deque()
        self._lock = threading.Lock()

    def put(self, piece: Piece) -> None:
        with self._lock:
            self._pieces.append(piece)
            self.steps += piece.length
            self._bytes += len(piece.records)
            while (self.steps > self._most_steps or self._bytes > MOST_BYTES) and (
                len(self._pieces) > 1
            ):
                self.dropped += self._pop().length
        if not self.stirred.is_set():
            self.stirred.set()

    def take(self, room: int) -> list[Piece]:
        """The oldest piece, and as many after it as fit in a message of `room` bytes."""
        taken: list[Piece] = []
        with self._lock:
            while self._pieces:
                room -= len(self._pieces[0].records) + _HEAD_BYTES
                if room < 0 and taken:
                    break
                taken.append(self._pop())
        return taken

    def count_lost(self, steps: int) -> None:
        with self._lock:
            self.dropped += steps

    def _pop(self) -> Piece:
        piece = self._pieces.popleft()
        self.steps -= piece.length
        self._bytes -= len(piece.records)
        return piece
