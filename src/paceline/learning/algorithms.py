"""Algorithms: ours, and the class that users derive theirs from."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from paceline.config import Options
from paceline.engines.base import Floats, Minibatch
from paceline.errors import OptionError, did_you_mean
from paceline.imports import Reference
from paceline.learning.advantages import Trajectories

if TYPE_CHECKING:
    from torch import Tensor


class Algorithm:
    """PPO. Derive from it and replace what differs."""

    critic: ClassVar[bool] = True  # whether there is a value function
    central_critic: ClassVar[bool] = False  # whether it also reads the global state
    whole_episodes: ClassVar[bool] = False  # `episodes_per_update` in place of `rollout_len`
    defaults: ClassVar[Mapping[str, Any]] = {}  # for options that the user leaves out

    def advantages(self, steps: Trajectories, options: Options) -> tuple[Floats, Floats]:
        """For each step: the advantage, and the return that the critic should predict."""
        advantages, returns = steps.gae(options.gamma, options.lam)
        return _standardized(advantages), returns

    def policy_loss(self, batch: Minibatch, options: Options) -> "Tensor":
        ratio = batch.log_ratios().exp()
        held = ratio.clamp(1 - options.clip, 1 + options.clip)
        gain = (ratio * batch.advantages).minimum(held * batch.advantages)
        return -_with_entropy_bonus(gain, batch, options)

    def value_loss(self, batch: Minibatch, options: Options) -> "Tensor":
        return (batch.values - batch.returns).square().mean()

    def metrics(self, steps: Trajectories, options: Options) -> Mapping[str, float]:
        """More columns for this update's row of the history."""
        return {}

    def after_update(self, row: Mapping[str, float]) -> None:
        """Called with each new row of the history."""

    def fused_objective(self) -> Literal["clipped", "plain"] | None:
        """The fused engine's equivalent of the two losses; None once either is replaced."""
        losses = [getattr(loss, "__func__", None) for loss in (self.policy_loss, self.value_loss)]
        if losses == [Algorithm.policy_loss, Algorithm.value_loss]:
            return "clipped"
        return "plain" if losses == [Reinforce.policy_loss, Algorithm.value_loss] else None


class Mappo(Algorithm):
    central_critic = True


class Reinforce(Algorithm):
    """The plain policy gradient, with a learned baseline."""

    whole_episodes = True
    defaults: ClassVar[Mapping[str, Any]] = {"lam": 1.0}

    def advantages(self, steps: Trajectories, options: Options) -> tuple[Floats, Floats]:
        advantages, _ = steps.gae(options.gamma, options.lam)
        _, returns = steps.gae(options.gamma, 1.0)
        return _standardized(advantages), returns

    def policy_loss(self, batch: Minibatch, options: Options) -> "Tensor":
        return -_with_entropy_bonus(batch.log_probs * batch.advantages, batch, options)


class Vpg(Reinforce):
    """The plain policy gradient on returns-to-go. Even their mean would be a baseline."""

    critic = False

    def advantages(self, steps: Trajectories, options: Options) -> tuple[Floats, Floats]:
        returns = steps.returns_to_go(options.gamma)
        return returns, returns


BUILT_IN: dict[str, type[Algorithm]] = {
    "ppo": Algorithm,
    "ippo": Algorithm,  # PPO, on rows that are agents
    "mappo": Mappo,
    "reinforce": Reinforce,
    "vpg": Vpg,
}


def find_algorithm(algo: object) -> Algorithm:
    """From a built-in name, `module:name`, a class or an instance."""
    found = algo
    if isinstance(algo, str):
        found = Reference.parse(algo).load() if ":" in algo else BUILT_IN.get(algo.lower())
        if found is None:
            raise OptionError(
                f"There is no algo {algo!r}.{did_you_mean(algo, BUILT_IN)} Choose from "
                f"{', '.join(BUILT_IN)}, or name your own as module:name."
            )
    if isinstance(found, type) and issubclass(found, Algorithm):
        found = found()
    if not isinstance(found, Algorithm):
        raise OptionError(f"The algo {algo!r} does not derive from paceline.Algorithm.")
    return found


def _standardized(advantages: Floats) -> Floats:
    centred: Floats = advantages - advantages.mean()
    return centred / np.float32(centred.std(dtype=np.float64) + 1e-8)


def _with_entropy_bonus(gain: "Tensor", batch: Minibatch, options: Options) -> "Tensor":
    return (gain + options.ent_coef * batch.entropy if options.ent_coef else gain).mean()
