"""The code that runs inside each of several learner processes."""

import threading
import time
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from paceline.acting.config import ActorStart
from paceline.algorithms import open_learners
from paceline.algorithms.base import Changes, Learner
from paceline.collectors.worker import POLL_SECONDS, unpickle
from paceline.data.checks import DataChecks
from paceline.data.experience import Experience
from paceline.data.sample_batch import SampleBatch
from paceline.data.weights import Weights
from paceline.distributed.placement import Placement
from paceline.engines.base import Metrics
from paceline.engines.interface import Engine
from paceline.envs import Heartbeat
from paceline.envs.calls import EnvCall
from paceline.options import CommonOptions
from paceline.runs.progress import Row
from paceline.runtime.imports import Reference

if TYPE_CHECKING:
    from paceline.distributed.peers import Rendezvous


@dataclass(frozen=True)
class LearnerStart:
    """All that one learner process needs in order to start."""

    rank: int
    placement: Placement  # its config, like `options`, has this learner's device
    options: CommonOptions
    algorithm: bytes  # pickled, since `algorithm_source` may have to be imported first
    algorithm_source: Reference | None
    states: dict[str, Any]  # the state of each policy's Learner
    actors: ActorStart


class UpdateResult(NamedTuple):
    """What one learner process reports after an update."""

    metrics: dict[str, Metrics]  # each policy's means over all shards
    checksum: int  # a checksum of the new weights
    states: dict[str, Any]  # each policy's new Learner state, which only learner 0 sends


class LearnerWorker:
    """One learner. LearnerPool calls `invite` and `join` first, then collects and updates."""

    def __init__(self, start: LearnerStart, heartbeat: Heartbeat) -> None:
        from paceline.distributed.peers import Peers  # the trainer itself needs no PyTorch
        from paceline.distributed.shards import ShardedEngine

        self._start, self._heartbeat, self._resources = start, heartbeat, ExitStack()
        config, options, keep = start.placement.config, start.options, self._resources.enter_context
        if start.algorithm_source:
            start.algorithm_source.load()
        self._algorithm = unpickle(start.algorithm)
        peers = Peers(start.rank, start.placement.options.learners, options.device)
        self._peers, self._engines = keep(closing(peers)), dict[str, ShardedEngine]()

        def shard(name: str, engine: Engine) -> Engine:
            return self._engines.setdefault(name, ShardedEngine(engine, peers))

        self._learners = keep(
            open_learners(config.specs, self._algorithm, options, config.seed, wrap=shard)
        )
        restore_all(self._learners, start.states)
        self._warnings: list[str] = []
        self._checks = {name: DataChecks(spec) for name, spec in config.specs.items()}
        self._is_updating = False

    def invite(self) -> "Rendezvous | bool":
        """Return the rendezvous on learner 0. The other learners return True once they are up."""
        if self._peers.rank:
            return True
        return self._peers.invite(self._start.placement.backend.own_address())

    def join(self, rendezvous: "Rendezvous") -> bool:
        """Connect to the other learners, and start this learner's actors."""
        start = self._start
        self._peers.join(rendezvous)
        self._collector = start.placement.open_actors(
            start.actors, self._warnings.append, start.rank, self._heartbeat
        )
        self._resources.callback(self._collector.close)
        threading.Thread(target=self._show_life, daemon=True).start()
        return True

    def request(self, weights: dict[str, Weights]) -> bool:
        self._collector.request(weights)
        return True

    def receive(self) -> Experience:
        """Give the new shard to the engines, and return it without the fields only they read."""
        shard = self._collector.receive()
        for name, engine in self._engines.items():
            engine.shard = shard.batches[name]
            if not self._peers.rank:
                self._warnings += self._checks[name].notices(engine.shard)
        unread = self._algorithm.engine_only_fields()
        batches = {name: batch.without(unread) for name, batch in shard.batches.items()}
        notices = self._warnings + shard.notices
        self._warnings.clear()
        return replace(shard, batches=batches, notices=notices)

    def call(self, call: EnvCall) -> list[Any] | str:
        return self._collector.call(call)

    def update(
        self,
        batches: dict[str, SampleBatch],
        progress: float,
        changes: Changes,
        last_row: Row | None,
    ) -> UpdateResult:
        """Update every policy. Each batch joins the shards from all the learners' `receive`."""
        self._is_updating = True
        if last_row:
            self._algorithm.after_update(last_row)
        metrics, checksum = {}, 0
        for name, learner in self._learners.items():
            metrics[name] = learner.update(batches[name], progress, changes)
            for array in learner.weights().arrays().values():
                checksum = zlib.crc32(array.tobytes(), checksum)
        states = {} if self._peers.rank else states_of(self._learners)
        if len(set(self._peers.gather(checksum))) > 1:
            restore_all(self._learners, self._peers.gather(states)[0])
        self._is_updating = False
        return UpdateResult(metrics, checksum, states)

    def close(self) -> None:
        self._resources.close()

    def _show_life(self) -> None:
        """Send heartbeats while the learner updates or waits for its actors, which may take long.
        If it steps environments itself, their steps are its heartbeats, so a hang is noticed."""
        while True:
            time.sleep(POLL_SECONDS)
            if self._is_updating or self._start.placement.options.actors:
                self._heartbeat(0)


def states_of(learners: Mapping[str, Learner]) -> dict[str, Any]:
    return {name: learner.state() for name, learner in learners.items()}


def restore_all(learners: Mapping[str, Learner], states: dict[str, Any]) -> None:
    for name, learner in learners.items():
        learner.restore(states[name])
