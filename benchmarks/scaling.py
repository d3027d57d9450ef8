"""A step's cost and a run's memory at ten times the environments, or the steps.

It runs `cartpole` in one process, on vector and on scalar environments. Each run has a new
process, and its first update, which holds start-up, is not timed.
"""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.common import flags
from benchmarks.common.machine import memory_gauge
from benchmarks.common.processes import calling, run
from benchmarks.common.rounds import in_rounds
from benchmarks.common.tables import print_table
from benchmarks.common.workloads import WORKLOADS
from benchmarks.contenders.ours import train

BASE = WORKLOADS["cartpole"]
BASE_STEPS = {"vector": 50 * BASE.steps_per_update, "scalar": 20 * BASE.steps_per_update}
FACTORS = {"as it is": (1, 1), "10 times the environments": (10, 1), "10 times the steps": (1, 10)}
FLAGS = [flags.ROUNDS]


class Cost(NamedTuple):
    microseconds: float  # a step
    megabytes: float  # the most that was resident after any update


def cost_of(kind: str, env_factor: int, step_factor: int) -> Cost:
    readings, resident = [], memory_gauge()
    first, *_, last = train(
        replace(BASE, num_envs=BASE.num_envs * env_factor),
        callback=lambda row: readings.append(resident()),
        scalar_envs=kind == "scalar",
        steps=BASE_STEPS[kind] * step_factor,
        actors=0,
    ).history
    seconds, steps = (last[name] - first[name] for name in ("Time", "TotalEnvInteracts"))
    return Cost(1e6 * seconds / steps, max(readings) / 1e6)


def main(rounds: int) -> None:
    trials = {
        (kind, size): partial(run, *calling("scaling:cost_of", kind, *factors))
        for kind in BASE_STEPS
        for size, factors in FACTORS.items()
    }
    costs = in_rounds(trials, rounds)
    medians = {key: Cost(*map(median, zip(*runs, strict=True))) for key, runs in costs.items()}
    rows = []
    for (kind, size), cost in medians.items():
        ratios = (part / base for part, base in zip(cost, medians[kind, "as it is"], strict=True))
        rows.append([f"{kind}, {size}", *map("{:.1f} ({:.2f})".format, cost, ratios)])
    print_table(["", "Microseconds a step (ratio)", "Megabytes (ratio)"], rows)
