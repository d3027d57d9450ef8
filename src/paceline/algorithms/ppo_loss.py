"""PPO's losses, as the Loss that engines take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from paceline.algorithms import ppo_fused
from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.ppo_options import PpoOptions
from paceline.data.layers import ACTOR, CRITIC
from paceline.engines.base import Floats
from paceline.engines.distributions import Distribution
from paceline.engines.interface import Columns
from paceline.engines.kernels.network import FusedLosses
from paceline.errors import TrainingError

if TYPE_CHECKING:
    from torch import Tensor


class Minibatch(NamedTuple):
    """What a loss is computed from: PyTorch tensors of shape [step, ...]."""

    # From the model, with gradients.
    log_probs: "Tensor"  # of the actions that were taken
    entropy: "Tensor"
    values: "Tensor"  # in the units of `returns`; zeros where the critic is not run
    outputs: "Tensor"  # the unmasked logits, then the Gaussian means
    # From the data.
    old_log_probs: "Tensor"  # under the weights that the update starts from
    advantages: "Tensor"
    returns: "Tensor"
    features: "Tensor"
    actions: "Tensor"

    def log_ratios(self) -> "Tensor":
        """Return log(new probability / old probability) of each step's action."""
        return (self.log_probs - self.old_log_probs).clamp(max=ppo_fused.MAX_LOG_RATIO)


class PpoVariant(Protocol):
    """The members of `paceline.Algorithm` that its loss and its learner use."""

    critic: ClassVar[bool]
    whole_episodes: ClassVar[bool]
    anchors_features: ClassVar[bool]
    fused_objective: ClassVar[type[ppo_fused.Objective]]

    def advantages(self, steps: Trajectories, options: PpoOptions) -> tuple[Floats, Floats]: ...
    def policy_loss(self, batch: Minibatch, options: PpoOptions) -> "Tensor": ...
    def value_loss(self, batch: Minibatch, options: PpoOptions) -> "Tensor": ...
    def metrics(self, steps: Trajectories, options: PpoOptions) -> Mapping[str, float]: ...
    def has_fused_loss(self) -> bool: ...
    def save_state(self) -> Any: ...
    def load_state(self, state: Any) -> None: ...


class PpoLoss(NamedTuple):
    """The policy loss plus `vf_coef` times the value loss, of whichever `networks` are trained."""

    algorithm: PpoVariant
    options: PpoOptions
    networks: tuple[str, ...]
    metrics: tuple[str, ...]

    def constants(self) -> tuple[float, ...] | None:
        options = self.options
        values = (options.clip, options.kl_coef, options.ent_coef, options.vf_coef)
        return values if self.algorithm.has_fused_loss() else None

    def torch(self, forward: Mapping[str, "Tensor"]) -> "Tensor":
        if CRITIC not in self.networks:
            return self.torch_metric("LossPi", forward)
        value_loss, vf_coef = self.torch_metric("LossV", forward), self.options.vf_coef
        if ACTOR not in self.networks:
            return vf_coef * value_loss
        return self.torch_metric("LossPi", forward).add(value_loss, alpha=vf_coef)

    def torch_metric(self, name: str, forward: Mapping[str, "Tensor"]) -> "Tensor":
        batch, options = Minibatch(**forward), self.options
        if name == "Entropy":
            return batch.entropy
        if name == "ClipFrac":
            return ((batch.log_ratios().exp() - 1).abs() > options.clip).float()
        if name == "KL":  # (ratio - 1) - log(ratio) estimates KL(old, new) without bias
            log_ratios = batch.log_ratios()
            return log_ratios.expm1() - log_ratios
        method = "policy_loss" if name == "LossPi" else "value_loss"
        loss: Tensor = getattr(self.algorithm, method)(batch, options)
        if not isinstance(loss, type(batch.values)) or loss.ndim:
            got = f"the shape {list(loss.shape)}" if hasattr(loss, "shape") else repr(loss)
            raise TrainingError(f"{method}() must return one number as a tensor, not {got}.")
        return loss

    def fused(self, columns: Columns, distribution: Distribution) -> FusedLosses:
        clip, ent_coef = float(self.options.clip), float(self.options.ent_coef)
        data = (columns[name] for name in ("masks", "actions", "old_log_probs", "advantages"))
        objective = self.algorithm.fused_objective(clip, float(self.options.kl_coef))
        policy_loss = ppo_fused.FusedPolicyLoss(objective, distribution, clip, ent_coef, *data)
        value_loss = ppo_fused.FusedValueLoss(float(self.options.vf_coef), columns["returns"])
        return FusedLosses(policy_loss, value_loss, ppo_fused.METRICS)
