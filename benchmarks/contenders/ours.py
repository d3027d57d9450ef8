"""Paceline, through its public interface."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paceline

from stopwatch import Stopwatch
from workloads import PONG, Workload


def measure(workload: Workload, seconds: float, **options: Any) -> float:
    stopwatch = Stopwatch(seconds)
    with tempfile.TemporaryDirectory() as folder:
        train(workload, folder, lambda row: stopwatch.lap(row["TotalEnvInteracts"]), **options)
    return stopwatch.steps_per_second()


def train(
    workload: Workload,
    folder: str,
    callback: Callable[[dict[str, float]], object],
    *,
    scalar_envs: bool = False,
    steps: int = 10**10,
    **options: Any,
) -> paceline.Run:
    # Given an id, Paceline uses a registered vector environment if there is one; a factory
    # rules that out. Pong needs the factory for its wrappers.
    env = workload.make_env if scalar_envs or workload.env_id == PONG else workload.env_id
    return paceline.train(
        env,
        steps=steps,
        num_envs=workload.num_envs,
        rollout_len=workload.rollout_len,
        epochs=workload.epochs,
        minibatch_size=workload.minibatch_size,
        model=workload.model,
        hidden=workload.hidden,
        activation=workload.activation,
        target_kl=None,
        out=Path(folder) / "run",
        quiet=True,
        callback=callback,
        **options,
    )
