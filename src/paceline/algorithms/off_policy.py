"""What SAC and DQN share: their options, their replay, and how often they learn from it."""

import math
from abc import abstractmethod
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from paceline.algorithms.base import BaseAlgorithm, Changes, Learner, LearningOptions, TaskTraits
from paceline.algorithms.freaks import FreakRewards
from paceline.algorithms.hold import Easing, Hold
from paceline.algorithms.policy_copy import PolicyCopy
from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import Draws, ReplayBuffer, Slots
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.data.weights import Weights
from paceline.engines import make_replay_networks
from paceline.engines.base import Engine, Floats, Metrics, Rates
from paceline.engines.replay import ReplayLoss
from paceline.errors import OptionError, TrainingError
from paceline.options import option

# Rewards are scaled to this root mean square, so that no setting depends on their units.
REWARD_SIZE = 0.1
_INHERITED_REWARDS = 100_000  # that the scale of `init_from` counts for, if it still holds
# Before a policy from `init_from` may change, its values are fitted for so many gradient steps.
FITTING_STEPS = 2000
# The hold on that policy is eased over half of the run, within these numbers of gradient steps.
_SHORTEST_EASING, _LONGEST_EASING = 10_000, 200_000
# Gradient steps that are owed are made up at so many times the usual rate. A server does at most
# those of _LONGEST_TURN steps at once, so that new versions keep coming however far it is behind.
_CATCHING_UP, _LONGEST_TURN = 4, 1000
SURPRISE = "Surprise"  # a metric of every loss: the mean of its targets less their values
_PROBING_STEPS = 8  # gradient steps that only measure the values that the policy came with
_MOST_DRAWS = 1 << 16  # at a time
_USUAL_SLOTS, _USUAL_BYTES = 1_000_000, 2 << 30
# A server's `steps` is often just "long", and its steps are dear, so it starts as a short run does.
_SERVED_BUDGET = 50_000


class OffPolicyOptions(LearningOptions):
    """SAC and DQN"""

    buffer_size: int = option(
        _USUAL_SLOTS, "most observations in each policy's replay buffer", chosen=True, ge=2
    )
    learning_starts: int = option(1000, "steps before the first gradient step", chosen=True, ge=0)
    updates_per_step: float = option(1.0, "gradient steps for each new step", chosen=True, ge=0)
    tau: float = option(
        0.01, "how far the target networks move at each gradient step", chosen=True, gt=0, le=1
    )
    n_step: int = option(1, "rewards in a target before it bootstraps", chosen=True, ge=1, le=1000)
    replay_from: Path | None = option(
        None, "a server's run folder, whose recorded episodes fill the buffer first"
    )


@dataclass
class Tally:
    """How far a ReplayLearner has come on the task at hand."""

    steps: int = 0
    gradient_steps: int = 0
    owed: float = 0.0  # gradient steps
    rewards: int = 0
    reward_squares: float = 0.0  # their sum, but for the largest rewards, which may be freaks
    warm: bool = False  # whether it began with a trained policy
    earlier_gradient_steps: int = 0  # on the tasks that the run has left
    progress: float = 0.0  # of the whole run

    @property
    def fitting(self) -> bool:
        return self.warm and self.gradient_steps < FITTING_STEPS


