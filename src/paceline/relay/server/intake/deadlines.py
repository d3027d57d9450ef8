"""When a decision's wait for its reward is over.

Where only clicks are reported, a default reward that is given too soon turns a click into a miss.
So the wait does not run out while the server is away, nor while an agent may hold the reward.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

# An agent that has gone silent is waited for as long as a reward is, but within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = 10.0, 600.0
# A gap between the server's signs of life counts as an outage if it takes over half of the wait,
# but within these bounds.
_LEAST_STALL, _MOST_STALL = 0.5, 2.0
_UNKNOWN_AGENTS = ""


class _Report(NamedTuple):
    heard_at: float
    sent_until: float  # the agent has sent every reward that it was given before this time


class Deadlines:
    """All times are in seconds since 1970, by the server's clock. Not thread-safe."""

    def __init__(self, wait: float, alive_at: float, agents: Iterable[str]) -> None:
        """`alive_at` is when the server last ran, and `agents` are those that it had then."""
        self.wait, self._alive_at = wait, alive_at
        self._patience = min(max(wait, _LEAST_PATIENCE), _MOST_PATIENCE)
        self._stall = min(max(wait / 2, _LEAST_STALL), _MOST_STALL)
        self._reports = {agent: _Report(alive_at, -math.inf) for agent in agents}
        self._resumed_at = self._grace_until = -math.inf

    @property
    def agents(self) -> list[str]:
        """The agents that may hold rewards."""
        return list(self._reports)

    def due(self, made: float) -> float:
        """The last moment for the reward of a decision that was made at this time."""
        due = made + self.wait
        return max(due, self._grace_until) if made < self._resumed_at else due

    def overdue_before(self, horizon: float) -> float:
        """Every decision made before the returned time was due before `horizon`."""
        return horizon - self.wait if horizon > self._grace_until else -math.inf

    def hear(self, agent: str, unsent_age: float | None, now: float) -> bool:
        """Note the age of the oldest thing that an agent has yet to send. None says goodbye.
        Returns whether that has changed `agents`."""
        count = len(self._reports)
        if unsent_age is None:
            self._reports.pop(agent, None)
        else:
            self._reports[agent] = _Report(now, now - unsent_age)
        return len(self._reports) != count

    def note_arrival(self, made: float, now: float) -> None:
        """If a decision comes from an agent that had been given up, other agents may be back soon
        too, with its reward."""
        if now - made > self._patience:
            self._reports[_UNKNOWN_AGENTS] = _Report(now, made)

    def notice_stall(self, now: float) -> None:
        """Call this regularly, once the server answers. The first call ends the outage of a
        restart, and a server that was suspended is treated in the same way."""
        if self._resumed_at == -math.inf or now - self._alive_at > self._stall:
            self._resume(now)
        self._alive_at = now

    def horizon(self, now: float) -> float:
        """The time before which every reward has arrived, as far as the server can know."""
        self.notice_stall(now)
        since = now - self._patience
        self._reports = {a: last for a, last in self._reports.items() if last.heard_at > since}
        return min([now, *(report.sent_until for report in self._reports.values())])

    def _resume(self, now: float) -> None:
        """Give callers as long to send their rewards again as the server was away."""
        away = min(now - self._alive_at, self.wait, _MOST_PATIENCE)
        self._grace_until = max(self._grace_until, now + away)
        self._resumed_at = self._alive_at = now
        self._reports = {a: _Report(now, report.sent_until) for a, report in self._reports.items()}
