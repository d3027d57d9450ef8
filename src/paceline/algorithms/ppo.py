"""PPO (Schulman et al., 2017), as the class that users derive their own algorithms from.

IPPO runs PPO on each agent's own steps, and MAPPO (Yu et al., 2022) adds a central critic. On stale
data we use the decoupled objective of Hilton, Cobbe and Schulman (2022): the ratio is clipped
around the policy that the update starts from, and each step gets the importance weight (that
policy's probability) / (the acting policy's). Unlike the paper, we cap this weight.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.base import BaseAlgorithm, Learner, LearnerSetup, TaskTraits
from paceline.algorithms.ppo_defaults import choose_defaults
from paceline.algorithms.ppo_fused import LARGE_ADVANTAGE, ClippedObjective, Objective
from paceline.algorithms.ppo_learner import PpoLearner
from paceline.algorithms.ppo_loss import Minibatch
from paceline.algorithms.ppo_options import PpoOptions
from paceline.engines.base import Floats

if TYPE_CHECKING:
    from torch import Tensor


class Algorithm(BaseAlgorithm[PpoOptions]):
    """PPO. Derive from it and replace what differs."""

    # The compiled form of `policy_loss`. It does not apply to a subclass that replaces a loss.
    fused_objective: ClassVar[type[Objective]] = ClippedObjective
    anchors_features: ClassVar[bool] = False  # whether the normaliser keeps its first mean
    data_parallel = True
    options = PpoOptions
    changeable = (
        *("lr", "vf_lr", "anneal_lr", "gamma", "lam", "clip", "ent_coef", "vf_coef", "target_kl"),
        *("max_grad_norm", "epochs", "vf_iters", "minibatch_size", "kl_coef"),
    )

    def advantages(self, steps: Trajectories, options: PpoOptions) -> tuple[Floats, Floats]:
        """Estimate each step's advantage, and the return that the critic should predict.

        Args:
            steps: The update's steps, one trajectory after another. It has the NumPy arrays
                `rewards`, `values`, `next_values`, `ends` and `weights` of shape [step], and
                `features` and `actions` of shape [step, ...]. Its methods are `gae`,
                `returns_to_go` and `standardize`.
            options: The run's options, as attributes.

        Returns:
            The advantages and the returns, each of shape [step]. Returns are in the rewards' units.
        """
        advantages, returns = steps.gae(options.gamma, options.lam)
        return steps.standardize(advantages), returns

    def policy_loss(self, batch: Minibatch, options: PpoOptions) -> "Tensor":
        """Compute the policy's loss on one minibatch, including the entropy bonus.

        Args:
            batch: The minibatch as PyTorch tensors of shape [step, ...]. `log_probs`, `entropy`,
                `values` and `outputs` have gradients. `old_log_probs`, `advantages`, `returns`,
                `features` and `actions` do not.
            options: The run's options, as attributes.

        Returns:
            A scalar tensor to minimise.
        """
        log_ratio = batch.log_ratios()
        ratio = log_ratio.exp()
        widening = 1 / LARGE_ADVANTAGE if options.kl_coef else 0.0
        reach = options.clip * (widening * batch.advantages.abs()).clamp(min=1)
        clipped = ratio.clamp(1 - reach, 1 + reach)
        gain = (ratio * batch.advantages).minimum(clipped * batch.advantages)
        return -entropy_bonus(gain - options.kl_coef * (ratio - 1 - log_ratio), batch, options)

    def value_loss(self, batch: Minibatch, options: PpoOptions) -> "Tensor":
        """Compute the critic's loss on one minibatch.

        Args:
            batch: The minibatch, as for `policy_loss`. Its `values` and `returns` have the shape
                [step], and are standardised alike.
            options: The run's options, as attributes.

        Returns:
            A scalar tensor to minimise, which Paceline multiplies by `vf_coef`.
        """
        return (batch.values - batch.returns).square().mean()

    def metrics(self, steps: Trajectories, options: PpoOptions) -> Mapping[str, float]:
        """Add columns to this update's row of the history.

        Args:
            steps: The update's steps, as for `advantages`.
            options: The run's options, as attributes.

        Returns:
            A number for each new column, by the column's name.
        """
        return {}

    def has_fused_loss(self) -> bool:
        owners = (self, *type(self).__mro__)
        owner = next(o for o in owners if vars(o).keys() & {"policy_loss", "value_loss"})
        # A cached kernel refers to its objective's class, which later runs must be able to import.
        return "fused_objective" in vars(owner) and owner.__module__.startswith("paceline.")

    def engine_only_fields(self) -> tuple[str, ...]:
        fields = ("pixels", "states", "rnn_state", "masks")
        built_in = type(self).__module__.startswith("paceline.")  # a subclass may read features
        return (*fields, "features") if built_in else fields

    def task_defaults(self, options: PpoOptions, task: TaskTraits) -> dict[str, Any]:
        defaults = choose_defaults(task, options, whole_episodes=self.whole_episodes)
        # The best choice often flips at a threshold, and ReLU learns such a sharp edge sooner. The
        # copy that `imitate` makes keeps tanh: with ReLU it is too sure to explore off that edge.
        if task.model == "mlp" and not (task.gaussians or self.whole_episodes):
            defaults["activation"] = "relu"
        # A subclass's own advantages may be in any unit, so no fixed KL weight suits them.
        if type(self).advantages is not Algorithm.advantages:
            defaults["kl_coef"] = 0.0
        may_raise_lam = "lam" not in options.model_fields_set or options.lam == 1
        defaults["stretch_horizon"] = "gamma" not in options.model_fields_set and may_raise_lam
        return defaults

    def make_learner(self, options: PpoOptions, setup: LearnerSetup) -> Learner:
        return PpoLearner(self, options, setup)


class Mappo(Algorithm):
    """PPO with a critic that also reads the global state."""

    central_critic = True


def entropy_bonus(gain: "Tensor", batch: Minibatch, options: PpoOptions) -> "Tensor":
    """Add the entropy bonus to `gain`, the objective of each step, and return the mean."""
    return (gain + options.ent_coef * batch.entropy if options.ent_coef else gain).mean()
