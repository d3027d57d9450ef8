"""What algorithms with a replay buffer share: their options, and a learner that feeds the buffer
and takes gradient steps on it."""

import math
from abc import abstractmethod
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Generic

import numpy as np
from numpy.random import Generator
from typing_extensions import TypeVar

from paceline.algorithms.base import (
    BaseAlgorithm,
    Changes,
    Learner,
    LearnerSetup,
    LearningOptions,
    TaskTraits,
)
from paceline.algorithms.freaks import FreakRewards
from paceline.algorithms.hold import Easing, Hold
from paceline.algorithms.log_hold import LogHold
from paceline.algorithms.policy_copy import PolicyCopy
from paceline.data.model_spec import ModelSpec
from paceline.data.replay_buffer import Draws, ReplayBuffer, Slots
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import ActionLayout
from paceline.data.steps import Flags
from paceline.data.weights import Weights
from paceline.engines.base import Floats, Metrics, Rates
from paceline.engines.interface import ReplayLoss
from paceline.errors import OptionError
from paceline.options import option

# Rewards are scaled to this root mean square, so that no setting depends on their units.
REWARD_SIZE = 0.1
# A reward scale inherited through `init_from` weighs as much as this many new rewards.
_INHERITED_REWARDS = 100_000
# Before a policy from `init_from` may change, its values are fitted for this many gradient steps.
FITTING_STEPS = 2000
# Near a log, the policy only copies the logger for this many gradient steps, or this share of all.
_COPYING_STEPS, _COPYING_SHARE = 2000, 0.2
_ENOUGH_OWN_STEPS = 2000  # with this many steps of its own, a policy is no longer held to a log
_MOST_STEPS_AHEAD = 8000  # gradient steps on the log of `replay_from`, before the policy acts
# The hold (see hold.py) is eased over half of the run, but within these numbers of gradient steps.
_SHORTEST_EASING, _LONGEST_EASING = 10_000, 200_000
# A learner that has fallen behind takes gradient steps at up to _CATCHING_UP times the usual rate.
# On a server, one update takes only the gradient steps due for about _LONGEST_TURN new steps, so
# that new versions keep coming however far behind the learner is.
_CATCHING_UP, _LONGEST_TURN = 4, 1000
SURPRISE = "Surprise"  # a metric that every ReplayLoss reports: the mean of target minus value
_PROBING_STEPS = 8  # gradient steps at learning rate 0, which only test inherited values
_MOST_DRAWS = 1 << 16  # the most steps that are drawn for one call to the engine
_USUAL_SLOTS, _USUAL_BYTES = 1_000_000, 2 << 30  # the default buffer is within both limits
# On a server, `steps` is often just an arbitrary large number, and data is costly. So default
# schedules treat a server's run as having at most this many steps.
_SERVED_BUDGET = 50_000


class OffPolicyOptions(LearningOptions):
    """SAC, DQN and the bandit"""

    buffer_size: int = option(
        _USUAL_SLOTS, "most observations in each policy's replay buffer", chosen=True, ge=2
    )
    learning_starts: int = option(1000, "steps before the first gradient step", chosen=True, ge=0)
    updates_per_step: float = option(1.0, "gradient steps for each new step", chosen=True, ge=0)
    tau: float = option(
        0.01, "how far the target networks move at each gradient step", chosen=True, gt=0, le=1
    )
    n_step: int = option(1, "rewards in a target before it bootstraps", chosen=True, ge=1, le=1000)
    replay_from: Any = option(None, "a Log, or a server's run folder, to fill the buffer first")


@dataclass
class Tally:
    """How far a ReplayLearner has come on its current task."""

    steps: int = 0
    logged_steps: int = 0  # those among `steps` that the policy did not choose
    gradient_steps: int = 0
    owed: float = 0.0  # gradient steps that are due but not yet taken
    rewards: int = 0
    # The sum of the squared rewards, without the largest few, which FreakRewards may still cap.
    reward_squares: float = 0.0
    warm: bool = False  # whether the learner began with a trained policy
    earlier_gradient_steps: int = 0  # the gradient steps taken on the run's earlier tasks
    progress: float = 0.0  # the share of the whole run that is done

    @property
    def untrained(self) -> bool:
        """Whether the learner began with a new policy, and has taken no gradient step yet."""
        return not (self.warm or self.gradient_steps)

    @property
    def fitting(self) -> bool:
        """Whether the learner is still fitting the values of the policy that it began with."""
        return self.warm and self.gradient_steps < FITTING_STEPS


