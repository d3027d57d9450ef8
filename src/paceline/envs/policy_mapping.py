"""Which agents share a policy."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from paceline.data.spaces.tree import Space
from paceline.errors import OptionError, did_you_mean

Grouping = str | Mapping[str, str] | Callable[[str], str]


class PolicySpaces(NamedTuple):
    """The agents that share one policy, and their common spaces."""

    agents: tuple[str, ...]
    observations: Space
    actions: Space


def map_policies(
    spaces: Mapping[str, tuple[Space, Space]], grouping: Grouping, without: Collection[str] = ()
) -> dict[str, PolicySpaces]:
    """Group agents into named policies, given each agent's observation and action spaces.
    `grouping` is the option `policies`. The agents in `without` get no policy."""
    if isinstance(grouping, Mapping):
        _check_covers(grouping, list(spaces), without)
    spaces = {agent: pair for agent, pair in spaces.items() if agent not in without}
    agents_of: dict[str, list[str]] = {}
    for agent in spaces:
        if grouping == "role":
            name = _role_of(agent)
            # Agents of one role with different spaces get separate policies. Each extra policy is
            # named after its first agent.
            if name in agents_of and spaces[agents_of[name][0]] != spaces[agent]:
                name = next(a for a in spaces if _role_of(a) == name and spaces[a] == spaces[agent])
        elif isinstance(grouping, str):
            name = agent
        else:
            name = str(grouping[agent] if isinstance(grouping, Mapping) else grouping(agent))
        sharing = agents_of.setdefault(name, [])
        if sharing and spaces[sharing[0]] != spaces[agent]:
            raise OptionError(
                f"{sharing[0]!r} and {agent!r} cannot share the policy {name!r}, as their spaces "
                f"differ: {spaces[sharing[0]]} and {spaces[agent]}. Give them a policy each."
            )
        sharing.append(agent)
    return {name: PolicySpaces(tuple(team), *spaces[team[0]]) for name, team in agents_of.items()}


def _role_of(agent: str) -> str:
    """An agent's name without its number: "adversary_2" is an "adversary"."""
    return re.sub(r"[\W_]*\d+$", "", agent) or "agent"


def _check_covers(grouping: Mapping[str, str], agents: list[str], without: Collection[str]) -> None:
    for name in grouping:
        if name not in agents:
            raise OptionError(f"policies names no agent with {name!r}.{did_you_mean(name, agents)}")
    if missing := [agent for agent in agents if agent not in (*grouping, *without)]:
        raise OptionError(f"policies must name a policy for every agent, and lacks {missing}.")
