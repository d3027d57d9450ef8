"""DQN's Distribution, and how a network's outputs give the values of actions.

An action has one choice in each branch (a dimension of a MultiDiscrete). The network outputs a
value for each choice, and an action's value is the sum over its choices. A "joint" network adds to
that sum one more output, for the combination. So it can give any action any value, yet actions that
share a choice still learn together. In numbering combinations, the last branch is fastest.
"""

import math
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paceline.data.model_spec import JOINT_FORMS, ModelSpec
from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices
from paceline.engines.categorical_gaussian import (
    CHOSEN,
    MASKED32,
    MASKED_LOGIT,
    CategoricalGaussian,
    backpropagate_outputs,
    clear_scores,
    score_choices,
)
from paceline.engines.kernels.layers import ZERO, Net, pitch_for
from paceline.engines.kernels.vectors import Pointer, at
from paceline.engines.noise import MODE, uniform
from paceline.runtime.jit import inner, kernel

if TYPE_CHECKING:
    from torch import Tensor

MOST_COMBINATIONS = 1024  # the most combinations that a joint network may have outputs for


class EpsilonGreedy(NamedTuple):
    """The legal action of the highest value, except that each branch, with probability `epsilon`,
    takes a legal choice at random.

    A greedy choice has no gradient. So `evaluate`, which imitation uses, reads the values as
    logits: the likeliest choice is then the one of the highest value.
    """

    branches: Any
    epsilon: Any

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        return layout.logits

    @staticmethod
    def parameters(layout: ActionLayout) -> dict[str, Floats]:
        return {"epsilon": np.ones(1, np.float32)}

    def sample(
        self, outputs: Floats, mask: Flags, random: Any, noise: float, action: Floats
    ) -> Any:
        branches, epsilon = self.branches, min(max(self.epsilon[0], 0.0), 1.0)
        choose_best(outputs, len(outputs), 1, mask, branches, action)
        log_prob, first = 0.0, 0
        for branch in range(len(branches)):
            end, best, legal = first + branches[branch], action[branch], 0
            for j in range(first, end):
                legal += mask[j]
            if noise != MODE:
                random, draw = uniform(random)
                left = draw / epsilon * legal if draw < epsilon else math.inf
                for j in range(first, end):
                    left -= mask[j]
                    if left < 0:
                        action[branch] = j - first
                        break
            log_prob += math.log(epsilon / max(legal, 1) + (1 - epsilon) * (action[branch] == best))
            first = end
        return log_prob, random

    def chance(self, outputs: Floats, mask: Flags, action: Floats, scratch: Floats) -> float:
        branches, epsilon = self.branches, min(max(self.epsilon[0], 0.0), 1.0)
        choose_best(outputs, len(outputs), 1, mask, branches, scratch)
        chance, first = 1.0, 0
        for branch in range(len(branches)):
            legal, choice = 0, int(action[branch])
            for j in range(first, first + branches[branch]):
                legal += mask[j]
            at_random = epsilon / legal if mask[first + choice] else 0.0
            chance *= at_random + (1 - epsilon) * (choice == scratch[branch])
            first += branches[branch]
        return chance

    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        logits = CategoricalGaussian(self.branches, self.epsilon[:0])
        return logits.evaluate(net, masks, actions, rows, outputs, bonus)

    backpropagate = backpropagate_outputs  # type: ignore[misc]
    export_mode = staticmethod(CategoricalGaussian.export_mode)  # type: ignore[misc]

    def evaluate_torch(
        self, outputs: "Tensor", masks: "Tensor | None", actions: "Tensor"
    ) -> tuple["Tensor", "Tensor"]:
        import torch

        tables = value_tables(outputs, masks, self.branches, torch.where)
        taken = places_in_tables(actions.long(), self.branches, len(tables))
        logits = CategoricalGaussian([table.shape[1] for table in tables], self.epsilon[:0])
        return logits.evaluate_torch(torch.cat(tables, dim=1), None, torch.stack(taken, dim=1))

    def probabilities(self, outputs: Floats, mask: Flags) -> Floats:
        epsilon, parts = np.clip(self.epsilon[0], 0, 1), []
        (best,) = best_actions(outputs[None], mask[None], self.branches)
        for legal, choice in zip(np.split(mask, self.branches.cumsum()[:-1]), best, strict=True):
            parts.append(epsilon * legal.astype(np.float32) / int(legal.sum()))
            parts[-1][int(choice)] += 1 - epsilon
        return np.concatenate(parts)


