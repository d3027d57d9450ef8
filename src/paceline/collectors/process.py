"""Workers in child processes on this machine.

Each is a new interpreter, started with `subprocess`. `multiprocessing` would run the user's script
again, refuse inside its own pools, and need /dev/shm.
"""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from mmap import mmap
from typing import IO, Any

from paceline.collectors.child import COUNTERS, CUT_OFF, ask_to_end, inheritance, send
from paceline.collectors.handover import Handover
from paceline.collectors.worker import GRACE_SECONDS, Progress, WorkerFailedError
from paceline.runtime.machine import working_folder
from paceline.runtime.streams import fill_standard_descriptors
from paceline.runtime.threads import SerialExecutor

# Without these, each worker's numerical libraries would start a thread for every core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# A worker leaves the terminal's signals to the trainer, even before its slow imports. Those leave
# no garbage, and searching their objects for it would delay both the start and the exit.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; import signal; "
    "[signal.signal(s, signal.SIG_IGN) for s in signal.Signals "
    "if s.name in ('SIGINT', 'SIGHUP', 'SIGBREAK')]; "
    "import gc; gc.disable(); from paceline.collectors.child import serve; "
    "gc.freeze(); gc.enable(); serve()"
)
# "" in sys.path means the working folder, which the program may change after its imports.
_FIRST_FOLDER = working_folder() if "" in sys.path else []


class ProcessBackend:
    """The WorkerBackend on this machine."""

    def launch(self, opener: bytes, place: int) -> "ProcessWorker":
        return ProcessWorker(opener)

    def share(self, value: Any) -> Any:
        return value

    def own_address(self) -> str:
        return "127.0.0.1"


class ProcessWorker:
    """A child process at the other end of a socket.

    One thread writes to the socket and another reads, so that neither process blocks on a full
    socket buffer, and a child that freezes in mid-message cannot block the trainer.
    """

    def __init__(self, opener: bytes) -> None:
        fill_standard_descriptors()
        # This process keeps the child's end open too, so that `_shut_down` can end the connection.
        self._socket, self._child_socket = _socket_pair()
        self._lifeline, child_lifeline = _socket_pair()
        self._writer = SerialExecutor("paceline-writer")
        self._dismissed_at = time.monotonic()
        with child_lifeline, _unnamed_file() as shared:
            handover = Handover(self._child_socket, child_lifeline)
            shared.write(bytes(COUNTERS.size) + handover.ticket)
            self._counters = mmap(shared.fileno(), COUNTERS.size)
            # Linux kills the child when the thread that started it ends, so use a long-lived one.
            starting = self._writer.submit(_start, shared, handover.descriptors)
            self._process: subprocess.Popen[bytes] = starting.result()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="paceline-reader", daemon=True)
        self._reader.start()
        self._writer.submit(send, self._socket, (inheritance(), opener))

    def submit(self, method: str, *arguments: Any) -> None:
        self._writer.submit(send, self._socket, (method, *arguments))

    def reply(self, timeout: float) -> Any:
        try:
            if (reply := self._replies.get(timeout=timeout)) is not None:
                return reply
        except queue.Empty:
            if self._process.poll() is not None:
                self._shut_down()
            return None
        self._wait(GRACE_SECONDS)
        return WorkerFailedError(_how_it_ended(self._process.returncode))

    def progress(self) -> Progress:
        return Progress(*COUNTERS.unpack(self._counters))

    def dismiss(self) -> None:
        self._dismissed_at = time.monotonic()
        with suppress(OSError):
            ask_to_end(self._lifeline)
            self._socket.shutdown(socket.SHUT_WR)  # this wakes a worker that waits for a call

    def stop(self) -> None:
        self._wait(self._dismissed_at + GRACE_SECONDS - time.monotonic())
        # Where there is a real SIGTERM, it also frees a worker that is stuck in a system call.
        self._process.terminate()
        self._wait(GRACE_SECONDS)
        self.kill()

    def kill(self) -> None:
        """End the worker at once, with no chance to close anything."""
        self._process.kill()
        self._process.wait()
        self._shut_down()
        self._writer.shutdown()
        self._reader.join()
        for end in (self._socket, self._child_socket, self._lifeline):
            end.close()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))

    def _read(self) -> None:
        """Put each reply from the child in the queue, and None once the connection has closed."""
        try:
            with suppress(*CUT_OFF), self._socket.makefile("rb") as stream:
                while True:
                    self._replies.put(pickle.load(stream))
        finally:
            self._replies.put(None)

    def _shut_down(self) -> None:
        """Unblock the reader and writer threads. Replies that have arrived can still be read."""
        # Windows wakes a reader only when the other end is shut down.
        for end in (self._child_socket, self._socket):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _start(shared: IO[bytes], descriptors: list[int]) -> "subprocess.Popen[bytes]":
    """Start a worker. The file `shared` is passed as its stdin, which every system can do."""
    flags = [f"-Xutf8={sys.flags.utf8_mode}", *(f"-W{option}" for option in sys.warnoptions)]
    flags += ["-O"] * sys.flags.optimize
    if sys.dont_write_bytecode:
        flags.append("-B")
    # The program sets sys.path itself. Without -P, Python 3.13.0 fails in a deleted folder.
    flags.append("-P")
    command = [sys.executable, *flags, "-c", _PROGRAM, *map(str, [*sys.path, *_FIRST_FOLDER])]
    variables = _ONE_THREAD | os.environ
    return subprocess.Popen(command, stdin=shared, env=variables, pass_fds=descriptors)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.settimeout(None)  # the user's program may have set a default timeout
        with suppress(OSError):  # Windows's pairs are TCP, which would hold short messages back
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


def _unnamed_file() -> IO[bytes]:
    """A temporary file. On Linux it lives in memory, so a full or read-only disk is no obstacle."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("paceline-heartbeat"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _how_it_ended(code: int | None) -> str:
    if code is not None and code < 0:
        names = {sig.value: sig.name for sig in signal.Signals}  # real-time signals have no name
        return f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"exited with code {code}"
