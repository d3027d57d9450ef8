"""Measuring a player, with the same actor that trains a policy."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.acting.actor import Actor, ActorConfig, ActorStart
from paceline.acting.players import RANDOM, Player, PlayerRows, UniformSampler
from paceline.acting.policy import Policy, policy_for, sampler_for
from paceline.acting.sampler import Sampler
from paceline.acting.video import Video
from paceline.data.experience import EpisodeInfo
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.data.steps import Records
from paceline.data.storage import PathLike
from paceline.envs import EnvSource, Task
from paceline.envs.rows import no_heartbeat
from paceline.errors import EnvError, OptionError, did_you_mean
from paceline.options import EnvOptions, RunOptions, option
from paceline.runs.policies import open_player

_FIRST_ROOM = 256  # slots; they double when an episode needs more


class _EvaluationOptions(EnvOptions, RunOptions):
    """Checks the arguments of `evaluate`."""

    episodes: int = option(100, "how many to play", ge=1)


@dataclass(frozen=True)
class Evaluation:
    """The results of some whole episodes."""

    returns: list[float]  # of each episode: the mean over the agents that the player played
    agent_returns: dict[str, list[float]]  # of each episode, for every agent, random ones too
    lengths: list[int]  # of each episode: the most actions that one agent took
    # Of each episode: the numbers in its last info, and as Sum/KEY those of `info_sums`.
    infos: dict[str, list[float]] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """Student's 95% interval for the mean return. One episode says nothing of it."""
        if not (degrees := len(self.returns) - 1):
            return -math.inf, math.inf
        # With t = sqrt(degrees) * tan(angle), the angle's density goes as cos(angle)^(degrees - 1).
        angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 10_001)
        mass = np.cumsum([0, *np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)])
        reach = self.std_return * math.tan(np.interp(0.95 * mass[-1], mass, angles))
        return self.mean_return - reach, self.mean_return + reach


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
) -> Evaluation:
    """Play whole episodes with a Policy, its path, "random", or a function of an observation.

    Every player meets the same episodes for the same `seed`, and none that training began with.
    `max_episode_steps` defaults to that of training. `random_agents` choose uniformly among
    their legal actions, as opponents or as a baseline. `video` names an MP4 file to record to.
    """
    player = open_player(policy)
    if isinstance(player, Policy):
        max_episode_steps = max_episode_steps or player._file.max_episode_steps
    given = {"seed": seed, "env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    options = _EvaluationOptions.parse(given | {"episodes": episodes, "info_sums": info_sums})
    source = EnvSource.of(env, options.env_kwargs, options.max_episode_steps)
    source = replace(source, info_sums=options.info_sums)
    at_random = [random_agents] if isinstance(random_agents, str) else list(random_agents)
    film = Video(Path(video).absolute()) if video else None

    def after_step(steps: int) -> None:
        if film and steps:
            film.add_frame(actor.envs.first_env())

    with ExitStack() as stack:
        task = inspect_for(
            player._specs if isinstance(player, Policy) else {},
            source.rendering() if video else source,
            options.seed,
        )
        stack.callback(task.release)
        for agent in set(at_random) - task.spaces.keys():
            raise OptionError(
                f"{source.name} has no agent {agent!r}, only {list(task.spaces)}."
                + did_you_mean(agent, task.spaces)
            )
        # Each agent counts as a policy by itself, so that any of them can be the random one.
        cast = {agent: RANDOM if agent in at_random else player for agent in task.spaces}
        random, copies = np.random.default_rng(options.seed), task.fixed_copies or 1
        samplers = {agent: _sampler(own, task, agent, random) for agent, own in cast.items()}
        specs = {agent: sampler.spec for agent, sampler in samplers.items()}
        functions = {
            a: PlayerRows(own, specs[a], copies, agents=len(cast) - len(set(at_random)))
            for a, own in cast.items()
            if callable(own)
        }
        config = ActorConfig(
            task, specs, options.seed, copies, _FIRST_ROOM, copies, evaluation=True
        )
        heartbeat = after_step if film else no_heartbeat
        actor = Actor(config, ActorStart(range(copies)), heartbeat, samplers, functions)
        stack.enter_context(closing(actor))
        if film:
            stack.callback(film.close)
        counted = [a for a in cast if a not in at_random] or list(cast)
        totals, infos = [], []  # the first as [round][agent, return or length, copy]
        for _ in range(math.ceil(options.episodes / copies)):
            played = actor.collect({}, deterministic=deterministic)
            totals.append([_totals(batch.heads, copies) for batch in played.batches.values()])
            infos += _infos_by_copy({a: played.infos[a] for a in counted}, copies)

    returns, lengths = np.concatenate(totals, axis=2)[:, :, : options.episodes].swapaxes(0, 1)
    by_agent, infos = dict(zip(cast, returns, strict=True)), infos[: options.episodes]
    for agent, own in cast.items():
        if isinstance(own, Policy) and agent not in played.masked:
            own._note_no_mask(own._name_for(agent))
    return Evaluation(
        np.mean([by_agent[agent] for agent in counted], axis=0).tolist(),
        {agent: own.tolist() for agent, own in by_agent.items()},
        lengths.max(axis=0).astype(int).tolist(),
        {
            k: [own.get(k, math.nan) for own in infos]
            for k in dict.fromkeys(k for o in infos for k in o)
        },
    )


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


def check_fit(specs: Mapping[str, ModelSpec], task: Task) -> None:
    for agent, spaces in task.spaces.items() if specs else ():
        specs[policy_for(specs, agent)].fitted(*spaces, task.source.name)


def _sampler(player: object, task: Task, agent: str, random: np.random.Generator) -> Sampler:
    observations, actions = task.spaces[agent]
    if isinstance(player, Policy):
        own = player._fitted(agent, observations, actions, task.source.name)
        return sampler_for(replace(own, spec=replace(own.spec, agents=(agent,))))
    layouts = ObservationLayout(observations, keep_images=True), ActionLayout(actions)
    return UniformSampler(ModelSpec((agent,), *layouts), None if callable(player) else random)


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
