"""PPO's update: from a batch to advantages, and from those to epochs of gradient steps."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from paceline.algorithms.adaptation import Adaptation
from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.base import Changes, Learner, LearnerSetup
from paceline.algorithms.ppo_fused import METRICS, POLICY_METRICS
from paceline.algorithms.ppo_loss import PpoLoss, PpoVariant
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.return_scale import ReturnScale
from paceline.algorithms.warm_start import (
    EXPLORING_LOG_STD,
    NEW_CRITIC_UPDATES,
    OLD_CRITIC_UPDATES,
    WarmStart,
    falls_short,
    soften_choices,
)
from paceline.data.growing_rollouts import grown_length
from paceline.data.layers import ACTOR, CRITIC
from paceline.data.sample_batch import SampleBatch
from paceline.data.values import decode, encode
from paceline.data.weights import Weights
from paceline.engines.base import GRAD_NORM, Floats, Indices, Metrics
from paceline.engines.interface import Limit, LoadedBatch, split
from paceline.errors import TrainingError

# The cap on a stale step's importance weight. With a cap of 1, an action that has become likelier
# since it was taken counts too little, and the policy overshoots and swings back.
LARGEST_WEIGHT = 2.0
# The metrics from before and after an update come from one random sample of the update's steps.
SAMPLE_STEPS, SAMPLE_SHARE = 256, 1 / 16
# An update on whole episodes with fewer steps than this gets a lower learning rate. Otherwise the
# policy would converge within a few hundred short episodes, before it had seen any rare outcome.
FULL_RATE_STEPS = 128
_MOST_UNITS = 1 << 20  # limits epochs * units (steps or sequences) in one call to the engine


class PpoLearner(Learner):
    """The Learner of PPO and of every algorithm that derives from it."""

    def __init__(self, algorithm: PpoVariant, options: PpoOptions, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._algorithm, self._options, self._spec = algorithm, options, setup.spec
        self._adaptation = Adaptation(setup.spec, options, whole_episodes=algorithm.whole_episodes)
        self._returns = ReturnScale(options.normalize_returns and algorithm.critic)
        self._moments["returns"] = self._returns
        self._moments["features"].anchored = algorithm.anchors_features
        self._warm_start: WarmStart | None = None
        if setup.initial:
            self._warm_start = WarmStart(NEW_CRITIC_UPDATES if algorithm.critic else 0)
            self._warm_start.may_be_too_sure = setup.initial.value_scale is None
            self._returns.inherit(setup.initial.value_scale)

    def _update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        batch, rewards = self._adaptation.admit(batch)
        metrics = self._learn(batch, rewards, progress, changes) if len(batch) else {}
        return self._adaptation.columns(self._options) | metrics

    def weights(self) -> Weights:
        value_scale = self._returns.value_scale() if self._algorithm.critic else None
        noise_exponent = self._adaptation.search.noise_exponent
        weights = replace(super().weights(), value_scale=value_scale, noise_exponent=noise_exponent)
        return replace(weights, full_rollouts=self._adaptation.full_rollouts)

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "warm_start": asdict(self._warm_start) if self._warm_start else None,
            "adaptation": self._adaptation.state(),
            "algorithm": encode(self._algorithm.save_state(), "What save_state() returns"),
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._warm_start = WarmStart(**state["warm_start"]) if state.get("warm_start") else None
        self._adaptation.restore(state.get("adaptation", {}))
        if state.get("algorithm") is not None:
            self._algorithm.load_state(decode(state["algorithm"]))

    def leave_task(self) -> None:
        super().leave_task()
        self._adaptation.restore({})

    def _adopt(self, adapted: Mapping[str, float], changes: Changes) -> PpoOptions:
        """Update the options with adapted values. The user's `changes` take precedence."""
        self._options = self._options.model_copy(update={**adapted, **changes})
        return self._options

    def _learn(
        self, batch: SampleBatch, rewards: Floats, progress: float, changes: Changes
    ) -> Metrics:
        algorithm, adaptation, warm_start = self._algorithm, self._adaptation, self._warm_start
        anneals = changes.get("anneal_lr", self._options.anneal_lr)
        annealing = max(1 - progress, 0.0) if anneals else 1.0
        options = self._adopt(adaptation.choose_settings(batch, rewards, annealing), changes)
        lag = self._version - batch.steps["versions"]

        # A run's first batch sets the normaliser. That changes the policy a little, so the batch
        # counts as stale.
        is_first = self.networks.normalizer.blank
        if is_first:
            self._engine.update_normalizer(batch)
        has_trained_critic = self._returns.prime(batch, rewards, options.gamma)
        if warm_start and has_trained_critic:
            warm_start.critic_updates = min(warm_start.critic_updates, OLD_CRITIC_UPDATES)
        loaded = self._engine.load(batch)
        is_stale = is_first or options.remote or bool(lag.any())
        steps, old_log_probs = self._evaluate(loaded, batch, rewards, is_stale=is_stale)
        policy_gradient = partial(self._policy_gradient, loaded, old_log_probs)
        adaptation.look_beyond_horizon(batch, steps, options, policy_gradient)
        options = self._adopt(adaptation.choose_step_limits(batch), changes)
        self.networks.max_grad_norm = options.max_grad_norm
        advantages, returns = self._estimate(steps)
        if adaptation.advantage_scale.has_jumped:
            # Advantages now have a much larger divisor, so Adam's moments are far too large.
            self.networks.restart_optimizer()
        # The scale of returns must remember rare events. And it may move only as fast as the
        # critic, which has to learn its outputs again in the new units.
        forgetting = 0.0 if adaptation.advantage_scale.whole_run else annealing
        loaded.set_targets(
            old_log_probs=old_log_probs,
            advantages=advantages * steps.weights,
            returns=self._returns.targets(returns, forgetting),
        )

        metrics = self._train(loaded, progress, annealing) | {"PolicyLag": float(lag.mean())}
        adaptation.follow_critic(steps, options, annealing, partial(self._values, loaded))
        if metrics["StopIter"]:
            # A server never settles down to polishing, since its world may change.
            polishing_steps = 0 if options.remote else len(batch)
            adaptation.pace.follow(metrics["KL"], metrics["Entropy"], annealing, polishing_steps)
        if warm_start and metrics["StopIter"]:
            warm_start.follow(metrics["KL"])
        if (
            warm_start
            and has_trained_critic
            and falls_short(steps, adaptation.usual_gammas(options.gamma), options.lam)
        ):
            warm_start.gentle = False
            if options.log_std_init is None:
                widened = np.maximum(self.networks.read("log_std"), EXPLORING_LOG_STD)
                self.networks.write("log_std", widened)
        if warm_start and warm_start.may_be_too_sure and options.lr:
            warm_start.may_be_too_sure = False
            soften_choices(self.networks, self._spec, partial(self._entropy, loaded))
        if not is_first:  # after training, which must scale observations as the actors did
            self._engine.update_normalizer(batch)

        if algorithm.critic:
            metrics |= _value_metrics(steps.values, returns)
        extra = algorithm.metrics(steps, options)
        if taken := sorted(metrics.keys() & extra.keys()):
            raise TrainingError(f"metrics() returned {taken}, which Paceline logs. Rename them.")
        return metrics | {str(name): float(value) for name, value in extra.items()}

    def _evaluate(
        self, loaded: LoadedBatch, batch: SampleBatch, rewards: Floats, *, is_stale: bool
    ) -> tuple[Trajectories, Floats]:
        """Return the steps with their values, and the actions' current log-probabilities."""
        predicted = self._predict(loaded, _chosen(actor=is_stale, critic=self._algorithm.critic))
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

    def _values(self, loaded: LoadedBatch) -> Floats:
        """The critic's present value of each step, without those of the final observations."""
        values = self._predict(loaded, (CRITIC,))[CRITIC]
        return self._returns.values(values)[: loaded.lengths.sum()]

    def _predict(self, loaded: LoadedBatch, networks: tuple[str, ...]) -> dict[str, Floats]:
        return loaded.predict(PpoLoss(self._algorithm, self._options, networks, ()))

    def _entropy(self, loaded: LoadedBatch) -> float:
        loss = PpoLoss(self._algorithm, self._options, (ACTOR,), ("Entropy",))
        return loaded.measure(loss, np.arange(len(loaded.lengths)))["Entropy"]

    def _policy_gradient(
        self, loaded: LoadedBatch, old_log_probs: Floats, advantages: Floats
    ) -> Floats:
        """The gradient that these advantages alone would give the policy, up to a factor."""
        returns = np.zeros_like(advantages)
        loaded.set_targets(old_log_probs=old_log_probs, advantages=advantages, returns=returns)
        loss = PpoLoss(self._algorithm, self._options.with_values(ent_coef=0.0), (ACTOR,), ())
        # PyTorch holds the activations of a whole call, so it gets no more than a minibatch.
        count = 1 if self._options.engine == "fused" else self._count_minibatches(loaded)
        parts = split(np.arange(len(loaded.lengths)), count)
        total: Any = sum(loaded.gradient(loss, units)[0] for units in parts) / count
        return np.asarray(total if isinstance(total, np.ndarray) else total.cpu())

    def _count_minibatches(self, loaded: LoadedBatch) -> int:
        options = self._options
        if options.minibatch_size is None:
            return 1
        size = float(options.minibatch_size)
        # While rollouts are short, minibatches are smaller too, or an epoch would have too few.
        if "rollout_len" in options.adaptive() and not self._adaptation.full_rollouts:
            length = grown_length(options.rollout_len, options.num_envs, self._version)
            size *= math.sqrt(length / options.rollout_len)
        return min(len(loaded.lengths), math.ceil(loaded.lengths.sum() / size))

    def _estimate(self, steps: Trajectories) -> list[Floats]:
        estimates = self._algorithm.advantages(steps, self._options)
        arrays = [np.array(part, np.float32) for part in estimates]
        if [array.shape for array in arrays] != [steps.rewards.shape] * 2:
            raise TrainingError(
                "advantages() must return two arrays, the advantages and the returns, each with "
                f"one number for each of the {len(steps.rewards)} steps."
            )
        return arrays

    def _train(self, loaded: LoadedBatch, progress: float, annealing: float) -> Metrics:
        """Run the epochs, and report how they changed the losses on a sample of the steps."""
        has_critic, units = self._algorithm.critic, len(loaded.lengths)
        random, share = self._update_generator(), SAMPLE_STEPS / int(loaded.lengths.sum())
        sample_size = min(units, math.ceil(units * max(SAMPLE_SHARE, share)))
        sample = random.choice(units, sample_size, replace=False)
        names = METRICS if has_critic else POLICY_METRICS
        loss = PpoLoss(
            self._algorithm, self._options, _chosen(actor=True, critic=has_critic), names
        )
        before = loaded.measure(loss, sample)
        actor_share = self._warm_start.advance(progress) if self._warm_start else 1.0
        norms = self._run_epochs(loaded, sample, annealing, actor_share, random)
        after = loaded.measure(loss, sample)
        self._check_finite("Lower lr, scale the rewards down, or check your own loss.")
        metrics = {
            "LossPi": before["LossPi"],
            "DeltaLossPi": after["LossPi"] - before["LossPi"],
            "KL": after["KL"],
            "Entropy": before["Entropy"],
            "ClipFrac": after["ClipFrac"],
            "StopIter": len(norms),
            GRAD_NORM: sum(norms) / len(norms) if norms else math.nan,
        }
        if has_critic:
            to_reward_units = float(self._returns.scaling().scale[0]) ** -2
            metrics["LossV"] = before["LossV"] * to_reward_units
            metrics["DeltaLossV"] = (after["LossV"] - before["LossV"]) * to_reward_units
        return metrics

    def _run_epochs(
        self,
        loaded: LoadedBatch,
        sample: Indices,
        annealing: float,
        actor_share: float,
        random: np.random.Generator,
    ) -> list[float]:
        """Returns the actor's mean gradient norm in each epoch that trained the actor."""
        algorithm, options = self._algorithm, self._options
        steps, units = int(loaded.lengths.sum()), len(loaded.lengths)
        if algorithm.whole_episodes:
            actor_share *= min(1.0, steps / FULL_RATE_STEPS)
        rates = {ACTOR: options.lr * annealing * actor_share, CRITIC: options.vf_lr * annealing}
        minibatches = self._count_minibatches(loaded)
        wanted = {ACTOR: options.epochs if actor_share else 0}
        if algorithm.critic:
            wanted[CRITIC] = options.vf_iters if algorithm.whole_episodes else options.epochs
        orders = np.broadcast_to(np.arange(units), (max(wanted.values()), units))
        if minibatches > 1:
            orders = random.permuted(orders, axis=1)
        done, norms = dict.fromkeys(wanted, 0), list[float]()
        while networks := tuple(name for name in wanted if done[name] < wanted[name]):
            first, stop = done[networks[0]], min(wanted[name] for name in networks)
            most_kl = options.target_kl if ACTOR in networks else None
            # An epoch of one minibatch measures its KL before its only step, so that is done here.
            checks_here = most_kl is not None and minibatches == 1
            limit = None if most_kl is None or checks_here else Limit("KL", most_kl)
            count = 1 if checks_here else min(stop - first, max(1, _MOST_UNITS // units))
            loss = PpoLoss(algorithm, options, networks, ("KL",) if limit else ())
            epoch_rates = {name: rates[name] for name in networks}
            part = np.array(orders[first : first + count], order="C")
            norm, stopped = loaded.epochs(loss, part, minibatches, epoch_rates, limit)
            for name in networks:
                done[name] += stopped.get(name, count)
            norms += [norm] * (done[ACTOR] - len(norms))
            if checks_here and done[ACTOR] < wanted[ACTOR]:
                kl = loaded.measure(PpoLoss(algorithm, options, (ACTOR,), ("KL",)), sample)["KL"]
                stopped = {ACTOR: 1} if kl > (most_kl or 0) else {}
            if ACTOR in stopped:
                wanted[ACTOR] = done[ACTOR]
        return norms


def _chosen(*, actor: bool, critic: bool) -> tuple[str, ...]:
    return tuple(name for name, is_chosen in ((ACTOR, actor), (CRITIC, critic)) if is_chosen)


def _value_metrics(values: Floats, returns: Floats) -> Metrics:
    spread, unexplained = (float(x.var(dtype=np.float64)) for x in (returns, returns - values))
    return {
        "AverageVVals": float(values.mean()),
        "StdVVals": float(values.std(dtype=np.float64)),
        "MaxVVals": float(values.max()),
        "MinVVals": float(values.min()),
        "ExplainedVar": 1 - unexplained / spread if spread else math.nan,
    }
