"""The actor loop: the same in the trainer's process, in another, and on a cluster."""

import pickle
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from paceline.acting.config import ActorConfig, ActorStart
from paceline.acting.past_selves import PastSelves
from paceline.acting.players import PlayerRows, UniformSampler
from paceline.acting.policy_actor import PolicyActor
from paceline.acting.sampler import Sampler
from paceline.data.experience import ActorState, Experience
from paceline.data.weights import Weights
from paceline.envs import Heartbeat
from paceline.envs.answers import Answer, WatchedCall
from paceline.envs.calls import EnvCall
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
        """A policy's entry in `players` has the last word on its actions."""
        self._config = config
        samplers, players = samplers or config.make_samplers(), dict(players or {})
        for name, spec in config.opponent_specs.items():
            samplers[name], drawn_from = (
                UniformSampler(spec, None),
                config.opponents[spec.agents[0]],
            )
            players[name] = PlayerRows(
                drawn_from, spec, start.copies, config.seed, must_be_legal=True, copy_objects=True
            )
        if not config.task.compiled:  # compiling counts as starting
            heartbeat(0)
        with callers_state_kept():
            self.envs = config.task.open(
                config.specs | config.opponent_specs, start.copies, heartbeat
            )
        seed = config.seed_of_env(start.copies.start, start.update, start.attempt)
        self._streams = GlobalStreams(seed)
        self._past = past = None
        if config.past_selves:
            seats = {name: len(spec.agents) for name, spec in config.specs.items()}
            self._past = past = PastSelves(
                self.envs, config.make_samplers, seats, config.past_selves, config.seed
            )
        self._policies = {
            n: PolicyActor(
                config, self.envs, n, s, players.get(n), past if n in config.specs else None
            )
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
        """Each copy's Answer, or else what went wrong, which leaves the actor running."""
        try:
            with self._own_streams():
                answers = self.envs.call(WatchedCall(*call))
            return [Answer(_sendable(value), changed) for value, changed in answers]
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
        if past := self._past:
            past.load(weights)
        for policy in policies.values():
            policy.buffer.begin()
        if config.episodes:
            envs.allow([len(range(n, config.episodes, config.num_envs)) for n in envs.copies])

        rounds = 0
        for policy in policies.values() if self.frees_the_gil else ():
            rounds, steps = config.rollout_len, policy.roll_out(config.rollout_len, deterministic)
        while envs.playing if config.episodes else rounds < config.rollout_len:
            if past:
                past.draw()
            for policy in policies.values():
                policy.act(deterministic)
            stepping = time.perf_counter()
            steps += envs.step()
            env_seconds += time.perf_counter() - stepping
            if past:
                past.observe()
            for policy in policies.values():
                policy.observe()
            rounds += 1
            if config.episodes and rounds >= LONGEST_WHOLE_EPISODE:
                self._refuse_endless_episodes()

        batches = {name: policy.finish() for name, policy in policies.items()}
        arrays = {key: array.copy() for key, array in self._arrays().items()}
        taken = {name: policy.buffer.actions() for name, policy in policies.items()}
        for name in config.opponent_specs:
            envs.rows[name].infos.finished.clear()
        infos = {name: envs.rows[name].infos.take(envs.notices) for name in config.specs}
        notices, envs.notices = envs.notices, []
        return Experience(
            {name: batches[name] for name in config.specs},
            steps,
            masked=frozenset(name for name in config.specs if envs.rows[name].steps.masked),
            state=ActorState(arrays, envs.open_episodes(taken)),
            env_seconds=env_seconds,
            acting_seconds=time.perf_counter() - began - env_seconds,
            notices=notices,
            infos=infos,
            games=past.take_games() if past else [],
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
        return (self._past.state() if self._past else {}) | {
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
