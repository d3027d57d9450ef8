"""Times whole training commands: Paceline's defaults against its peers with RL Zoo settings.

Run it with a Python that has Paceline. Progress goes to stderr, a Markdown report to stdout, and
a chart of each task's learning curves to benchmarks/results/.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import median

import machine
from curves import return_by_time
from peer_venvs import InstallError
from tables import markdown_table
from timed_runs import (
    CommandError,
    Task,
    TimedRun,
    run_paceline,
    run_peer,
    warm_up_paceline,
    warm_up_peer,
)

RESULTS = Path(__file__).resolve().parent / "results"

TASKS = {
    "cartpole": Task("CartPole-v1", goal=475, paceline_steps=60_000),
    "lunar": Task("LunarLander-v3", goal=240, paceline_steps=500_000),
}
CONTENDERS = {"paceline": (warm_up_paceline, run_paceline)} | {
    peer: (partial(warm_up_peer, peer), partial(run_peer, peer)) for peer in ("sb3", "sbx")
}

Runs = dict[str, list[TimedRun]]


def main() -> None:
    args = parse_args()
    for name in args.tasks:
        task = TASKS[name]
        runs = race(task, args.contenders, args.seeds)
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{name}.svg").write_text(return_by_time(task, runs))
        print(f"## {task.env_id} to {task.goal:g}\n\n{run_table(task, runs)}\n")
        if runs.keys() >= {"paceline", "sb3"}:
            print(f"{ratios(task, runs['paceline'], runs['sb3'])}\n")
    print(f"{machine.describe()}\n\n{machine.library_versions()}")


def race(task: Task, contenders: list[str], seeds: int) -> Runs:
    runs: Runs = {name: [] for name in contenders}
    for name in runs:
        warm_up, _ = CONTENDERS[name]
        with tempfile.TemporaryDirectory() as folder:
            warm_up(task, Path(folder))
    for seed in range(1, seeds + 1):
        for name in runs:
            _, train = CONTENDERS[name]
            with tempfile.TemporaryDirectory() as folder:
                run = train(task, seed, Path(folder))
            runs[name].append(run)
            outcome = f"{run.score:.1f} in {run.seconds:.1f} s"
            print(f"{task.env_id}, seed {seed}, {name}: {outcome}", file=sys.stderr)
    return runs


def run_table(task: Task, runs: Runs) -> str:
    header = ["", "Seed", "Whole command", "Score", "Reached", "Training return at goal"]
    rows = [
        [
            name,
            str(run.seed),
            duration(run.seconds),
            f"{run.score:.1f}",
            "yes" if run.score >= task.goal else "no",
            duration(run.seconds_to(task.goal)),
        ]
        for name, each in runs.items()
        for run in each
    ]
    return markdown_table(header, rows)


def ratios(task: Task, ours: list[TimedRun], sb3: list[TimedRun]) -> str:
    our_seconds = median(run.seconds for run in ours)
    reached = sum(run.score >= task.goal for run in ours)

    def compared(seconds: Iterable[float]) -> str:
        middle = median(seconds)
        if math.isinf(middle):
            return "never, on half of the seeds or more"
        return f"{duration(middle)}, {middle / our_seconds:.1f} times Paceline's whole command"

    return (
        f"Medians over the seeds:\n\n"
        f"- Paceline, whole command of {task.paceline_steps:,} steps: {duration(our_seconds)}, "
        f"reaching the goal on {reached} of {len(ours)} seeds\n"
        f"- Stable-Baselines3, whole command: {compared(run.seconds for run in sb3)}\n"
        f"- Stable-Baselines3, until the mean of its last 100 training episodes reached the goal: "
        f"{compared(run.seconds_to(task.goal) for run in sb3)}"
    )


def duration(seconds: float) -> str:
    return "never" if math.isinf(seconds) else f"{seconds:.1f} s"


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, default=3, help="runs of each (default 3)")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be above 0")
    return args


if __name__ == "__main__":
    try:
        main()
    except (CommandError, InstallError) as error:
        sys.exit(str(error))
