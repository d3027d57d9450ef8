"""What a step, an update and an all-reduce cost, and what a large cluster saturates.

It reaches into Paceline's parts to time them singly, on `lunar`, and calculates the rest.
"""

import multiprocessing
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from paceline.acting.actor import Actor
from paceline.acting.config import ActorStart
from paceline.algorithms import open_learners
from paceline.algorithms.advantages import Trajectories
from paceline.algorithms.ppo import Algorithm
from paceline.data.experience import Experience
from paceline.data.model_spec import SOLE_AGENT
from paceline.distributed.placement import open_placement
from paceline.training.local import LocalRun
from paceline.training.options import Options

from benchmarks.common.nodes import two_nodes
from benchmarks.common.tables import print_table
from benchmarks.common.workloads import WORKLOADS

LUNAR = WORKLOADS["lunar"]
ENVS_EACH, MEASURED_ACTORS = 32, 4
SHARE = ENVS_EACH * LUNAR.rollout_len  # steps of one actor in one update
LINK = 10e9 / 8  # bytes a second into one machine: an assumption


@dataclass(frozen=True)
class Costs:
    """Seconds and bytes."""

    acting: float  # a step, with its environment
    learning: float  # a step, over all epochs, on one core
    repeated: float  # a step: the part of learning that every learner does for all shards
    receiving: float  # an actor and update: publishing, asking, and unpacking its rollout
    step_bytes: float
    gradient_bytes: int
    all_reduce: float  # of a gradient between two learners


def resolve(actors: int, **options: object) -> LocalRun:
    sizes = {name: getattr(LUNAR, name) for name in ("rollout_len", "epochs", "minibatch_size")}
    options |= {"num_envs": actors * ENVS_EACH, "hidden": LUNAR.hidden, "target_kl": None}
    return LocalRun(
        LUNAR.env_id, Options.parse({"actors": actors, **sizes, **options}), ExitStack()
    )


def cpu_seconds(work: Callable[[], object], repeats: int = 7) -> float:
    """The median over all of this process's threads, after one call to warm up."""
    laps = []
    for _ in range(repeats + 1):
        began = time.process_time()
        work()
        laps.append(time.process_time() - began)
    return statistics.median(laps[1:])


def measure(address: str) -> Costs:
    run, algorithm = resolve(MEASURED_ACTORS, ray_address=address), Algorithm()
    config, options = run.actor_config, run.options
    with open_learners(config.specs, algorithm, options, options.seed) as learners:
        learner = learners[SOLE_AGENT]
        weights = {SOLE_AGENT: learner.weights()}
        with closing(Actor(config, ActorStart(range(ENVS_EACH)))) as actor:
            acting = cpu_seconds(lambda: actor.collect(weights)) / SHARE
            step_bytes = len(pickle.dumps(actor.collect(weights), protocol=5)) / SHARE

        with (
            open_placement(config, options) as placement,
            closing(placement.open_actors(ActorStart(range(options.num_envs)), print)) as pool,
        ):

            def collect() -> Experience:
                pool.request({SOLE_AGENT: learner.weights()})
                return pool.receive()

            receiving = cpu_seconds(collect) / MEASURED_ACTORS
            batch = collect().batches[SOLE_AGENT]
            learning = cpu_seconds(lambda: learner.update(batch, progress=0, changes={})) / len(
                batch
            )

    steps = 100 * SHARE
    ones, ends = np.ones(steps, np.float32), np.arange(steps) % LUNAR.rollout_len == 0
    trajectories, random = Trajectories(*[ones] * 5, ends, ones), np.random.default_rng(0)

    def repeated_work() -> None:
        algorithm.advantages(trajectories, options)
        for _ in range(LUNAR.epochs):
            random.permutation(steps)

    repeated, size = cpu_seconds(repeated_work) / steps, weights[SOLE_AGENT].parameters.size
    return Costs(acting, learning, repeated, receiving, step_bytes, 4 * size, time_all_reduce(size))


def time_all_reduce(size: int) -> float:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, spawn) as pool:
        return max(pool.map(all_reduce_as, [0, 1], [f"{folder}/rendezvous"] * 2, [size] * 2))


def all_reduce_as(rank: int, rendezvous: str, size: int, repeats: int = 500) -> float:
    import torch
    from paceline.distributed.peers import Peers

    torch.set_num_threads(1)
    peers, gradient = Peers(rank, 2, "cpu"), torch.zeros(size)
    peers.join(rendezvous)
    began = time.perf_counter()
    for _ in range(repeats):
        peers.add_up(gradient)
    seconds = time.perf_counter() - began
    peers.close()
    return seconds / repeats


def print_measured(costs: Costs) -> None:
    update = costs.learning * LUNAR.steps_per_update
    rows = [
        ["Acting, with the environment", f"{costs.acting * 1e6:.1f} us a step"],
        ["Learning, on one core", f"{costs.learning * 1e6:.1f} us a step"],
        [f"So an update of {LUNAR.steps_per_update:,} steps", f"{update * 1e3:.0f} ms"],
        [
            "Advantages and shuffling, which every learner repeats",
            f"{costs.repeated * 1e9:.0f} ns a step",
        ],
        ["Asking for and receiving one actor's rollout", f"{costs.receiving * 1e3:.2f} ms"],
        ["A rollout on the wire", f"{costs.step_bytes:.0f} bytes a step"],
        ["The weights, or a gradient", f"{costs.gradient_bytes / 1e3:.0f} kB"],
        ["An all-reduce between two learners", f"{costs.all_reduce * 1e3:.2f} ms"],
    ]
    print_table(["Measured", "Cost"], rows)


def print_actors(costs: Costs) -> None:
    """Each figure is the share of one resource that keeping up with the actors would take."""
    rows = []
    for actors in (10, 100, 1000):
        offered = actors / costs.acting
        loads = [costs.learning, costs.receiving / SHARE, costs.step_bytes / LINK]
        rows.append([f"{actors:,}", f"{offered:,.0f}", *(f"{offered * x:,.0%}" for x in loads)])
    header = ["Actors", "Steps a second offered", "Learning, of a core", "Receiving, of a core"]
    title = f"Calculated, for actors of {ENVS_EACH} environments and one learner"
    print_table([*header, "Of a 10 Gbit/s link"], rows, title)


def print_learners(costs: Costs) -> None:
    """A ring of n learners takes 2(n - 1) hops, each half of the measured all-reduce, and each
    learner sends the gradient 2(n - 1)/n times."""
    rows = []
    for n in (1, 2, 8, 32, 128):
        ring = (n - 1) * (costs.all_reduce + 2 / n * costs.gradient_bytes / LINK)
        seconds = (costs.learning - costs.repeated + costs.receiving / SHARE) / n + costs.repeated
        rates = [1 / (seconds + LUNAR.epochs * ring / size) for size in (512, 8192, 131072)]
        cells = (f"{rate:,.0f} ({rate * costs.acting:.0f})" for rate in rates)
        rows.append([str(n), f"{ring * 1e3:.1f} ms", *cells])
    title = "Calculated: steps a second that learners can take (and from how many actors)"
    print_table(["Learners", "All-reduce", "Minibatch 512", "8,192", "131,072"], rows, title)


def main() -> None:
    with two_nodes(MEASURED_ACTORS // 2) as head:
        costs = measure(head)
    print_measured(costs)
    print_actors(costs)
    print_learners(costs)
