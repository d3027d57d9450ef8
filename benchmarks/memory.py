"""Prints the trainer's resident memory over a long run of the cartpole workload."""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path

import paceline
import psutil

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

    options = asdict(WORKLOADS["cartpole"]) | {"target_kl": None, "actors": 0, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        paceline.train(options.pop("env_id"), steps=steps, out=out, callback=note, **options)


if __name__ == "__main__":
    main()
