"""What this process may use of the machine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np


def usable_cores(root: Path = Path("/")) -> int:
    """The cores left to this process by its affinity mask and its control groups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *_quotas(root)]))


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or what its control groups leave of it. Windows does not say."""
    if not hasattr(os, "sysconf"):
        return 2**40
    files = {"": ["memory.max"], "memory": ["memory.limit_in_bytes"]}
    limits = [int(limit) for (limit,) in _settings(root, "memory", files) if limit.isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def can_allocate(size: int) -> bool:
    """Whether this process may take so many more bytes, which `ulimit -v` or Windows may refuse
    although the machine has them. No page is touched, so asking costs nothing."""
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True


def working_folder() -> list[str]:
    """Its path, or nothing if it has been deleted."""
    try:
        return [os.getcwd()]
    except FileNotFoundError:
        return []


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores."""
    v1 = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for quota, period in _settings(root, "cpu", {"": ["cpu.max"], "cpu": v1, "cpu,cpuacct": v1}):
        if quota not in ("max", "-1"):
            yield int(quota) // int(period)


def _settings(root: Path, controller: str, files: dict[str, list[str]]) -> Iterator[list[str]]:
    """The words in each mount's `files`, for this process's groups and all those above them, in
    cgroup v1 and v2. A container sees its own at the top, whatever path the host knows it by."""
    groups = {PurePosixPath()}
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                groups |= {own, *own.parents}
    for mount, names in files.items():
        for group in groups:
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError):
                yield " ".join((folder / name).read_text() for name in names).split()
