"""A run's reservation on the cluster, with one place for each actor and learner."""

import time
from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from paceline.distributed.ray.worker import RayWorker
from paceline.errors import OptionError

Needs = dict[str, int]  # the resources of one worker, such as {"CPU": 1}

# Resources that another run has just released take a moment to show as free.
_PATIENCE_SECONDS = 5.0
_RESERVING_SECONDS = 60.0
_FIX = "Ask for fewer actors or learners, add nodes, or wait for other jobs to end."


def free_cpus() -> int:
    return int(ray.available_resources().get("CPU", 0))


def check_room(needs: list[Needs], purpose: str) -> None:
    """Raise an OptionError that says what is missing, unless the cluster has `needs` free."""
    wanted = sum(map(Counter, needs), Counter[str]())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        free, total = ray.available_resources(), ray.cluster_resources()
        short = {name: count for name, count in wanted.items() if free.get(name, 0) < count}
        if not short:
            return
        hopeless = any(total.get(name, 0) < count for name, count in short.items())
        if hopeless or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    shortfalls = "; ".join(
        f"{count} {name}s are needed and the Ray cluster has {free.get(name, 0):g} free of "
        f"{total.get(name, 0):g}, so it lacks {count - free.get(name, 0):g}"
        for name, count in short.items()
    )
    raise OptionError(f"For {purpose}, {shortfalls}. {_FIX}")


class PlacementGroup:
    """The WorkerBackend on Ray. Ray frees the group's resources however the trainer ends.

    A CPU worker runs on the node of its reserved bundle, but does not claim the bundle. So after
    a node is lost, its workers can share the other nodes, and need not wait for free CPUs.
    """

    def __init__(self, needs: list[Needs], purpose: str) -> None:
        check_room(needs, purpose)
        self._needs = needs
        self._group = ray.util.placement_group(needs, strategy="SPREAD")
        try:
            if not self._group.wait(_RESERVING_SECONDS):
                raise OptionError(
                    f"The Ray cluster did not find room for {purpose} in {_RESERVING_SECONDS:g} s. "
                    f"Each needs a whole CPU, on the same node as its GPU if it has one. {_FIX}"
                )
        except BaseException:
            self.close()
            raise

    def launch(self, opener: bytes, place: int) -> RayWorker:
        return RayWorker(opener, self._options(place))

    def share(self, value: Any) -> Any:
        """Put `value` in Ray's object store, which copies it once to each node."""
        return ray.put(value)

    def own_address(self) -> str:
        return str(ray.util.get_node_ip_address())

    def close(self) -> None:
        ray.util.remove_placement_group(self._group)

    def _options(self, place: int) -> dict[str, Any]:
        if gpus := self._needs[place].get("GPU"):
            # Ray assigns a GPU only to a worker that claims its bundle.
            inside = PlacementGroupSchedulingStrategy(self._group, place)
            return {"num_cpus": 1, "num_gpus": gpus, "scheduling_strategy": inside}
        # Look the node up at each launch, since Ray moves the bundles of a lost node.
        node = ray.util.placement_group_table(self._group)["bundles_to_node_id"][place]
        beside = NodeAffinitySchedulingStrategy(node, soft=True) if node else "SPREAD"
        # Ask for one byte of memory: Ray ignores the strategy of an actor that asks for nothing.
        return {"num_cpus": 0, "memory": 1, "scheduling_strategy": beside}
