"""Evaluation during training."""

import math
from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from paceline.acting.players import RANDOM
from paceline.acting.policy import Policy
from paceline.data.model_spec import ModelSpec
from paceline.envs import EnvSource, Task
from paceline.envs.in_use import InUseError
from paceline.errors import OptionError
from paceline.evaluation.opponents import open_opponents
from paceline.evaluation.play import check_fit, evaluate, inspect_for
from paceline.evaluation.result import Evaluation
from paceline.options import CommonOptions
from paceline.runs.progress import Row

SCORE, LENGTH = "AverageTestEpRet", "TestEpLen"
LIKELIEST, SAMPLED = "TestEpRetLikeliest", "TestEpRetSampled"
EVALUATION_COLUMNS = (SCORE, LENGTH, LIKELIEST, SAMPLED)
_NEEDS_OWN_ENV = (
    "eval_every needs an environment that training does not step. Give a separate one as "
    "eval_env, or leave eval_every out and evaluate after the run."
)
_TRIAL_GAMES = 32  # enough that agents who earn independently are not taken for rivals


class Evaluator:
    """Plays the same episodes each time, in an environment of its own, with a copy of the policy.

    So scores differ only as the policies do, and training never notices.
    """

    def __init__(
        self, options: CommonOptions, specs: Mapping[str, ModelSpec], task: Task | None
    ) -> None:
        """`task` is that of training, if there is one. Refuses now what could not be evaluated."""
        ours = task and task.source
        env, kwargs = options.eval_env, options.eval_env_kwargs
        if env is None and ours and ours.instance is None:
            env, kwargs = ours.text or ours.origin, options.env_kwargs | kwargs
        if env is None:
            raise OptionError(_NEEDS_OWN_ENV)
        source = EnvSource.of(env, kwargs, None)
        try:
            own = inspect_for(specs, source, options.seed)
        except InUseError:
            raise OptionError(_NEEDS_OWN_ENV) from None
        own.release()
        check_fit(specs, own, without=open_opponents(options.opponents, own))
        self.env, self._every = source.text or env, options.eval_every or 1
        self._episodes, self._opponents = options.eval_episodes, options.opponents
        self._play = partial(
            evaluate,
            env=self.env,
            seed=options.seed,
            env_kwargs=kwargs,
            max_episode_steps=options.max_episode_steps,
        )
        plays_itself = len(own.spaces) > 1 and not options.opponents
        # Whether one agent's gain is another's loss. None until some games have shown it.
        self._rivals = None if plays_itself else False

    def is_due(self, steps_before: int, steps: int) -> bool:
        return steps // self._every > steps_before // self._every

    def measure(self, policy: Policy) -> Row:
        """The score is that of the likeliest actions, unless sampled ones are clearly better."""
        opponents = self._opponents_for(policy)
        likeliest, sampled = (
            self._play(policy, episodes=self._episodes, deterministic=mode, opponents=opponents)
            for mode in (True, False)
        )
        gains = np.subtract(sampled.returns, likeliest.returns)
        standard_error = gains.std() / math.sqrt(max(1, len(gains) - 1))
        scored = sampled if gains.mean() > 2 * standard_error else likeliest
        return {
            SCORE: scored.mean_return,
            LENGTH: fmean(scored.lengths),
            LIKELIEST: likeliest.mean_return,
            SAMPLED: sampled.mean_return,
        }

    def _opponents_for(self, policy: Policy) -> Any:
        """Rivals' returns cancel out, however well they play. So they meet a fixed opponent."""
        for player in (RANDOM, policy):  # random play may never score
            if self._rivals is None:
                games = self._play(player, episodes=_TRIAL_GAMES, deterministic=False)
                self._rivals = _are_rivals(games)
        return RANDOM if self._rivals else self._opponents


def _are_rivals(games: Evaluation) -> bool | None:
    """Whether the agents' returns cancel out, in all or for some pair. None if no return varied."""
    returns = np.array([own for own in games.agent_returns.values() if np.ptp(own)])
    if len(returns) < 2:
        return False if len(returns) else None
    cancel_out = returns.sum(axis=0).var() < 0.1 * returns.var(axis=1).sum()
    return bool(cancel_out or np.corrcoef(returns).min() < -0.9)
