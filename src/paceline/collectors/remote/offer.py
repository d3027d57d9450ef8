"""What a server tells the agents of one policy."""

import json
from dataclasses import dataclass

from paceline.blueprint import Blueprint
from paceline.collectors.remote.backlog import Batching
from paceline.collectors.remote.options import ServeOptions
from paceline.errors import OptionError, require
from paceline.wire.fragments import step_type
from paceline.wire.terms import ENVELOPE_BYTES, Terms

LONGEST_FRAGMENT = 100_000
# With a critic, an algorithm of whole episodes takes this much of a longer one as an episode.
EPISODE_FRAGMENT = 1000
QUEUE_BYTES = 256 << 20


@dataclass(frozen=True)
class Offer:
    blueprint: Blueprint
    description: str  # of the blueprint, as JSON
    graph: bytes
    terms: Terms
    batching: Batching

    @classmethod
    def of(
        cls, blueprint: Blueprint, options: ServeOptions, *, critic: bool, whole_episodes: bool
    ) -> "Offer":
        step_bytes, limit = step_type(blueprint).itemsize, int(options.max_message_mb * 2**20)
        longest = min(LONGEST_FRAGMENT, (limit - ENVELOPE_BYTES) // step_bytes - 1)
        if longest < 1:
            raise OptionError(
                f"A step takes {step_bytes:,} bytes, and a message must hold two. "
                "Raise max_message_mb."
            )
        if not critic:
            longest = min(longest, options.max_episode_steps or longest)
        usual = min(longest, EPISODE_FRAGMENT if whole_episodes else options.rollout_len)
        terms = Terms(usual, longest, not critic, options.reward_window, limit)

        steps = options.num_envs * options.rollout_len
        size = options.episodes_per_update if whole_episodes else steps
        capacity = options.queue_steps
        if "queue_steps" not in options.model_fields_set:
            capacity = max(min(capacity, QUEUE_BYTES // step_bytes), 2 * steps)
        batching = Batching(size, whole_episodes, capacity, options.max_lag)
        return cls(blueprint, json.dumps(blueprint.describe()), _graph(blueprint), terms, batching)


def _graph(blueprint: Blueprint) -> bytes:
    if blueprint.model == "mlp":
        return b""
    for module in ("onnxscript", "onnxruntime"):
        require(module, "onnx", "Serving a model other than the built-in MLP")
    from paceline.engines.onnx.open_graph import open_graph

    return open_graph(blueprint).SerializeToString()
