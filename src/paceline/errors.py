"""Errors whose cause the user can fix, and helpers for wording their messages."""

import difflib
import importlib.util
from collections.abc import Iterable

# What rebuilding an object from a malformed description may raise.
MALFORMED = (
    ArithmeticError,
    AssertionError,  # how Gymnasium's spaces refuse their arguments
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


class PacelineError(Exception):
    """A mistake in options, environments or files. The message names the cause and the fix."""


class OptionError(PacelineError):
    """An option is unknown, out of range, or at odds with another."""


class EnvError(PacelineError):
    """An environment cannot be found, or gave something that cannot be used."""


class FileError(PacelineError):
    """A policy, checkpoint or run folder cannot be read or written."""


class TrainingError(PacelineError):
    """A run cannot go on."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def require(module: str, extra: str, purpose: str) -> None:
    """If `module` is not installed, raise an error that says how to install the `extra`."""
    if importlib.util.find_spec(module) is None:
        raise PacelineError(
            f"{purpose} needs {module}, which is not installed. "
            f"Install the {extra!r} extra: in Paceline's checkout, run pip install '.[{extra}]'"
        )
