"""A contextual bandit, for choices that do not affect later ones.

    (Q(s, a) - r)^2 / 2

The network regresses each action's mean reward on a replay of all decisions, whoever chose them.
Actions are tried by inverse gap weighting (engines/inverse_gap.py), ever more sharply as decisions
add up. When the rewards change (change_points.py), the earlier decisions are forgotten.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.random import Generator

from paceline.algorithms.base import Learner, LearnerSetup, TaskTraits
from paceline.algorithms.change_points import Look, find_change, span_to_check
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
from paceline.data.model_spec import CANDIDATES_MODEL, INVERSE_GAP, ModelSpec
from paceline.data.replay_buffer import Draws, ReplayBuffer, Slots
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

# InverseGap's sharpness is this times the root of the number of decisions. Candidates need less
# exploring, since every decision teaches the one network that scores them all.
_SHARPNESS, _CANDIDATES_SHARPNESS = 5.0, 30.0
_USUAL_MEMORY = 200_000  # decisions
# Before this many decisions, each gets more gradient steps: up to _MOST_EFFORT times as many.
_EARLY_DECISIONS, _MOST_EFFORT = 4000, 8.0
_STEPS_BETWEEN_DECAYS, _FEWEST_DECAY_STEPS = 16, 200
_HEAVY_TAILS = 30.0  # a kurtosis. It is about that of clicks on one decision in thirty.
# The published weights are an average over this many passes, and at most this many gradient steps.
_AVERAGED_PASSES, _MOST_AVERAGED_STEPS = 2.0, 500
# On a server an update takes at most this many gradient steps, so that versions keep coming. If it
# falls further behind than the second number, it skips steps, but remembers every decision.
_MOST_STEPS_AT_ONCE, _MOST_OWED_STEPS = 250, 2000
_ENOUGH_TO_RESTART = 1000  # decisions since a change, from which a new network can learn
_STEPS_AFTER_CHANGE, _MOST_STEPS_ON_LOG = 300, 10_000
# A policy from `init_from` counts for at most this many decisions, and a cloned one for fewer.
_MOST_INHERITED, _CLONED_DECISIONS = 20_000, 1000
_HELD_SHARE = 0.05  # of those, the share that pulls towards that policy's gaps
_OUTGROWN = 4  # it counts no more once the run has made this many times as many
CHANGES = "Changes"  # the history's column for how often the world has changed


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
    columns = ("GradSteps", "ReplaySize", CHANGES)
    imitated_exploration = ("sharpness", 300.0)  # under 1% for each action that is not the rule's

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
        if options.remote:
            defaults["threads"] = 1  # the other cores answer requests
        return defaults | {
            "buffer_size": min(defaults["buffer_size"], _USUAL_MEMORY),
            "rollout_len": max(update_steps // defaults["num_envs"], 1),
            "learning_starts": 16,
            "hidden": (512,) if task.model == "cnn" else (64, 64),
            "lr": {"cnn": 3e-4, CANDIDATES_MODEL: 1e-3}.get(str(task.model), 2e-3),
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
        sharpness = _sharpness_factor(learner.spec) * math.sqrt(learner.evidence.decisions)
        learner.networks.write("sharpness", sharpness)
        return {CHANGES: learner.changes}

    def steps_per_call(self, options: DqnOptions) -> int:
        return _STEPS_BETWEEN_DECAYS


def _sharpness_factor(spec: ModelSpec) -> float:
    return _CANDIDATES_SHARPNESS if spec.scores_rows else _SHARPNESS


@dataclass
class Evidence:
    """The decisions that a BanditLearner remembers, and the moments of their rewards."""

    count: int = 0
    inherited: float = 0.0  # how many further decisions the policy from `init_from` counts for
    mean: float = 0.0
    variance: float = 0.0
    fourth_moment: float = 0.0

    @classmethod
    def behind(cls, spec: ModelSpec, weights: Weights) -> "Evidence":
        """What a trained policy stands for. Its sharpness tells how much it has learned from."""
        if weights.value_scale is None:
            return cls(0, _CLONED_DECISIONS)
        (sharpness,) = weights.parameters[spec.layers.parameters["sharpness"]].tolist()
        decisions = min((sharpness / _sharpness_factor(spec)) ** 2, _MOST_INHERITED)
        mean, deviation = weights.value_scale
        return cls(0, decisions, mean, deviation**2, deviation**4)

    @property
    def decisions(self) -> float:
        return self.count + self.inherited

    def add(self, rewards: Floats, most: int) -> None:
        """Take in new rewards. Beyond `most` decisions, earlier ones fade."""
        is_first = not (self.count or self.variance)
        self.count = min(self.count + len(rewards), most)
        share = 1.0 if is_first else min(len(rewards) / self.decisions, 1.0)
        shift = share * (float(rewards.mean(dtype=float)) - self.mean)
        self.mean += shift
        squares = (rewards.astype(float) - self.mean) ** 2
        self.variance = (1 - share) * (self.variance + shift**2) + share * float(squares.mean())
        self.fourth_moment += share * (float(np.mean(squares**2)) - self.fourth_moment)

    def decay_steps(self) -> float:
        """Return the number of gradient steps in which weight decay takes a weight to 1/e.

        It grows with the decisions: quickly at first, then slowly. Where a few disasters make up
        most of the variance, they are all the evidence there is. The network could then learn each
        by heart and think the action safe elsewhere, so the decay stays strong.
        """
        kurtosis = self.fourth_moment / (self.variance**2 or 1.0)
        effective_decisions = self.decisions * _HEAVY_TAILS / max(kurtosis, _HEAVY_TAILS)
        quick_growth, slow_growth = 0.6 * effective_decisions, 1200 + self.decisions / 32
        return max(min(quick_growth, slow_growth), _FEWEST_DECAY_STEPS)


class BanditLearner(ReplayLearner[DqnOptions]):
    """Publishes an average of its recent weights, which the engine keeps as the target network."""

    def __init__(self, algorithm: Bandit, options: DqnOptions, setup: LearnerSetup) -> None:
        self.evidence = Evidence.behind(setup.spec, setup.initial) if setup.initial else Evidence()
        self.changes = 0
        self._checked = 0  # `tally.steps` at the last look for a change
        self._untrained = setup.engine.networks.read("parameters")
        super().__init__(algorithm, options, setup)
        table = setup.spec.layers
        self._decays = np.zeros_like(self._untrained)  # 1 for each weight that decays
        for layer in table.rows:
            if layer.kind == DENSE and layer.offset < table.actor.stop:
                self._decays[layer.offset : layer.offset + math.prod(layer.shape)] = 1
        if options.remote and options.engine == "fused":
            self._load_kernels()

    def remember(self, batch: SampleBatch) -> None:
        super().remember(batch.cut(1))
        self.evidence.add(self._freaks.cap(batch.steps["rewards"]), self.replay.capacity)
        if self.options.remote:
            self.tally.owed = min(self.tally.owed, _MOST_OWED_STEPS)

    def start_from_log(self, batch: SampleBatch) -> None:
        self.remember_log(batch)
        count, self.tally.owed = math.floor(min(self.tally.owed, _MOST_STEPS_ON_LOG)), 0.0
        self.learn(count, 0.0)

    def fit(self, gradient_steps: int) -> Metrics:
        """Take gradient steps on the remembered decisions. Returns the metrics of the last few."""
        evidence, random = self.evidence, self._update_generator()
        self._value_scale = (evidence.mean, math.sqrt(evidence.variance) or 1.0)
        steps_a_pass = max(evidence.decisions / (self.options.minibatch_size or 1), 1)
        self.networks.tau = 1 / min(_AVERAGED_PASSES * steps_a_pass, _MOST_AVERAGED_STEPS)
        # A few new decisions must move an inherited policy as little as they would in its own run.
        rate_share = evidence.count / evidence.decisions
        for done in range(0, gradient_steps, _STEPS_BETWEEN_DECAYS):
            steps = min(_STEPS_BETWEEN_DECAYS, gradient_steps - done)
            metrics = self._descend(steps, rate_share, random)
            kept = np.exp(np.float32(-rate_share * steps / evidence.decay_steps()) * self._decays)
            self.networks.write("parameters", self.networks.read("parameters") * kept)
        self._check_finite("Lower lr.")
        return metrics

    def restart_networks(self) -> None:
        for name in ("parameters", "targets"):
            self.networks.write(name, self._untrained)
        self.networks.restart_optimizer()

    def leave_task(self) -> None:
        self.evidence, self._checked = Evidence(), 0
        super().leave_task()

    def forget_steps_after(self, state: dict[str, Any]) -> None:
        """The decisions behind `state` may be forgotten by now. Its weights then stand for them."""
        super().forget_steps_after(state)
        evidence, held = self.evidence, len(self.replay)
        lost, evidence.count = max(evidence.count - held, 0), min(evidence.count, held)
        evidence.inherited = min(evidence.inherited + lost, _MOST_INHERITED)

    def weights(self) -> Weights:
        latest, averaged = super().weights(), self.networks.read("targets")
        exploration = self.spec.layers.distribution
        averaged[exploration] = latest.parameters[exploration]
        return replace(latest, parameters=averaged)

    def state(self) -> dict[str, Any]:
        counts = {"changes": self.changes, "checked": self._checked}
        return super().state() | counts | {"evidence": asdict(self.evidence)}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.evidence = Evidence(**state["evidence"])
        self.changes, self._checked = int(state["changes"]), int(state["checked"])

    @property
    def reward_unit(self) -> float:
        return self._value_scale[1] if self._value_scale else 1.0

    def _load_kernels(self) -> None:
        """Take a step on blank decisions, and undo it. Compiling later would hold up requests."""
        steps, buffer = np.zeros(2, self.spec.step_type), ReplayBuffer(self.spec, 2)
        steps["masks"] = True
        batch, before = SampleBatch.of_episodes(steps, np.arange(2)), self.networks.state()
        buffer.add(batch)
        self.networks.normalizer.measure(batch)
        draws = buffer.draw(2, 1, 0.0, self._update_generator())
        prior = self._copy.actions(self.weights(), buffer, draws.slots)
        loss = BanditLoss(self.spec.actions.branches, prior, 0.0)
        self._engine.replay(loss, buffer, draws, 1, {ACTOR: 0.0})
        self.networks.restore(before)

    def _count_gradient_steps(self, new_steps: int) -> int:
        """Unlike the values of SAC and DQN, a regression can catch up without new steps."""
        count = math.floor(self.tally.owed + 1e-6)
        count = min(count, _MOST_STEPS_AT_ONCE) if self.options.remote else count
        self.tally.owed -= count
        return count

    def _learn(self, count: int, progress: float) -> Metrics:
        if not count:
            return {}
        effort = math.sqrt(_EARLY_DECISIONS / self.evidence.decisions)
        metrics = self.fit(round(count * min(max(effort, 1), _MOST_EFFORT)))
        if self._forget_if_changed(metrics["LossV"]):
            metrics = self.fit(_STEPS_AFTER_CHANGE)
        del metrics[SURPRISE]
        metrics["AverageVVals"] += self.evidence.mean / self.reward_unit
        return metrics

    def _standardized(self, rewards: Floats) -> Floats:
        centred = self._freaks.cap(rewards).astype(float) - self.evidence.mean
        return np.asarray(centred / self.reward_unit, np.float32)

    def _draw(self, count: int, random: Generator) -> Draws:
        draws = self.replay.draw(count, 1, 0.0, random)
        return draws._replace(returns=self._standardized(draws.returns))

    def _hold(self, slots: Slots) -> Hold:
        """Actions that are not taken get no gradient from rewards. The hold makes their values
        follow those of the taken ones, which would otherwise overtake or fall behind them."""
        if not self._origin:
            return Hold(np.zeros((0, 0), np.float32), 0.0)
        strength = min(_HELD_SHARE * self.evidence.inherited / self.evidence.count, 1.0)
        return Hold(self._copy.actions(self._origin, self.replay, slots), strength)

    def _ease(self, batch: SampleBatch, gradient_steps: int) -> None:
        if self.evidence.count >= min(_OUTGROWN * self.evidence.inherited, self.replay.capacity):
            self._origin, self.evidence.inherited = None, 0.0

    def _forget_if_changed(self, noise: float) -> bool:
        """`noise` is the mean squared error over all remembered decisions."""
        span, self._checked = span_to_check(self._checked, self.tally.steps), self.tally.steps
        if not len(slots := self.replay.latest(span)):
            return False
        # A cloned policy's outputs are not yet values, so their bias is no sign of a change.
        has_past = bool(self._origin.value_scale) if self._origin else len(slots) < len(self.replay)
        if (change := find_change(self._look_at(slots), noise, has_past=has_past)) is None:
            return False
        kept = slots[change:]
        self.replay.keep_latest(len(kept))
        self.evidence, self._origin, self.changes = Evidence(), None, self.changes + 1
        self.evidence.add(self._freaks.cap(self.replay.records["rewards"][kept]), len(kept))
        self.networks.restart_optimizer()  # its memory of large errors would slow the next steps
        # The old weights would keep their low opinion of a recovered action. But after a sudden
        # change, they are all that is known of the other actions.
        if len(kept) >= _ENOUGH_TO_RESTART:
            self.restart_networks()
        return True

    def _look_at(self, slots: Slots) -> Look:
        records, branches = self.replay.records, self.spec.actions.branches
        outputs = self._copy.actions(self.weights(), self.replay, slots)
        tables = value_tables(outputs, records["masks"][slots], branches)
        places = places_in_tables(records["actions"][slots].astype(int), branches, len(tables))
        rows = np.arange(len(slots))
        values = np.sum([t[rows, taken] for t, taken in zip(tables, places, strict=True)], axis=0)
        best = np.sum([table.max(axis=1) for table in tables], axis=0)
        errors = self._standardized(records["rewards"][slots]) - values
        return Look(errors, best - values, records["actions"][slots])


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
