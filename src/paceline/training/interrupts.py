"""Stopping on Ctrl-C, SIGTERM or SIGHUP at a moment when a checkpoint is possible."""

import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HANG_UP: int | None = getattr(signal, "SIGHUP", None)  # Windows has none


class Interrupts:
    """The loop's handlers of the signals that stop a run.

    A signal takes effect at once while the loop only waits, and otherwise after the update
    and the body of the user's loop. A second one takes effect at once, except a hang-up, which a
    closing terminal may send twice. The program's own handler for it runs last, when the
    checkpoint is there."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.has_cut_in = False  # whether a signal has been raised in the code that was running
        self._waiting = self._ended = False
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in _signals_to_take():
                self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self._waiting = self._ended = True
        for number in self._earlier_handlers:
            if signal.getsignal(number) == self._handle:  # else a later one has taken its place
                signal.signal(number, self._handler_before(number))
        own = self._handler_before(self.received) if self.received else None
        if callable(own) and own is not signal.default_int_handler:
            own(self.received, inspect.currentframe())
        if not raised:
            self.raise_if_received()  # it came during the last update

    @contextmanager
    def allowed(self) -> Iterator[None]:
        was, self._waiting = self._waiting, True
        try:
            self.raise_if_received()
            yield
        finally:
            self._waiting = was
            self.raise_if_received()  # an environment may have swallowed or reworded it

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within `allowed`. A signal waits for the next `allowed`, or for the end of this one."""
        was, self._waiting = self._waiting, False
        try:
            yield
        finally:
            self._waiting = was

    def _handler_before(self, number: int) -> Any:
        """The one that this replaced, passing over those of runs that have ended since."""
        handler = self._earlier_handlers[number]
        run = getattr(handler, "__self__", None)
        return (
            run._handler_before(number) if isinstance(run, Interrupts) and run._ended else handler
        )

    def _handle(self, number: int, _: object) -> None:
        if number == _HANG_UP and self.received is not None:
            return
        insisting, self.received = self.received is not None, number
        if self._waiting or insisting:
            self.has_cut_in = True
            self.raise_if_received()

    def raise_if_received(self) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)


def _signals_to_take() -> Iterator[int]:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not None:  # a handler set from C could not be put back
            yield number
    # Under nohup it is ignored, and to a service that handles it, it means "reload".
    if _HANG_UP and signal.getsignal(_HANG_UP) is signal.SIG_DFL:
        yield _HANG_UP
