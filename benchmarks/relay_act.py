"""The time of `episode.act` beside a commit's, whose agent talks to today's server.

The agents take turns of one episode, so that a busy machine slows them all alike.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

import paceline

from benchmarks import ROOT
from benchmarks.common import calls, flags
from benchmarks.common.processes import calling, running
from benchmarks.common.server import serving
from benchmarks.common.tables import print_table
from benchmarks.release import unpack

FLAGS = [
    flags.flag("commit", "the commit to compare with", metavar="COMMIT"),
    flags.number("--turns", 300, "episodes of each agent"),
]
NEVER_UPDATING = ("--num-envs", 100_000)


def take_turns(address: str, keywords: dict) -> None:
    with paceline.Agent(address, **keywords) as agent:
        for _ in sys.stdin:
            print(1e6 * median(calls.play_relayed(agent)), flush=True)


def main(commit: str, turns: int) -> None:
    with ExitStack() as stack:
        plain = stack.enter_context(serving(*NEVER_UPDATING))
        gated = stack.enter_context(serving(*NEVER_UPDATING, "--canary", 0.25))
        agents = {}
        for name, source, server, keywords in (
            (commit, unpack(commit), plain, {}),
            ("now", ROOT / "src", plain, {}),
            ("now, with a canary", ROOT / "src", gated, {}),
            ("now, with await_rewards", ROOT / "src", plain, {"await_rewards": True}),
        ):
            env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT)))}
            command = calling("relay_act:take_turns", server.address, keywords)
            agents[name] = stack.enter_context(running(*command, stdin=subprocess.PIPE, env=env))
        times = {name: [] for name in agents}
        for _ in range(turns):
            for name, agent in agents.items():
                print(file=agent.stdin, flush=True)
                times[name].append(float(agent.stdout.readline()))
    rows = []
    for name, medians in times.items():
        ratio = median(new / old for new, old in zip(medians, times[commit], strict=True))
        rows.append([name, f"{median(medians):.1f}", f"{ratio:.2f}"])
    print_table(["Agent", "Median, us", "Ratio"], rows)
