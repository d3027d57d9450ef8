"""The inside of a learner process, one of a group."""

import threading
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paceline.blueprint import Blueprint
from paceline.collectors.base import Collector
from paceline.collectors.pool import POLL_SECONDS
from paceline.collectors.service import unpickle
from paceline.config import Options
from paceline.engines import make_engine
from paceline.envs import Pulse
from paceline.experience import Experience
from paceline.learning.algorithms import Algorithm
from paceline.learning.learner import Learner
from paceline.learning.parallel.learner import ShardLearner
from paceline.learning.parallel.peers import Peers, Venue
from paceline.runs.progress import Row
from paceline.training.group.assignment import Assignment, Report
from paceline.training.state import RunState


class MemberState(RunState):
    def __init__(
        self, blueprints: dict[str, Blueprint], algorithm: Algorithm, options: Options, peers: Peers
    ) -> None:
        self._peers = peers
        super().__init__(blueprints, algorithm, options, depth=options.max_lag + 1)

    def checksum(self) -> int:
        arrays = (array for own in self.weights().values() for array in own.arrays().values())
        return zlib.crc32(b"".join(array.tobytes() for array in arrays))

    def _new_learner(self, blueprint: Blueprint, seed: int) -> Learner:
        engine = make_engine(blueprint, self.options, self.algorithm, seed)
        return ShardLearner(blueprint, self.algorithm, self.options, engine, seed, self._peers)


class Member:
    """The trainer's orders are calls: `invite`, `join`, then `collect` and `learn` in turn."""

    def __init__(self, assignment: Assignment, pulse: Pulse) -> None:
        self._assignment, self._pulse = assignment, pulse
        plan, options = assignment.placement.plan, assignment.placement.options
        if assignment.algorithm_source:
            assignment.algorithm_source.import_module()
        self._peers = Peers(assignment.rank, options.learners, options.device)
        algorithm = unpickle(assignment.algorithm)
        self._state = MemberState(plan.blueprints, algorithm, options, self._peers)
        self._state.restore(assignment.checkpoint)
        self._collector: Collector | None = None
        self._warnings: list[str] = []
        self._stepping = False
        self._closed = threading.Event()

    def answer(self, order: Callable[["Member"], Any]) -> Any:
        return order(self)

    def invite(self) -> Venue | bool:
        """Learner 0 says where to meet, and the others that they are ready to."""
        if self._peers.rank:
            return True
        return self._peers.invite(self._assignment.placement.own_address())

    def join(self, venue: Venue) -> bool:
        assignment, state = self._assignment, self._state
        self._peers.join(venue)
        if not state.options.actors:  # so that no step has to wait for kernels to load
            assignment.placement.plan.warm_deciders(state.requests[0])
        self._pulse(0)
        self._collector = assignment.placement.open_actors(
            state, self._warnings.append, assignment.rank, assignment.restarts, self._pulse
        )
        for weights in state.requests:
            self._collector.request(weights)
        threading.Thread(target=self._show_life, daemon=True).start()
        return True

    def collect(self) -> Experience:
        """Wait for this learner's shard, and keep its rollouts here."""
        assert self._collector is not None
        self._stepping = not self._state.options.actors
        self._shard = self._collector.receive()
        self._stepping = False
        notices = self._warnings + self._shard.notices
        self._warnings.clear()
        return replace(self._shard, rollouts={}, notices=notices)

    def learn(self, last_row: Row | None, steps: int) -> Report:
        """Update from the shards, which hold this many environment steps between them."""
        assert self._collector is not None
        state, peers = self._state, self._peers
        if last_row:
            state.after_update(last_row)
        lessons, checksum = state.learn(self._shard), state.checksum()
        learners = None if peers.rank else {n: own.state() for n, own in state.learners.items()}
        if len(set(peers.gather(checksum))) > 1:
            for name, saved in (peers.gather(learners)[0] or {}).items():
                state.learners[name].restore(saved)
        state.counters.steps += steps
        if state.counters.steps < state.options.steps:
            self._collector.request(state.weights())
        return Report(lessons, checksum, learners)

    def close(self) -> None:
        self._closed.set()
        if self._collector:
            self._collector.close()
        self._state.close()
        self._peers.close()

    def _show_life(self) -> None:
        """A learner may wait long for its actors or its peers. But while it steps environments
        itself, their steps are its signs of life, so that one that hangs is noticed."""
        while not self._closed.wait(POLL_SECONDS):
            if not self._stepping:
                self._pulse(0)
