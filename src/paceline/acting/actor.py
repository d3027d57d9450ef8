"""The actor loop: the same in the trainer's process, in another, and on a cluster."""

import itertools
import pickle
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from paceline.acting.players import PlayerRows
from paceline.acting.rollout import roll_out
from paceline.acting.sampler import Sampler
from paceline.data.experience import ActorState, Experience
from paceline.data.model_spec import ModelSpec
from paceline.data.rollout_buffer import RolloutBuffer
from paceline.data.sample_batch import SampleBatch
from paceline.data.seeds import Stream, derive_seed
from paceline.data.steps import NONE, UnusableStepError
from paceline.data.weights import Weights
from paceline.engines import make_network
from paceline.envs import Envs, Heartbeat, Task
from paceline.envs.calls import EnvCall
from paceline.envs.compiled.batch import CompiledEnvs
from paceline.envs.global_random import GlobalStreams, callers_state_kept
from paceline.envs.rows import no_heartbeat
from paceline.errors import EnvError

# Whole episodes are held in memory, so one that never ends has to be stopped somewhere.
LONGEST_WHOLE_EPISODE = 100_000


@dataclass(frozen=True)
class ActorConfig:
    """What all the actors of a run do."""

    task: Task
    specs: dict[str, ModelSpec]
    seed: int
    num_envs: int
    rollout_len: int
    episodes: int | None = None  # whole episodes for each update, in place of `rollout_len` steps
    engine: str = "fused"
    device: str = "cpu"
    evaluation: bool = False  # whose seeds are none of training's

    @property
    def in_one_kernel(self) -> bool:
        """Whether `roll_out` can collect its rollouts."""
        plain = all(spec.model == "mlp" for spec in self.specs.values()) and not self.episodes
        return self.task.compiled and self.engine == "fused" and plain

    def make_samplers(self) -> dict[str, Sampler]:
        """With their kernels loaded, and no weights yet."""
        samplers = {}
        for name, spec in self.specs.items():
            samplers[name] = Sampler(spec, make_network(spec, self.engine, self.device))
            samplers[name].warm_up()
        return samplers

    def seed_of_env(self, copy: int, update: int = 0, restarts: int = 0) -> int:
        """Consecutive, so that no two copies share one, and small enough for any generator."""
        if self.evaluation:
            return 3 * 2**29 + derive_seed(self.seed, Stream.EVALUATION) % 2**28 + copy
        return derive_seed(self.seed, Stream.ENVIRONMENT, update, restarts) % 2**30 + copy