OptionsT = TypeVar("OptionsT", bound=OffPolicyOptions, default=Any)


class OffPolicy(BaseAlgorithm[OptionsT]):
    """An algorithm that learns from a replay buffer, with target networks.

    A subclass declares its `options`, `critics` and `action_distribution`, and gives its loss. The
    buffer, the learner and the target networks need no change. sac.py and dqn.py are examples.
    """

    replays = True
    changeable: ClassVar[tuple[str, ...]] = (
        *("lr", "anneal_lr", "gamma", "max_grad_norm", "minibatch_size"),
        *("updates_per_step", "tau", "n_step"),
    )
    unused: tuple[str, ...] = ("episodes_per_update", "log_std_init", "sequence_len")
    # The distribution's parameter that controls exploration, and its value after `imitate`.
    imitated_exploration: ClassVar[tuple[str, float]]
    # Whether the values are those of always taking the `preferred` action. If so, an n-step return
    # stops before any other action.
    greedy: ClassVar[bool] = False
    stays_near_logs: ClassVar[bool] = False  # whether `loss` knows a Hold with `log_noise`

    @abstractmethod
    def preferred(self, spec: ModelSpec, outputs: Floats, masks: Flags) -> Floats:
        """Turn the actor's outputs into actions without exploration, as `Hold.actions` has them."""

    @abstractmethod
    def loss(self, learner: "ReplayLearner[OptionsT]", hold: Hold, random: Generator) -> ReplayLoss:
        """Return the loss for the next gradient steps. `hold` has an action per replayed step."""

    @abstractmethod
    def rates(self, learner: "ReplayLearner[OptionsT]") -> Rates:
        """Return the networks that the next gradient steps train, and their unannealed rates."""

    @abstractmethod
    def explore(self, learner: "ReplayLearner[OptionsT]") -> Metrics:
        """Set how much the next policy version explores, and return that amount as a metric."""

    def steps_per_call(self, options: OptionsT) -> int:
        """Return how many gradient steps may share one result of `loss` and `rates`. An algorithm
        that trains its actor only at every second step would return 1."""
        return max(1, _MOST_DRAWS // (options.minibatch_size or 1))

    def check_options(self, options: OptionsT) -> None:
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

    def task_defaults(self, options: OptionsT, task: TaskTraits) -> dict[str, Any]:
        budget = budget_of(options)
        envs = (
            options.num_envs if "num_envs" in options.model_fields_set else max(4, options.actors)
        )
        update_steps = min(max(budget // 500, 64), 512)
        return {
            "num_envs": envs,
            # An n-step return ends with its rollout, so rollouts stay a few steps long.
            "rollout_len": max(update_steps // envs, min(8, _LONGEST_TURN // envs), 1),
            "buffer_size": max(2, min(_USUAL_SLOTS, _USUAL_BYTES // task.slot_bytes)),
            "learning_starts": min(max(budget // 50, min(budget // 4, 256)), 5000),
            "activation": "relu",
            "gamma": 0.99,
            # Clipping would shrink just those minibatches that hold a rare, costly step.
            "max_grad_norm": None,
        }

    def make_learner(self, options: OptionsT, setup: LearnerSetup) -> Learner:
        return ReplayLearner(self, options, setup)


def budget_of(options: OffPolicyOptions) -> int:
    """Return the number of steps that the default schedules are fitted to."""
    return min(options.steps, _SERVED_BUDGET) if options.remote else options.steps


def fitting_algorithms(actions: ActionLayout) -> str:
    """Return a sentence that names the algorithms which can learn these actions."""
    fits = {"dqn": not actions.gaussians, "sac": not actions.logits and actions.bounded}
    names = "".join(f"{name}, " for name in fits if fits[name])
    return f"For {actions.space}, choose from {names}ppo, reinforce and vpg."


class ReplayLearner(Learner, Generic[OptionsT]):
    """The Learner of an OffPolicy algorithm.

    Its `state` holds only the number of slots in the `replay` buffer, because a server copies that
    state at every update. Checkpoints store the buffer's contents in files of their own.
    """

    def __init__(self, algorithm: OffPolicy, options: OptionsT, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self.networks.add_targets()
        spec, initial = setup.spec, setup.initial
        self._algorithm, self.spec, self.options = algorithm, spec, options
        self.replay = ReplayBuffer(spec, options.buffer_size)
        self.tally = Tally(warm=initial is not None)
        self._freaks = FreakRewards(len(spec.agents))
        self._value_scale = initial.value_scale if initial else (0.0, 0.0)
        self.log_hold: LogHold | None = None  # set while a new policy has only a log to go by
        # The policy from `init_from`, or from a log, for as long as the run is held near it.
        self._origin: Weights | None = None
        self._easing = Easing()
        algorithm.explore(self)
        if initial:
            self._origin = self.weights()

    @property
    def builds_on_log(self) -> bool:
        """Whether a new policy is held to a log, or to what it has learned from one."""
        return bool(self.log_hold or self._origin) and not self.tally.warm

    @cached_property
    def _copy(self) -> PolicyCopy:
        return PolicyCopy(self.spec, self.options, self._algorithm.preferred)

    def remember_log(self, batch: SampleBatch) -> None:
        """Remember the first steps, none of which are this policy's, whatever their `sources`."""
        self.remember(batch)
        self.tally.logged_steps = self.tally.steps
        self._choose_hold()

    def start_from_log(self, batch: SampleBatch) -> None:
        """Remember a log. A new policy also learns from it at once, before it acts."""
        self.remember_log(batch)
        if self.log_hold:
            count = min(len(batch), _MOST_STEPS_AHEAD)
            self.tally.owed = max(self.tally.owed - count, 0)
            self.learn(count, 0.0)
            self.networks.write("parameters", self._averaged_weights().parameters)
            self._algorithm.explore(self)

    def remember(self, batch: SampleBatch) -> None:
        """Put steps in the buffer, and count the gradient steps that become due for them."""
        options, tally = self.options, self.tally
        self.replay.add(batch)
        self._engine.update_normalizer(batch)
        rewards, largest = batch.steps["rewards"], self._freaks.largest
        self._freaks.tame(rewards)
        sizes = np.sort(np.concatenate([largest, np.abs(rewards)], dtype=float))
        tally.reward_squares += float(np.square(sizes[: -len(largest)]).sum())
        tally.rewards += len(batch)
        tally.steps += len(batch)
        tally.logged_steps += len(batch) - int(batch.sampled.sum())
        self._choose_hold()
        due = min(len(batch), max(0, tally.steps - options.learning_starts))
        tally.owed += options.updates_per_step * due

    def leave_task(self) -> None:
        """The buffer, the rewards' scale, `learning_starts` and exploration all begin anew."""
        super().leave_task()
        self.replay.keep_latest(0)
        done = self.tally.earlier_gradient_steps + self.tally.gradient_steps
        self.tally = Tally(earlier_gradient_steps=done)
        self._freaks, self._origin = FreakRewards(len(self.spec.agents)), None
        self.log_hold = None
        self._algorithm.explore(self)

    def forget_steps_after(self, state: dict[str, Any]) -> None:
        """Drop the steps that came after `state`, which is an earlier result of `state()`."""
        # Older checkpoints lack "slots". Their step count is a little lower, so is safe to use.
        self.replay.rewind(int(state.get("slots", state["tally"]["steps"])))

    def _update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        if changes:
            self.options = self.options.model_copy(update=changes)
        count, self.tally.progress = 0, progress
        if len(batch):
            self.remember(batch)
            count = self._count_gradient_steps(len(batch))
            self._ease(batch, count)
        metrics = self.learn(count, progress)
        if batch.sampled.any():
            versions = batch.steps["versions"][batch.sampled]
            metrics["PolicyLag"] = float(self._version - versions.mean())
        return metrics

    def learn(self, count: int, progress: float) -> Metrics:
        """Take `count` gradient steps on the buffer. Returns metrics in the rewards' units."""
        self.networks.max_grad_norm = self.options.max_grad_norm
        self.networks.tau = self.options.tau
        metrics = self._learn(count, progress)
        tally, unit = self.tally, self.reward_unit
        units = {"LossV": unit**2, "AverageVVals": unit, "LossPi": unit}
        metrics = {name: value * units.get(name, 1) for name, value in metrics.items()}
        metrics |= self._algorithm.explore(self)
        gradient_steps = tally.earlier_gradient_steps + tally.gradient_steps
        return metrics | {"GradSteps": gradient_steps, "ReplaySize": len(self.replay)}

    def weights(self) -> Weights:
        return replace(super().weights(), value_scale=self._value_scale)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "tally": asdict(self.tally),
            "largest_rewards": self._freaks.largest.tolist(),
            "origin": self._origin.describe() if self._origin else None,
            "easing": asdict(self._easing),
            "log_hold": asdict(self.log_hold) if self.log_hold else None,
            "slots": self.replay.added,
            "value_scale": self._value_scale,
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.tally, self._easing = Tally(**state["tally"]), Easing(**state.get("easing", {}))
        self._value_scale = tuple(state["value_scale"]) if state["value_scale"] else None
        self._freaks = FreakRewards(len(self.spec.agents), state.get("largest_rewards"))
        self._origin = Weights.rebuild(state["origin"]) if state.get("origin") else None
        self.log_hold = LogHold(**state["log_hold"]) if state.get("log_hold") else None

    @property
    def _measured_unit(self) -> float:
        """The divisor that scales rewards to REWARD_SIZE, or 0 while all rewards are 0."""
        largest = self._freaks.cap(self._freaks.largest)
        squares = self.tally.reward_squares + float(np.square(largest, dtype=float).sum())
        return math.sqrt(squares / max(1, self.tally.rewards)) / REWARD_SIZE

    @property
    def reward_unit(self) -> float:
        return (self._measured_unit or 1.0) if self.options.normalize_returns else 1.0

    def _count_gradient_steps(self, new_steps: int) -> int:
        options, tally, turn = self.options, self.tally, _CATCHING_UP * new_steps
        if options.remote:
            turn = min(turn, max(_LONGEST_TURN, 2 * options.num_envs * options.rollout_len))
        # The 1e-6 allows for rounding: ten times 0.1 adds up to slightly less than 1.
        count = min(math.floor(tally.owed + 1e-6), math.ceil(options.updates_per_step * turn))
        tally.owed -= count
        return count

    def _learn(self, count: int, progress: float) -> Metrics:
        """Take `count` gradient steps, and return their mean metrics."""
        if not count:
            return {}
        random = self._update_generator()
        if self.tally.fitting:
            self._try_inherited_values(random)
            self._descend(FITTING_STEPS - self.tally.gradient_steps, 1.0, random)
        metrics = self._descend(count, 1 - progress if self.options.anneal_lr else 1.0, random)
        del metrics[SURPRISE]
        self._check_finite("Lower lr, or scale the rewards down.")
        self._value_scale = (0.0, self.reward_unit if self._measured_unit else 0.0)
        return metrics

    def _try_inherited_values(self, random: Generator) -> None:
        """Check the values from `init_from` against the new rewards.

        If the policy earns clearly less than its values expect, the task has changed, and the hold
        ends. The inherited reward scale is kept unless the new rewards differ from it tenfold.
        """
        tally, unit = self.tally, self._value_scale[1] if self._value_scale else 0.0
        if not unit:
            return
        measured, new_rewards = self._measured_unit, (tally.rewards, tally.reward_squares)
        tally.rewards = _INHERITED_REWARDS
        tally.reward_squares = _INHERITED_REWARDS * (unit * REWARD_SIZE) ** 2
        surprise = self._descend(_PROBING_STEPS, 0.0, random)[SURPRISE] * self.reward_unit
        if surprise < -0.5 * REWARD_SIZE * max(unit, measured):
            self._origin = None
        if measured and not unit / 10 < measured < 10 * unit:
            tally.rewards, tally.reward_squares = new_rewards

    def _descend(self, count: int, rate_share: float, random: Generator) -> Metrics:
        algorithm, options, tally = self._algorithm, self.options, self.tally
        assert options.minibatch_size is not None  # `check_options` has refused None
        size, at_once = options.minibatch_size, algorithm.steps_per_call(options)
        means: Metrics = {}
        for done in range(0, count, at_once):
            steps = min(at_once, count - done)
            draws = self._draw(steps * size, random)
            if self.log_hold and self.log_hold.copying:
                self._compare_copy(self.log_hold, random)
            loss = algorithm.loss(self, self._hold(draws.slots), random)
            rates = {n: rate * rate_share for n, rate in algorithm.rates(self).items()}
            metrics = self._engine.replay(loss, self.replay, draws, steps, rates)
            tally.gradient_steps += steps
            if self.log_hold:
                self.log_hold.follow_error(metrics["LossV"], steps)
            means = {n: means.get(n, 0.0) + mean * steps / count for n, mean in metrics.items()}
        return means

    def _draw(self, count: int, random: Generator) -> Draws:
        """Draw steps from the buffer, with their returns scaled to the networks' units."""
        options, agrees = self.options, None
        if self._algorithm.greedy and options.n_step > 1:
            agrees = partial(self._copy.agrees, self.weights(), self.replay)
        draws = self.replay.draw(
            count, options.n_step, options.gamma, random, cap=self._freaks.cap, on_policy=agrees
        )
        return draws._replace(returns=draws.returns / np.float32(self.reward_unit))

    def _choose_hold(self) -> None:
        """Hold a new policy to a log while it has few steps of its own. After that, it is held to
        what it has learned from the log, like a policy from `init_from`."""
        tally = self.tally
        if tally.steps - tally.logged_steps < min(tally.logged_steps, _ENOUGH_OWN_STEPS):
            if self._algorithm.stays_near_logs and not (tally.warm or self._origin):
                self.log_hold = self.log_hold or LogHold()
        elif self.log_hold:
            if self.log_hold.gradient_steps >= self._copying_steps:
                self._origin = self._averaged_weights()
            self.log_hold = None
            self.networks.restart_optimizer()  # the gradients change their scale

    @property
    def _copying_steps(self) -> float:
        planned = budget_of(self.options) * self.options.updates_per_step
        return min(_COPYING_STEPS, _COPYING_SHARE * planned)

    def _averaged_weights(self) -> Weights:
        """The target networks, which lack the jitter of the latest gradient steps."""
        return replace(self.weights(), parameters=self.networks.read("targets"))

    def _compare_copy(self, log_hold: LogHold, random: Generator) -> None:
        judge = log_hold.gradient_steps >= self._copying_steps
        log_hold.compare(self._copy, self._averaged_weights(), self.replay, random, judge=judge)
        if not log_hold.copying:
            self.networks.restart_optimizer()

    def _hold(self, slots: Slots) -> Hold:
        if self.log_hold:
            return self.log_hold.hold(self.replay, slots)
        if not (self._origin and self._easing.strength):
            return Hold(np.zeros((len(slots), self.spec.actions.width), np.float32), 0.0)
        return Hold(self._copy.actions(self._origin, self.replay, slots), self._easing.strength)

    def _ease(self, batch: SampleBatch, gradient_steps: int) -> None:
        if not self._origin:
            return
        half_run = budget_of(self.options) * self.options.updates_per_step / 2
        length = max(_SHORTEST_EASING, min(half_run, _LONGEST_EASING))
        returns, _ = batch.finished_episodes()
        # Only the policy's own steps can show what it loses by straying.
        own_share = min(_CATCHING_UP * float(batch.sampled.mean()), 1)
        self._easing.follow(returns, own_share * gradient_steps / length, self.tally.progress)
        if self._easing.over:
            self._origin = None
