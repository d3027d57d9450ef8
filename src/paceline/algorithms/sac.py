"""Soft actor-critic (Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications").

    critics      (Q_i(s, a) - y)^2 / 2; y = r + gamma min_i Q'_i(s', a')
    actor        alpha log pi(a|s) - min_i Q_i(s, a), with a = tanh(mean + std * noise)
    temperature  -log alpha (log pi(a|s) + target entropy)

Those are the paper's equations 5, 9 and 18. We depart from it in learning log alpha, and in taking
all three gradients at the same weights, so that threads can compute them side by side. An encoder
learns from the critics alone (Yarats et al., 2021).

Here entropy serves only exploration, and must not decide which policy is best. So the target y has
no entropy term, which would pay a policy for keeping an episode going. And alpha is lowered late in
a run, because the best noisy policy keeps further from danger than the best noiseless one.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.random import Generator

from paceline.algorithms.base import TaskTraits
from paceline.algorithms.hold import Hold
from paceline.algorithms.off_policy import (
    FITTING_STEPS,
    SURPRISE,
    OffPolicy,
    OffPolicyOptions,
    ReplayLearner,
    fitting_algorithms,
)
from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import GRID_MODEL, SQUASHED_GAUSSIAN, Critics, ModelSpec
from paceline.data.steps import Flags
from paceline.engines.base import Floats, Metrics, Rates
from paceline.engines.categorical_gaussian import LOG_ROOT_TWO_PI
from paceline.engines.distributions import HIGHEST_LOG_STD, LOWEST_LOG_STD
from paceline.engines.interface import Transitions
from paceline.engines.kernels.elementary import exp, log
from paceline.engines.kernels.layers import (
    NOT_TO_INPUTS,
    ONE,
    ZERO,
    Net,
    backward,
    input_slopes,
    pitch_for,
    propagate,
)
from paceline.engines.kernels.replay import Nets, Replayed, copy_inputs, gather
from paceline.engines.kernels.scheduler import Block
from paceline.engines.kernels.target import BLOCK_ROWS
from paceline.engines.kernels.vectors import Pointer, at
from paceline.errors import OptionError
from paceline.options import option
from paceline.runtime.jit import inner

if TYPE_CHECKING:
    from torch import Tensor

    from paceline.engines.torch.model import Model

FIRST_TEMPERATURE = 0.02  # the initial alpha, for rewards that are scaled to REWARD_SIZE
# With `init_from`, the actor's learning rate ramps up over this many steps after FITTING_STEPS.
_WARM_UP_STEPS = 5000
_PULL = 60.0  # the weight of the pull towards the initial policy, at a Hold strength of 1
# Near a log, straying by the logger's own noise costs half of this share of the values' error.
_LOG_CAUTION = 0.013
_FAR = 0.07  # and so does straying this far, however noisy the logger was. Actions span 2.
_COPYING_CAUTION = 100.0  # the cost while the policy only copies the logger, in the values' units
_NOISE_SHARE = 0.5  # near a log, the policy's noise is this share of the logger's
# Between the first two fractions of the run, alpha falls to _COOLEST times its learned value.
_COOLING_STARTS, _COOLING_ENDS, _COOLEST = 0.6, 0.9, 0.03
_NOW, _NEXT = range(2)  # indexes noise: for a replayed step's observation, or for the next one
_TWO, _HALF, _OFFSET = map(np.float32, (2, 0.5, LOG_ROOT_TWO_PI + math.log(4)))
_LOWEST, _HIGHEST = np.float32(LOWEST_LOG_STD), np.float32(HIGHEST_LOG_STD)


class SacOptions(OffPolicyOptions):
    """SAC"""

    target_entropy: float | None = option(
        None,
        "that the temperature holds the policy to; none for -1 for each number of an action, and "
        "less late in the run",
    )


class Sac(OffPolicy[SacOptions]):
    """SAC, for bounded continuous actions."""

    options = SacOptions
    action_distribution = SQUASHED_GAUSSIAN
    critics = Critics(2, reads_action=True)
    changeable = (*OffPolicy.changeable, "vf_lr", "target_entropy")
    columns = ("Alpha", "GradSteps", "ReplaySize")
    stays_near_logs = True
    imitated_exploration = ("log_temperature", math.log(FIRST_TEMPERATURE / 4))

    def check_model(self, spec: ModelSpec) -> None:
        super().check_model(spec)
        if spec.actions.logits or not spec.actions.bounded:
            raise OptionError(
                "sac needs continuous actions: a Box, or several, with both bounds finite. "
                + fitting_algorithms(spec.actions)
            )

    def task_defaults(self, options: SacOptions, task: TaskTraits) -> dict[str, Any]:
        width = 256
        if task.inputs <= 64:
            width = 64 if task.inputs <= 12 else 128
        usual = 1e-3 if width < 256 and task.model != "cnn" else 3e-4
        rate = options.lr if "lr" in options.model_fields_set else usual
        return super().task_defaults(options, task) | {
            "hidden": (256, 256) if task.model == "cnn" else (width, width),
            "lr": rate,
            "vf_lr": rate,
            "noise_exponent": 0.5,
            "minibatch_size": 64 if task.model in ("cnn", GRID_MODEL) else 256,
        }

    def preferred(self, spec: ModelSpec, outputs: Floats, masks: Flags) -> Floats:
        """Return the Gaussians' means, before the tanh."""
        return outputs[:, : spec.actions.width]

    def loss(self, learner: ReplayLearner[SacOptions], hold: Hold, random: Generator) -> "SacLoss":
        width, target = learner.spec.actions.width, learner.options.target_entropy
        noise = random.standard_normal((2, width, len(hold.actions)), np.float32)
        target, no_pulls = float(-width if target is None else target), np.zeros(width, np.float32)
        if hold.log_noise is None:
            pull = _PULL * hold.strength
            return SacLoss(noise, target, hold.actions, pull, no_pulls, _cooling(learner))
        caution = min(_LOG_CAUTION * hold.strength, _COPYING_CAUTION)
        # The pull narrows the policy's noise, until its variance is alpha over the pull.
        cooling = _NOISE_SHARE**2 * caution / _temperature(learner)
        log_pulls = caution * (hold.log_noise**-2 + _FAR**-2)
        return SacLoss(noise, target, hold.actions, 0.0, log_pulls, cooling)

    def rates(self, learner: ReplayLearner[SacOptions]) -> Rates:
        options, tally = learner.options, learner.tally
        if tally.fitting:
            return {CRITIC: options.vf_lr}
        warmed = (tally.gradient_steps - FITTING_STEPS) / _WARM_UP_STEPS if tally.warm else 1
        return {ACTOR: options.lr * min(max(warmed, 0.02), 1), CRITIC: options.vf_lr}

    def explore(self, learner: ReplayLearner[SacOptions]) -> Metrics:
        if learner.tally.untrained:  # later, the loss learns the temperature
            learner.networks.write("log_temperature", math.log(FIRST_TEMPERATURE))
        return {"Alpha": _temperature(learner) * _cooling(learner) * learner.reward_unit}


