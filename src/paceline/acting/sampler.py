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
    """Fills in the actions of one policy's steps. Between `load`s it serves many threads."""

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        weights: Weights | None = None,
        noise_exponent: float | None = None,
    ) -> None:
        """Give the run's `noise_exponent` to explore for a learner, whose weights may then ask for
        a higher one. Without it, samples are independent of each other."""
        self.spec, self.version, self.network = spec, 0, network
        self._least_exponent, self.noise_exponent = noise_exponent, float(noise_exponent or 0)
        self._scaling = np.zeros((3, spec.observations.features), np.float32)
        self._kind, self._fused = distribution_of(spec), None
        if isinstance(network, FusedNetwork):
            self._fused = (spec.actions.branches, network.log_std, network.net[:], self._scaling)
        if weights:
            self.load(weights)

    def load(self, weights: Weights) -> None:
        self.version, self._scaling[:] = weights.version, weights.scaling
        self.network.load(weights.parameters)
        if self._least_exponent is not None:
            self.noise_exponent = float(max(self._least_exponent, weights.noise_exponent))

    def warm_up(self) -> None:
        """Load the kernels, so that no step has to wait for them."""
        for count in (1, 2):  # one row is contiguous, which is another type to Numba
            steps, acting = StepTable(self.spec, count), np.ones(count, bool)
            steps.check(acting)
            self.sample(steps, acting, np.zeros(count, np.uint64), False)
            self.spec.actions.decode_each(steps.actions)

    def sample(
        self, steps: StepTable, acting: Flags, random: RandomStates, mode: bool, first: int = 0
    ) -> Floats | None:
        """Give the rows from `first` on their action (a sample, or the `mode`), its
        log-probability and the version. Returns their next recurrent state, if there is one.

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
        outputs, log_std, rnn_state = self.network.forward(self.inputs(steps, acting, first))
        distribution = self._distribution(log_std)
        _choose(table[first:], offsets, acting, random, noise, version, distribution, outputs)
        return rnn_state if self.spec.rnn_size else None

    def inputs(self, steps: StepTable, acting: Flags, first: int = 0) -> Inputs:
        """What the network reads of those rows, once they have been checked."""
        steps.check(acting, first)
        inputs = Inputs._make(part[first : first + len(acting)].copy() for part in steps.inputs)
        return inputs._replace(features=standardize(inputs.features, *self._scaling))

    def for_kernel(self) -> tuple[Distribution, Any, Floats]:
        """Of the fused MLP: the last arguments of `sample_rows`."""
        assert self._fused
        _, log_std, net, scaling = self._fused
        return self._distribution(log_std), net, scaling

    def probabilities(self, step: StepTable) -> Floats:
        """Of each choice of one step."""
        outputs, log_std, _ = self.network.forward(self.inputs(step, ONE_ROW))
        return self._distribution(log_std).probabilities(outputs[0], step.masks[0])

    def _distribution(self, log_std: Floats) -> Distribution:
        return self._kind(self.spec.actions.branches, log_std)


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
    """`Sampler.sample` in one call, which says whether every step was usable.

    Crossing from Python costs more than a small network, and most of all for a NamedTuple, so the
    distribution is made inside. It holds the GIL, which lets threads share the working memory.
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
        log_std: Floats,
        net: tuple[Any, ...],
        scaling: Floats,
    ) -> bool:
        rows, distribution = table[first : first + len(acting)], kind(branches, log_std)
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
    """`Sampler.sample` for the fused MLP. It does nothing unless every step is usable."""
    if find_unusable(table, offsets, distribution.branches, acting, largest) != NONE:
        return False
    features = standardize(fields_of(table, offsets)[1], scaling[0], scaling[1], scaling[2])
    _choose(table, offsets, acting, random, noise, version, distribution, infer(net, features))
    return True
