"""Actor processes on this machine, which share memory with the trainer."""

from collections import deque
from dataclasses import replace
from functools import partial

import cloudpickle

from paceline.acting.actor import Plan, Start
from paceline.collectors.child import ChildWorker
from paceline.collectors.service import ActorService
from paceline.collectors.shared_memory import SharedSlots, layout_of
from paceline.envs import Pulse
from paceline.errors import OptionError
from paceline.experience import Experience
from paceline.rollout import Rollout
from paceline.weights import Weights


def pack(orders: object) -> bytes:
    """Lambdas, and classes from a script or notebook, travel by value."""
    try:
        return bytes(cloudpickle.dumps(orders))
    except Exception as error:
        raise OptionError(
            f"The environment or model cannot be sent to an actor process: {error}. Create such "
            "objects inside the factory, name the factory as module:name, or set actors=0."
        ) from None


class ProcessSite:
    """Request k uses slot k of a ring, for its weights and its rollouts. The ring is as long as
    the requests that can be open at once, so no slot is written while it is read."""

    def __init__(self, plan: Plan, weights: dict[str, Weights], slots: int) -> None:
        plan.warm_deciders(weights)  # compile here, once, and not in every actor
        self._plan, self._slots, self._requests = plan, slots, 0
        layouts = {name: layout_of(w.describe()) for name, w in weights.items()}
        self._weights = SharedSlots(layouts, slots)
        self._published = self._weights.views()
        self._workers: list[ProcessWorker] = []

    def publish(self, weights: dict[str, Weights]) -> int:
        slot = self._requests % self._slots
        self._requests += 1
        for policy, arrays in self._published[slot].items():
            for name, value in weights[policy].describe().items():
                arrays[name][...] = value
        return slot

    def launch(self, start: Start) -> "ProcessWorker":
        self._workers.append(ProcessWorker(self._plan, start, self._weights, self._slots))
        return self._workers[-1]

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.stop()


class ProcessWorker(ChildWorker):
    """The trainer's end. A ticket is the number of a slot."""

    def __init__(self, plan: Plan, start: Start, weights: SharedSlots, slots: int) -> None:
        shapes = {name: plan.rollout_shape(name, start.copies) for name in plan.blueprints}
        rollouts = SharedSlots({name: Rollout.layout(*s) for name, s in shapes.items()}, slots)
        self._rollouts = _rollouts_in(rollouts)
        self._open_slots: deque[int] = deque()
        super().__init__(pack(partial(_SlotService, plan, start)), weights, rollouts)

    def submit(self, ticket: int) -> None:
        self._open_slots.append(ticket)
        super().submit(ticket)

    def result(self, timeout: float) -> Experience | None:
        share: Experience | None = super().result(timeout)
        if share is None:
            return None
        shared = {name: [own] for name, own in self._rollouts[self._open_slots.popleft()].items()}
        return replace(share, rollouts=shared | share.rollouts)

    def stop(self) -> None:
        self.dismiss()
        super().stop()
        self._rollouts.clear()


class _SlotService(ActorService):
    """The actor's end."""

    def __init__(
        self, plan: Plan, start: Start, pulse: Pulse, weights: SharedSlots, rollouts: SharedSlots
    ) -> None:
        super().__init__(plan, start, pulse)
        self._published, self._rollouts = weights.views(), _rollouts_in(rollouts)

    def answer(self, slot: int) -> Experience:
        into = self._rollouts[slot]
        share = self.collect(self._published[slot], into)
        # Only whole episodes that outgrew their slot travel through the pipe.
        outgrown = {name: own for name, own in share.rollouts.items() if own[0] is not into[name]}
        return replace(share, rollouts=outgrown)


def _rollouts_in(memory: SharedSlots) -> list[dict[str, Rollout]]:
    return [{name: Rollout.from_arrays(a) for name, a in slot.items()} for slot in memory.views()]
