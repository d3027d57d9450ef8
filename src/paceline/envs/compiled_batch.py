"""Copies of a compiled environment, which step together in one kernel."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from paceline.envs.api import layers_of
from paceline.envs.calls import EnvCall
from paceline.envs.compiled.checks.places import describe_fault
from paceline.envs.compiled.env import CompiledEnv, CompiledFaultError
from paceline.envs.compiled.observation import stretches
from paceline.envs.compiled.seeding import locate_state
from paceline.envs.compiled.stepping import (
    LOGGED,
    ROW,
    STEPS,
    Copies,
    OutOfSpaceError,
    show_copies,
    step_copies,
)
from paceline.envs.rows import Actions, Envs, Episode, no_heartbeat
from paceline.errors import EnvError

_NO_LIMIT = 2**62  # a number of steps or episodes that no run reaches
_SECONDS_BETWEEN_BEATS = 0.05
_ADDED_BY_MAKE = (TimeLimit, OrderEnforcing, PassiveEnvChecker)  # a kernel can skip these wrappers


def steps_without_python(env: Any) -> bool:
    """Whether `env` is a CompiledEnv whose steps run none of the user's Python code."""
    *wrappers, base = layers = layers_of(env)
    return (
        isinstance(base, CompiledEnv)
        and all(type(wrapper) in _ADDED_BY_MAKE for wrapper in wrappers)
        and not any(hasattr(layer, "action_masks") for layer in layers)
        and not any({"step", "reset"} & vars(layer).keys() for layer in layers)
        and (type(base).step, type(base).reset) == (CompiledEnv.step, CompiledEnv.reset)
    )