@dataclass(frozen=True)
class ActorStart:
    """How the stepping of some environments begins."""

    copies: range  # their numbers
    state: ActorState | None = None  # to carry on from
    # These three set the seeds of new episodes apart from all earlier ones.
    update: int = 0
    restarts: int = 0  # of the actor's process, since the run was last resumed
    reseeds: int = 0  # resumes of this update that were told not to replay
    calls: tuple[EnvCall, ...] = ()  # all that the environments have had

    @property
    def attempt(self) -> int:
        """A number for each pair of `restarts` and `reseeds`. Only attempt 0 replays episodes."""
        return self.restarts + (self.reseeds << 32)

    def split(self, actors: int) -> list["ActorStart"]:
        bounds = (i * len(self.copies) // actors for i in range(actors + 1))
        shares = itertools.starmap(slice, itertools.pairwise(bounds))
        return [
            replace(self, copies=self.copies[share], state=self.state and self.state.select(share))
            for share in shares
        ]


class Actor:
    """Steps some environments with the weights that it is given, and returns the experience."""

    def __init__(
        self,
        config: ActorConfig,
        start: ActorStart,
        heartbeat: Heartbeat = no_heartbeat,
        samplers: dict[str, Sampler] | None = None,
        players: Mapping[str, PlayerRows] | None = None,
    ) -> None:
        """A policy's entry in `players` has the last word on its actions."""
        self._config = config
        samplers = samplers or config.make_samplers()
        if not config.task.compiled:  # compiling counts as starting
            heartbeat(0)
        with callers_state_kept():
            self.envs = config.task.open(config.specs, start.copies, heartbeat)
        seed = config.seed_of_env(start.copies.start, start.update, start.attempt)
        self._streams = GlobalStreams(seed)
        self._policies = {
            n: _PolicyActor(config, self.envs, n, s, (players or {}).get(n))
            for n, s in samplers.items()
        }
        self.frees_the_gil = (
            config.in_one_kernel and isinstance(self.envs, CompiledEnvs) and not players
        )
        try:
            for policy in self._policies.values() if self.frees_the_gil else ():
                policy.roll_out(0, False)  # loads the kernel
            heartbeat(0)
            with self._own_streams():
                self._begin(start)
        except BaseException:
            self.close()
            raise

    def collect(self, weights: Mapping[str, Weights], *, deterministic: bool = False) -> Experience:
        """Gather one update's data, after loading the `weights` of the policies that they name."""
        if isinstance(self.envs, CompiledEnvs):  # which cannot draw from global generators
            return self._collect(weights, bool(deterministic))
        with self._own_streams():
            return self._collect(weights, bool(deterministic))

    def call(self, call: EnvCall) -> list[Any] | str:
        """What each copy returns, or else what went wrong, which leaves the actor running."""
        try:
            with self._own_streams():
                return [_sendable(result) for result in self.envs.call(call)]
        except EnvError as error:
            return str(error)
        except Exception:
            return f"It raised:\n{traceback.format_exc().rstrip()}"

    def halt(self) -> None:
        """From another thread, before `close`: step no more, so that `collect` returns soon."""
        self.envs.allow([0] * len(self.envs.copies))

    def close(self) -> None:
        with self._own_streams():
            self.envs.close()

    @contextmanager
    def _own_streams(self) -> Iterator[None]:
        with callers_state_kept(), self._streams:
            yield

    def _collect(self, weights: Mapping[str, Weights], deterministic: bool) -> Experience:
        config, envs, policies = self._config, self.envs, self._policies
        began, env_seconds, steps = time.perf_counter(), 0.0, 0
        for name, own in weights.items():
            policies[name].sampler.load(own)
        for policy in policies.values():
            policy.buffer.begin()
        if config.episodes:
            envs.allow([len(range(n, config.episodes, config.num_envs)) for n in envs.copies])

        rounds = 0
        for policy in policies.values() if self.frees_the_gil else ():
            rounds, steps = config.rollout_len, policy.roll_out(config.rollout_len, deterministic)
        while envs.playing if config.episodes else rounds < config.rollout_len:
            for policy in policies.values():
                policy.act(deterministic)
            stepping = time.perf_counter()
            steps += envs.step()
            env_seconds += time.perf_counter() - stepping
            for policy in policies.values():
                policy.observe()
            rounds += 1
            if config.episodes and rounds >= LONGEST_WHOLE_EPISODE:
                self._refuse_endless_episodes()

        batches = {name: policy.finish() for name, policy in policies.items()}
        arrays = {key: array.copy() for key, array in self._arrays().items()}
        taken = {name: policy.buffer.actions() for name, policy in policies.items()}
        infos = {name: rows.infos.take(envs.notices) for name, rows in envs.rows.items()}
        notices, envs.notices = envs.notices, []
        return Experience(
            batches,
            steps,
            masked=frozenset(name for name, rows in envs.rows.items() if rows.steps.masked),
            state=ActorState(arrays, envs.open_episodes(taken)),
            env_seconds=env_seconds,
            acting_seconds=time.perf_counter() - began - env_seconds,
            notices=notices,
            infos=infos,
        )

    def _begin(self, start: ActorStart) -> None:
        seeds = [self._config.seed_of_env(n, start.update, start.attempt) for n in start.copies]
        # After a crash, replaying would lead a deterministic environment into the same crash.
        episodes = (
            start.state.episodes if start.state and not start.attempt else [None] * len(seeds)
        )
        anew = self.envs.start(seeds, episodes, start.calls)
        if start.state is None:
            return
        for key, array in self._arrays().items():
            array[...] = start.state.arrays[key]
            if not key.endswith("/random"):
                array[anew] = 0
        if anew and not start.attempt:
            self.envs.notices.append(
                f"The open episodes of {len(anew)} of {len(seeds)} environments could not be "
                "replayed, so they start new episodes and the run will differ from an unbroken "
                f"one. {self.envs.why_anew}"
            )

    def _arrays(self) -> dict[str, NDArray[Any]]:
        """Views of all that lasts from one rollout to the next, as [environment, agent, ...]."""
        return {
            f"{name}/{key}": array.reshape(len(self.envs.copies), agents, *array.shape[1:])
            for name, policy in self._policies.items()
            for agents in [len(policy.sampler.spec.agents)]
            for key, array in policy.state().items()
        }

    def _refuse_endless_episodes(self) -> None:
        source = self._config.task.source
        longest = max(policy.buffer.lengths.max() for policy in self._policies.values())
        if longest >= LONGEST_WHOLE_EPISODE and not source.max_episode_steps:
            raise EnvError(
                f"An episode of {source.name} has passed {LONGEST_WHOLE_EPISODE:,} steps, and "
                "whole episodes are needed here. Set max_episode_steps."
            )


def _sendable(result: Any) -> Any:
    """A copy that could cross between processes, wherever the actor runs; or else its `repr`."""
    try:
        return pickle.loads(pickle.dumps(result))
    except Exception:
        return repr(result)


class _PolicyActor:
    """An actor's work for one policy: sampling its rows, and recording them in its buffer."""

    def __init__(
        self,
        config: ActorConfig,
        envs: Envs,
        name: str,
        sampler: Sampler,
        player: PlayerRows | None,
    ) -> None:
        self._name, self._player = name, player
        self.sampler, self._envs, self._rows = sampler, envs, envs.rows[name]
        rows, spec = self._rows, sampler.spec
        self.buffer = RolloutBuffer(spec, config.rollout_len, len(rows.acting))
        places = itertools.product(
            [list(config.specs).index(name)], envs.copies, range(len(spec.agents))
        )
        seeds = [derive_seed(config.seed, Stream.ACTIONS, *place) for place in places]
        self._random = np.array(seeds, np.uint64)
        self._holds_back = config.task.kind.many_agents
        self._outcomes = (rows.rewards, rows.terminated, rows.truncated)
        self._rnn_state = rows.steps.inputs.rnn_state

    def act(self, deterministic: bool) -> None:
        steps, acting = self._rows.steps, self._rows.acting
        try:
            rnn_state = self.sampler.sample(steps, acting, self._random, deterministic)
        except UnusableStepError as error:
            raise self._placed(error.row, self.buffer.lengths[error.row], error) from None
        if self._player:
            executed = self._player.label(self._envs, self._name, self.buffer.lengths)
            self.buffer.add(steps, acting)
            steps.actions[:] = executed
        else:
            self.buffer.add(steps, acting)
        if rnn_state is not None:
            self._rnn_state[acting] = rnn_state[acting]

    def observe(self) -> None:
        rows, buffer = self._rows, self.buffer
        if self._rnn_state.size:
            rows.finals.inputs.rnn_state[:] = self._rnn_state
            self._rnn_state[rows.terminated | rows.truncated] = 0
        self._settle(*buffer.add_outcomes(self._outcomes))

    def roll_out(self, rounds: int, deterministic: bool) -> int:
        """`act`, step and `observe` so many times, in one kernel. Returns the number of steps."""
        envs, sampler = cast(CompiledEnvs, self._envs), self.sampler
        settings = (self._random, deterministic, sampler.version, self._rows.steps.largest)
        slot, *last = envs.run(
            roll_out, rounds, self.buffer.tables, *settings, *sampler.for_kernel()
        )
        self.buffer.skip_to(slot)
        self._settle(*last)  # or else `finish` raises, if the kernel has stopped early
        return envs.count(slot * len(envs.copies))

    def _settle(self, truncations: int, faulty: int) -> None:
        rows, buffer = self._rows, self.buffer
        if faulty != NONE:
            reason = f"The reward is {rows.rewards[faulty]}. Every reward must be finite."
            raise self._placed(faulty, buffer.lengths[faulty], reason)
        if truncations:
            try:
                buffer.add_finals(rows.finals)
            except UnusableStepError as error:
                raise self._placed(error.row, buffer.last_length(error.row), error) from None

    def finish(self) -> SampleBatch:
        steps, acting = self._rows.steps, self._rows.acting
        try:
            steps.check(acting)  # trajectories that the rollout cuts bootstrap from these
        except UnusableStepError as error:
            raise self._placed(error.row, self.buffer.lengths[error.row], error) from None
        return self.buffer.finish(steps, acting)

    def state(self) -> dict[str, NDArray[Any]]:
        """Views by row, under the names that checkpoints use."""
        arrays: dict[str, NDArray[Any]] = {
            "random": self._random,
            "returns": self.buffer.returns,
            "lengths": self.buffer.lengths,
            "memory": self._rnn_state,
        }
        held = self.buffer.held() if self._holds_back else {}
        return arrays | {f"held_{n.replace('rnn_state', 'memory')}": a for n, a in held.items()}

    def _placed(self, row: int, step: int, reason: object) -> EnvError:
        agents = self.sampler.spec.agents
        copy, agent = divmod(row, len(agents))
        place = f"{self._envs.place(copy)}, agent {agents[agent]!r}"
        return EnvError(f"{place}, step {step} of its episode: {reason}")
