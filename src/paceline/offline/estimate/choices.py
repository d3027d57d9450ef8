"""What a player would have done in a log's rows, as flat actions like the log's own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from paceline.acting.players import OpenPlayer
from paceline.acting.policy_file import PolicyFile
from paceline.data.spaces.candidates import count_rows
from paceline.data.spaces.columns import UNKNOWN, Categories, Columns, is_observed
from paceline.data.steps import Flags, Records, StepTable
from paceline.engines.base import Floats
from paceline.errors import EnvError, OptionError
from paceline.logs import Log
from paceline.logs.conversion import converted, misfit
from paceline.offline.estimate.features import Doubles
from paceline.runtime.imports import has_parameter

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 16_384, 1 << 24
_ROUNDING = 1e-4  # flat actions span -1 to 1, and two that differ by less than this are the same


class Chooser(ABC):
    """A player that is asked about a log's rows."""

    remembers = False  # whether its choice may depend on the earlier steps of an episode

    def __init__(self, log: Log) -> None:
        self.log, self.layout = log, log.spec.actions

    @abstractmethod
    def draw(self, steps: Records) -> Floats:
        """One action for each step, as [steps, width]. A choice that the log's action space has
        no label for is UNKNOWN."""

    def draws_at_random(self, steps: Records) -> bool:
        """Whether it answers differently when it is asked about the same steps twice."""
        return not same_actions(self.draw(steps), self.draw(steps)).all()

    def _flattened(self, values: Doubles, masks: Flags) -> Floats:
        """Flat actions from values [steps, width] in the action space's own units."""
        actions, valid = np.empty(values.shape, np.float32), np.isfinite(values)
        for part in self.layout.parts:
            centre, spread, low, high = part.mapping
            own, space = values[:, part.columns], part.leaf.space
            if not part.is_box:
                unknown = (own == UNKNOWN) & isinstance(space, Categories)
                valid[:, part.columns] &= (own == np.clip(np.rint(own), low, high)) | unknown
            elif not is_observed(space):  # The mere range of a log limits no real action.
                own = np.clip(np.rint(own) if part.whole_numbers else own, low, high)
            actions[:, part.columns] = (own - centre) / np.where(spread, spread, 1)
        if not valid.all():
            raise EnvError(f"The player chose {values[~valid][0]:g}, outside {self.layout.space}.")
        known = (actions[:, : len(self.layout.branches)] != UNKNOWN).all(axis=1)
        if not self.layout.legal(actions[known], masks[known]).all():
            raise EnvError(
                "The player chose an action that the log's mask forbids. A function gets the mask "
                "if it has a parameter `mask`."
            )
        return actions


class UniformChooser(Chooser):
    def __init__(self, log: Log, random: np.random.Generator) -> None:
        super().__init__(log)
        self._random = random

    def draw(self, steps: Records) -> Floats:
        return self.layout.executed(self.layout.sample_uniformly(steps["masks"], self._random))

    def chances(self, steps: Records) -> Doubles:
        """The probability of any one action in each step, or its density in the log's units."""
        branches = np.split(steps["masks"], self.layout.branches.cumsum(), axis=1)[:-1]
        choices = np.prod([legal.sum(axis=1, dtype=float) for legal in branches], axis=0)
        volume = np.prod([np.prod(2 * p.mapping[1]) for p in self.layout.parts if p.is_box])
        return np.asarray(np.ones(len(steps)) / choices / volume)


class _FunctionChooser(Chooser):
    def __init__(self, log: Log, function: Callable[..., Any]) -> None:
        super().__init__(log)
        self._function, self._takes_mask = function, has_parameter(function, "mask")
        self.remembers = hasattr(function, "reset")

    def draw(self, steps: Records) -> Floats:
        function: Any = self._function
        values, masks = np.empty((len(steps), self.layout.width)), np.array(steps["masks"])
        has_candidates = bool(self.log.spec.observations.candidates)
        for row, obs in enumerate(self.log.observations(steps)):
            if self.remembers:  # Each row is a decision of its own.
                function.reset()
            if self._takes_mask:
                action = function(
                    obs, mask=masks[row, : count_rows(obs) if has_candidates else None]
                )
            else:
                action = function(obs)
            try:
                for part in self.layout.parts:
                    values[row, part.columns] = part.leaf.read(action)
            except (LookupError, TypeError, ValueError):
                self.layout.encode(action)  # raises, with the reason
                raise
        return self._flattened(values, steps["masks"])


class _PolicyChooser(Chooser):
    def __init__(
        self, log: Log, file: PolicyFile, deterministic: bool, random: np.random.Generator
    ) -> None:
        super().__init__(log)
        sampler = file.policy_of(None).make_sampler()
        if sampler.spec.scores_rows and log.spec.scores_rows:
            sampler = sampler.for_spec(sampler.spec.with_rows(self.layout.logits))
        if how := misfit(log.spec, sampler.spec):
            raise OptionError(
                f"The policy takes {sampler.spec.observations.space} and gives "
                f"{sampler.spec.actions.space}, but {log.name} has {log.observation_space} and "
                f"{log.action_space}: {how}."
            )
        self._sampler, self._deterministic, self._random = sampler, deterministic, random
        self.remembers = bool(sampler.spec.rnn_size)

    def draw(self, steps: Records) -> Floats:
        spec, values = self._sampler.spec, np.empty((len(steps), self.layout.width))
        for rows in chunks(steps):
            table = StepTable(spec, count := len(steps[rows]))
            table.records[:] = converted(steps[rows], self.log.spec, spec)
            streams = self._random.integers(0, 2**64, count, np.uint64)
            self._sampler.sample(table, np.ones(count, bool), streams, self._deterministic)
            for own, logged in zip(spec.actions.parts, self.layout.parts, strict=True):
                chosen: Any = own.decode_batch(table.actions)
                space = logged.leaf.space
                if isinstance(space, Columns) and isinstance(own.leaf.space, Columns):
                    chosen = dict(zip(own.leaf.space.names, chosen.T, strict=True))
                if isinstance(space, Columns | Categories):
                    chosen = space.numbers(chosen)
                values[rows, logged.columns] = np.reshape(chosen, (count, -1))
        return self._flattened(values, steps["masks"])


def open_chooser(
    player: OpenPlayer, log: Log, deterministic: bool, random: np.random.Generator
) -> Chooser:
    if isinstance(player, PolicyFile):
        return _PolicyChooser(log, player, deterministic, random)
    return _FunctionChooser(log, player) if callable(player) else UniformChooser(log, random)


def chunks(steps: Records) -> Iterator[slice]:
    """Slices of the steps, each small enough to work on at once."""
    size = min(_ROWS_AT_ONCE, math.ceil(_BYTES_AT_ONCE / steps.itemsize))
    return (slice(first, first + size) for first in range(0, len(steps), size))


def same_actions(first: Floats, second: Floats) -> Flags:
    """For each row of two arrays of flat actions, whether they are the same."""
    return np.asarray((np.abs(first - second) <= _ROUNDING).all(axis=1))
