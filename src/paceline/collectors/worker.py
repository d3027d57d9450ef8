"""Calling and supervising workers, which are actors or learners in other processes."""

import pickle
import socket
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import cloudpickle

from paceline.collectors.registries import pack_registries, unpack_registries
from paceline.envs import Heartbeat
from paceline.errors import OptionError, PacelineError, TrainingError
from paceline.runtime.other_threads import claim_process

# A worker that fails this many times with no rollout in between is not restarted again.
FAILURES_IN_A_ROW = 3
# A worker has this long to import modules and load kernels, however short actor_timeout is.
STARTUP_SECONDS = 300.0
POLL_SECONDS = 0.25
GRACE_SECONDS = 2.0  # for a worker to close its environments
# Asking a worker on another machine for its progress costs a call, so it is asked sparingly.
_MOST_SECONDS_BETWEEN_LOOKS = 2.0


class WorkerFailedError(Exception):
    """A worker is lost. The message says what it did: "raised ...", "exited ..."."""


class Progress(NamedTuple):
    """A worker's signs of life since it was launched."""

    beats: int  # heartbeats; 0 until the worker is ready to make its environments
    steps: int  # environment steps


class Worker(Protocol):
    """The trainer's handle on one actor or learner."""

    def submit(self, method: str, *arguments: Any) -> None:
        """Queue a call. Never waits, and never fails."""

    def reply(self, timeout: float) -> Any:
        """The oldest call's result or exception, or None if it does not come in time."""

    def progress(self) -> Progress: ...

    def dismiss(self) -> None:
        """Ask the worker to close, without waiting."""

    def stop(self) -> None:
        """Give a dismissed worker at least GRACE_SECONDS to close, then kill it."""


class WorkerBackend(Protocol):
    """Where workers run."""

    def launch(self, opener: bytes, place: int) -> Worker:
        """Start the worker that `make_opener` described. `place` is its index, actors first."""

    def share(self, value: Any) -> Any:
        """Return a handle to submit in place of `value`, which many workers will receive."""

    def own_address(self) -> str:
        """The IP address at which workers can reach this process."""


def make_opener(open_object: Callable[[Heartbeat], object]) -> bytes:
    """Pickle the function that makes a worker's object, with the registered environments."""
    opener: bytes = cloudpickle.dumps((open_object, pack_registries()))
    return opener


class Host:
    """Holds the actor or learner inside a worker process, and makes it at the first call."""

    def __init__(self, opener: bytes, heartbeat: Heartbeat) -> None:
        self._opener, self._heartbeat = opener, heartbeat
        self._object: Any = None
        self._failure: Exception | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the method's result, which must not be None, or the exception that it raised.

        After one failure, every later call returns the same exception.
        """
        if self._failure is None:
            try:
                self._object = self._object or self._open()
                return getattr(self._object, method)(*arguments)
            except (PacelineError, WorkerFailedError) as error:
                self._failure = error
            except Exception:
                self._failure = WorkerFailedError(f"raised:\n{traceback.format_exc().rstrip()}")
        return self._failure

    def close(self) -> None:
        if self._object:
            self._object.close()

    def _open(self) -> Any:
        open_object, registries = unpickle(self._opener)
        unpack_registries(registries)
        claim_process()
        return open_object(self._heartbeat)


class Watch:
    """Waits for one reply from a worker, for as long as its heartbeat goes on."""

    def __init__(self, worker: Worker, timeout: float, sign: str) -> None:
        """`sign` names what counts as a heartbeat, such as "step or reset", for the error."""
        self._worker, self._timeout, self._sign = worker, timeout, sign
        self._beats: int | None = None
        self._silence = 0.0  # seconds since the last heartbeat
        self._polled_at = self._next_look = time.monotonic()

    def poll(self, seconds: float) -> Any:
        """The result, or None for now. Raises WorkerFailedError, or the worker's PacelineError."""
        reply, now = self._worker.reply(seconds), time.monotonic()
        # Count at most one poll's length. A longer gap means that this process was suspended (a
        # sleeping laptop, Ctrl-Z, a paused container), and the worker most likely was too.
        self._silence += min(now - self._polled_at, POLL_SECONDS)
        self._polled_at = now
        if isinstance(reply, Exception):
            raise reply
        if reply is not None or now < self._next_look:
            return reply
        self._next_look = now + min(self._timeout / 4, _MOST_SECONDS_BETWEEN_LOOKS)
        beats, silence = self._worker.progress().beats, self._silence
        if beats != self._beats:
            self._beats, self._silence = beats, 0.0
        elif not beats and silence > max(self._timeout, STARTUP_SECONDS):
            raise WorkerFailedError("did not start")
        elif beats and silence > self._timeout:
            raise WorkerFailedError(f"hung: no {self._sign} in {self._timeout:g} s (actor_timeout)")
        return None


def gather(
    workers: Mapping[int, Worker], timeout: float, sign: str, restart: Callable[[int, str], Worker]
) -> list[Any]:
    """Wait for the next reply of each of the numbered `workers`, under a Watch.

    If a worker fails, `restart` gets its number and the cause. It must either raise, or return a
    new worker that has been sent the same calls.
    """
    waiting = {number: Watch(worker, timeout, sign) for number, worker in workers.items()}
    replies = dict.fromkeys(workers)
    while waiting:
        # Poll all workers in turn, so that those of a lost node restart side by side.
        patience = POLL_SECONDS
        for number, watch in list(waiting.items()):
            try:
                replies[number] = watch.poll(patience)
            except WorkerFailedError as failure:
                waiting[number] = Watch(restart(number, str(failure)), timeout, sign)
            if replies[number] is None:
                patience = 0
            else:
                del waiting[number]
    return list(replies.values())


def check_restart(who: str, cause: str, failures: int, restarts: int, allowed: int) -> None:
    """Raise a TrainingError if a worker has failed too often in a row, or has no restarts left."""
    if failures >= FAILURES_IN_A_ROW or restarts >= allowed:
        why = f"{failures} times in a row" if restarts < allowed else "past max_restarts"
        raise TrainingError(f"{who} failed {why}. The last time, it {cause}")


def stop_all(workers: Collection[Worker]) -> None:
    """Dismiss all workers before waiting for any, so that they close at the same time."""
    for worker in workers:
        worker.dismiss()
    for worker in workers:
        worker.stop()


def unpickle(from_our_trainer: bytes) -> Any:
    try:
        return pickle.loads(from_our_trainer)
    except ModuleNotFoundError as error:
        raise OptionError(
            f"The run needs the module {error.name!r}, which a worker on {socket.gethostname()} "
            "cannot import. Install it there, or name your own code as file.py:name, which is "
            "sent along."
        ) from None
