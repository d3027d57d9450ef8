"""The probabilities and values of discrete choices, as nodes of an ONNX graph."""

from typing import NamedTuple

import numpy as np

from paceline.data.model_spec import (
    DEFAULT_DISTRIBUTION,
    EPSILON_GREEDY,
    INVERSE_GAP,
    JOINT_EPSILON_GREEDY,
    JOINT_FORMS,
    JOINT_INVERSE_GAP,
    ModelSpec,
)
from paceline.engines.base import Floats
from paceline.engines.categorical_gaussian import MASKED32
from paceline.engines.onnx.graph import ALL_COLUMNS, Graph

_ZERO, _ONE = np.float32(0), np.float32(1)


class _Branch(NamedTuple):
    """One branch of the action. Each value is [batch, choices]."""

    outputs: str
    legal: str  # bool
    is_best: str  # 1 for the likeliest choice, and otherwise 0
    # For a joint network, the outputs plus those of the combinations in which all other branches
    # choose best. For any other, the outputs alone.
    values: str


class Choices:
    """Reads a network's `outputs`, the `mask` if there is one, and the likeliest flat action."""

    def __init__(
        self, graph: Graph, spec: ModelSpec, outputs: str, mask: str | None, best: str
    ) -> None:
        self._graph, self._spec, self._branches = graph, spec, list[_Branch]()
        sizes, first = [ALL_COLUMNS] if spec.scores_rows else spec.actions.branches.tolist(), 0
        mask = mask or graph.add("Or", graph.cast(outputs, np.bool_), np.True_)
        for number, size in enumerate(sizes):
            own, legal = (graph.columns(value, first, size) for value in (outputs, mask))
            ones = graph.cast(graph.add("Or", legal, np.True_), np.float32)
            places = graph.add("CumSum", ones, np.int64(1), exclusive=1)
            is_best = graph.add("Equal", places, graph.columns(best, number, 1))
            values = own
            if spec.distribution in JOINT_FORMS.values():
                values = graph.add("Add", own, self._combinations(outputs, best, number))
            self._branches.append(_Branch(own, legal, graph.cast(is_best, np.float32), values))
            first += size

    def probabilities(self, parameters: Floats) -> str:
        """Laid out like the mask. `parameters` are the distribution's own."""
        rule = {
            DEFAULT_DISTRIBUTION: self._softmax,
            EPSILON_GREEDY: self._epsilon_greedy,
            JOINT_EPSILON_GREEDY: self._epsilon_greedy,
            INVERSE_GAP: self._inverse_gap,
            JOINT_INVERSE_GAP: self._inverse_gap,
        }[self._spec.distribution]
        return self._graph.join([rule(branch, parameters) for branch in self._branches])

    def best_value(self) -> str:
        """The value of the best action, as [batch, 1], where the outputs are values."""
        first, *others = self._branches  # a combination's output must count only once
        terms = [self._at_best(first, first.values), *(self._at_best(b, b.outputs) for b in others)]
        return self._graph.add("Sum", *terms)

    def _softmax(self, branch: _Branch, parameters: Floats) -> str:
        add = self._graph.add
        return add("Softmax", add("Where", branch.legal, branch.outputs, MASKED32), axis=1)

    def _epsilon_greedy(self, branch: _Branch, parameters: Floats) -> str:
        epsilon = parameters[0].clip(_ZERO, _ONE)
        return self._rest_to_best(branch, self._graph.add("Div", epsilon, self._count(branch)))

    def _inverse_gap(self, branch: _Branch, parameters: Floats) -> str:
        add, count = self._graph.add, self._count(branch)
        epsilon, sharpness = min(parameters[0], _ONE), max(parameters[1], _ZERO)
        gaps = add("Relu", add("Sub", self._at_best(branch, branch.values), branch.values))
        shares = add("Reciprocal", add("Add", count, add("Mul", sharpness, gaps)))
        return self._rest_to_best(branch, add("Max", shares, add("Div", epsilon, count)))

    def _rest_to_best(self, branch: _Branch, shares: str) -> str:
        """Each legal choice has its share, and the best also has all that is left."""
        add = self._graph.add
        shares = add("Where", branch.legal, shares, _ZERO)
        return add("Add", shares, add("Mul", branch.is_best, add("Sub", _ONE, self._sum(shares))))

    def _combinations(self, outputs: str, best: str, number: int) -> str:
        graph, layout = self._graph, self._spec.actions
        strides = layout.combinations // layout.branches.cumprod()
        of_others = np.where(np.arange(len(strides)) == number, 0, strides)
        start = self._sum(graph.add("Mul", best, of_others.astype(np.float32)))
        places = layout.logits + strides[number] * np.arange(layout.branches[number])
        places = graph.add("Add", graph.cast(start, np.int64), places)
        return graph.add("GatherElements", outputs, places, axis=1)

    def _at_best(self, branch: _Branch, values: str) -> str:
        return self._sum(self._graph.add("Mul", branch.is_best, values))

    def _count(self, branch: _Branch) -> str:
        return self._sum(self._graph.cast(branch.legal, np.float32))

    def _sum(self, values: str) -> str:
        return self._graph.add("ReduceSum", values, np.array([1], np.int64))
