"""Actors that run elsewhere, and their supervision."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from paceline.acting.actor import Start
from paceline.config import Options
from paceline.errors import TrainingError
from paceline.experience import Experience
from paceline.weights import Weights

# An environment that fails this often without one rollout in between will not get better.
FAILURES_IN_A_ROW = 3
# Importing and loading kernels is no fault of the environment, so it has a limit of its own.
STARTUP_SECONDS = 300.0
_POLL_SECONDS = 0.25


class ActorFailedError(Exception):
    """A worker is lost. The message says what it did: "raised ...", "exited ..."."""


class Progress(NamedTuple):
    """A worker's signs of life since it was launched."""

    beats: int  # 0 until it is ready to make its environments
    steps: int


class Worker(Protocol):
    """One actor, somewhere."""

    def submit(self, ticket: Any) -> None:
        """Queue a rollout with the weights that `ticket` stands for. Never fails."""

    def result(self, timeout: float) -> Experience | None:
        """The oldest rollout, if it comes in time. Raises ActorFailedError or a PacelineError."""

    def progress(self) -> Progress: ...

    def stop(self) -> None:
        """End it, whatever it is doing."""


class Site(Protocol):
    """Where workers run."""

    def publish(self, weights: dict[str, Weights]) -> Any:
        """Put the weights within every worker's reach, and return a ticket for them."""

    def launch(self, start: Start) -> Worker: ...

    def close(self) -> None:
        """End every worker."""


@dataclass
class _Post:
    """One share of the environments, and whoever is stepping it now."""

    number: int
    start: Start
    worker: Worker
    delivered: int = 0  # steps, by this worker


class ActorPool:
    """Every update waits for every actor, so a slow one delays data but never ages it."""

    def __init__(
        self, site: Site, starts: list[Start], options: Options, warn: Callable[[str], None]
    ) -> None:
        self._site, self._options, self._warn = site, options, warn
        self._tickets: deque[Any] = deque()
        try:
            self._posts = [_Post(n, start, site.launch(start)) for n, start in enumerate(starts)]
        except BaseException:
            site.close()
            raise

    def request(self, weights: dict[str, Weights]) -> None:
        self._tickets.append(self._site.publish(weights))
        for post in self._posts:
            post.worker.submit(self._tickets[-1])

    def receive(self) -> Experience:
        experience = Experience.join([self._share_of(post) for post in self._posts])
        self._tickets.popleft()
        return experience

    def close(self) -> None:
        self._site.close()

    def _share_of(self, post: _Post) -> Experience:
        dropped = failures = 0
        while True:
            try:
                share = self._wait_for(post.worker)
            except ActorFailedError as failure:
                dropped += max(0, post.worker.progress().steps - post.delivered)
                failures += 1
                self._restart(post, str(failure), failures)
            else:
                post.delivered += share.steps
                post.start = replace(post.start, state=share.state)
                return replace(share, dropped=dropped)

    def _wait_for(self, worker: Worker) -> Experience:
        timeout = self._options.actor_timeout
        beats, since = None, time.monotonic()
        while (share := worker.result(_POLL_SECONDS)) is None:
            if beats != (beats := worker.progress().beats):
                since = time.monotonic()
            elif not beats and time.monotonic() - since > max(timeout, STARTUP_SECONDS):
                raise ActorFailedError("did not start")
            elif beats and time.monotonic() - since > timeout:
                raise ActorFailedError(f"hung: no step or reset in {timeout:g} s (actor_timeout)")
        return share

    def _restart(self, post: _Post, cause: str, failures: int) -> None:
        post.worker.stop()
        restarts, allowed = post.start.restarts, self._options.max_restarts
        if failures >= FAILURES_IN_A_ROW or restarts >= allowed:
            why = f"{failures} times in a row" if restarts < allowed else "past max_restarts"
            raise TrainingError(f"Actor {post.number} failed {why}. The last time, it {cause}")
        self._warn(f"Restarting actor {post.number} ({restarts + 1} of {allowed}). It {cause}")
        post.start = replace(post.start, restarts=restarts + 1)
        post.worker, post.delivered = self._site.launch(post.start), 0
        for ticket in self._tickets:
            post.worker.submit(ticket)
