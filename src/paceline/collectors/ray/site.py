"""Actors on a Ray cluster."""

from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import ray

from paceline.acting.actor import Plan, Start
from paceline.collectors.ray.parcels import Parcel
from paceline.collectors.ray.seats import Seats
from paceline.collectors.ray.worker import RayWorker
from paceline.collectors.service import ActorService
from paceline.envs import Pulse
from paceline.experience import Experience
from paceline.weights import Weights

Delivery = tuple[Experience, dict[str, Parcel]]


class RaySite:
    """`shares[n]` is stepped in seat n."""

    def __init__(self, plan: Plan, seats: Seats, shares: list[range]) -> None:
        self._plan = replace(plan, device="cpu")  # an actor's seat has no GPU
        self._seats, self._seat_of = seats, {share: seat for seat, share in enumerate(shares)}
        self._workers: dict[int, RayActorWorker] = {}

    def publish(self, weights: dict[str, Weights]) -> Any:
        """Ray copies it once to each node, and frees it when the last ticket is dropped."""
        return ray.put(weights)

    def launch(self, start: Start) -> "RayActorWorker":
        seat = self._seat_of[start.copies]
        if seat in self._workers:
            self._seats.locate()
        opener = cloudpickle.dumps(partial(ParcelService, self._plan, start))
        self._workers[seat] = RayActorWorker(opener, self._seats.options(seat))
        return self._workers[seat]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.dismiss()
        for worker in self._workers.values():
            worker.stop()


class RayActorWorker(RayWorker):
    def result(self, timeout: float) -> Experience | None:
        delivery: Delivery | None = super().result(timeout)
        if delivery is None:
            return None
        share, parcels = delivery
        return replace(share, rollouts={name: [own.open()] for name, own in parcels.items()})


class ParcelService(ActorService):
    """Answers each version of the weights with one rollout."""

    def __init__(self, plan: Plan, start: Start, pulse: Pulse) -> None:
        super().__init__(plan, start, pulse)
        self._rollouts = plan.new_rollouts(start.copies)

    def answer(self, weights: dict[str, Weights]) -> Delivery:
        share = self.collect(
            {name: own.describe() for name, own in weights.items()}, self._rollouts
        )
        parcels = {name: Parcel.of(rollout) for name, (rollout,) in share.rollouts.items()}
        return replace(share, rollouts={}), parcels
