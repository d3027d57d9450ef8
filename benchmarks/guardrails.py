"""How often trials and drift alarms are right, in many simulated servers.

Each server has the real `Releases`, a rule and the safe defaults. Rewards come up to 2,000 late.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import flags
from benchmarks.common.simulated_server import Draw, SimulatedServer, World, coin
from benchmarks.common.tables import print_table

PARTS = ("breaches", "promotions", "episodes", "alarms")
FLAGS = [
    flags.some_of("--parts", PARTS),
    flags.flag("--seeds", "each has its own servers", nargs="+", type=int, default=[0, 1, 2]),
    flags.number("--servers", 100, "for each seed and case"),
]
MARGIN, ERRORS, CLICKS, DECISIONS = 0.002, 0.004, 0.25, 50_000
BY_ID = {"default_reward": 0.0}
GUARDED = BY_ID | {"guardrails": {"error": MARGIN}}
Row = dict[str, str]
Servers = Callable[..., Iterator[SimulatedServer]]


def main(parts: list[str], seeds: list[int], servers: int) -> None:
    def start(world: World, *, rule: bool = True, **options: object) -> Iterator[SimulatedServer]:
        for seed, number in np.ndindex(len(seeds), servers):
            with tempfile.TemporaryDirectory() as folder:
                server = SimulatedServer(Path(folder), world, [seeds[seed], number], **options)
                if rule:
                    server.releases.adopt_rule()
                server.update(100)
                yield server

    def by_seed(flags: list[bool]) -> str:
        return ", ".join(map(str, np.reshape(flags, (len(seeds), -1)).sum(axis=1)))

    for part in parts:
        measure = globals()[part]
        rows = list(measure(start, by_seed))
        print(f"{measure.__doc__} Counts are of {servers} servers, for each seed.\n")
        print_table(list(rows[0]), [list(row.values()) for row in rows])


def world(gain: float, rise: float) -> World:
    """Every version differs from the rule in half of its decisions."""
    return World(coin(CLICKS, CLICKS + 2 * gain), (ERRORS, ERRORS + 2 * rise))


def breaches(start: Servers, by_seed: Callable[..., str]) -> Iterator[Row]:
    """Candidates that gain 0.05 clicks, and raise an error rate of 0.004 past a margin of 0.002."""
    for rise in (0.0021, 0.012, 0.05):
        promoted, withdrawn, rises = [], [], []
        for server in start(world(0.05, rise), **GUARDED):
            server.decide(DECISIONS, batch=1000)
            counts = server.status().release_counts
            promoted.append(counts["promotions"] > 0)
            withdrawn.append(
                server.status().guardrails[0].canary_shrunk or counts["withdrawals"] > 0
            )
            rises.append(np.mean(server.errors) - ERRORS)
        yield {
            "Rise": f"{rise:g}",
            "Promoted": by_seed(promoted),
            "Breach found": by_seed(withdrawn),
            f"All traffic past the margin, over {DECISIONS:,}": by_seed(np.greater(rises, MARGIN)),
            "Its largest rise": f"{max(rises):.4f}",
        }


def promotions(start: Servers, by_seed: Callable[..., str]) -> Iterator[Row]:
    """Candidates against a rule with 0.25 clicks, and how many decisions a promotion takes."""
    cases = {
        "0.03 more clicks": (world(0.03, 0), BY_ID, DECISIONS),
        "0.01 more clicks": (world(0.01, 0), BY_ID, 400_000),
        "0.03 more, with a guardrail that does not rise": (world(0.03, 0), GUARDED, 400_000),
        "0.03 more, with one that rises by half its margin": (world(0.03, 0.001), GUARDED, 10**6),
        "no more clicks": (world(0, 0), BY_ID, DECISIONS),
    }
    for name, (traffic, options, most) in cases.items():
        lengths = [
            server.decide(most, batch=1000, until=is_promoted)
            for server in start(traffic, **options)
        ]
        yield {
            "Candidates": name,
            "Within": f"{most:,}",
            "Promoted": by_seed(np.less(lengths, most)),
            "Half by; nine in ten by": typical(lengths, most),
        }


def is_promoted(server: SimulatedServer) -> bool:
    return server.released >= 0


RETURNS: dict[str, Draw] = {  # of episodes, by whether the candidate played
    "normal, both alike": lambda sides, r: r.normal(size=len(sides)),
    "one success in ten, both alike": coin(0.1, 0.1),
    "heavy tails, both alike": lambda sides, r: -r.pareto(1.5, len(sides)),
    "five times as noisy": lambda sides, r: r.normal(size=len(sides)) * (1 + 4 * sides),
    "skewed, at the same mean": lambda sides, r: np.where(
        sides, 1 - r.exponential(size=len(sides)), r.normal(size=len(sides))
    ),
    "1 better, but 19 worse one time in 20": lambda sides, r: (
        r.normal(size=len(sides)) + sides * (1 - 20 * (r.random(len(sides)) < 0.05))
    ),
    "truly 0.3 better": lambda sides, r: r.normal(size=len(sides)) + 0.3 * sides,
}


def episodes(start: Servers, by_seed: Callable[..., str]) -> Iterator[Row]:
    """Ten trials of episodes, with a canary of 0.5. Only the last kind of candidate is better."""
    for name, returns in RETURNS.items():
        promoted = []
        for server in start(World(returns), canary=0.5):
            while not is_promoted(server) and server.releases.history.candidates <= 10:
                server.play_episodes(200)
            promoted.append(is_promoted(server))
        yield {"Candidates": name, "Ever promoted": by_seed(promoted)}


def alarms(start: Servers, by_seed: Callable[..., str]) -> Iterator[Row]:
    """A release that beats the rule. Nothing changes for 40,000 decisions, and then one thing."""

    def latency(*means: float) -> Draw:
        return lambda actions, random: -random.exponential(np.array(means)[actions])

    def skewed(shift: float) -> Draw:
        return lambda actions, r: r.lognormal(size=(len(actions), 2)) * (1, shift)

    cases = {
        "its backend is ten times slower": (latency(1.5, 1), {"rewards": latency(1.5, 10)}),
        "its clicks fall from 0.3 to 0.2": (coin(0.25, 0.35), {"rewards": coin(0.25, 0.15)}),
        "a skewed feature is ten times larger": (coin(0.25, 0.35), {"features": skewed(10)}),
    }
    for name, (rewards, change) in cases.items():
        false, told, taken = [], [], []
        for server in start(World(rewards, features=skewed(1)), **BY_ID):
            server.decide(2000)
            server.releases.promote(server.learner.version)
            server.decide(40_000, batch=1000)
            false.append(any("Drift" in line or "taken over" in line for line in server.log))
            server.world, server.log[:] = replace(server.world, **change), []
            told.append(server.decide(10_000, batch=200, until=lambda s: bool(s.log)))
            rest = 10_000 - told[-1] if "rewards" in change else 0
            taken.append(told[-1] + server.decide(rest, 200, until=lambda s: s.released < 0))
        yield {
            "Change": name,
            "False alarms before": by_seed(false),
            "Decisions until the log says so": typical(told, 10_000),
            "Until the rule is back": typical(taken, 10_000) if "rewards" in change else "-",
        }


def typical(counts: list[int], most: int) -> str:
    """The count that half of the servers stay within, and that nine in ten do."""
    ends = np.quantile(counts, [0.5, 0.9], method="inverted_cdf")
    return "; ".join(f"{count:,}" if count < most else "-" for count in ends)
