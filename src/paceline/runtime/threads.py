"""Background threads that keep working after the program's main thread has ended."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any


class SerialExecutor:
    """Runs calls in order, on one daemon thread.

    A ThreadPoolExecutor will not do. It refuses calls once the main thread has ended, which would
    stop a run in another thread, and a stuck call would keep the program from exiting.
    """

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future = Future[Any]()
        self._calls.put((future, function, arguments))
        return future

    def shutdown(self) -> None:
        """Wait for the submitted calls to finish, and end the thread."""
        self._calls.put(None)
        self.thread.join()

    def _run(self) -> None:
        for future, function, arguments in iter(self._calls.get, None):
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)


class ThreadTeam:
    """Runs calls in parallel, on the calling thread and on helper threads started on first use."""

    def __init__(self, name: str) -> None:
        self._name, self._helpers = name, list[SerialExecutor]()

    def run(self, calls: Sequence[Callable[[], object]]) -> None:
        """Run each call on a separate thread, and wait for the helpers even if the first raises."""
        first, *rest = calls
        while len(self._helpers) < len(rest):
            self._helpers.append(SerialExecutor(self._name))
        futures = [helper.submit(call) for helper, call in zip(self._helpers, rest, strict=False)]
        try:
            first()
        finally:
            for future in futures:
                future.result()

    def close(self) -> None:
        while self._helpers:
            self._helpers.pop().shutdown()
