"""A small batch cluster, simulated event by event. It knows nothing of Paceline."""

import heapq
import random
from dataclasses import dataclass
from typing import Protocol

NODES = 16
WINDOW = 8  # a scheduler chooses among this many of the oldest waiting jobs
SHORT_JOB = 10.0  # minutes; slowdown is bounded, so that a tiny job cannot dominate it


@dataclass
class Job:
    arrival: float
    nodes: int
    estimate: float  # of the minutes that it needs, by its owner
    minutes: float  # which no scheduler may look at
    start: float = 0.0

    @property
    def slowdown(self) -> float:
        return max(1.0, (self.start - self.arrival + self.minutes) / max(self.minutes, SHORT_JOB))


class Scheduler(Protocol):
    def pick(self, now: float, waiting: list[Job], free: int) -> int | None:
        """Which of the first WINDOW jobs starts now, or None to wait for the next event."""

    def completed(self, job: Job) -> None: ...


class FirstComeFirstServed:
    def pick(self, now: float, waiting: list[Job], free: int) -> int | None:
        return 0 if waiting[0].nodes <= free else None

    def completed(self, job: Job) -> None:
        pass


class FirstFit(FirstComeFirstServed):
    """Lets a later job pass one that does not fit."""

    def pick(self, now: float, waiting: list[Job], free: int) -> int | None:
        return next(i for i, job in enumerate(waiting) if job.nodes <= free)


def make_trace(seed: int, count: int = 100) -> list[Job]:
    """Mostly short jobs and some long ones, arriving about as fast as the cluster can work."""
    rng, now, jobs = random.Random(seed), 0.0, []
    for _ in range(count):
        now += rng.expovariate(1 / 10)
        minutes = rng.uniform(60, 180) if rng.random() < 0.2 else rng.uniform(2, 20)
        nodes = rng.choice((1, 1, 2, 2, 4, 4, 8, 12))
        jobs.append(Job(now, nodes, minutes * rng.uniform(1, 2), minutes))
    return jobs


def simulate(jobs: list[Job], scheduler: Scheduler) -> float:
    """Run every job, and return their mean bounded slowdown."""
    events = [(job.arrival, number, "arrives") for number, job in enumerate(jobs)]
    waiting: list[int] = []
    free = NODES
    while events:
        now, number, event = heapq.heappop(events)
        if event == "arrives":
            waiting.append(number)
        else:
            free += jobs[number].nodes
            scheduler.completed(jobs[number])
        while any(jobs[number].nodes <= free for number in waiting[:WINDOW]):
            choice = scheduler.pick(now, [jobs[number] for number in waiting], free)
            if choice is None:
                break
            number = waiting.pop(choice)
            jobs[number].start, free = now, free - jobs[number].nodes
            heapq.heappush(events, (now + jobs[number].minutes, number, "ends"))
    return sum(job.slowdown for job in jobs) / len(jobs)
