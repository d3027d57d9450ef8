"""PPO (Schulman et al., 2017): its options, its losses, and its update.

IPPO is PPO on rows that are agents, and MAPPO (Yu et al., 2022) adds a central critic. On stale
data we follow the decoupled objective of Hilton, Cobbe and Schulman (2022): the ratio is clipped
around the weights that the update starts from, and each step is weighted by its probability under
those over its probability under the policy that acted. We depart from it in capping that weight.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from paceline.algorithms.adaptation import Adaptation
from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.base import BaseAlgorithm, Changes, Learner, TaskTraits
from paceline.algorithms.ppo_defaults import choose_defaults
from paceline.algorithms.ppo_fused import (
    LARGE_ADVANTAGE,
    MAX_LOG_RATIO,
    ClippedObjective,
    FusedPolicyLoss,
    FusedValueLoss,
    Objective,
)
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.return_scale import ReturnScale
from paceline.algorithms.warm_start import (
    EXPLORING_LOG_STD,
    NEW_CRITIC_UPDATES,
    OLD_CRITIC_UPDATES,
    WarmStart,
    falls_short,
)
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.data.values import decode, encode
from paceline.data.weights import Weights
from paceline.engines.base import (
    ACTOR,
    CRITIC,
    GRAD_NORM,
    Columns,
    Engine,
    Floats,
    Indices,
    Metrics,
)
from paceline.engines.distributions import Distribution
from paceline.errors import TrainingError

if TYPE_CHECKING:
    from torch import Tensor

# The cap on a stale step's importance weight. At 1, an action that has gained favour since it was
# taken counts too little, and the policy overshoots and swings back.
LARGEST_WEIGHT = 2.0
# The metrics from before and after an update come from the same random sample of its steps.
SAMPLE_STEPS, SAMPLE_SHARE = 256, 1 / 16
# Fewer steps of whole episodes move the policy less. Otherwise it would settle on an action within
# a few hundred short episodes, before their rare outcomes had shown.
FULL_RATE_STEPS = 128
_MOST_UNITS = 1 << 20  # in the epochs of one call


class Minibatch(NamedTuple):
    """What a loss is computed from: PyTorch tensors of [step, ...]."""

    # From the model, with gradients.
    log_probs: "Tensor"  # of the actions taken
    entropy: "Tensor"
    values: "Tensor"  # in the units of `returns`; zeros where the critic is not run
    outputs: "Tensor"  # the unmasked logits, then the Gaussian means
    # From the data.
    old_log_probs: "Tensor"  # under the weights that the update starts from
    advantages: "Tensor"
    returns: "Tensor"
    features: "Tensor"
    actions: "Tensor"

    def log_ratios(self) -> "Tensor":
        """log(new probability / old probability)"""
        return (self.log_probs - self.old_log_probs).clamp(max=MAX_LOG_RATIO)


class Algorithm(BaseAlgorithm):
    """PPO. Derive from it and replace what differs."""

    # Stands for the losses of the class that declares it, and for no subclass's.
    fused_objective: ClassVar[type[Objective]] = ClippedObjective
    anchors_features: ClassVar[bool] = False  # whether the normaliser keeps its first centre
    data_parallel = True
    options = PpoOptions
    changeable = (
        *("lr", "vf_lr", "anneal_lr", "gamma", "lam", "clip", "ent_coef", "vf_coef", "target_kl"),
        *("max_grad_norm", "epochs", "vf_iters", "minibatch_size", "kl_coef"),
    )

    def advantages(self, steps: Trajectories, options: PpoOptions) -> tuple[Floats, Floats]:
        """For each step: the advantage, and the return that the critic should predict."""
        advantages, returns = steps.gae(options.gamma, options.lam)
        return steps.standardize(advantages), returns

    def policy_loss(self, batch: Minibatch, options: PpoOptions) -> "Tensor":
        """One number to minimise, the entropy bonus included."""
        log_ratio = batch.log_ratios()
        ratio = log_ratio.exp()
        widening = 1 / LARGE_ADVANTAGE if options.kl_coef else 0.0
        reach = options.clip * (widening * batch.advantages.abs()).clamp(min=1)
        held = ratio.clamp(1 - reach, 1 + reach)
        gain = (ratio * batch.advantages).minimum(held * batch.advantages)
        return -entropy_bonus(gain - options.kl_coef * (ratio - 1 - log_ratio), batch, options)

    def value_loss(self, batch: Minibatch, options: PpoOptions) -> "Tensor":
        """One number to minimise, which `vf_coef` then weights."""
        return (batch.values - batch.returns).square().mean()

    def metrics(self, steps: Trajectories, options: PpoOptions) -> Mapping[str, float]:
        """More columns for this update's row of the history."""
        return {}

    def has_fused_loss(self) -> bool:
        owners = (self, *type(self).__mro__)
        nearest = next(own for own in owners if vars(own).keys() & {"policy_loss", "value_loss"})
        # Compiled kernels are cached with their classes, which must be there for every later run.
        return "fused_objective" in vars(nearest) and nearest.__module__.startswith("paceline.")

    def engine_only_fields(self) -> tuple[str, ...]:
        fields = ("pixels", "states", "rnn_state", "masks")
        built_in = type(self).__module__.startswith("paceline.")  # a user's own may read features
        return (*fields, "features") if built_in else fields

    def task_defaults(self, options: PpoOptions, task: TaskTraits) -> dict[str, Any]:
        lr = options.lr if "lr" in options.model_fields_set else None
        defaults = choose_defaults(
            task, whole_episodes=self.whole_episodes, remote=options.remote, lr=lr
        )
        # A subclass's own advantages may be in any unit, so no one weight suits them.
        if type(self).advantages is not Algorithm.advantages:
            defaults["kl_coef"] = 0.0
        given = options.model_fields_set
        defaults["stretch_horizon"] = "gamma" not in given and (
            "lam" not in given or options.lam == 1
        )
        return defaults

    def make_learner(
        self, spec: ModelSpec, options: Any, engine: Engine, seed: int, initial: Weights | None
    ) -> Learner:
        return PpoLearner(self, spec, options, engine, seed, initial)


