"""Choosing actions. Actors, agents, the server and `Policy` all do it here."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import Inputs
from paceline.data.steps import (
    NONE,
    ONE_ROW,
    Flags,
    Offsets,
    Records,
    StepTable,
    fields_of,
    find_unusable,
)
from paceline.data.weights import Weights
from paceline.engines.base import Floats, Network
from paceline.engines.distributions import Distribution, RandomStates, distribution_of
from paceline.engines.fused import FusedCandidatesNetwork, FusedNetwork
from paceline.engines.kernels.network import FusedActor
from paceline.engines.kernels.target import TARGET
from paceline.engines.noise import MODE
from paceline.engines.normalizer import standardize_features
from paceline.engines.ties import break_ties
from paceline.runtime.jit import inner_with_arrays, kernel
from paceline.runtime.lean_calls import merged_into_callers

# Passed in place of a noise exponent, this keeps the action and asks only for its log-probability.
_GIVEN = -2.0


class Sampler:
    """Fills in the actions of one policy's steps. Between `load`s, threads may share it."""

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        weights: Weights | None = None,
        noise_exponent: float | None = None,
    ) -> None:
        """`noise_exponent` sets how exploration noise is correlated in time, and loaded weights may
        carry a higher one, which wins. With None, samples are always independent."""
        self.spec, self.version, self.network = spec, 0, network
        self._least_exponent, self.noise_exponent = noise_exponent, float(noise_exponent or 0)
        self._scaling = np.zeros((3, spec.scaled_features), np.float32)
        self._kind, self._fused = distribution_of(spec), None
        self._wider: dict[int, Sampler] = {}  # by the number of rows that they have room for
        if isinstance(network, FusedNetwork | FusedCandidatesNetwork):
            self._actor: FusedActor = network.actor
            actor_type: Any = type(network.actor)
            self._sample_fused = _fused_kernel(self._kind, actor_type)
            self._fused = (
                spec.actions.branches,
                network.distribution_parameters,
                network.actor.fields,
                self._scaling,
            )
        if weights:
            self.load(weights)

    def load(self, weights: Weights) -> None:
        self.version, self._scaling[:] = weights.version, weights.scaling
        self.network.load(weights.parameters)
        self._weights, self._wider = weights, {}
        if self._least_exponent is not None:
            self.noise_exponent = float(max(self._least_exponent, weights.noise_exponent))

    def for_spec(self, spec: ModelSpec) -> "Sampler":
        """A sampler with the same weights, for a spec that `ModelSpec.with_room_for` gave."""
        rows = spec.actions.logits
        if rows == self.spec.actions.logits:
            return self
        if rows not in self._wider:
            self._wider[rows] = Sampler(spec, FusedCandidatesNetwork(spec), self._weights)
        return self._wider[rows]

    def warm_up(self) -> None:
        """Load the kernels, so that no step has to wait for them."""
        for count in (1, 2):  # Numba compiles separately for one row, whose views are contiguous
            steps, acting = StepTable(self.spec, count), np.ones(count, bool)
            steps.check(acting)
            self.sample(steps, acting, np.zeros(count, np.uint64), False)
            self.spec.actions.decode_each(steps.actions)

    def sample(
        self, steps: StepTable, acting: Flags, random: RandomStates, mode: bool, first: int = 0
    ) -> Floats | None:
        """In the rows from `first` on, fill in the action, its log-probability and the version.
        With `mode` the action is the likeliest. Returns the rows' next recurrent state, if any.

        Every row has its own `random` stream, which moves only when the row is `acting`. So its
        actions do not depend on which other rows it is sampled with.
        """
        return self._fill(steps, acting, random, MODE if mode else self.noise_exponent, first)

    def chances(self, steps: Records) -> Floats:
        """The probability that `sample` would choose each step's action, which must be discrete."""
        table, count = StepTable(self.spec, len(steps)), len(steps)
        table.bytes[:] = steps.view(np.uint8).reshape(count, -1)
        self._fill(table, np.ones(count, bool), np.zeros(count, np.uint64), _GIVEN, 0)
        return np.asarray(np.exp(table.records["log_probs"]))

    def _fill(
        self, steps: StepTable, acting: Flags, random: RandomStates, noise: float, first: int
    ) -> Floats | None:
        table, offsets, version = steps.bytes, steps.offsets, self.version
        if self._fused:
            if not self._sample_fused(
                table, first, offsets, acting, random, noise, version, steps.largest, *self._fused
            ):
                steps.check(acting, first)  # raises, with the reason
            return None
        outputs, parameters, rnn_state = self._forward(steps, acting, first)
        distribution = self._distribution(parameters)
        _choose(table[first:], offsets, acting, random, noise, version, distribution, outputs)
        return rnn_state if self.spec.rnn_size else None

    def inputs(self, steps: StepTable, acting: Flags, first: int = 0) -> Inputs:
        """Check the rows from `first` on, and return their standardised inputs for the network."""
        steps.check(acting, first)
        inputs = Inputs._make(part[first : first + len(acting)].copy() for part in steps.inputs)
        return standardize_features(self.spec, inputs, self._scaling)

    def for_kernel(self) -> tuple[Distribution, FusedActor, Floats]:
        """The last three arguments of `sample_rows`. Only a FusedActor has them."""
        assert self._fused
        _, parameters, _, scaling = self._fused
        return self._distribution(parameters), self._actor, scaling

    def probabilities(self, step: StepTable) -> Floats:
        """The probability of each discrete choice, for a table of one step."""
        outputs, parameters, _ = self._forward(step, ONE_ROW, 0)
        return self._distribution(parameters).probabilities(outputs[0], step.masks[0])

    def _forward(
        self, steps: StepTable, acting: Flags, first: int
    ) -> tuple[Floats, Floats, Floats]:
        inputs = self.inputs(steps, acting, first)
        outputs, parameters, rnn_state = self.network.forward(inputs)
        if self.spec.scores_rows:
            raw = steps.inputs.features[first : first + len(acting)]
            break_ties(outputs, raw, inputs.masks, self.spec.candidate_rows.context)
        return outputs, parameters, rnn_state

    def _distribution(self, parameters: Floats) -> Distribution:
        return self._kind(self.spec.actions.branches, parameters)


