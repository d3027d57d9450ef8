"""Threads to hand calls to."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any


class SerialExecutor(Executor):
    """Runs calls in order, on one thread. Unlike a ThreadPoolExecutor, it still takes them after
    the main thread has ended, which a run in another thread may well outlast."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        self._calls.put((future, lambda: fn(*args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Always waits for the calls that were submitted."""
        self._calls.put(None)
        self.thread.join()

    def _run(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class ThreadTeam:
    """The calling thread and as many more as its calls need, which are started on first use."""

    def __init__(self, name: str) -> None:
        self._name, self._helpers = name, list[SerialExecutor]()

    def run(self, calls: Sequence[Callable[[], object]]) -> None:
        """Make each call on a thread of its own. None outlasts this one, whatever is raised."""
        while len(self._helpers) < len(calls) - 1:
            self._helpers.append(SerialExecutor(self._name))
        own, *others = calls
        futures = [helper.submit(call) for helper, call in zip(self._helpers, others, strict=False)]
        try:
            own()
        finally:
            for future in futures:
                future.result()

    def close(self) -> None:
        while self._helpers:
            self._helpers.pop().shutdown()
