"""Stopping on Ctrl-C or SIGTERM at a moment when a checkpoint is possible."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    """A signal takes effect at once while the loop only waits, and otherwise after the update.
    A second one always takes effect at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._waiting = False
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._waiting = True
        try:
            self._raise_if_received()
            yield
        finally:
            self._waiting = False
            self._raise_if_received()  # an environment may have swallowed or reworded it

    def _handle(self, number: int, _: object) -> None:
        insisting, self.received = self.received is not None, number
        if self._waiting or insisting:
            self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)
