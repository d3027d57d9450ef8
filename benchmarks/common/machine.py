"""What the benchmarks say about the machine they ran on."""

import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

LIBRARIES = (
    *("paceline", "stable-baselines3", "sbx-rl", "rejax", "ray", "sample-factory"),
    *("numba", "torch", "jax", "numpy", "gymnasium", "gymnax", "mujoco"),
)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_gauge(pid: int | None = None) -> Callable[[], int]:
    """Reads the resident bytes of a process, by default this one."""
    import psutil

    process = psutil.Process(pid)
    return lambda: process.memory_info().rss


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def describe() -> str:
    return (
        f"{cpu_name()}, {usable_cores()} usable cores, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    )


def library_versions() -> str:
    """The versions that bear on speed, in the environment of this interpreter."""
    installed = []
    for name in LIBRARIES:
        try:
            installed.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(installed)
