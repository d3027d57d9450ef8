"""The training loop in the user's hands."""

import copy
import math
import reprlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from paceline.acting.policy import Policy
from paceline.algorithms.imitation import IMITATION
from paceline.data.storage import PathLike
from paceline.data.values import encode
from paceline.errors import FileError, OptionError
from paceline.evaluation.periodic import EVALUATION_COLUMNS
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder, read_given_config
from paceline.runs.progress import COLUMNS, Row
from paceline.runtime.machine import working_folder
from paceline.runtime.paths import user_path
from paceline.training.kept_inputs import Earlier
from paceline.training.local import LocalRun
from paceline.training.loop import TrainingLoop
from paceline.training.options import Options
from paceline.training.run import Run
from paceline.training.setup import is_same_algorithm
from paceline.training.snapshot_pool import ELO

# What a resumed run may change, and what it may need to be told again.
RESUME_OPTIONS = (
    *("steps", "actors", "learners", "ray_address", "engine", "device", "threads"),
    *("actor_timeout", "max_restarts"),
    *("checkpoint_every", "keep_checkpoints", "quiet"),
    *("eval_every", "eval_episodes", "eval_env", "eval_env_kwargs"),
    *("model", "algo", "env_kwargs", "policies", "opponents"),
)
MOST_LOGGED, _LONGEST_NAME = 256, 1000


