"""The time of `episode.act` beside Stable-Baselines3, and a server's intake of steps."""

import time
from functools import partial

import gymnasium
import numpy as np

from benchmarks.common import calls, flags
from benchmarks.common.calls import EPISODE_STEPS, OBSERVATIONS
from benchmarks.common.processes import calling, run, running
from benchmarks.common.server import Served, serving
from benchmarks.common.tables import print_table
from benchmarks.contenders.venvs import peer_python

THREADS = (1, 3)
# One pass over large batches keeps the learner close to the intake; the defaults do not.
LEARNERS = {
    "default settings": [],
    "one epoch, 16,384 steps an update": [
        *("--epochs", 1, "--num-envs", 128, "--minibatch-size", 2048)
    ],
}
FLAGS = [flags.some_of("--parts", ("act", "intake")), flags.seconds(3)]


def main(parts: list[str], seconds: float) -> None:
    for part in parts:
        {"act": print_act, "intake": print_intake}[part](seconds)


def time_sb3(seconds: float) -> list[calls.Microseconds]:
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = PPO("MlpPolicy", gymnasium.make("CartPole-v1"), device="cpu")  # 64 by 64
    play = partial(calls.play, model.predict)
    return [calls.time_calls(play, seconds, threads) for threads in THREADS]


def print_act(seconds: float) -> None:
    import paceline  # The peer imports this module too, and has no Paceline.

    sb3_times = run(*calling("relay_speed:time_sb3", seconds, python=peer_python("sb3")))
    with serving("--hidden", 64, 64) as server, paceline.Agent(server.address) as agent:
        play = partial(calls.play_relayed, agent)
        act_times = [calls.time_calls(play, seconds, threads) for threads in THREADS]
    rows = []
    for threads, act, peer in zip(THREADS, act_times, sb3_times, strict=True):
        for name, figures in (("episode.act", act), ("SB3 predict", peer)):
            cells = [f"{figure:,.1f}" for figure in figures]
            rows.append([name, str(threads), *cells, f"{figures.median / peer.median:.3f}"])
    header = ["Call", "Threads", "Median, us", "Mean", "99th percentile", "Median / SB3's"]
    print_table(header, rows)
    print(f"The server was learning meanwhile, and took {agent.status.sent:,} steps.\n")


def flood(address: str) -> None:
    """Send one recorded upload again and again, since acting would leave the server no core."""
    from paceline.relay.client.connection import Connection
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
    connection = Connection(address, None, False)
    joined = connection.join()
    caller = pb.Caller(server=joined.server, policy=joined.policy, client="flood")
    request = pb.ExchangeRequest(caller=caller, fragments=fragments)
    while True:
        request.caller.sequence += 1
        request.fragments.versions.CopyFrom(pack(np.full(steps, request.version)))
        reply = connection.call("Exchange", request, pb.ExchangeReply)
        request.version = reply.weights.version or request.version
        if reply.intake == pb.FULL:
            time.sleep(0.01)


def intake_rates(server: Served, seconds: float) -> list[float]:
    def counts() -> np.ndarray:
        figures = server.metrics()
        names = ("received", "learned", "dropped")
        return np.array([figures[f"paceline_steps_{name}_total"] for name in names])

    with running(*calling("relay_speed:flood", server.address)):
        while server.metrics()["paceline_policy_version"] < 10:
            time.sleep(0.1)
        before, began = counts(), time.perf_counter()
        time.sleep(seconds)
        return list((counts() - before) / (time.perf_counter() - began))


def print_intake(seconds: float) -> None:
    rows = []
    for name, words in LEARNERS.items():
        with serving(*words) as server:
            rows.append([name, *(f"{rate:,.0f}" for rate in intake_rates(server, seconds))])
    print_table(["Learner", "Steps taken in a second", "Learned", "Dropped"], rows)
