"""The code that runs inside a local worker process."""

import _thread
import ctypes
import mmap
import multiprocessing.spawn
import os
import pickle
import signal
import socket
import struct
import sys
import threading
from contextlib import suppress
from typing import Any

from paceline.collectors.handover import take_over
from paceline.collectors.worker import Host, Progress
from paceline.runtime.streams import forgiving

CUT_OFF = (EOFError, OSError, pickle.UnpicklingError)  # what a closed connection raises
COUNTERS = struct.Struct(f"{len(Progress._fields)}q")
_PR_SET_PDEATHSIG = 1
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # SIGPIPE could kill the user's program


def inheritance() -> dict[str, Any]:
    """What a worker takes over from this process, for `multiprocessing.spawn.prepare`."""
    settings: dict[str, Any] = {"sys_argv": sys.argv}
    start_method = multiprocessing.get_start_method(allow_none=True)
    if start_method in multiprocessing.get_all_start_methods():  # skip custom ones, like joblib's
        return settings | {"start_method": start_method}
    return settings


def send(connection: socket.socket, message: Any) -> None:
    connection.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), _NO_SIGPIPE)


def ask_to_end(lifeline: socket.socket) -> None:
    lifeline.send(b"!", _NO_SIGPIPE)


def serve() -> None:
    """Answer calls until the trainer hangs up.

    stdin is a file that the trainer shares. It holds the heartbeat's counters, then a ticket.
    """
    shared = mmap.mmap(os.dup(0), 0)  # Windows takes descriptor 0 to mean "no file"
    counters = memoryview(shared)[: COUNTERS.size].cast("q")
    sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr)

    def heartbeat(steps: int) -> None:
        counters[0] += 1
        counters[1] += steps

    with suppress(*CUT_OFF):
        connection, lifeline = take_over(shared[COUNTERS.size :])
        shared[COUNTERS.size :] = bytes(len(shared) - COUNTERS.size)  # erase the ticket's secret
        ending = _Ending(lifeline)
        with connection, connection.makefile("rb") as stream:
            settings, opener = pickle.load(stream)
            multiprocessing.spawn.prepare(settings)
            host = Host(opener, heartbeat)
            try:
                while True:
                    send(connection, host.call(*pickle.load(stream)))
            finally:
                ending.has_begun = True
                host.close()


class _Ending:
    """Ends this process in good order on SIGTERM, or on a byte from `lifeline`, which stands for
    that signal since Windows cannot send it. Ends it at once if the trainer dies."""

    def __init__(self, lifeline: socket.socket) -> None:
        self.has_begun = False  # after that, a request to end would only interrupt the closing
        signal.signal(signal.SIGTERM, self._begin)
        threading.Thread(target=_watch, args=(lifeline,), daemon=True).start()
        if sys.platform == "linux":  # its signal works even if an environment holds the GIL
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def _begin(self, *_: object) -> None:
        if not self.has_begun:
            self.has_begun = True
            sys.exit(128 + signal.SIGTERM)


def _watch(lifeline: socket.socket) -> None:
    with suppress(OSError):
        while lifeline.recv(1):
            _thread.interrupt_main(signal.SIGTERM)
    os._exit(1)  # the trainer's death has closed the socket
