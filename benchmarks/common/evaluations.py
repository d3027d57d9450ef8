"""The part `evaluate` of the benchmark `release`: one policy file, evaluated by two commits."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import ROOT
from benchmarks.common.rounds import in_rounds, median_and_range
from benchmarks.common.tables import print_table


class Case(NamedTuple):
    env: str
    training_steps: int
    episodes: int
    deterministic: bool = True


CARTPOLE = "paceline/CartPole-v1"
CASES = {
    "CartPole, 100 episodes": Case(CARTPOLE, 100_000, 100),
    "CartPole, 10 episodes": Case(CARTPOLE, 100_000, 10),
    "CartPole, 1,000 short sampled episodes": Case(CARTPOLE, 1, 1000, deterministic=False),
    "Pendulum, 100 episodes": Case("paceline/Pendulum-v1", 20_000, 100),
    "Inventory, 100 episodes": Case(
        f"{ROOT}/examples/compiled_inventory.py:Inventory", 20_000, 100
    ),
}
_SECONDS_A_CASE = 0.2  # a quicker call is repeated for this long


def train_policies(folder: str) -> None:
    import paceline

    for case in CASES.values():
        if not (run := _run_of(case, folder)).exists():
            paceline.train(case.env, steps=case.training_steps, out=run, quiet=True)


def time_cases(folder: str) -> dict[str, tuple[float, list[float]]]:
    """For each case, the median milliseconds of a whole call of `evaluate`, and the returns."""
    import paceline

    results = {}
    for name, case in CASES.items():
        policy = paceline.load(_run_of(case, folder))
        play = partial(paceline.evaluate, policy, case.env, deterministic=case.deterministic)
        play(1)  # compiles the environment, and loads the kernels
        seconds: list[float] = []
        while sum(seconds) < _SECONDS_A_CASE:
            began = time.perf_counter()
            returns = play(case.episodes).returns
            seconds.append(time.perf_counter() - began)
        results[name] = 1000 * median(seconds), returns
    return results


def compare(sides: dict[str, Path], call_on: Callable[..., Any], rounds: int) -> None:
    """`sides` has the source of the earlier commit, which trains the policies, then of the tree."""
    earlier, _ = sides.values()
    folder = str(earlier / "evaluated")
    call_on(earlier, "common.evaluations:train_policies", folder)
    results: dict[str, list[Any]] = {side: [] for side in sides}

    def measure(side: str) -> float:
        results[side].append(call_on(sides[side], "common.evaluations:time_cases", folder))
        return sum(milliseconds for milliseconds, _ in results[side][-1].values())

    in_rounds({side: partial(measure, side) for side in sides}, rounds)
    rows = []
    for name in CASES:
        times = [[result[name][0] for result in results[side]] for side in sides]
        old_returns, new_returns = (results[side][0][name][1] for side in sides)
        same = sum(old == new for old, new in zip(old_returns, new_returns, strict=True))
        ratio = f"{median(times[0]) / median(times[1]):.1f}"
        cells = [median_and_range(of_side, digits=1) for of_side in times]
        rows.append([name, *cells, ratio, f"{same} of {len(old_returns)}"])
    header = ["", *sides, "Times as fast", "Equal returns"]
    print_table(header, rows, "Milliseconds for `evaluate`: median (min-max)")


def _run_of(case: Case, folder: str) -> Path:
    return Path(folder, f"{Path(case.env).stem}-{case.training_steps}")
