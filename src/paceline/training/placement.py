"""Where a run's actors and learners go: into this process, into others, or onto a Ray cluster."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.acting.actor import Plan, Start
from paceline.collectors.base import Collector
from paceline.collectors.child import ChildWorker
from paceline.collectors.inline import InlineCollector
from paceline.collectors.pool import ActorPool, Site
from paceline.collectors.processes import ProcessSite, pack
from paceline.config import Options
from paceline.envs import Pulse
from paceline.errors import OptionError, require
from paceline.training.choices import choose_actors, choose_cluster_actors
from paceline.training.state import RunState

if TYPE_CHECKING:
    from paceline.collectors.ray.seats import Needs, Seats
    from paceline.collectors.ray.worker import RayWorker


@dataclass(frozen=True)
class Placement:
    """Each learner has actors of its own. Without any, it steps its environments itself."""

    plan: Plan
    options: Options
    seats: "Seats | None"  # on a cluster: the actors', and then the learners'

    def open_actors(
        self,
        state: RunState,
        warn: Callable[[str], None],
        learner: int = 0,
        restarts: int = 0,
        pulse: Pulse = lambda steps: None,
    ) -> Collector:
        """One learner's actors, from where `state` left them."""
        plan, options = self.plan, self.options
        shares = plan.shares(options.actors or options.learners)
        first, stop = (n * len(shares) // options.learners for n in (learner, learner + 1))
        update = state.counters.updates
        starts = [
            Start(share, state.actors and state.actors.select(share), update, restarts)
            for share in shares[first:stop]
        ]
        if not options.actors:
            return InlineCollector(plan, starts[0], pulse)
        site: Site
        if self.seats:
            from paceline.collectors.ray.site import RaySite

            site = RaySite(plan, self.seats, shares)
        else:
            site = ProcessSite(plan, state.requests[0], len(state.requests))
        return ActorPool(site, starts, options, warn, first)

    def launch_learners(self, pickled_openers: list[bytes]) -> Iterator["ChildWorker | RayWorker"]:
        if not self.seats:
            return map(ChildWorker, pickled_openers)
        from paceline.collectors.ray.worker import RayWorker

        seated = enumerate(pickled_openers, self.options.actors)
        return (RayWorker(opener, self.seats.options(seat)) for seat, opener in seated)

    def own_address(self) -> str:
        """Where other learners can reach this process."""
        if not self.seats:
            return "127.0.0.1"
        import ray

        return str(ray.util.get_node_ip_address())


@contextmanager
def take_places(plan: Plan, options: Options) -> Iterator[Placement]:
    if options.ray_address is None:
        yield Placement(plan, options, None)
        return
    from paceline.collectors.ray.connection import connected
    from paceline.collectors.ray.seats import Seats

    with connected(options.ray_address), closing(Seats(*_needs(options.actors, options))) as seats:
        yield Placement(plan, options, seats)


def count_actors(plan: Plan, options: Options) -> int:
    """The number given or chosen, once it has proved to fit the run and the cluster."""
    given = "actors" in options.model_fields_set
    if options.ray_address is None:
        return _checked(options.actors if given else choose_actors(plan, options), plan, options)
    require("ray", "ray", "ray_address")
    from paceline.collectors.ray.connection import connected
    from paceline.collectors.ray.seats import check_room, free_cpus

    with connected(options.ray_address):
        actors = options.actors if given else choose_cluster_actors(plan, options, free_cpus())
        check_room(*_needs(_checked(actors, plan, options), options))
    return actors


def _checked(actors: int, plan: Plan, options: Options) -> int:
    if actors > options.num_envs:
        raise OptionError(
            f"{actors} actors cannot share {options.num_envs} environments. "
            "Lower actors or raise num_envs."
        )
    if 0 < actors < options.learners:
        raise OptionError(
            f"Each of {options.learners} learners needs an actor of its own, and actors is "
            f"{actors}. Raise it, or set it to 0 for learners that step their own environments."
        )
    if options.ray_address is not None and not actors and options.learners == 1:
        raise OptionError(
            "With actors=0 and one learner, nothing would run on the Ray cluster. "
            "Raise actors, or leave ray_address out."
        )
    if actors:
        pack(plan)
    return actors


def _needs(actors: int, options: Options) -> tuple[list["Needs"], str]:
    """What each seat needs, and whom they are for. A single learner stays in the trainer."""
    learners = options.learners if options.learners > 1 else 0
    gpu = {"GPU": 1} if options.device.startswith("cuda") else {}
    counts = {"actor": actors, "learner": learners}
    whom = " and ".join(f"{n} {role}{'s' * (n > 1)}" for role, n in counts.items() if n)
    return [{"CPU": 1}] * actors + [{"CPU": 1} | gpu] * learners, whom
