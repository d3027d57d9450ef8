"""Decisions by id through a real Server and Agent: their speed, regret, and recovery.

The flags change how the program drives its agent. None of them should matter much.
"""

import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import paceline
from gymnasium.spaces import Box, Discrete

from benchmarks.common import calls, flags, streams
from benchmarks.common.streams import Stream
from benchmarks.common.tables import print_table

PARTS = ("speed", "released", "safe", "backend")
FLAGS = [
    flags.some_of("--parts", PARTS),
    flags.flag("--seeds", "of the tasks and the servers", nargs="+", type=int, default=[0, 1, 2]),
    flags.number("--rate", float("inf"), "decisions a second, at most", float),
    flags.flag("--paused", "the rule begins by `decide`, not `record`", action="store_true"),
    flags.flag("--only-clicks", "misses get the default; give a --rate", action="store_true"),
]
BY_RULE, DECISIONS, LATE, STRETCH = 10_000, 50_000, 500, 2000
SLOW_FROM, REQUESTS, WINDOW = 20_000, 35_000, 500
ALARM = re.compile("has fallen|rewards changed")


class Played(NamedTuple):
    actions: np.ndarray
    lines: list[tuple[int, str]]  # of the server's log, each with the number of decisions before it
    rate: float  # decisions a second


@dataclass(frozen=True)
class Program:
    """How a program drives its agent."""

    rate: float
    paused: bool
    only_clicks: bool

    def play(
        self, stream: Stream, by_rule: int, late: int, *, has_rule: bool = True, **options: object
    ) -> Played:
        observations = [stream.observation(index) for index in range(len(stream))]
        actions, lines, index = np.zeros(len(stream), int), [], 0
        if self.only_clicks:  # three times a click's delay, if the machine holds the rate
            options |= {"reward_wait": 3 * late / min(self.rate, 2000)}
        rule = (lambda _: stream.rule[index]) if has_rule or self.paused else None
        with (
            serving(*stream.spaces, **options) as server,
            paceline.Agent(server.address, rule=rule) as agent,
            (server.path / "run.log").open() as log,
        ):
            if self.paused:
                server.pause()
            began = time.perf_counter()
            for index, obs in enumerate(observations):
                if index == by_rule and self.paused:
                    server.unpause()
                if index < by_rule and not self.paused:
                    actions[index] = stream.rule[index]
                    agent.record(index, obs, actions[index], probability=1.0)
                else:
                    actions[index] = agent.decide(index, obs)
                if (earlier := index - late) >= 0:
                    reward = stream.rewards[earlier, actions[earlier]]
                    if reward or not self.only_clicks:
                        agent.reward(earlier, reward)
                if index % 50 == 0:
                    lines += [(index, line.strip()) for line in log.readlines()]
                    if (ahead := began + index / self.rate - time.perf_counter()) > 0:
                        time.sleep(ahead)
            return Played(actions, lines, len(stream) / (time.perf_counter() - began))


@contextmanager
def serving(*spaces: object, **options: object) -> Iterator[paceline.Server]:
    with tempfile.TemporaryDirectory() as folder:
        usual = {"algo": "bandit", "default_reward": 0.0, "address": "127.0.0.1:0", "quiet": True}
        with paceline.Server(*spaces, out=folder, **usual | options) as server:
            yield server


def main(parts: list[str], seeds: list[int], **driving: object) -> None:
    program = Program(**driving)
    measures = {
        "released": partial(offers, has_rule=False, canary=1),
        "safe": offers,
        "backend": backend,
    }
    for part in parts:
        rows = speed() if part == "speed" else [measures[part](program, seed) for seed in seeds]
        print_table(list(rows[0]), [list(row.values()) for row in rows], part)


def offers(program: Program, seed: int, **options: object) -> dict[str, str]:
    stream = streams.offers(DECISIONS, seed)
    actions, lines, rate = program.play(stream, BY_RULE, LATE, seed=seed, **options)
    ours, rule = (expected(stream, chosen, STRETCH) for chosen in (actions, stream.rule))
    return {
        "Seed": str(seed),
        "Regret": f"{stream.regrets(actions).sum():,.0f}",
        "The rule's": f"{stream.regrets(stream.rule).sum():,.0f}",
        f"Worst {STRETCH:,} against the rule": f"{(ours / rule).min() - 1:+.1%}",
        "Last": f"{ours[-1] / rule[-1] - 1:+.1%}",
        "First release": next((f"{n:,}" for n, line in lines if "Released" in line), "-"),
        "Decisions a second": f"{rate:,.0f}",
    }


