"""Training rate on simple_spread, with default options, beside the environment stepped alone."""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import paceline

from contenders.envs_alone import ACTIONS_DRAWN, rate_on_all_cores
from learning_tasks import SPREAD
from machine import describe
from stopwatch import Stopwatch
from tables import markdown_table

ALONE = "environment alone"


def play_spread(seed: int) -> Iterator[None]:
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env()
    env.reset(seed=seed)
    drawn = [
        {agent: int(env.action_space(agent).sample()) for agent in env.agents}
        for _ in range(ACTIONS_DRAWN)
    ]
    for actions in itertools.cycle(drawn):
        env.step(actions)
        if not env.agents:
            env.reset()
        yield


def training_rate(algo: str, max_lag: int, seconds: float) -> float:
    stopwatch = Stopwatch(seconds)
    with tempfile.TemporaryDirectory() as folder:
        paceline.train(
            SPREAD,
            algo=algo,
            max_lag=max_lag,
            out=Path(folder) / "run",
            quiet=True,
            callback=lambda row: stopwatch.lap(row["TotalEnvInteracts"]),
        )
    return stopwatch.steps_per_second()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--lags", nargs="+", type=int, default=[0, 1])
    args = parser.parse_args()
    trials = {ALONE: partial(rate_on_all_cores, play_spread, 16)} | {
        f"{algo}, lag {lag}": partial(training_rate, algo, lag)
        for lag in args.lags
        for algo in ("ippo", "mappo")
    }
    rates: dict[str, list[float]] = {name: [] for name in trials}
    order = list(trials)
    for _ in range(args.rounds):
        for name in order:
            rates[name].append(trials[name](args.seconds))
        order.reverse()
    medians = {name: statistics.median(own) for name, own in rates.items()}
    rows = [[n, f"{rate:,.0f}", f"{rate / medians[ALONE]:.0%}"] for n, rate in medians.items()]
    print(describe(), markdown_table(["", "steps a second", "share"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
