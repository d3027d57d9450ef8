"""Whether releases keep live traffic safe, and served learning is steady."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from statistics import fmean

import gymnasium
import paceline
from paceline.relay.client.connection import Connection
from paceline.wire import relay_pb2 as pb

from benchmarks.common import flags
from benchmarks.common.machine import memory_gauge
from benchmarks.common.server import serving
from benchmarks.common.tables import print_table

ENV, ADMIN = "CartPole-v1", "benchmark"
PARTS = ("ruin", "scratch", "rollback", "steady", "endless")
FLAGS = [
    flags.some_of("--parts", PARTS),
    flags.flag("--seeds", "instead of 0 to 2, or 0 to 9 for steady", nargs="+", type=int),
]


def policy_status(address: str) -> pb.PolicyStatus:
    connection = Connection(address, None, False)
    return connection.call_and_close("Status", pb.StatusRequest(), pb.StatusReply).policies[0]


def change_release(method: str, address: str) -> pb.ReleaseReply:
    connection = Connection(address, ADMIN, False)
    return connection.call_and_close(method, pb.ReleaseRequest(), pb.ReleaseReply)


def main(parts: list[str], seeds: list[int] | None) -> None:
    logging.getLogger("paceline.agent").setLevel(logging.ERROR)  # servers are killed on purpose
    for part in parts:
        measure = globals()[part.replace("-", "_")]
        rows = list(measure(seeds or range(10 if part == "steady" else 3)))
        print(f"{measure.__doc__}\n")
        print_table(list(rows[0]), [[str(cell) for cell in row.values()] for row in rows])


def episodes(agent: paceline.Agent, seed: int) -> Iterator[paceline.relay.client.Episode]:
    """Each is played to its end. On CartPole its return is its `steps`."""
    env = gymnasium.make(ENV)
    env.reset(seed=seed)
    while not agent.status.finished:
        episode, (obs, _), terminated, truncated = agent.episode(), env.reset(), False, False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(episode.act(obs))
            episode.reward(reward)
        episode.end() if terminated else episode.truncate(obs)
        yield episode


def ruin(seeds: list[int]) -> Iterator[dict]:
    """A good policy is released, with canary 0.25 and a learning rate of 1."""
    good = paceline.train(ENV, steps=100_000, quiet=True)
    ruinous = ("--init-from", good.path, "--canary", 0.25, "--lr", 1, "--target-kl", "none")
    for seed in seeds:
        with (
            serving(*ruinous, "--seed", seed, steps="none") as server,
            paceline.Agent(server.address, seed=seed) as agent,
        ):
            played = [e for e, _ in zip(episodes(agent, seed), range(200), strict=False)]
            updates = policy_status(server.address).latest
        returns = [fmean(e.steps for e in played if e.released is side) for side in (True, False)]
        released, canary = (f"{mean:.1f}" for mean in returns)
        yield {"Seed": seed, "Updates": updates, "Released": released, "Canary": canary}


def scratch(seeds: list[int]) -> Iterator[dict]:
    """From scratch, with canary 0.25 and auto_promote, until 20 released episodes average 450."""
    for seed in seeds:
        with (
            serving("--canary", 0.25, "--auto-promote", "--seed", seed, steps="none") as server,
            paceline.Agent(server.address, seed=seed) as agent,
        ):
            played, released, versions = 0, [], set()
            for episode in episodes(agent, seed):
                played += episode.steps
                released += [episode.steps] * episode.released
                versions.add(agent.policy_version)
                if sum(released[-20:]) >= 20 * 450 or played > 2_000_000:
                    break
            path = server.path / f"releases/policy=agent/version-{agent.policy_version}.safetensors"
            score = paceline.evaluate(paceline.load(path), ENV, episodes=30, deterministic=False)
        row = {"Seed": seed, "Steps played": f"{played:,}", "Releases": len(versions) - 1}
        yield row | {"The release, on 30 new episodes": f"{score.mean_return:.1f}"}


def rollback(seeds: list[int]) -> Iterator[dict]:
    """The time until the last of 50 idle agents has a rollback, and a kill -9 right after it."""
    for seed in seeds:
        with serving("--canary", 0.5, "--admin-token", ADMIN) as server, ExitStack() as stack:
            agents = [stack.enter_context(paceline.Agent(server.address)) for _ in range(50)]
            promoted = 0
            for _ in episodes(agents[0], seed):
                reply = change_release("Promote", server.address)
                if (promoted := promoted + (reply.after > reply.before)) == 3:
                    break
            time.sleep(3)  # by when they ask least often
            began = time.perf_counter()
            reply = change_release("Rollback", server.address)
            while any(agent.policy_version != reply.after for agent in agents):
                time.sleep(0.005)
            seconds = time.perf_counter() - began
            server.process.kill()
            server.process.wait()
            with closing(
                paceline.Server(out=server.path, address="127.0.0.1:0", quiet=True)
            ) as again:
                after = again.released_version
        row = {"Seed": seed, "Seconds": f"{seconds:.2f}", "Released": reply.after}
        yield row | {"After the kill": after}


def endless(seeds: list[int]) -> Iterator[dict]:
    """A server with no end, 64 steps an update, trials, and 0.25 MiB each of logs and episodes."""
    small = ("--num-envs", 1, "--rollout-len", 64, "--epochs", 1, "--seed", seeds[0])
    caps = ("--record", "--max-log-mb", 0.25, "--max-record-mb", 0.25)
    with (
        serving(*small, *caps, "--canary", 0.5, "--auto-promote", steps="none") as server,
        paceline.Agent(server.address, seed=seeds[0]) as agent,
    ):
        resident, played = memory_gauge(server.process.pid), episodes(agent, seeds[0])
        for updates in range(500, 2501, 500):
            while policy_status(server.address).learned < 64 * updates:
                next(played)
            logs = [*server.path.glob("*.txt"), *server.path.glob("*.log")]
            files = ([*logs, *server.path.glob("events.*")], server.path.glob("episodes/*/*"))
            sizes = [resident(), *(sum(file.stat().st_size for file in group) for group in files)]
            cells = [f"{64 * updates:,}", *(f"{size / 2**20:.2f}" for size in sizes)]
            yield dict(zip(("Steps", "Memory, MiB", "Logs", "Episodes"), cells, strict=True))


def steady(seeds: list[int]) -> Iterator[dict]:
    """One agent teaches a server with default options for 150,000 steps."""
    for seed in seeds:
        with serving("--seed", seed, steps=150_000) as server:
            with paceline.Agent(server.address, seed=seed) as agent:
                played = sum(episode.steps for episode in episodes(agent, seed))
            server.process.communicate()
            done = paceline.Run(server.path)
        score = paceline.evaluate(done.policy, ENV, episodes=32).mean_return
        row = {"Seed": seed, "Steps played": f"{played:,}", "Score": f"{score:.1f}"}
        yield row | {"Last AverageEpRet": f"{done.history[-1]['AverageEpRet']:.1f}"}
