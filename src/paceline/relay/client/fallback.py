"""The player that an agent falls back on until it has a policy."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paceline.acting.players import Choice, as_choice, spec_for_players
from paceline.acting.policy import Policy
from paceline.data.model_spec import SOLE_AGENT
from paceline.data.spaces.tree import Space
from paceline.errors import OptionError
from paceline.runs.policies import open_player
from paceline.runtime.imports import has_parameter

Fallback = Callable[[], Choice]  # gives the player of one episode, which may keep a state


def open_fallback(
    given: Any, policy: str | None, observations: Space | None, actions: Space | None
) -> Fallback:
    """Before it has met its server, an agent knows only the spaces that it was given."""
    player = open_player(given)
    spaces = None if observations is None or actions is None else (observations, actions)
    if isinstance(player, Policy):
        name = player._name_for(policy)
        if spaces:
            player._fitted(name, *spaces, "this program")
        return lambda: partial(player._with_own_state().act, agent=name)
    if spaces:
        choice = as_choice(player, spec_for_players(SOLE_AGENT, *spaces))
        return lambda: choice
    if not callable(player):
        raise OptionError("A random fallback needs the Agent's observation_space and action_space.")
    if has_parameter(player, "mask"):
        return lambda: lambda obs, mask: player(obs, mask=mask)
    return lambda: lambda obs, mask: player(obs)
