"""DQN (Mnih et al., 2015), with double Q-learning and n-step returns.

    (Q(s, a) - y)^2 / 2, with y = r_0 + ... + gamma^(n-1) r_(n-1) + gamma^n Q'(s_n, a_n)

Q' is the target network, and a_n is the legal action that Q rates highest (van Hasselt, Guez and
Silver, 2016, equation 4). As in Watkins's Q(lambda), a return is cut before any non-greedy action,
so exploration does not bias the values. Unlike these papers, we move Q' a little at every step, and
scale rewards instead of clipping them. engines/epsilon_greedy.py explains the values of actions
with several branches.

A policy from `init_from` may have been cloned by `imitate`, so its outputs may not be Q-values yet.
At first the large-margin loss of Hester et al. (2018) makes it keep its actions (see hold.py).

Near a log, the margin gives way to Gumbel noise. The best action under that noise is a sample from
the softmax of the values, so the same code gives the gradient of conservative Q-learning's penalty,
log sum exp Q(s, .) - Q(s, logged action).
"""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.random import Generator

from paceline.algorithms.base import TaskTraits
from paceline.algorithms.hold import Hold
from paceline.algorithms.off_policy import (
    SURPRISE,
    OffPolicy,
    OffPolicyOptions,
    ReplayLearner,
    budget_of,
    fitting_algorithms,
)
from paceline.data.layers import ACTOR
from paceline.data.model_spec import CANDIDATES_MODEL, EPSILON_GREEDY, GRID_MODEL, ModelSpec
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Indices, Metrics, Rates
from paceline.engines.epsilon_greedy import (
    MOST_COMBINATIONS,
    add_to_parts,
    adds_up_branches,
    best_actions,
    choose_best,
    places_in_tables,
    value_of,
    value_tables,
)
from paceline.engines.interface import Transitions
from paceline.engines.kernels.layers import ZERO, pitch_for
from paceline.engines.kernels.replay import Replayed, ReplayedActors
from paceline.engines.kernels.scheduler import Block
from paceline.engines.kernels.vectors import at
from paceline.errors import OptionError
from paceline.options import option

if TYPE_CHECKING:
    from torch import Tensor

    from paceline.engines.torch.model import Model

# The large-margin loss keeps the Q-value of the initial policy's action _MARGIN above all others,
# with rewards scaled to REWARD_SIZE. _CAUTION is the weight of that loss at a Hold strength of 1.
_MARGIN, _CAUTION = 2.0, 5.0
# Near a log, the weight of the penalty is this share of the values' error, and its softmax has a
# temperature of _SOFTNESS times that weight.
_LOG_CAUTION, _SOFTNESS = 0.4, 2.0
_COPYING = (0.5, 0.1)  # the weight and the temperature while the policy only copies the logger

log = logging.getLogger(__name__)


class DqnOptions(OffPolicyOptions):
    """DQN and the bandit"""

    epsilon: float = option(
        0.02, "share of random actions, once it has fallen", chosen=True, ge=0, le=1
    )
    exploration_steps: int = option(
        10_000, "steps over which that share falls from 1", chosen=True, ge=0
    )
    joint_choices: bool = option(
        True, f"value each combination of an action's branches, if at most {MOST_COMBINATIONS:,}"
    )