class JointEpsilonGreedy(EpsilonGreedy):
    """EpsilonGreedy for a joint network. `evaluate` reads whole actions' values as logits."""

    __slots__ = ()

    @staticmethod
    def outputs(layout: ActionLayout) -> int:
        return layout.logits + layout.combinations

    def evaluate(
        self, net: Net, masks: Flags, actions: Floats, rows: Indices, outputs: Pointer, bonus: Any
    ) -> tuple[Pointer, Pointer]:
        branches, pitch, choices = self.branches, pitch_for(len(rows)), masks.shape[1]
        combinations, deltas = net.widths[-1] - choices, at(net.deltas, 0)
        z, p = at(outputs, choices * pitch), at(deltas, choices * pitch)
        for r in range(len(rows)):
            for j in range(choices):
                if not masks[rows[r], j]:
                    outputs[j * pitch + r] = MASKED32
        for k in range(combinations):
            for branch in range(len(branches)):
                j = _output_of_choice(branches, k, branch)
                for r in range(pitch):
                    z[k * pitch + r] += outputs[j * pitch + r]

        log_prob, entropy = clear_scores(net, pitch)
        for r in range(len(rows)):
            at(net.scratch, CHOSEN)[r] = combination_of(branches, actions[rows[r]])
        score_choices(net, z, p, combinations, len(rows), bonus)

        # A choice's output is a part of every combination that has it, so it gets their gradients.
        for n in range(choices * pitch):
            outputs[n], deltas[n] = ZERO, ZERO
        for k in range(combinations):
            for branch in range(len(branches)):
                j = _output_of_choice(branches, k, branch)
                for r in range(pitch):
                    outputs[j * pitch + r] += z[k * pitch + r]
                    deltas[j * pitch + r] += p[k * pitch + r]
        return log_prob, entropy

    @staticmethod
    def export_mode(graph: Any, layout: ActionLayout, outputs: str, mask: str | None) -> str:
        choices = graph.columns(outputs, 0, layout.logits)
        if mask:
            choices = graph.add("Where", mask, choices, MASKED32)
        table = np.array(list(product(*map(range, layout.branches))), np.int64)
        values = graph.columns(outputs, layout.logits, len(table))
        for members in (table + layout.branches.cumsum() - layout.branches).T:
            values = graph.add("Add", values, graph.add("Gather", choices, members, axis=1))
        best = graph.add("ArgMax", values, axis=1, keepdims=0)
        return str(graph.add("Gather", table.astype(np.float32), best, axis=0))


def adds_up_branches(spec: ModelSpec) -> bool:
    """Whether the model values several branches, without outputs for their combinations."""
    return spec.distribution in JOINT_FORMS and len(spec.actions.branches) > 1


def with_joint_choices(spec: ModelSpec) -> ModelSpec:
    """Switch a spec that adds up branches to a joint network, if it has few combinations."""
    if adds_up_branches(spec) and spec.actions.combinations <= MOST_COMBINATIONS:
        return replace(spec, distribution=JOINT_FORMS[spec.distribution])
    return spec


def value_tables(outputs: Any, masks: Any, branches: Any, where: Any = np.where) -> list[Any]:
    """Tables of [row, entry], such that an action's value is the sum of one entry from each.

    There is a table for each branch, or for a joint network a single table of all combinations.
    Illegal entries are far below all others. For tensors, pass `torch.where` as `where`.
    """
    tables, first = [], 0
    for size in branches:
        columns, first = slice(first, first + size), first + size
        table = outputs[:, columns]
        tables.append(table if masks is None else where(masks[:, columns], table, MASKED_LOGIT))
    if outputs.shape[1] == first:
        return tables
    sums = tables[0]
    for table in tables[1:]:
        sums = (sums[:, :, None] + table[:, None, :]).reshape(len(outputs), -1)
    return [sums + outputs[:, first:]]


