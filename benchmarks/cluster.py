"""Measures actors on Ray: against local processes and RLlib, and with a slow environment.

Progress goes to stderr and a Markdown report to stdout.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import gymnasium

import machine
from cluster_nodes import two_nodes
from contenders import ours
from peer_venvs import peer_python
from tables import markdown_table
from trial import GRACE_SECONDS, TrialError, run_to_end
from workloads import WORKLOADS, Workload

LUNAR = WORKLOADS["lunar"]
SLEEP_SECONDS, SLEEPERS = 0.02, 16
RLLIB_TRIAL = """
import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from contenders.rllib import measure
from workloads import WORKLOADS
rate = measure(WORKLOADS["lunar"], float(sys.argv[2]), **json.loads(sys.argv[3]))
pathlib.Path("rate.txt").write_text(str(rate))
"""

Rates = dict[str, list[float]]


def lunar(rounds: int, seconds: float) -> Rates:
    """One actor a core. The cluster is down during the local runs, so it costs them nothing."""
    actors, rates = LUNAR.workers_for(machine.usable_cores()), defaultdict(list)

    def measure(where: str, **options: object) -> None:
        for lag in (1, 0):
            rate = ours.measure(LUNAR, seconds, actors=actors, max_lag=lag, **options)
            note(rates, f"{where}, max_lag={lag}", rate)

    for _ in range(rounds):
        measure("local processes")
        with two_nodes(math.ceil(actors / 2)) as address:
            measure("Ray actors", ray_address=address)
    return rates


def rllib(rounds: int, seconds: float) -> Rates:
    """Sampling in runners or in the driver, and learning on one thread or on all."""
    cores, rates = machine.usable_cores(), defaultdict(list)
    for _ in range(rounds):
        for runners, threads in [(LUNAR.workers_for(cores), n) for n in (1, cores)] + [(0, 1)]:
            settings = json.dumps({"runners": runners, "threads": threads})
            arguments = [Path(__file__).resolve().parent, str(seconds), settings]
            with tempfile.TemporaryDirectory() as scratch:
                log, command = Path(scratch, "log.txt"), [peer_python("rllib"), "-c", RLLIB_TRIAL]
                if failure := run_to_end(command + arguments, log, seconds + GRACE_SECONDS):
                    raise TrialError(f"{failure}\n{log.read_text(errors='replace')}")
                rate = float(Path(scratch, "rate.txt").read_text())
            note(rates, f"RLlib, runners={runners}, threads={threads}", rate)
    return rates


class Sleepy(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(SLEEP_SECONDS)
        return super().step(action)


class SleepyWorkload(Workload):
    @property
    def make_env(self):
        env_id = self.env_id  # so that workers need nothing from this folder
        return lambda: Sleepy(gymnasium.make(env_id))


def sleep(rounds: int, seconds: float) -> Rates:
    """The same environments in one Ray actor, and in one each."""
    workload, rates = (
        SleepyWorkload("CartPole-v1", SLEEPERS, 16, 4, 512, (64, 64)),
        defaultdict(list),
    )
    with two_nodes(SLEEPERS // 2) as address:
        for _ in range(rounds):
            for actors, lag in [(1, 1), (SLEEPERS, 1), (SLEEPERS, 0)]:
                options = {"actors": actors, "max_lag": lag, "ray_address": address}
                rate = ours.measure(workload, seconds, scalar_envs=True, **options)
                note(rates, f"20 ms a step, actors={actors}, max_lag={lag}", rate)
    return rates


def note(rates: Rates, name: str, rate: float) -> None:
    rates[name].append(rate)
    print(f"{name}: {rate:,.1f} steps/s", file=sys.stderr)


def table(rates: Rates) -> str:
    first = statistics.median(next(iter(rates.values())))
    rows = [
        [name, f"{median:,.0f} ({min(own):,.0f}-{max(own):,.0f})", f"{median / first:.2f}"]
        for name, own in rates.items()
        for median in [statistics.median(own)]
    ]
    return markdown_table(["", "Steps a second: median (min-max)", "Over the first row"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (lunar, rllib, sleep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each (default 3)")
    parser.add_argument("--seconds", type=float, default=5, help="steady state timed (default 5)")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    for name in args.parts:
        print(table(parts[name](args.rounds, args.seconds)), end="\n\n")
    print(f"{machine.describe()}; {machine.library_versions()}")


if __name__ == "__main__":
    main()