class OffPolicy(BaseAlgorithm):
    """An algorithm that learns from a replay buffer, with target networks."""

    replays = True
    changeable: ClassVar[tuple[str, ...]] = (
        *("lr", "anneal_lr", "gamma", "max_grad_norm", "minibatch_size"),
        *("updates_per_step", "tau", "n_step"),
    )
    unused: tuple[str, ...] = ("episodes_per_update", "log_std_init", "sequence_len")
    # The distribution's own parameter in a policy that `imitate` gives.
    copied_parameter: ClassVar[float]
    # Whether its values are those of always taking the `preferred` action. A return of several
    # steps then stops before any other.
    greedy: ClassVar[bool] = False

    @abstractmethod
    def preferred(self, spec: ModelSpec, outputs: Floats, masks: Flags) -> Floats:
        """From the actor's outputs: the actions without exploration, as the loss reads them."""

    @abstractmethod
    def loss(
        self, spec: ModelSpec, options: Any, tally: Tally, hold: Hold, random: np.random.Generator
    ) -> ReplayLoss:
        """The loss over as many draws as `hold` has actions."""

    @abstractmethod
    def rates(self, options: Any, tally: Tally) -> Rates:
        """The learning rates, before annealing."""

    @abstractmethod
    def own_parameter(self, options: Any, tally: Tally, learned: float | None) -> float:
        """The temperature or epsilon of the next version. A new policy has not `learned` one."""

    @abstractmethod
    def report(
        self, metrics: Metrics, options: Any, tally: Tally, own_parameter: float, reward_unit: float
    ) -> Metrics:
        """The loss's `metrics`, if there are any yet, as columns in the rewards' units."""

    def has_fused_loss(self) -> bool:
        return True

    def check_options(self, options: Any) -> None:
        if options.minibatch_size is None:
            raise OptionError(
                "minibatch_size cannot be none here: it is the number of steps that each gradient "
                "step draws from the replay buffer. Give one, such as 256."
            )

    def check_model(self, spec: ModelSpec) -> None:
        if spec.rnn_size:
            raise OptionError(
                f"{type(self).__name__.lower()} replays single steps, so it cannot train a "
                "recurrent model. Stack the last few observations with a wrapper, or use ppo."
            )

    def task_defaults(self, options: Any, task: TaskTraits) -> dict[str, Any]:
        given, budget = options.model_fields_set, budget_of(options)
        envs = options.num_envs if "num_envs" in given else max(4, options.actors)
        update = min(max(budget // 500, 64), 512)
        return {
            "num_envs": envs,
            # A return stops where its rollout does, so many environments still get a few steps.
            "rollout_len": max(update // envs, min(8, _LONGEST_TURN // envs), 1),
            "buffer_size": max(2, min(_USUAL_SLOTS, _USUAL_BYTES // task.slot_bytes)),
            "learning_starts": min(max(budget // 50, min(budget // 4, 256)), 5000),
            "activation": "relu",
            "gamma": 0.99,
            # Clipping would shrink just those minibatches that hold a rare, costly step.
            "max_grad_norm": None,
        }

    def make_learner(
        self, spec: ModelSpec, options: Any, engine: Engine, seed: int, initial: Weights | None
    ) -> Learner:
        return ReplayLearner(self, spec, options, engine, seed, initial)


def budget_of(options: Any) -> int:
    """The number of steps that schedules are fitted to."""
    return int(min(options.steps, _SERVED_BUDGET) if options.remote else options.steps)


def fitting_algorithms(actions: ActionLayout) -> str:
    """A sentence that names those that can learn these actions."""
    own = "dqn, " * (not actions.gaussians) + "sac, " * (not actions.logits and actions.bounded)
    return f"For {actions.space}, choose from {own}ppo, reinforce and vpg."


class ReplayLearner:
    """The Learner of an OffPolicy algorithm.

    Its `state`, which a server copies at every update and may go back to, says only how far its
    `replay` had filled. Checkpoints hold the steps in files of their own.
    """

    def __init__(
        self,
        algorithm: OffPolicy,
        spec: ModelSpec,
        options: Any,
        engine: Engine,
        seed: int,
        initial: Weights | None,
    ) -> None:
        if initial:
            engine.start_from(initial)
        self._algorithm, self._spec, self._options = algorithm, spec, options
        self._engine, self._seed, self._version = engine, seed, 0
        self._networks = networks = make_replay_networks(engine, spec, options)
        self.replay = ReplayBuffer(spec, options.buffer_size)
        self._tally = Tally(warm=initial is not None)
        self._freaks = FreakRewards(len(spec.agents))
        self._copy_policy = partial(PolicyCopy, spec, options, algorithm.preferred)
        self._present: PolicyCopy | None = None
        self._value_scale = initial.value_scale if initial else (0.0, 0.0)
        learned = networks.own_parameter if initial else None
        networks.own_parameter = algorithm.own_parameter(options, self._tally, learned)
        self._origin = self._copy_policy(self.weights()) if initial else None  # while it holds
        self._easing = Easing()

    def remember(self, batch: SampleBatch) -> None:
        """Put steps in the buffer, and owe them their gradient steps."""
        options, tally = self._options, self._tally
        self.replay.add(batch)
        self._engine.update_normalizer(batch)
        rewards, largest = batch.steps["rewards"], self._freaks.state()
        self._freaks.tame(rewards)
        sizes = np.sort(np.concatenate([largest, np.abs(rewards)], dtype=float))
        tally.reward_squares += float(np.square(sizes[: -len(largest)]).sum())
        tally.rewards += len(batch)
        tally.steps += len(batch)
        due = min(len(batch), max(0, tally.steps - options.learning_starts))
        tally.owed += options.updates_per_step * due

    def leave_task(self) -> None:
        """Keep the networks, and begin the rest anew: the steps, the scale of their rewards, the
        wait before learning, and exploration."""
        self.replay.keep_latest(0)
        done = self._tally.earlier_gradient_steps + self._tally.gradient_steps
        self._tally = tally = Tally(earlier_gradient_steps=done)
        self._freaks, self._origin = FreakRewards(len(self._spec.agents)), None
        self._networks.own_parameter = self._algorithm.own_parameter(self._options, tally, None)

    def forget_steps_after(self, state: dict[str, Any]) -> None:
        """Drop the steps that came after `state`, which is an earlier result of `state()`."""
        # Where a state has no count of slots, that of its steps is a little lower, and so is safe.
        self.replay.rewind(int(state.get("slots", state["tally"]["steps"])))

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        if changes:
            self._options = self._options.model_copy(update=changes)
        if "max_grad_norm" in changes:
            self._networks.set_max_grad_norm(changes["max_grad_norm"])
        algorithm, networks, tally = self._algorithm, self._networks, self._tally
        metrics: Metrics = {}
        tally.progress = progress
        if len(batch):
            self.remember(batch)
            count = self._count_gradient_steps(len(batch))
            self._ease(batch, count)
            metrics = self._learn(count, progress)
        own = algorithm.own_parameter(self._options, tally, networks.own_parameter)
        networks.own_parameter = own
        metrics = algorithm.report(metrics, self._options, tally, own, self._reward_unit)
        if len(versions := batch.steps["versions"][batch.steps["versions"] >= 0]):
            metrics["PolicyLag"] = float(self._version - versions.mean())
        self._version += 1
        gradient_steps = tally.earlier_gradient_steps + tally.gradient_steps
        return metrics | {"GradSteps": gradient_steps, "ReplaySize": len(self.replay)}

    def weights(self) -> Weights:
        scaling = self._engine.normalizer.moments["features"].scaling()
        return Weights(self._version, self._networks.flat_parameters(), scaling, self._value_scale)

    def state(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "engine": self._networks.state(),
            "moments": {name: own.state() for name, own in self._engine.normalizer.moments.items()},
            "tally": asdict(self._tally),
            "largest_rewards": self._freaks.state(),
            "origin": self._origin and self._origin.weights.describe(),
            "easing": asdict(self._easing),
            "slots": self.replay.added,
            "value_scale": self._value_scale,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._version, self._tally = int(state["version"]), Tally(**state["tally"])
        self._networks.restore(state["engine"])
        for name, moments in self._engine.normalizer.moments.items():
            moments.restore(state["moments"][name])
        self._value_scale = state["value_scale"] and tuple(state["value_scale"])
        self._freaks.restore(state.get("largest_rewards"))
        origin, self._easing = state.get("origin"), Easing(**state.get("easing", {}))
        self._origin = self._copy_policy(Weights.rebuild(origin)) if origin else None

    @property
    def _measured_unit(self) -> float:
        """The reward that the networks should count as 1. It is 0 until there has been a reward."""
        largest = self._freaks.cap(np.array(self._freaks.state(), np.float32))
        squares = self._tally.reward_squares + float(np.square(largest, dtype=float).sum())
        return math.sqrt(squares / max(1, self._tally.rewards)) / REWARD_SIZE

    @property
    def _reward_unit(self) -> float:
        return (self._measured_unit or 1.0) if self._options.normalize_returns else 1.0

    def _count_gradient_steps(self, new_steps: int) -> int:
        options, tally, turn = self._options, self._tally, _CATCHING_UP * new_steps
        if options.remote:
            turn = min(turn, max(_LONGEST_TURN, 2 * options.num_envs * options.rollout_len))
        # Sums of fractions such as 0.1 fall a hair short.
        count = min(math.floor(tally.owed + 1e-6), math.ceil(options.updates_per_step * turn))
        tally.owed -= count
        return count

    def _learn(self, count: int, progress: float) -> Metrics:
        """Take `count` gradient steps, and return their mean metrics."""
        if not count:
            return {}
        random = np.random.default_rng(derive_seed(self._seed, Stream.MINIBATCHES, self._version))
        if self._tally.fitting:
            self._try_inherited_values(random)
            self._descend(FITTING_STEPS - self._tally.gradient_steps, 1.0, random)
        metrics = self._descend(count, 1 - progress if self._options.anneal_lr else 1.0, random)
        del metrics[SURPRISE]
        if not np.isfinite(self._networks.flat_parameters()).all():
            raise TrainingError(
                f"Update {self._version + 1} left weights that are not finite. Lower lr, or scale "
                "the rewards down."
            )
        self._value_scale = (0.0, self._reward_unit if self._measured_unit else 0.0)
        return metrics

    def _try_inherited_values(self, random: np.random.Generator) -> None:
        """Let go of a policy that earns clearly less than its own values expect, since its task
        has changed. Keep the units of those values, unless the rewards now have others."""
        tally, unit = self._tally, self._value_scale[1] if self._value_scale else 0.0
        if not unit:
            return
        measured, own = self._measured_unit, (tally.rewards, tally.reward_squares)
        tally.rewards = _INHERITED_REWARDS
        tally.reward_squares = _INHERITED_REWARDS * (unit * REWARD_SIZE) ** 2
        surprise = self._descend(_PROBING_STEPS, 0.0, random)[SURPRISE] * self._reward_unit
        if surprise < -0.5 * REWARD_SIZE * max(unit, measured):
            self._origin = None
        if measured and not unit / 10 < measured < 10 * unit:
            tally.rewards, tally.reward_squares = own

    def _descend(self, count: int, rate_share: float, random: np.random.Generator) -> Metrics:
        algorithm, options, tally = self._algorithm, self._options, self._tally
        size, means = options.minibatch_size, dict[str, float]()
        at_once = max(1, _MOST_DRAWS // size)
        for done in range(0, count, at_once):
            steps = min(at_once, count - done)
            draws = self._draw(steps * size, random)
            loss = algorithm.loss(self._spec, options, tally, self._hold(draws.slots), random)
            rates = {n: rate * rate_share for n, rate in algorithm.rates(options, tally).items()}
            metrics = self._networks.descend(loss, self.replay, draws, steps, rates, options.tau)
            tally.gradient_steps += steps
            means = {n: means.get(n, 0.0) + own * steps / count for n, own in metrics.items()}
        return means

    def _draw(self, count: int, random: np.random.Generator) -> Draws:
        """Steps whose returns are in the networks' units."""
        options, agrees = self._options, None
        if self._algorithm.greedy and options.n_step > 1:
            weights = self.weights()
            self._present = self._present or self._copy_policy(weights)
            self._present.load(weights)
            agrees = partial(self._present.agrees, self.replay)
        draws = self.replay.draw(
            count, options.n_step, options.gamma, random, cap=self._freaks.cap, on_policy=agrees
        )
        return draws._replace(returns=draws.returns / np.float32(self._reward_unit))

    def _hold(self, slots: Slots) -> Hold:
        if not (self._origin and self._easing.strength):
            return Hold(np.zeros((len(slots), self._spec.actions.width), np.float32), 0.0)
        return Hold(self._origin.actions(self.replay, slots), self._easing.strength)

    def _ease(self, batch: SampleBatch, gradient_steps: int) -> None:
        if not self._origin:
            return
        half_run = budget_of(self._options) * self._options.updates_per_step / 2
        length = max(_SHORTEST_EASING, min(half_run, _LONGEST_EASING))
        returns, _ = batch.finished_episodes()
        self._easing.follow(returns, gradient_steps / length, self._tally.progress)
        if self._easing.over:
            self._origin = None
