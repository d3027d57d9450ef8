"""Giving each episode of an evaluation its own luck, without passing a seed to every `reset`.

Gymnasium seeds only the first episode, so an environment may take a seed as the sign to start over,
and go back to the first of a list of cases.

The generators therefore restart in place, from the episode's seed. Only the draws that a `reset`
makes from `np_random` go on from the previous reset, which no player can disturb. So where all
chance lies in `reset`, the episodes are those of a plain Gymnasium loop.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from paceline.data.seeds import Stream, derive_seed
from paceline.envs.api import unwrapped

Generator = np.random.Generator | np.random.RandomState | random.Random


class ResetStream:
    """The numbers that an environment's resets draw from `np_random`, apart from its steps'."""

    def __init__(self, env: Any) -> None:
        """Call it after the first reset."""
        self._env = unwrapped(env)
        self._bits = self._current_bits()
        self._state = self._bits and self._bits.state

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Within the block, `np_random` goes on from where the previous reset left it."""
        bits = self._current_bits()
        if bits is None or bits is not self._bits:  # the environment makes its own generators
            yield
            return
        for_steps, bits.state = bits.state, self._state
        yield
        self._state, bits.state = bits.state, for_steps

    def _current_bits(self) -> Any:
        return getattr(getattr(self._env, "np_random", None), "bit_generator", None)


def generators_of(env: Any) -> list[Generator]:
    """The random generators that an environment, its wrappers and their parts hold."""
    inner = generators_of(env.env) if isinstance(env, gymnasium.Wrapper) else []
    return list(dict.fromkeys([*inner, *_generators_in(env, depth=2)]))


def restart_generators(env: Any, generators: Iterable[Generator], seed: int) -> None:
    """Seed `generators`, and give `np_random` the numbers that `reset(seed=seed)` would."""
    for number, generator in enumerate(generators):
        _seed(generator, derive_seed(seed, Stream.ENVIRONMENT, number))
    if isinstance(np_random := getattr(unwrapped(env), "np_random", None), Generator):
        _seed(np_random, seed)


def _generators_in(holder: object, depth: int) -> Iterator[Generator]:
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, Generator):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Generator):
            yield from (each for each in value if isinstance(each, Generator))
        elif depth and not isinstance(value, gymnasium.Env | ModuleType | type):
            yield from _generators_in(value, depth - 1)


def _seed(generator: Generator, seed: int) -> None:
    """In place, since other objects may hold the generator too."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)
