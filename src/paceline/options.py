"""Options, declared once to serve as Python keywords, flags and keys of TOML files."""

import re
import reprlib
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from paceline.errors import OptionError
from paceline.option_hints import hint_for
from paceline.runtime.nesting import read_json

ENDLESS = 2**62  # `steps` for a run with no end; so large that annealing has no visible effect
AUTO = "auto"  # the value that lets Paceline adapt an option during the run
_LARGEST = 10**100 - 1  # Python refuses to print or store whole numbers of thousands of digits
_MAY_BE_AUTO = (
    "gamma",
    "lam",
    "lr",
    "vf_lr",
    "ent_coef",
    "noise_exponent",
    "kl_coef",
    "max_grad_norm",
    "rollout_len",
)


def option(default: Any, text: str, *, chosen: bool = False, **limits: Any) -> Any:
    """Declare an option. With `chosen`, Paceline chooses the real default from the task."""
    return Field(default, description=text, json_schema_extra={"chosen": chosen}, **limits)


class OptionGroup(BaseModel):
    """Related options. A subclass's docstring is their heading in `--help`.

    Users see one flat set of options, whose class derives from all the groups.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    # Whether the data comes from other people's programs, whose log-probabilities may be wrong.
    remote: ClassVar[bool] = False

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate the user's values. Where an option cannot be None, None means its default."""
        kept = {}
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in cls.model_fields:
                hint = hint_for(name, cls.model_fields, values.get("algo"))
                raise OptionError(f"Unknown option {key!r}.{hint}")
            if name in _MAY_BE_AUTO and isinstance(value, str) and value.lower() == AUTO:
                continue
            if isinstance(value, int) and abs(value) > _LARGEST:
                raise OptionError(f"Option {name} cannot have more than 100 digits.")
            if value is not None or cls._may_be_none(name):
                kept[name] = value
        try:
            return cls(**kept)
        except ValidationError as error:
            raise OptionError(cls._explain(error, kept)) from None

    @classmethod
    def by_subject(cls) -> dict[str, list[str]]:
        """The names of the options, under the heading of the group that first declares each."""
        subjects: dict[str, list[str]] = {}
        listed: set[str] = set()
        for group in reversed(cls.__mro__):
            if names := [name for name in getattr(group, "model_fields", ()) if name not in listed]:
                subjects[str(group.__doc__)] = names
                listed.update(names)
        return subjects

    def unused(self) -> set[str]:
        """The options that do not apply to the chosen algorithm, and so are never stored."""
        return set()

    def adaptive(self) -> set[str]:
        """The options that Paceline adapts during the run. config.toml stores them as "auto"."""
        return set()

    def explicit_values(self) -> dict[str, Any]:
        """The options that have been set, by the user or by `with_defaults` and `with_values`."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def with_values(self, **values: object) -> Self:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=values)

    def with_defaults(self, **defaults: object) -> Self:
        """A copy in which the options that have not been set yet take these values."""
        unset = {name: defaults[name] for name in defaults.keys() - self.model_fields_set}
        return self.model_copy(update=unset)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Convert the forms that values have on a command line or in TOML, such as "none"."""
        name = info.field_name or ""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bool) and cls.model_fields[name].annotation not in (bool, Any):
            raise ValueError("it is not a switch")
        if name == "opponents":
            return read_opponents(value)
        if name in ("hidden", "filters") and isinstance(value, int | str):
            return re.findall(r"[^\s,x()\[\]]+", str(value))
        if not isinstance(value, str):
            return value
        if cls._may_be_none(name) and value.lower() == "none":
            return None
        if name == "info_sums":
            return value.replace(",", " ").split()
        if name.endswith("env_kwargs") or (name == "policies" and value.startswith("{")):
            return read_json(value)
        kinds = (cls.model_fields[name].annotation, *get_args(cls.model_fields[name].annotation))
        if int in kinds and re.fullmatch(r"\s*\d+\.?\d*[eE][+-]?\d\d?\s*", value):
            return Decimal(value)  # pydantic does not read text such as 1e6 as a whole number
        return value

    @classmethod
    def _may_be_none(cls, name: str) -> bool:
        field = cls.model_fields[name]
        return NoneType in get_args(field.annotation) or field.default is None

    @classmethod
    def _explain(cls, error: ValidationError, values: Mapping[str, Any]) -> str:
        first = error.errors()[0]
        name = str(first["loc"][0])
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        meaning = cls.model_fields[name].description
        shown = reprlib.repr(values[name])  # abbreviated, since the value may be huge
        return f"Option {name} cannot be {shown}: {reason}. ({name}: {meaning}.)"


def read_opponents(value: Any) -> Any:
    """Parse the arguments of --opponents (JSON or AGENT=PLAYER) into a dict of players by agent."""
    words = [value] if isinstance(value, str) else value
    if not (isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)):
        return value
    if words and words[0].lstrip().startswith("{"):
        return read_json(" ".join(words))
    players: dict[str, list[str]] = {}
    for agent, equals, player in (word.partition("=") for word in words):
        if not (equals and player):
            raise ValueError("it must name the agent too, as in player_1=random")
        players.setdefault(agent, []).append(player)
    return players


