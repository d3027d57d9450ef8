"""Playing whole episodes, with the same Actor that collects experience in training."""

import math
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.acting.players import (
    OpenPlayer,
    Opponents,
    PlayerRows,
    UniformSampler,
    spec_for_players,
)
from paceline.acting.policy import MISSING_MASK
from paceline.acting.policy_file import PolicyFile
from paceline.acting.sampler import Sampler
from paceline.acting.video import Video
from paceline.data.experience import EpisodeInfo
from paceline.data.sample_batch import Ending
from paceline.data.seeds import Stream, derive_seed
from paceline.data.steps import Records, StepTable
from paceline.engines.base import Floats
from paceline.envs import Envs, Task
from paceline.envs.global_random import GlobalStreams, drop_spare_normal
from paceline.evaluation.kept_steps import StepKeeper
from paceline.evaluation.result import PlayedEpisode
from paceline.runs.step_sample import StepSample

_FIRST_SLOTS = 256  # steps in the actor's buffer, which doubles whenever an episode needs more
# One call of the rollout kernel makes at most this many steps, and records at most this many bytes.
_KERNEL_STEPS, _KERNEL_BYTES = 2048, 1 << 22
# Swapping a global generator is slow, except for NumPy's. So the others are no longer swapped if a
# player has not drawn from them in this many steps.
_WATCHED_STEPS = 500


@dataclass(frozen=True)
class Contestant:
    """A player that is being measured, and what to record of its play."""

    player: OpenPlayer
    deterministic: bool = True
    must_be_legal: bool = False  # whether an action that the mask forbids is an error
    keeper: StepKeeper | None = None
    video: Video | None = None
    sample: StepSample | None = None

    def play(
        self,
        task: Task,
        matchups: Sequence[Opponents],
        episodes: int,
        fewest: int = 0,
        enough_steps: float = math.inf,
    ) -> list[list[PlayedEpisode]]:
        """Divide the episodes among the matchups, and return those of each matchup.

        Play ends early once there are `fewest` episodes that have `enough_steps` in all.
        """
        by_matchup, shares = [], len(matchups)
        for number, opponents in enumerate(matchups[:episodes]):
            count, steps = len(range(number, episodes, shares)), 0
            played: list[PlayedEpisode] = []
            # The confidence interval needs independent episodes, so each matchup has its own seed.
            with closing(_Match(self, opponents, task, task.seed + number)) as match:
                for games in match.rounds(count):
                    played += games
                    steps += sum(game.length for game in games)
                    if shares * len(played) >= fewest and shares * steps >= enough_steps:
                        break
                if match.lacks_masks:
                    warnings.warn(MISSING_MASK, stacklevel=5)
            by_matchup.append(played[:count])
        return by_matchup


