"""Measuring a player, with the same actor that trains a policy."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.acting.players import (
    RANDOM,
    OpenPlayer,
    Opponents,
    Player,
    PlayerRows,
    UniformSampler,
    spec_for_players,
)
from paceline.acting.policy import Policy, policy_for, sampler_for
from paceline.acting.sampler import Sampler
from paceline.acting.video import Video
from paceline.data.experience import EpisodeInfo
from paceline.data.model_spec import ModelSpec
from paceline.data.steps import Records
from paceline.data.storage import PathLike
from paceline.envs import EnvSource, Task
from paceline.envs.rows import no_heartbeat
from paceline.errors import EnvError, OptionError, did_you_mean
from paceline.evaluation.opponents import open_opponents
from paceline.evaluation.result import Evaluation, PlayedEpisode, summarize
from paceline.options import EnvOptions, RunOptions, option
from paceline.runs.policies import open_player

_FIRST_ROOM = 256  # slots; they double when an episode needs more


class _EvaluationOptions(EnvOptions, RunOptions):
    """Checks the arguments of `evaluate`."""

    episodes: int = option(100, "how many to play", ge=1)


def evaluate(
    policy: Player,
    env: Any,
    episodes: int = 100,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: dict[str, Any] | None = None,
    max_episode_steps: int | None = None,
    random_agents: Collection[str] = (),
    video: PathLike | None = None,
    info_sums: Collection[str] = (),
    opponents: Mapping[str, Player | Sequence[Player]] | Player | Sequence[Player] | None = None,
) -> Evaluation:
    """Play whole episodes with a Policy, its path, "random", or a function of an observation.

    Every player meets the same episodes for the same `seed`, and none that training began with.
    `max_episode_steps` defaults to that of training. `random_agents` choose uniformly among
    their legal actions, as opponents or as a baseline. `video` names an MP4 file to record to.

    `opponents` maps agents to a player, or to a list from which each episode draws one. Given
    without a map, they have all other seats, while the player takes each seat in turn.
    """
    player = open_player(policy)
    if isinstance(player, Policy):
        max_episode_steps = max_episode_steps or player._file.max_episode_steps
    given = {"seed": seed, "env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    options = _EvaluationOptions.parse(given | {"episodes": episodes, "info_sums": info_sums})
    source = EnvSource.of(env, options.env_kwargs, options.max_episode_steps)
    source = replace(source, info_sums=options.info_sums)
    at_random = [random_agents] if isinstance(random_agents, str) else list(random_agents)
    recorder = Video(Path(video).absolute()) if video else None

    with ExitStack() as stack:
        task = inspect_for(
            player._specs if isinstance(player, Policy) else {},
            source.rendering() if video else source,
            options.seed,
        )
        stack.callback(task.release)
        if recorder:
            stack.callback(recorder.close)
        for agent in set(at_random) - task.spaces.keys():
            raise OptionError(
                f"{source.name} has no agent {agent!r}, only {list(task.spaces)}."
                + did_you_mean(agent, task.spaces)
            )
        matchups, played = _matchups(opponents, at_random, task), []
        for number, others in enumerate(matchups[: options.episodes]):
            count = len(range(number, options.episodes, len(matchups)))
            # The confidence interval needs episodes that share no luck, so each seat has a seed.
            own_seed = options.seed + number
            played += _play(player, others, task, count, own_seed, deterministic, recorder)
    return summarize(played)


def _matchups(opponents: Any, at_random: list[str], task: Task) -> list[Opponents]:
    """Who plays the agents that the player does not, in each share of the episodes."""
    if opponents is None or isinstance(opponents, Mapping):
        tables = [opponents or {}]
    else:
        agents = [agent for agent in task.spaces if agent not in at_random]
        tables = [{a: opponents for a in agents if a != seat or not agents[1:]} for seat in agents]
    for agent in (agent for table in tables for agent in table if agent in at_random):
        raise OptionError(f"{agent!r} is in both opponents and random_agents. Leave one out.")
    return [open_opponents(own, task) | {a: [RANDOM] for a in at_random} for own in tables or [{}]]


def _play(
    player: OpenPlayer,
    others: Opponents,
    task: Task,
    episodes: int,
    seed: int,
    deterministic: bool,
    recorder: Video | None,
) -> list[PlayedEpisode]:
    def after_step(steps: int) -> None:
        if recorder and steps:
            recorder.add_frame(actor.envs.first_env())

    # Each agent counts as a policy by itself, so that any of them can be played by another.
    by_agent = {agent: others.get(agent, [player]) for agent in task.spaces}
    seats = [agent for agent in by_agent if agent not in others] or list(by_agent)
    random, copies = np.random.default_rng(seed), task.fixed_copies or 1
    samplers, functions = {}, {}
    for agent, players in by_agent.items():
        if len(players) == 1 and isinstance(players[0], Policy | str):
            samplers[agent] = _sampler(players[0], task, agent, random)
            continue
        samplers[agent] = UniformSampler(spec_for_players(agent, *task.spaces[agent]), None)
        functions[agent] = PlayerRows(
            players,
            samplers[agent].spec,
            range(copies),
            seed,
            agents=sum(any(a is b for a in players for b in own) for own in by_agent.values()),
            deterministic=deterministic,
            must_be_legal=agent in others,
            copy_objects=agent in others,
        )
    specs = {agent: sampler.spec for agent, sampler in samplers.items()}
    config = ActorConfig(task, specs, seed, copies, _FIRST_ROOM, copies, evaluation=True)
    heartbeat = after_step if recorder else no_heartbeat
    played: list[PlayedEpisode] = []
    with closing(Actor(config, ActorStart(range(copies)), heartbeat, samplers, functions)) as actor:
        while len(played) < episodes:
            seen = actor.collect({}, deterministic=deterministic)
            totals = np.array([_totals(batch.heads, copies) for batch in seen.batches.values()])
            infos = _infos_by_copy({agent: seen.infos[agent] for agent in seats}, copies)
            for (returns, lengths), info in zip(totals.T.tolist(), infos, strict=True):
                earned = dict(zip(by_agent, returns, strict=True))
                played.append(PlayedEpisode(earned, seats, int(max(lengths)), info))
    for agent, (own, *_) in by_agent.items():
        if isinstance(own, Policy) and agent not in seen.masked:
            own._note_no_mask(own._name_for(agent))
    return played[:episodes]


def inspect_for(specs: Mapping[str, ModelSpec], source: EnvSource, seed: int) -> Task:
    """The task in a form that these policies fit, if there are any, with its environment kept.

    A registered vector form may have other spaces or arguments than the scalar one, as ALE's has.
    """

    def inspect(vector: bool) -> Task:
        task = Task.inspect(source, seed, vector=vector, keep=True)
        with ExitStack() as cleanup:
            cleanup.callback(task.release)
            if not task.kind.many_agents:  # else some agents may be left to others
                check_fit(specs, task)
            cleanup.pop_all()
        return task

    try:
        return inspect(vector=False)
    except EnvError as error:
        if source.has_vector_entry():
            with suppress(EnvError):
                return inspect(vector=True)
        raise error from None


def check_fit(specs: Mapping[str, ModelSpec], task: Task, without: Collection[str] = ()) -> None:
    for agent, spaces in task.spaces.items() if specs else ():
        if agent not in without:
            specs[policy_for(specs, agent)].fitted(*spaces, task.source.name)


def _sampler(player: object, task: Task, agent: str, random: np.random.Generator) -> Sampler:
    observations, actions = task.spaces[agent]
    if isinstance(player, Policy):
        own = player._fitted(agent, observations, actions, task.source.name)
        return sampler_for(replace(own, spec=replace(own.spec, agents=(agent,))))
    return UniformSampler(spec_for_players(agent, observations, actions), random)


def _totals(heads: Records, copies: int) -> list[NDArray[Any]]:
    """One agent's return and number of actions in each copy. It may have left and come back."""
    return [np.bincount(heads["episodes"], heads[name], copies) for name in ("returns", "lengths")]


def _infos_by_copy(infos: Mapping[str, list[EpisodeInfo]], copies: int) -> list[dict[str, float]]:
    """Means over the agents."""
    found = [defaultdict[str, list[float]](list) for _ in range(copies)]
    for info in (info for own in infos.values() for info in own):
        for key, value in (info.last | {f"Sum/{k}": v for k, v in info.sums.items()}).items():
            found[info.row][key].append(value)
    return [{key: fmean(values) for key, values in own.items()} for own in found]
