"""Prints the trainer's resident memory over a long run of the cartpole workload."""

import argparse
import tempfile

import psutil

from contenders.ours import train
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000_000)
    steps = parser.parse_args().steps
    marks = [steps * tenth // 10 for tenth in range(1, 11)]

    def note(row: dict[str, float]) -> None:
        if marks and row["TotalEnvInteracts"] >= marks[0]:
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(f"{marks.pop(0):>12,} steps: {megabytes:.1f} MB", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        train(WORKLOADS["cartpole"], folder, note, steps=steps, actors=0)


if __name__ == "__main__":
    main()