def backend(program: Program, seed: int) -> dict[str, str]:
    stream = streams.backends(REQUESTS, seed, slow=range(SLOW_FROM, REQUESTS))
    program = Program(program.rate, paused=False, only_clicks=False)
    actions, lines, rate = program.play(stream, 0, 50, seed=seed, default_reward=-1000.0)
    ours, rule = (-expected(stream, chosen, WINDOW) for chosen in (actions, stream.rule))
    worse = np.flatnonzero(ours[SLOW_FROM:] > 1.05 * rule[SLOW_FROM:])
    told = [index for index, line in lines if index >= SLOW_FROM and ALARM.search(line)]
    before = SLOW_FROM - WINDOW
    return {
        "Seed": str(seed),
        "Latency before": f"{ours[before]:.0f} ms",
        "The rule's": f"{rule[before]:.0f} ms",
        "Requests until at most 5% above it": f"{worse[-1] + WINDOW if len(worse) else 0:,}",
        "Until the log says so": f"{told[0] - SLOW_FROM:,}" if told else "never",
        "Latency at the end": f"{ours[-1]:.0f} ms",
        "The rule's then": f"{rule[-1]:.0f} ms",
        "Decisions a second": f"{rate:,.0f}",
    }


def expected(stream: Stream, actions: np.ndarray, window: int) -> np.ndarray:
    """The true mean reward of the actions, over the `window` that begins at each decision."""
    means = stream.means[np.arange(len(actions)), actions]
    return np.convolve(means, np.full(window, 1 / window), "valid")


def speed(turns: int = 40) -> list[dict[str, str]]:
    """The agents take turns, so that a busy machine slows them alike. The servers are in this
    process, so the means include the time that a call waits for their threads."""
    stream = streams.articles(calls.EPISODE_STEPS, 0)
    offered, ids = [stream.observation(index) for index in range(len(stream))], itertools.count()
    never = {"num_envs": 100_000}

    def deciding(agent: paceline.Agent) -> list[float]:
        observations = iter(offered)
        return calls.play(lambda _: agent.decide(next(ids), next(observations)))

    def rule(obs: dict[str, np.ndarray]) -> int:
        return obs["candidates"][:, 4].argmax()

    with (
        serving(Box(-9, 9, (4,)), Discrete(2), algo="ppo", **never) as mlp,
        serving(*stream.spaces, **never) as plain,
        serving(*stream.spaces) as gated,
        paceline.Agent(mlp.address) as acting,
        paceline.Agent(plain.address) as alone,
        paceline.Agent(gated.address, rule=rule) as careful,
    ):
        begin_trial(gated, careful, stream)
        plays: dict[str, Callable[[], list[float]]] = {
            "episode.act, MLP": partial(calls.play_relayed, acting),
            "decide, 10 candidates": partial(deciding, alone),
            "the same, with a rule, a canary and a trial": partial(deciding, careful),
        }
        spans = {name: [] for name in plays}
        for _, (name, play) in itertools.product(range(turns), plays.items()):
            spans[name] += play()
    first = next(iter(spans.values()))
    return [
        {
            "Call": name,
            "Median, us": f"{1e6 * median(times):.1f}",
            "Ratio": f"{median(times) / median(first):.2f}",
            "Mean, us": f"{1e6 * np.mean(times):.1f}",
            "Ratio of means": f"{np.mean(times) / np.mean(first):.2f}",
        }
        for name, times in spans.items()
    ]


def begin_trial(server: paceline.Server, agent: paceline.Agent, stream: Stream) -> None:
    """Reach the slowest state: a policy is the release, and a candidate is on trial against it."""
    for number in itertools.count():
        lineup = agent._shared.source.lineup
        if lineup.candidate_share and not lineup.rule_is_release:
            return
        if lineup.candidate_share and server.released_version < 0:
            server.promote()
        index, id_ = number % len(stream), f"first-{number}"
        agent.reward(id_, stream.rewards[index, agent.decide(id_, stream.observation(index))])
        time.sleep(0.001)
