"""The functions that users call."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from paceline.acting.policy import Policy
from paceline.acting.policy_file import PolicyFile
from paceline.config import Options
from paceline.engines import check_device
from paceline.errors import FileError, OptionError
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder
from paceline.runs.progress import read_rows
from paceline.training.local import LocalRun
from paceline.training.loop import Callback

PathLike = str | os.PathLike[str]
Factory = str | Callable[..., Any]

# What a resumed run may change, and what it may need to be told again.
RESUME_OPTIONS = (
    *("steps", "actors", "learners", "ray_address", "engine", "device"),
    *("actor_timeout", "max_restarts"),
    *("checkpoint_every", "keep_checkpoints", "quiet"),
    *("model", "algo", "env_kwargs", "policies"),
)


class Run:
    """A run that has ended or been stopped."""

    def __init__(self, path: PathLike, model: Factory | None = None) -> None:
        self.path = Path(path)
        self.policy = load(path, model=model)  # the latest
        self.history = read_rows(RunFolder(self.path).progress)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def train(
    env: Factory | None = None,
    *,
    config: PathLike | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Train a policy, and save the run in a new folder.

    `env` is a registered id, `module:id`, `module:factory`, `file.py:factory` or a callable.
    `options` are listed in docs/options.md, and win over those in the TOML file `config`.
    `callback` gets each new row of the history; returning False stops the run with a checkpoint.
    """
    if env is not None:
        options["env"] = env
    if config is not None:
        options = ConfigFile.read(Path(config)).overridden_by(options)
    if "env" not in options:
        raise OptionError("Name an environment to train on, such as CartPole-v1.")
    run = _resolve(options, callback)
    with closing(RunFolder.create(run.options.out, run.plan.task.source.name)) as folder:
        run.train(folder, callback)
        return Run(folder.path, run.options.model)


def resume(
    run: PathLike,
    *,
    env: Factory | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Carry a run on from its latest checkpoint, to its planned `steps` or a new total.

    Pass again whichever of `env`, `model` and `algo` was a Python object. The run's config.toml
    names code to import, so resume only runs that you would trust as scripts.
    """
    Options.parse(options)
    if fixed := [name for name in options if name not in RESUME_OPTIONS]:
        raise OptionError(
            f"A resumed run cannot change {', '.join(fixed)}. It takes {', '.join(RESUME_OPTIONS)}."
        )
    given = {name: value for name, value in {**options, "env": env}.items() if value is not None}
    with closing(RunFolder.existing(Path(run))) as folder:
        folder.claim()
        values = ConfigFile.read(folder.config).overridden_by(given)
        if "spaces" in values:
            raise FileError(f"{run} is a server's run. To carry on: paceline serve --out {run}")
        if "env" not in values:
            raise FileError(f"{folder.config} names no environment. Pass env=...")
        resumed = _resolve(values, callback)
        resumed.train(folder, callback)
        return Run(folder.path, resumed.options.model)


def load(path: PathLike, *, model: Factory | None = None) -> Policy:
    """Read a policy file, or a run folder's latest policy. `model` is for your own, if any."""
    file = Path(path).expanduser()
    if file.is_dir():
        file = RunFolder(file).policy
    if not file.is_file():
        raise FileError(f"There is no policy at {file}. Name a run folder or a .safetensors file.")
    return Policy(PolicyFile.read(file, model))


def _resolve(values: dict[str, Any], callback: object) -> LocalRun:
    if callback is not None and not callable(callback):
        raise OptionError(f"callback must be a function of one row, not {callback!r}.")
    env = values.pop("env")
    options = Options.parse(values)
    if options.ray_address is None or options.learners == 1:  # else only the cluster needs it
        check_device(options.device)
    return LocalRun.resolve(env, options)
