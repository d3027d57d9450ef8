"""Paceline, through its public interface."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import paceline

from benchmarks.common.stopwatch import Stopwatch
from benchmarks.common.workloads import LEARNING_STARTS, PONG, Workload

FIXED_SETTINGS = {"gamma": 0.99, "lam": 0.95, "ent_coef": 0.01}


def measure(workload: Workload, seconds: float, **options: Any) -> float:
    return rate_of(partial(train, workload, **options), seconds)


def rate_of(training: Callable[..., paceline.Run], seconds: float) -> float:
    stopwatch = Stopwatch(seconds)
    training(
        callback=lambda row: row.get("GradSteps") == 0 or stopwatch.lap(row["TotalEnvInteracts"])
    )
    return stopwatch.steps_per_second()


def train(
    workload: Workload,
    *,
    scalar_envs: bool = False,
    compiled: bool = False,
    steps: int = 10**10,
    **options: Any,
) -> paceline.Run:
    # Given an id, Paceline uses a registered vector environment if there is one; a factory
    # rules that out. Pong needs the factory for its wrappers.
    env = workload.make_env if scalar_envs or workload.env_id == PONG else workload.env_id
    names = ("num_envs", "rollout_len", "minibatch_size", "model", "hidden", "activation")
    sizes = {name: getattr(workload, name) for name in names}
    if workload.algo == "sac":
        sizes |= {"algo": "sac", "updates_per_step": 1, "learning_starts": LEARNING_STARTS}
    else:
        # The peers' settings are fixed, so Paceline does not spend passes on adapting its own.
        sizes |= {"epochs": workload.epochs, "target_kl": None, **FIXED_SETTINGS}
    return train_quietly(f"paceline/{env}" if compiled else env, steps=steps, **sizes | options)


def train_quietly(env: object, **options: Any) -> paceline.Run:
    """The run keeps its policy and history, but not its folder."""
    with tempfile.TemporaryDirectory() as folder:
        return paceline.train(env, out=Path(folder) / "run", quiet=True, **options)
