"""A contextual bandit, for choices that do not affect later ones.

    (Q(s, a) - r)^2 / 2

The network regresses each action's mean reward on a replay of all decisions, whoever chose them.
Actions are tried by inverse gap weighting (engines/inverse_gap.py), ever more sharply as decisions
add up. When the rewards change (change_points.py), the earlier decisions are forgotten.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.random import Generator

from paceline.algorithms.base import Learner, LearnerSetup, TaskTraits
from paceline.algorithms.change_points import find_change, span_to_check
from paceline.algorithms.dqn import DqnOptions
from paceline.algorithms.hold import Hold
from paceline.algorithms.off_policy import (
    SURPRISE,
    OffPolicy,
    ReplayLearner,
    budget_of,
    fitting_algorithms,
)
from paceline.data.layers import ACTOR, DENSE
from paceline.data.model_spec import INVERSE_GAP, ModelSpec
from paceline.data.replay_buffer import Draws, Slots
from paceline.data.sample_batch import SampleBatch
from paceline.data.steps import Flags
from paceline.data.weights import Weights
from paceline.engines.base import Floats, Indices, Metrics, Rates
from paceline.engines.epsilon_greedy import add_to_parts, places_in_tables, value_of, value_tables
from paceline.engines.interface import Transitions
from paceline.engines.kernels.layers import ZERO, pitch_for
from paceline.engines.kernels.replay import Replayed, ReplayedActors
from paceline.engines.kernels.scheduler import Block
from paceline.engines.kernels.vectors import at
from paceline.errors import OptionError

if TYPE_CHECKING:
    from torch import Tensor

    from paceline.engines.torch.model import Model

_SHARPNESS = 12.0  # times the root of the number of decisions, for gaps in the rewards' deviations
# Weights decay to 1/e in this many passes over the decisions, so the decay weakens as they add up.
_DECAY_PASSES = 20.0
_STEPS_BETWEEN_DECAYS = 16
# The published weights are an average over this many passes, and at most this many gradient steps.
_AVERAGED_PASSES, _MOST_AVERAGED_STEPS = 2.0, 500
_MOST_OWED_STEPS = 2000  # a server that is further behind than this skips gradient steps
_CLONED_DECISIONS = 2000  # a policy from `imitate` is trusted as if it had learned from this many
_MOST_INHERITED = 20_000  # and no policy from `init_from` as if from more than this

log = logging.getLogger(__name__)


def sharpness_after(decisions: float) -> float:
    """Return InverseGap's sharpness for a policy that has learned from this many decisions."""
    return _SHARPNESS * math.sqrt(decisions)


