"""A service in a child process on this machine."""

import multiprocessing
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from paceline.collectors.pool import ActorFailedError, Progress
from paceline.collectors.processes import GRACE_SECONDS, fit_for_a_child, how_it_ended
from paceline.collectors.service import Host
from paceline.collectors.shared_memory import SharedSlots
from paceline.collectors.worker import end_with_trainer


class ChildWorker:
    def __init__(self, pickled_opener: bytes) -> None:
        progress = SharedSlots({"": {"counters": ((2,), np.int64)}}, 1)
        self._counters = progress.views()[0][""]["counters"]
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, progress))
        with fit_for_a_child():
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
            raise ActorFailedError(how_it_ended(self._process.exitcode)) from None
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


def _serve(connection: "Connection[Any, Any]", progress: SharedSlots) -> None:
    end_with_trainer()
    counters = progress.views()[0][""]["counters"].data

    def pulse(steps: int) -> None:
        counters[0] += 1
        counters[1] += steps

    with suppress(EOFError, OSError), closing(Host(connection.recv_bytes(), pulse)) as host:
        while True:
            connection.send(host.answer(connection.recv()))
