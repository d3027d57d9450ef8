"""Teaches a batch-job scheduler while it runs, then compares it on traces it has not seen.

The cluster owns the loop, and asks for a decision whenever a job could start. Jobs that do not
fit are masked. A job's slowdown is known only when it ends, many decisions after it started.
"""

import argparse
import itertools
import math
import random
from statistics import fmean

import numpy as np
from cluster import (
    NODES,
    WINDOW,
    FirstComeFirstServed,
    FirstFit,
    Job,
    make_trace,
    simulate,
)
from gymnasium import spaces

import paceline

OBSERVATIONS = spaces.Box(0, np.inf, (3 * WINDOW + 2,))
ACTIONS = spaces.Discrete(WINDOW + 1)  # a job to start, or the last: wait
TEST_TRACES = range(100)  # training takes the seeds after these


class LearnedScheduler:
    """One trace is one episode."""

    def __init__(self, agent: paceline.Agent) -> None:
        self.episode = agent.episode()
        self._started_at_step: dict[int, int] = {}

    def pick(self, now: float, waiting: list[Job], free: int) -> int | None:
        obs, mask = np.zeros(OBSERVATIONS.shape, np.float32), np.zeros(WINDOW + 1, bool)
        obs[-2:] = free, len(waiting)
        for i, job in enumerate(waiting[:WINDOW]):
            obs[3 * i : 3 * i + 3] = (
                job.nodes,
                math.log(job.estimate),
                math.log1p(now - job.arrival),
            )
            mask[i] = job.nodes <= free
        mask[WINDOW] = free < NODES  # on an idle cluster, no event may ever come
        step = self.episode.steps
        choice = self.episode.act(obs, mask)
        if choice == WINDOW:
            return None
        self._started_at_step[id(waiting[choice])] = step
        return choice

    def completed(self, job: Job) -> None:
        self.episode.reward(1 - job.slowdown, step=self._started_at_step.pop(id(job)))


class AtRandom(FirstComeFirstServed):
    """Makes any legal choice, as the learned scheduler does before it has learned anything."""

    def __init__(self) -> None:
        self._random = random.Random(0)

    def pick(self, now: float, waiting: list[Job], free: int) -> int | None:
        fitting = [i for i, job in enumerate(waiting[:WINDOW]) if job.nodes <= free]
        return self._random.choice(fitting + [None] * (free < NODES))


def run_trace(agent: paceline.Agent, seed: int) -> float:
    scheduler = LearnedScheduler(agent)
    slowdown = simulate(make_trace(seed), scheduler)
    scheduler.episode.end()
    return slowdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    options = {"steps": args.steps, "seed": args.seed, "reward_window": 1000}
    with paceline.Server(OBSERVATIONS, ACTIONS, address="127.0.0.1:0", **options) as server:
        with paceline.Agent(server.address, seed=args.seed) as agent:
            seeds = itertools.count(TEST_TRACES.stop)
            while not agent.status.finished:
                run_trace(agent, next(seeds))
        server.wait()
        with paceline.Agent(server.address, frozen=True) as agent:
            learned = fmean(run_trace(agent, seed) for seed in TEST_TRACES)

    print(f"Mean bounded slowdown on {len(TEST_TRACES)} unseen traces; lower is better")
    rules = {
        "first come, first served": FirstComeFirstServed,
        "random": AtRandom,
        "first fit": FirstFit,
    }
    for name, rule in rules.items():
        print(f"{name}: {fmean(simulate(make_trace(seed), rule()) for seed in TEST_TRACES):.2f}")
    print(f"learned: {learned:.2f}")


if __name__ == "__main__":
    main()
