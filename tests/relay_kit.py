"""What the tests of the relay and of its wire format share."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pyarrow.parquet as pq
from gymnasium import spaces
from hosts import OWN_TERMINAL
from prometheus_client.parser import text_string_to_metric_families

import paceline
from paceline.wire import relay_pb2 as pb
from paceline.wire.protocol import SERVICE
from paceline.wire.tensors import pack

ROOT = Path(__file__).resolve().parents[1]
OBSERVATIONS, ACTIONS = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(3)
OBS = np.zeros(2, np.float32)
# An update for every 64 steps.
SMALL = {"num_envs": 4, "rollout_len": 16, "epochs": 1, "hidden": (16,), "quiet": True}


def serve(observations=OBSERVATIONS, actions=ACTIONS, **options):
    usual = {**SMALL, "address": "127.0.0.1:0", "metrics_address": "127.0.0.1:0"}
    return paceline.Server(observations, actions, **usual | options)


@contextmanager
def serve_command(*flags):
    """`paceline serve` in a process of its own, and its address."""
    command = [sys.executable, "-m", "paceline", "serve", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **OWN_TERMINAL) as process:
        try:
            yield process, process.stdout.readline().split()[2]
        finally:
            process.kill()


def play(agent, steps, obs=OBS):
    episode = agent.episode()
    for _ in range(steps):
        episode.act(obs)
        episode.reward(1)
    episode.end()


def until(condition, seconds=120):
    """The limit is long because a first update may have to compile its kernels."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def recorded(path):
    table = pq.read_table(Path(path) / "episodes")
    return table.sort_by(
        [(name, "ascending") for name in ("client", "episode", "step")]
    ).to_pylist()


def metric_samples(server, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(f"http://{server.metrics_address}/metrics", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as page:
        families = text_string_to_metric_families(page.read().decode())
    return [sample for family in families for sample in family.samples]


def metric(server, name, token=None, **labels):
    samples = [s for s in metric_samples(server, token) if s.name == f"paceline_{name}"]
    assert samples
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


class Client:
    """Speaks the protocol itself, as a program in another language would."""

    def __init__(self, address, name="tester", policy=""):
        self.channel = channel_to(address)
        self.joined = self.call("Join", pb.JoinRequest(protocol=1, policy=policy))
        self.caller = pb.Caller(server=self.joined.server, policy=self.joined.policy, client=name)

    def call(self, method, request):
        data = request if isinstance(request, bytes) else request.SerializeToString()
        reply = self.channel.unary_unary(f"/{SERVICE}/{method}")(data, 60, wait_for_ready=True)
        return getattr(pb, f"{method}Reply").FromString(reply)

    def send(self, fragments, sequence=None):
        self.caller.sequence = self.caller.sequence + 1 if sequence is None else sequence
        return self.call("Exchange", pb.ExchangeRequest(caller=self.caller, fragments=fragments))

    def act(self, *turns, sequence=None, frozen=False):
        self.caller.sequence = self.caller.sequence + 1 if sequence is None else sequence
        return self.call("Act", pb.ActRequest(caller=self.caller, turns=turns, frozen=frozen))


def episode_message(steps=4, version=0, **changes):
    """One terminated episode in OBSERVATIONS and ACTIONS."""
    arrays = {
        "features": np.zeros((steps, 2), np.float32),
        "masks": np.ones((steps, 3), bool),
        "actions": np.zeros((steps, 1), np.float32),
        "log_probs": np.full(steps, -np.log(3), np.float32),
        "rewards": np.ones(steps, np.float32),
        "versions": np.full(steps, version),
        "lengths": np.array([steps]),
        "endings": np.array([pb.TERMINATED], np.uint8),
        "episodes": np.array([0]),
        "first_steps": np.array([0]),
        "returns": np.array([float(steps)]),
    } | changes
    tensors = {name: pack(array) for name, array in arrays.items() if array is not None}
    return pb.Fragments(inputs=pb.Inputs(features=tensors.pop("features")), **tensors)
