"""Actors that run elsewhere, and their supervision."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from paceline.acting.actor import Start
from paceline.config import Options
from paceline.errors import TrainingError
from paceline.experience import Experience
from paceline.weights import Weights

# An environment that fails this often without one rollout in between will not get better.
FAILURES_IN_A_ROW = 3
# Importing and loading kernels is no fault of the environment, so it has a limit of its own.
STARTUP_SECONDS = 300.0
POLL_SECONDS = 0.25
# Asking a worker on another machine for its progress costs a call, so it is asked sparingly.
_MOST_SECONDS_BETWEEN_LOOKS = 2.0

Reply_co = TypeVar("Reply_co", covariant=True)


class ActorFailedError(Exception):
    """A worker is lost. The message says what it did: "raised ...", "exited ..."."""


class Progress(NamedTuple):
    """A worker's signs of life since it was launched."""

    beats: int  # 0 until it is ready to make its environments
    steps: int


class Worker(Protocol[Reply_co]):
    """One actor or learner, somewhere."""

    def submit(self, ticket: Any) -> None:
        """Queue some work. An actor's ticket stands for a rollout's weights. Never fails."""

    def result(self, timeout: float) -> Reply_co | None:
        """The oldest reply, if it comes in time. Raises ActorFailedError or a PacelineError."""

    def progress(self) -> Progress: ...

    def stop(self) -> None:
        """End it, whatever it is doing."""


class Site(Protocol):
    """Where workers run."""

    def publish(self, weights: dict[str, Weights]) -> Any:
        """Put the weights within every worker's reach, and return a ticket for them."""

    def launch(self, start: Start) -> Worker[Experience]: ...

    def close(self) -> None:
        """End every worker."""


class Watch(Generic[Reply_co]):
    """The wait for one reply, which lasts as long as the worker shows signs of life."""

    def __init__(self, worker: Worker[Reply_co], timeout: float, sign: str) -> None:
        self._worker, self._timeout, self._sign = worker, timeout, sign
        self._beats: int | None = None
        self._changed_at = self._next_look = time.monotonic()

    def poll(self, seconds: float) -> Reply_co | None:
        reply, now = self._worker.result(seconds), time.monotonic()
        if reply is not None or now < self._next_look:
            return reply
        self._next_look = now + min(self._timeout / 4, _MOST_SECONDS_BETWEEN_LOOKS)
        beats, silence = self._worker.progress().beats, now - self._changed_at
        if beats != self._beats:
            self._beats, self._changed_at = beats, now
        elif not beats and silence > max(self._timeout, STARTUP_SECONDS):
            raise ActorFailedError("did not start")
        elif beats and silence > self._timeout:
            raise ActorFailedError(f"hung: no {self._sign} in {self._timeout:g} s (actor_timeout)")
        return None


def check_restart(who: str, cause: str, failures: int, restarts: int, allowed: int) -> None:
    """Give up on what has had `failures` in a row, or has used up its restarts."""
    if failures >= FAILURES_IN_A_ROW or restarts >= allowed:
        why = f"{failures} times in a row" if restarts < allowed else "past max_restarts"
        raise TrainingError(f"{who} failed {why}. The last time, it {cause}")


@dataclass
class _Post:
    """One share of the environments, and whoever is stepping it now."""

    number: int
    start: Start
    worker: Worker[Experience]
    delivered: int = 0  # steps, by this worker
    # Since the last rollout that arrived.
    failures: int = 0
    dropped: int = 0


class ActorPool:
    """Every update waits for every actor, so a slow one delays data but never ages it."""

    def __init__(
        self,
        site: Site,
        starts: list[Start],
        options: Options,
        warn: Callable[[str], None],
        first_number: int = 0,
    ) -> None:
        self._site, self._options, self._warn = site, options, warn
        self._tickets: deque[Any] = deque()
        try:
            numbered = enumerate(starts, first_number)
            self._posts = [_Post(number, start, site.launch(start)) for number, start in numbered]
        except BaseException:
            site.close()
            raise

    def request(self, weights: dict[str, Weights]) -> None:
        self._tickets.append(self._site.publish(weights))
        for post in self._posts:
            post.worker.submit(self._tickets[-1])

    def receive(self) -> Experience:
        watches = {post.number: self._watch(post) for post in self._posts}
        shares: dict[int, Experience] = {}
        while waiting := [post for post in self._posts if post.number not in shares]:
            # Look in on all of them, so that the actors of a lost node restart side by side.
            patience = POLL_SECONDS
            for post in waiting:
                try:
                    share = watches[post.number].poll(patience)
                except ActorFailedError as failure:
                    self._restart(post, str(failure))
                    watches[post.number], share = self._watch(post), None
                if share is None:
                    patience = 0
                else:
                    shares[post.number] = self._accept(post, share)
        self._tickets.popleft()
        return Experience.join([shares[post.number] for post in self._posts])

    def close(self) -> None:
        self._site.close()

    def _watch(self, post: _Post) -> Watch[Experience]:
        return Watch(post.worker, self._options.actor_timeout, "step or reset")

    def _accept(self, post: _Post, share: Experience) -> Experience:
        share = replace(share, dropped=post.dropped)
        post.start = replace(post.start, state=share.state)
        post.delivered += share.steps
        post.failures = post.dropped = 0
        return share

    def _restart(self, post: _Post, cause: str) -> None:
        post.dropped += max(0, post.worker.progress().steps - post.delivered)
        post.failures += 1
        post.worker.stop()
        restarts, allowed = post.start.restarts, self._options.max_restarts
        check_restart(f"Actor {post.number}", cause, post.failures, restarts, allowed)
        self._warn(f"Restarting actor {post.number} ({restarts + 1} of {allowed}). It {cause}")
        post.start = replace(post.start, restarts=restarts + 1)
        post.worker, post.delivered = self._site.launch(post.start), 0
        for ticket in self._tickets:
            post.worker.submit(ticket)
