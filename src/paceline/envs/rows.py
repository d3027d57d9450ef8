"""The interface between environments and actors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.steps import StepTable
from paceline.envs.calls import EnvCall
from paceline.envs.infos import InfoRecorder
from paceline.envs.source import EnvSource

Actions = dict[str, NDArray[np.float32]]  # flat, by policy
Episode = dict[str, Any]  # how to replay an open one
# A sign of life, with the number of environment steps since the last one.
Heartbeat = Callable[[int], None]


def no_heartbeat(steps: int) -> None:
    """The Heartbeat of environments that nobody watches."""


class Rows:
    """What the environments show one policy right now. Row `copy * agents + i` is agent i."""

    def __init__(self, spec: ModelSpec, copies: int, info_sums: Sequence[str]) -> None:
        count = copies * len(spec.agents)
        self.spec = spec
        # Before a step. The actor fills in the actions, and keeps up the recurrent state.
        self.steps = StepTable(spec, count)
        self.acting = np.zeros(count, bool)
        self.raw: list[Any] = [None] * count  # the observations as they came, for players
        # After a step: what came of each row's latest action. The actor clears what it has read.
        self.rewards = np.zeros(count)
        self.terminated = np.zeros(count, bool)
        self.truncated = np.zeros(count, bool)
        self.finals = StepTable(spec, count)  # what followed a truncated episode's last action
        self.infos = InfoRecorder(info_sums, count)

    def of_copy(self, copy: int) -> slice:
        agents = len(self.spec.agents)
        return slice(copy * agents, (copy + 1) * agents)


class Envs(ABC):
    """Some copies of an environment. Each starts a new episode as soon as one ends."""

    why_anew = "Exact resuming needs a deterministic scalar environment."  # if `start` could not

    def __init__(
        self,
        source: EnvSource,
        specs: dict[str, ModelSpec],
        copies: range,
        heartbeat: Heartbeat,
    ) -> None:
        self.source = source
        self.copies = copies
        self.rows = {
            name: Rows(spec, len(copies), source.info_sums) for name, spec in specs.items()
        }
        self.notices: list[str] = []  # for the user; the actor takes them
        self._heartbeat = heartbeat

    @abstractmethod
    def step(self) -> int:
        """Take the actions of the `acting` rows, and say how many environment steps that made."""

    @abstractmethod
    def allow(self, episodes: Sequence[int]) -> None:
        """Let each copy play this many episodes and then wait."""

    @abstractmethod
    def open_episodes(self, taken: Actions) -> list[Episode | None]:
        """What `start` needs to bring each copy back to where it is now, given the actions
        `taken` since the last call, as [step, row, ...]."""

    @abstractmethod
    def start(
        self, seeds: Sequence[int], episodes: Sequence[Episode | None], calls: Sequence[EnvCall]
    ) -> list[int]:
        """Replay each copy's open episode, and the `calls` so far, each at its own moment.
        Returns the copies that begin a new episode instead, from their `seeds`."""

    @abstractmethod
    def call(self, call: EnvCall) -> list[Any]:
        """What `call.make` gives for each copy."""

    @abstractmethod
    def first_env(self) -> Any:
        """The object that the first copy lives in."""

    @abstractmethod
    def close(self) -> None: ...

    def raw_observation(self, policy: str, row: int) -> Any:
        return self.rows[policy].raw[row]

    def at_start(self) -> NDArray[np.bool_]:
        """Of many agents: whether each copy's episode has yet to take a step."""
        raise NotImplementedError

    @property
    def playing(self) -> bool:
        return any(rows.acting.any() for rows in self.rows.values())

    def place(self, copy: int) -> str:
        return f"{self.source.name} (copy {self.copies[copy]})"