def _temperature(learner: ReplayLearner[SacOptions]) -> float:
    return math.exp(learner.networks.read("log_temperature").item())


def _cooling(learner: ReplayLearner[SacOptions]) -> float:
    """Return the factor on the learned temperature. It stays 1 if the user set a target entropy."""
    if learner.options.target_entropy is not None:
        return 1.0
    late = (learner.tally.progress - _COOLING_STARTS) / (_COOLING_ENDS - _COOLING_STARTS)
    return float(_COOLEST ** min(max(late, 0.0), 1.0))


class SacLoss(NamedTuple):
    """The sum of the three losses, each of which moves only its own parameters."""

    noise: Floats  # standard normal, of shape [_NOW or _NEXT, action dimension, draw]
    target_entropy: float
    held_to: Floats  # the initial policy's means or the logged actions, as [draw, action dimension]
    pull: float  # the weight of half the squared distance from the policy's means to `held_to`
    log_pulls: Floats  # the same for its sampled actions, with a weight for each dimension
    cooling: float  # the factor on alpha. Unless it is 1, alpha is not learned

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("LossV", "AverageVVals", "LossPi", "Entropy", SURPRISE)

    def torch(
        self, model: "Model", target: "Model", batch: Transitions
    ) -> tuple["Tensor", Sequence["Tensor"]]:
        import torch

        def sample(hidden: "Tensor", which: int) -> tuple["Tensor", "Tensor"]:
            noise = torch.as_tensor(self.noise[which, :, batch.draws].T, device=hidden.device)
            mean, log_std = model.module.actor(hidden).chunk(2, dim=1)
            log_std = log_std.clamp(LOWEST_LOG_STD, HIGHEST_LOG_STD)
            u = mean + log_std.exp() * noise
            # log(1 - tanh(u)^2), of the paper's equation 26, in a form that never overflows.
            log_slope = 2 * (math.log(2) - u - torch.nn.functional.softplus(-2 * u))
            log_probs = -noise.square() / 2 - log_std - LOG_ROOT_TWO_PI - log_slope
            return u.tanh(), log_probs.sum(dim=1)

        log_alpha = model.distribution_parameters[0]
        alpha = log_alpha.detach().exp() * self.cooling
        with torch.no_grad():
            actions, _ = sample(model.encode(*batch.next_inputs), _NEXT)
            next_q = target.values(target.encode(*batch.next_inputs), actions).amin(dim=0)
            targets = batch.returns + batch.discounts * next_q
        hidden = model.encode(*batch.inputs)
        values = model.values(hidden, batch.actions)
        errors = (values - targets).square()

        actions, log_probs = sample(hidden.detach(), _NOW)
        tried = actions.detach().requires_grad_()
        min_q = model.values(hidden.detach(), tried).min(dim=0).values
        (slopes,) = torch.autograd.grad(min_q.sum(), tried)  # gives the critics no gradient
        actor_loss = alpha * log_probs - (slopes * actions).sum(dim=1)
        if self.log_pulls.any():
            distances = (actions - batch.actions).square()
            actor_loss = actor_loss + distances @ actions.new_tensor(self.log_pulls) / 2
        if self.pull:
            held = torch.as_tensor(self.held_to[batch.draws], device=hidden.device)
            means = model.module.actor(hidden.detach()).chunk(2, dim=1)[0]
            actor_loss = actor_loss + self.pull / 2 * (means - held).square().sum(dim=1)
        loss = errors.sum(dim=0) / 2 + actor_loss
        if self.cooling == 1:
            loss = loss - log_alpha * (log_probs.detach() + self.target_entropy)
        metrics = (errors, values, alpha * log_probs - min_q, -log_probs, targets - values)
        return loss.mean(), metrics

    def differentiate_draws(self, nets: Nets, replayed: Replayed, block: Block) -> None:
        """The same losses with hand-written gradients. Values are stored as [feature, row]."""
        if block.network:  # 0 is the actor, and 1 the critics
            _differentiate_critics(self, nets, replayed, block)
        else:
            _differentiate_actor(self, nets, replayed, block)


