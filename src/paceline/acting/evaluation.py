"""Measuring a policy, with the same actor that trains one."""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.acting.actor import Actor, Plan, Start
from paceline.acting.decider import Decider
from paceline.acting.kernels import Flags, RandomStates
from paceline.acting.policy import Policy, decider_for
from paceline.acting.policy_file import Member
from paceline.acting.video import Video
from paceline.config import Options
from paceline.engines.base import Floats
from paceline.envs import EnvSource, Task
from paceline.errors import EnvError, OptionError, did_you_mean
from paceline.spaces import ActionLayout, Inputs, ObservationLayout

_FIRST_ROOM = 256  # slots; they double when an episode needs more


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]  # of each episode: the mean over the agents that the policy played
    agent_returns: dict[str, list[float]]  # of each episode, for every agent, random ones too
    lengths: list[int]  # of each episode: the most actions that one agent took

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))


def evaluate(
    policy: Policy,
    env: str | Callable[..., Any],
    episodes: int = 100,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: dict[str, Any] | None = None,
    max_episode_steps: int | None = None,
    random_agents: Collection[str] = (),
    video: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Play whole episodes. The policy does not change, and neither does its normaliser.

    `max_episode_steps` defaults to that of training. `random_agents` choose uniformly among
    their legal actions, as opponents or as a baseline. `video` names an MP4 file to record to.
    """
    if not isinstance(policy, Policy):
        raise OptionError(f"evaluate needs a policy, not {policy!r}. Use paceline.load(path).")
    if not isinstance(episodes, int | np.integer) or episodes < 1:
        raise OptionError(f"episodes must be a whole number of at least 1, not {episodes!r}.")
    limit = max_episode_steps or policy._file.max_episode_steps
    options = Options.parse({"seed": seed, "env_kwargs": env_kwargs, "max_episode_steps": limit})
    source = EnvSource.of(env, options.env_kwargs, options.max_episode_steps)
    task = Task.survey(source.rendering() if video else source, exact_episodes=True)
    at_random = [random_agents] if isinstance(random_agents, str) else list(random_agents)
    deciders = _cast(policy, task, at_random, options.seed)

    copies = range(task.fixed_copies or 1)
    blueprints = {agent: decider.blueprint for agent, decider in deciders.items()}
    plan = Plan(task, blueprints, options.seed, len(copies), _FIRST_ROOM, episodes=len(copies))
    weights = {agent: decider.weights for agent, decider in deciders.items()}
    rounds = []  # each is [agent, return or length, copy]
    film = Video(Path(video)) if video else None

    def after_step(steps: int) -> None:
        if film and steps:
            film.add_frame(actor.envs.first_env())

    with ExitStack() as stack:
        actor = stack.enter_context(closing(Actor(plan, Start(copies), deciders, after_step)))
        if film:
            stack.callback(film.close)
        for _ in range(-(-episodes // len(copies))):
            played = actor.collect(weights, plan.new_rollouts(copies), deterministic=deterministic)
            rollouts = [rollout for (rollout,) in played.rollouts.values()]
            rounds.append([(r.episode_returns.sum(0), r.valid.sum(0)) for r in rollouts])

    returns, lengths = np.concatenate(rounds, axis=2)[:, :, :episodes].swapaxes(0, 1)
    counted = [agent not in at_random or len(at_random) == len(deciders) for agent in deciders]
    return Evaluation(
        returns[counted].mean(axis=0).tolist(),
        dict(zip(deciders, returns.tolist(), strict=True)),
        lengths.max(axis=0).astype(int).tolist(),
    )


class _RandomDecider(Decider):
    def __init__(self, like: Decider, random: np.random.Generator) -> None:
        super().__init__(like.blueprint, like.network)
        self.weights, self._random = like.weights, random

    def decide_into(
        self,
        actions: Floats,
        log_probs: Floats,
        standardized: Floats,
        inputs: Inputs,
        masks: Flags,
        acting: Flags,
        random: RandomStates,
        deterministic: bool,
    ) -> None:
        layout = self.blueprint.actions
        actions[...] = layout.favourites(masks * (1 + self._random.random(masks.shape)))
        gaussians = actions[:, len(layout.branches) :]
        gaussians[...] = self._random.uniform(-1, 1, gaussians.shape)


def _cast(policy: Policy, task: Task, at_random: list[str], seed: int) -> dict[str, Decider]:
    """A decider for each agent by itself, so that any of them can be the random one."""
    for agent in at_random:
        if agent not in task.spaces:
            raise OptionError(
                f"{task.source.name} has no agent {agent!r}, only {list(task.spaces)}."
                + did_you_mean(agent, task.spaces)
            )
    random, deciders = np.random.default_rng(seed), {}
    for agent in task.spaces:
        member = policy._file.members[policy._name_for(agent)]
        decider = decider_for(_seated(member, task, agent))
        decider.blueprint = replace(decider.blueprint, state_size=0)  # only critics read it
        deciders[agent] = _RandomDecider(decider, random) if agent in at_random else decider
    return deciders


def _seated(member: Member, task: Task, agent: str) -> Member:
    ours, (observation_space, action_space) = member.blueprint, task.spaces[agent]
    seen = ObservationLayout(observation_space, keep_images=ours.observations.keep_images)
    same_sizes = seen.features == ours.observations.features
    same_images = seen.image_shapes == ours.observations.image_shapes
    if not (same_sizes and same_images and action_space == ours.actions.space):
        raise EnvError(
            f"The policy was trained on {ours.observations.space} and {ours.actions.space}, but "
            f"{task.source.name} has {observation_space} and {action_space}."
        )
    seated = replace(ours, agents=(agent,), observations=seen, actions=ActionLayout(action_space))
    return replace(member, blueprint=seated)