class Dqn(OffPolicy[DqnOptions]):
    """DQN, for discrete actions. The model's actor is the Q-function."""

    options = DqnOptions
    action_distribution = EPSILON_GREEDY
    changeable = (*OffPolicy.changeable, "epsilon", "exploration_steps")
    unused = (*OffPolicy.unused, "vf_lr", "noise_exponent")
    columns = ("Epsilon", "GradSteps", "ReplaySize")
    imitated_exploration = ("epsilon", 0.02)
    greedy = stays_near_logs = True

    def check_model(self, spec: ModelSpec) -> None:
        super().check_model(spec)
        if spec.actions.gaussians:
            raise OptionError(
                f"dqn needs discrete actions, without a Box. {fitting_algorithms(spec.actions)}"
            )
        if adds_up_branches(spec):
            log.warning(
                f"This dqn policy takes an action of {spec.actions.space} to be worth the sum of "
                "its choices, so it cannot learn choices that depend on each other. A new policy "
                f"with joint_choices can, up to {MOST_COMBINATIONS:,} combinations. For more, use "
                "ppo."
            )

    def task_defaults(self, options: DqnOptions, task: TaskTraits) -> dict[str, Any]:
        images, warm = task.model == "cnn", options.init_from is not None
        defaults = super().task_defaults(options, task) | {
            "hidden": (512,) if images else (128, 128),
            "lr": 3e-4 if images else 1e-3,
            "minibatch_size": 32 if images else 128,
            "updates_per_step": 0.25 if images else 0.5,
            "n_step": 3,
            "exploration_steps": 0 if warm else _usual_exploration(options),
        }
        if task.model == GRID_MODEL:  # convolutions make a replayed step dear
            defaults |= {"hidden": (128,), "minibatch_size": 64, "updates_per_step": 0.25}
        if task.model == CANDIDATES_MODEL:
            # Every row goes through the network, so width costs more. With tanh, which is bounded,
            # choices hold up better among more rows than training had.
            defaults |= {"hidden": (64, 64), "activation": "tanh"}
        return defaults

    def preferred(self, spec: ModelSpec, outputs: Floats, masks: Flags) -> Floats:
        return best_actions(outputs, masks, spec.actions.branches)

    def loss(self, learner: ReplayLearner[DqnOptions], hold: Hold, random: Generator) -> "DqnLoss":
        spec = learner.spec
        if hold.log_noise is None:
            return DqnLoss(spec.actions.branches, hold.actions, _CAUTION * hold.strength, _MARGIN)
        if hold.strength == math.inf:
            return conservative_loss(spec, hold.actions, *_COPYING, random)
        caution = _LOG_CAUTION * hold.strength
        return conservative_loss(spec, hold.actions, caution, _SOFTNESS * caution, random)

    def rates(self, learner: ReplayLearner[DqnOptions]) -> Rates:
        return {ACTOR: learner.options.lr}

    def explore(self, learner: ReplayLearner[DqnOptions]) -> Metrics:
        options, tally = learner.options, learner.tally
        span = options.exploration_steps
        if options.init_from is not None and not tally.warm:  # the run has moved on to a new task
            span = span or _usual_exploration(options)
        left = max(1 - tally.steps / span, 0) if span and not learner.builds_on_log else 0
        epsilon = 1.0 if tally.untrained else options.epsilon + (1 - options.epsilon) * left
        learner.networks.write("epsilon", epsilon)
        return {"Epsilon": float(epsilon)}


def conservative_loss(
    spec: ModelSpec, logged: Floats, caution: float, temperature: float, random: Generator
) -> "DqnLoss":
    """Return DQN's loss plus `caution` times the penalty of conservative Q-learning."""
    noise = random.gumbel(0, temperature, len(logged) + spec.actions.logits)
    return DqnLoss(spec.actions.branches, logged, caution, 0.0, noise.astype(np.float32))


