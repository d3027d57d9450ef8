"""Decisions and rewards over HTTP while a bandit learns, against an empty route on the same stack.

It needs wrk. Every decision has a fresh id, 3 to 8 candidates and a rule's action, and gets its
reward some 500 decisions later. The server has its defaults, so it also runs trials and records
everything. The empty route is an ordinary FastAPI route that takes a GET and returns {}.
Memory rises until the bandit's replay buffer is full, after 200,000 decisions.
"""

import json
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import psutil
from fastapi import FastAPI
from paceline.relay.server.transport.http.port import HttpPort

from benchmarks import BenchmarkError
from benchmarks.common import flags
from benchmarks.common.processes import PACELINE, calling, running
from benchmarks.common.server import Served
from benchmarks.common.tables import print_table

READINGS, EMPTY_SECONDS = 10, 15
FLAGS = [flags.seconds(600), flags.number("--connections", 32, "requests under way at once")]
SPACES = """
action_space = {type = "Discrete", n = 8}
[observation_space]
type = "Dict"
items.user = {type = "Box", shape = [4]}
items.candidates = {type = "Sequence", item = {type = "Box", shape = [4]}}
"""


class Load(NamedTuple):
    rate: float  # requests a second
    median: str  # latencies, with their unit
    tail: str
    cpu: float  # the server's seconds for a request

    def row(self, name: str) -> list[str]:
        return [name, f"{self.rate:,.0f}", self.median, self.tail, f"{self.cpu * 1e6:.0f} us"]


def write_visits(path: Path) -> None:
    random, lines = np.random.default_rng(0), []
    for _ in range(2000):
        user, offers = random.normal(size=4), random.normal(size=(random.integers(3, 9), 4))
        observation = {"user": user.round(4).tolist(), "candidates": offers.round(4).tolist()}
        body = json.dumps({"observation": observation, "rule_action": int(offers[:, 0].argmax())})
        rates = 1 / (1 + np.exp(2 - 0.5 * offers[:, 0] - 0.4 * offers @ user))
        lines.append(f"{body[1:]}\t{' '.join(map(str, rates))}\n")
    path.write_text("".join(lines))


def serve_empty_route() -> None:
    app, port = FastAPI(), HttpPort(("127.0.0.1", 0), None)

    @app.get("/")
    async def empty():
        return {}

    port.start(app)
    print(port.address, flush=True)
    threading.Event().wait()


@contextmanager
def serving() -> Iterator[tuple[Served, str]]:
    """`paceline serve`, and its HTTP address."""
    Path("spaces.toml").write_text(SPACES)
    words = ["--config", "spaces.toml", "--algo", "bandit", "--default-reward", 0, "--out", "run"]
    ports = ["--address", "127.0.0.1:0", "--http-address", "127.0.0.1:0"]
    with running(*PACELINE, "serve", *words, *ports) as process:
        grpc, http = (re.search(r"[\d.]+:\d+", process.stdout.readline())[0] for _ in range(2))
        threading.Thread(target=process.stdout.read, daemon=True).start()  # or its log would block
        yield Served(process, grpc, http, Path("run")), http


def load(pid: int, address: str, connections: int, seconds: float, decides: bool = False) -> Load:
    """Keep the server busy. With `decides`, by decisions and rewards."""
    command = ["wrk", f"-c{connections}", f"-t{connections}", f"-d{seconds:.0f}", "--latency"]
    command += ["--timeout", "60", f"http://{address}/"]
    if decides:
        command += ["-s", str(Path(__file__).with_suffix(".lua")), "--", "visits.txt"]
    server = psutil.Process(pid)
    before = sum(server.cpu_times()[:2])
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    cpu = sum(server.cpu_times()[:2]) - before
    if "Non-2xx" in report or "Socket errors" in report:
        raise BenchmarkError(f"Some requests failed.\n{report}")
    patterns = (r"Requests/sec: +(\S+)", r" 50% +(\S+)", r" 99% +(\S+)", r"(\d+) requests in")
    rate, median, tail, count = (re.search(pattern, report)[1] for pattern in patterns)
    return Load(float(rate), median, tail, cpu / int(count))


def load_empty_route(connections: int, seconds: float) -> Load:
    with running(*calling("relay_http:serve_empty_route")) as process:
        address = process.stdout.readline().strip()
        return load(process.pid, address, connections, min(seconds, EMPTY_SECONDS))


def watch(server: Served, seconds: float, rows: list[list[str]]) -> None:
    began, process = time.monotonic(), psutil.Process(server.process.pid)
    names = ("decisions_total", "steps_learned_total", "policy_version", "released_version")
    for reading in range(1, READINGS + 1):
        time.sleep(max(0, began + seconds * reading / READINGS - time.monotonic()))
        figures, memory = server.metrics(), process.memory_info().rss / 2**20
        numbers = [time.monotonic() - began, *(figures[f"paceline_{n}"] for n in names), memory]
        rows.append([f"{number:,.0f}" for number in numbers])


def main(seconds: float, connections: int) -> None:
    if not shutil.which("wrk"):
        raise BenchmarkError("This benchmark needs the program wrk.")
    write_visits(Path("visits.txt"))
    first, rows = load_empty_route(connections, seconds), []
    with serving() as (server, address):
        server.metrics()  # this waits until the server has loaded its kernels
        watcher = threading.Thread(target=watch, args=(server, seconds, rows), daemon=True)
        watcher.start()
        served = load(server.process.pid, address, connections, seconds, decides=True)
        watcher.join()
    last = load_empty_route(connections, seconds)

    print_table(["Seconds", "Decisions", "Learned", "Updates", "Release", "Memory, MiB"], rows)
    loads = {"empty route, before": first, "decide and reward": served, "empty route, after": last}
    header = ["", "Requests a second", "Median", "99th percentile", "Server's CPU a request"]
    print_table(header, [figures.row(name) for name, figures in loads.items()])
    print(f"That is {served.rate / fmean([first.rate, last.rate]):.2f} of the empty route's rate.")