class Mappo(Algorithm):
    """PPO with a critic that also reads the global state."""

    central_critic = True


def entropy_bonus(gain: "Tensor", batch: Minibatch, options: PpoOptions) -> "Tensor":
    """The mean gain, with the bonus added."""
    return (gain + options.ent_coef * batch.entropy if options.ent_coef else gain).mean()


class PpoLearner:
    """The Learner of PPO and of every Algorithm that derives from it."""

    def __init__(
        self,
        algorithm: Algorithm,
        spec: ModelSpec,
        options: PpoOptions,
        engine: Engine,
        seed: int,
        initial: Weights | None,
    ) -> None:
        self._algorithm, self._options, self._engine, self._seed = algorithm, options, engine, seed
        self._adaptation = Adaptation(spec, options, whole_episodes=algorithm.whole_episodes)
        self._version, self._may_widen = 0, getattr(options, "log_std_init", None) is None
        self._returns = ReturnScale(options.normalize_returns and algorithm.critic)
        self._moments = engine.normalizer.moments | {"returns": self._returns}
        self._moments["features"].anchored = algorithm.anchors_features
        self._warm_start = WarmStart(NEW_CRITIC_UPDATES * algorithm.critic) if initial else None
        if initial:
            engine.start_from(initial)
            self._returns.inherit(initial.value_scale)

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        batch, rewards = self._adaptation.admit(batch)
        metrics = self._learn(batch, rewards, progress, changes) if len(batch) else {}
        self._version += 1
        return self._adaptation.columns(self._options.gamma, self._options.lam) | metrics

    def weights(self) -> Weights:
        scaling = self._moments["features"].scaling()
        value_scale = self._returns.value_scale() if self._algorithm.critic else None
        parameters, noise = self._engine.parameters(), self._adaptation.search.noise_exponent
        return Weights(self._version, parameters, scaling, value_scale, noise)

    def state(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "engine": self._engine.state(),
            "moments": {name: moments.state() for name, moments in self._moments.items()},
            "warm_start": self._warm_start and asdict(self._warm_start),
            "adaptation": self._adaptation.state(),
            "algorithm": encode(self._algorithm.save_state(), "What save_state() returns"),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._version = int(state["version"])
        self._engine.restore(state["engine"])
        for name, moments in self._moments.items():
            moments.restore(state["moments"][name])
        self._warm_start = WarmStart(**state["warm_start"]) if state.get("warm_start") else None
        self._adaptation.restore(state.get("adaptation"))
        if state.get("algorithm") is not None:
            self._algorithm.load_state(decode(state["algorithm"]))

    def _adopt(self, adapted: Mapping[str, float], changes: Changes) -> PpoOptions:
        """What the user has set during the run wins over what has followed it."""
        self._options = self._options.model_copy(update={**adapted, **changes})
        return self._options

    def _learn(
        self, batch: SampleBatch, rewards: Floats, progress: float, changes: Changes
    ) -> Metrics:
        algorithm, engine, adaptation = self._algorithm, self._engine, self._adaptation
        options = self._adopt(adaptation.follow_rewards(batch, rewards), changes)
        random = np.random.default_rng(derive_seed(self._seed, Stream.MINIBATCHES, self._version))
        lag = self._version - batch.steps["versions"]

        # The first batch gives the units. That changes the policy a little, so its steps are stale.
        if first := engine.normalizer.blank:
            engine.update_normalizer(batch)
        old_critic = self._returns.prime(batch, rewards, options.gamma)
        if old_critic and (start := self._warm_start):
            start.critic_updates = min(start.critic_updates, OLD_CRITIC_UPDATES)
        units = engine.load(batch)
        stale = first or options.remote or bool(lag.any())
        steps, old_log_probs = self._value(batch, rewards, stale=stale)
        limits = adaptation.follow_surprises(batch, steps, options.gamma, options.lam)
        options = self._adopt(limits, changes)
        engine.set_max_grad_norm((limits | dict(changes))["max_grad_norm"])
        advantages, returns = self._estimate(steps)
        if adaptation.advantage_scale.has_jumped:
            # The gradients that Adam remembers are far larger than any in the new unit will be.
            engine.restart_optimizer()
        engine.set_targets(
            old_log_probs=old_log_probs,
            advantages=advantages * steps.weights,
            returns=self._returns.targets(returns),
        )

        share = max(SAMPLE_SHARE, SAMPLE_STEPS / len(batch))
        sample = random.choice(units, min(units, math.ceil(units * share)), replace=False)
        names = FusedPolicyLoss.metrics() + FusedValueLoss.metrics() * algorithm.critic
        measured = PpoLoss(algorithm, options, _networks(True, algorithm.critic), names)
        before = engine.measure(measured, sample)
        norms = self._optimize(len(batch), units, sample, progress, random)
        after = engine.measure(measured, sample)
        if not np.isfinite(engine.parameters()).all():
            raise TrainingError(
                f"Update {self._version + 1} left weights that are not finite. Lower lr, "
                "scale the rewards down, or check your own loss."
            )
        if (start := self._warm_start) and norms:
            start.follow(after["KL"])
        if start and old_critic and falls_short(steps.values, returns):
            start.gentle = False
            engine.clip_log_std(EXPLORING_LOG_STD if self._may_widen else -math.inf, math.inf)
        if not first:  # only now: the networks had to see the observations as the actors did
            engine.update_normalizer(batch)

        metrics = {
            "LossPi": before["LossPi"],
            "DeltaLossPi": after["LossPi"] - before["LossPi"],
            "KL": after["KL"],
            "Entropy": before["Entropy"],
            "ClipFrac": after["ClipFrac"],
            "StopIter": len(norms),
            GRAD_NORM: sum(norms) / len(norms) if norms else math.nan,
            "PolicyLag": float(lag.mean()),
        }
        if algorithm.critic:
            to_reward_units = float(self._returns.scaling().scale[0]) ** -2
            metrics["LossV"] = before["LossV"] * to_reward_units
            metrics["DeltaLossV"] = (after["LossV"] - before["LossV"]) * to_reward_units
            metrics |= _value_metrics(steps.values, returns)
        own = algorithm.metrics(steps, options)
        if taken := sorted(metrics.keys() & own.keys()):
            raise TrainingError(f"metrics() returned {taken}, which Paceline logs. Rename them.")
        return metrics | {str(name): float(value) for name, value in own.items()}

    def _value(
        self, batch: SampleBatch, rewards: Floats, *, stale: bool
    ) -> tuple[Trajectories, Floats]:
        """The steps with their values, and their log-probabilities under the current weights."""
        predicted = self._engine.predict(_networks(stale, self._algorithm.critic))
        acted = batch.column("log_probs")
        log_probs = predicted.get(ACTOR, acted)
        values, next_values = np.zeros((2, len(batch)), np.float32)
        if CRITIC in predicted:
            values, final_values = np.split(self._returns.values(predicted[CRITIC]), [len(batch)])
            lasts = batch.stops - 1
            next_values[:-1] = values[1:]
            next_values[lasts] = 0
            next_values[lasts[batch.bootstrapped]] = final_values
        weights = np.exp(np.minimum(log_probs - acted, math.log(LARGEST_WEIGHT)))
        features, actions, ends = batch.column("features"), batch.column("actions"), batch.ends()
        scale = self._adaptation.advantage_scale
        steps = Trajectories(features, actions, rewards, values, next_values, ends, weights, scale)
        return steps, log_probs

    def _estimate(self, steps: Trajectories) -> list[Floats]:
        estimates = self._algorithm.advantages(steps, self._options)
        arrays = [np.array(part, np.float32) for part in estimates]
        if [array.shape for array in arrays] != [steps.rewards.shape] * 2:
            raise TrainingError(
                "advantages() must return two arrays, the advantages and the returns, each with "
                f"one number for each of the {len(steps.rewards)} steps."
            )
        return arrays

    def _optimize(
        self, steps: int, units: int, sample: Indices, progress: float, random: np.random.Generator
    ) -> list[float]:
        """Run the epochs. Returns the mean gradient norm of each that moved the policy."""
        algorithm, options = self._algorithm, self._options
        left = 1 - progress if options.anneal_lr else 1.0
        share = self._warm_start.advance(progress) if self._warm_start else 1.0
        if algorithm.whole_episodes:
            share *= min(1.0, steps / FULL_RATE_STEPS)
        rates = {ACTOR: options.lr * left * share, CRITIC: options.vf_lr * left}
        minibatches = min(units, math.ceil(steps / (options.minibatch_size or steps)))
        actor_epochs = options.epochs if share else 0
        critic_epochs = options.vf_iters if algorithm.whole_episodes else options.epochs
        norms: list[float] = []
        done = 0
        while networks := _networks(done < actor_epochs, algorithm.critic and done < critic_epochs):
            may_stop = ACTOR in networks and options.target_kl is not None
            # Epochs with no decision between them go to the engine as one, so no thread waits.
            until = min({ACTOR: actor_epochs, CRITIC: critic_epochs}[name] for name in networks)
            count = 1 if may_stop else min(until - done, max(1, _MOST_UNITS // units))
            order = np.tile(np.arange(units), (count, 1))
            for own in order if minibatches > 1 else ():
                random.shuffle(own)
            loss = PpoLoss(algorithm, options, networks, ("KL",) * may_stop)
            own_rates = {name: rates[name] for name in networks}
            metrics = self._engine.epoch(loss, order.ravel(), count * minibatches, own_rates)
            done += count
            norms += [metrics[GRAD_NORM]] * (count * (ACTOR in networks))
            if may_stop and done < actor_epochs:
                if minibatches == 1:  # its KL is from before its step
                    metrics = self._engine.measure(loss._replace(networks=(ACTOR,)), sample)
                if metrics["KL"] > (options.target_kl or 0):
                    actor_epochs = done
        return norms


def _networks(actor: bool, critic: bool) -> tuple[str, ...]:
    return (ACTOR,) * actor + (CRITIC,) * critic


def _value_metrics(values: Floats, returns: Floats) -> Metrics:
    spread, unexplained = (float(x.var(dtype=np.float64)) for x in (returns, returns - values))
    return {
        "AverageVVals": float(values.mean()),
        "StdVVals": float(values.std(dtype=np.float64)),
        "MaxVVals": float(values.max()),
        "MinVVals": float(values.min()),
        "ExplainedVar": 1 - unexplained / spread if spread else math.nan,
    }


class PpoLoss(NamedTuple):
    """An Algorithm's two losses, as the Loss that engines take."""

    algorithm: Algorithm
    options: PpoOptions
    networks: tuple[str, ...]
    metrics: tuple[str, ...]

    def constants(self) -> tuple[float, ...] | None:
        options = self.options
        values = (options.clip, options.kl_coef, options.ent_coef, options.vf_coef)
        return values if self.algorithm.has_fused_loss() else None

    def torch(self, forward: Mapping[str, "Tensor"]) -> "Tensor":
        if CRITIC not in self.networks:
            return self.torch_metric("LossPi", forward)
        value_loss, vf_coef = self.torch_metric("LossV", forward), self.options.vf_coef
        if ACTOR not in self.networks:
            return vf_coef * value_loss
        return self.torch_metric("LossPi", forward).add(value_loss, alpha=vf_coef)

    def torch_metric(self, name: str, forward: Mapping[str, "Tensor"]) -> "Tensor":
        batch, options = Minibatch(**forward), self.options
        if name == "Entropy":
            return batch.entropy
        if name == "ClipFrac":
            return ((batch.log_ratios().exp() - 1).abs() > options.clip).float()
        if name == "KL":  # (ratio - 1) - log ratio: unbiased for KL(old, new), and never negative
            log_ratios = batch.log_ratios()
            return log_ratios.expm1() - log_ratios
        method = "policy_loss" if name == "LossPi" else "value_loss"
        loss: Tensor = getattr(self.algorithm, method)(batch, options)
        if not isinstance(loss, type(batch.values)) or loss.ndim:
            got = f"the shape {list(loss.shape)}" if hasattr(loss, "shape") else repr(loss)
            raise TrainingError(f"{method}() must return one number as a tensor, not {got}.")
        return loss

    def fused(self, network: str, columns: Columns, distribution: Distribution) -> Any:
        clip, ent_coef = float(self.options.clip), float(self.options.ent_coef)
        if network == CRITIC:
            return FusedValueLoss(float(self.options.vf_coef), columns["returns"])
        data = (columns[name] for name in ("masks", "actions", "old_log_probs", "advantages"))
        objective = self.algorithm.fused_objective(clip, float(self.options.kl_coef))
        return FusedPolicyLoss(objective, distribution, clip, ent_coef, *data)
