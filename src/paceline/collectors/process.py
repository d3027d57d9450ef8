"""Workers in child processes on this machine.

Each is a new interpreter, started with `subprocess`. `multiprocessing` would run the user's script
again, refuse inside its own pools, and need /dev/shm.
"""

import os
import pickle
import queue
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from mmap import mmap
from typing import IO, Any

from paceline.collectors.child import CUT_OFF, inheritance, send
from paceline.collectors.worker import GRACE_SECONDS, Progress, WorkerFailedError
from paceline.runtime.machine import working_folder
from paceline.runtime.streams import fill_standard_descriptors
from paceline.runtime.threads import SerialExecutor

# Without these, each worker's numerical libraries would start a thread for every core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_COUNTERS = struct.Struct(f"{len(Progress._fields)}q")
# A worker leaves Ctrl-C and SIGHUP to the trainer. It ignores them even before its slow imports.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; import signal; "
    "[signal.signal(s, signal.SIG_IGN) for s in signal.Signals if s.name in ('SIGINT', 'SIGHUP')]; "
    "from paceline.collectors.child import serve; serve(*map(int, sys.argv[1:3]))"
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
        self._socket, child_socket = _socket_pair()
        self._lifeline, child_lifeline = _socket_pair()
        self._writer = SerialExecutor("paceline-writer")
        with child_socket, child_lifeline, _unnamed_file() as counters:
            counters.write(bytes(_COUNTERS.size))
            self._counters = mmap(counters.fileno(), 0)
            # Linux kills the child when the thread that started it ends, so use a long-lived one.
            starting = self._writer.submit(_start, counters, child_socket, child_lifeline)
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
            # A dead worker's own children may keep its socket open, so no end of file would come.
            if self._process.poll() is not None:
                self._shut_down()
            return None
        self._wait_out_grace()
        return WorkerFailedError(_how_it_ended(self._process.returncode))

    def progress(self) -> Progress:
        return Progress(*_COUNTERS.unpack(self._counters))

    def dismiss(self) -> None:
        self._process.terminate()

    def stop(self) -> None:
        self._wait_out_grace()
        self._process.kill()
        self._process.wait()
        self._shut_down()
        self._writer.shutdown()
        self._reader.join()
        self._socket.close()
        self._lifeline.close()

    def _wait_out_grace(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)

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
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _start(counters: IO[bytes], *sockets: socket.socket) -> "subprocess.Popen[bytes]":
    """Start a worker. `counters` is passed as its stdin, which works alike on every system."""
    handles = [end.fileno() for end in sockets]
    if sys.platform == "win32":
        for end in sockets:
            end.set_inheritable(True)
        settings: dict[str, Any] = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,  # so Ctrl-C does not reach it
        }
    else:
        settings: dict[str, Any] = {"pass_fds": handles}
    flags = [f"-Xutf8={sys.flags.utf8_mode}", *(f"-W{option}" for option in sys.warnoptions)]
    flags += ["-O"] * sys.flags.optimize
    if sys.dont_write_bytecode:
        flags.append("-B")
    arguments = map(str, [*handles, *sys.path, *_FIRST_FOLDER])
    command = [sys.executable, *flags, "-c", _PROGRAM, *arguments]
    return subprocess.Popen(command, stdin=counters, env=_ONE_THREAD | os.environ, **settings)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.settimeout(None)  # the user's program may have set a default timeout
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
