"""Actor processes on this machine, as the trainer sees them."""

import multiprocessing
import os
import signal
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import cloudpickle
import numpy as np

from paceline.acting.actor import Plan, Start
from paceline.collectors.pool import ActorFailedError, Progress
from paceline.collectors.shared_memory import SharedSlots, layout_of
from paceline.collectors.worker import serve
from paceline.errors import OptionError
from paceline.experience import Experience
from paceline.rollout import Rollout
from paceline.weights import Weights

GRACE_SECONDS = 2.0  # for an actor to close its environments
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def pack(plan: Plan, start: Start | None = None) -> bytes:
    """Lambdas, and classes from a script or notebook, travel by value."""
    try:
        return bytes(cloudpickle.dumps((plan, start)))
    except Exception as error:
        raise OptionError(
            f"The environment or model cannot be sent to an actor process: {error}. Create such "
            "objects inside the factory, name the factory as module:name, or set actors=0."
        ) from None


class ProcessSite:
    """Request k uses slot k of a ring, for its weights and its rollouts. The ring is as long as
    the requests that can be open at once, so no slot is written while it is read."""

    def __init__(self, plan: Plan, weights: dict[str, Weights], slots: int) -> None:
        plan.warm_deciders(weights)  # compile here, once, and not in every actor
        self._plan, self._slots, self._requests = plan, slots, 0
        layouts = {name: layout_of(w.describe()) for name, w in weights.items()}
        self._weights = SharedSlots(layouts, slots)
        self._published = self._weights.views()
        self._workers: list[ProcessWorker] = []

    def publish(self, weights: dict[str, Weights]) -> int:
        slot = self._requests % self._slots
        self._requests += 1
        for policy, arrays in self._published[slot].items():
            for name, value in weights[policy].describe().items():
                arrays[name][...] = value
        return slot

    def launch(self, start: Start) -> "ProcessWorker":
        worker = ProcessWorker(self._plan, start, self._weights, self._slots)
        self._workers.append(worker)  # before anything that can wait, and so be interrupted
        worker.brief(pack(self._plan, start))
        return worker

    def close(self) -> None:
        for worker in self._workers:
            worker.process.terminate()
        for worker in self._workers:
            worker.stop()


class ProcessWorker:
    def __init__(self, plan: Plan, start: Start, weights: SharedSlots, slots: int) -> None:
        shapes = {name: plan.rollout_shape(name, start.copies) for name in plan.blueprints}
        rollouts = SharedSlots({name: Rollout.layout(*s) for name, s in shapes.items()}, slots)
        progress = SharedSlots({"": {"counters": ((2,), np.int64)}}, 1)
        self._rollouts = [
            {policy: [Rollout.from_arrays(arrays)] for policy, arrays in slot.items()}
            for slot in rollouts.views()
        ]
        self._counters = progress.views()[0][""]["counters"]
        self._open_slots: deque[int] = deque()

        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        # Not a daemon, which could not have an environment with processes of its own.
        self.process = context.Process(target=serve, args=(theirs, weights, rollouts, progress))
        with fit_for_a_child():
            self.process.start()
        theirs.close()

    def brief(self, orders: bytes) -> None:
        with suppress(OSError):  # `result` will tell of a worker that has died
            self._connection.send_bytes(orders)

    def submit(self, ticket: int) -> None:
        self._open_slots.append(ticket)
        with suppress(OSError):
            self._connection.send(ticket)

    def result(self, timeout: float) -> Experience | None:
        try:
            if not self._connection.poll(timeout):
                if self.process.is_alive() or self._connection.poll():
                    return None
                raise EOFError  # its own children still hold the pipe
            reply: Experience | Exception = self._connection.recv()
        except (EOFError, OSError):
            self.process.join(GRACE_SECONDS)
            raise ActorFailedError(how_it_ended(self.process.exitcode)) from None
        if isinstance(reply, Exception):
            raise reply
        return replace(reply, rollouts=self._rollouts[self._open_slots.popleft()] | reply.rollouts)

    def progress(self) -> Progress:
        return Progress(*self._counters.tolist())

    def stop(self) -> None:
        self.process.terminate()
        self.process.join(GRACE_SECONDS)
        self.process.kill()
        self.process.join()
        self._connection.close()
        self._rollouts.clear()


def how_it_ended(code: int | None) -> str:
    if code is not None and code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"


@contextmanager
def fit_for_a_child() -> Iterator[None]:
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
