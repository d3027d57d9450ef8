"""`estimate`: what a player would earn, judged from a log of what something else did."""

import os

import numpy as np

from paceline.acting.players import Player
from paceline.acting.policy_file import PolicyFile
from paceline.envs.global_random import GlobalStreams, callers_state_kept
from paceline.logs import Log, open_log
from paceline.offline.aside import unseen_part
from paceline.offline.estimate.choices import open_chooser
from paceline.offline.estimate.decisions import estimate_decisions
from paceline.offline.estimate.episodes import estimate_episodes
from paceline.offline.estimate.result import Estimate
from paceline.options import OptionGroup, option
from paceline.runs.policies import load_player

__all__ = ["Estimate", "estimate"]

_ALL_SEEN = (
    "The policy learned from every row of this log, so an estimate would flatter it. Give a log "
    "with rows that it has not seen, such as a later one."
)


class _EstimateOptions(OptionGroup):
    """Checks the arguments of `estimate`."""

    gamma: float = option(0.99, "the discount", ge=0, le=1)
    deterministic: bool = option(True, "whether a policy takes its likeliest actions")
    seed: int = option(0, "fixes every random draw", ge=0)


def estimate(
    player: Player,
    log: Log | str | os.PathLike[str],
    gamma: float = 0.99,
    *,
    deterministic: bool = True,
    seed: int = 0,
) -> Estimate:
    """Estimate what a player would earn, from a log, and compare it with what the logger earned.

    Args:
        player: A Policy, the path of one, "random", or a function from an observation to an
            action. A policy from `improve` is judged only on rows that it did not learn from.
        log: A log from `read_log`, or anything that it reads without the names of columns.
        gamma: The discount for each step of an episode. Single decisions have none.
        deterministic: Whether a policy takes its likeliest actions, or else samples them.
        seed: Fixes the estimator's own random draws, and those of a policy or of "random".

    Returns:
        The estimate with its 95% interval, or the reason why the log cannot tell.
    """
    options = _EstimateOptions.parse({"gamma": gamma, "deterministic": deterministic, "seed": seed})
    opened, whole = load_player(player), open_log(log)
    whole.require_rewards("estimate")
    random = np.random.default_rng(options.seed)
    chooser = open_chooser(opened, whole, options.deterministic, random)
    unseen = unseen_part(opened, whole) if isinstance(opened, PolicyFile) else whole
    part = whole if unseen is None else unseen
    objection = _ALL_SEEN if unseen is None else ""
    with callers_state_kept(), GlobalStreams(options.seed):
        if whole.episodic:
            return estimate_episodes(chooser, part, options.gamma, random, objection)
        return estimate_decisions(chooser, part, random, objection)
