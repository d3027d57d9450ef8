"""What one policy is made of: its agents, their spaces, and the shape of its networks."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from paceline.data.layers import CONVOLUTION, ENCODER, LayerTable
from paceline.data.spaces import MASK_KEY, ActionLayout, Inputs, ObservationLayout
from paceline.data.spaces.candidates import (
    CandidateRows,
    count_rows,
    has_sequence,
    offers_candidates,
    padded,
    room_for,
)
from paceline.data.spaces.description import describe, rebuild
from paceline.data.spaces.fit import actions_differ, observations_differ
from paceline.data.spaces.grids import Grid, find_grids
from paceline.data.spaces.observations import Part, has_image_shape
from paceline.data.spaces.tree import Space
from paceline.errors import EnvError, OptionError
from paceline.runtime.imports import Reference

# The name of the policy, and of its agent, where an environment has only one.
SOLE_AGENT = "agent"
CANDIDATES_MODEL, GRID_MODEL = "candidates", "grid"
BUILT_IN_MODELS = ("mlp", GRID_MODEL, "cnn", "lstm", CANDIDATES_MODEL)
OWN_MODEL = "own"
# The names of action distributions: that of PPO, that of SAC, and two each of DQN and the bandit.
DEFAULT_DISTRIBUTION, SQUASHED_GAUSSIAN = "CategoricalGaussian", "SquashedGaussian"
EPSILON_GREEDY, JOINT_EPSILON_GREEDY = "EpsilonGreedy", "JointEpsilonGreedy"
INVERSE_GAP, JOINT_INVERSE_GAP = "InverseGap", "JointInverseGap"
# Those whose outputs are the actions' values, each with its form for a joint network.
JOINT_FORMS = {EPSILON_GREEDY: JOINT_EPSILON_GREEDY, INVERSE_GAP: JOINT_INVERSE_GAP}
_SWITCHES = ("normalize_images", "layer_norm")  # ModelSpec's flags, which are False by default
_MOST_CRITICS = 64  # so that a damaged file cannot ask for an endless table of layers


@dataclass(frozen=True)
class Critics:
    """The critics that an algorithm trains."""

    count: int = 1
    reads_action: bool = False  # True for Q-functions, which value an observation with an action


@dataclass(frozen=True)
class ModelSpec:
    """The description of one policy, without its weights. A run has one for each policy."""

    agents: tuple[str, ...]
    observations: ObservationLayout
    actions: ActionLayout
    model: str = "mlp"  # one of BUILT_IN_MODELS, or OWN_MODEL
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    state_size: int = 0  # the size of the global state, which a central critic reads too
    rnn_size: int = 0  # the size of the recurrent state that each agent carries between steps
    distribution: str = DEFAULT_DISTRIBUTION  # the name of the action distribution's class
    normalize_images: bool = False  # if not, an image is divided by its space's upper bound
    layer_norm: bool = False
    filters: tuple[int, ...] = ()  # of each of the grid model's convolutions
    critics: Critics = field(default_factory=Critics)
    # Builds the user's own model. It is never saved, so that loading a file cannot import code.
    factory: Callable[..., Any] | Reference | None = None
    # engines/models.py works this out from the fields above.
    layers: LayerTable = field(default_factory=LayerTable)

    @cached_property
    def step_type(self) -> np.dtype[Any]:
        """The record type of one step. With its fields together, a step moves in a single copy."""
        fields: list[Any] = [  # widest type first, so that every field is aligned
            ("versions", np.int64),  # the version of the policy that acted
            ("features", np.float32, (self.observations.features,)),  # raw, not standardised
            ("states", np.float32, (self.state_size,)),
            ("actions", np.float32, (self.actions.width,)),
            ("log_probs", np.float32),  # under the policy that acted
            ("rewards", np.float32),
            ("rnn_state", np.float32, (self.rnn_size,)),
            ("masks", np.bool_, (self.actions.logits,)),
            ("pixels", np.uint8, (self.observations.pixels,)),
            ("sources", np.uint8),  # what chose the action: a Source from data/sources.py
        ]
        return np.dtype(fields, align=True)

    @cached_property
    def step_offsets(self) -> Any:
        """The byte offsets, in a step's record, of the fields that compiled kernels use."""
        fields: Any = self.step_type.fields
        names = ("features", "states", "actions", "log_probs", "masks", "pixels")
        return tuple(fields[name][1] for name in names)

    @cached_property
    def images(self) -> list[Part]:
        """The parts of an observation that the model sees as images.

        These are the uint8 images in a step's `pixels`. A cnn with `normalize_images` also takes
        images of other types, which are stored in the step's `features`.
        """
        any_type = self.normalize_images and self.model == "cnn"
        parts = self.observations.parts
        return [p for p in parts if p.is_image or (any_type and has_image_shape(p.leaf.space))]

    @cached_property
    def grids(self) -> list[Grid]:
        """The runs of features that the model convolves."""
        return find_grids(self.observations) if self.model == GRID_MODEL else []

    @property
    def fusable(self) -> bool:
        """Whether the fused engine can run this model, which then needs no PyTorch."""
        return bool(self.layers.rows) and CONVOLUTION not in self.layers.kinds

    @property
    def is_mlp(self) -> bool:
        """Whether it is a built-in model whose actor and critics share no layers."""
        return self.fusable and not self.layers.network(ENCODER).rows

    @property
    def scores_rows(self) -> bool:
        """Whether it is the candidates model, whose weights serve any number of rows."""
        return self.model == CANDIDATES_MODEL

    @property
    def candidate_rows(self) -> CandidateRows:
        """Where the context and the rows lie in the features, for a model that `scores_rows`."""
        assert self.observations.candidates
        return self.observations.candidates

    @property
    def scaled_features(self) -> int:
        """The width of the normaliser. The rows of the candidates model share their columns."""
        rows = self.observations.candidates
        return (
            rows.context + rows.width if rows and self.scores_rows else self.observations.features
        )

    @property
    def outputs_values(self) -> bool:
        """Whether the actor's outputs are the values of the actions, as in DQN and the bandit."""
        return self.distribution in (*JOINT_FORMS, *JOINT_FORMS.values())

    @property
    def reads_final_masks(self) -> bool:
        """Whether the value of an episode's final observation depends on its action mask."""
        return self.outputs_values or self.scores_rows

    @property
    def critic_extras(self) -> int:
        """How many numbers a critic reads after the observation: the global state, or an action."""
        return self.actions.width if self.critics.reads_action else self.state_size

    @cached_property
    def plain_features(self) -> NDArray[np.bool_]:
        """Which of the features belong to no image."""
        plain = np.ones(self.observations.features, bool)
        for part in self.images:
            plain[part.columns] &= part.is_image
        return plain

    @cached_property
    def standardized_features(self) -> NDArray[np.bool_]:
        """Which columns of the normaliser follow running statistics, unless that is switched off.

        A grid's do even if they are binary. An empty cell then differs from the zeros that filters
        see beyond the edge.
        """
        columns = self.observations.continuous_columns() & self.plain_features
        for grid in self.grids:
            columns[grid.columns] = True
        return columns[: self.scaled_features]

    def new_inputs(self, rows: int) -> Inputs:
        return Inputs(
            np.zeros((rows, self.observations.features), np.float32),
            np.zeros((rows, self.observations.pixels), np.uint8),
            np.zeros((rows, self.state_size), np.float32),
            np.zeros((rows, self.rnn_size), np.float32),
            np.ones((rows, self.actions.logits), bool),
        )

    def was_masked(self, steps: NDArray[Any]) -> bool:
        """Whether these step records show that action masks were given."""
        masks = steps["masks"]
        if has_sequence(self.observations.space):  # the last rows may be absent, and not forbidden
            return bool((masks[:, 1:] > masks[:, :-1]).any())
        return not masks.all()

    def with_rows(self, count: int) -> "ModelSpec":
        """This candidates model, with room for `count` rows in each step."""
        space, start = self.observations.space, self.actions.parts[0].leaf.space.start
        return replace(
            self,
            observations=ObservationLayout(
                space if has_sequence(space) else padded(space, count), rows=count
            ),
            actions=ActionLayout(spaces.Discrete(count, start=start)),
        )

    def with_room_for(self, observations: Iterable[Any]) -> "ModelSpec":
        """This spec or, if an observation has more candidates than its steps, a wider one."""
        if not self.scores_rows:
            return self
        most = max(map(count_rows, observations))
        if most <= self.actions.logits:
            return self
        if (room := room_for(most)) not in self._wider:
            self._wider[room] = self.with_rows(room)
        return self._wider[room]

    @cached_property
    def _wider(self) -> dict[int, "ModelSpec"]:
        return {}

    def misfit(self, observations: Space, actions: Space) -> str | None:
        """Say why the policy cannot be used with these spaces, if it cannot."""
        seen, chosen = self.observations.space, self.actions.space
        if not self.scores_rows:
            return observations_differ(seen, observations) or actions_differ(chosen, actions)
        if not offers_candidates(observations, actions):
            return "only one has candidates, with a row for each action"
        return observations_differ(padded(seen, 1), padded(observations, 1))

    def fitted(self, observations: Space, actions: Space, of: str) -> "ModelSpec":
        """A copy of this spec for other, compatible spaces, such as those of a new environment.

        If they are not compatible, this raises an EnvError that names `of` as their owner.
        """
        if how := self.misfit(observations, actions):
            raise EnvError(
                f"The policy was trained on {self.observations.space} and {self.actions.space}, "
                f"but {of} has {observations} and {actions}: {how}."
            )
        action_layout = ActionLayout(actions)
        spec = self.with_rows(action_layout.logits) if self.scores_rows else self
        layout = copy.copy(spec.observations)  # keep the order of keys used in training
        layout.has_mask = isinstance(observations, spaces.Dict) and MASK_KEY in observations.spaces
        return replace(self, observations=layout, actions=action_layout)

    def describe(self) -> dict[str, Any]:
        """The spec as JSON, for files and for agents. `engines.models.read_spec` reads it."""
        critics = {"critics": asdict(self.critics)}
        return self.describe_choices() | critics | self.layers.describe()

    def describe_choices(self) -> dict[str, Any]:
        """The part of `describe` that the user and the environment decide.

        The distribution and flags are left out when at their defaults, as older files lack them.
        """
        choices: dict[str, Any] = {
            name: getattr(self, name)
            for name in ("distribution", *_SWITCHES)
            if getattr(self, name) != getattr(ModelSpec, name)
        }
        if self.filters:
            choices["filters"] = list(self.filters)
        return choices | {
            "agents": list(self.agents),
            "observation_space": describe(self.observations.space),
            "action_space": describe(self.actions.space),
            "model": self.model,
            "hidden": list(self.hidden),
            "activation": self.activation,
            "state_size": self.state_size,
            "memory_size": self.rnn_size,
        }

    def matches(self, description: dict[str, Any]) -> bool:
        """Whether a stored `describe()` is of this model. Its critics and layers are ignored."""
        derived = ("critics", *self.layers.describe())
        return {k: v for k, v in description.items() if k not in derived} == self.describe_choices()

    @classmethod
    def without_layers(cls, description: dict[str, Any]) -> "ModelSpec":
        """Rebuild a spec from `describe()`, but not its layers. Raises ValueError or the like."""
        model, activation = description["model"], description["activation"]
        hidden = tuple(int(width) for width in description["hidden"])
        filters = tuple(int(count) for count in description.get("filters", ()))
        state_size, rnn_size = int(description["state_size"]), int(description["memory_size"])
        if model not in (*BUILT_IN_MODELS, OWN_MODEL) or activation not in ("tanh", "relu"):
            raise ValueError(f"the model {model!r} with activation {activation!r} is unknown")
        if min(hidden + filters, default=1) < 1 or min(state_size, rnn_size) < 0:
            raise ValueError("a layer has no width")
        distribution = description.get("distribution", DEFAULT_DISTRIBUTION)
        # Older files list no critics. SAC's files, known by their distribution, have two.
        critics = Critics(2, reads_action=True) if distribution == SQUASHED_GAUSSIAN else Critics()
        critics = replace(critics, **description.get("critics", {}))
        if critics.count not in range(1, _MOST_CRITICS + 1):
            raise ValueError(f"it has {critics.count} critics")
        switches: dict[str, Any] = {name: bool(description.get(name)) for name in _SWITCHES}
        observation_space = rebuild(description["observation_space"])
        action_space = rebuild(description["action_space"])
        return cls(
            tuple(description["agents"]),
            observation_layout(observation_space, action_space, model),
            ActionLayout(action_space),
            model,
            hidden,
            activation,
            state_size,
            rnn_size,
            distribution,
            filters=filters,
            critics=critics,
            **switches,
        )


def observation_layout(observations: Space, actions: Space, model: str) -> ObservationLayout:
    """How a model's observations are flattened.

    For any model but `candidates`, a Box under the key `candidates` is a leaf like any other.
    """
    offered = offers_candidates(observations, actions)
    if model == CANDIDATES_MODEL and not offered:
        raise OptionError(
            "The candidates model needs the action space Discrete(n), and a Dict observation whose "
            "key 'candidates' is a Sequence of Boxes or a Box of shape (n, features). The spaces "
            f"are {observations} and {actions}. Change them, or leave model out."
        )
    pads = model == CANDIDATES_MODEL or has_sequence(observations)
    return ObservationLayout(
        observations,
        keep_images=model not in ("mlp", GRID_MODEL, CANDIDATES_MODEL),
        rows=ActionLayout(actions).logits if pads else 0,
    )