class RunOptions(OptionGroup):
    """The run"""

    steps: int = option(1_000_000, "environment steps in all", ge=1)
    seed: int = option(0, "seed of the environments, weights and sampling", ge=0, lt=2**63)
    out: Path | None = option(None, "run folder; by default a new one under runs/")
    checkpoint_every: float = option(60.0, "seconds between checkpoints", ge=0)
    keep_checkpoints: int = option(3, "how many checkpoints to keep", ge=1)
    init_from: Any = option(None, "a run folder, policy file or Policy to start from")
    quiet: bool = option(False, "print only warnings")


class EnvOptions(OptionGroup):
    """The environment"""

    env_kwargs: dict[str, Any] = option({}, "arguments for the environment, as a JSON object")
    max_episode_steps: int | None = option(
        None, "truncate longer episodes, in training and evaluation", ge=1
    )
    policies: Literal["role", "agent"] | dict[str, str] | Callable[[str], str] = option(
        "role", "which agents share a policy: role, agent (one each), or a map from agent to policy"
    )
    info_sums: tuple[str, ...] = option(
        (), "keys of info to add up over each episode, as the columns Sum/KEY", max_length=64
    )


class OpponentOptions(OptionGroup):
    """Opponents"""

    opponents: dict[str, Any] = option(
        {}, "agents that are not trained, and their players: a dict, or as flags AGENT=PLAYER"
    )
    past_selves: float = option(
        0.0,
        "share of games played against earlier snapshots of the policy",
        chosen=True,
        ge=0,
        le=1,
    )


class EvaluationOptions(OptionGroup):
    """Evaluation during training"""

    baseline: Any = option(None, "a rule to beat: a function, module:name, a policy, or random")
    eval_every: int | None = option(None, "steps between evaluations; none for never", ge=1)
    eval_episodes: int = option(10, "episodes in each evaluation", ge=1, le=10**9)
    eval_env: Any = option(None, "the environment to evaluate on, if not that of training")
    eval_env_kwargs: dict[str, Any] = option(
        {}, "its arguments, as a JSON object; without eval_env they add to env_kwargs"
    )


class RolloutOptions(OptionGroup):
    """Collecting experience"""

    num_envs: int = option(16, "environments in all", chosen=True, ge=1)
    rollout_len: int = option(
        128, "steps of each environment an update; or auto", chosen=True, ge=1
    )
    episodes_per_update: int = option(8, "reinforce and vpg: whole episodes an update", ge=1)
    max_lag: int = option(0, "how many versions old the data may be; 0 is synchronous", ge=0)
    noise_exponent: float = option(
        0.0,
        "how Box actions' noise persists in time: 0 is white, 1 pink; or auto",
        chosen=True,
        ge=0,
        le=2,
    )


class ModelOptions(OptionGroup):
    """The model"""

    model: str | Callable[..., Any] = option(
        "mlp", "mlp, grid, cnn, lstm, candidates, or your own as module:name", chosen=True
    )
    hidden: tuple[Annotated[int, Field(ge=1)], ...] = option(
        (64, 64), "widths of the hidden layers", chosen=True, max_length=64
    )
    filters: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = option(
        (), "grid: how many filters each convolution has", chosen=True, max_length=16
    )
    activation: Literal["tanh", "relu"] = option("tanh", "tanh or relu", chosen=True)
    layer_norm: bool = option(False, "layer normalisation before each hidden layer's activation")
    normalize_images: bool = option(
        True, "cnn and lstm: standardise images by running statistics, not by their space's bound"
    )


# The model options that are copied as they are into ModelSpec fields of the same names.
SHAPE_OPTIONS = tuple(
    n for n in ModelOptions.model_fields if n not in ("model", "normalize_images")
)


class EngineOptions(OptionGroup):
    """The engine"""

    engine: Literal["auto", "fused", "torch"] = option("auto", "auto, fused or torch")
    device: str = option("cpu", "PyTorch device: cpu, cuda, cuda:N or mps")
    threads: int | None = option(
        None, "of the fused learner, and of compiled environments; none to choose", ge=1, le=256
    )
    normalize_obs: bool = option(True, "standardise observations with running statistics")
    log_std_init: float | None = option(
        None,
        "first log standard deviation of Box actions; none for -0.5, or init_from's",
        ge=-20,
        le=20,
    )
    sequence_len: int = option(32, "a recurrent model trains on sequences this long", ge=1)
    max_grad_norm: float | None = option(
        0.5,
        "limit on the gradient norm of the policy, and of the critic; none for no limit, or auto",
        chosen=True,
        gt=0,
    )


class WorkerOptions(OptionGroup):
    """Processes and clusters"""

    actors: int = option(0, "actor processes; 0 acts in this process", chosen=True, ge=0)
    learners: int = option(1, "data-parallel learners, which average their gradients", ge=1)
    ray_address: str | None = option(
        None, "a running Ray cluster for actors and learners: host:port, or auto"
    )
    actor_timeout: float = option(
        60.0, "seconds that an actor process may spend on one step or reset", gt=0
    )
    max_restarts: int = option(10, "restarts allowed to each actor process", ge=0)


class CommonOptions(
    WorkerOptions,
    EvaluationOptions,
    EngineOptions,
    ModelOptions,
    RolloutOptions,
    OpponentOptions,
    EnvOptions,
    RunOptions,
):
    """The options that a run has whatever its algorithm. `--help` lists the last group first."""
