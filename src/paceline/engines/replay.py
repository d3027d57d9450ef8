"""What an engine offers an algorithm that replays experience."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from paceline.data.replay_buffer import Draws, ReplayBuffer
from paceline.engines.base import Floats, Metrics, Rates
from paceline.engines.kernels.layers import Net
from paceline.engines.kernels.replay import Replayed, ReplayModel

if TYPE_CHECKING:
    from torch import Tensor


class Nets(NamedTuple):
    """The fused engine's networks, with one thread's working memory."""

    actor: Net
    critics: tuple[Net, ...]
    target_actor: Net
    target_critics: tuple[Net, ...]


class Transitions(NamedTuple):
    """One minibatch as PyTorch tensors of [step, ...]."""

    draws: slice  # which of the Draws they are
    inputs: tuple["Tensor", "Tensor"]  # standardised features, and pixels
    masks: "Tensor"
    actions: "Tensor"
    returns: "Tensor"
    discounts: "Tensor"
    next_inputs: tuple["Tensor", "Tensor"]
    next_masks: "Tensor"


class ReplayLoss(Protocol):
    """What to minimise on drawn steps, in a form for each engine."""

    @property
    def metrics(self) -> Sequence[str]:
        """The names of the means to report."""

    @property
    def tracked(self) -> str:
        """The network whose target it reads."""

    def fused(self, nets: Nets, replayed: Replayed) -> ReplayModel: ...

    def torch(
        self, model: Any, target: Any, batch: Transitions
    ) -> tuple["Tensor", Sequence["Tensor"]]:
        """From two torch Models: the loss, and each of `metrics` for each step or as their mean."""


class ReplayNetworks(Protocol):
    """An engine's actor and critics, with target networks that follow them."""

    def descend(
        self,
        loss: ReplayLoss,
        buffer: ReplayBuffer,
        draws: Draws,
        steps: int,
        rates: Rates,
        tau: float,
    ) -> Metrics:
        """Take an Adam step on each of so many equal parts of `draws`, and after each move the
        targets by `tau` of the way. Adds GRAD_NORM, of the first network that moves."""

    def flat_parameters(self) -> Floats:
        """A copy of all the parameters."""

    def state(self) -> dict[str, NDArray[Any]]:
        """An Engine's, and the flat `targets`."""

    def restore(self, state: dict[str, NDArray[Any]]) -> None: ...

    @property
    def own_parameter(self) -> float:
        """The one that the Distribution has, which may be set."""

    @own_parameter.setter
    def own_parameter(self, value: float) -> None: ...

    def set_max_grad_norm(self, limit: float | None) -> None: ...
