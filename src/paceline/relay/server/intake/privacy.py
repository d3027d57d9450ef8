"""Keeping what agents have sent from the machine's other users."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FILE_MODE, FOLDER_MODE = 0o600, 0o700


def keep_private(folder: Path, warn: Callable[[str], None]) -> None:
    """Leave a folder, if it exists, and all that is in it to their owner."""
    try:
        for path in (folder, *folder.rglob("*")):
            with suppress(FileNotFoundError):
                path.chmod(FOLDER_MODE if path.is_dir() else FILE_MODE)
    except OSError as error:
        warn(
            f"{folder} holds what agents have sent, and other users may be able to read it, as its "
            f"permissions cannot be set: {error.strerror or error}."
        )