@inner
def _differentiate_critics(sac: SacLoss, nets: Nets, replayed: Replayed, block: Block) -> None:
    first, count, share = block.units[0], len(block.units), np.float32(block.share)
    pitch, targets = pitch_for(count), at(nets.actor.scratch, BLOCK_ROWS)  # unused scratch
    gather(nets.actor, replayed, replayed.next_slots[first : first + count], pitch)
    noise, draws = at(sac.noise, _NEXT * sac.noise[0].size + first), sac.noise.shape[2]
    _, _, q1, q2 = _try_actions(nets.actor, nets.target_critics, noise, draws, count)
    for r in range(count):
        next_q = min(q1[r], q2[r])
        targets[r] = replayed.returns[first + r] + replayed.discounts[first + r] * next_q

    slots = replayed.slots[first : first + count]
    actions = gather(nets.critics[0], replayed, slots, pitch)
    for r in range(count):
        for j in range(sac.noise.shape[1]):
            actions[j * pitch + r] = replayed.floats[slots[r], len(replayed.float_columns) + j]
    copy_inputs(nets.critics[0], nets.critics[1], pitch)
    start, squares, total = 0, ZERO, ZERO
    for critic in nets.critics:
        values, delta = propagate(critic, pitch), at(critic.deltas, 0)
        for r in range(pitch):
            delta[r] = share * (values[r] - targets[r]) if r < count else ZERO
        for r in range(count):
            squares += (values[r] - targets[r]) * (values[r] - targets[r])
            total += values[r]
        backward(critic, block.gradient[start:], values, pitch, NOT_TO_INPUTS)
        start += len(critic.parameters)
    block.totals[0] += _HALF * squares
    block.totals[1] += _HALF * total
    for r in range(count):
        block.totals[4] += targets[r]
    block.totals[4] -= _HALF * total


