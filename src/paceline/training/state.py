"""Everything about a run that a checkpoint holds."""

from collections import deque
from dataclasses import asdict, dataclass
from typing import Any

from paceline.acting.policy_file import Member, PolicyFile
from paceline.blueprint import Blueprint
from paceline.config import Options
from paceline.engines import make_engine
from paceline.errors import OptionError
from paceline.experience import ActorState, Experience
from paceline.learning.algorithms import Algorithm
from paceline.learning.learner import Learner
from paceline.rollout import Steps
from paceline.runs.progress import Row
from paceline.seeds import Stream, derive_seed
from paceline.training.scoreboard import Lesson, Scoreboard
from paceline.weights import Weights


@dataclass
class Counters:
    updates: int = 0
    steps: int = 0
    events_size: int = 0
    # Seconds, over all of the run's sittings.
    elapsed: float = 0.0
    environment: float = 0.0
    acting: float = 0.0
    learning: float = 0.0
    waiting: float = 0.0


class RunState:
    """Random streams are derived from the seed and the counters, or belong to `actors`."""

    def __init__(
        self, blueprints: dict[str, Blueprint], algorithm: Algorithm, options: Options, depth: int
    ) -> None:
        self.blueprints, self.algorithm, self.options = blueprints, algorithm, options
        self.learners = {
            name: self._new_learner(blueprint, derive_seed(options.seed, Stream.WEIGHTS, index))
            for index, (name, blueprint) in enumerate(blueprints.items())
        }
        # The weights of the `depth` open requests, oldest first. So rollout k is always gathered
        # by version k - depth + 1, however fast the actors are.
        self.requests = deque([self.weights()] * depth, maxlen=depth)
        self.counters = Counters()
        self.scoreboard = Scoreboard()
        self.masked: set[str] = set()
        self.best: dict[str, Weights] | None = None
        self.actors: ActorState | None = None

    def learn(self, experience: Experience) -> dict[str, Lesson]:
        """Update each policy that has rollouts."""
        progress, lessons = self.counters.steps / self.options.steps, {}
        for name, rollouts in experience.rollouts.items():
            if rollouts:
                steps = Steps.gather(rollouts)
                figures = self.learners[name].update(steps, progress)
                episodes = (steps.episode_returns, steps.episode_lengths)
                lessons[name] = Lesson(len(steps), figures, *episodes)
        return lessons

    def after_update(self, row: Row) -> None:
        self.algorithm.after_update(dict(row))

    def weights(self) -> dict[str, Weights]:
        return {name: learner.weights() for name, learner in self.learners.items()}

    def policy_file(self, weights: dict[str, Weights]) -> PolicyFile:
        members = {n: Member(b, weights[n], n in self.masked) for n, b in self.blueprints.items()}
        return PolicyFile(members, self.options.max_episode_steps)

    def describe(self) -> dict[str, Any]:
        return {
            "blueprints": self._describe_blueprints(),
            "learners": {name: learner.state() for name, learner in self.learners.items()},
            "requests": [_describe(weights) for weights in self.requests],
            "counters": asdict(self.counters),
            "scoreboard": asdict(self.scoreboard),
            "masked": sorted(self.masked),
            "best": self.best and _describe(self.best),
            "actors": self.actors and vars(self.actors),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["blueprints"] != self._describe_blueprints():
            raise OptionError(
                "The environment's spaces, its agents or the model differ from those that this "
                "run was trained with. Resume with the same ones, or train a new run."
            )
        for name, learner in self.learners.items():
            learner.restore(saved["learners"][name])
        requests = [_rebuild(weights) for weights in saved["requests"]]
        self.requests.extend(requests[:1] * len(self.requests) + requests)
        self.counters = Counters(**saved["counters"])
        self.scoreboard = Scoreboard(**saved["scoreboard"])
        self.masked = set(saved["masked"])
        self.best = saved["best"] and _rebuild(saved["best"])
        self.actors = saved["actors"] and ActorState(**saved["actors"])

    def close(self) -> None:
        for learner in self.learners.values():
            learner.close()

    def _new_learner(self, blueprint: Blueprint, seed: int) -> Learner:
        engine = make_engine(blueprint, self.options, self.algorithm, seed)
        return Learner(blueprint, self.algorithm, self.options, engine, seed)

    def _describe_blueprints(self) -> dict[str, Any]:
        return {name: blueprint.describe() for name, blueprint in self.blueprints.items()}


def _describe(weights: dict[str, Weights]) -> dict[str, Any]:
    return {name: own.describe() for name, own in weights.items()}


def _rebuild(description: dict[str, Any]) -> dict[str, Weights]:
    return {name: Weights.rebuild(own) for name, own in description.items()}
