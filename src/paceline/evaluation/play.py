"""`evaluate`: measuring a player, with the same Actor that collects experience in training."""

import warnings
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
from paceline.acting.policy import MISSING_MASK
from paceline.acting.policy_file import PolicyFile, policy_for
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
from paceline.runs.policies import load_player

_FIRST_SLOTS = 256  # steps in the actor's buffer, which doubles whenever an episode needs more


class _EvaluationOptions(EnvOptions, RunOptions):
    """Checks the arguments of `evaluate`."""

    episodes: int = option(100, "how many to play", ge=1)


def evaluate(
    policy: Player,
    env: object,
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
    """Play whole episodes, and report the returns.

    Args:
        policy: The player: a Policy, the path of one, "random", or a function from an observation
            to an action.
        env: The environment, in any form that `train` takes.
        episodes: How many episodes to play.
        seed: Chooses the episodes. Every player meets the same ones for the same seed, and none
            that training began with.
        deterministic: Whether policies take their likeliest actions, or else sample them.
        env_kwargs: Arguments for the environment.
        max_episode_steps: Truncates longer episodes. A policy's default is that of its training.
        random_agents: Agents that choose uniformly among their legal actions.
        video: The path of an MP4 file to record the episodes in.
        info_sums: Keys of `info` to add up over each episode, into `Evaluation.infos`.
        opponents: A dict from agent to a player, or to a list from which each episode draws one.
            A player or list without a dict has all other seats, and `policy` takes each in turn.
    """
    player = load_player(policy)
    if isinstance(player, PolicyFile):
        max_episode_steps = max_episode_steps or player.max_episode_steps
    values = {"seed": seed, "env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    options = _EvaluationOptions.parse(values | {"episodes": episodes, "info_sums": info_sums})
    source = EnvSource.of(env, options.env_kwargs, options.max_episode_steps)
    source = replace(source, info_sums=options.info_sums)
    at_random = [random_agents] if isinstance(random_agents, str) else list(random_agents)

    with ExitStack() as stack:
        recorder = stack.enter_context(closing(Video(Path(video).absolute()))) if video else None
        task = inspect_for(
            player.specs if isinstance(player, PolicyFile) else {},
            source.rendering() if video else source,
            options.seed,
        )
        stack.callback(task.release)
        for agent in set(at_random) - task.spaces.keys():
            raise OptionError(
                f"{source.name} has no agent {agent!r}, only {list(task.spaces)}."
                + did_you_mean(agent, task.spaces)
            )
        matchups, played = _matchups(opponents, at_random, task), []
        for number, matchup in enumerate(matchups[: options.episodes]):
            count = len(range(number, options.episodes, len(matchups)))
            # The confidence interval needs independent episodes, so each matchup has its own seed.
            seat_seed = options.seed + number
            played += _play(player, matchup, task, count, seat_seed, deterministic, recorder)
    return summarize(played)


def _matchups(opponents: object, at_random: list[str], task: Task) -> list[Opponents]:
    """The line-ups among which the episodes are divided. Each maps opposing agents to players."""
    if opponents is None or isinstance(opponents, Mapping):
        seatings = [opponents or {}]
        for agent in sorted(set(at_random) & set(seatings[0])):
            raise OptionError(f"{agent!r} is in both opponents and random_agents. Leave one out.")
    else:
        agents = [agent for agent in task.spaces if agent not in at_random]
        # With only one agent, opponents are a mistake. Pass them on for `open_opponents` to refuse.
        seatings = [
            {agent: opponents for agent in agents if agent != seat or len(agents) == 1}
            for seat in agents
        ]
    randoms: Opponents = {agent: [RANDOM] for agent in at_random}
    return [open_opponents(seating, task) | randoms for seating in seatings or [{}]]


def _play(
    player: OpenPlayer,
    opponents: Opponents,
    task: Task,
    episodes: int,
    seed: int,
    deterministic: bool,
    recorder: Video | None,
) -> list[PlayedEpisode]:
    def after_step(steps: int) -> None:
        if recorder and steps:
            recorder.add_frame(actor.envs.first_env())

    # The actor treats each agent as a separate policy, so that each can have a different player.
    by_agent = {agent: opponents.get(agent, [player]) for agent in task.spaces}
    seats = [agent for agent in by_agent if agent not in opponents] or list(by_agent)
    random, copies = np.random.default_rng(seed), task.fixed_copies or 1
    samplers, player_rows = {}, {}
    for agent, players in by_agent.items():
        if len(players) == 1 and isinstance(players[0], PolicyFile | str):
            samplers[agent] = _sampler(players[0], task, agent, random)
            continue
        samplers[agent] = UniformSampler(spec_for_players(agent, *task.spaces[agent]), None)
        player_rows[agent] = PlayerRows(
            players,
            samplers[agent].spec,
            range(copies),
            seed,
            agents=sum(any(a is b for a in players for b in seat) for seat in by_agent.values()),
            deterministic=deterministic,
            must_be_legal=agent in opponents,
            copy_objects=agent in opponents,
        )
    specs = {agent: sampler.spec for agent, sampler in samplers.items()}
    config = ActorConfig(task, specs, seed, copies, _FIRST_SLOTS, copies, evaluation=True)
    heartbeat = after_step if recorder else no_heartbeat
    played: list[PlayedEpisode] = []
    actor = Actor(config, ActorStart(range(copies)), heartbeat, samplers, player_rows)
    with closing(actor):
        while len(played) < episodes:
            rollout = actor.collect({}, deterministic=deterministic)
            totals = np.array([_totals(batch.heads, copies) for batch in rollout.batches.values()])
            infos = _infos_by_copy([info for seat in seats for info in rollout.infos[seat]], copies)
            for (returns, lengths), info in zip(totals.T.tolist(), infos, strict=True):
                earned = dict(zip(by_agent, returns, strict=True))
                played.append(PlayedEpisode(earned, seats, int(max(lengths)), info))
    if any(
        isinstance(first, PolicyFile) and first.policy_of(agent).masked
        for agent, (first, *_) in by_agent.items()
        if agent not in rollout.masked
    ):
        warnings.warn(MISSING_MASK, stacklevel=3)
    return played[:episodes]


def inspect_for(specs: Mapping[str, ModelSpec], source: EnvSource, seed: int) -> Task:
    """Inspect the environment in a form that the policies fit. The caller releases the task.

    The single environment is tried first, then its registered vector version. That version may have
    other spaces or arguments, as in ALE, so a policy that was trained on it may fit nothing else.
    """

    def inspect(vector: bool) -> Task:
        task = Task.inspect(source, seed, vector=vector, keep=True)
        with ExitStack() as cleanup:
            cleanup.callback(task.release)
            if not task.kind.many_agents:  # with many agents, opponents may play some of them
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
    """Raise unless a policy fits the spaces of each agent, except the agents in `without`."""
    for agent, spaces in task.spaces.items():
        if specs and agent not in without:
            specs[policy_for(specs, agent)].fitted(*spaces, task.source.name)


def _sampler(player: object, task: Task, agent: str, random: np.random.Generator) -> Sampler:
    observations, actions = task.spaces[agent]
    if isinstance(player, PolicyFile):
        policy = player.fitted(agent, observations, actions, task.source.name)
        return replace(policy, spec=replace(policy.spec, agents=(agent,))).make_sampler()
    return UniformSampler(spec_for_players(agent, observations, actions), random)


def _totals(heads: Records, copies: int) -> list[NDArray[Any]]:
    """One agent's return and number of actions in each environment. These are sums over its
    trajectories, since an agent may leave an episode and come back."""
    return [np.bincount(heads["episodes"], heads[name], copies) for name in ("returns", "lengths")]


def _infos_by_copy(infos: list[EpisodeInfo], copies: int) -> list[dict[str, float]]:
    """For each environment, the mean over its agents of each number in `info`."""
    by_copy = [defaultdict[str, list[float]](list) for _ in range(copies)]
    for info in infos:
        for key, value in (info.last | {f"Sum/{k}": v for k, v in info.sums.items()}).items():
            by_copy[info.row][key].append(value)
    return [{key: fmean(values) for key, values in columns.items()} for columns in by_copy]
