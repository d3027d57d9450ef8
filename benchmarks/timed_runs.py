"""Whole training commands, timed from process start to exit, and then scored."""

import json
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import paceline

from peer_venvs import peer_python
from returns import moving_returns

ZOO = Path(__file__).resolve().with_name("zoo.py")


class CommandError(Exception):
    """A command exited with an error."""


@dataclass(frozen=True)
class Task:
    env_id: str
    goal: float
    paceline_steps: int


@dataclass(frozen=True)
class TimedRun:
    seed: int
    seconds: float
    score: float  # The mean return of 100 deterministic episodes, which are not timed.
    curve: list[tuple[float, float]]  # Seconds since the process started, and training return.

    def seconds_to(self, goal: float) -> float:
        """When the training return first reached `goal`: infinite if it never did."""
        return next((seconds for seconds, value in self.curve if value >= goal), math.inf)


def run_peer(peer: str, task: Task, seed: int, folder: Path) -> TimedRun:
    zoo = [peer_python(peer), ZOO, peer]
    started, seconds = timed(*zoo, "train", task.env_id, seed, folder)
    points = json.loads((folder / "curve.json").read_text())
    score = float(output_of(*zoo, "evaluate", task.env_id, folder).split()[-1])
    return TimedRun(seed, seconds, score, [(when - started, value) for when, value in points])


def run_paceline(task: Task, seed: int, folder: Path) -> TimedRun:
    out = folder / "run"
    flags = ["--steps", task.paceline_steps, "--seed", seed, "--out", out, "--quiet"]
    started, seconds = timed(sys.executable, "-m", "paceline", "train", task.env_id, *flags)
    run = paceline.Run(out)
    score = paceline.evaluate(run.policy, task.env_id, episodes=100, seed=0).mean_return
    return TimedRun(seed, seconds, float(score), read_curve(run, started))


def read_curve(run: paceline.Run, started: float) -> list[tuple[float, float]]:
    # `Time` leaves out start-up. The file's own time stamp says when its last row was written.
    start_up = (run.path / "progress.txt").stat().st_mtime - started - run.history[-1]["Time"]
    # Stable-Baselines3 averages as many episodes.
    return [(start_up + row["Time"], mean) for row, mean in moving_returns(run.history, 100)]


def warm_up_peer(peer: str, task: Task, _folder: Path) -> None:
    """Fills the disk cache, as any earlier run would have."""
    module = "stable_baselines3" if peer == "sb3" else peer
    script = f"from {module} import PPO; PPO('MlpPolicy', '{task.env_id}')"
    output_of(peer_python(peer), "-c", script)


def warm_up_paceline(task: Task, folder: Path) -> None:
    """Fills the kernel, bytecode and disk caches, as any earlier run would have."""
    flags = ["--steps", 20_000, "--out", folder / "run", "--quiet"]
    output_of(sys.executable, "-m", "paceline", "train", task.env_id, *flags)


def timed(*command: object) -> tuple[float, float]:
    """Runs a command, and returns the Unix time of its start and the seconds it took."""
    started, clock = time.time(), time.perf_counter()
    output_of(*command)
    return started, time.perf_counter() - clock


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    # An empty value lets Python cache bytecode, without which every start would compile it anew.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.run(words, env=env, capture_output=True, text=True)
    if process.returncode != 0:
        raise CommandError(f"{' '.join(words)} failed:\n{process.stderr}")
    return process.stdout
