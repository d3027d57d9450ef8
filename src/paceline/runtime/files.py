"""Replacing and deleting files that another program may have open."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

_PAUSES = (0.01, 0.04, 0.15, 0.3, 0.5, 1.0, 1.0, 2.0)  # seconds


def despite_readers(use: Callable[..., Result], *arguments: object) -> Result:
    """Call `use`, retrying for 5 s. Windows refuses to change a file that a reader has open, and
    to open one in the moment in which it is replaced."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return use(*arguments)
        time.sleep(pause)
    return use(*arguments)


def delete_file(path: Path) -> None:
    """Delete a file if it exists, despite its readers."""
    with suppress(FileNotFoundError):
        despite_readers(path.unlink)
