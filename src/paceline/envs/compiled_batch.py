"""Copies of a compiled environment, which step together in one kernel."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from paceline.data.model_spec import ModelSpec
from paceline.envs.calls import EnvCall
from paceline.envs.compiled.checks.places import add_place, describe_fault
from paceline.envs.compiled.env import CompiledEnv, CompiledFaultError
from paceline.envs.compiled.stepping import (
    CALLS,
    ENDLESS,
    ROW,
    Copies,
    OutOfSpaceError,
    show_copies,
    step_copies,
)
from paceline.envs.rows import Actions, Envs, Episode, Heartbeat, no_heartbeat
from paceline.envs.source import EnvSource

_NO_LIMIT = 2**62
_SECONDS_BETWEEN_BEATS = 0.05


def is_bare(env: Any) -> bool:
    """Whether it is a CompiledEnv whose steps run none of the user's Python."""
    *wrappers, base = _layers(env)
    return (
        isinstance(base, CompiledEnv)
        and not any(hasattr(layer, "action_masks") for layer in (*wrappers, base))
        and not any({"step", "reset"} & vars(layer).keys() for layer in (*wrappers, base))
        and (type(base).step, type(base).reset) == (CompiledEnv.step, CompiledEnv.reset)
    )


class CompiledEnvs(Envs):
    """Environments that are `is_bare`. Each still holds its own state, params and generator."""

    why_anew = "Their state in the checkpoint has other fields than it has now, or is missing."

    def __init__(
        self,
        envs: Sequence[Any],
        source: EnvSource,
        specs: dict[str, ModelSpec],
        copies: range,
        heartbeat: Heartbeat,
    ) -> None:
        super().__init__(source, specs, copies, heartbeat)
        self._envs, self._bases = envs, [env.unwrapped for env in envs]
        (self._rows,) = (rows,) = self.rows.values()
        (action,), (observation,) = rows.spec.actions.parts, rows.spec.observations.parts
        count, empty = len(copies), np.zeros(0, np.int64)
        self.arrays = Copies(
            programs=np.zeros(count, np.int64),
            frames=np.zeros(count, np.int64),
            limits=np.zeros(count, np.int64),
            steps=np.zeros(count, np.int64),
            episodes_left=np.full(count, ENDLESS),
            table=rows.steps.bytes,
            finals=rows.finals.bytes,
            offsets=rows.steps.offsets,
            acting=rows.acting,
            rewards=rows.rewards,
            terminated=rows.terminated,
            truncated=rows.truncated,
            mapping=action.mapping.astype(float),
            whole_numbers=action.whole_numbers,
            elements=empty if observation.elements is None else observation.elements,
            codes=empty if observation.codes is None else observation.codes,
            is_image=observation.is_image,
            actions=np.zeros(count * action.leaf.size),
            observation=np.zeros(observation.leaf.size),
            progress=np.zeros(2, np.int64),
        )
        self._link()
        self.step()  # of no copy yet, to load the kernel
        if source.info_sums:
            self.notices.append(f"{source.name} is compiled, so it has no info for info_sums.")
        self._closed = threading.Event()
        if heartbeat is not no_heartbeat:
            threading.Thread(target=self._beat, name="paceline-heartbeat", daemon=True).start()

    def step(self) -> int:
        return self.count(self.run(step_copies))

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Call a kernel that takes the `arrays` first, and word what the user's code raises."""
        try:
            return kernel(self.arrays[:], *arguments)
        except KeyboardInterrupt as interrupt:
            add_place(interrupt)
            raise
        except Exception as error:
            row, reason = self.arrays.progress[ROW], describe_fault(error)
            if isinstance(error, OutOfSpaceError):
                space = self._rows.spec.observations.space
                reason = f"The observation {self._machines[row].observation()} is outside {space}."
            raise CompiledFaultError(self.place(row), self.arrays.steps[row], reason) from None

    def count(self, steps: int) -> int:
        """Report the steps that a kernel has made."""
        if steps:
            self._heartbeat(steps)
        return steps

    def allow(self, episodes: Sequence[int]) -> None:
        self.arrays.episodes_left[:] = episodes
        self._rows.acting[:] = self.arrays.episodes_left > 0

    def open_episodes(self, taken: Actions) -> list[Episode | None]:
        return [
            {
                "fields": fields,
                "state": state.copy(),
                "random": machine.rng.bit_generator.state,
                "steps": steps,
            }
            for machine, (fields, state), steps in zip(
                self._machines, self._states, self.arrays.steps.tolist(), strict=True
            )
        ]

    def start(
        self, seeds: Sequence[int], episodes: Sequence[Episode | None], calls: Sequence[EnvCall]
    ) -> list[int]:
        for copy, env in enumerate(self._envs):
            with self._turn_of(copy):
                if calls:  # they always came after some reset
                    env.reset(seed=seeds[copy])
                for call in calls:
                    call.make(env)
                env.reset(seed=seeds[copy])
        self._link()
        anew = []
        for copy, (episode, (fields, state)) in enumerate(zip(episodes, self._states, strict=True)):
            if episode and episode.get("fields") == fields:
                state[:], self.arrays.steps[copy] = episode["state"], episode["steps"]
                self._machines[copy].rng.bit_generator.state = episode["random"]
            else:
                anew.append(copy)
        self.run(show_copies)
        self._rows.acting.fill(True)
        return anew

    def call(self, call: EnvCall) -> list[Any]:
        results = []
        try:
            for copy, env in enumerate(self._envs):
                with self._turn_of(copy):
                    results.append(call.make(env))
        finally:
            self._link()
        return results

    def first_env(self) -> Any:
        return self._envs[0]

    def close(self) -> None:
        self._closed.set()
        for env in self._envs:
            self.source.close(env)

    def raw_observation(self, policy: str, row: int) -> Any:
        return self._machines[row].observation()

    def _link(self) -> None:
        """Take up each copy's code, params and time limit as they are now."""
        machines = [base._ready_machine() for base in self._bases]
        self._machines = machines
        self.arrays.programs[:] = [machine.program for machine in machines]
        self.arrays.frames[:] = [machine.frame for machine in machines]
        self.arrays.limits[:] = [self._limit_of(env) for env in self._envs]
        self._states = [(str(m.state.dtype.descr), m.state_bytes) for m in machines]
        self._rows.steps.masked = any(machine.has_mask for machine in machines)

    def _limit_of(self, env: Any) -> int:
        *wrappers, base = _layers(env)
        limits: list[int | None] = [
            own._max_episode_steps for own in wrappers if isinstance(own, TimeLimit)
        ]
        limits += [base.max_episode_steps, self.source.max_episode_steps]
        return min(filter(None, limits), default=_NO_LIMIT)

    @contextmanager
    def _turn_of(self, copy: int) -> Iterator[None]:
        try:
            yield
        except CompiledFaultError as error:
            raise error.at(self.place(copy)) from None
        self._heartbeat(0)

    def _beat(self) -> None:
        """A kernel may run for longer than `actor_timeout`, as long as each of its steps ends."""
        calls = 0
        while not self._closed.wait(_SECONDS_BETWEEN_BEATS):
            if calls != (calls := self.arrays.progress[CALLS]):
                self._heartbeat(0)


def _layers(env: Any) -> list[Any]:
    """The wrappers that `gymnasium.make` adds by itself, then what is inside them."""
    is_own = type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker)
    return [env, *_layers(env.env)] if is_own else [env]
