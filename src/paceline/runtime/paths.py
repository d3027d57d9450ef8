"""Paths that the user names."""

import reprlib
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.errors import FileError


def user_path(name: Any) -> Path:
    """Expand `~` in a path, which need not exist. Raise FileError if `exists()` would fail."""
    try:
        path = Path(name).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except OSError as error:  # such as a folder that may not be entered, or too long a name
        raise FileError(f"Cannot use {name}: {error.strerror}. Name another path.") from None
    except RuntimeError:
        raise FileError(f"Cannot find the home folder in {name}. Write the path out.") from None
    except (TypeError, ValueError):
        raise FileError(f"{reprlib.repr(name)} is not a path. Name a file or folder.") from None
    return path


def shell_word(path: Path) -> str:
    """A path as one word of a command. Its separator is `/`, which needs no quotes in any shell."""
    return shlex.quote(path.as_posix())
