"""What one look at an environment tells: its kind, its agents and their spaces."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import gymnasium

from paceline.data.model_spec import SOLE_AGENT, ModelSpec
from paceline.data.seeds import Stream, derive_seed
from paceline.data.spaces.fit import actions_differ, observations_differ
from paceline.data.spaces.tree import Space
from paceline.envs.api import unknown_api
from paceline.envs.compiled_batch import CompiledEnvs, is_bare
from paceline.envs.driver import Driver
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


_DRIVERS: dict[Kind, type[Driver]] = {
    Kind.SCALAR: GymDriver,
    Kind.PARALLEL: ParallelDriver,
    Kind.TURNS: TurnDriver,
}


@dataclass(frozen=True)
class Task:
    """An environment's kind and spaces, and the way to open copies of it in any process."""

    source: EnvSource
    kind: Kind
    spaces: dict[str, tuple[Space, Space]]  # each agent's observations and actions
    seed: int = 0  # of the global generators while copies are made
    fixed_copies: int | None = None  # in the vector environment that the user's function makes
    global_state: GlobalState | None = None
    compiled: bool = False  # whether the first copy steps without Python
    normalizers: tuple[str, ...] = ()  # its wrappers that keep running statistics
    # The environment that was inspected, if it is kept to be copy 0. It never travels.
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
        """To `keep` the environment is for one that may be opened only once: `open` then uses it,
        or `release` closes it. `vector` asks for a registered vector form, if there is one."""
        registered_vector = source.has_vector_entry(only=not vector)
        with callers_state_kept(), _streams(seed, 0):
            env = source.make_vector(1) if registered_vector else source.make()
            kind = _kind_of(env, source.name)
            with ExitStack() as cleanup:
                cleanup.callback(source.close, env)
                task = cls(
                    source,
                    kind,
                    _spaces_of(env, kind, source.name),
                    seed,
                    env.num_envs if kind is Kind.VECTOR and not registered_vector else None,
                    GlobalState(env) if needs_state and kind.many_agents else None,
                    is_bare(env),
                    running_normalizers(env),
                )
                if keep and not registered_vector:
                    task._kept.append(env)
                    cleanup.pop_all()
        return task

    def open(self, specs: dict[str, ModelSpec], copies: range, heartbeat: Heartbeat) -> Envs:
        """Make the copies with these numbers. Use them only within `callers_state_kept`."""
        source, is_vector = self.source, self.kind is Kind.VECTOR
        made: list[tuple[Any, GlobalStreams]] = []
        with ExitStack() as cleanup:
            for copy in copies[:1] if is_vector else copies:
                with (streams := _streams(self.seed, copy)):
                    made.append((env := self._make(copy, len(copies)), streams))
                cleanup.callback(source.close, env)
                self._check_spaces(env, copy)
                if not self.compiled:  # compiling is still to come, and counts as starting
                    heartbeat(0)
            envs = [env for env, _ in made]
            opened: Envs
            if all(map(is_bare, envs)):
                opened = CompiledEnvs(envs, source, specs, copies, heartbeat)
            elif is_vector:
                opened = VectorEnvs(envs[0], source, specs, copies, heartbeat)
            else:
                driver, state = _DRIVERS[self.kind], self.global_state
                opened = ScalarEnvs(driver, made, source, specs, copies, heartbeat, state)
            cleanup.pop_all()
        return opened

    def release(self) -> None:
        while self._kept:
            with callers_state_kept():
                self.source.close(self._kept.pop())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": []}

    def _make(self, copy: int, count: int) -> Any:
        if self._kept and not copy:
            return self._kept.pop()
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
        theirs = _spaces_of(env, self.kind, self.source.name)
        for agent in {**self.spaces, **theirs}:
            mine, other = self.spaces.get(agent), theirs.get(agent)
            how = f"only one has the agent {agent!r}"
            if mine and other:
                how = (
                    observations_differ(mine[0], other[0])
                    or actions_differ(mine[1], other[1])
                    or ""
                )
            if how:
                raise EnvError(
                    f"Copy {copy} of {self.source.name} has the spaces {other}, and the first had "
                    f"{mine}: {how}. Give all copies the same."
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


def _spaces_of(env: Any, kind: Kind, name: str) -> dict[str, tuple[Space, Space]]:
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
