"""Everything about a run that a checkpoint holds."""

from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.algorithms.base import Learner
from paceline.algorithms.off_policy import ReplayLearner
from paceline.data.experience import ActorState
from paceline.data.weights import Weights
from paceline.envs.calls import EnvCall
from paceline.errors import EnvError, OptionError
from paceline.evaluation.episode_stats import EpisodeStats
from paceline.evaluation.info_stats import InfoStats
from paceline.training.curriculum import Curriculum
from paceline.training.health import Health
from paceline.training.setup import ResolvedRun
from paceline.training.snapshot_pool import SnapshotPool
from paceline.training.steering import Steering


class Checkpointed(Protocol):
    """Something more to store in checkpoints."""

    def describe(self) -> Any: ...

    def restore(self, saved: Any, /) -> None: ...


@dataclass
class Counters:
    """How far a run has come."""

    updates: int = 0
    steps: int = 0
    trimmed: int = 0  # updates whose rows have made way, in a capped log
    events_size: int = 0
    events_checksum: int | None = None
    # Since the last update: the failures to collect, and how often new episodes were called for.
    failures: int = 0
    reseeds: int = 0
    # Seconds, over all the times that the run was resumed.
    elapsed: float = 0.0
    environment: float = 0.0
    acting: float = 0.0
    learning: float = 0.0
    waiting: float = 0.0


class RunState:
    """A run between two updates. Random streams are derived from the seed and the counters, or
    belong to `actors`."""

    def __init__(
        self,
        run: ResolvedRun[Any],
        learners: Mapping[str, Learner],
        depth: int,
        extras: Mapping[str, Checkpointed] | None = None,
    ) -> None:
        self.run, self.learners = run, learners
        # The weights of the `depth` open requests, oldest first. So rollout k is always gathered
        # by version k - depth + 1, however fast the actors are.
        self.requests = deque([self.weights()] * depth, maxlen=depth)
        self.counters = Counters()
        self.episode_stats = EpisodeStats()
        self.info_stats, self.steering = InfoStats(run.options.info_sums), Steering()
        self.curriculum = Curriculum()
        self.masked: set[str] = set()
        self.best: dict[str, Weights] | None = None
        self.best_test_score: float | None = None
        self.actors: ActorState | None = None
        self.task: dict[str, str] = {}  # fingerprints of what the scores were earned on
        self.health = Health(run.options, run.specs)
        self.pool = SnapshotPool(self.requests[0], depth) if run.options.past_selves else None
        self._parts: dict[str, Checkpointed] = {
            "health": self.health,
            **({"snapshots": self.pool} if self.pool else {}),
            "scoreboard": self.episode_stats,
            "infos": self.info_stats,
            "steering": self.steering,
            "curriculum": self.curriculum,
            **(extras or {}),
        }

    def weights(self) -> dict[str, Weights]:
        return {name: learner.weights() for name, learner in self.learners.items()}

    def request(self, number: int) -> dict[str, Weights]:
        """One of the open requests, as actors get it."""
        weights = self.requests[number]
        return self.pool.added_to(weights, number) if self.pool else weights

    def policy_file(self, weights: dict[str, Weights]) -> PolicyFile:
        specs = self.run.specs.items()
        policies = {name: PolicyState(s, weights[name], name in self.masked) for name, s in specs}
        return PolicyFile(policies, self.run.options.max_episode_steps)

    def changes(self) -> dict[str, Any]:
        """The options that `Trainer.set` has changed, with the rates that follow `lr`."""
        changes = self.steering.changes
        if "lr" not in changes:
            return changes
        return dict.fromkeys(self.run.following, changes["lr"]) | changes

    def calls_made(self) -> tuple[EnvCall, ...]:
        """Those that came before the moment of `actors`."""
        return tuple(call for call in self.steering.calls if call.rollout < self.counters.updates)

    def note_failure(self, error: Exception) -> None:
        """Decide whether a resume replays the update that failed.

        A value that was refused would come again. Another exception may have a passing cause, or
        one that the user mends, so it gets one exact replay.
        """
        self.counters.failures += 1
        if isinstance(error, EnvError) or self.counters.failures > 1:
            self.counters.reseeds += 1

    def leave_task(self) -> None:
        """Let go of all that was kept for the old task, but for the networks.

        That includes the open episodes, whose returns would mix two tasks.
        """
        self.episode_stats.clear()
        self.health.forget_returns()
        self.counters.reseeds += 1
        for learner in self.learners.values():
            saved = learner.state()
            for moments in saved["moments"].values():
                moments["foreign"] = True  # so the next batch replaces those that no longer fit
            saved.pop("adaptation", None)  # what PPO had seen of the old task's rewards
            learner.restore(saved)
            if isinstance(learner, ReplayLearner):
                learner.leave_task()
        self.requests.extend([self.weights()] * len(self.requests))
        if self.pool:
            self.pool = self._parts["snapshots"] = SnapshotPool(
                self.requests[0], len(self.requests)
            )

    def follow_curriculum(self, rank_by_returns: bool) -> None:
        """Before an update: let what came before a `call_envs` that changed the task give way."""
        least_slots = self.run.options.learning_starts
        if self.curriculum.advance(self.counters.updates, self.learners, least_slots):
            self.health.forget_returns()
            self.episode_stats.recent, self.episode_stats.best_score = [], None
            if rank_by_returns:
                self.best = None

    def describe(self) -> dict[str, Any]:
        return {
            "blueprints": {name: spec.describe() for name, spec in self.run.specs.items()},
            "learners": {name: learner.state() for name, learner in self.learners.items()},
            "requests": [_describe(weights) for weights in self.requests],
            "counters": asdict(self.counters),
            "masked": sorted(self.masked),
            "max_episode_steps": self.run.options.max_episode_steps,
            "task": self.task,
            "best": self.best and _describe(self.best),
            "best_test_score": self.best_test_score,
            "actors": self.actors and vars(self.actors),
            **{key: part.describe() for key, part in self._parts.items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        specs, stored = self.run.specs, saved["blueprints"]
        if stored.keys() != specs.keys() or not all(specs[n].matches(stored[n]) for n in specs):
            raise OptionError(
                "The environment's spaces, its agents or the model differ from those that this "
                "run was trained with. Resume with the same ones, or train a new run."
            )
        for name, learner in self.learners.items():
            learner.restore(saved["learners"][name])
        requests = [_rebuild(weights) for weights in saved["requests"]]
        self.requests.extend(requests[:1] * len(self.requests) + requests)
        self.counters = Counters(**saved["counters"])
        self.masked = set(saved["masked"])
        self.task = dict(saved.get("task", {}))
        self.best = saved["best"] and _rebuild(saved["best"])
        self.best_test_score = saved.get("best_test_score")
        self.actors = saved["actors"] and ActorState(**saved["actors"])
        for key, part in self._parts.items():
            if key in saved:  # an earlier release may not have had this part
                part.restore(saved[key])


def _describe(weights: dict[str, Weights]) -> dict[str, Any]:
    return {name: own.describe() for name, own in weights.items()}


def _rebuild(description: dict[str, Any]) -> dict[str, Weights]:
    return {name: Weights.rebuild(own) for name, own in description.items()}
