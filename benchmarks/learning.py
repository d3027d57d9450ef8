"""Trains with default options, and prints how each seed scores, in training and afterwards."""

import argparse
import tempfile
from pathlib import Path

import paceline

from learning_tasks import TASKS
from returns import moving_returns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 0 to 2, or to 4")
    parser.add_argument("--actors", type=int, help="changes the time taken, not the scores")
    args = parser.parse_args()
    for name in args.tasks:
        task = TASKS[name]
        for seed in args.seeds or range(task.seeds):
            with tempfile.TemporaryDirectory() as folder:
                settings = {"seed": seed, "actors": args.actors, "out": Path(folder) / "run"}
                run = paceline.train(task.env, quiet=True, **settings, **task.options)
            _, in_training = list(moving_returns(run.history, episodes=100))[-1]
            scores = {"training return": in_training} | task.score(run.policy, task.env)
            figures = ", ".join(f"{label} {value:.2f}" for label, value in scores.items())
            steps = run.history[-1]["TotalEnvInteracts"]
            print(f"{name}, seed {seed}, {steps:,} steps: {figures}", flush=True)


if __name__ == "__main__":
    main()
