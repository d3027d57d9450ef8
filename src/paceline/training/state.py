"""Everything about a run that a checkpoint holds."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from paceline.acting.policy_file import PolicyFile, PolicyState
from paceline.algorithms.base import Learner
from paceline.data.experience import ActorState
from paceline.data.seen_episodes import SeenEpisodes
from paceline.data.weights import Weights
from paceline.envs.calls import EnvCall
from paceline.errors import EnvError, OptionError
from paceline.evaluation.episode_stats import EpisodeStats, InfoStats
from paceline.training.health import Health
from paceline.training.options import Options
from paceline.training.setup import ResolvedRun
from paceline.training.snapshot_pool import SnapshotPool, describe_weights, rebuild_weights
from paceline.training.steering import Curriculum, Steering


class Checkpointed(Protocol):
    """An object that checkpoints store: `restore` takes back what `describe` returned."""

    def describe(self) -> Any: ...

    def restore(self, saved: Any, /) -> None: ...


@dataclass
class Counters:
    """How far a run has come."""

    updates: int = 0
    steps: int = 0
    trimmed: int = 0  # the number of oldest rows that were deleted to keep the logs small
    events_size: int = 0  # bytes in TensorBoard's events file
    events_checksum: int | None = None
    # Since the last update: how many rollouts failed, and how often new seeds were called for.
    failures: int = 0
    reseeds: int = 0
    # Seconds spent in all and on each kind of work, added up over every resume.
    elapsed: float = 0.0
    environment: float = 0.0
    acting: float = 0.0
    learning: float = 0.0
    waiting: float = 0.0


class RunState:
    """The state of a run between two updates. The only random state in it is the actors', since
    every other stream is derived from the seed and the counters."""

    def __init__(
        self,
        run: ResolvedRun[Options],
        learners: Mapping[str, Learner],
        extras: Mapping[str, Checkpointed],
    ) -> None:
        self.run, self.learners = run, learners
        # The weights that go out with each open request for a rollout, oldest first. So rollout k
        # is always gathered by version k - max_lag, however fast the actors are. Remote agents
        # never wait for a request, so a server keeps only the latest weights.
        depth = 1 if run.options.remote else run.options.max_lag + 1
        self.requests = deque([self.weights()] * depth, maxlen=depth)
        self.counters = Counters()
        self.episode_stats = EpisodeStats()
        self.info_stats, self.steering = InfoStats(run.options.info_sums), Steering()
        self.curriculum = Curriculum()
        self.masked: set[str] = set()  # the policies that have been given action masks
        self.seen = run.seen
        self.best: dict[str, Weights] | None = None
        self.best_test_score: float | None = None
        self.actors: ActorState | None = None  # their state after the last rollout trained on
        self.task: dict[str, str] = {}  # fingerprints of the options that define the task
        self.health = Health(run.options, run.specs, run.algorithm)
        self.pool = SnapshotPool(self.requests[0], depth) if run.options.past_selves else None
        # The best policy is chosen by training returns, unless the run evaluates or plays against
        # its own snapshots. If no best policy is chosen, the latest counts as the best.
        self.rank_by_returns = run.judge_returns and not (run.evaluator or self.pool)
        self._parts: dict[str, Checkpointed] = {
            "health": self.health,
            **({"snapshots": self.pool} if self.pool else {}),
            "scoreboard": self.episode_stats,
            "infos": self.info_stats,
            "steering": self.steering,
            "curriculum": self.curriculum,
            **extras,
        }

    def weights(self) -> dict[str, Weights]:
        return {name: learner.weights() for name, learner in self.learners.items()}

    def request(self, number: int) -> dict[str, Weights]:
        """The weights for the open request with this index, with any snapshots to play against."""
        weights = self.requests[number]
        return self.pool.added_to(weights, number) if self.pool else weights

    def policy_file(self, weights: dict[str, Weights] | None = None) -> PolicyFile:
        """The latest policies, or those in `weights`, which may be only some of the run's."""
        weights = weights or self.requests[-1]
        policies = {
            name: PolicyState(spec, weights[name], name in self.masked)
            for name, spec in self.run.specs.items()
            if name in weights
        }
        return PolicyFile(policies, self.run.options.max_episode_steps, self.seen)

    def changes(self) -> dict[str, Any]:
        """The options that `Trainer.set` has changed, with the rates that follow `lr`."""
        changes = self.steering.changes
        if "lr" not in changes:
            return changes
        return dict.fromkeys(self.run.lr_followers, changes["lr"]) | changes

    def calls_made(self) -> tuple[EnvCall, ...]:
        """The `call_envs` that the environments had received when `self.actors` was saved."""
        return tuple(call for call in self.steering.calls if call.rollout < self.counters.updates)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """If the block's rollout fails, decide whether a resume replays it or starts new episodes.

        An EnvError, such as for a NaN reward, would only recur in a replay. Any other exception may
        be transient, or the user may fix its cause, so the rollout is replayed exactly, once.
        """
        try:
            yield
        except Exception as error:
            self.counters.failures += 1
            if isinstance(error, EnvError) or self.counters.failures > 1:
                self.counters.reseeds += 1
            raise

    def leave_task(self) -> None:
        """After a resume has changed the task, forget all about the old one except the networks.

        Open episodes are abandoned too, since their returns would mix two tasks.
        """
        self.episode_stats.clear()
        self.health.forget_returns()
        self.counters.reseeds += 1
        for learner in self.learners.values():
            learner.leave_task()
        self.requests.extend([self.weights()] * len(self.requests))
        if self.pool:
            self.pool = self._parts["snapshots"] = SnapshotPool(
                self.requests[0], len(self.requests)
            )

    def follow_curriculum(self) -> None:
        """If a `call_envs` has changed the task, drop the old task's steps and scores."""
        least_slots = self.run.options.learning_starts
        if self.curriculum.advance(self.counters.updates, self.learners, least_slots):
            self.health.forget_returns()
            self.episode_stats.recent, self.episode_stats.best_score = [], None
            if self.rank_by_returns:
                self.best = None

    def describe(self) -> dict[str, Any]:
        return {
            "blueprints": {name: spec.describe() for name, spec in self.run.specs.items()},
            "learners": {name: learner.state() for name, learner in self.learners.items()},
            "requests": [describe_weights(weights) for weights in self.requests],
            "counters": asdict(self.counters),
            "masked": sorted(self.masked),
            "max_episode_steps": self.run.options.max_episode_steps,
            "seen": self.seen and self.seen.describe(),
            "task": self.task,
            "best": self.best and describe_weights(self.best),
            "best_test_score": self.best_test_score,
            "actors": self.actors and vars(self.actors),
            **{key: part.describe() for key, part in self._parts.items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        specs, stored = self.run.specs, saved["blueprints"]
        if stored.keys() != specs.keys() or not all(specs[n].matches(stored[n]) for n in specs):
            raise OptionError(
                "The environment's spaces, its agents or the model differ from those that this "
                "run was trained with. Resume with the same ones, or train a new run. If only "
                "the number of candidates differs, give the new run this one as init_from."
            )
        for name, learner in self.learners.items():
            learner.restore(saved["learners"][name])
        requests = [rebuild_weights(weights) for weights in saved["requests"]]
        # If max_lag has been raised since, the extra requests get the oldest weights.
        self.requests.extend(requests[:1] * len(self.requests) + requests)
        self.counters = Counters(**saved["counters"])
        self.masked = set(saved["masked"])
        self.seen = SeenEpisodes.rebuild(saved.get("seen"))
        self.task = dict(saved.get("task", {}))
        self.best = saved["best"] and rebuild_weights(saved["best"])
        self.best_test_score = saved.get("best_test_score")
        self.actors = saved["actors"] and ActorState(**saved["actors"])
        for key, part in self._parts.items():
            if key in saved:  # an earlier release may not have had this part
                part.restore(saved[key])
