"""The actor loop: the same in the trainer's process, in another, and on a cluster."""

import time
from dataclasses import dataclass

import numpy as np

from paceline.acting.decider import Decider
from paceline.acting.recorder import Recorder
from paceline.blueprint import Blueprint
from paceline.engines import make_network
from paceline.envs import Pulse, Task
from paceline.errors import EnvError
from paceline.experience import ActorState, Experience
from paceline.rollout import Rollout
from paceline.seeds import Stream, derive_seed
from paceline.weights import Weights

# Whole episodes are held in memory, so one that never ends has to be stopped somewhere.
LONGEST_WHOLE_EPISODE = 100_000


@dataclass(frozen=True)
class Plan:
    """What all the actors of a run do."""

    task: Task
    blueprints: dict[str, Blueprint]
    seed: int
    num_envs: int
    rollout_len: int
    episodes: int | None = None  # whole episodes for each update, in place of `rollout_len` steps
    engine: str = "fused"
    device: str = "cpu"

    @property
    def first_slot(self) -> int:
        """Slot 0 is kept for steps held back from the rollout before (see Recorder)."""
        return int(self.task.many_agents)

    def rollout_shape(self, policy: str, copies: range) -> tuple[Blueprint, int, int]:
        blueprint = self.blueprints[policy]
        return blueprint, self.first_slot + self.rollout_len, len(copies) * len(blueprint.agents)

    def new_rollouts(self, copies: range) -> dict[str, Rollout]:
        return {
            name: Rollout.allocate(*self.rollout_shape(name, copies)) for name in self.blueprints
        }

    def new_deciders(self) -> dict[str, Decider]:
        return {
            name: Decider(blueprint, make_network(blueprint, self.engine, self.device))
            for name, blueprint in self.blueprints.items()
        }

    def warm_deciders(self, weights: dict[str, Weights]) -> dict[str, Decider]:
        """Deciders that have acted once, so that no step has to wait for kernels to load."""
        deciders = self.new_deciders()
        for name, decider in deciders.items():
            decider.load(weights[name])
            blueprint, acting = decider.blueprint, np.ones(1, bool)
            step = (blueprint.new_inputs(1), np.ones((1, blueprint.actions.logits), bool), acting)
            decider.find_fault(*step)
            decider.decide(*step, np.zeros(1, np.uint64))
        return deciders

    def seed_of_env(self, copy: int, update: int = 0, restarts: int = 0) -> int:
        """Consecutive, so that no two copies share one, and small enough for any generator."""
        return derive_seed(self.seed, Stream.ENVIRONMENT, update, restarts) % 2**30 + copy

    def shares(self, actors: int) -> list[range]:
        bounds = [i * self.num_envs // actors for i in range(actors + 1)]
        return [range(*bounds[i : i + 2]) for i in range(actors)]


@dataclass(frozen=True)
class Start:
    """How one actor begins."""

    copies: range  # its share of the environments
    state: ActorState | None = None  # of that share, to carry on from
    # These two set the seeds of new episodes apart from all earlier ones.
    update: int = 0
    restarts: int = 0


class Actor:
    def __init__(
        self,
        plan: Plan,
        start: Start,
        deciders: dict[str, Decider],
        pulse: Pulse = lambda steps: None,
    ) -> None:
        self._plan = plan
        self._notices: list[str] = []
        self.envs = plan.task.open(plan.blueprints, start.copies, pulse)
        self._recorders = {}
        for index, (name, decider) in enumerate(deciders.items()):
            agents = range(len(decider.blueprint.agents))
            places = [(index, copy, agent) for copy in start.copies for agent in agents]
            random = np.array([derive_seed(plan.seed, Stream.ACTIONS, *p) for p in places], "u8")
            self._recorders[name] = Recorder(self.envs, name, decider, random, plan.first_slot > 0)
        try:
            self._begin(start)
        except BaseException:
            self.close()
            raise

    def collect(
        self, weights: dict[str, Weights], into: dict[str, Rollout], *, deterministic: bool = False
    ) -> Experience:
        """Gather one update's data. Whole episodes that outgrow `into` come in new Rollouts."""
        plan, envs, recorders = self._plan, self.envs, self._recorders
        began, env_seconds, steps = time.perf_counter(), 0.0, 0
        for name, recorder in recorders.items():
            recorder.decider.load(weights[name])
            recorder.begin(into[name])
        if plan.episodes:
            envs.allow([len(range(copy, plan.episodes, plan.num_envs)) for copy in envs.copies])

        slot, slots = plan.first_slot, plan.first_slot + plan.rollout_len
        actions = {}
        while envs.playing if plan.episodes else slot < slots:
            if slot == slots:
                slots = self._make_room(slot)
            for name, recorder in recorders.items():
                actions[name] = recorder.act(slot, deterministic)
            stepping = time.perf_counter()
            steps += envs.step(actions)
            env_seconds += time.perf_counter() - stepping
            for recorder in recorders.values():
                recorder.observe(slot)
            slot += 1

        rollouts = {name: [recorder.finish()] for name, recorder in recorders.items()}
        arrays = {key: array.copy() for key, array in self._arrays().items()}
        taken = {name: own.actions[plan.first_slot : slot] for name, (own,) in rollouts.items()}
        notices, self._notices = self._notices, []
        return Experience(
            rollouts,
            steps,
            masked=frozenset(name for name, rows in envs.rows.items() if rows.masked),
            state=ActorState(arrays, envs.open_episodes(taken)),
            env_seconds=env_seconds,
            acting_seconds=time.perf_counter() - began - env_seconds,
            notices=notices,
        )

    def close(self) -> None:
        self.envs.close()

    def _begin(self, start: Start) -> None:
        seeds = [self._plan.seed_of_env(n, start.update, start.restarts) for n in start.copies]
        if start.state is None:
            return self.envs.start(seeds)
        # After a crash, replaying would lead a deterministic environment into the same crash.
        episodes = [None] * len(seeds) if start.restarts else start.state.episodes
        anew = self.envs.replay(episodes, seeds)
        for key, array in self._arrays().items():
            array[...] = start.state.arrays[key]
            if not key.endswith("/random"):
                array[anew] = 0
        if anew and not start.restarts:
            self._notices.append(
                f"The open episodes of {len(anew)} of {len(seeds)} environments could not be "
                "replayed, so they start new episodes and the run will differ from an unbroken "
                "one. Exact resuming needs a deterministic scalar environment."
            )

    def _arrays(self) -> dict[str, np.typing.NDArray[np.generic]]:
        return {
            f"{name}/{key}": array
            for name, recorder in self._recorders.items()
            for key, array in recorder.state().items()
        }

    def _make_room(self, slot: int) -> int:
        longest = max(recorder.state()["lengths"].max() for recorder in self._recorders.values())
        if longest >= LONGEST_WHOLE_EPISODE and not self._plan.task.source.max_episode_steps:
            raise EnvError(
                f"An episode of {self._plan.task.source.name} has passed "
                f"{LONGEST_WHOLE_EPISODE:,} steps, and whole episodes are needed here. "
                "Set max_episode_steps."
            )
        for recorder in self._recorders.values():
            recorder.continue_in(recorder.rollout.doubled(), slot)
        return 2 * slot
