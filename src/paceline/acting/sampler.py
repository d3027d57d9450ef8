"""Choosing actions. Actors, agents, the server and `Policy` all do it here."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import Inputs
from paceline.data.steps import NONE, ONE_ROW, Flags, Offsets, StepTable, fields_of, find_unusable
from paceline.data.weights import Weights
from paceline.engines.base import Floats, Network
from paceline.engines.distributions import Distribution, RandomStates, distribution_of
from paceline.engines.fused import FusedNetwork
from paceline.engines.kernels.network import infer
from paceline.engines.kernels.target import TARGET
from paceline.engines.noise import MODE
from paceline.engines.normalizer import standardize
from paceline.runtime.jit import inner_with_arrays, kernel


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
        self._scaling = np.zeros((3, spec.observations.features), np.float32)
        self._kind, self._fused = distribution_of(spec), None
        if isinstance(network, FusedNetwork):
            self._fused = (
                spec.actions.branches,
                network.distribution_parameters,
                network.net[:],
                self._scaling,
            )
        if weights:
            self.load(weights)

    def load(self, weights: Weights) -> None:
        self.version, self._scaling[:] = weights.version, weights.scaling
        self.network.load(weights.parameters)
        if self._least_exponent is not None:
            self.noise_exponent = float(max(self._least_exponent, weights.noise_exponent))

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
        table, offsets, version = steps.bytes, steps.offsets, self.version
        noise = MODE if mode else self.noise_exponent
        if self._fused:
            sample = _fused_kernel(self._kind)
            if not sample(
                table, first, offsets, acting, random, noise, version, steps.largest, *self._fused
            ):
                steps.check(acting, first)  # raises, with the reason
            return None
        outputs, parameters, rnn_state = self.network.forward(self.inputs(steps, acting, first))
        distribution = self._distribution(parameters)
        _choose(table[first:], offsets, acting, random, noise, version, distribution, outputs)
        return rnn_state if self.spec.rnn_size else None

    def inputs(self, steps: StepTable, acting: Flags, first: int = 0) -> Inputs:
        """Check the rows from `first` on, and return their standardised inputs for the network."""
        steps.check(acting, first)
        inputs = Inputs._make(part[first : first + len(acting)].copy() for part in steps.inputs)
        return inputs._replace(features=standardize(inputs.features, *self._scaling))

    def for_kernel(self) -> tuple[Distribution, Any, Floats]:
        """The last three arguments of `sample_rows`. Only a fused MLP has them."""
        assert self._fused
        _, parameters, net, scaling = self._fused
        return self._distribution(parameters), net, scaling

    def probabilities(self, step: StepTable) -> Floats:
        """The probability of each discrete choice, for a table of one step."""
        outputs, parameters, _ = self.network.forward(self.inputs(step, ONE_ROW))
        return self._distribution(parameters).probabilities(outputs[0], step.masks[0])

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
    for row in range(len(acting)):
        log_prob, state = distribution.sample(
            outputs[row], masks[row], random[row], noise, actions[row]
        )
        versions[row], log_probs[row] = version, log_prob
        if acting[row]:
            random[row] = state


@cache
def _fused_kernel(kind: type[Distribution]) -> Callable[..., bool]:
    """A kernel that does all of `Sampler.sample`, and returns whether every step was usable.

    Passing a NamedTuple from Python costs more than running a small network, so the distribution is
    built inside. The kernel holds the GIL, which lets threads share the network's working memory.
    """

    @kernel(variant=f"{TARGET.name}_{kind.__name__}")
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
        net: tuple[Any, ...],
        scaling: Floats,
    ) -> bool:
        rows, distribution = table[first : first + len(acting)], kind(branches, parameters)
        return sample_rows(
            rows, offsets, acting, random, noise, version, largest, distribution, net, scaling
        )

    return sample_fused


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
    net: tuple[Any, ...],
    scaling: Floats,
) -> bool:
    """`Sampler.sample` for the fused MLP. Returns False, writing nothing, if a step is unusable."""
    if find_unusable(table, offsets, distribution.branches, acting, largest) != NONE:
        return False
    features = standardize(fields_of(table, offsets)[1], scaling[0], scaling[1], scaling[2])
    _choose(table, offsets, acting, random, noise, version, distribution, infer(net, features))
    return True
