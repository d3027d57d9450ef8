"""Inspecting an environment for its API, agents and spaces, and opening copies of it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

import gymnasium
from gymnasium.spaces import Discrete

from paceline.data.model_spec import SOLE_AGENT, ModelSpec
from paceline.data.seeds import Stream, derive_seed
from paceline.data.spaces.candidates import has_sequence
from paceline.data.spaces.fit import actions_differ, observations_differ
from paceline.data.spaces.tree import Space
from paceline.envs.api import unknown_api
from paceline.envs.compiled_batch import CompiledEnvs, steps_without_python
from paceline.envs.global_random import GlobalStreams, callers_state_kept
from paceline.envs.gym_driver import GymDriver
from paceline.envs.pettingzoo_drivers import GlobalState, ParallelDriver, TurnDriver
from paceline.envs.rows import Envs, Heartbeat
from paceline.envs.running_statistics import running_normalizers
from paceline.envs.scalar import ScalarEnvs
from paceline.envs.source import EnvSource
from paceline.envs.vector import VectorEnvs
from paceline.errors import EnvError


class Kind(Enum):
    """The API that an environment has."""

    SCALAR = "scalar"
    VECTOR = "vector"
    PARALLEL = "parallel"
    TURNS = "turns"

    @property
    def many_agents(self) -> bool:
        return self in (Kind.PARALLEL, Kind.TURNS)


@dataclass(frozen=True)
class Task:
    """An environment's kind and spaces, and the way to open copies of it in any process."""

    source: EnvSource
    kind: Kind
    spaces: dict[str, tuple[Space, Space]]  # each agent's observation space and action space
    seed: int = 0  # seeds the global random generators while copies are made
    fixed_copies: int | None = None  # `num_envs`, if the user's factory makes a vector environment
    global_state: GlobalState | None = None  # the input of a central critic, if one is needed
    compiled: bool = False  # whether the first copy steps without Python
    normalizers: tuple[str, ...] = ()  # the names of its wrappers that keep running statistics
    # The inspected environment, if it is kept to become copy 0. It is left out of pickles.
    _kept: list[Any] = field(default_factory=list, compare=False)

    @classmethod
    def inspect(
        cls,
        source: EnvSource,
        seed: int = 0,
        *,
        vector: bool = False,
        needs_state: bool = False,
        keep: bool = False,
    ) -> "Task":
        """Make the environment once, and read its spaces.

        `vector` prefers a registered vector entry point. `needs_state` is for a central critic.
        `keep` leaves the environment open, for `open` to use as copy 0 or `release` to close.
        """
        registered_vector = source.has_vector_entry(only=not vector)
        with callers_state_kept(), _streams(seed, 0):
            env = source.make_vector(1) if registered_vector else source.make()
            kind = _kind_of(env, source.name)
            with ExitStack() as cleanup:
                cleanup.callback(source.close, env)
                task = cls(
                    source,
                    kind,
                    _spaces_of(env, kind, source),
                    seed,
                    env.num_envs if kind is Kind.VECTOR and not registered_vector else None,
                    GlobalState(env) if needs_state and kind.many_agents else None,
                    steps_without_python(env),
                    running_normalizers(env),
                )
                if keep and not registered_vector:
                    task._kept.append(env)
                    cleanup.pop_all()
        return task

    def open(self, specs: dict[str, ModelSpec], copies: range, heartbeat: Heartbeat) -> Envs:
        """Make the copies with these numbers. Use them only within `callers_state_kept`."""
        envs, streams = [], []
        with ExitStack() as cleanup:
            for copy in copies[:1] if self.kind is Kind.VECTOR else copies:
                streams.append(_streams(self.seed, copy))
                if is_kept := bool(self._kept and not copy):
                    envs.append(self._kept.pop())
                else:
                    with streams[-1]:
                        envs.append(self._make(copy, len(copies)))
                cleanup.callback(self.source.close, envs[-1])
                if not is_kept:
                    self._check_spaces(envs[-1], copy)
                # The first heartbeat ends an actor's start-up, so it must come after any compiling.
                if not self.compiled:
                    heartbeat(0)
            opened = self._envs_class(envs, streams)(envs, self.source, specs, copies, heartbeat)
            cleanup.pop_all()
        return opened

    def release(self) -> None:
        while self._kept:
            with callers_state_kept():
                self.source.close(self._kept.pop())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": []}

    def _envs_class(self, envs: list[Any], streams: list[GlobalStreams]) -> Callable[..., Envs]:
        if self.kind is Kind.VECTOR:
            return VectorEnvs
        if all(map(steps_without_python, envs)):
            return CompiledEnvs
        if self.kind is Kind.SCALAR:
            return partial(ScalarEnvs, streams=streams, make_driver=GymDriver)
        driver = ParallelDriver if self.kind is Kind.PARALLEL else TurnDriver
        return partial(ScalarEnvs, streams=streams, make_driver=partial(driver, self.global_state))

    def _make(self, copy: int, count: int) -> Any:
        if self.kind is Kind.VECTOR and not self.fixed_copies:
            return self.source.make_vector(count)
        try:
            return self.source.make(copy // (self.fixed_copies or 1))
        except Exception as error:
            error.add_note(
                f"{self.source.name} was made once before. If it cannot be again, set num_envs=1."
            )
            raise

    def _check_spaces(self, env: Any, copy: int) -> None:
        spaces = _spaces_of(env, self.kind, self.source)
        for agent in self.spaces | spaces:
            first, new = self.spaces.get(agent), spaces.get(agent)
            reason: str | None = f"only one has the agent {agent!r}"
            if first and new:
                reason = observations_differ(first[0], new[0]) or actions_differ(first[1], new[1])
            if reason:
                raise EnvError(
                    f"Copy {copy} of {self.source.name} has the spaces {new}, and the first had "
                    f"{first}: {reason}. Give all copies the same."
                )


def _streams(seed: int, copy: int) -> GlobalStreams:
    return GlobalStreams(derive_seed(seed, Stream.GLOBAL_GENERATORS, copy))


def _kind_of(env: Any, name: str) -> Kind:
    if hasattr(env, "num_envs") and hasattr(env, "single_action_space"):
        return Kind.VECTOR
    if isinstance(env, gymnasium.Env):
        return Kind.SCALAR
    if pettingzoo := sys.modules.get("pettingzoo"):
        if isinstance(env, pettingzoo.ParallelEnv):
            return Kind.PARALLEL
        if isinstance(env, pettingzoo.AECEnv):
            return Kind.TURNS
    raise unknown_api(env, name)


def _spaces_of(env: Any, kind: Kind, source: EnvSource) -> dict[str, tuple[Space, Space]]:
    spaces = _declared_spaces(env, kind, source.name)
    for agent, (observations, actions) in spaces.items():
        if has_sequence(observations) and isinstance(actions, Discrete):
            rows = max(int(actions.n), source.least_rows)
            spaces[agent] = observations, Discrete(rows, start=actions.start, dtype=actions.dtype)
    return spaces


def _declared_spaces(env: Any, kind: Kind, name: str) -> dict[str, tuple[Space, Space]]:
    try:
        if kind is Kind.SCALAR:
            return {SOLE_AGENT: (env.observation_space, env.action_space)}
        if kind is Kind.VECTOR:
            return {SOLE_AGENT: (env.single_observation_space, env.single_action_space)}
        return {
            str(a): (env.observation_space(a), env.action_space(a)) for a in env.possible_agents
        }
    except (AttributeError, TypeError) as error:
        wanted = "observation_space and action_space"
        if kind.many_agents:
            wanted = f"possible_agents, and the methods {wanted} of an agent"
        raise EnvError(f"{name} must have {wanted}: {error}.") from None
