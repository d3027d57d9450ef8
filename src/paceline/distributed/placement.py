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
    """A run's workers. Each learner has actors of its own, or else steps its environments."""

    config: ActorConfig
    options: WorkerOptions
    backend: WorkerBackend
    threads: int = 0  # of this process, that share the environments

    def open_actors(
        self,
        start: ActorStart,
        warn: Callable[[str], None],
        learner: int = 0,
        heartbeat: Heartbeat = no_heartbeat,
    ) -> EnvCollector:
        """One learner's actors, from the `start` of all the environments."""
        config, options = self.config, self.options
        if self.threads:
            return open_threads(config, start, self.threads)
        starts = start.split(options.actors or options.learners)
        if not options.actors:
            return InlineCollector(Actor(config, starts[learner], heartbeat))
        if options.ray_address is None:
            config.make_samplers()  # compile here, once, and not in every actor
        else:
            config = replace(config, device="cpu")  # an actor's place has no GPU
        own = range(*(n * len(starts) // options.learners for n in (learner, learner + 1)))
        return ActorPool(self.backend, config, {n: starts[n] for n in own}, options, warn)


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
    """What each place needs, and whom they are for. A single learner stays in the trainer."""
    learners = learners if learners > 1 else 0
    gpu = {"GPU": 1} if device.startswith("cuda") else {}
    counts = {"actor": actors, "learner": learners}
    whom = " and ".join(f"{n} {role}{'s' * (n > 1)}" for role, n in counts.items() if n)
    return [{"CPU": 1}] * actors + [{"CPU": 1} | gpu] * learners, whom
