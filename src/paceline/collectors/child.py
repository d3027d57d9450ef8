"""A service in a child process on this machine."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from paceline.collectors.pool import ActorFailedError, Progress
from paceline.collectors.service import GRACE_SECONDS, Host
from paceline.collectors.shared_memory import SharedSlots

_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_PR_SET_PDEATHSIG = 1


class ChildWorker:
    def __init__(self, pickled_opener: bytes, *shared: SharedSlots) -> None:
        """The opener is called with a pulse and then `shared`, which a pickle cannot carry."""
        progress = SharedSlots({"": {"counters": ((2,), np.int64)}}, 1)
        self._counters = progress.views()[0][""]["counters"]
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        # Not a daemon, which could not have an environment with processes of its own.
        self._process = context.Process(target=_serve, args=(theirs, progress, *shared))
        with _fit_for_a_child():
            self._process.start()
        theirs.close()
        self._unsent = [pickled_opener]  # sending waits for the child, so its siblings start first

    def submit(self, ticket: Any) -> None:
        with suppress(OSError):  # `result` will tell of a worker that has died
            if self._unsent:
                self._connection.send_bytes(self._unsent.pop())
            self._connection.send(ticket)

    def result(self, timeout: float) -> Any:
        try:
            if not self._connection.poll(timeout):
                if self._process.is_alive() or self._connection.poll():
                    return None
                raise EOFError  # its own children still hold the pipe
            reply = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(GRACE_SECONDS)
            raise ActorFailedError(_how_it_ended(self._process.exitcode)) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def progress(self) -> Progress:
        return Progress(*self._counters.tolist())

    def dismiss(self) -> None:
        """Ask it to close, without waiting."""
        self._process.terminate()

    def stop(self) -> None:
        self._process.join(GRACE_SECONDS)
        self._process.kill()
        self._process.join()
        self._connection.close()


def _serve(connection: "Connection[Any, Any]", progress: SharedSlots, *shared: SharedSlots) -> None:
    _end_with_trainer()
    counters = progress.views()[0][""]["counters"].data

    def pulse(steps: int) -> None:
        counters[0] += 1
        counters[1] += steps

    with (
        suppress(EOFError, OSError),
        closing(Host(connection.recv_bytes(), pulse, *shared)) as host,
    ):
        while True:
            connection.send(host.answer(connection.recv()))


def _end_with_trainer() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer to handle
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    trainer = multiprocessing.parent_process()
    assert trainer is not None

    def watch() -> None:
        trainer.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # this works even while an environment hangs on to the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _how_it_ended(code: int | None) -> str:
    if code is not None and code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"


@contextmanager
def _fit_for_a_child() -> Iterator[None]:
    """Hide the user's script, which spawn would run again (so it needs no main guard), and keep
    the child's numerical libraries from each starting a thread for every core."""
    script = sys.modules["__main__"]
    unset = [name for name in _ONE_THREAD if name not in os.environ]
    sys.modules["__main__"] = types.ModuleType("__main__")
    os.environ.update(dict.fromkeys(unset, "1"))
    try:
        yield
    finally:
        sys.modules["__main__"] = script
        for name in unset:
            del os.environ[name]