def places_in_tables(actions: Any, branches: Any, tables: int) -> list[Any]:
    """The index of each row's action in each of the `value_tables`. `tables` is their number."""
    places = [actions[:, branch] for branch in range(len(branches))]
    if tables == len(branches):
        return places
    combination = 0
    for size, choice in zip(branches, places, strict=True):
        combination = combination * size + choice
    return [combination]


@kernel()
def best_actions(outputs: Floats, masks: Flags, branches: Indices) -> Floats:
    """The flat action of the highest value for each row."""
    actions = np.empty((len(outputs), len(branches)), np.float32)
    for row in range(len(outputs)):
        choose_best(outputs[row], outputs.shape[1], 1, masks[row], branches, actions[row])
    return actions


@inner
def choose_best(
    outputs: Any, width: int, pitch: int, mask: Any, branches: Indices, action: Floats
) -> None:
    """Fill in the legal `action` of the highest value. The `width` outputs lie `pitch` apart."""
    first = 0
    for branch in range(len(branches)):
        best, any_legal = first, False
        for j in range(first, first + branches[branch]):
            if mask[j] and (not any_legal or outputs[j * pitch] > outputs[best * pitch]):
                best, any_legal = j, True
        action[branch], first = best - first, first + branches[branch]
    if width == first:
        return

    # `action` counts through the combinations as an odometer does, which spares all divisions.
    choices, best, top = first, 0, -math.inf
    for branch in range(len(branches)):
        action[branch] = 0
    for combination in range(width - choices):
        value, first, legal = ZERO, 0, True
        for branch in range(len(branches)):
            j, first = first + int(action[branch]), first + branches[branch]
            value, legal = value + outputs[j * pitch], legal and mask[j] != 0
        value += outputs[(choices + combination) * pitch]
        if legal and value > top:
            best, top = combination, value
        for branch in range(len(branches) - 1, -1, -1):
            action[branch] += 1
            if action[branch] < branches[branch]:
                break
            action[branch] = 0
    for branch in range(len(branches) - 1, -1, -1):
        action[branch], best = best % branches[branch], best // branches[branch]


@inner
def value_of(outputs: Pointer, width: int, pitch: int, branches: Indices, action: Floats) -> Any:
    """The value of a flat `action`. The network's `width` outputs lie `pitch` apart."""
    value, first = ZERO, 0
    for branch in range(len(branches)):
        value += outputs[(first + int(action[branch])) * pitch]
        first += branches[branch]
    if width > first:
        value += outputs[(first + combination_of(branches, action)) * pitch]
    return value


@inner
def add_to_parts(
    outputs: Pointer, width: int, pitch: int, branches: Indices, action: Floats, amount: Any
) -> None:
    """Add `amount` to each of the outputs whose sum is the value of a flat `action`."""
    first = 0
    for branch in range(len(branches)):
        outputs[(first + int(action[branch])) * pitch] += amount
        first += branches[branch]
    if width > first:
        outputs[(first + combination_of(branches, action)) * pitch] += amount


@inner
def combination_of(branches: Indices, action: Floats) -> int:
    """The number of a flat `action` among all combinations of choices."""
    number = 0
    for branch in range(len(branches)):
        number = number * branches[branch] + int(action[branch])
    return number


@inner
def _output_of_choice(branches: Indices, combination: int, branch: int) -> int:
    """The index, among the outputs, of the choice that a combination makes in one branch."""
    first = 0
    for earlier in range(branch):
        first += branches[earlier]
    for later in range(branch + 1, len(branches)):
        combination //= branches[later]
    return int(first + combination % branches[branch])