class Bandit(OffPolicy[DqnOptions]):
    """The bandit, for discrete actions. The model's actor gives each action's mean reward."""

    options = DqnOptions
    action_distribution = INVERSE_GAP
    one_step = True
    changeable = ("lr", "max_grad_norm", "minibatch_size", "updates_per_step", "epsilon")
    unused = (
        *OffPolicy.unused,
        *("vf_lr", "noise_exponent", "exploration_steps", "anneal_lr", "normalize_returns"),
        *("gamma", "n_step", "tau"),
    )
    columns = ("GradSteps", "ReplaySize")
    imitated_exploration = ("sharpness", sharpness_after(_CLONED_DECISIONS))

    def check_model(self, spec: ModelSpec) -> None:
        super().check_model(spec)
        if spec.actions.gaussians:
            raise OptionError(
                f"bandit needs discrete actions, without a Box. {fitting_algorithms(spec.actions)}"
            )

    def task_defaults(self, options: DqnOptions, task: TaskTraits) -> dict[str, Any]:
        defaults = super().task_defaults(options, task)
        del defaults["gamma"]
        update_steps = min(max(budget_of(options) // 1000, 32), 256)
        return defaults | {
            "rollout_len": max(update_steps // defaults["num_envs"], 1),
            "learning_starts": 16,
            "hidden": (512,) if task.model == "cnn" else (64, 64),
            "lr": 3e-4 if task.model == "cnn" else 2e-3,
            "minibatch_size": 128,
            "updates_per_step": 0.125,
            "epsilon": 0.01,
        }

    def make_learner(self, options: DqnOptions, setup: LearnerSetup) -> Learner:
        return BanditLearner(self, options, setup)

    def preferred(self, spec: ModelSpec, outputs: Floats, masks: Flags) -> Floats:
        """A bandit is held to its first policy's values, and not only to the best action."""
        return outputs

    def loss(self, learner: ReplayLearner[DqnOptions], hold: Hold, random: Generator) -> Any:
        return BanditLoss(learner.spec.actions.branches, hold.actions, hold.strength)

    def rates(self, learner: ReplayLearner[DqnOptions]) -> Rates:
        return {ACTOR: learner.options.lr}

    def explore(self, learner: ReplayLearner[DqnOptions]) -> Metrics:
        assert isinstance(learner, BanditLearner)
        learner.networks.write("epsilon", learner.options.epsilon)
        learner.networks.write("sharpness", sharpness_after(learner.evidence.decisions))
        return {}

    def steps_per_call(self, options: DqnOptions) -> int:
        return _STEPS_BETWEEN_DECAYS


@dataclass
class Evidence:
    """The rewards that a BanditLearner has learned from since the world last changed."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    inherited: float = 0.0  # how many decisions the policy from `init_from` counts for

    @property
    def decisions(self) -> float:
        return self.count + self.inherited

    def add(self, rewards: Floats) -> None:
        self.count += len(rewards)
        share, gap = len(rewards) / self.count, float(rewards.mean(dtype=float)) - self.mean
        self.mean += share * gap
        variance = float(rewards.var(dtype=float))
        self.variance = (1 - share) * (self.variance + share * gap**2) + share * variance


class BanditLearner(ReplayLearner[DqnOptions]):
    """Publishes an average of its recent weights, which the engine keeps as the target network."""

    def __init__(self, algorithm: Bandit, options: DqnOptions, setup: LearnerSetup) -> None:
        self.evidence, table = Evidence(), setup.spec.layers
        self._distribution = table.distribution
        if setup.initial:
            (sharpness,) = setup.initial.parameters[table.parameters["sharpness"]]
            self.evidence.inherited = min((float(sharpness) / _SHARPNESS) ** 2, _MOST_INHERITED)
        super().__init__(algorithm, options, setup)
        self._decays = np.zeros(len(self.networks.read("parameters")), np.float32)
        for layer in table.rows:
            if layer.kind == DENSE and layer.offset < table.actor.stop:
                self._decays[layer.offset : layer.offset + math.prod(layer.shape)] = 1
        self._checked = 0  # `tally.steps` at the last look for a change

    def remember(self, batch: SampleBatch) -> None:
        super().remember(batch.cut(1))
        self.evidence.add(self._freaks.cap(batch.steps["rewards"]))
        if self.options.remote:
            self.tally.owed = min(self.tally.owed, _MOST_OWED_STEPS)

    def fit(self, gradient_steps: int) -> Metrics:
        """Take gradient steps on the decisions that are remembered, and return their metrics."""
        evidence, options, random = self.evidence, self.options, self._update_generator()
        assert options.minibatch_size is not None
        self._value_scale = (evidence.mean, math.sqrt(evidence.variance) or 1.0)
        steps_a_pass = max(
            min(evidence.decisions, self.replay.capacity) / options.minibatch_size, 1
        )
        self.networks.tau = 1 / min(_AVERAGED_PASSES * steps_a_pass, _MOST_AVERAGED_STEPS)
        rate_share = evidence.count / evidence.decisions
        for done in range(0, gradient_steps, _STEPS_BETWEEN_DECAYS):
            steps = min(_STEPS_BETWEEN_DECAYS, gradient_steps - done)
            metrics = self._descend(steps, rate_share, random)
            decay = rate_share * steps / (_DECAY_PASSES * steps_a_pass)
            kept = np.exp(np.float32(-decay) * self._decays)
            self.networks.write("parameters", self.networks.read("parameters") * kept)
        self._check_finite("Lower lr.")
        return metrics

    def leave_task(self) -> None:
        self.evidence, self._checked = Evidence(), 0
        super().leave_task()

    def weights(self) -> Weights:
        latest, averaged = super().weights(), self.networks.read("targets")
        averaged[self._distribution] = latest.parameters[self._distribution]
        return replace(latest, parameters=averaged)

    def state(self) -> dict[str, Any]:
        return super().state() | {"evidence": asdict(self.evidence), "checked": self._checked}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.evidence, self._checked = Evidence(**state["evidence"]), int(state["checked"])

    @property
    def reward_unit(self) -> float:
        return self._value_scale[1] if self._value_scale else 1.0

    def _learn(self, count: int, progress: float) -> Metrics:
        if not count:
            return {}
        metrics = self.fit(count)
        self._forget_if_changed()
        del metrics[SURPRISE]
        return metrics | {"AverageVVals": metrics["AverageVVals"] + self._shift / self.reward_unit}

    @property
    def _shift(self) -> float:
        return self._value_scale[0] if self._value_scale else 0.0

    def _standardized(self, rewards: Floats) -> Floats:
        return ((self._freaks.cap(rewards) - self._shift) / self.reward_unit).astype(np.float32)

    def _draw(self, count: int, random: Generator) -> Draws:
        draws = self.replay.draw(count, 1, 0.0, random)
        return draws._replace(returns=self._standardized(draws.returns))

    def _hold(self, slots: Slots) -> Hold:
        if not self._origin:
            return Hold(np.zeros((0, 0), np.float32), 0.0)
        strength = min(self.evidence.inherited / self.evidence.count, 1.0)
        return Hold(self._copy.actions(self._origin, self.replay, slots), strength)

    def _ease(self, batch: SampleBatch, gradient_steps: int) -> None:
        if self.evidence.count > 20 * self.evidence.inherited:
            self._origin = None

    def _forget_if_changed(self) -> None:
        span, self._checked = span_to_check(self._checked, self.tally.steps), self.tally.steps
        if not len(slots := self.replay.latest(span)):
            return
        records, branches = self.replay.records, self.spec.actions.branches
        outputs = self._copy.actions(self.weights(), self.replay, slots)
        tables = value_tables(outputs, records["masks"][slots], branches)
        places = places_in_tables(records["actions"][slots].astype(int), branches, len(tables))
        rows = np.arange(len(slots))
        values = sum(table[rows, taken] for table, taken in zip(tables, places, strict=True))
        gaps, rewards = sum(t.max(axis=1) for t in tables) - values, records["rewards"][slots]
        change = find_change(self._standardized(rewards) - values, gaps)
        if change is None:
            return
        log.warning(
            f"The rewards changed about {len(slots) - change:,} decisions ago, so the bandit "
            "forgets the decisions before that."
        )
        self.replay.keep_latest(len(slots) - change)
        self.evidence, self._origin = Evidence(), None
        self.evidence.add(self._freaks.cap(rewards[change:]))


class BanditLoss(NamedTuple):
    """The squared error of the taken action's value. To that is added `strength` times the variance
    of (outputs - prior) over the legal choices, which holds the gaps between them as in `prior`."""

    branches: Indices
    prior: Floats  # [replayed step, output]. It is not read if `strength` is 0.
    strength: float

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("LossV", "AverageVVals", SURPRISE)

    def torch(
        self, model: "Model", target: "Model", batch: Transitions
    ) -> tuple["Tensor", Sequence["Tensor"]]:
        import torch

        outputs, branches = model.module.actor(model.encode(*batch.inputs)), self.branches.tolist()
        tables = value_tables(outputs, None, branches)
        places = places_in_tables(batch.actions.long(), branches, len(tables))
        parts = [t.gather(1, taken[:, None]) for t, taken in zip(tables, places, strict=True)]
        values = torch.cat(parts, dim=1).sum(dim=1)
        errors = (values - batch.returns).square()
        loss = errors / 2
        if self.strength:
            shares = torch.ones_like(outputs)
            shares[:, : batch.masks.shape[1]] = batch.masks
            shares /= shares.sum(dim=1, keepdim=True)
            moves = outputs - torch.as_tensor(self.prior[batch.draws], device=outputs.device)
            moves = moves - (shares * moves).sum(dim=1, keepdim=True)
            loss = loss + self.strength / 2 * (shares * moves.square()).sum(dim=1)
        return loss.mean(), (errors, values, batch.returns - values)

    def differentiate_draws(self, nets: ReplayedActors, replayed: Replayed, block: Block) -> None:
        """The same loss with a hand-written gradient. Outputs are stored as [output, row]."""
        first, count, share = block.units[0], len(block.units), np.float32(block.share)
        width, pitch, branches = nets.actor.widths[-1], pitch_for(count), self.branches
        slots, choices = replayed.slots[first : first + count], 0
        for size in branches:
            choices += size
        outputs, deltas = nets.run_actor(replayed, slots), at(nets.actor.deltas, 0)
        for n in range(width * pitch):
            deltas[n] = ZERO
        squares, total, surprise = ZERO, ZERO, ZERO
        for r in range(count):
            row, delta = at(outputs, r), at(deltas, r)
            if self.strength:
                prior, mask = self.prior[first + r], replayed.bytes[slots[r], replayed.masks_at :]
                legal, mean_move = 0, 0.0
                for j in range(width):
                    if j >= choices or mask[j]:
                        legal, mean_move = legal + 1, mean_move + row[j * pitch] - prior[j]
                for j in range(width):
                    if j >= choices or mask[j]:
                        move = row[j * pitch] - prior[j] - mean_move / legal
                        delta[j * pitch] = share * self.strength / legal * move
            action = replayed.floats[slots[r], len(replayed.float_columns) :]
            value = value_of(row, width, pitch, branches, action)
            error = value - replayed.returns[first + r]
            squares, total, surprise = squares + error * error, total + value, surprise - error
            add_to_parts(delta, width, pitch, branches, action, share * error)
        block.totals[0] += squares
        block.totals[1] += total
        block.totals[2] += surprise
        nets.backpropagate_actor(outputs, count, block.gradient)
