"""Where a run's actors and learners go: into this process, into others, or onto a Ray cluster."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.collectors.base import EnvCollector, InlineCollector
from paceline.collectors.pool import ActorPool
from paceline.collectors.process import ProcessBackend
from paceline.collectors.threads import open_threads
from paceline.collectors.worker import WorkerBackend
from paceline.envs import Heartbeat
from paceline.envs.rows import no_heartbeat
from paceline.options import WorkerOptions


@dataclass(frozen=True)
class Placement:
    """Where a run's workers go. Each learner has its own actors, or steps environments itself."""

    config: ActorConfig
    options: WorkerOptions
    backend: WorkerBackend
    threads: int = 0  # if above 0, the number of threads in this process that step environments

    def open_actors(
        self,
        start: ActorStart,
        warn: Callable[[str], None],
        learner: int = 0,
        heartbeat: Heartbeat = no_heartbeat,
    ) -> EnvCollector:
        """Open the actors of one learner, on its share of the environments in `start`."""
        config, options = self.config, self.options
        if self.threads:
            return open_threads(config, start, self.threads)
        starts = start.split(options.actors or options.learners)
        if not options.actors:
            return InlineCollector(Actor(config, starts[learner], heartbeat))
        if options.ray_address is None:
            config.make_samplers()  # compile here, once, and not in every actor
        else:
            config = replace(config, device="cpu")  # no GPU is reserved for a Ray actor
        first, stop = (n * len(starts) // options.learners for n in (learner, learner + 1))
        shares = {number: starts[number] for number in range(first, stop)}
        return ActorPool(self.backend, config, shares, options, warn)


@contextmanager
def open_placement(
    config: ActorConfig, options: WorkerOptions, threads: int = 0
) -> Iterator[Placement]:
    if options.ray_address is None:
        yield Placement(config, options, ProcessBackend(), threads)
        return
    from paceline.distributed.ray.backend import PlacementGroup
    from paceline.distributed.ray.connection import connected

    needs = cluster_needs(options.actors, options.learners, config.device)
    with connected(options.ray_address), closing(PlacementGroup(*needs)) as group:
        yield Placement(config, options, group)


def cluster_needs(actors: int, learners: int, device: str) -> tuple[list[dict[str, int]], str]:
    """The resources of each worker on Ray, and a phrase such as "4 actors and 2 learners"."""
    learners = learners if learners > 1 else 0  # a single learner stays in the trainer
    gpu = {"GPU": 1} if device.startswith("cuda") else {}
    counts = {"actor": actors, "learner": learners}
    phrases = [f"{n} {role}s" if n > 1 else f"1 {role}" for role, n in counts.items() if n]
    return [{"CPU": 1}] * actors + [{"CPU": 1} | gpu] * learners, " and ".join(phrases)
