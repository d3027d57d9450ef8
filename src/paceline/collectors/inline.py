"""One actor, in the trainer's own process."""

from collections import deque

from paceline.acting.actor import Actor, Plan, Start
from paceline.envs import Pulse
from paceline.experience import Experience
from paceline.weights import Weights


class InlineCollector:
    """Nothing overlaps here, but requests keep their weights, so lag gives the same results."""

    def __init__(self, plan: Plan, start: Start, pulse: Pulse = lambda steps: None) -> None:
        self._actor = Actor(plan, start, plan.new_deciders(), pulse)
        self._rollouts = plan.new_rollouts(start.copies)
        self._requests: deque[dict[str, Weights]] = deque()

    def request(self, weights: dict[str, Weights]) -> None:
        self._requests.append(weights)

    def receive(self) -> Experience:
        return self._actor.collect(self._requests.popleft(), self._rollouts)

    def close(self) -> None:
        self._actor.close()