@kernel()
def _choose(
    table: NDArray[np.uint8],
    offsets: Offsets,
    acting: Flags,
    random: RandomStates,
    noise: float,
    version: int,
    distribution: Distribution,
    outputs: Floats,
) -> None:
    """Sample each row's action from the network's `outputs`, and write it into the `table`."""
    versions, _, masks, actions, log_probs = fields_of(table, offsets)
    if noise == _GIVEN:
        scratch = np.empty(actions.shape[1], np.float32)
        for row in range(len(acting)):
            chance = distribution.chance(outputs[row], masks[row], actions[row], scratch)
            log_probs[row] = math.log(chance)
        return
    for row in range(len(acting)):
        log_prob, state = distribution.sample(
            outputs[row], masks[row], random[row], noise, actions[row]
        )
        versions[row], log_probs[row] = version, log_prob
        if acting[row]:
            random[row] = state


@cache
def _fused_kernel(kind: type[Distribution], actor_type: type[FusedActor]) -> Callable[..., bool]:
    """A kernel that does all of `Sampler.sample`, and returns whether every step was usable.

    Passing a NamedTuple from Python costs more than running a small network, so the distribution
    and the actor are built inside. The kernel holds the GIL, so threads can share working memory.
    """

    @kernel(variant=f"{TARGET.name}_{kind.__name__}_{actor_type.__name__}")
    def sample_fused(
        table: NDArray[np.uint8],
        first: int,
        offsets: Offsets,
        acting: Flags,
        random: RandomStates,
        noise: float,
        version: int,
        largest: float,
        branches: Any,
        parameters: Floats,
        fields: tuple[Any, ...],
        scaling: Floats,
    ) -> bool:
        rows, distribution = table[first : first + len(acting)], kind(branches, parameters)
        actor = actor_type(fields)
        return sample_rows(
            rows, offsets, acting, random, noise, version, largest, distribution, actor, scaling
        )

    return sample_fused


@merged_into_callers
@inner_with_arrays
def sample_rows(
    table: NDArray[np.uint8],
    offsets: Offsets,
    acting: Flags,
    random: RandomStates,
    noise: float,
    version: int,
    largest: float,
    distribution: Any,
    actor: FusedActor,
    scaling: Floats,
) -> bool:
    """`Sampler.sample` for a FusedActor. Returns False, writing nothing, if a step is unusable."""
    if find_unusable(table, offsets, distribution.branches, acting, largest) != NONE:
        return False
    _, features, masks, _, _ = fields_of(table, offsets)
    outputs = actor.outputs_for(features, masks, scaling)
    _choose(table, offsets, acting, random, noise, version, distribution, outputs)
    return True
