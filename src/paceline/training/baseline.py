"""A run's `baseline`: measuring the rule before training, and the final policy against it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from paceline.acting.players import RANDOM, OpenPlayer
from paceline.acting.policy_file import PolicyFile
from paceline.data.seeds import Stream, derive_seed
from paceline.data.storage import writing
from paceline.envs import Task
from paceline.errors import FileError, OptionError
from paceline.evaluation.contestant import Contestant
from paceline.evaluation.display import counted, estimate, number, verdict_of
from paceline.evaluation.periodic import Arena
from paceline.evaluation.play import play_about, saying_where
from paceline.runs.comparison import Comparison
from paceline.runs.config_file import ConfigFile
from paceline.runs.fingerprint import changed_options, label
from paceline.runs.folder import RunFolder
from paceline.runs.intervals import mean_interval
from paceline.runs.policies import load_player
from paceline.runs.step_sample import StepSample
from paceline.runtime.files import delete_file
from paceline.training.kept_inputs import label_opponents, with_files
from paceline.training.options import Options
from paceline.training.run_log import RunLog
from paceline.training.setup import ResolvedRun

_MOST_EPISODES = 1000
# A policy's episodes may be far longer than the rule's. It stops at this many times its steps.
_POLICY_ALLOWANCE = 3


class Baseline:
    """The rule's returns in episodes that have no part in training or in choosing a policy.

    The rule plays before training has opened its environments, and the policy after it has closed
    them. So one simulator is enough, and training goes exactly as it would without a rule.
    """

    _comparison: Comparison

    def __init__(self, run: ResolvedRun[Options], task: Task | None) -> None:
        options = run.options
        if task:
            task.release()
        opponents = with_files(options.opponents, run.opponent_files)
        self._arena = Arena(options.with_values(opponents=opponents), run.specs, task)
        self._specs, self._sample = run.specs, StepSample()
        self._is_new = False  # whether the rule has just been measured
        # A 25th of the run's steps. A short run spends more, or its interval would say nothing.
        self._enough_steps = min(max(options.steps / 25, min(options.steps / 2, 5000)), 200_000)

    @classmethod
    def open(
        cls,
        run: ResolvedRun[Options],
        task: Task | None,
        config: ConfigFile,
        resumed: RunFolder | None = None,
    ) -> "Baseline | None":
        """Measure the run's rule, if it has one. Nothing is written yet.

        The measurement in a `resumed` folder is kept, unless the task or the rule has changed. It
        is all that the comparison needs, so a rule that was a Python object need not come again.
        """
        options, stored = run.options, None
        player = None if "baseline" in run.algorithm.own_options else options.baseline
        with suppress(FileError):  # a damaged measurement is as good as none
            stored = Comparison.read(resumed) if resumed else None
        if stored and stored.of_scenarios:  # a run has no scenarios to play its policy in again
            stored = None
        if player is None and stored is None:
            return None
        task_labels = config.task() | label_opponents(run.opponent_files)
        task_labels.pop("eval_episodes", None)
        changed = changed_options(task_labels, stored.task) if stored else []
        if player is None and changed:
            raise OptionError(
                f"The run's {' and '.join(changed)} changed, so its rule must be measured again. "
                "Pass baseline=... (--baseline on the command line). To go on without a rule, "
                "delete baseline.json from the run's folder."
            )
        baseline = cls(run, task)
        if player is not None:
            rule = load_player(player)
            name, rule_label = name_and_label(player, rule)
            if stored is None or changed or stored.label != rule_label:
                stored = baseline._measure_rule(rule, options, name, rule_label, task_labels)
        assert stored
        baseline._comparison = stored
        return baseline

    def announce(self, log: RunLog) -> None:
        """Store the rule's measurement in the run's folder, and show it."""
        comparison, folder = self._comparison, log.folder
        if self._is_new or comparison.steps != log.state.counters.steps:
            self._comparison = comparison = replace(comparison, returns=None, steps=0)
            comparison.write(folder)
        if self._is_new:
            with writing(folder.rule_sample):
                delete_file(folder.rule_sample)
            self._sample.write(folder.rule_sample)
        returns = comparison.rule_returns
        log.console.say(
            f"The rule, {comparison.name}, has a mean return of "
            f"{estimate(fmean(returns), mean_interval(returns))}, over {self._where(len(returns))}"
        )
        if not comparison.on_eval_env:  # otherwise it is not comparable with training's returns
            log.console.rule_return = fmean(returns)

    def compare_policy(self, log: RunLog) -> None:
        """Play the run's latest policy in the rule's episodes, and store and show the answer."""
        comparison, steps = self._comparison, log.state.counters.steps
        if not comparison.returns or comparison.steps != steps:
            contestant = Contestant(log.state.policy_file())
            episodes = len(comparison.rule_returns)
            enough_steps = _POLICY_ALLOWANCE * self._enough_steps
            try:
                returns = self._play(contestant, comparison, episodes, enough_steps)
            except Exception as error:  # the run is whole, so it is still returned to the user
                reason = f"{type(error).__name__}: {error}"
                log.console.warn(f"The policy could not be compared with the rule. {reason}")
                return
            comparison = replace(comparison, returns=returns, steps=steps)
            comparison.write(log.folder)
        returns = comparison.returns or []
        means = (number(fmean(side[: len(returns)])) for side in (returns, comparison.rule_returns))
        log.console.say(
            f"The policy is {verdict_of(comparison)}\n"
            f"Mean return {' against '.join(means)}, over {self._where(len(returns))}"
        )

    def _measure_rule(
        self,
        rule: OpenPlayer,
        options: Options,
        name: str,
        rule_label: str,
        task: Mapping[str, str],
    ) -> Comparison:
        with saying_where("While the baseline played"):
            against_random = self._arena.needs_random_opponents(rule)
            elsewhere = options.eval_env is not None or bool(options.eval_env_kwargs)
            comparison = Comparison(
                name,
                rule_label,
                [],
                seed=derive_seed(options.seed, Stream.BASELINE) % 2**31,
                on_eval_env=elsewhere or against_random,
                against_random=against_random,
                task=dict(task),
            )
            contestant = Contestant(rule, must_be_legal=True, sample=self._sample)
            returns = self._play(contestant, comparison, _MOST_EPISODES, self._enough_steps)
        self._is_new = True
        return replace(comparison, rule_returns=returns)

    def _play(
        self, contestant: Contestant, comparison: Comparison, episodes: int, enough_steps: float
    ) -> list[float]:
        opponents = RANDOM if comparison.against_random else self._arena.opponents
        course = (self._arena.source, comparison.seed, opponents)
        played = play_about(enough_steps, contestant, self._specs, *course, most_episodes=episodes)
        # The seats take turns, so that a list that is cut short still has each equally often.
        return [game.player_return for games in zip(*played, strict=False) for game in games]

    def _where(self, episodes: int) -> str:
        played = counted(episodes, "episode")
        if self._comparison.against_random:
            return f"{played} against random players"
        return (
            f"{played} of the evaluation's environment" if self._comparison.on_eval_env else played
        )


def name_and_label(player: object, rule: OpenPlayer) -> tuple[str, str]:
    """A name for people, and a label that is equal for equal rules. `rule` is `player`, loaded."""
    if isinstance(rule, PolicyFile):
        weights = [(p.weights.parameters, p.weights.scaling) for p in rule.policies.values()]
        return str(player) if isinstance(player, str | os.PathLike) else "a policy", label(weights)
    if isinstance(rule, str):
        return rule, rule
    rule_label = label(rule)
    return rule_label.rpartition(" #")[0], rule_label
