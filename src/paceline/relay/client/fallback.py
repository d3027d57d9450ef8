"""The user's own players: an agent's rule, and what it falls back on until it has a policy."""

import copy
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from paceline.acting.players import Choice, as_choice, spec_for_players
from paceline.acting.policy import Policy
from paceline.acting.policy_file import PolicyFile
from paceline.data.model_spec import SOLE_AGENT
from paceline.data.spaces.candidates import count_rows
from paceline.data.spaces.tree import Space
from paceline.errors import EnvError, OptionError
from paceline.runs.policies import load_player
from paceline.runtime.imports import has_parameter

# Makes the player of one episode. Each episode needs its own, since a policy may be recurrent.
Fallback = Callable[[], Choice]


def open_rule(rule: Any) -> Callable[..., Any]:
    """The `rule` argument of an Agent as a function of `obs` and `mask`, whose errors say whose
    they are."""
    if not callable(rule):
        raise OptionError(
            "rule must be a function from an observation to an action, such as a policy's `act`, "
            f"not {reprlib.repr(rule)}."
        )
    takes_mask = has_parameter(rule, "mask")

    def ask(obs: Any, mask: Any) -> Any:
        try:
            if not takes_mask:
                return rule(obs)
            if mask is None and (rows := count_rows(obs)):  # no server has told the spaces yet
                mask = np.ones(rows, bool)
            return rule(obs, mask=mask)
        except Exception as error:
            raise EnvError(f"The rule raised {error!r}, so nothing was decided.") from error

    return ask


def open_fallback(
    fallback: Any, policy: str | None, observations: Space | None, actions: Space | None
) -> Fallback:
    """Load the `fallback` argument of an Agent, and check it against the spaces if both are given.

    The server's spaces cannot be used, since the fallback plays before the server has answered.
    """
    player = load_player(fallback)
    spaces = None if observations is None or actions is None else (observations, actions)
    if isinstance(player, PolicyFile):
        name = player.name_for(policy)
        if spaces:
            player.fitted(name, *spaces, "this program")
        template = Policy(player)  # its copies share the networks, but not the recurrent state
        return lambda: partial(copy.copy(template).act, agent=name)
    if spaces:
        choice = as_choice(player, spec_for_players(SOLE_AGENT, *spaces))
        return lambda: choice
    if not callable(player):
        raise OptionError("A random fallback needs the Agent's observation_space and action_space.")
    if has_parameter(player, "mask"):
        return lambda: lambda obs, mask: player(obs, mask=mask)
    return lambda: lambda obs, mask: player(obs)
