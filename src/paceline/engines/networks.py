"""The state of one policy that training changes."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from paceline.data.model_spec import ModelSpec
from paceline.data.weights import Weights
from paceline.engines.base import Floats, Rates
from paceline.engines.normalizer import Normalizer
from paceline.options import EngineOptions

if TYPE_CHECKING:
    from torch import Tensor

_ADAM_STATE = ("first_moments", "second_moments", "adam_steps")


class Networks(ABC):
    """The parameters of an actor and its critics, with Adam, the normaliser and target networks.

    Each engine stores the arrays in its own way, and gives access to them by name:

        parameters                       all parameters, flat, in the same order on both engines
        first_moments, second_moments    Adam's moments, in the order of the trained parameters
        adam_steps                       Adam's number of steps, for the actor and for the critic
        targets                          the target networks' parameters, after `add_targets`
        log_std, epsilon, ...            the part of `parameters` that the distribution so names
    """

    def __init__(self, spec: ModelSpec, options: EngineOptions) -> None:
        self.normalizer = Normalizer(spec, options.normalize_obs)
        self.max_grad_norm = options.max_grad_norm  # a learner may change it between steps
        self.tau = 0.0  # how far the target networks move towards the parameters at each step
        self._saved_names = ["parameters", *_ADAM_STATE]

    @abstractmethod
    def read(self, name: str) -> NDArray[Any]:
        """Return a copy of the named array."""

    @abstractmethod
    def write(self, name: str, values: NDArray[Any] | float) -> None:
        """Overwrite the named array. A single number fills it."""

    @abstractmethod
    def step(self, gradient: "Floats | Tensor", rates: Rates) -> float:
        """Clip the flat gradient and take one Adam step, for each network in `rates`.

        Returns the norm before clipping: the actor's if it is in `rates`, or else the critic's.
        """

    def add_targets(self) -> None:
        """Create target networks as a copy of the current parameters."""
        self.write("targets", self.read("parameters"))
        self._saved_names.append("targets")

    def start_from(self, weights: Weights) -> None:
        """Take the normaliser and parameters of another run's policy, which may lack a critic."""
        parameters = self.read("parameters")
        parameters[: len(weights.parameters)] = weights.parameters
        self.write("parameters", parameters)
        self.normalizer.moments["features"].adopt(*weights.scaling[:2])

    def restart_optimizer(self) -> None:
        """Make Adam forget all earlier gradients."""
        for name in _ADAM_STATE:
            self.write(name, 0)

    def state(self) -> dict[str, NDArray[Any]]:
        """Return copies of the arrays that a checkpoint holds."""
        return {name: self.read(name) for name in self._saved_names}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        for name in self._saved_names:
            self.write(name, state[name])
