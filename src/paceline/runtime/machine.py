"""How many cores and how much memory this process may use, and its working folder."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

# A container's memory limit, under cgroup v2 and v1. psutil reports only the host's memory.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    """The cores that this process's affinity mask and its container's CPU quota leave to it."""
    import loky

    return int(loky.cpu_count())


def usable_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    import psutil

    limits = [int(psutil.virtual_memory().total)]
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(Path(file).read_bytes()))
    return min(limits)


def can_allocate(size: int) -> bool:
    """Whether this process may allocate `size` more bytes.

    `ulimit -v` or Windows may refuse memory that the machine has. The test commits no memory.
    """
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True


def working_folder() -> list[str]:
    """A list with the path of the working folder, or an empty one if that has been deleted."""
    try:
        return [os.getcwd()]
    except FileNotFoundError:
        return []


def has_interpreter() -> bool:
    """In a frozen program, `sys.executable` would start the program itself again."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)
