"""The inside of a learner process, one of a group."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from paceline.acting.config import ActorStart
from paceline.algorithms import open_learners
from paceline.algorithms.base import Changes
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
    placement: Placement  # this and `options` name the learner's device
    options: CommonOptions
    algorithm: bytes  # pickled, since `algorithm_source` may have to be imported first
    algorithm_source: Reference | None
    states: dict[str, Any]  # the state of each policy's Learner
    actors: ActorStart


class UpdateResult(NamedTuple):
    """What one learner process reports after one policy's update."""

    metrics: Metrics  # the means over all shards
    checksum: int  # a checksum of the new weights
    state: dict[str, Any] | None  # the Learner's new state, which only learner 0 sends


class LearnerWorker:
    """One learner. After `invite` and `join`, its pool uses it as a Collector and a Learner."""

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
        for name, learner in self._learners.items():
            learner.restore(start.states[name])
        self._warnings: list[str] = []
        self._checks = {name: DataChecks(spec) for name, spec in config.specs.items()}
        self._is_stepping, self._closed = False, threading.Event()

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
        """Keep this learner's shard, and return it without the fields that only engines read."""
        with self._stepping():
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
        with self._stepping():
            return self._collector.call(call)

    def update(
        self, name: str, batch: SampleBatch, progress: float, changes: Changes, last_row: Row | None
    ) -> UpdateResult:
        """Update one policy. `batch` joins the shards that all the learners' `receive` returned."""
        learner, peers = self._learners[name], self._peers
        if last_row:
            self._algorithm.after_update(last_row)
        metrics = learner.update(batch, progress, changes)
        checksum = zlib.crc32(b"".join(a.tobytes() for a in learner.weights().arrays().values()))
        state = None if peers.rank else learner.state()
        if len(set(peers.gather(checksum))) > 1:
            learner.restore(peers.gather(state)[0] or {})
        return UpdateResult(metrics, checksum, state)

    def close(self) -> None:
        self._closed.set()
        self._resources.close()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self._is_stepping = not self._start.placement.options.actors
        try:
            yield
        finally:
            self._is_stepping = False

    def _show_life(self) -> None:
        """Send heartbeats, since a learner may wait long for its actors or its peers. While the
        learner steps environments itself, only their steps count, so that a hang is noticed."""
        while not self._closed.wait(POLL_SECONDS):
            if not self._is_stepping:
                self._heartbeat(0)
