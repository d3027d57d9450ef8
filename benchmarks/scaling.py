"""Prints a step's cost and a run's memory at ten times the environments, and ten times the steps.

It runs the cartpole workload in one process, on vector and on scalar environments. Each run has
a new process, and its first update, which holds start-up, is not timed.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import psutil

import machine
from contenders.ours import train
from tables import markdown_table
from workloads import WORKLOADS

BASE = WORKLOADS["cartpole"]
BASE_STEPS = {"vector": 50 * BASE.steps_per_update, "scalar": 20 * BASE.steps_per_update}
FACTORS = {"as it is": (1, 1), "10 times the environments": (10, 1), "10 times the steps": (1, 10)}


class Cost(NamedTuple):
    microseconds: float  # a step
    megabytes: float  # the most that was resident after any update


def cost_of(kind: str, env_factor: int, step_factor: int) -> Cost:
    workload, resident = replace(BASE, num_envs=BASE.num_envs * env_factor), []
    process = psutil.Process()
    with tempfile.TemporaryDirectory() as folder:
        first, *_, last = train(
            workload,
            folder,
            lambda row: resident.append(process.memory_info().rss),
            scalar_envs=kind == "scalar",
            steps=BASE_STEPS[kind] * step_factor,
            actors=0,
        ).history
    seconds, steps = (last[name] - first[name] for name in ("Time", "TotalEnvInteracts"))
    return Cost(1e6 * seconds / steps, max(resident) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    costs = {(kind, size): [] for kind in BASE_STEPS for size in FACTORS}
    order, context = list(costs), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for _ in range(rounds):
            for kind, size in order:
                costs[kind, size].append(pool.submit(cost_of, kind, *FACTORS[size]).result())
                print(kind, size, costs[kind, size][-1], file=sys.stderr)
            order.reverse()

    medians = {key: Cost(*map(median, zip(*own, strict=True))) for key, own in costs.items()}
    rows = []
    for (kind, size), cost in medians.items():
        ratios = (own / base for own, base in zip(cost, medians[kind, "as it is"], strict=True))
        rows.append([f"{kind}, {size}", *map("{:.1f} ({:.2f})".format, cost, ratios)])
    print(markdown_table(["", "Microseconds a step (ratio)", "Megabytes (ratio)"], rows))
    print(f"\n{machine.describe()}")


if __name__ == "__main__":
    main()
