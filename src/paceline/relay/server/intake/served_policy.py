"""One policy of a server: the upload limits (`Terms`) for its agents, and which steps it learns."""

import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from paceline.algorithms.base import BaseAlgorithm
from paceline.data.model_spec import GRID_MODEL, ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.errors import OptionError, require
from paceline.options import ENDLESS
from paceline.relay.server.intake.experience_queue import ExperienceQueue, select
from paceline.relay.server.intake.ledger import Ledger
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.releases.control import Releases
from paceline.relay.server.releases.served_versions import SideReturns
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import ENVELOPE_BYTES, LONGEST_FRAGMENT

# An algorithm that batches by episodes and has a critic counts this many steps as one episode.
_EPISODE_FRAGMENT = 1000
_QUEUE_BYTES = 256 << 20
# Steps played by a release or a candidate are dropped once it is more than this many updates old.
# A release plays most episodes, so its steps would otherwise crowd out those of newer versions.
_RELEASE_LAG = 16


class ServedPolicy:
    """A policy's model, queue, releases and counts. The collector's lock guards what changes."""

    releases: Releases  # set once the learner has been restored
    ledger: Ledger | None = None  # set then too, if the server takes decisions by id

    def __init__(
        self, name: str, spec: ModelSpec, options: ServeOptions, algorithm: BaseAlgorithm
    ) -> None:
        self.name, self.spec, self.noise_exponent = name, spec, options.noise_exponent
        self.terms = _terms(spec, options, algorithm)
        self.graph, self.replays = _graph(spec), algorithm.replays
        steps, capacity = options.num_envs * options.rollout_len, options.queue_steps
        if "queue_steps" not in options.model_fields_set:
            capacity = max(min(capacity, _QUEUE_BYTES // spec.step_type.itemsize), 2 * steps)
        size = options.episodes_per_update if algorithm.whole_episodes else steps
        max_lag = ENDLESS if self.replays else options.max_lag
        self.queue = ExperienceQueue(
            size, algorithm.whole_episodes, capacity, max_lag, self.replays, algorithm.one_step
        )
        self.returns, self.received, self.updated_at = SideReturns(), 0, time.monotonic()
        # The ledger's key of the last decision that was queued: by now, and by the last checkpoint.
        self.queued_key = self.saved_key = 0
        self._release_lag = min(options.max_lag, _RELEASE_LAG)

    def learnable(self, batch: SampleBatch, skipped: int = 0) -> SampleBatch:
        """The steps that the learner can use. `skipped` is as in `enqueue`."""
        served, withdrawn = self.releases.served, self.releases.history.withdrawn
        may_cut, count = not self.terms.whole_episodes, len(batch)
        if withdrawn:
            versions = batch.steps["versions"]
            rolled_back = (
                batch.sampled & (versions >= withdrawn.start) & (versions < withdrawn.stop)
            )
            batch = select(batch, ~rolled_back, may_cut=may_cut)
            self.queue.dropped["rollback"] += count - len(batch)
        if self.replays:
            return batch
        played, kept, released = batch.steps["versions"], batch.sampled, served.released_version
        # After a rollback or a crash, the learner has the released weights under a newer number.
        if released != served.learner_version:
            renumbered = np.where(played == released, served.learner_version, played)
            batch = _with_versions(batch, renumbered)
        if served.frozen:  # releases and candidates keep playing while the learner moves on
            oldest = self.queue.version - skipped - self._release_lag
            kept &= ~(np.isin(played, served.frozen) & (batch.steps["versions"] < oldest))
        return select(batch, kept, may_cut=may_cut)

    def enqueue(self, batch: SampleBatch, skipped: int = 0) -> int:
        """Queue steps, and return how many were too old. `skipped` is how many version numbers a
        restart has skipped. It is added to the steps' versions, so that their lag is unchanged."""
        versions, latest = batch.steps["versions"], self.queue.version
        # Agents that come from another run may name versions that this run has yet to reach.
        if skipped or (versions > latest).any():
            batch = _with_versions(batch, np.minimum(versions + skipped, latest))
        return self.queue.add(batch)

    def status(self) -> pb.PolicyStatus:
        queue, status = self.queue, self.releases.status(self.returns)
        counts = pb.PolicyStatus(
            policy=self.name,
            latest=queue.version,
            received=self.received,
            learned=queue.learned,
            queued=queue.steps,
            dropped=queue.dropped,
            lag=queue.lag,
            decisions=self.ledger.counts() if self.ledger else None,
            seconds_since_update=time.monotonic() - self.updated_at,
        )
        status.MergeFrom(counts)
        return status


def _with_versions(batch: SampleBatch, versions: NDArray[np.int64]) -> SampleBatch:
    """Change the versions in a copy of the batch, since the recording needs the original ones."""
    steps = batch.steps.copy()
    steps["versions"] = versions
    return replace(batch, steps=steps)


def _terms(spec: ModelSpec, options: ServeOptions, algorithm: BaseAlgorithm) -> pb.Terms:
    step_bytes, limit = spec.step_type.itemsize, options.max_message_bytes
    longest = min(LONGEST_FRAGMENT, (limit - ENVELOPE_BYTES) // step_bytes - 1)
    if longest < 1:
        raise OptionError(
            f"A step takes {step_bytes:,} bytes, and a message must hold two. Raise max_message_mb."
        )
    if not algorithm.critic:
        longest = min(longest, options.max_episode_steps or longest)
    usual = min(longest, _EPISODE_FRAGMENT if algorithm.whole_episodes else options.rollout_len)
    return pb.Terms(
        fragment_len=usual,
        longest_fragment=longest,
        whole_episodes=not algorithm.critic,
        reward_window=options.reward_window,
        max_message_bytes=limit,
        default_reward=options.default_reward,
        reward_wait=options.reward_wait,
        guardrails=options.guardrails,
    )


def _graph(spec: ModelSpec) -> bytes:
    """The ONNX graph that the protocol promises for every model but `mlp` and `grid`. An Agent
    has some others built in too, but a client in another language needs the graph."""
    if spec.model in ("mlp", GRID_MODEL):
        return b""
    for module in ("onnx",) if spec.fusable else ("onnxscript", "onnxruntime"):
        require(module, "onnx", "Serving a model other than the built-in MLP")
    from paceline.engines.onnx.network import open_graph

    return open_graph(spec).SerializeToString()