class _Match:
    """A contestant and its opponents in an open environment. In a round, each copy of the
    environment plays one episode. The luck of the environment and the opponents starts afresh with
    each round, so that what a contestant meets in it does not depend on what it did before."""

    def __init__(self, contestant: Contestant, opponents: Opponents, task: Task, seed: int) -> None:
        self._contestant, self._seed, self._rounds = contestant, seed, 0
        self._copies = copies = task.fixed_copies or 1
        # The actor treats each agent as a separate policy, so that each can have its own player.
        by_agent = {agent: opponents.get(agent, [contestant.player]) for agent in task.spaces}
        self._seats = [agent for agent in by_agent if agent not in opponents] or list(by_agent)
        policies = {
            agent: first.fitted(agent, *task.spaces[agent], task.source.name)
            for agent, (first, *_) in by_agent.items()
            if isinstance(first, PolicyFile)
        }
        self._expect_masks = {agent for agent, policy in policies.items() if policy.masked}
        self._generators: dict[str, np.random.Generator] = {}  # of the agents that play at random
        samplers: dict[str, Sampler] = {}
        player_rows: dict[str, _SeparateRows] = {}
        for agent, players in by_agent.items():
            spaces, alone = task.spaces[agent], players[0] if len(players) == 1 else None
            if isinstance(alone, PolicyFile):
                spec = replace(policies[agent].spec, agents=(agent,))
                samplers[agent] = replace(policies[agent], spec=spec).make_sampler()
                continue
            spec = spec_for_players(agent, *spaces)
            if isinstance(alone, str):
                self._generators[agent] = np.random.default_rng(self._seed_of(agent))
            else:
                sharing = [any(a is b for a in players for b in seat) for seat in by_agent.values()]
                player_rows[agent] = _SeparateRows(
                    players,
                    spec,
                    range(copies),
                    seed,
                    agents=sum(sharing),
                    deterministic=contestant.deterministic,
                    must_be_legal=agent in opponents or contestant.must_be_legal,
                    copy_objects=agent in opponents,
                )
                player_rows[agent].streams = GlobalStreams(self._seed_of(agent))
            samplers[agent] = UniformSampler(spec, self._generators.get(agent))
        self._opponent_rows = {a: rows for a, rows in player_rows.items() if a in opponents}
        specs = {agent: sampler.spec for agent, sampler in samplers.items()}
        config = ActorConfig(task, specs, seed, copies, _FIRST_SLOTS, copies, evaluation=True)
        is_watched = contestant.keeper or contestant.video  # these need Python at every step
        if task.compiled and not (is_watched or player_rows or self._generators):
            (spec,) = specs.values()
            steps = min(_KERNEL_STEPS, _KERNEL_BYTES // spec.step_type.itemsize + 1)
            if (by_steps := replace(config, rollout_len=steps, episodes=None)).in_one_kernel:
                config = by_steps
        self._config, self._opponents = config, list(opponents)
        start = ActorStart(range(copies))
        self._actor = Actor(config, start, samplers=samplers, players=player_rows)
        self._actor.step_envs = self._step
        self._openings: list[int] = []
        # A compiled environment has no chance but `rng`, so its openings need no comparing.
        compared = () if task.compiled else by_agent
        self._tables = {a: StepTable(spec_for_players(a, *task.spaces[a]), 1) for a in compared}

    @property
    def lacks_masks(self) -> bool:
        """Whether a policy that was trained with masks has been given none."""
        return any(not self._actor.envs.rows[agent].steps.masked for agent in self._expect_masks)

    def rounds(self, episodes: int) -> Iterator[list[PlayedEpisode]]:
        """Yield the episodes of each round, until there are at least this many."""
        if self._config.in_one_kernel:
            return ([game] for game in self._play_in_kernel(episodes))
        return (self._play_round() for _ in range(0, episodes, self._copies))

    def close(self) -> None:
        self._actor.close()

    def _play_in_kernel(self, episodes: int) -> Iterator[PlayedEpisode]:
        """Play as training does, in rollouts that go on from one episode to the next.

        There is only one copy, because its state may carry over from each episode to the next.
        """
        actor, contestant, (seat,) = self._actor, self._contestant, self._seats
        actor.envs.allow([episodes])
        while actor.envs.playing:
            actor.refuse_endless_episodes()
            rollout = actor.collect({}, deterministic=contestant.deterministic)
            if contestant.sample:
                contestant.sample.add(rollout.batches)
            heads = rollout.batches[seat].heads
            ended = heads[heads["endings"] != Ending.OPEN]
            returns, lengths = ended["returns"], ended["first_steps"] + ended["lengths"]
            infos = map(_columns_of, rollout.infos[seat])  # one for every episode, or none at all
            for total, length, info in zip_longest(returns.tolist(), lengths.tolist(), infos):
                yield PlayedEpisode({seat: total}, self._seats, length, info or {}, 0, None)

    def _play_round(self) -> list[PlayedEpisode]:
        contestant, copies, seats = self._contestant, self._copies, self._seats
        if self._rounds:
            self._reseed_players()
        self._openings = []
        rollout = self._actor.collect({}, deterministic=contestant.deterministic)
        self._rounds += 1
        if contestant.sample:
            contestant.sample.add({seat: rollout.batches[seat] for seat in seats})
        totals = np.array([_totals(batch.heads, copies) for batch in rollout.batches.values()])
        infos = _infos_by_copy([info for seat in seats for info in rollout.infos[seat]], copies)
        kept = contestant.keeper.finish_round(copies) if contestant.keeper else None
        return [
            PlayedEpisode(
                dict(zip(rollout.batches, returns, strict=True)),
                seats,
                int(max(lengths)),
                infos[copy],
                self._openings[copy],
                None if kept is None else kept[copy],
            )
            for copy, (returns, lengths) in enumerate(totals.T.tolist())
        ]

    def _step(self) -> int:
        """Step the environments, once all the actions are chosen."""
        envs, keeper, video = self._actor.envs, self._contestant.keeper, self._contestant.video
        if not self._openings:
            self._openings = [_checksum(envs, copy, self._tables) for copy in range(self._copies)]
        if keeper:
            keeper.note_actions(envs, self._seats)
        drop_spare_normal()
        steps = envs.step()
        if keeper:
            keeper.note_outcomes(envs, self._seats)
        if video and steps:
            video.add_frame(envs.first_env())
        return steps

    def _reseed_players(self) -> None:
        if self._opponents:
            seed = derive_seed(self._seed, Stream.EVALUATION, self._rounds)
            self._actor.reseed_players(seed, self._opponents)
        for agent, generator in self._generators.items():
            generator.bit_generator.state = np.random.PCG64(self._seed_of(agent)).state
        for agent, rows in self._opponent_rows.items():
            rows.streams = GlobalStreams(self._seed_of(agent))

    def _seed_of(self, agent: str) -> int:
        """The seed of the agent's player in this round."""
        return derive_seed(self._seed, Stream.EVALUATION, self._rounds, zlib.crc32(agent.encode()))


class _SeparateRows(PlayerRows):
    """Players with global random generators of their own. A rule that calls `np.random` would
    otherwise take numbers from an environment that does so too."""

    streams: GlobalStreams
    _steps = 0

    def label(self, envs: Envs, policy: str, lengths: NDArray[np.int64]) -> Floats:
        with self.streams.aside():
            self._steps += 1
            if self._steps == _WATCHED_STEPS:
                self.streams.keep_only(self.streams.drawn() | {"numpy"})
            return super().label(envs, policy, lengths)


def _checksum(envs: Envs, copy: int, tables: dict[str, StepTable]) -> int:
    """A checksum of what the acting agents of one copy observe, without the padding of candidates.

    Each agent's table flattens the observation in the same way for every player.
    """
    checksum = 0
    for agent, table in tables.items():
        if (rows := envs.rows[agent]).acting[copy]:
            table.write(0, envs.raw_observation(agent, copy), rows.steps.masks[copy])
            checksum = zlib.crc32(table.bytes.data, checksum)
    return checksum


def _totals(heads: Records, copies: int) -> list[NDArray[Any]]:
    """One agent's return and number of actions in each environment. These are sums over its
    trajectories, since an agent may leave an episode and come back."""
    return [np.bincount(heads["episodes"], heads[name], copies) for name in ("returns", "lengths")]


def _columns_of(info: EpisodeInfo) -> dict[str, float]:
    return info.last | {f"Sum/{key}": total for key, total in info.sums.items()}


def _infos_by_copy(infos: list[EpisodeInfo], copies: int) -> list[dict[str, float]]:
    """For each environment, the mean over its agents of each number in `info`."""
    by_copy = [defaultdict[str, list[float]](list) for _ in range(copies)]
    for info in infos:
        for key, value in _columns_of(info).items():
            by_copy[info.row][key].append(value)
    return [{key: fmean(values) for key, values in columns.items()} for columns in by_copy]
