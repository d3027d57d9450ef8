"""Copies of an environment that step one at a time, and whose open episodes can be replayed."""

import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.envs.calls import EnvCall
from paceline.envs.compiled.env import CompiledFaultError
from paceline.envs.driver import AgentSlot, Driver, Origin
from paceline.envs.global_random import GlobalStreams
from paceline.envs.rows import Actions, Envs, Episode, Heartbeat
from paceline.envs.source import EnvSource
from paceline.errors import EnvError

# An open episode's actions are kept, and sent with every rollout, up to this many steps.
LONGEST_REPLAY = 20_000
_ENDLESS = -1


class ScalarEnvs(Envs):
    """Separate environments, each with its Driver."""

    def __init__(
        self,
        driver: type[Driver],
        made: Sequence[tuple[Any, GlobalStreams]],
        source: EnvSource,
        specs: dict[str, ModelSpec],
        copies: range,
        heartbeat: Heartbeat,
        global_state: Any,
    ) -> None:
        super().__init__(source, specs, copies, heartbeat)
        self._drivers: list[Driver] = []
        for copy, (env, streams) in enumerate(made):
            slots = {
                agent: AgentSlot(policy, rows, rows.of_copy(copy).start + index)
                for policy, rows in self.rows.items()
                for index, agent in enumerate(rows.spec.agents)
            }
            self._drivers.append(driver(env, slots, source.max_episode_steps, global_state))
            self._drivers[-1].streams = streams
        # Until the first rollout has shown that they share nothing, copies step strictly in turn.
        self._watching = self._in_turn = True
        self._share_buffers = False
        self._episodes_left = [_ENDLESS] * len(copies)
        # The flat actions of each open episode, as [step, every agent's joined].
        self._widths = [len(own.agents) * own.actions.width for own in specs.values()]
        self._journals = [np.zeros((0, sum(self._widths)), np.float32) for _ in copies]
        self._first_movers: dict[int, list[NDArray[np.bool_]]] = {}  # of the copies that wait

    def step(self) -> int:
        native = {n: r.spec.actions.decode_each(r.steps.actions) for n, r in self.rows.items()}
        if self._in_turn:
            return self._step_in_turn(native)
        # Two passes, so that our code and the environment's do not evict each other from the
        # processor's caches at every copy.
        outcomes, left, heartbeat = [], self._episodes_left, self._heartbeat
        try:
            for copy, driver in enumerate(self._drivers):
                if left[copy]:
                    outcomes.append((copy, driver, driver.act(native)))
                    heartbeat(1)
            for copy, driver, outcome in outcomes:
                if driver.read(outcome):
                    self._next_episode(copy)
        except EnvError as error:
            raise self._placed(error, copy) from None
        return len(outcomes)

    def allow(self, episodes: Sequence[int]) -> None:
        self._episodes_left = list(episodes)
        for copy, count in enumerate(episodes):
            self._wake(copy)
            if not count:
                self._make_wait(copy)

    def open_episodes(self, taken: Actions) -> list[Episode | None]:
        if self._watching:
            self._stop_watching()
        parts = zip(taken.values(), self._widths, strict=True)
        recent = np.concatenate([own.reshape(-1, len(self.copies), n) for own, n in parts], axis=2)
        episodes: list[Episode | None] = []
        for copy, driver in enumerate(self._drivers):
            if driver.steps > LONGEST_REPLAY:
                episodes.append(None)
                continue
            known = np.concatenate([self._journals[copy], recent[:, copy]])
            self._journals[copy] = actions = known[len(known) - driver.steps :]
            checksum = self._checksum(copy)
            episode = {"origin": driver.origin, "actions": actions, "checksum": checksum}
            if self._calls_made:
                before = self._calls_made - len(driver.call_steps)
                episode |= {"calls_before": before, "call_steps": list(driver.call_steps)}
            episodes.append(episode)
        return episodes

    def start(
        self, seeds: Sequence[int], episodes: Sequence[Episode | None], calls: Sequence[EnvCall]
    ) -> list[int]:
        anew, self._calls_made = [], len(calls)
        for copy, episode in enumerate(episodes):
            arrived, first, due = False, {"seed": seeds[copy], "episode": 0}, deque(calls)
            with suppress(Exception):  # an environment that went another way may well object
                arrived = episode is not None and self._replay(copy, episode, due)
            if not arrived:
                self._catch_up(copy, first, due, len(due))
                anew.append(copy)
        for rows in self.rows.values():
            rows.infos.finished.clear()
            for outcome in (rows.rewards, rows.terminated, rows.truncated):
                outcome.fill(0)
        return anew

    def call(self, call: EnvCall) -> list[Any]:
        results = []
        for copy, driver in enumerate(self._drivers):
            with self._turn_of(copy):
                results.append(call.make(driver.env))
            self._heartbeat(0)
        self._calls_made += 1
        for driver in self._drivers:
            driver.call_steps.append(driver.steps)
        return results

    def at_start(self) -> NDArray[np.bool_]:
        return np.array([not driver.steps for driver in self._drivers])

    def first_env(self) -> Any:
        return self._drivers[0].env

    def close(self) -> None:
        for driver in self._drivers:
            self.source.close(driver.env)

    def _step_in_turn(self, native: dict[str, list[Any]]) -> int:
        outcomes = []
        for copy, driver in enumerate(self._drivers):
            if self._episodes_left[copy]:
                with self._turn_of(copy):
                    outcomes.append(driver.act(native))
                    self._heartbeat(1)
                    if driver.read(outcomes[-1]):
                        self._next_episode(copy)
        if self._watching and len(outcomes) > 1:
            self._share_buffers |= not _buffers(outcomes[0]).isdisjoint(_buffers(outcomes[1]))
        return len(outcomes)

    @contextmanager
    def _turn_of(self, copy: int) -> Iterator[None]:
        try:
            with self._drivers[copy].streams or nullcontext():
                yield
        except EnvError as error:
            raise self._placed(error, copy) from None

    def _stop_watching(self) -> None:
        """Each copy keeps its own state of only those global generators that are drawn from."""
        drawn: set[str] = set()
        for streams in (driver.streams for driver in self._drivers if driver.streams):
            with streams:
                drawn |= streams.drawn()
        for driver in self._drivers:
            if driver.streams and drawn:
                driver.streams.keep_only(drawn)
            else:
                driver.streams = None
        self._watching, self._in_turn = False, bool(drawn) or self._share_buffers

    def _begin(self, copy: int, origin: Origin) -> None:
        with self._turn_of(copy):
            self._drivers[copy].begin(origin)
        self._heartbeat(0)

    def _next_episode(self, copy: int) -> None:
        self._drivers[copy].begin_next()
        self._heartbeat(0)
        if self._episodes_left[copy] != _ENDLESS:
            self._episodes_left[copy] -= 1
            if not self._episodes_left[copy]:
                self._make_wait(copy)

    def _acting(self, copy: int) -> list[NDArray[np.bool_]]:
        return [rows.acting[rows.of_copy(copy)] for rows in self.rows.values()]

    def _make_wait(self, copy: int) -> None:
        self._first_movers[copy] = [acting.copy() for acting in self._acting(copy)]
        for acting in self._acting(copy):
            acting[:] = False

    def _wake(self, copy: int) -> None:
        if copy in self._first_movers:
            for acting, first in zip(self._acting(copy), self._first_movers.pop(copy), strict=True):
                acting[:] = first

    def _checksum(self, copy: int) -> int:
        """Of what the agents whose turn it is can see."""
        checksum = 0
        turns = self._first_movers.get(copy) or self._acting(copy)
        for rows, acting in zip(self.rows.values(), turns, strict=True):
            for part in (rows.steps.inputs.features, rows.steps.inputs.pixels):
                if part.size:
                    checksum = zlib.crc32(part[rows.of_copy(copy)][acting].tobytes(), checksum)
        return checksum

    def _catch_up(self, copy: int, origin: Origin, due: deque[EnvCall], count: int) -> None:
        """Begin an episode after `count` of the calls. They too always came after some reset."""
        if count:
            self._begin(copy, {"seed": origin["seed"], "episode": 0})
            with self._turn_of(copy):
                for _ in range(count):
                    due.popleft().make(self._drivers[copy].env)
        self._begin(copy, origin)

    def _replay(self, copy: int, episode: Episode, due: deque[EnvCall]) -> bool:
        driver, count = self._drivers[copy], len(episode["actions"])
        before, within = episode.get("calls_before", 0), episode.get("call_steps", [])
        self._catch_up(copy, episode["origin"], due, before)
        # Calls that the episode does not know of came after its last step.
        call_steps = deque([*within, *[count] * (len(due) - len(within))])
        for step in range(count + 1):
            while call_steps and call_steps[0] == step:
                with self._turn_of(copy):
                    due.popleft().make(driver.env)
                driver.call_steps.append(call_steps.popleft())
            if step == count:
                break
            entry = episode["actions"][step]
            native = {}
            parts = np.split(entry, np.cumsum(self._widths)[:-1])
            for (name, rows), part in zip(self.rows.items(), parts, strict=True):
                layout, own = rows.spec.actions, rows.of_copy(copy)
                actions = part.reshape(-1, layout.width)
                if not layout.legal(actions, rows.steps.masks[own])[rows.acting[own]].all():
                    return False
                native[name] = [None] * own.start + layout.decode_each(actions)
            with self._turn_of(copy):
                if self._drivers[copy].read(self._drivers[copy].act(native)):
                    return False
            self._heartbeat(0)
        self._journals[copy] = episode["actions"]
        return bool(self._checksum(copy) == episode["checksum"])

    def _placed(self, error: EnvError, copy: int) -> EnvError:
        if isinstance(error, CompiledFaultError):
            return error.at(self.place(copy))
        return EnvError(f"{self.place(copy)}, step {self._drivers[copy].steps}: {error}")


def _buffers(value: Any) -> set[int]:
    """The addresses of all in an outcome that a later step could write to."""
    found, pending = set[int](), [value]
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray):
            found.add(value.ctypes.data)
        # An info may hold itself, so each container is opened once.
        elif isinstance(value, dict | list | tuple) and value and id(value) not in found:
            found.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value[:8])
    return found
