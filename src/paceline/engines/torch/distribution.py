"""Categorical branches and Gaussian dimensions, in plain tensor operations."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from paceline.engines.base import MASKED_LOGIT

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def log_probs_and_entropy(
    outputs: Tensor, log_std: Tensor, branches: Sequence[int], masks: Tensor | None, actions: Tensor
) -> tuple[Tensor, Tensor]:
    """For each step: the log-probability of its action, and the whole distribution's entropy."""
    log_probs, entropies = [], []
    first = 0
    for branch, size in enumerate(branches):
        logits = _columns(outputs, first, size)
        if masks is not None:
            logits = torch.where(_columns(masks, first, size), logits, MASKED_LOGIT)
        log_p = logits.log_softmax(dim=1)
        log_probs.append(log_p.gather(1, _columns(actions, branch, 1).long()).squeeze(1))
        entropies.append(-(log_p.exp() * log_p).sum(dim=1))
        first += size
    if gaussians := len(log_std):
        gaps = _columns(actions, len(branches), gaussians) - _columns(outputs, first, gaussians)
        constant = log_std.sum() + gaussians * _LOG_ROOT_TWO_PI
        log_probs.append(-0.5 * (gaps / log_std.exp()).square().sum(dim=1) - constant)
        entropies.append((constant + gaussians / 2).expand(len(outputs)))
    return reduce(torch.add, log_probs), reduce(torch.add, entropies)


def _columns(table: Tensor, first: int, count: int) -> Tensor:
    """Even a slice of everything would add a node to the backward pass."""
    return table if count == table.shape[1] else table[:, first : first + count]
