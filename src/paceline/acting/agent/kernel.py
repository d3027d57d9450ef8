"""One step of the built-in MLP in one call. Crossing from Python costs more than the network."""

import numpy as np
from numpy.typing import NDArray

from paceline.acting.kernels import NONE, RandomStates, choose, find_unusable
from paceline.engines.base import Floats, Indices
from paceline.engines.fused.kernels import infer
from paceline.engines.fused.layers import Net
from paceline.engines.fused.target import TARGET
from paceline.engines.scaling import standardize_into
from paceline.jit import kernel
from paceline.wire.terms import LARGEST_NUMBER

REFUSED = -1


# Holds the GIL, which is what lets threads share the network's working memory.
@kernel(variant=f"{TARGET.name}_{LARGEST_NUMBER:.0f}")
def act_on_record(
    table: NDArray[np.uint8],
    slot: int,
    masked: bool,
    random: RandomStates,
    deterministic: bool,
    version: int,
    offsets: tuple[int, int, int, int, int],
    scaling: Floats,
    net: Net,
    log_std: Floats,
    branches: Indices,
) -> int:
    """What Decider does, on the step record `table[slot]`, whose fields begin at `offsets`.

    Returns the first branch's choice, 0 where there is none, or REFUSED.
    """
    record = table[slot]
    version_at, features_at, actions_at, log_prob_at, masks_at = offsets
    logits = branches.sum()
    features = record[features_at:actions_at].view(np.float32).reshape(1, -1)
    actions = record[actions_at:log_prob_at].view(np.float32).reshape(1, -1)
    log_prob = record[log_prob_at : log_prob_at + 4].view(np.float32)
    masks = record[masks_at : masks_at + logits].view(np.bool_).reshape(1, logits)
    if not masked:
        masks.fill(True)
    acting = np.ones(1, np.bool_)
    for value in features[0]:
        if not abs(value) <= np.float32(LARGEST_NUMBER):
            return REFUSED
    if find_unusable(features, features, masks, branches, acting) != NONE:
        return REFUSED

    scaled, outputs = np.empty_like(features), np.empty((1, logits + len(log_std)), np.float32)
    standardize_into(features, scaling[0], scaling[1], scaling[2], scaled)
    infer(net, scaled, np.zeros(1, np.int64), outputs)
    choose(outputs, log_std, masks, branches, acting, deterministic, random, actions, log_prob)
    record[version_at : version_at + 8].view(np.int64)[0] = version
    return int(actions[0, 0]) if len(branches) else 0