class CompiledEnvs(Envs):
    """Steps CompiledEnvs in a kernel. Each copy keeps its own state, params and generator."""

    why_anew = "Their state in the checkpoint has other fields than it has now, or is missing."

    def __post_init__(self) -> None:
        super().__post_init__()
        (self._rows,) = (rows,) = self.rows.values()
        (action,), layout, count = rows.spec.actions.parts, rows.spec.observations, len(self.copies)
        self._first = machine = self.envs[0].unwrapped._ready_machine()
        self._info_names = machine.logged_fields
        erased = layout.candidates if rows.spec.scores_rows else None
        self.arrays = Copies(
            programs=np.zeros(count, np.int64),
            frames=np.zeros(count, np.int64),
            limits=np.zeros(count, np.int64),
            steps=np.zeros(count, np.int64),
            episodes_left=np.full(count, _NO_LIMIT),
            seeding=np.zeros((0, 4), np.int64),
            table=rows.steps.bytes,
            finals=rows.finals.bytes,
            offsets=rows.steps.offsets,
            acting=rows.acting,
            rewards=rows.rewards,
            terminated=rows.terminated,
            truncated=rows.truncated,
            mapping=action.mapping.astype(float),
            whole_numbers=action.whole_numbers,
            stretches=stretches(machine.space, layout, rows.spec.actions.logits),
            candidates=(erased or (0, 0, 0))[:],
            info_sums=np.zeros((count, len(self._info_names))),
            info_log=np.zeros((0, 2 + 2 * len(self._info_names))),
            logs_every_info=self.source.step_infos,
            actions=np.zeros(count * action.leaf.size),
            observation=np.zeros(machine.size),
            progress=np.zeros(3, np.int64),
        )
        self._link()
        self.step()  # no copy is acting yet, so this only loads the kernel
        if self.source.info_sums and not self._info_names:
            self.notices.append(
                f"{self.source.name} has no info for info_sums. Name fields of its state in "
                "info_fields."
            )
        self._closed = threading.Event()
        if self.heartbeat is not no_heartbeat:
            threading.Thread(target=self._beat, name="paceline-heartbeat", daemon=True).start()

    def step(self) -> int:
        return self.count(self.run(step_copies))

    def run(self, kernel: Callable[..., Any], *arguments: Any, rounds: int = 1) -> Any:
        """Call `kernel(arrays, *arguments)`, which steps each copy at most `rounds` times. If the
        user's code raises, the error is raised again with the number of the copy and the step."""
        log, entries = self.arrays.info_log, rounds * len(self.copies)
        if self._info_names and len(log) < entries:
            self.arrays = self.arrays._replace(info_log=np.zeros((entries, log.shape[1])))
        self.arrays.progress[LOGGED] = 0
        try:
            result = kernel(self.arrays[:], *arguments)
        except (Exception, KeyboardInterrupt) as error:
            row, reason = self.arrays.progress[ROW], describe_fault(error)
            if isinstance(error, OutOfSpaceError):
                observation = self._machines[row].observation()
                reason = f"The observation {observation} is outside {self._first.space}."
            raise CompiledFaultError(self.place(row), self.arrays.steps[row], reason) from None
        if self._info_names:
            self._record_infos()
        return result

    def count(self, steps: int) -> int:
        """Report the steps that a kernel has made to the heartbeat, and return their number."""
        if steps:
            self.heartbeat(steps)
        return steps

    def allow(self, episodes: Sequence[int]) -> None:
        if self.source.seeds_episodes and not self.playing:
            self.run(show_copies, True)
        self.arrays.episodes_left[:] = episodes
        self._rows.acting[:] = self.arrays.episodes_left > 0

    def open_episodes(self, taken: Actions) -> list[Episode | None]:
        return [
            {
                "fields": machine.state_fields,
                "state": machine.state_bytes.copy(),
                "random": machine.rng.bit_generator.state,
                "steps": int(self.arrays.steps[copy]),
                "info_sums": dict(zip(self._info_names, sums, strict=True)),
            }
            for copy, (machine, sums) in enumerate(
                zip(self._machines, self.arrays.info_sums.tolist(), strict=True)
            )
        ]

    def start(
        self, seeds: Sequence[int], episodes: Sequence[Episode | None], calls: Sequence[EnvCall]
    ) -> list[int]:
        for copy, env in enumerate(self.envs):
            with self._using(copy):
                if calls:  # reset first: the calls were first made after a reset, and may need one
                    env.reset(seed=seeds[copy])
                for call in calls:
                    call.make(env)
                env.reset(seed=seeds[copy])
        self._link()
        if self.source.seeds_episodes:
            self._seed_episodes(seeds)
        restarted = []
        for copy, (episode, machine) in enumerate(zip(episodes, self._machines, strict=True)):
            if episode and episode.get("fields") == machine.state_fields:
                machine.state_bytes[:], self.arrays.steps[copy] = episode["state"], episode["steps"]
                machine.rng.bit_generator.state = episode["random"]
                sums = episode.get("info_sums", {})  # older checkpoints have none
                self.arrays.info_sums[copy] = [sums.get(name, 0) for name in self._info_names]
            else:
                restarted.append(copy)
        self.run(show_copies, False)
        self._rows.acting.fill(True)
        return restarted

    def call(self, call: EnvCall) -> list[Any]:
        try:
            return super().call(call)
        finally:
            self._link()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def raw_observation(self, policy: str, row: int) -> Any:
        return self._machines[row].observation()

    def _record_infos(self) -> None:
        """Pass what the last kernel has logged to the InfoRecorder."""
        infos, names, progress = self._rows.infos, self._info_names, self.arrays.progress
        for row, ended, *numbers in self.arrays.info_log[: progress[LOGGED]].tolist():
            if infos.sum_keys:  # the episode's earlier steps count as one
                infos.add(int(row), dict(zip(names, numbers[len(names) :], strict=True)))
            record = infos.finish if ended else infos.add
            record(int(row), dict(zip(names, numbers, strict=False)))

    def _seed_episodes(self, seeds: Sequence[int]) -> None:
        """After the first reset: let the kernels give each later episode its own luck."""
        generators = [machine.rng.bit_generator for machine in self._machines]
        self._for_resets = [np.random.PCG64(0) for _ in generators]  # kernels hold their addresses
        seeding = []
        for bits, for_resets, seed in zip(generators, self._for_resets, seeds, strict=True):
            for_resets.state = bits.state
            seeding.append((for_resets.ctypes.bit_generator.value, *locate_state(bits), seed))
        self.arrays = self.arrays._replace(seeding=np.array(seeding, np.int64))

    def _link(self) -> None:
        """Point the kernels' arrays at each copy's current code, params and time limit."""
        self._machines = machines = [env.unwrapped._ready_machine() for env in self.envs]
        for copy, machine in enumerate(machines):
            # The kernels do not check their indices, so every copy must fill the same memory.
            if machine.outputs != self._first.outputs:
                raise EnvError(
                    f"{self.place(copy)} has other spaces or info_fields than the first copy had. "
                    "Give all copies the same, with the keys in the same order, and keep them."
                )
        self.arrays.programs[:] = [machine.program for machine in machines]
        self.arrays.frames[:] = [machine.frame for machine in machines]
        self.arrays.limits[:] = [self._time_limit_of(env) for env in self.envs]
        self._rows.steps.masked = self._rows.spec.observations.has_mask or any(
            machine.has_mask for machine in machines
        )

    def _time_limit_of(self, env: Any) -> int:
        *wrappers, base = layers_of(env)
        limits = [base.max_episode_steps, self.source.max_episode_steps]
        limits += [layer._max_episode_steps for layer in wrappers if isinstance(layer, TimeLimit)]
        return min(filter(None, limits), default=_NO_LIMIT)

    def _beat(self) -> None:
        """Send heartbeats while steps are being made: a kernel may outlast `actor_timeout`."""
        reported = 0
        while not self._closed.wait(_SECONDS_BETWEEN_BEATS):
            if self.arrays.progress[STEPS] != reported:
                reported = self.arrays.progress[STEPS]
                self.heartbeat(0)
