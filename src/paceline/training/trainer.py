"""`Trainer`: the training loop, driven by the user's own `for` loop."""

import copy
import math
import reprlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from numbers import Real
from typing import Any, Self

import numpy as np

from paceline.acting.policy import Policy
from paceline.data.storage import PathLike
from paceline.data.values import encode
from paceline.errors import FileError, OptionError
from paceline.evaluation.periodic import EVALUATION_COLUMNS
from paceline.runs.progress import COLUMNS, Row
from paceline.training.local import resume_run, start_run
from paceline.training.loop import TrainingLoop
from paceline.training.run import Run
from paceline.training.snapshot_pool import ELO

MOST_LOGGED, _LONGEST_NAME = 256, 1000


class Trainer:
    """A run that you step yourself: each turn of a `for` loop makes one update and gives its row.

    Leaving the loop writes a checkpoint. Within `with`, another loop can then go on from there.
    """

    def __init__(
        self, env: object = None, *, config: PathLike | None = None, **options: object
    ) -> None:
        """Set up a run in a new folder.

        Args:
            env: The environment, in any form that `train` takes.
            config: A TOML file of options.
            **options: The options in docs/options.md. These win over those in `config`.
        """
        self._drive(start_run(env, config, options))

    @classmethod
    def resume(cls, run: PathLike, *, env: object = None, **options: object) -> Self:
        """Make a Trainer that goes on from a run's newest good checkpoint.

        Args:
            run: The run's folder.
            env: The environment. It is needed only if the run's was a Python object.
            **options: As in `paceline.resume`.
        """
        trainer = cls.__new__(cls)
        trainer._drive(resume_run(run, {**options, "env": env}))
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
            # Signals are held back during the user's loop body only inside `with`. Without it, a
            # `break` would leave no place to raise the exception of a held signal.
            yield from self._loop.rows(hold_signals=self._entered)
        except BaseException as error:
            left_early = isinstance(error, GeneratorExit)
            if not self._entered:
                # If a signal has ended the body, its exception is already on its way to the user.
                with suppress(KeyboardInterrupt, SystemExit) if left_early else nullcontext():
                    self._loop.close(None if left_early else error)
            elif left_early:
                with suppress(FileError):  # uncatchable after a `break`; `close` will save again
                    self._loop.save()
            raise
        if self._entered:
            self._loop.save()
        else:
            self.close()

    def close(self) -> None:
        """Write a checkpoint, and end the actors. Leaving `with` does this."""
        self._loop.close(None)

    @property
    def policy(self) -> Policy:
        """A Policy with the weights of this moment, which later updates do not change."""
        return Policy(self._state.policy_file())

    @property
    def run(self) -> Run:
        """The run so far. Within a loop, the policy files in its folder may be older, or absent."""
        return self._loop.result()

    def set(self, **options: object) -> None:
        """Change rates and coefficients from the next update on. `anneal_lr` still applies.

        Args:
            **options: New values for the options that docs/trainer.md lists, such as `lr` and
                `ent_coef`. As in `train`, `lr` is the critic's rate too unless `vf_lr` was given.
        """
        self._refuse_if_closed()
        current, algorithm = self._state.run.options, self._state.run.algorithm
        allowed = (*algorithm.changeable, *algorithm.own_options)
        changes = type(current).parse_exactly(options).explicit_values()
        if fixed := [name for name in options if name not in allowed]:
            raise OptionError(
                f"set cannot change {', '.join(fixed)}. It takes {', '.join(allowed)}."
            )
        if auto := [name for name in options if options[name] is not None and name not in changes]:
            raise OptionError(f"set cannot leave {', '.join(auto)} to Paceline. Give a value.")
        algorithm.check_options(current.with_values(**changes))
        encode(changes, "An option")  # refuses a value that a checkpoint could not hold
        self._state.steering.changes |= copy.deepcopy(changes)

    def call_envs(self, name: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Call a method on every copy of the environment, and return a list of the results.

        If a copy has to be made anew, the call is repeated at the same point of its episode.

        Args:
            name: The method, which is looked up through wrappers. An attribute is read instead.
            *args: The method's arguments: numbers, text, None, arrays, and containers of those.
            **kwargs: The method's keyword arguments, of the same types.
        """
        self._refuse_if_closed()
        if not isinstance(name, str):
            raise OptionError(f"call_envs takes the name of a method, not {name!r}.")
        return self._loop.call_envs(name, encode((args, kwargs), "The arguments of call_envs"))

    def log(self, /, **metrics: float) -> None:
        """Add columns to the latest row. Later rows repeat each value until it is logged again.

        Args:
            **metrics: A number for each column. A run may have 256 such columns.
        """
        self._refuse_if_closed()
        reserved = [*COLUMNS, *EVALUATION_COLUMNS, *self._state.run.algorithm.columns]
        if self._state.pool:
            reserved.append(ELO)
        values = {}
        for name, value in metrics.items():
            if name in reserved or name.startswith(("Info/", "Sum/", "AverageEpRet/")):
                raise OptionError(f"Paceline logs {name!r} itself. Choose another name.")
            values[name] = _checked_column(name, value)
        if len(self._state.steering.logged | values) > MOST_LOGGED:
            raise OptionError(f"A run logs at most {MOST_LOGGED} columns of your own.")
        self._loop.log.add_user_columns(values)

    def _drive(self, loop: TrainingLoop) -> None:
        self._loop, self._state, self._entered = loop, loop.state, False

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
