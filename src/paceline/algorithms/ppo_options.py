"""The options of PPO and of the algorithms that derive from it."""

from paceline.algorithms.base import LearningOptions
from paceline.options import option

# These options adapt during a run, unless the user or a task default sets them. See adaptation.py,
# and for the last, data/growing_rollouts.py.
ADAPTIVE = {
    *("gamma", "lam", "lr", "vf_lr", "ent_coef", "noise_exponent", "kl_coef", "max_grad_norm"),
    "rollout_len",
}


class PpoOptions(LearningOptions):
    """PPO and REINFORCE"""

    epochs: int = option(10, "passes over each update's data", chosen=True, ge=1)
    vf_iters: int = option(20, "reinforce: baseline steps an update", ge=1)
    lam: float = option(
        0.95, "lambda of generalised advantage estimation; or auto", chosen=True, ge=0, le=1
    )
    stretch_horizon: bool = option(
        False, "raise gamma and lam where rewards come too late for them", chosen=True
    )
    clip: float = option(0.2, "how far PPO lets a probability ratio move from 1", gt=0)
    kl_coef: float = option(
        0.0, "weight of PPO's penalty on the KL of an update; or auto", chosen=True, ge=0
    )
    ent_coef: float = option(0.01, "weight of the entropy bonus; or auto", chosen=True, ge=0)
    vf_coef: float = option(0.5, "weight of the value loss", ge=0)
    target_kl: float | None = option(
        0.05, "stop the policy's epochs after one whose mean KL is higher; none for never", gt=0
    )

    def adaptive(self) -> set[str]:
        return ADAPTIVE - self.model_fields_set
