"""Measures the time of `episode.act` beside Stable-Baselines3, and a server's intake of steps.

Run it with a Python that has Paceline and its relay extra. A Markdown report goes to stdout.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np

import machine
from peer_venvs import peer_python
from relay_server import Served, serving
from tables import markdown_table

THREADS = (1, 3)
EPISODE_STEPS = 200
OBSERVATIONS = np.random.default_rng(0).normal(size=(EPISODE_STEPS, 4)).astype(np.float32)
# One pass over large batches keeps the learner close to the intake; the defaults do not.
LEARNERS = {
    "default settings": [],
    "one epoch, 16,384 steps an update": [
        *("--epochs", 1, "--num-envs", 128, "--minibatch-size", 2048)
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("act", "intake"), default=["act", "intake"])
    parser.add_argument("--seconds", type=float, default=3, help="of each timing (default 3)")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        role, *words = args.child
        return {"sb3": time_sb3, "flood": flood}[role](args.seconds, *words)
    print(machine.describe())
    for part in args.parts:
        print("\n" + {"act": act_report, "intake": intake_report}[part](args.seconds))


def child(python: object, seconds: float, *words: str) -> list[str]:
    return [str(python), __file__, "--seconds", str(seconds), "--child", *words]


def timings(play: Callable[[list[float]], None], threads: int, seconds: float) -> list[float]:
    """The median, mean and 99th percentile of a call in microseconds, over all threads."""

    def work(_: int) -> list[float]:
        spans: list[float] = []
        while time.perf_counter() < end:
            play(spans)
        return spans

    play([])
    end = time.perf_counter() + seconds
    with ThreadPoolExecutor(threads) as pool:
        spans = 1e6 * np.concatenate(list(pool.map(work, range(threads))))
    return [float(x) for x in (np.median(spans), spans.mean(), np.percentile(spans, 99))]


def time_sb3(seconds: float) -> None:
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = PPO("MlpPolicy", gymnasium.make("CartPole-v1"), device="cpu")  # 64 by 64

    def play(spans: list[float]) -> None:
        for obs in OBSERVATIONS:
            began = time.perf_counter()
            model.predict(obs)
            spans.append(time.perf_counter() - began)

    for threads in THREADS:
        print(*timings(play, threads, seconds))


def act_report(seconds: float) -> str:
    import paceline

    def play(spans: list[float]) -> None:
        episode = agent.episode()
        for obs in OBSERVATIONS:
            began = time.perf_counter()
            episode.act(obs)
            spans.append(time.perf_counter() - began)
            episode.reward(1.0)
        episode.end()

    output = subprocess.check_output(child(peer_python("sb3"), seconds, "sb3"), text=True)
    theirs = [[float(word) for word in line.split()] for line in output.splitlines()]
    with serving("--hidden", 64, 64) as server, paceline.Agent(server.address) as agent:
        ours = [timings(play, threads, seconds) for threads in THREADS]
    rows = []
    for threads, own, peer in zip(THREADS, ours, theirs, strict=True):
        for name, figures in (("episode.act", own), ("SB3 predict", peer)):
            cells = [f"{figure:,.1f}" for figure in figures]
            rows.append([name, str(threads), *cells, f"{figures[0] / peer[0]:.3f}"])
    header = ["Call", "Threads", "Median, us", "Mean", "99th percentile", "Median / SB3's"]
    sent = f"The server was learning meanwhile, and took {agent.status.sent:,} steps."
    return f"{markdown_table(header, rows)}\n\n{sent}"


def flood(seconds: float, address: str) -> None:
    """Send one recorded upload again and again, since acting would leave the server no core."""
    from paceline.acting.agent.connection import Connection
    from paceline.wire import relay_pb2 as pb
    from paceline.wire.tensors import pack

    episodes = 10
    steps = episodes * EPISODE_STEPS
    arrays = {
        "masks": np.ones((steps, 2), bool),
        "actions": np.random.default_rng(0).integers(0, 2, (steps, 1)).astype(np.float32),
        "log_probs": np.full(steps, np.log(0.5), np.float32),
        "rewards": np.ones(steps, np.float32),
        "lengths": np.full(episodes, EPISODE_STEPS),
        "endings": np.full(episodes, pb.TERMINATED, np.uint8),
        "episodes": np.arange(episodes),
        "first_steps": np.zeros(episodes, np.int64),
        "returns": np.full(episodes, float(EPISODE_STEPS)),
    }
    inputs = pb.Inputs(features=pack(np.tile(OBSERVATIONS, (episodes, 1))))
    fragments = pb.Fragments(inputs=inputs, **{name: pack(a) for name, a in arrays.items()})
    connection = Connection(address, None, False, None, (None, None))
    joined = connection.join()
    caller = pb.Caller(server=joined.server, policy=joined.policy, client="flood")
    request = pb.ExchangeRequest(caller=caller, fragments=fragments)
    while True:
        request.caller.sequence += 1
        request.fragments.versions.CopyFrom(pack(np.full(steps, request.version)))
        reply = connection.exchange(request)
        request.version = reply.weights.version or request.version
        if reply.intake == pb.FULL:
            time.sleep(0.01)


def intake_rates(server: Served, seconds: float) -> list[float]:
    def counts() -> np.ndarray:
        figures = server.metrics()
        names = ("received", "learned", "dropped")
        return np.array([figures[f"paceline_steps_{name}_total"] for name in names])

    with subprocess.Popen(child(sys.executable, seconds, "flood", server.address)) as sender:
        try:
            while server.metrics()["paceline_policy_version"] < 10:
                time.sleep(0.1)
            before, began = counts(), time.perf_counter()
            time.sleep(seconds)
            return list((counts() - before) / (time.perf_counter() - began))
        finally:
            sender.kill()


def intake_report(seconds: float) -> str:
    rows = []
    for name, flags in LEARNERS.items():
        with serving(*flags) as server:
            rows.append([name, *(f"{rate:,.0f}" for rate in intake_rates(server, seconds))])
    return markdown_table(["Learner", "Steps taken in a second", "Learned", "Dropped"], rows)


if __name__ == "__main__":
    main()
