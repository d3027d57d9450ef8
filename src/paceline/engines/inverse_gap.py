"""The bandit's Distribution: inverse gap weighting (Foster and Rakhlin, 2020)."""

import math
from typing import Any

import numpy as np

from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.epsilon_greedy import (
    EpsilonGreedy,
    JointEpsilonGreedy,
    choose_best,
    combination_of,
)
from paceline.engines.noise import MODE, uniform
from paceline.runtime.jit import inner, kernel


class InverseGap(EpsilonGreedy):
    """Tries a choice the more often, the nearer its value is to the best.

    Among K legal choices, one whose value lies `gap` below the best has the probability
    1 / (K + sharpness * gap), but at least epsilon / K. The best choice has the rest. Each branch
    chooses on its own, by the gaps that its choices leave when all other branches choose best.

    The field `epsilon` holds both parameters. Values and imitation are as in EpsilonGreedy.
    """

    __slots__ = ()  # without this, no class could derive from it and from another tuple

    @staticmethod
    def parameters(layout: ActionLayout) -> dict[str, Floats]:
        return {"epsilon": np.full(1, 0.01, np.float32), "sharpness": np.zeros(1, np.float32)}

    def sample(
        self, outputs: Floats, mask: Flags, random: Any, noise: float, action: Floats
    ) -> Any:
        branches = self.branches
        choose_best(outputs, len(outputs), 1, mask, branches, action)
        best, chance = combination_of(branches, action), 1.0
        for branch in range(len(branches)):
            draw = math.inf
            if noise != MODE:
                random, draw = uniform(random)
            choice, share = _draw_choice(self, outputs, mask, action, best, branch, draw, -1)
            action[branch], chance = choice, chance * share
        return math.log(chance), random

    def chance(self, outputs: Floats, mask: Flags, action: Floats, scratch: Floats) -> float:
        branches = self.branches
        choose_best(outputs, len(outputs), 1, mask, branches, scratch)
        best, chance = combination_of(branches, scratch), 1.0
        for branch in range(len(branches)):
            wanted = int(action[branch])
            chance *= _draw_choice(self, outputs, mask, scratch, best, branch, math.inf, wanted)[1]
        return chance

    def probabilities(self, outputs: Floats, mask: Flags) -> Floats:
        return _probabilities(self, outputs, mask)


class JointInverseGap(InverseGap, JointEpsilonGreedy):  # type: ignore[misc]
    """InverseGap for a joint network, which has an output for each combination of choices."""


@kernel()
def _probabilities(distribution: InverseGap, outputs: Floats, mask: Flags) -> Floats:
    branches = distribution.branches
    greedy, chances = np.empty(len(branches), np.float32), np.empty(len(mask), np.float32)
    choose_best(outputs, len(outputs), 1, mask, branches, greedy)
    best, first = combination_of(branches, greedy), 0
    for branch in range(len(branches)):
        for choice in range(branches[branch]):
            drawn = _draw_choice(distribution, outputs, mask, greedy, best, branch, np.inf, choice)
            chances[first + choice] = drawn[1]
        first += branches[branch]
    return chances


@inner
def _draw_choice(
    distribution: InverseGap,
    outputs: Floats,
    mask: Flags,
    greedy: Floats,
    best: int,
    branch: int,
    draw: float,
    wanted: int,
) -> tuple[int, float]:
    """Return one branch's choice and its probability. The choice is `wanted`, or if that is -1,
    the one that a uniform `draw` falls on. An infinite draw falls on the best choice.

    `greedy[branch]` is the best choice, and `best` is the number of the best combination.
    """
    branches: Indices = distribution.branches
    epsilon, sharpness = min(distribution.epsilon[0], 1.0), max(distribution.epsilon[1], 0.0)
    first, stride, legal, top = 0, 1, 0, int(greedy[branch])
    for other in range(len(branches)):
        first += branches[other] if other < branch else 0
        stride *= branches[other] if other > branch else 1
    for choice in range(branches[branch]):
        legal += mask[first + choice]
    if wanted >= 0 and not mask[first + wanted]:
        return wanted, 0.0
    others = 0.0
    for choice in range(branches[branch]):
        if choice == top or not mask[first + choice]:
            continue
        gap = outputs[first + top] - outputs[first + choice]
        if len(outputs) > len(mask):  # a joint network
            gap += outputs[len(mask) + best] - outputs[len(mask) + best + (choice - top) * stride]
        share = max(1 / (legal + sharpness * max(gap, 0.0)), epsilon / legal)
        others += share
        if choice == wanted or draw < others:
            return choice, share
    return top, 1 - others