def _usual_exploration(options: DqnOptions) -> int:
    return min(budget_of(options) // 5, 250_000)


class DqnLoss(NamedTuple):
    """The squared error of the Q-function, and `caution` times the large-margin loss."""

    branches: Indices
    held_to: Floats  # for each replayed step, the action whose value must lead by `margin`
    caution: float
    margin: float
    # Added to the choices' outputs in that comparison. Draw number i reads it from index i on.
    noise: Floats = np.zeros(0, np.float32)

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("LossV", "AverageVVals", SURPRISE)

    def torch(
        self, model: "Model", target: "Model", batch: Transitions
    ) -> tuple["Tensor", Sequence["Tensor"]]:
        import torch

        branches = self.branches.tolist()

        def q_tables(outputs: "Tensor", masks: "Tensor | None" = None) -> list["Tensor"]:
            return value_tables(outputs, masks, branches, torch.where)

        def total(tables: list["Tensor"], places: list["Tensor"]) -> "Tensor":
            entries = [t.gather(1, at[:, None]) for t, at in zip(tables, places, strict=True)]
            return torch.cat(entries, dim=1).sum(dim=1)

        def best(outputs: "Tensor", masks: "Tensor") -> list["Tensor"]:
            return [table.argmax(dim=1) for table in q_tables(outputs, masks)]

        with torch.no_grad():
            greedy = best(model.module.actor(model.encode(*batch.next_inputs)), batch.next_masks)
            next_q = total(q_tables(target.module.actor(target.encode(*batch.next_inputs))), greedy)
            targets = batch.returns + batch.discounts * next_q
        outputs = model.module.actor(model.encode(*batch.inputs))
        tables = q_tables(outputs)
        values = total(tables, places_in_tables(batch.actions.long(), branches, len(tables)))
        errors = (values - targets).square()
        loss = errors / 2
        if self.caution:
            held = torch.as_tensor(self.held_to[batch.draws], device=outputs.device).long()
            parts = held + held.new_tensor(self.branches.cumsum() - self.branches)
            lowered = outputs - torch.zeros_like(outputs).scatter(1, parts, self.margin)
            if len(self.noise):
                windows = outputs.new_tensor(self.noise).unfold(0, sum(branches), 1)
                lowered[:, : sum(branches)] += windows[batch.draws]
            held_values = total(tables, places_in_tables(held, branches, len(tables)))
            loss = loss + self.caution * (total(tables, best(lowered, batch.masks)) - held_values)
        return loss.mean(), (errors, values, targets - values)

    def differentiate_draws(self, nets: ReplayedActors, replayed: Replayed, block: Block) -> None:
        """The same loss with a hand-written gradient. Outputs are stored as [output, row]."""
        first, count, share = block.units[0], len(block.units), np.float32(block.share)
        online, target, branches = nets.actor, nets.target_actor, self.branches
        width, pitch = online.widths[-1], pitch_for(count)
        # The target network is never differentiated, so its deltas are free as working memory.
        targets, best = target.deltas[0], target.deltas[1]
        slots = replayed.next_slots[first : first + count]
        outputs, target_outputs = nets.run_with_target(replayed, slots)
        for r in range(count):
            mask = replayed.bytes[slots[r], replayed.masks_at :]
            choose_best(at(outputs, r), width, pitch, mask, branches, best)
            next_q = value_of(at(target_outputs, r), width, pitch, branches, best)
            targets[r] = replayed.returns[first + r] + replayed.discounts[first + r] * next_q

        slots = replayed.slots[first : first + count]
        outputs, deltas = nets.run_actor(replayed, slots), at(online.deltas, 0)
        for n in range(width * pitch):
            deltas[n] = ZERO
        caution, squares, total, surprise = share * np.float32(self.caution), ZERO, ZERO, ZERO
        for r in range(count):
            row, delta = at(outputs, r), at(deltas, r)
            action = replayed.floats[slots[r], len(replayed.float_columns) :]
            value = value_of(row, width, pitch, branches, action)
            error = value - targets[r]
            squares, total, surprise = squares + error * error, total + value, surprise - error
            add_to_parts(delta, width, pitch, branches, action, share * error)
            if caution:
                # Lower each choice of `held` by the margin, and see which action is then best.
                held, mask = self.held_to[first + r], replayed.bytes[slots[r], replayed.masks_at :]
                add_to_parts(row, 0, pitch, branches, held, -np.float32(self.margin))
                for j in range(branches.sum() if len(self.noise) else 0):
                    row[j * pitch] += self.noise[first + r + j]
                choose_best(row, width, pitch, mask, branches, best)
                add_to_parts(delta, width, pitch, branches, best, caution)
                add_to_parts(delta, width, pitch, branches, held, -caution)
        block.totals[0] += squares
        block.totals[1] += total
        block.totals[2] += surprise
        nets.backpropagate_actor(outputs, count, block.gradient)
