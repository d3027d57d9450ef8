"""The part of stepping one copy of an environment that depends on its API."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from paceline.data.seeds import Stream, derive_seed
from paceline.data.spaces import MASK_KEY
from paceline.envs.api import read_numbers
from paceline.envs.global_random import GlobalStreams
from paceline.envs.rows import Rows

Origin = dict[str, Any]  # how an episode began, as JSON values


class AgentSlot:
    """One agent's row."""

    def __init__(self, policy: str, rows: Rows, row: int) -> None:
        self.policy, self.rows, self.row = policy, rows, row
        self.ask_for_mask: Callable[[], Any] | None = None
        # A memoryview sets one element in a fraction of the time that an array takes.
        self._rewards: Any = rows.rewards.data
        self._acting: Any = rows.acting.data
        self._has_mask = rows.spec.observations.has_mask
        self._sums = bool(rows.infos.sum_keys)
        self._takes_mask = bool(rows.spec.actions.logits)

    def show(self, observation: Any, info: Any, first: bool = False) -> None:
        """It is this agent's turn. The observation's own mask wins over any other."""
        if self._sums:
            self.rows.infos.add(self.row, None if first else info)
        mask = self._mask_beside(observation, info) if self._takes_mask else None
        self.rows.steps.write(self.row, observation, mask)
        self._acting[self.row], self.rows.raw[self.row] = True, observation

    def forget_sums(self) -> None:
        if self._sums:
            self.rows.infos.forget(self.row)

    def pay(self, reward: Any) -> None:
        try:
            self._rewards[self.row] = reward
        except TypeError:
            self._rewards[self.row] = read_numbers(reward, "the reward")[0]

    def terminate(self, info: Any) -> None:
        self.rows.terminated[self.row] = True
        self.rows.infos.finish(self.row, info)

    def truncate(self, final_observation: Any, info: Any) -> None:
        self.rows.infos.finish(self.row, info)
        self.rows.truncated[self.row] = True
        needed = self.rows.spec.reads_final_masks
        mask = self._mask_beside(final_observation, info) if needed else None
        self.rows.finals.write_final(self.row, final_observation, mask)

    def _mask_beside(self, observation: Any, info: Any) -> Any:
        if self._has_mask and _has_key(observation):
            return None
        mask = info.get(MASK_KEY) if info and isinstance(info, Mapping) else None
        return self.ask_for_mask() if mask is None and self.ask_for_mask else mask


def _has_key(observation: Any) -> bool:
    return isinstance(observation, Mapping) and MASK_KEY in observation


def read_flag(value: Any, name: str) -> bool:
    return value is True or (
        value is not False
        and value is not None
        and value is not np.False_
        and bool(read_numbers(value, name)[0])
    )


class Driver(ABC):
    """Steps one copy. An origin's "episode" counts its episodes; older checkpoints have none."""

    def __init__(
        self, env: Any, slots: dict[str, AgentSlot], limit: int | None, state: Any
    ) -> None:
        self.env = env
        self.streams: GlobalStreams | None = None  # while the environment may draw from them
        self.origin: Origin = {}
        self.steps = 0  # of this episode
        self.call_steps: list[int] = []  # the step of each EnvCall within this episode
        self._slots = slots
        self._limit = limit or -1
        self._state = state

    @abstractmethod
    def begin(self, origin: Origin) -> None:
        """Start the episode that `origin` stands for. `{"seed": n, "episode": 0}` is always one."""

    @abstractmethod
    def begin_next(self) -> None:
        """Start the episode that follows this one."""

    @abstractmethod
    def act(self, actions: dict[str, list[Any]]) -> Any:
        """Step the environment with each policy's actions, by row, and return what it gave."""

    @abstractmethod
    def read(self, outcome: Any) -> bool:
        """Write what `act` returned into the rows, and say whether the episode is over."""

    def _enter(self, origin: Origin) -> None:
        """Just before a reset. The global generators start anew, so that a replay can too."""
        self.origin, self.steps = origin, 0
        self.call_steps.clear()
        for slot in self._slots.values():
            slot.forget_sums()
        if self.streams:
            episode = origin.get("episode", 0)
            self.streams.reseed(derive_seed(origin["seed"], Stream.GLOBAL_GENERATORS, episode))
