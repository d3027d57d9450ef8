"""A service in a Ray actor."""

import time
from collections import deque
from contextlib import suppress
from typing import Any

import ray

from paceline.collectors.pool import ActorFailedError, Progress
from paceline.collectors.service import GRACE_SECONDS, Host


class _DismissedError(Exception):
    """Ends a rollout that nobody is waiting for."""


class PacelineWorker:
    """The inside. Orders run in turn, while a second thread answers for its progress."""

    def __init__(self, pickled_opener: bytes) -> None:
        self._host = Host(pickled_opener, self._pulse)
        self._beats = self._steps = 0
        self._dismissed = False

    def answer(self, order: Any) -> tuple[Any, Progress]:
        return self._host.answer(order), self.progress()

    def close(self) -> None:
        self._host.close()

    @ray.method(concurrency_group="vitals")
    def progress(self) -> Progress:
        return Progress(self._beats, self._steps)

    @ray.method(concurrency_group="vitals")
    def dismiss(self) -> None:
        self._dismissed = True

    def _pulse(self, steps: int) -> None:
        if self._dismissed and steps:
            raise _DismissedError
        self._beats += 1
        self._steps += steps


_REMOTE = ray.remote(concurrency_groups={"vitals": 1})(PacelineWorker)


class RayWorker:
    """Ray ends the actor when the process that made it ends, however that happens."""

    def __init__(self, pickled_opener: bytes, options: dict[str, Any]) -> None:
        self._actor = _REMOTE.options(**options).remote(pickled_opener)
        self._replies: deque[Any] = deque()
        self._progress, self._asked = Progress(0, 0), None
        self._closing, self._deadline = None, 0.0

    def submit(self, ticket: Any) -> None:
        self._replies.append(self._actor.answer.remote(ticket))

    def result(self, timeout: float) -> Any:
        if not ray.wait([self._replies[0]], timeout=timeout)[0]:
            return None
        try:
            reply, progress = ray.get(self._replies.popleft())
        except ray.exceptions.RayError as error:
            raise ActorFailedError(f"was lost. Ray says: {_gist(error)}") from None
        self._progress = max(self._progress, progress)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def progress(self) -> Progress:
        """As last heard. It never waits, since a worker that hangs may not answer."""
        if self._asked and ray.wait([self._asked], timeout=0)[0]:
            with suppress(ray.exceptions.RayError):  # `result` will tell of a worker that has died
                self._progress = max(self._progress, ray.get(self._asked))
            self._asked = None
        self._asked = self._asked or self._actor.progress.remote()
        return self._progress

    def dismiss(self) -> None:
        """Ask it to close, without waiting."""
        if self._closing is None:
            self._actor.dismiss.remote()
            self._closing = self._actor.close.remote()
            self._deadline = time.monotonic() + GRACE_SECONDS

    def stop(self) -> None:
        self.dismiss()
        ray.wait([self._closing], timeout=max(0, self._deadline - time.monotonic()))
        ray.kill(self._actor)
        self._replies.clear()


def _gist(error: Exception) -> str:
    """Without the indented lines, which list ids."""
    lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
    return "\n".join(lines).strip()
