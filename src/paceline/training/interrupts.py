"""Stopping on Ctrl-C, Ctrl-Break, SIGTERM or SIGHUP, at a moment when a checkpoint is possible."""

import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HANG_UP: int | None = getattr(signal, "SIGHUP", None)  # Windows has none
_BREAK: int | None = getattr(signal, "SIGBREAK", None)  # only Windows has it


class Interrupts:
    """Turns the signals that stop a run into KeyboardInterrupt or SystemExit, at safe moments.

    Inside `allowed` a signal raises at once, and elsewhere it is held back. A second signal always
    raises at once, except SIGHUP, which a closing terminal may send twice. If the program had its
    own handler for the signal, `__exit__` calls that handler, after the checkpoint is written."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.has_interrupted = False  # whether the handler itself has raised an exception
        self._raise_at_once = self._ended = False
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in _signals_to_take():
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self._raise_at_once = self._ended = True
        for number in self._earlier_handlers:
            if signal.getsignal(number) == self._handle:  # else a later handler has replaced ours
                signal.signal(number, self._handler_before(number))
        handler = self._handler_before(self.received) if self.received else None
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.received, inspect.currentframe())
        if not raised:
            self.raise_if_received()  # a signal may have come during the last update

    @contextmanager
    def allowed(self) -> Iterator[None]:
        was, self._raise_at_once = self._raise_at_once, True
        try:
            self.raise_if_received()
            yield
        finally:
            self._raise_at_once = was
            self.raise_if_received()  # an environment may have caught the exception

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold signals back, until an `allowed` block next begins or ends."""
        was, self._raise_at_once = self._raise_at_once, False
        try:
            yield
        finally:
            self._raise_at_once = was

    def _handler_before(self, number: int) -> Any:
        """The handler that ours replaced, skipping the handlers of runs that have ended since."""
        handler = self._earlier_handlers[number]
        owner = getattr(handler, "__self__", None)
        if isinstance(owner, Interrupts) and owner._ended:
            return owner._handler_before(number)
        return handler

    def _handle(self, number: int, _: object) -> None:
        if number == _HANG_UP and self.received is not None:
            return
        is_second, self.received = self.received is not None, number
        if self._raise_at_once or is_second:
            self.has_interrupted = True
            self.raise_if_received()

    def raise_if_received(self) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)


def _signals_to_take() -> Iterator[int]:
    for number in filter(None, (signal.SIGINT, signal.SIGTERM, _BREAK)):
        if signal.getsignal(number) is not None:  # a handler set from C could not be put back
            yield number
    # Leave SIGHUP alone if nohup ignores it, or if a service handles it to mean "reload".
    if _HANG_UP and signal.getsignal(_HANG_UP) is signal.SIG_DFL:
        yield _HANG_UP
