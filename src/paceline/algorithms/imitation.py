"""Behaviour cloning (Pomerleau, 1989), which maximises the likelihood of a teacher's actions.

Given the student's own steps with the teacher's labels, this is DAgger (Ross, Gordon and Bagnell,
2011). Its loss is REINFORCE's with every advantage at 1.
"""

import math
from typing import Any

import numpy as np

from paceline.algorithms.base import BaseAlgorithm, Changes, Learner, LearnerSetup, TaskTraits
from paceline.algorithms.off_policy import OffPolicy
from paceline.algorithms.ppo_defaults import FIXED_HORIZON, choose_defaults
from paceline.algorithms.ppo_loss import PpoLoss
from paceline.algorithms.ppo_options import PpoOptions
from paceline.algorithms.reinforce import Reinforce
from paceline.data.layers import ACTOR
from paceline.data.model_spec import EPSILON_GREEDY, INVERSE_GAP, SQUASHED_GAUSSIAN, ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.engines.base import Floats, Metrics
from paceline.engines.interface import LoadedBatch

IMITATION = "imitation"  # the `algo` in the config.toml of a run of `imitate`
HELD_OUT_EVERY = 10  # one trajectory in this many is held out, to measure overfitting
# After this share of the run the held-out steps are trained on too, since one of them may be the
# only example of its situation.
_HELD_OUT_SHARE = 0.5
# The standard deviation of the noise that is added to continuous labels. Without it, a
# deterministic teacher would give a policy with no variance, which could not explore afterwards.
LABEL_NOISE = 0.15
# DQN and the bandit read the cloned policy's logits as values, and need thousands of steps to
# unlearn large ones. An entropy bonus keeps the gap between two logits near 1 / ent_coef.
_ENT_COEFS = {EPSILON_GREEDY: 0.3, INVERSE_GAP: 4.0}
_NEAR_BOUND = 0.995  # labels are clipped to this before arctanh, which is infinite at 1
# The normaliser is frozen after this share of the run. Later, the annealed learning rate could not
# make up for a change in the scale of the inputs.
_NORMALIZER_SHARE = 0.5
# Without a recurrent state, trajectories are cut to this length, for a fairer held-out sample.
_LONGEST_TRAJECTORY = 64


class Imitation(BaseAlgorithm[PpoOptions]):
    """The algorithm of `imitate`."""

    critic = False
    options = PpoOptions

    def __init__(self, family: OffPolicy | None = None) -> None:
        """`family` is the algorithm that may later fine-tune the cloned policy. None means PPO."""
        self._family = family
        if family:
            self.action_distribution = family.action_distribution
            self.critics = family.critics
            self.unused = ("log_std_init", "sequence_len")

    def check_model(self, spec: ModelSpec) -> None:
        if self._family:
            self._family.check_model(spec)

    def task_defaults(self, options: PpoOptions, task: TaskTraits) -> dict[str, Any]:
        """Choose the same model as the algorithm that may later fine-tune the cloned policy."""
        if self._family:
            later = self._family.task_defaults(options, task)
        else:
            later = choose_defaults(task, options, whole_episodes=False)
        model = {name: later[name] for name in ("hidden", "activation") if name in later}
        learning = {
            "lr": 1e-3 if task.model == "cnn" else 3e-3,
            "ent_coef": _ENT_COEFS.get(self.action_distribution, 0.0),
            "minibatch_size": 128,
            "sequence_len": 256,
        }
        return model | FIXED_HORIZON | learning

    def make_learner(self, options: PpoOptions, setup: LearnerSetup) -> Learner:
        learner = CloningLearner(options, setup)
        if self._family:
            learner.networks.write(*self._family.imitated_exploration)
        return learner


class CloningLearner(Learner):
    """Keeps every step that it is given, and trains on `epochs` rollouts' worth in each update.

    Its state leaves those steps out, so an imitation cannot be resumed.
    """

    def __init__(self, options: PpoOptions, setup: LearnerSetup) -> None:
        super().__init__(setup)
        self._spec, self._options = setup.spec, options
        self._random = np.random.default_rng(derive_seed(setup.seed, Stream.MINIBATCHES))
        self._trajectories = 0
        self._training: list[SampleBatch] = []
        self._held_out: list[SampleBatch] = []
        self._held_out_loss = math.nan  # the latest measurement
        self._loss = PpoLoss(Reinforce(), options, (ACTOR,), ("LossPi", "Entropy"))

    def _update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        if len(batch):
            self._keep(batch)
            if progress < _NORMALIZER_SHARE:
                self._engine.update_normalizer(batch)
        options = self._options
        rollout = options.rollout_len * options.num_envs
        wanted = options.epochs * rollout
        if self._held_out and progress + rollout / options.steps > _HELD_OUT_SHARE:
            self._measure_held_out(wanted)
            self._training = [SampleBatch.join([*self._training, self._held_out.pop()])]
        if not self._training:
            return {}
        training = self._sample(self._training, wanted)
        self._add_noise(training.steps["actions"][:, len(self._spec.actions.branches) :])
        loaded = self._load(training)
        units = len(loaded.lengths)
        minibatches = min(units, math.ceil(len(training) / (options.minibatch_size or wanted)))
        rate = options.lr * (1 - progress if options.anneal_lr else 1)
        for _ in range(max(1, round(wanted / len(training)))):
            order = self._random.permutation(units)
            metrics = loaded.epoch(self._loss, order, minibatches, {ACTOR: rate})
        if self._held_out:
            self._measure_held_out(wanted)
        return metrics | {"HeldOutLoss": self._held_out_loss}

    def _measure_held_out(self, steps: int) -> None:
        loaded = self._load(self._sample(self._held_out, steps))
        self._held_out_loss = loaded.measure(self._loss, np.arange(len(loaded.lengths)))["LossPi"]

    def _add_noise(self, labels: Floats) -> None:
        noise = self._random.normal(0, LABEL_NOISE, labels.shape)
        if self._spec.distribution == SQUASHED_GAUSSIAN:  # noise after the tanh would add bias
            labels[:] = np.tanh(np.arctanh(labels.clip(-_NEAR_BOUND, _NEAR_BOUND)) + noise)
        else:
            labels += noise

    def _keep(self, batch: SampleBatch) -> None:
        if not self._spec.rnn_size:
            batch = batch.cut(min(_LONGEST_TRAJECTORY, math.ceil(len(batch) / 100)))
        numbers = self._trajectories + np.arange(len(batch.heads))
        self._trajectories += len(numbers)
        # Multiples of the golden ratio spread evenly, and never line up with a period in the data.
        held = (numbers * 0.618033988749895 + 0.5) % 1 < 1 / HELD_OUT_EVERY
        for parts, chosen in ((self._training, ~held), (self._held_out, held)):
            if chosen.any():
                parts[:] = [SampleBatch.join([*parts, batch.select(np.flatnonzero(chosen))])]

    def _sample(self, parts: list[SampleBatch], steps: int) -> SampleBatch:
        """Return a copy of random whole trajectories, with up to about `steps` steps in total."""
        (batch,) = parts
        order = self._random.permutation(len(batch.heads))
        count = np.searchsorted(np.cumsum(batch.heads["lengths"][order]), steps) + 1
        return batch.select(order[:count])

    def _load(self, batch: SampleBatch) -> LoadedBatch:
        loaded, zeros = self._engine.load(batch), np.zeros(len(batch), np.float32)
        loaded.set_targets(old_log_probs=zeros, advantages=zeros + 1, returns=zeros)
        return loaded
