"""The example in C teaches CartPole to a server with default options. It needs libcurl's headers.

The released policy is then evaluated on Gymnasium's CartPole, which the example only imitates.
"""

import os
import re
import subprocess
import time

import paceline

from benchmarks import ROOT
from benchmarks.common import flags
from benchmarks.common.c_policies import RUNTIME, build
from benchmarks.common.processes import PACELINE, running
from benchmarks.common.tables import print_table

FLAGS = [
    flags.number("--seeds", 3, "runs, each with a server of its own"),
    flags.flag("--canary", "also give the server this canary, and auto_promote"),
]


def main(seeds: int, canary: str | None) -> None:
    example, strict = ROOT / "examples/relay/cartpole.c", ("-Wall", "-Wextra", "-Werror")
    build("cc", "-O2", *strict, "-I", RUNTIME, example, "-o", "cartpole", "-lcurl", "-lm")
    ports, rows = ("--address", "127.0.0.1:0", "--http-address", "127.0.0.1:0"), []
    for seed in range(seeds):
        words = ["--spaces-from", "CartPole-v1", "--seed", seed, "--out", f"run-{seed}", *ports]
        words += ["--canary", canary, "--auto-promote"] if canary else []
        with running(*PACELINE, "serve", *words) as server:
            url = next(filter(None, (re.search(r"http://[\d.:]+", line) for line in server.stdout)))
            began, direct = time.perf_counter(), os.environ | {"no_proxy": "*"}
            played = subprocess.check_output(["./cartpole", url[0]], text=True, env=direct)
            seconds = time.perf_counter() - began
            server.terminate()
            server.communicate()
        steps = paceline.Run(f"run-{seed}").history[-1]["TotalEnvInteracts"]
        score = paceline.evaluate(paceline.load(f"run-{seed}"), "CartPole-v1", episodes=100)
        own = re.findall(r"\d+", played)[-1]
        rows.append([str(seed), f"{seconds:.0f}", f"{steps:,.0f}", own, f"{score.mean_return:.0f}"])
    print_table(["Seed", "Seconds", "Steps learned", "Return in C", "In Gymnasium"], rows)
