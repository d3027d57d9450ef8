"""One policy's update, from steps to new weights."""

import math
from typing import Any

import numpy as np

from paceline.blueprint import Blueprint
from paceline.config import Options
from paceline.engines.base import Batch, Engine, Floats, Indices, Parts, Rates, Targets
from paceline.engines.scaling import standardize
from paceline.errors import TrainingError
from paceline.learning.advantages import LARGEST_WEIGHT, Trajectories
from paceline.learning.algorithms import Algorithm
from paceline.learning.moments import RunningMoments
from paceline.rollout import Steps
from paceline.seeds import Stream, derive_seed
from paceline.weights import Weights

# The figures from before and after an update come from the same random sample of its steps.
SAMPLE_STEPS, SAMPLE_SHARE = 256, 1 / 16


class Learner:
    def __init__(
        self,
        blueprint: Blueprint,
        algorithm: Algorithm,
        options: Options,
        engine: Engine,
        seed: int,
    ) -> None:
        self.version = 0
        self._algorithm, self._options, self._engine, self._seed = algorithm, options, engine, seed
        scaled = options.normalize_obs
        self._moments = {
            "features": RunningMoments(blueprint.observations.continuous_columns() & scaled),
            "states": RunningMoments(np.full(blueprint.state_size, scaled)),
            "returns": RunningMoments(np.array([options.normalize_returns and algorithm.critic])),
        }

    def weights(self) -> Weights:
        return Weights(self.version, self._engine.parameters(), self._moments["features"].scaling())

    def update(self, steps: Steps, progress: float) -> dict[str, float]:
        """Learn from `steps`, with `progress` of the run done, and return the figures to log."""
        figures = self._learn(steps, progress) if len(steps) else {}
        self.version += 1
        return figures

    def state(self) -> dict[str, Any]:
        moments = {name: moments.state() for name, moments in self._moments.items()}
        return {"version": self.version, "engine": self._engine.state(), "moments": moments}

    def restore(self, state: dict[str, Any]) -> None:
        self.version = int(state["version"])
        self._engine.restore(state["engine"])
        for name, moments in self._moments.items():
            moments.restore(state["moments"][name])

    def close(self) -> None:
        self._engine.close()

    def _learn(self, steps: Steps, progress: float) -> dict[str, float]:
        algorithm, options, engine = self._algorithm, self._options, self._engine
        random = np.random.default_rng(derive_seed(self._seed, Stream.MINIBATCHES, self.version))
        networks = Parts(actor=True, critic=algorithm.critic)
        lag = self.version - steps.versions

        units = engine.load(self._batch(steps))
        trajectories, old_log_probs = self._assess(steps, stale=options.remote or bool(lag.any()))
        advantages, returns = self._estimate(trajectories)
        self._moments["returns"].update(returns[:, None])
        shift, scale, _ = self._moments["returns"].scaling()
        weighted = advantages * trajectories.weights
        engine.aim(Targets(old_log_probs, weighted, (returns - shift) * scale))

        share = max(SAMPLE_SHARE, SAMPLE_STEPS / len(steps))
        sample = random.choice(units, min(units, math.ceil(units * share)), replace=False)
        before = engine.measure(sample, networks)
        epochs, grad_norm = self._optimize(len(steps), units, progress, random)
        after = engine.measure(sample, networks)
        if not np.isfinite(engine.parameters()).all():
            raise TrainingError(
                f"Update {self.version + 1} left weights that are not finite. The last checkpoint "
                "is intact. Lower lr, scale the rewards down, or check your own loss."
            )
        # Only now: until here, the networks had to see the observations as the actors did.
        self._update_scaling(steps)

        figures = {
            "LossPi": before.policy_loss,
            "DeltaLossPi": after.policy_loss - before.policy_loss,
            "KL": after.kl,
            "Entropy": before.entropy,
            "ClipFrac": after.clip_fraction,
            "StopIter": epochs,
            "GradNorm": grad_norm,
            "PolicyLag": float(lag.mean()),
        }
        if algorithm.critic:
            to_reward_units = float(scale[0]) ** -2
            figures["LossV"] = before.value_loss * to_reward_units
            figures["DeltaLossV"] = (after.value_loss - before.value_loss) * to_reward_units
            figures |= _value_figures(trajectories.values, returns)
        return figures | _own_figures(algorithm.metrics(trajectories, options), figures)

    def _batch(self, steps: Steps) -> Batch:
        inputs = steps.inputs._replace(
            features=standardize(steps.inputs.features, self._moments["features"].scaling()),
            states=standardize(steps.inputs.states, self._moments["states"].scaling()),
        )
        return Batch(inputs, steps.masks, steps.actions, steps.ends)

    def _update_scaling(self, steps: Steps) -> None:
        self._moments["features"].update(steps.inputs.features[: len(steps)])
        self._moments["states"].update(steps.inputs.states[: len(steps)])

    def _assess(self, steps: Steps, *, stale: bool) -> tuple[Trajectories, Floats]:
        """Value the steps, and find their log-probabilities under the current weights.

        PPO clips around those, not around the policy that acted: stale data would otherwise
        use up the trust region before the update began.
        """
        count = len(steps)
        log_probs, outputs = self._engine.predict(Parts(stale, self._algorithm.critic))
        if log_probs is None:
            log_probs = steps.log_probs
        values, next_values = np.zeros((2, count), np.float32)
        if outputs is not None:
            shift, scale, _ = self._moments["returns"].scaling()
            values, final_values = np.split(outputs / scale + shift, [count])
            next_values[:-1] = values[1:]
            next_values[steps.terminated] = 0
            next_values[steps.bootstrapped] = final_values
        weights = np.exp(np.minimum(log_probs - steps.log_probs, math.log(LARGEST_WEIGHT)))
        features = steps.inputs.features[:count]
        return Trajectories(
            features, steps.actions, steps.rewards, values, next_values, steps.ends, weights
        ), log_probs

    def _estimate(self, trajectories: Trajectories) -> tuple[Floats, Floats]:
        estimates = self._algorithm.advantages(trajectories, self._options)
        arrays = [np.array(part, np.float32) for part in estimates]
        if [array.shape for array in arrays] != [trajectories.rewards.shape] * 2:
            raise TrainingError(
                "advantages() must return two arrays, the advantages and the returns, each with "
                f"one number for each of the {len(trajectories.rewards)} steps."
            )
        return arrays[0], arrays[1]

    def _optimize(
        self, steps: int, units: int, progress: float, random: np.random.Generator
    ) -> tuple[int, float]:
        """Run the epochs. Returns how many moved the policy, and its mean gradient norm."""
        algorithm, options = self._algorithm, self._options
        left = 1 - progress if options.anneal_lr else 1.0
        rates = Rates(options.lr * left, options.vf_lr * left)
        minibatches = min(units, math.ceil(steps / (options.minibatch_size or steps)))
        actor_epochs = options.epochs
        critic_epochs = options.vf_iters if algorithm.whole_episodes else options.epochs
        norms = []
        for epoch in range(max(actor_epochs, critic_epochs)):
            parts = Parts(epoch < actor_epochs, algorithm.critic and epoch < critic_epochs)
            if not any(parts):
                break
            order: Indices = random.permutation(units) if minibatches > 1 else np.arange(units)
            figures = self._engine.epoch(order, minibatches, parts, rates)
            if parts.actor:
                norms.append(figures.grad_norm)
                if options.target_kl is not None and figures.kl > options.target_kl:
                    actor_epochs = epoch + 1
        return len(norms), sum(norms) / len(norms)


def _value_figures(values: Floats, returns: Floats) -> dict[str, float]:
    spread, unexplained = (float(x.var(dtype=np.float64)) for x in (returns, returns - values))
    return {
        "AverageVVals": float(values.mean()),
        "StdVVals": float(values.std(dtype=np.float64)),
        "MaxVVals": float(values.max()),
        "MinVVals": float(values.min()),
        "ExplainedVar": 1 - unexplained / spread if spread else math.nan,
    }


def _own_figures(metrics: Any, ours: dict[str, float]) -> dict[str, float]:
    if taken := ours.keys() & metrics.keys():
        raise TrainingError(
            f"metrics() returned {sorted(taken)}, which Paceline logs. Rename them."
        )
    return {str(name): float(value) for name, value in metrics.items()}
