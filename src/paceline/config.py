"""The options of a run, declared once for Python keywords, flags and TOML files."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from paceline.errors import FileError, OptionError, did_you_mean

MAX_CONFIG_BYTES = 1 << 20


def _option(default: Any, text: str, *, chosen: bool = False, **limits: Any) -> Any:
    """Declare an option. A `chosen` one has a default that depends on the task."""
    return Field(default, description=text, json_schema_extra={"chosen": chosen}, **limits)


class Options(BaseModel):
    """Everything that shapes a run. `model_fields_set` tells which the user gave."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    # Whether the data comes from other people's programs, whose log-probabilities may be wrong.
    remote: ClassVar[bool] = False

    algo: Any = _option(
        "ppo", "ppo, reinforce, vpg, ippo, mappo, or your own as module:name", chosen=True
    )
    steps: int = _option(1_000_000, "environment steps in all", ge=1)
    seed: int = _option(0, "seed of the environments, weights and sampling", ge=0, lt=2**63)
    out: Path | None = _option(None, "run folder; by default a new one under runs/")
    env_kwargs: dict[str, Any] = _option({}, "arguments for the environment, as a JSON object")
    max_episode_steps: int | None = _option(
        None, "truncate longer episodes, in training and evaluation", ge=1
    )
    policies: Literal["role", "agent"] | dict[str, str] | Callable[[str], str] = _option(
        "role", "which agents share a policy: role, agent (one each), or a map from agent to policy"
    )

    num_envs: int = _option(16, "environments in all", chosen=True, ge=1, le=2**20)
    rollout_len: int = _option(128, "steps of each environment an update", chosen=True, ge=1)
    episodes_per_update: int = _option(8, "reinforce and vpg: whole episodes an update", ge=1)
    vf_iters: int = _option(20, "reinforce: baseline steps an update", ge=1)

    epochs: int = _option(10, "passes over each update's data", chosen=True, ge=1)
    minibatch_size: int | None = _option(
        256, "most steps in a minibatch; none for the whole batch", chosen=True, ge=1
    )
    lr: float = _option(1e-3, "learning rate of the policy", chosen=True, ge=0)
    vf_lr: float = _option(1e-3, "learning rate of the critic", chosen=True, ge=0)
    anneal_lr: bool = _option(True, "lower both rates linearly to zero over the run")
    gamma: float = _option(0.99, "discount", chosen=True, ge=0, le=1)
    lam: float = _option(
        0.95, "lambda of generalised advantage estimation", chosen=True, ge=0, le=1
    )
    clip: float = _option(0.2, "how far PPO lets a probability ratio move from 1", gt=0)
    ent_coef: float = _option(0.01, "weight of the entropy bonus", chosen=True, ge=0)
    vf_coef: float = _option(0.5, "weight of the value loss", ge=0)
    max_grad_norm: float | None = _option(
        0.5, "limit on the gradient norm of the policy, and of the critic; none for no limit", gt=0
    )
    target_kl: float | None = _option(
        0.05, "stop the policy's epochs after one whose mean KL is higher; none for never", gt=0
    )

    model: str | Callable[..., Any] = _option(
        "mlp", "mlp, cnn, lstm, or your own as module:name", chosen=True
    )
    hidden: tuple[Annotated[int, Field(ge=1, le=2**14)], ...] = _option(
        (64, 64), "widths of the hidden layers", chosen=True, max_length=64
    )
    activation: Literal["tanh", "relu"] = _option("tanh", "tanh or relu", chosen=True)
    sequence_len: int = _option(32, "a model with memory trains on sequences this long", ge=1)
    normalize_obs: bool = _option(True, "standardise observations with running statistics")
    normalize_returns: bool = _option(True, "standardise the critic's targets likewise")

    actors: int = _option(0, "actor processes; 0 acts in this process", chosen=True, ge=0)
    learners: int = _option(1, "data-parallel learners, which average their gradients", ge=1)
    ray_address: str | None = _option(
        None, "a running Ray cluster for actors and learners: host:port, or auto"
    )
    max_lag: int = _option(0, "how many versions old the data may be; 0 is synchronous", ge=0)
    actor_timeout: float = _option(
        60.0, "seconds that an actor process may spend on one step or reset", gt=0
    )
    max_restarts: int = _option(10, "restarts allowed to each actor process", ge=0)
    engine: Literal["auto", "fused", "torch"] = _option("auto", "auto, fused or torch")
    device: str = _option("cpu", "PyTorch device: cpu, cuda, cuda:N or mps")

    checkpoint_every: float = _option(60.0, "seconds between checkpoints", ge=0)
    keep_checkpoints: int = _option(3, "how many checkpoints to keep", ge=1)
    quiet: bool = _option(False, "print only warnings")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check what the user gave. None leaves out an option that has no use for it."""
        given = {}
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in cls.model_fields:
                hint = did_you_mean(name, cls.model_fields, OTHER_NAMES)
                raise OptionError(f"Unknown option {key!r}.{hint}")
            if value is not None or name in _MAY_BE_NONE:
                given[name] = value
        try:
            return cls(**given)
        except ValidationError as error:
            raise OptionError(cls._explain(error, given)) from None

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in those of `defaults` that are not yet set."""
        unset = {name: defaults[name] for name in defaults.keys() - self.model_fields_set}
        return self.model_copy(update=unset)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept values as flags and TOML spell them."""
        name = info.field_name or ""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise ValueError("it is not a switch")
        if name == "hidden" and isinstance(value, int | str):
            return re.findall(r"[^\s,x()\[\]]+", str(value))
        if not isinstance(value, str):
            return value
        if name in _MAY_BE_NONE and value.lower() == "none":
            return None
        if name == "env_kwargs" or (name == "policies" and value.startswith("{")):
            return json.loads(value)
        if name != "out" and re.fullmatch(r"[\d.]+[eE]\d", value):
            return float(value)  # so that 1e6 passes as a whole number
        return value

    @classmethod
    def _explain(cls, error: ValidationError, given: Mapping[str, Any]) -> str:
        first = error.errors()[0]
        name = str(first["loc"][0])
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        meaning = cls.model_fields[name].description
        return f"Option {name} cannot be {given[name]!r}: {reason}. ({name}: {meaning}.)"


_MAY_BE_NONE = {
    "out",
    "ray_address",
    "max_episode_steps",
    "minibatch_size",
    "max_grad_norm",
    "target_kl",
}

# What users of Stable-Baselines3 and RelayRL will type first.
OTHER_NAMES = {
    "learning_rate": "lr",
    "pi_lr": "lr",
    "total_timesteps": "steps",
    "n_envs": "num_envs",
    "n_steps": "rollout_len",
    "n_epochs": "epochs",
    "batch_size": "minibatch_size",
    "gae_lambda": "lam",
    "clip_range": "clip",
    "net_arch": "hidden",
    "traj_per_epoch": "episodes_per_update",
    "train_vf_iters": "vf_iters",
}


@contextmanager
def reading_options(path: Path) -> Iterator[None]:
    """Refuse an oversized file of options, and word the failures that every format shares."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise FileError(f"{path} is larger than 1 MiB, which no file of options is.")
        yield
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise FileError(f"{path} is nested too deeply to be a file of options.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with reading_options(path):
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise FileError(
            f'{path} is not valid TOML: {error}. Write lines such as algo = "ppo" and lr = 0.001.'
        ) from None
