"""Behaviour cloning (Pomerleau, 1989): the likelihood of a teacher's actions, on all steps so far.

Given the student's own steps with the teacher's labels, this is DAgger (Ross, Gordon and Bagnell,
2011). Its loss is REINFORCE's with every advantage at 1.
"""

import math
from typing import Any

import numpy as np

from paceline.algorithms.base import BaseAlgorithm, Changes, Learner, TaskTraits
from paceline.algorithms.off_policy import OffPolicy
from paceline.algorithms.ppo import PpoLoss
from paceline.algorithms.ppo_defaults import ONE_AGENT, choose_defaults
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.reinforce import Reinforce
from paceline.data.model_spec import EPSILON_GREEDY, SQUASHED_GAUSSIAN, ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.data.weights import Weights
from paceline.engines.base import ACTOR, GRAD_NORM, Engine, Floats, Metrics

IMITATION = "imitation"  # the `algo` in the config.toml of a run of `imitate`
HELD_OUT_EVERY = 10  # trajectories
# Of the run. Then the held-out steps are trained on too, since any of them may be the only one of
# its kind.
_HELD_OUT_SHARE = 0.5
# Noise on the Gaussian labels. A teacher that never varies would otherwise leave a policy with no
# width, which could not explore afterwards.
LABEL_NOISE = 0.15
# DQN reads the logits as values, and would take thousands of steps to forget large ones. An entropy
# bonus keeps the gap between two of them near its inverse.
_DQN_ENT_COEF = 0.3
_NEAR_BOUND = 0.995  # a squashed action reaches its bound only from an infinite sample
# Of the run. Later, a falling rate could no longer make up for a change of the inputs' scale.
_NORMALIZER_SHARE = 0.5
_LONGEST_TRAJECTORY = 64  # without a recurrent state; shorter ones hold out a fairer sample


class Imitation(BaseAlgorithm):
    """The algorithm of `imitate`."""

    critic = False
    options = PpoOptions

    def __init__(self, family: OffPolicy | None = None) -> None:
        """The policy is one that `family` can go on from, or else PPO."""
        self._family = family
        if family:
            self.action_distribution = family.action_distribution
            self.critics = family.critics
            self.unused = ("log_std_init", "sequence_len")

    def check_model(self, spec: ModelSpec) -> None:
        if self._family:
            self._family.check_model(spec)

    def task_defaults(self, options: Any, task: TaskTraits) -> dict[str, Any]:
        """The model is the one that its family would choose, which may well go on from it."""
        if self._family:
            theirs = self._family.task_defaults(options, task)
        else:
            theirs = choose_defaults(task, whole_episodes=False, remote=False, lr=None)
        model = {name: theirs[name] for name in ("hidden", "activation") if name in theirs}
        rate = 1e-3 if task.model == "cnn" else 3e-3
        bonus = _DQN_ENT_COEF * (self.action_distribution == EPSILON_GREEDY)
        own = {"lr": rate, "ent_coef": bonus, "minibatch_size": 128, "sequence_len": 256}
        return model | ONE_AGENT | own

    def has_fused_loss(self) -> bool:
        return True

    def make_learner(
        self, spec: ModelSpec, options: Any, engine: Engine, seed: int, initial: Weights | None
    ) -> Learner:
        if initial:
            engine.start_from(initial)
        if self._family:
            engine.clip_log_std(*[self._family.copied_parameter] * 2)
        return CloningLearner(spec, options, engine, seed)


class CloningLearner:
    """Keeps every step that it is given. An update trains on `epochs` rollouts' worth of them."""

    def __init__(self, spec: ModelSpec, options: Any, engine: Engine, seed: int) -> None:
        self._spec, self._options, self._engine = spec, options, engine
        self._random = np.random.default_rng(derive_seed(seed, Stream.MINIBATCHES))
        self._version = self._trajectories = 0
        self._training: list[SampleBatch] = []
        self._held_out: list[SampleBatch] = []
        self._held_out_loss = math.nan  # when it was last measured
        self._loss = PpoLoss(Reinforce(), options, (ACTOR,), ("LossPi", "Entropy"))

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        self._version += 1
        if len(batch):
            self._keep(batch)
            if progress < _NORMALIZER_SHARE:
                self._engine.update_normalizer(batch)
        options, engine = self._options, self._engine
        rollout = options.rollout_len * options.num_envs
        wanted = options.epochs * rollout
        if self._held_out and progress + rollout / options.steps > _HELD_OUT_SHARE:
            self._measure_held_out(wanted)
            self._training = [SampleBatch.join([*self._training, self._held_out.pop()])]
        if not self._training:
            return {}
        training = self._sample(self._training, wanted)
        self._add_noise(training.steps["actions"][:, len(self._spec.actions.branches) :])
        units = self._load(training)
        minibatches = min(units, math.ceil(len(training) / (options.minibatch_size or wanted)))
        rate = options.lr * (1 - progress if options.anneal_lr else 1)
        for _ in range(max(1, round(wanted / len(training)))):
            metrics = engine.epoch(
                self._loss, self._random.permutation(units), minibatches, {ACTOR: rate}
            )
        metrics = {name: metrics[name] for name in ("LossPi", "Entropy", GRAD_NORM)}
        if self._held_out:
            self._measure_held_out(wanted)
        return metrics | {"HeldOutLoss": self._held_out_loss}

    def weights(self) -> Weights:
        scaling = self._engine.normalizer.moments["features"].scaling()
        return Weights(self._version, self._engine.parameters(), scaling)

    def state(self) -> dict[str, Any]:
        """Without the steps, so an imitation cannot be resumed."""
        return {"version": self._version, "engine": self._engine.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._version = int(state["version"])
        self._engine.restore(state["engine"])

    def _measure_held_out(self, steps: int) -> None:
        units = self._load(self._sample(self._held_out, steps))
        self._held_out_loss = self._engine.measure(self._loss, np.arange(units))["LossPi"]

    def _add_noise(self, labels: Floats) -> None:
        noise = self._random.normal(0, LABEL_NOISE, labels.shape)
        if self._spec.distribution == SQUASHED_GAUSSIAN:  # before the tanh, or it would bias them
            labels[:] = np.tanh(np.arctanh(labels.clip(-_NEAR_BOUND, _NEAR_BOUND)) + noise)
        else:
            labels += noise

    def _keep(self, batch: SampleBatch) -> None:
        if not self._spec.rnn_size:
            batch = batch.cut(min(_LONGEST_TRAJECTORY, math.ceil(len(batch) / 100)))
        numbers = self._trajectories + np.arange(len(batch.heads))
        self._trajectories += len(numbers)
        # Multiples of the golden ratio spread evenly, and fall in with no period of the data.
        held = (numbers * 0.618033988749895 + 0.5) % 1 < 1 / HELD_OUT_EVERY
        for parts, chosen in ((self._training, ~held), (self._held_out, held)):
            if chosen.any():
                parts[:] = [SampleBatch.join([*parts, batch.select(np.flatnonzero(chosen))])]

    def _sample(self, parts: list[SampleBatch], steps: int) -> SampleBatch:
        """A copy of whole trajectories with about this many steps, or of all if there are fewer."""
        (batch,) = parts
        order = self._random.permutation(len(batch.heads))
        count = np.searchsorted(np.cumsum(batch.heads["lengths"][order]), steps) + 1
        return batch.select(order[:count])

    def _load(self, batch: SampleBatch) -> int:
        units, ones = self._engine.load(batch), np.ones(len(batch), np.float32)
        self._engine.set_targets(old_log_probs=0 * ones, advantages=ones, returns=0 * ones)
        return units