@inner
def _differentiate_actor(sac: SacLoss, nets: Nets, replayed: Replayed, block: Block) -> None:
    first, count, share = block.units[0], len(block.units), np.float32(block.share)
    actor, critics, pitch = nets.actor, nets.critics, pitch_for(count)
    alpha = exp(nets.distribution_parameters[0]) * np.float32(sac.cooling)
    _, width, draws = sac.noise.shape
    gather(actor, replayed, replayed.slots[first : first + count], pitch)
    noise = at(sac.noise, first)
    outputs, log_probs, q1, q2 = _try_actions(actor, critics, noise, draws, count)
    min_q, entropy = ZERO, ZERO
    for r in range(count):
        min_q += min(q1[r], q2[r])
        entropy -= log_probs[r]
    block.totals[2] -= alpha * entropy + min_q
    block.totals[3] += entropy
    if sac.cooling == 1:  # log alpha follows the actor's layers in the flat parameters
        block.gradient[len(actor.parameters)] += share * (entropy - count * sac.target_entropy)

    # In each row, only the critic with the lower value passes a gradient to the action.
    delta1, delta2 = at(critics[0].deltas, 0), at(critics[1].deltas, 0)
    for r in range(pitch):
        delta1[r] = ONE if q1[r] <= q2[r] else ZERO
        delta2[r] = ONE - delta1[r]
    features = actor.widths[0] * pitch
    slopes1 = at(input_slopes(critics[0], q1, pitch), features)
    slopes2 = at(input_slopes(critics[1], q2, pitch), features)
    actions = at(critics[0].activations, features)
    for j in range(width):
        log_std, z = at(outputs, (width + j) * pitch), at(noise, j * draws)
        at_mean, at_log_std = at(actor.deltas, j * pitch), at(actor.deltas, (width + j) * pitch)
        action = at(actions, j * pitch)
        slope1, slope2 = at(slopes1, j * pitch), at(slopes2, j * pitch)
        for r in range(count):
            # d log pi / du = 2 tanh(u), and d tanh(u) / du = 1 - tanh(u)^2
            a = action[r]
            slope = slope1[r] + slope2[r] - sac.log_pulls[j] * (a - sac.held_to[first + r, j])
            at_mean[r] = share * (_TWO * alpha * a - slope * (ONE - a * a))
        for r in range(count):
            widening = at_mean[r] * exp(log_std[r]) * z[r] - share * alpha
            at_log_std[r] = widening if (log_std[r] >= _LOWEST) & (log_std[r] <= _HIGHEST) else ZERO
        mean, pull = at(outputs, j * pitch), share * np.float32(sac.pull)
        for r in range(count):
            at_mean[r] += pull * (mean[r] - sac.held_to[first + r, j])
        for r in range(count, pitch):
            at_mean[r], at_log_std[r] = ZERO, ZERO
    backward(actor, block.gradient, outputs, pitch, NOT_TO_INPUTS)


@inner
def _try_actions(
    actor: Net, critics: tuple[Net, ...], noise: Pointer, draws: int, count: int
) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Sample an action for each of the actor's inputs. Returns the actor's outputs, the actions'
    log-probabilities (stored in `actor.scratch[0]`), and each critic's Q-values for them."""
    pitch, width = pitch_for(count), actor.widths[-1] // 2
    outputs, log_probs = propagate(actor, pitch), at(actor.scratch, 0)
    copy_inputs(actor, critics[0], pitch)
    for r in range(count):
        log_probs[r] = ZERO
    for j in range(width):
        mean, raw_log_std = at(outputs, j * pitch), at(outputs, (width + j) * pitch)
        action = at(critics[0].activations, (actor.widths[0] + j) * pitch)
        z = at(noise, j * draws)
        for r in range(count):
            log_std = min(max(raw_log_std[r], _LOWEST), _HIGHEST)
            u = mean[r] + exp(log_std) * z[r]
            # With e = exp(-2 |u|): |tanh(u)| = (1 - e) / (1 + e), and its slope is 4 e / (1 + e)^2.
            e = exp(-_TWO * abs(u))
            size = (ONE - e) / (ONE + e)
            action[r] = size if u > ZERO else -size
            gaussian = _HALF * z[r] * z[r] + log_std
            log_probs[r] += _TWO * (abs(u) + log(ONE + e)) - gaussian - _OFFSET
    copy_inputs(critics[0], critics[1], pitch)
    return outputs, log_probs, propagate(critics[0], pitch), propagate(critics[1], pitch)
