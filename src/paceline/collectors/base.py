"""The interface that the training loop collects through."""

from typing import Protocol

from paceline.experience import Experience
from paceline.weights import Weights


class Collector(Protocol):
    def request(self, weights: dict[str, Weights]) -> None:
        """Ask for one update's experience, gathered with each policy's weights. Never waits."""

    def receive(self) -> Experience:
        """Wait for the oldest request. Its arrays are good until the next call of `request`."""

    def close(self) -> None: ...
