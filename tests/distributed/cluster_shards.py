"""One made-up batch, given whole to one engine or in two shards to two."""

from typing import NamedTuple

import numpy as np
from batches import ppo_loss, random_batch
from gymnasium.spaces import Box, Dict, Discrete

from paceline.data.layers import ACTOR
from paceline.data.model_spec import DEFAULT_DISTRIBUTION, Critics
from paceline.distributed.peers import Peers
from paceline.distributed.shards import ShardedEngine
from paceline.engines import make_engine
from paceline.engines.models import make_spec, with_layers
from paceline.training.options import Options

STEPS, EPISODE_STEPS = 100, 10
SPACES = (Box(-9, 9, (5,)), Dict(pick=Discrete(3), push=Box(-1, 1, (2,))))


class Case(NamedTuple):
    engine: str
    model: str
    cut: int  # the steps in the first shard


CASES = [
    *(Case(engine, "mlp", cut) for engine in ("fused", "torch") for cut in (50, 10, 0)),
    *(Case(engine, "lstm", 30) for engine in ("fused", "torch")),
]


def gradients_of_a_peer(rank, rendezvous):
    peers = Peers(rank, 2, "cpu")
    peers.join(rendezvous)
    found = {case: gradients_of(case, peers) for case in CASES}
    peers.close()
    return found


def gradients_of(case, peers=None):
    """Of the whole batch, and of a random third of it."""
    options = Options(engine=case.engine, model=case.model, sequence_len=4, ent_coef=0.01)
    spec = make_spec(("agent",), *SPACES, options, 0, DEFAULT_DISTRIBUTION, Critics())
    spec, random = with_layers(spec), np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=(STEPS, *shape)).astype(np.float32)

    batch = random_batch(spec, [EPISODE_STEPS] * (STEPS // EPISODE_STEPS), random)
    batch.steps["actions"] = np.c_[random.integers(3, size=STEPS), normal(2)]
    engine = make_engine(spec, options, seed=0)
    if peers:
        engine = ShardedEngine(engine, peers)
        engine.shard = batch.split(case.cut // EPISODE_STEPS)[peers.rank]
    loaded = engine.load(batch)
    units = len(loaded.lengths)
    old_log_probs = loaded.predict(ppo_loss(options))[ACTOR] + normal() / 4
    loaded.set_targets(old_log_probs=old_log_probs, advantages=normal(), returns=normal())
    samples = (np.arange(units), random.permutation(units)[: units // 3])
    gradients = [np.array(loaded.gradient(ppo_loss(options), s)[0].tolist()) for s in samples]
    engine.close()
    return gradients
