"""The code that runs inside a local worker process."""

import ctypes
import mmap
import multiprocessing.spawn
import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import closing, suppress
from typing import Any

from paceline.collectors.worker import Host
from paceline.runtime.streams import forgiving

CUT_OFF = (EOFError, OSError, pickle.UnpicklingError)  # what a closed connection raises
_PR_SET_PDEATHSIG = 1
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # SIGPIPE could kill the user's program


def inheritance() -> dict[str, Any]:
    """The settings of this process that a worker takes over, for `multiprocessing.spawn.prepare`.

    The authentication key lets an environment use proxies of the program's Manager.
    """
    settings = {"sys_argv": sys.argv, "authkey": bytes(multiprocessing.current_process().authkey)}
    start_method = multiprocessing.get_start_method(allow_none=True)
    if start_method in multiprocessing.get_all_start_methods():  # skip custom ones, like joblib's
        return settings | {"start_method": start_method}
    return settings


def send(connection: socket.socket, message: Any) -> None:
    connection.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), _NO_SIGPIPE)


def serve(*handles: int) -> None:
    """Answer calls until the trainer hangs up. stdin is a shared file of heartbeat counts."""
    connection, lifeline = (socket.socket(fileno=handle) for handle in handles)
    for end in (connection, lifeline):
        end.set_inheritable(False)
    _end_with_trainer(lifeline)
    sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr)
    counters = memoryview(mmap.mmap(0, 0)).cast("q")

    def heartbeat(steps: int) -> None:
        counters[0] += 1
        counters[1] += steps

    with suppress(*CUT_OFF), connection, connection.makefile("rb") as stream:
        settings, opener = pickle.load(stream)
        multiprocessing.spawn.prepare(settings)
        with closing(Host(opener, heartbeat)) as host:
            while True:
                send(connection, host.call(*pickle.load(stream)))


def _end_with_trainer(lifeline: socket.socket) -> None:
    """Make this process exit on SIGTERM, and when the trainer dies, which closes `lifeline`."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

    def watch() -> None:
        with suppress(OSError):
            lifeline.recv(1)  # nothing is ever sent, so this returns when the socket closes
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if sys.platform == "linux":  # the kernel's signal works even if an environment holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
