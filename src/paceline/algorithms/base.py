"""The interface between an algorithm and the rest of Paceline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
from typing_extensions import TypeVar

from paceline.data.model_spec import DEFAULT_DISTRIBUTION, Critics, ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.data.weights import Weights
from paceline.engines.base import Metrics
from paceline.engines.interface import Engine
from paceline.envs.task import Kind
from paceline.errors import TrainingError
from paceline.options import CommonOptions, option

Changes = Mapping[str, Any]  # the options that the user has changed since the run began


class UpdateLostError(Exception):
    """A learner process failed during an update. Every learner is as it was before the update."""


class LearnerSetup(NamedTuple):
    """What one policy's Learner is made from, apart from the options."""

    spec: ModelSpec
    engine: Engine
    seed: int
    initial: Weights | None  # another run's weights to start from


class Learner(ABC):
    """Turns one policy's experience into new weights, wherever the experience came from.

    This class exports and checkpoints an Engine's networks. A subclass defines how they learn.
    """

    def __init__(self, setup: LearnerSetup) -> None:
        self._engine, self.networks = setup.engine, setup.engine.networks
        self._seed, self._version = setup.seed, 0
        self._moments = dict(self.networks.normalizer.moments)  # a subclass may add statistics
        if setup.initial:
            self.networks.start_from(setup.initial)

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        """Learn from `batch`, and move to the next version. `progress` is the share of the run
        that is done, from 0 to 1."""
        metrics = self._update(batch, progress, changes)
        self._version += 1
        return metrics

    def weights(self) -> Weights:
        """Return what actors need of the current version."""
        parameters, scaling = self.networks.read("parameters"), self._moments["features"].scaling()
        return Weights(self._version, parameters, scaling)

    def state(self) -> dict[str, Any]:
        """Return all that a checkpoint must hold, as nested dicts of arrays and JSON values."""
        return {
            "version": self._version,
            "engine": self.networks.state(),
            "moments": {name: moments.state() for name, moments in self._moments.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._version = int(state["version"])
        self.networks.restore(state["engine"])
        for name, moments in self._moments.items():
            moments.restore(state["moments"][name])

    def leave_task(self) -> None:
        """Start a new task with the same networks, and forget what was seen of the old task."""
        for moments in self._moments.values():
            moments.foreign = True  # so the next batch replaces statistics that no longer fit

    @abstractmethod
    def _update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        """Train the networks for one update. The batch may be empty."""

    def _update_generator(self) -> np.random.Generator:
        """Return this update's random generator, which depends only on the seed and the version."""
        return np.random.default_rng(derive_seed(self._seed, Stream.MINIBATCHES, self._version))

    def _check_finite(self, advice: str) -> None:
        if not np.isfinite(self.networks.read("parameters")).all():
            raise TrainingError(
                f"Update {self._version + 1} left weights that are not finite. {advice}"
            )


class LearningOptions(CommonOptions):
    """Learning"""

    lr: float = option(1e-3, "learning rate of the policy; or auto", chosen=True, ge=0)
    vf_lr: float = option(1e-3, "learning rate of the critic; or auto", chosen=True, ge=0)
    anneal_lr: bool = option(True, "lower both rates linearly to zero over the run")
    gamma: float = option(0.99, "discount; or auto", chosen=True, ge=0, le=1)
    minibatch_size: int | None = option(
        256, "most steps in a minibatch; none for the whole batch", chosen=True, ge=1
    )
    normalize_returns: bool = option(True, "standardise the critic's targets")


OptionsT = TypeVar("OptionsT", bound=LearningOptions, default=Any)


class TaskTraits(NamedTuple):
    """The facts about a task that defaults may depend on. The environment's name is not one."""

    kind: Kind
    gaussians: int  # the largest number of continuous values in any policy's action
    model: object
    inputs: int  # the largest number of values in any policy's observation and action together
    slot_bytes: int  # the memory that one step of all policies takes in replay buffers
    board: bool = False  # whether the model is `grid`, and each choice is a place on the grid


class BaseAlgorithm(ABC, Generic[OptionsT]):
    """Declares what an algorithm needs of a run, and makes the algorithm's learners."""

    critic: ClassVar[bool] = True  # whether it trains a value function
    central_critic: ClassVar[bool] = False  # whether the critic also reads the global state
    whole_episodes: ClassVar[bool] = False  # whether an update waits for `episodes_per_update`
    defaults: ClassVar[Mapping[str, Any]] = {}  # values for options that the user leaves out
    own_options: ClassVar[Mapping[str, Any]] = {}  # further options, and their defaults
    changeable: ClassVar[tuple[str, ...]] = ()  # the options that may change during a run
    data_parallel: ClassVar[bool] = False  # whether several learners can share each batch
    replays: ClassVar[bool] = False  # whether it can learn from steps of any age
    one_step: ClassVar[bool] = False  # whether it takes each step as a decision of its own
    columns: ClassVar[tuple[str, ...]] = ()  # the columns that it adds to the history
    options: ClassVar[type[LearningOptions]] = LearningOptions  # any other option is refused
    unused: tuple[str, ...] = ()  # fields of `options` that are refused too
    action_distribution: str = DEFAULT_DISTRIBUTION  # a name in engines/distributions.py
    critics: Critics = Critics()  # how many critics the model has, and what they read

    @abstractmethod
    def make_learner(self, options: OptionsT, setup: LearnerSetup) -> Learner:
        """Return one policy's learner."""

    @abstractmethod
    def task_defaults(self, options: OptionsT, task: TaskTraits) -> dict[str, Any]:
        """Return values for the options that neither the user nor `defaults` has set."""

    def has_fused_loss(self) -> bool:
        """Return whether the algorithm can run on the fused engine."""
        return True

    def check_options(self, options: OptionsT) -> None:
        """Raise OptionError for values that the algorithm cannot learn with."""

    def check_model(self, spec: ModelSpec) -> None:
        """Raise OptionError for spaces or a model that the algorithm cannot learn with."""

    def engine_only_fields(self) -> tuple[str, ...]:
        """Return the step fields that only the engine reads, so learners need not exchange them."""
        return ()

    def after_update(self, row: Mapping[str, float]) -> None:
        """Called after each update. By default it does nothing.

        Args:
            row: The update's row of the history, from column name to value.
        """

    def save_state(self) -> Any:
        """Say what a checkpoint should hold of this object. By default that is nothing.

        Returns:
            Numbers, text, arrays and tensors, in lists, tuples, sets and dicts; or None.
        """
        return None

    def load_state(self, state: Any) -> None:
        """Restore this object when a run resumes.

        Args:
            state: What `save_state` returned for the checkpoint.
        """