class Trainer:
    """A run that moves on by one update, and gives its row, at each turn of a `for` loop.

    Leaving the loop leaves a checkpoint. Within `with`, another loop can then go on from there.
    """

    def __init__(self, env: Any = None, *, config: PathLike | None = None, **options: Any) -> None:
        """Set up a run in a new folder. The arguments are those of `train`, but for `callback`."""
        if env is not None:
            options["env"] = env
        earlier = Earlier()
        if config is not None:
            stored = read_given_config(config)
            earlier = Earlier.of(RunFolder(Path(config).parent), stored, options)
            if "lr" in options:  # the rates that followed the old one follow this one
                for name in earlier.following:
                    stored.values.pop(name, None)
            options = stored.overridden_by(options)
        if "env" not in options:
            raise OptionError("Name an environment to train on, such as CartPole-v1.")
        base = Path(*working_folder())  # making an environment may change it
        with ExitStack() as resources:
            local = LocalRun(options.pop("env"), Options.parse(options), resources, earlier)
            folder = RunFolder.create(local.options.out, local.actor_config.task.source.name, base)
            self._open(local, folder, resources)

    @classmethod
    def resume(cls, run: PathLike, *, env: Any = None, **options: Any) -> Self:
        """Take up a run's newest good checkpoint. The arguments are those of `paceline.resume`."""
        given = {
            name: value for name, value in {**options, "env": env}.items() if value is not None
        }
        with ExitStack() as resources:
            folder = resources.enter_context(closing(RunFolder.existing(user_path(run))))
            folder.claim()
            stored = folder.read_config()
            values, earlier = (
                _resumed_values(folder, stored, given),
                Earlier.of(folder, stored, given),
            )
            fresh = not folder.checkpoints()
            local = LocalRun(
                values.pop("env"), Options.parse(values), resources, earlier, fresh=fresh
            )
            trainer = cls.__new__(cls)
            trainer._open(local, folder, resources)
        return trainer

    def __enter__(self) -> Self:
        self._entered = True
        self._loop.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._loop.close(error)

    def __iter__(self) -> Iterator[Row]:
        self._refuse_if_closed()
        try:
            # Without `with`, a signal that waited for a body which breaks could never be raised.
            yield from self._loop.rows(hold_signals=self._entered)
        except BaseException as error:
            left = isinstance(error, GeneratorExit)
            if not self._entered:
                # If a signal has ended the body, its exception is already on its way.
                with suppress(KeyboardInterrupt, SystemExit) if left else nullcontext():
                    self._loop.close(None if left else error)
            elif left:
                with suppress(FileError):  # which nobody could catch here; `close` tries again
                    self._loop.save()
            raise
        if self._entered:
            self._loop.save()
        else:
            self.close()

    def close(self) -> None:
        """Write a checkpoint, and end the actors. `with` does this."""
        self._loop.close(None)

    @property
    def policy(self) -> Policy:
        """A Policy with the weights of this moment, which later updates do not change."""
        return Policy(self._state.policy_file(self._state.requests[-1]))

    @property
    def run(self) -> Run:
        """The run so far. Within a loop, the policy files in its folder may be older, or absent."""
        path = self._loop.log.folder.path
        return (
            Run(path, self._options.model) if self._loop.closed else Run._so_far(path, self.policy)
        )

    def set(self, **options: Any) -> None:
        """Change rates and coefficients from the next update on. `anneal_lr` still applies.

        As in `train`, `lr` is the critic's rate too, unless `vf_lr` has been given.
        """
        self._refuse_if_closed()
        algorithm = self._state.run.algorithm
        allowed = (*algorithm.changeable, *algorithm.own_options)
        checked = type(self._options).parse_exactly(options)
        if fixed := [name for name in options if name not in allowed]:
            raise OptionError(
                f"set cannot change {', '.join(fixed)}. It takes {', '.join(allowed)}."
            )
        if unset := [
            name
            for name in options
            if options[name] is not None and name not in checked.model_fields_set
        ]:
            raise OptionError(f"set cannot leave {', '.join(unset)} to Paceline. Give a value.")
        changes = {name: getattr(checked, name) for name in checked.model_fields_set}
        algorithm.check_options(self._options.model_copy(update=changes))
        encode(changes, "An option")
        self._state.steering.changes |= copy.deepcopy(changes)

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every copy of the environment, and return what each gives.

        It is called again, at the same point of the episode, wherever a copy has to be made anew.
        """
        self._refuse_if_closed()
        if not isinstance(name, str):
            raise OptionError(f"call_envs takes the name of a method, not {name!r}.")
        return self._loop.call_envs(name, encode((args, kwargs), "The arguments of call_envs"))

    def log(self, /, **metrics: float) -> None:
        """Add columns to the latest row. They stand in later rows until they are logged again."""
        self._refuse_if_closed()
        logged, values = self._state.steering.logged, {}
        taken = (
            *COLUMNS,
            *EVALUATION_COLUMNS,
            *self._state.run.algorithm.columns,
            *[ELO] * bool(self._state.pool),
        )
        for name, value in metrics.items():
            if name in taken or name.startswith(("Info/", "Sum/", "AverageEpRet/")):
                raise OptionError(f"Paceline logs {name!r} itself. Choose another name.")
            values[name] = _checked_column(name, value)
        if len(logged | values) > MOST_LOGGED:
            raise OptionError(f"A run logs at most {MOST_LOGGED} columns of your own.")
        self._loop.log.log(values)

    def _open(self, local: LocalRun, folder: RunFolder, resources: ExitStack) -> None:
        resources.callback(folder.close)
        self._loop: TrainingLoop = local.open(folder, resources)
        self._state, self._options, self._entered = self._loop.log.state, local.options, False
        self._loop.resources.push(resources.pop_all())

    def _refuse_if_closed(self) -> None:
        if self._loop.closed:
            path = str(self._loop.log.folder.path)
            raise OptionError(f"This Trainer is closed. Go on with Trainer.resume({path!r}).")


def _checked_column(name: str, value: Any) -> float:
    """The value as a plain number, if both the history and TensorBoard can hold it."""
    if len(name) > _LONGEST_NAME or name.encode(errors="replace").decode() != name:
        raise OptionError(
            f"log takes names of up to {_LONGEST_NAME} characters that UTF-8 can hold, and not "
            f"{reprlib.repr(name)}."
        )
    if hasattr(value, "item") and math.prod(np.shape(value)) == 1 and not np.ma.is_masked(value):
        value = value.item()
    if not isinstance(value, Real):
        raise OptionError(f"log takes numbers, and {name} is {value!r}.")
    try:
        number = float(value)
    except OverflowError:
        raise OptionError(f"log takes numbers that a float can hold, and {name} is not.") from None
    return int(value) if isinstance(value, int) else number


def _resumed_values(folder: RunFolder, stored: ConfigFile, given: dict[str, Any]) -> dict[str, Any]:
    run = folder.path
    if "spaces" in stored.values:
        raise FileError(f"{run} is a server's run. To carry on: paceline serve --out {run}")
    if stored.values.get("algo") == IMITATION:
        raise FileError(
            f"{run} is a run of imitate, whose examples are not stored. Go on from its policy: "
            "pass it to train or imitate as init_from."
        )
    known = {*Options.model_fields, *stored.values, *stored.unsaved, "env"}
    Options.parse_exactly(
        {name: given[name] for name in given.keys() - known}
    )  # which refuses them
    if fixed := [name for name in given if name not in (*RESUME_OPTIONS, *stored.unsaved, "env")]:
        raise OptionError(
            f"A resumed run cannot change {', '.join(fixed)}. It takes {', '.join(RESUME_OPTIONS)}."
        )
    values = stored.overridden_by(given)
    if folder.initial.exists() and not folder.checkpoints():  # the source may have trained on
        values["init_from"] = folder.initial
    if "env" not in values:
        raise FileError(f"{folder.config} names no environment. Pass env=...")
    if "algo" in given and not is_same_algorithm(stored, given["algo"]):
        raise OptionError(
            f"{run} was trained with {stored.name_of('algo') or 'your own algorithm'}, so it "
            f"cannot go on with {given['algo']!r}. Resume with the same, or train a new run."
        )
    return values
