"""All that the rest of Paceline knows of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from paceline.data.model_spec import DEFAULT_DISTRIBUTION, Critics, ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.weights import Weights
from paceline.engines.base import Engine, Metrics
from paceline.envs.task import Kind
from paceline.options import (
    EngineOptions,
    OptionGroup,
    RolloutOptions,
    RunOptions,
    WorkerOptions,
    option,
)

Changes = Mapping[str, Any]  # options that have been set anew since the run began


class UpdateLostError(Exception):
    """An update was lost with the processes that made it. Every learner is as it was before."""


class Learner(Protocol):
    """What turns one policy's experience into new weights, wherever the experience came from."""

    def update(self, batch: SampleBatch, progress: float, changes: Changes) -> Metrics:
        """Learn from `batch`, with `progress` of the run done, and move to the next version."""

    def weights(self) -> Weights:
        """What actors need of the current version."""

    def state(self) -> dict[str, Any]:
        """All that a checkpoint must hold, as nested dicts of arrays and JSON values."""

    def restore(self, state: dict[str, Any]) -> None: ...


class LearningOptions(OptionGroup):
    """Learning"""

    lr: float = option(1e-3, "learning rate of the policy", chosen=True, ge=0)
    vf_lr: float = option(1e-3, "learning rate of the critic", chosen=True, ge=0)
    anneal_lr: bool = option(True, "lower both rates linearly to zero over the run")
    gamma: float = option(0.99, "discount", chosen=True, ge=0, le=1)
    minibatch_size: int | None = option(
        256, "most steps in a minibatch; none for the whole batch", chosen=True, ge=1
    )
    normalize_returns: bool = option(True, "standardise the critic's targets")


class CommonOptions(WorkerOptions, EngineOptions, LearningOptions, RolloutOptions, RunOptions):
    """The options of a run that any algorithm may read, beside those of its own group."""


class TaskTraits(NamedTuple):
    """What defaults may depend on. The environment's name is never among them."""

    kind: Kind
    gaussians: int  # the most numbers of an action that are in a Box
    model: object
    steps: int
    episodes_per_update: int
    inputs: int  # the most numbers in an observation and its action
    slot_bytes: int  # of a step of every policy in a replay buffer


class BaseAlgorithm(ABC):
    """What an algorithm needs of a run, and how it makes its learners."""

    critic: ClassVar[bool] = True  # whether there is a value function
    central_critic: ClassVar[bool] = False  # whether it also reads the global state
    whole_episodes: ClassVar[bool] = False  # `episodes_per_update` in place of `rollout_len`
    defaults: ClassVar[Mapping[str, Any]] = {}  # for options that the user leaves out
    own_options: ClassVar[Mapping[str, Any]] = {}  # further options, and their defaults
    changeable: ClassVar[tuple[str, ...]] = ()  # options that an update reads anew
    data_parallel: ClassVar[bool] = False  # whether its engine is given only the batch at hand
    replays: ClassVar[bool] = False  # whether it learns from any steps, however old
    columns: ClassVar[tuple[str, ...]] = ()  # of the history, beyond the standard ones
    options: ClassVar[type[OptionGroup]] = LearningOptions  # other algorithms' are refused
    unused: tuple[str, ...] = ()  # further options that are refused
    action_distribution: str = DEFAULT_DISTRIBUTION
    critics: Critics = Critics()  # how many critics the model has, and what they read

    @abstractmethod
    def make_learner(
        self, spec: ModelSpec, options: Any, engine: Engine, seed: int, initial: Weights | None
    ) -> Learner:
        """One policy's, perhaps from another run's weights. `options` has the algorithm's group."""

    @abstractmethod
    def task_defaults(self, options: Any, task: TaskTraits) -> dict[str, Any]:
        """For options that neither the user nor `defaults` has set."""

    @abstractmethod
    def has_fused_loss(self) -> bool:
        """Whether it can run on the fused engine."""

    def check_options(self, options: Any) -> None:  # noqa: B027
        """Refuse values that it cannot learn with."""

    def check_model(self, spec: ModelSpec) -> None:  # noqa: B027
        """Refuse spaces or a model that it cannot learn with."""

    def engine_only_fields(self) -> tuple[str, ...]:
        """The fields of a step that only the engine reads, which learners need not exchange."""
        return ()

    def after_update(self, row: Mapping[str, float]) -> None:  # noqa: B027 - an optional hook
        """Called with each new row of the history."""

    def save_state(self) -> Any:
        """What a checkpoint should hold of this object."""
        return None

    def load_state(self, state: Any) -> None:  # noqa: B027
        """Take back what `save_state` gave."""
