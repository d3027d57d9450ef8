"""From the option `opponents` to players that fit a task."""

import os
from collections.abc import Mapping
from typing import Any

from paceline.acting.players import RANDOM, OpenPlayer, Opponents
from paceline.acting.policy import Policy
from paceline.envs import Task
from paceline.errors import OptionError, did_you_mean
from paceline.runs.policies import names_code, open_player
from paceline.runtime.imports import Reference
from paceline.runtime.paths import user_path


def located(opponents: Mapping[str, Any]) -> dict[str, list[Any]]:
    """With a list for each agent, and paths that hold in any working folder."""
    lists = {a: own if isinstance(own, list | tuple) else [own] for a, own in opponents.items()}
    return {agent: list(map(_locate, players)) for agent, players in lists.items()}


def open_opponents(opponents: Mapping[str, Any], task: Task) -> Opponents:
    name, agents = task.source.name, list(task.spaces)
    if opponents and not task.kind.many_agents:
        raise OptionError(
            f"{name} has one agent, so it can have no opponents. They are agents of a PettingZoo "
            "environment."
        )
    opened: Opponents = {}
    for agent, players in located(opponents).items():
        if agent not in agents:
            raise OptionError(
                f"opponents names {agent!r}, but {name} has only {agents}."
                + did_you_mean(agent, agents)
            )
        if not players:
            raise OptionError(
                f"opponents has an empty list for {agent!r}. Give at least one player."
            )
        opened[agent] = [_open(player, agent, task) for player in players]
    if len(opened) == len(agents):
        raise OptionError(f"opponents names every agent of {name}. Leave out those of the policy.")
    return opened


def _locate(player: Any) -> Any:
    if not isinstance(player, str | os.PathLike) or player == RANDOM:
        return player
    if names_code(player):
        return str(Reference.parse(str(player)))
    return str(user_path(player).absolute())


def _open(player: Any, agent: str, task: Task) -> OpenPlayer | Reference:
    if names_code(player):
        open_player(player)
        return Reference.parse(player)  # which travels to actors as it is
    opened = open_player(player)
    if isinstance(opened, Policy):
        opened._fitted(agent, *task.spaces[agent], task.source.name)
    return opened
