"""The part of stepping one copy of an environment that depends on its API."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from paceline.envs.rows import Rows
from paceline.spaces import MASK_KEY

Origin = dict[str, Any]  # how an episode began, as JSON values


class Seat:
    """One agent's row."""

    def __init__(self, policy: str, rows: Rows, row: int) -> None:
        self.policy, self.rows, self.row = policy, rows, row
        self.ask_for_mask: Callable[[], Any] | None = None
        # A memoryview sets one element in a fraction of the time that an array takes.
        self.rewards: Any = rows.rewards.data
        self._acting: Any = rows.acting.data
        self._observations = rows.blueprint.observations
        self._actions = rows.blueprint.actions

    def show(self, observation: Any, info: Any) -> None:
        """It is this agent's turn."""
        rows = self.rows
        self._observations.write(observation, rows.inputs, self.row)
        self._acting[self.row] = True
        if not self._actions.logits:
            return
        mask = observation.get(MASK_KEY) if self._observations.has_mask else None
        if mask is None and info:
            mask = info.get(MASK_KEY)
        if mask is None and self.ask_for_mask:
            mask = self.ask_for_mask()
        if mask is not None:
            self._actions.write_mask(mask, rows.masks[self.row])
            rows.masked = True
        elif rows.masked:
            rows.masks[self.row] = True

    def terminate(self) -> None:
        self.rows.terminated[self.row] = True

    def truncate(self, final_observation: Any) -> None:
        self.rows.truncated[self.row] = True
        self._observations.write(final_observation, self.rows.final, self.row)


class Driver(ABC):
    def __init__(self, env: Any, seats: dict[str, Seat], limit: int | None, state: Any) -> None:
        self.env = env
        self.origin: Origin = {}
        self.steps = 0  # of this episode
        self._seats = seats
        self._limit = limit or -1
        self._state = state

    @abstractmethod
    def begin(self, origin: Origin) -> None:
        """Start the episode that `origin` stands for. `{"seed": n}` is always one."""

    @abstractmethod
    def begin_next(self) -> None:
        """Start the episode that follows this one."""

    @abstractmethod
    def act(self, actions: dict[str, list[Any]]) -> Any:
        """Step the environment with each policy's actions, by row, and return what it gave."""

    @abstractmethod
    def read(self, outcome: Any) -> bool:
        """Write what `act` returned into the rows, and say whether the episode is over."""
