"""The actor loop, which is the same in the trainer's process, a child process and a cluster."""

import pickle
import time
import traceback
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from numpy.typing import NDArray

from paceline.acting.config import ActorConfig, ActorStart
from paceline.acting.past_selves import PastSelves
from paceline.acting.players import PlayerRows, UniformSampler
from paceline.acting.policy_actor import PolicyActor
from paceline.acting.sampler import Sampler
from paceline.data.experience import ActorState, Experience
from paceline.data.seeds import Stream, derive_seed, random_states
from paceline.data.sources import decode_versions
from paceline.data.weights import Weights
from paceline.envs import Heartbeat
from paceline.envs.calls import Answer, EnvCall, WatchedCall
from paceline.envs.compiled_batch import CompiledEnvs
from paceline.envs.global_random import GlobalStreams, callers_state_kept
from paceline.envs.rows import no_heartbeat
from paceline.errors import EnvError

# Whole episodes are held in memory, so one that never ends has to be stopped somewhere.
LONGEST_WHOLE_EPISODE = 100_000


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
        """If a policy has an entry in `players`, those players' actions replace its samples."""
        self._config = config
        samplers, players = samplers or config.make_samplers(), dict(players or {})
        for name, spec in config.opponent_specs.items():
            samplers[name], opponents = UniformSampler(spec, None), config.opponents[spec.agents[0]]
            players[name] = PlayerRows(
                opponents, spec, start.copies, config.seed, must_be_legal=True, copy_objects=True
            )
        # The first heartbeat marks the end of start-up, so a compiled task sends it once compiled.
        if not config.task.compiled:
            heartbeat(0)
        specs = config.specs | config.opponent_specs
        with callers_state_kept():
            self.envs = config.task.open(specs, start.copies, heartbeat)
        self.step_envs: Callable[[], int] = self.envs.step  # an evaluation wraps this, to watch
        seed = config.seed_of_env(start.copies.start, start.update, start.attempt)
        self._streams = GlobalStreams(seed)
        self._past = PastSelves(config, self.envs) if config.past_selves else None
        self._policies = {
            name: PolicyActor(config, self.envs, name, sampler, players.get(name), self._past)
            for name, sampler in samplers.items()
        }
        # Whether a whole rollout is one call of the kernel in rollout.py.
        self.frees_the_gil = (
            config.in_one_kernel and isinstance(self.envs, CompiledEnvs) and not players
        )
        try:
            if self.frees_the_gil:
                self._roll_out_in_kernel(0, False)  # loads the kernel
            heartbeat(0)
            with self._global_generators() if start.calls else self._while_playing():
                self._begin(start)
        except BaseException:
            self.close()
            raise

    def collect(self, weights: Mapping[str, Weights], *, deterministic: bool = False) -> Experience:
        """Gather one update's data. A policy that is not in `weights` keeps the weights it has."""
        with self._while_playing():
            return self._collect(weights, bool(deterministic))

    def call(self, call: EnvCall) -> list[Answer] | str:
        """Call a method of every copy of the environment. If that fails, the error is returned as
        text and not raised, so that the actor keeps running."""
        try:
            with self._global_generators():
                answers = self.envs.call(WatchedCall(*call))
            return [Answer(_sendable(value), changed) for value, changed in answers]
        except EnvError as error:
            return str(error)
        except Exception:
            return f"It raised:\n{traceback.format_exc().rstrip()}"

    def reseed_players(self, seed: int, policies: Collection[str]) -> None:
        """Start afresh the random streams from which these policies' actions are chosen."""
        keys = {f"{name}/{part}" for name in policies for part in ("random", "player/random")}
        for key, array in self._arrays().items():
            if key in keys:
                place = zlib.crc32(key.encode())
                states = random_states(derive_seed(seed, Stream.ACTIONS, place), array.size)
                array[...] = states.reshape(array.shape)

    def refuse_endless_episodes(self) -> None:
        """Raise if an open episode is very long, and the user has set no time limit."""
        source = self._config.task.source
        longest = max(policy.buffer.lengths.max() for policy in self._policies.values())
        if longest >= LONGEST_WHOLE_EPISODE and not source.max_episode_steps:
            raise EnvError(
                f"An episode of {source.name} has passed {LONGEST_WHOLE_EPISODE:,} steps, and "
                "whole episodes are needed here. Set max_episode_steps."
            )

    def halt(self) -> None:
        """Stop stepping, so that a `collect` in another thread returns soon. `close` comes next."""
        self.envs.allow([0] * len(self.envs.copies))

    def close(self) -> None:
        with self._while_playing():
            self.envs.close()

    def _while_playing(self) -> AbstractContextManager[None]:
        """Compiled code cannot draw from the global generators, and swapping them is slow."""
        return nullcontext() if isinstance(self.envs, CompiledEnvs) else self._global_generators()

    @contextmanager
    def _global_generators(self) -> Iterator[None]:
        """Swap this actor's state into the global random generators, and restore them on exit."""
        with callers_state_kept(), self._streams:
            yield

    def _collect(self, weights: Mapping[str, Weights], deterministic: bool) -> Experience:
        config, envs, policies = self._config, self.envs, self._policies
        began = time.perf_counter()
        for name, latest in weights.items():
            policies[name].sampler.load(latest)
        if self._past:
            self._past.load(weights)
        for policy in policies.values():
            policy.buffer.begin()
        rounds = config.rounds(weights)
        if self.frees_the_gil:
            steps, env_seconds = self._roll_out_in_kernel(rounds, deterministic), 0.0
        else:
            steps, env_seconds = self._roll_out(rounds, deterministic)

        batches = {name: policy.finish() for name, policy in policies.items()}
        arrays = {key: array.copy() for key, array in self._arrays().items()}
        actions = {name: policy.buffer.actions() for name, policy in policies.items()}
        for name in config.opponent_specs:
            envs.rows[name].infos.finished.clear()
        infos = {name: envs.rows[name].infos.take(envs.notices) for name in config.specs}
        notices, envs.notices = envs.notices, []
        return Experience(
            {name: batches[name] for name in config.specs},
            steps,
            masked=frozenset(name for name in config.specs if envs.rows[name].steps.masked),
            state=ActorState(arrays, envs.open_episodes(actions)),
            env_seconds=env_seconds,
            acting_seconds=time.perf_counter() - began - env_seconds,
            notices=notices,
            infos=infos,
            games=self._past.take_games() if self._past else [],
        )

    def _roll_out(self, rounds: int, deterministic: bool) -> tuple[int, float]:
        """Returns the number of environment steps, and the seconds that the environments took."""
        config, envs, policies, past = self._config, self.envs, self._policies, self._past
        if config.episodes:
            envs.allow([len(range(n, config.episodes, config.num_envs)) for n in envs.copies])
        played, steps, env_seconds = 0, 0, 0.0
        while envs.playing if config.episodes else played < rounds:
            if past:
                past.draw()
            for policy in policies.values():
                policy.act(deterministic)
            stepping = time.perf_counter()
            steps += self.step_envs()
            env_seconds += time.perf_counter() - stepping
            if past:
                past.observe()
            for policy in policies.values():
                policy.observe()
            played += 1
            if config.episodes and played >= LONGEST_WHOLE_EPISODE:
                self.refuse_endless_episodes()
        return steps, env_seconds

    def _roll_out_in_kernel(self, rounds: int, deterministic: bool) -> int:
        (policy,) = self._policies.values()  # a compiled environment has a single agent
        return policy.roll_out(rounds, deterministic)

    def _begin(self, start: ActorStart) -> None:
        """Reset the environments or, given a saved state, replay their open episodes."""
        seeds = [self._config.seed_of_env(n, start.update, start.attempt) for n in start.copies]
        # After a crash, replaying would lead a deterministic environment into the same crash.
        replays = start.state.episodes if start.state and not start.attempt else [None] * len(seeds)
        not_replayed = self.envs.start(seeds, replays, start.calls)
        if start.state is None:
            return
        saved = _with_sources(start.state.arrays)
        for key, array in self._arrays().items():
            array[...] = saved[key]
            if not key.endswith("/random"):
                array[not_replayed] = 0
        if not_replayed and not start.attempt:
            self.envs.notices.append(
                f"The open episodes of {len(not_replayed)} of {len(seeds)} environments could not "
                "be replayed, so they start new episodes and the run will differ from an unbroken "
                f"one. {self.envs.why_anew}"
            )

    def _arrays(self) -> dict[str, NDArray[Any]]:
        """Writable views, each [copy, agent, ...], of the state kept between rollouts."""
        arrays = self._past.state() if self._past else {}
        for name, policy in self._policies.items():
            rows = (len(self.envs.copies), len(policy.sampler.spec.agents))
            for key, array in policy.state().items():
                arrays[f"{name}/{key}"] = array.reshape(*rows, *array.shape[1:])
        return arrays


def _with_sources(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Add the `held_sources` arrays that older checkpoints lack, by decoding `held_versions`."""
    return {
        f"{key.removesuffix('versions')}sources": decode_versions(versions)[1]
        for key, versions in arrays.items()
        if key.endswith("/held_versions")
    } | dict(arrays)


def _sendable(result: Any) -> Any:
    """A pickled copy of `result`, or its `repr` if it cannot be pickled. Actors in the trainer's
    process do this too, so that an answer does not depend on where the actor runs."""
    try:
        return pickle.loads(pickle.dumps(result))
    except Exception:
        return repr(result)
