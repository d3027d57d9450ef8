"""A server's real `Releases`, with a simulated learner and traffic, so that trials are cheap.

There are two actions. The rule always takes 0, and a version is just its chance of taking 1.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box, Discrete
from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.data.decisions import CHOICE, RULE_VERSION, Settled, Side
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.data.weights import Scaling, Weights
from paceline.engines.models import with_layers
from paceline.relay.server.options import ServeOptions
from paceline.relay.server.releases.control import Releases
from paceline.relay.server.releases.folder import ReleaseFolder
from paceline.relay.server.releases.served_versions import SideReturns
from paceline.wire import relay_pb2 as pb

SPEC = with_layers(
    ModelSpec(
        ("agent",), ObservationLayout(Box(-99, 99, (2,))), ActionLayout(Discrete(2)), hidden=()
    )
)
Draw = Callable[[np.ndarray, np.random.Generator], np.ndarray]  # a value for each of the actions
_METRICS = np.array([{"error": 0.0}, {"error": 1.0}])


def coin(*chances: float) -> Draw:
    """1 with each action's chance, and otherwise 0."""
    return lambda actions, random: random.random(len(actions)) < np.array(chances)[actions]


@dataclass
class World:
    """What the traffic is like now."""

    rewards: Draw
    error_rates: tuple[float, float] = (0.0, 0.0)  # of each action
    leaning: Callable[[int], float] = lambda _: 0.5  # each version's chance of taking action 1
    features: Draw = lambda actions, random: random.normal(size=(len(actions), 2))


@dataclass
class Counter:
    """A learner of which only the version changes."""

    version: int = 0
    _parameters: np.ndarray = field(default_factory=lambda: np.zeros(SPEC.layers.size, "f4"))

    def weights(self) -> Weights:
        scaling = Scaling(*np.array([[0, 0], [1, 1], [10, 10]], np.float32))
        return Weights(self.version, self._parameters, scaling)

    def state(self) -> dict[str, Any]:
        return {"version": self.version}

    def restore(self, state: dict[str, Any]) -> None:
        self.version = state["version"]


class SimulatedServer:
    """Its learner begins at `version`, and makes a new one for each batch of traffic."""

    def __init__(
        self, folder: Path, world: World, seed: int, version: int = 0, **options: Any
    ) -> None:
        self.world, self.log, self.errors = world, list[str](), list[float]()
        self._random, self.learner = np.random.default_rng(seed), Counter(version)
        self._waiting: deque[Settled] = deque()
        self.releases = Releases(
            self.learner,
            ReleaseFolder(
                folder, SPEC, lambda w: PolicyFile({"agent": PolicyState(SPEC, w, False)}, None)
            ),
            ServeOptions.parse(options).with_service_defaults(),
            *(self.log.append, self.log.append),
            one_step="default_reward" in options,
        )

    @property
    def released(self) -> int:
        return self.releases.served.released_version

    def status(self) -> pb.PolicyStatus:
        return self.releases.status(SideReturns())

    def update(self, versions: int = 1) -> None:
        self.releases.rewind_learner()
        self.learner.version += versions
        self.releases.offer(self.learner.weights())

    def decide(
        self, count: int, batch: int = 500, until: Callable[[Self], bool] = lambda _: False
    ) -> int:
        """Make `count` decisions, each batch of which is settled only after the next has been made.
        Returns how many were made. `errors` gets the true error rate of each batch."""
        for made in range(0, count, batch):
            if until(self):
                return made
            self._waiting.append(self._decisions(batch))
            if len(self._waiting) > 1:
                self.releases.settle(self._waiting.popleft())
                self.update()
        return count

    def play_episodes(self, count: int) -> None:
        """Score `count` episodes, in which the candidate takes action 1 and all others 0."""
        sides = self._random.choice(4, count, p=self.releases.served.shares())
        sides = sides[sides != Side.LATEST]
        totals = self.world.rewards((sides == Side.CANDIDATE) * 1, self._random).astype(float)
        report = pb.ScoreRequest(trial=self.releases.served.canary.trial, plays_rule=True)
        for place, (side, total) in enumerate(zip(sides.tolist(), totals.tolist(), strict=True)):
            flags = {"candidate": side == Side.CANDIDATE, "rule": side == Side.RULE}
            report.scores.add(total=total, age=count - place, **flags)
        self.releases.score(report)
        self.update()

    def _decisions(self, count: int) -> Settled:
        served, world, random = self.releases.served, self.world, self._random
        versions = np.array([*(weights.version for weights in served), RULE_VERSION][:4])
        leanings = np.array([world.leaning(v) if v != RULE_VERSION else 0.0 for v in versions])
        steps, choices = np.zeros(count, SPEC.step_type), np.zeros(count, CHOICE)
        choices["side"] = sides = random.choice(4, count, p=served.shares())
        actions = (random.random(count) < leanings[sides]).astype(int)
        choices["chances"] = np.where(actions[:, None], leanings, 1 - leanings)
        choices["shares"], choices["versions"] = served.shares(), versions
        choices["version"] = versions[sides]
        steps["features"] = world.features(actions, random)
        steps["rewards"] = world.rewards(actions, random)
        self.errors.append(np.interp(leanings @ served.shares(), [0, 1], world.error_rates))
        metrics = _METRICS[coin(*world.error_rates)(actions, random) * 1].tolist()
        return Settled([""] * count, steps, choices, np.ones(count, bool), metrics)
