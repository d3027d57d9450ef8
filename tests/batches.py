"""Made-up batches, and losses to give an engine with them."""

import numpy as np

from paceline.algorithms.ppo import Algorithm
from paceline.algorithms.ppo_fused import POLICY_METRICS
from paceline.algorithms.ppo_loss import PpoLoss
from paceline.data.layers import ACTOR, CRITIC
from paceline.data.sample_batch import HEAD, Ending, SampleBatch

BOTH = (ACTOR, CRITIC)


def random_batch(spec, lengths, random, ending=Ending.TERMINATED):
    """Trajectories of normal inputs, in which every choice is legal and every action is 0."""
    heads = np.zeros(len(lengths), HEAD)
    heads["lengths"], heads["endings"] = lengths, ending
    steps, finals = (np.zeros(count, spec.step_type) for count in (sum(lengths), len(lengths)))
    for records in (steps, finals):
        records["masks"] = True
        for name in ("features", "states"):
            records[name] = random.normal(size=records[name].shape)
    return SampleBatch(steps, heads, finals)


def ppo_loss(options, algorithm=Algorithm, networks=BOTH):
    """Return PPO's loss, with every metric that these networks have."""
    metrics = {ACTOR: POLICY_METRICS, CRITIC: ("LossV",)}
    return PpoLoss(algorithm(), options, networks, sum(map(metrics.get, networks), ()))
