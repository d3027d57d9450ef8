"""The limit on how deeply a value that the user hands in may be nested.

The code that handles such values is recursive, so their depth is checked when they come in.
"""

import json
from typing import Any

MOST_DEPTH = 64


class TooDeepError(ValueError):
    """A value is nested more than MOST_DEPTH deep."""

    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MOST_DEPTH} deep")


def check_depth(value: object, levels: int = MOST_DEPTH) -> None:
    """Raise TooDeepError if dicts, lists and tuples nest too deeply, or contain themselves."""
    if isinstance(value, dict | list | tuple):
        if not levels:
            raise TooDeepError
        for part in value.values() if isinstance(value, dict) else value:
            check_depth(part, levels - 1)


def read_json(text: str) -> Any:
    """The value of an option that was written as JSON. Any fault in it raises ValueError."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise TooDeepError from None
    check_depth(value)
    return value
