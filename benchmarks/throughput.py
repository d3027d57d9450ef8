"""Measures PPO training steps a second, for Paceline and its peers, on equal work.

Run it with a Python that has Paceline. Progress goes to stderr and a Markdown report to stdout.
"""

import argparse
import sys
from pathlib import Path

from contenders import CONTENDERS, MLP_WORKLOADS
from peer_venvs import InstallError, peer_python
from throughput_report import Entry, report
from trial import TrialError, run_trial
from workloads import WORKLOADS


def main() -> int:
    args = parse_args()
    entries = [
        Entry(contender, workload)
        for contender in args.contenders
        for workload in args.workloads
        if workload in CONTENDERS[contender].workloads
    ]
    if not entries:
        sys.exit("None of these contenders runs any of these workloads.")

    # Rates that will be compared are measured close together, and each round reverses the
    # last, so that a machine whose speed drifts favours nobody.
    order = sorted(entries, key=lambda entry: args.workloads.index(entry.workload))
    for round_number in range(1, args.rounds + 1):
        for entry in order:
            if not entry.error:
                measure_once(entry, args.seconds)
                outcome = "failed" if entry.error else f"{entry.rates[-1]:,.0f} steps/s"
                label = f"round {round_number}, {entry.workload}, {entry.contender}"
                print(f"{label}: {outcome}", file=sys.stderr)
        order.reverse()

    print(report(entries))
    return 1 if any(entry.error for entry in entries) else 0


def measure_once(entry: Entry, seconds: float) -> None:
    peer = CONTENDERS[entry.contender].peer
    try:
        python = peer_python(peer) if peer else Path(sys.executable)
        measurement = run_trial(python, entry.contender, entry.workload, seconds)
    except (InstallError, TrialError) as error:
        entry.error = str(error)
    else:
        entry.rates.append(measurement.steps_per_second)
        entry.versions = measurement.versions


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(MLP_WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3, help="measurements of each (default 3)")
    parser.add_argument("--seconds", type=float, default=6, help="steady state timed (default 6)")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    return args


if __name__ == "__main__":
    sys.exit(main())
