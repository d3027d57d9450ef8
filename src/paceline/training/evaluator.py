"""Evaluation during training."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean

from paceline.acting.policy import Policy
from paceline.data.model_spec import ModelSpec
from paceline.envs import EnvSource, Task
from paceline.errors import OptionError
from paceline.runs.progress import Row
from paceline.training.evaluation import check_fit, evaluate, inspect_for
from paceline.training.opponents import open_opponents
from paceline.training.options import Options

SCORE, LENGTH = "AverageTestEpRet", "TestEpLen"


class Evaluator:
    """Plays the same episodes each time, in an environment of its own, with a copy of the policy.

    So scores differ only as the policies do, and training never notices.
    """

    def __init__(self, options: Options, specs: Mapping[str, ModelSpec], task: Task | None) -> None:
        """`task` is that of training, if there is one. Refuses now what could not be evaluated."""
        ours = task and task.source
        env, kwargs = options.eval_env, options.eval_env_kwargs
        if env is None and ours and ours.instance is None:
            env, kwargs = ours.text or ours.origin, options.env_kwargs | kwargs
        if env is None or (ours and env is ours.instance):
            raise OptionError(
                "eval_every needs an environment that training does not step. Give eval_env."
            )
        source = EnvSource.of(env, kwargs, None)
        own = inspect_for(specs, source, options.seed)
        own.release()
        check_fit(specs, own, without=open_opponents(options.opponents, own))
        self.env, self._every = source.text or env, options.eval_every or 1
        self._play = partial(
            evaluate,
            env=self.env,
            episodes=options.eval_episodes,
            seed=options.seed,
            env_kwargs=kwargs,
            opponents=options.opponents,
        )

    def is_due(self, steps_before: int, steps: int) -> bool:
        return steps // self._every > steps_before // self._every

    def measure(self, policy: Policy) -> Row:
        result = self._play(policy)
        return {SCORE: result.mean_return, LENGTH: fmean(result.lengths)}
