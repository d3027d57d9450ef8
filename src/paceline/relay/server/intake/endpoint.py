"""What a server tells the agents of one policy."""

import json
from dataclasses import dataclass

from paceline.algorithms.base import BaseAlgorithm
from paceline.data.model_spec import ModelSpec
from paceline.errors import OptionError, require
from paceline.options import ENDLESS
from paceline.relay.server.intake.experience_queue import Batching
from paceline.relay.server.options import ServeOptions
from paceline.wire.protocol import ENVELOPE_BYTES, FragmentConfig

LONGEST_FRAGMENT = 100_000
# With a critic, an algorithm of whole episodes takes this much of a longer one as an episode.
EPISODE_FRAGMENT = 1000
QUEUE_BYTES = 256 << 20
# A release plays most episodes, so for longer than this its steps would crowd out the newer ones.
RELEASE_LAG = 16


@dataclass(frozen=True)
class PolicyEndpoint:
    """One served policy: its model, how agents cut its episodes, and how they are batched."""

    spec: ModelSpec
    description: str  # of the spec, as JSON
    graph: bytes
    fragment_config: FragmentConfig
    batching: Batching
    release_lag: int  # for how many updates a release or a candidate is still learned from
    noise_exponent: float

    @classmethod
    def of(
        cls, spec: ModelSpec, options: ServeOptions, algorithm: BaseAlgorithm
    ) -> "PolicyEndpoint":
        critic, whole_episodes = algorithm.critic, algorithm.whole_episodes
        step_bytes, limit = spec.step_type.itemsize, int(options.max_message_mb * 2**20)
        longest = min(LONGEST_FRAGMENT, (limit - ENVELOPE_BYTES) // step_bytes - 1)
        if longest < 1:
            raise OptionError(
                f"A step takes {step_bytes:,} bytes, and a message must hold two. "
                "Raise max_message_mb."
            )
        if not critic:
            longest = min(longest, options.max_episode_steps or longest)
        usual = min(longest, EPISODE_FRAGMENT if whole_episodes else options.rollout_len)
        config = FragmentConfig(usual, longest, not critic, options.reward_window, limit)

        steps = options.num_envs * options.rollout_len
        size = options.episodes_per_update if whole_episodes else steps
        capacity = options.queue_steps
        if "queue_steps" not in options.model_fields_set:
            capacity = max(min(capacity, QUEUE_BYTES // step_bytes), 2 * steps)
        max_lag = ENDLESS if algorithm.replays else options.max_lag
        batching = Batching(size, whole_episodes, capacity, max_lag, algorithm.replays)
        lag, description = min(options.max_lag, RELEASE_LAG), json.dumps(spec.describe())
        return cls(spec, description, _graph(spec), config, batching, lag, options.noise_exponent)


def _graph(spec: ModelSpec) -> bytes:
    """Agents have the fused models built in, but those of release 0.1 only the MLP."""
    if spec.model == "mlp":
        return b""
    for module in ("onnx",) if spec.fusable else ("onnxscript", "onnxruntime"):
        require(module, "onnx", "Serving a model other than the built-in MLP")
    from paceline.engines.onnx.network import open_graph

    return open_graph(spec).SerializeToString()
