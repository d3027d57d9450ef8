"""`read_log`, and the other ways in which a source becomes a Log."""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium import spaces

from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces.columns import Categories
from paceline.data.spaces.tree import Space
from paceline.errors import FileError, OptionError
from paceline.logs.examples import from_minari, is_minari, open_minari
from paceline.logs.from_table import Roles, from_table
from paceline.logs.log import Log
from paceline.logs.recordings import Recordings
from paceline.runtime.paths import user_path

Names = str | Sequence[str] | None


def read_log(
    source: object,
    *,
    observation: Names = None,
    action: Names = None,
    reward: str | None = None,
    episode: Names = None,
    terminated: str | None = None,
    probability: str | None = None,
    mask: Names = None,
    categories: Names = None,
    observation_space: Space | None = None,
    action_space: Space | Sequence[Any] | None = None,
    policy: str | None = None,
) -> Log:
    """Read what a controller or a service did, for `improve`, `estimate` or `imitate`.

    Args:
        source: A table: a CSV, Parquet or JSON Lines file, a DataFrame, or a dict of columns. Or
            one of these, which need no other argument: a server's run folder with recordings, a
            Minari dataset or its id, or the `steps` of an Evaluation.
        observation: The columns that were known when the action was chosen.
        action: The column, or columns, of what was done.
        reward: The column of what the action earned. More is better. By default it is the column
            "reward", if there is one.
        episode: The column, or columns, whose value is the same throughout an episode. Without it,
            each row is a decision of its own, which affects no other.
        terminated: A column that is true where an episode really ended. Any other episode was only
            cut off, and would have gone on.
        probability: The column of the chance with which each action was chosen.
        mask: A column for each choice, which is true where that choice was legal.
        categories: Columns of the observation or the action that are categories, although they
            look like numbers.
        observation_space: The observation's space, in place of the one that is inferred.
        action_space: The action's space, or a list of its choices. It is needed for whole numbers,
            which may be choices or amounts. By default, amounts stay within the log's own range.
        policy: Whose steps to read, where a server has several policies.
    """
    given = (observation, action, reward, episode, terminated, probability, mask, categories)
    roles = Roles(*map(_names, given))
    if isinstance(source, str | os.PathLike):
        source = _locate(source)
    is_folder = isinstance(source, Path) and source.is_dir()
    if policy is not None and not is_folder:
        raise OptionError("policy is only for the run folder of a server. Leave it out.")
    if (isinstance(source, Path) and not is_folder) or is_table(source):
        if not isinstance(observation_space, spaces.Space | None):
            raise OptionError(f"observation_space is a Gymnasium space, not {observation_space!r}.")
        name = str(source) if isinstance(source, Path) else "the table"
        return from_table(source, name, roles, observation_space, _action_space(action_space))
    if not (is_folder or is_minari(source)):
        raise OptionError(
            "A log is a file, a DataFrame, a dict of columns, a server's run folder or a Minari "
            f"dataset, and not {reprlib.repr(source)}."
        )
    if roles != Roles() or observation_space is not None or action_space is not None:
        raise OptionError(
            "A server's folder or a Minari dataset has its own columns and spaces, so leave those "
            "out. To read a table, name its file."
        )
    return Recordings(source).log(policy) if isinstance(source, Path) else from_minari(source)


def open_log(source: object) -> Log:
    """A Log, or one that `read_log` reads with no other argument."""
    return source if isinstance(source, Log) else read_log(source)


def replayed_steps(
    source: object, specs: Mapping[str, ModelSpec], most: int
) -> dict[str, SampleBatch]:
    """Each policy's transitions for `replay_from`. Of recordings, only the newest `most` or so."""
    if isinstance(source, str | os.PathLike) and (path := user_path(source)).is_dir():
        recordings = Recordings(path)
        return {name: recordings.log(name, most).transitions(spec) for name, spec in specs.items()}
    if len(specs) > 1:
        raise OptionError(f"A log has the steps of one policy, and this run has {list(specs)}.")
    log = open_log(source)
    log.require_rewards("replay_from")
    return {name: log.transitions(spec) for name, spec in specs.items()}


def is_table(source: object) -> bool:
    """Whether this is a dict of columns, or a table of pandas, Polars or Arrow."""
    return isinstance(source, Mapping) or hasattr(source, "columns")


def _locate(name: str | os.PathLike[str]) -> object:
    """The path, if it exists, or else the Minari dataset of that id."""
    if (path := user_path(name)).exists():
        return path
    if (dataset := open_minari(str(name))) is None:
        raise FileError(f"There is no file, run folder or local Minari dataset {name}.")
    return dataset


def _names(given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(map(str, given if is_many else [given]))  # type: ignore[call-overload]


def _action_space(given: Any) -> Space | None:
    if given is None or isinstance(given, spaces.Space):
        return given
    try:
        if isinstance(given, str | set) or not len(given):
            raise TypeError
        return Categories(list(given))
    except (TypeError, ValueError):
        raise OptionError(
            "action_space is a Gymnasium space, such as Discrete(3) or Box(0, 100, (1,)), or a "
            f"list of different texts or numbers to choose among, and not {reprlib.repr(given)}."
        ) from None
