"""Whole training commands: Paceline's defaults against its peers with RL Zoo settings.

Each is timed from process start to exit, and then scored. A chart of each task's learning curves
goes to benchmarks/results/.
"""

import math
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import paceline

from benchmarks import RESULTS
from benchmarks.common import flags
from benchmarks.common.curves import NAMES, Curve, return_by_time
from benchmarks.common.processes import PACELINE, calling, run
from benchmarks.common.returns import moving_returns
from benchmarks.common.rounds import gather
from benchmarks.common.tables import print_table
from benchmarks.contenders.venvs import peer_python


@dataclass(frozen=True)
class Task:
    env_id: str
    goal: float
    paceline_steps: int


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    score: float  # The mean return of 100 deterministic episodes, which are not timed.
    curve: Curve

    def __str__(self) -> str:
        return f"{self.score:.1f} in {self.seconds:.1f} s"

    def seconds_to(self, goal: float) -> float:
        """When the training return first reached `goal`: infinite if it never did."""
        return next((seconds for seconds, value in self.curve if value >= goal), math.inf)


TASKS = {
    "cartpole": Task("CartPole-v1", goal=475, paceline_steps=60_000),
    "lunar": Task("LunarLander-v3", goal=240, paceline_steps=500_000),
}
FLAGS = [
    flags.some_of("--tasks", TASKS),
    flags.some_of("--contenders", NAMES),
    flags.number("--seeds", 3, "runs of each"),
]


def main(tasks: list[str], contenders: list[str], seeds: int) -> None:
    for name in tasks:
        task = TASKS[name]
        for contender in contenders:
            warm_up(contender, task)
        runs = gather(
            (contender, train(contender, task, seed))
            for seed in range(1, seeds + 1)
            for contender in contenders
        )
        curves = {contender: [timed.curve for timed in each] for contender, each in runs.items()}
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{name}.svg").write_text(return_by_time(task.env_id, curves))
        print_runs(task, runs)
        if runs.keys() >= {"paceline", "sb3"}:
            print_ratios(task, runs["paceline"], runs["sb3"])


def warm_up(contender: str, task: Task) -> None:
    """Fills the kernel, bytecode and disk caches, as any earlier run would have."""
    if contender == "paceline":
        run(*PACELINE, "train", task.env_id, "--steps", 20_000, "--quiet")
    else:
        run(*zoo("warm_up", contender, task))


def train(contender: str, task: Task, seed: int) -> TimedRun:
    with tempfile.TemporaryDirectory() as folder:
        if contender == "paceline":
            return train_paceline(task, seed, Path(folder, "run"))
        started, seconds, points = timed(*zoo("train", contender, task, seed, folder))
        score = run(*zoo("evaluate", contender, task, folder))
        return TimedRun(seconds, score, [(when - started, value) for when, value in points])


def train_paceline(task: Task, seed: int, out: Path) -> TimedRun:
    words = ["--steps", task.paceline_steps, "--seed", seed, "--out", out, "--quiet"]
    started, seconds, _ = timed(*PACELINE, "train", task.env_id, *words)
    done = paceline.Run(out)
    score = paceline.evaluate(done.policy, task.env_id, episodes=100, seed=0).mean_return
    # `Time` leaves out start-up. The file's own time stamp says when its last row was written.
    start_up = (out / "progress.txt").stat().st_mtime - started - done.history[-1]["Time"]
    # Stable-Baselines3 averages as many episodes.
    curve = [(start_up + row["Time"], mean) for row, mean in moving_returns(done.history, 100)]
    return TimedRun(seconds, float(score), curve)


def zoo(function: str, peer: str, task: Task, *arguments: object) -> list[object]:
    python = peer_python(peer)
    return calling(f"contenders.zoo:{function}", peer, task.env_id, *arguments, python=python)


def timed(*command: object) -> tuple[float, float, Any]:
    """The Unix time of a command's start, the seconds it took, and its result."""
    started, clock = time.time(), time.perf_counter()
    result = run(*command)
    return started, time.perf_counter() - clock, result


def print_runs(task: Task, runs: dict[str, list[TimedRun]]) -> None:
    header = ["", "Seed", "Whole command", "Score", "Reached", "Training return at goal"]
    rows = [
        [
            name,
            str(seed),
            duration(timed.seconds),
            f"{timed.score:.1f}",
            "yes" if timed.score >= task.goal else "no",
            duration(timed.seconds_to(task.goal)),
        ]
        for name, each in runs.items()
        for seed, timed in enumerate(each, 1)
    ]
    print_table(header, rows, f"{task.env_id} to {task.goal:g}")


def print_ratios(task: Task, ours: list[TimedRun], sb3: list[TimedRun]) -> None:
    our_seconds = median(timed.seconds for timed in ours)
    reached = sum(timed.score >= task.goal for timed in ours)

    def compared(seconds: Iterable[float]) -> str:
        middle = median(seconds)
        if math.isinf(middle):
            return "never, on half of the seeds or more"
        return f"{duration(middle)}, {middle / our_seconds:.1f} times Paceline's whole command"

    print(
        f"Medians over the seeds:\n\n"
        f"- Paceline, whole command of {task.paceline_steps:,} steps: {duration(our_seconds)}, "
        f"reaching the goal on {reached} of {len(ours)} seeds\n"
        f"- Stable-Baselines3, whole command: {compared(timed.seconds for timed in sb3)}\n"
        f"- Stable-Baselines3, until the mean of its last 100 training episodes reached the goal: "
        f"{compared(timed.seconds_to(task.goal) for timed in sb3)}\n"
    )


def duration(seconds: float) -> str:
    return "never" if math.isinf(seconds) else f"{seconds:.1f} s"
