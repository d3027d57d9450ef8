"""Which agents share a policy."""

import re
from collections.abc import Callable, Mapping

from paceline.errors import OptionError, did_you_mean
from paceline.spaces.tree import Space

Grouping = str | Mapping[str, str] | Callable[[str], str]


def form_teams(
    spaces: Mapping[str, tuple[Space, Space]], grouping: Grouping
) -> dict[str, tuple[str, ...]]:
    """The agents of each policy, by the policy's name."""
    if isinstance(grouping, Mapping):
        _check_covers(grouping, list(spaces))
    teams: dict[str, list[str]] = {}
    for agent in spaces:
        if grouping == "role":
            name = _role_of(agent)
            # Agents of one role whose spaces differ go by the first of their own kind.
            if name in teams and spaces[teams[name][0]] != spaces[agent]:
                kin = (a for a in spaces if _role_of(a) == name and spaces[a] == spaces[agent])
                name = next(kin)
        elif isinstance(grouping, str):
            name = agent
        else:
            name = str(grouping[agent] if isinstance(grouping, Mapping) else grouping(agent))
        team = teams.setdefault(name, [])
        if team and spaces[team[0]] != spaces[agent]:
            raise OptionError(
                f"{team[0]!r} and {agent!r} cannot share the policy {name!r}, as their spaces "
                f"differ: {spaces[team[0]]} and {spaces[agent]}. Give them a policy each."
            )
        team.append(agent)
    return {name: tuple(agents) for name, agents in teams.items()}


def _role_of(agent: str) -> str:
    """An agent's name without its number: "adversary_2" is an "adversary"."""
    return re.sub(r"[\W_]*\d+$", "", agent) or "agent"


def _check_covers(grouping: Mapping[str, str], agents: list[str]) -> None:
    for name in grouping:
        if name not in agents:
            raise OptionError(f"policies names no agent with {name!r}.{did_you_mean(name, agents)}")
    if missing := [agent for agent in agents if agent not in grouping]:
        raise OptionError(f"policies must name a policy for every agent, and lacks {missing}.")
