"""DQN (Mnih et al., 2015), with double Q-learning and n-step returns.

    (Q(s, a) - y)^2 / 2, with y = r_0 + ... + gamma^(n-1) r_(n-1) + gamma^n Q'(s_n, a_n)

a_n is the legal action that Q, and not its target Q', rates highest (van Hasselt, Guez and Silver,
2016, equation 4). The n steps are not corrected for exploration, as in Rainbow (Hessel et al.,
2018, equation 2). We depart from these in moving Q' a little at every step, and in scaling rewards
where they clip them. An action of several branches is worth the sum of its choices' values.

A policy from `init_from` is at first held to the actions that it takes, by the large-margin loss of
Hester et al. (2018): its outputs may be those of `imitate`, which are not yet values.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paceline.algorithms.base import TaskTraits
from paceline.algorithms.off_policy import (
    FITTING_STEPS,
    OffPolicy,
    OffPolicyOptions,
    Tally,
    budget_of,
    fitting_algorithms,
)
from paceline.data.model_spec import EPSILON_GREEDY, ModelSpec
from paceline.engines.base import ACTOR, Floats, Indices, Metrics, Rates
from paceline.engines.kernels.layers import (
    NOT_TO_INPUTS,
    ZERO,
    Net,
    aligned,
    backward,
    pitch_for,
    propagate,
)
from paceline.engines.kernels.replay import Replayed, copy_inputs, gather
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.kernels.vectors import Pointer, at
from paceline.engines.replay import Nets, Transitions
from paceline.errors import OptionError
from paceline.options import option
from paceline.runtime.jit import inner

if TYPE_CHECKING:
    from torch import Tensor

    from paceline.engines.torch.model import Model

# For rewards of REWARD_SIZE: the lead that a trained policy's action keeps over the others, and the
# weight of that loss. Both fall to 0 over _EASING_STEPS gradient steps after the fitting.
_MARGIN, _CAUTION, _EASING_STEPS = 2.0, 1.0, 10_000
_NONE = -1


class DqnOptions(OffPolicyOptions):
    """DQN"""

    epsilon: float = option(0.02, "share of random actions, once it has fallen", ge=0, le=1)
    exploration_steps: int = option(
        10_000, "steps over which that share falls from 1", chosen=True, ge=0
    )


class Dqn(OffPolicy):
    """DQN, for discrete actions. The model's actor is the Q-function."""

    options = DqnOptions
    action_distribution = EPSILON_GREEDY
    changeable = (*OffPolicy.changeable, "epsilon", "exploration_steps")
    unused = (*OffPolicy.unused, "vf_lr", "noise_exponent")
    columns = ("Epsilon", "GradSteps", "ReplaySize")
    copied_parameter = 0.02

    def check_model(self, spec: ModelSpec) -> None:
        super().check_model(spec)
        if spec.actions.gaussians:
            raise OptionError(
                f"dqn needs discrete actions, without a Box. {fitting_algorithms(spec.actions)}"
            )

    def task_defaults(self, options: Any, task: TaskTraits) -> dict[str, Any]:
        images, warm = task.model == "cnn", options.init_from is not None
        return super().task_defaults(options, task) | {
            "hidden": (512,) if images else (128, 128),
            "lr": 3e-4 if images else 1e-3,
            "minibatch_size": 32 if images else 128,
            "updates_per_step": 0.25 if images else 0.5,
            "n_step": 3,
            "exploration_steps": 0 if warm else min(budget_of(options) // 5, 250_000),
        }

    def loss(
        self, spec: ModelSpec, options: Any, tally: Tally, draws: int, random: np.random.Generator
    ) -> "DqnLoss":
        left = 1 - (tally.gradient_steps - FITTING_STEPS) / _EASING_STEPS
        left = tally.warm * min(max(left, 0.0), 1.0)
        return DqnLoss(spec.actions.branches, _CAUTION * left, _MARGIN * left)

    def rates(self, options: Any, tally: Tally) -> Rates:
        return {ACTOR: options.lr}

    def own_parameter(self, options: Any, tally: Tally, learned: float | None) -> float:
        """Epsilon. A new policy has nothing to be greedy about until it has begun to learn."""
        if not (tally.warm or tally.gradient_steps):
            return 1.0
        left = 1 - tally.steps / options.exploration_steps if options.exploration_steps else 0
        return float(options.epsilon + (1 - options.epsilon) * max(left, 0))

    def report(self, metrics: Metrics, own_parameter: float, reward_unit: float) -> Metrics:
        units = {"LossV": reward_unit**2, "AverageVVals": reward_unit}
        columns = {name: value * units.get(name, 1) for name, value in metrics.items()}
        return columns | {"Epsilon": own_parameter}


class DqnLoss(NamedTuple):
    """The squared error of the Q-function, and `caution` times the large-margin loss."""

    branches: Indices
    caution: float
    margin: float

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("LossV", "AverageVVals")

    @property
    def tracked(self) -> str:
        return ACTOR

    def torch(
        self, model: "Model", target: "Model", batch: Transitions
    ) -> tuple["Tensor", Sequence["Tensor"]]:
        import torch

        sizes = self.branches.tolist()

        def best(scores: "Tensor", masks: "Tensor") -> "Tensor":
            parts = scores.where(masks, -torch.inf).split(sizes, dim=1)
            return torch.stack([part.argmax(dim=1) for part in parts], dim=1) + firsts

        firsts = torch.as_tensor(self.branches.cumsum() - self.branches, device=batch.masks.device)
        with torch.no_grad():
            greedy = best(model.module.actor(model.encode(*batch.next_inputs)), batch.next_masks)
            following = target.module.actor(target.encode(*batch.next_inputs)).gather(1, greedy)
            targets = batch.returns + batch.discounts * following.sum(dim=1)
        outputs = model.module.actor(model.encode(*batch.inputs))
        taken = batch.actions.long() + firsts
        values = outputs.gather(1, taken).sum(dim=1)
        errors = (values - targets).square()
        loss = errors / 2
        if self.caution:
            raised = outputs + torch.full_like(outputs, self.margin).scatter(1, taken, 0.0)
            rivals = raised.gather(1, best(raised, batch.masks)).sum(dim=1)
            loss = loss + self.caution * (rivals - values)
        return loss.mean(), (errors, values)

    def fused(self, nets: Nets, replayed: Replayed) -> "FusedDqn":
        return FusedDqn(nets.actor, nets.target_actor, replayed, *self, aligned(BLOCK_ROWS))


class FusedDqn(NamedTuple):
    """The same, with its gradient written out. Arrays of a block are [choice, row]."""

    online: Net
    target: Net
    replayed: Replayed
    branches: Indices
    caution: float
    margin: float
    targets: Floats  # room for each row's

    def differentiate_draws(
        self, group: int, first: int, count: int, share: Any, gradient: Floats, totals: Floats
    ) -> None:
        online, replayed, branches, targets = (
            self.online,
            self.replayed,
            self.branches,
            self.targets,
        )
        pitch, table, masks_at = pitch_for(count), replayed.bytes, replayed.masks_at
        slots = replayed.followers[first : first + count]
        gather(online, replayed, slots, pitch)
        copy_inputs(online, self.target, pitch)
        outputs, later = propagate(online, pitch), propagate(self.target, pitch)
        for r in range(count):
            start, following = 0, ZERO
            for size in branches:
                mask = (slots[r], masks_at)
                choice = _best(at(outputs, r), pitch, table, mask, start, size, start - size, ZERO)
                start, following = start + size, following + later[choice * pitch + r]
            targets[r] = replayed.returns[first + r] + replayed.discounts[first + r] * following

        slots, floats = replayed.slots[first : first + count], replayed.floats
        gather(online, replayed, slots, pitch)
        outputs, delta = propagate(online, pitch), at(online.deltas, 0)
        for n in range(online.widths[-1] * pitch):
            delta[n] = ZERO
        actions, caution = len(replayed.float_columns), share * np.float32(self.caution)
        margin, squares, total = np.float32(self.margin), ZERO, ZERO
        for r in range(count):
            start, value = 0, ZERO
            for branch in range(len(branches)):
                value += outputs[(start + int(floats[slots[r], actions + branch])) * pitch + r]
                start += branches[branch]
            start, error = 0, value - targets[r]
            squares, total = squares + error * error, total + value
            for branch in range(len(branches)):
                taken, size = start + int(floats[slots[r], actions + branch]), branches[branch]
                delta[taken * pitch + r] += share * error
                if caution:
                    mask = (slots[r], masks_at)
                    rival = _best(at(outputs, r), pitch, table, mask, start, size, taken, margin)
                    delta[rival * pitch + r] += caution
                    delta[taken * pitch + r] -= caution
                start += size
        totals[0] += squares
        totals[1] += total
        backward(online, gradient, outputs, pitch, NOT_TO_INPUTS)


@inner
def _best(
    values: Pointer,
    pitch: int,
    table: Any,
    mask: tuple[int, int],
    start: int,
    size: int,
    taken: int,
    margin: Any,
) -> int:
    """The legal choice of one branch with the highest value, once all but `taken` have gained the
    `margin`. `mask` is where the row's begins in `table`."""
    best, top = _NONE, ZERO
    for j in range(start, start + size):
        value = values[j * pitch] + (ZERO if j == taken else margin)
        if table[mask[0], mask[1] + j] and (best == _NONE or value > top):
            best, top = j, value
    return max(best, start)
