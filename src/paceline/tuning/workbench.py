"""What a search does inside a worker process: training runs, and scoring their policies."""

import copy
import io
import math
import shutil
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from paceline.acting.players import RANDOM, Player
from paceline.acting.policy import Policy, file_of
from paceline.algorithms import look_up_algorithm
from paceline.envs import EnvSource
from paceline.errors import PacelineError, TrainingError
from paceline.evaluation.contestant import Contestant
from paceline.evaluation.periodic import TRIAL_GAMES, are_rivals
from paceline.evaluation.play import evaluate, play_about
from paceline.evaluation.result import Evaluation
from paceline.runs.comparison import Comparison
from paceline.runs.folder import RunFolder
from paceline.runs.policies import load_player
from paceline.runs.step_sample import StepSample
from paceline.runtime.files import despite_readers
from paceline.runtime.machine import working_folder
from paceline.training.baseline import name_and_label
from paceline.training.options import Options
from paceline.training.run import Run
from paceline.training.trainer import Trainer
from paceline.tuning.ledger import Ending, Job, Outcome, Pace, Plan, Stage
from paceline.tuning.space import RANGES

Scenarios = list[dict[str, Any]]

_EARLY_SHARE = 0.4  # of a trial's steps, after which it may be pruned
_WARM_UP_STEPS = 8  # the length of the episodes that load the kernels
# The median over this many updates is not misled by one that had to compile a kernel.
_PILOT_UPDATES = 3
_MOST_TIMED_EPISODES = 256
_RULE_STEPS = 2000  # for the rule's curves in a report
_LONGEST_MESSAGE = 4000


@dataclass(frozen=True)
class Workbench:
    """The user's task, with the calls that a worker answers."""

    env: object
    fixed: dict[str, Any]  # the user's options
    baseline: Player | None
    # The first half of the user's scenarios makes the choices, and the second half judges them.
    scenarios: tuple[Scenarios, Scenarios] | None
    work: Path  # the folder for runs

    def warm_up(self, name: str) -> bool:
        """Take a few steps of all that is to come, which compiles it and shows what is broken."""
        with _contained():
            brief = {"max_episode_steps": _WARM_UP_STEPS}
            if self.baseline is not None:
                self._play(RANDOM, 1, 0, Stage.PILOT, baseline=self.baseline, **brief)
            with self._trainer(name, steps=1, rollout_len=2, **brief, **self._eager()) as trainer:
                list(trainer)
            self._play(trainer.policy, 1, 0, Stage.DONE, **brief)  # in the other scenarios
            despite_readers(shutil.rmtree, self.work / name)
        return True

    def pilot(self, name: str, seed: int, seconds: float, most_seconds: float) -> Pace:
        """Train the defaults for about `seconds`, and time that and the episodes that follow."""
        with _contained():
            began, rows = time.perf_counter(), []
            with self._trainer(name, seed=seed, **self._eager()) as trainer:
                for row in trainer:
                    rows.append(row)
                    elapsed, has_enough = row["Time"], len(rows) >= _PILOT_UPDATES
                    next_end = elapsed * (1 + 1 / len(rows))
                    if (has_enough and elapsed > seconds) or next_end > most_seconds:
                        break
            setup_seconds = max(0.0, time.perf_counter() - began - rows[-1]["Time"])
            policy, config = trainer.policy, RunFolder(self.work / name).read_config().values
            despite_readers(shutil.rmtree, self.work / name)
            alone = with_rule = self._time_episodes(policy, None, seed, seconds / 6)
            if self.baseline is not None:
                with_rule = self._time_episodes(policy, self.baseline, seed, seconds / 6)
            return Pace(
                steps_per_second=median(row["StepsPerSec"] for row in rows),
                steps_per_update=rows[-1]["TotalEnvInteracts"] / len(rows),
                setup_seconds=setup_seconds,
                episode_seconds=alone,
                rule_episode_seconds=max(0.0, with_rule - alone),
                defaults={n: config[n] for n in RANGES if not isinstance(config.get(n, ""), str)},
                has_gaussians=any(s.actions.gaussians for s in file_of(policy).specs.values()),
                is_zero_sum=self._is_zero_sum(policy, seed),
            )

    def run(self, job: Job, plan: Plan) -> Outcome:
        """Train and score a job. Its failure is an outcome like any other."""
        began = time.perf_counter()
        outcome = Outcome(job=job, ending=Ending.FAILED, seconds=0.0)
        try:
            with _contained() as warnings:
                outcome.ending = self._train_and_score(outcome, plan, began + job.seconds)
            outcome.message = warnings.getvalue()[:_LONGEST_MESSAGE]
        except PacelineError as error:
            outcome.message = str(error)
        except Exception:
            outcome.message = traceback.format_exc()[-_LONGEST_MESSAGE:]
        outcome.seconds = time.perf_counter() - began
        return outcome

    def examine(self, path: Path, episodes: int, seed: int, plan: Plan) -> Evaluation:
        """Measure the policy that the user gets against the rule, and store that for its report."""
        run, folder, rule = Run(path, self.fixed.get("model")), RunFolder(path), self.baseline
        result = self._play(
            run.policy, episodes, seed, Stage.DONE, baseline=rule, **_opponents(plan)
        )
        if rule is None or result.baseline is None:
            return result
        # A report takes the returns to be independent, which those of one scenario are not.
        returns, rule_returns = (
            side.scenario_returns if self.scenarios else side.returns
            for side in (result, result.baseline)
        )
        elsewhere = self.fixed.get("eval_env") is not None or self.fixed.get("eval_env_kwargs")
        Comparison(
            *name_and_label(rule, load_player(rule)),
            rule_returns=rule_returns,
            returns=returns,
            steps=int(run.history[-1]["TotalEnvInteracts"]),
            seed=seed,
            on_eval_env=bool(elsewhere or self.scenarios) or plan.pace.is_zero_sum,
            against_random=plan.pace.is_zero_sum,
            of_scenarios=bool(self.scenarios),
            task=folder.read_config().task(),
        ).write(folder)
        # The rule plays again for its curves, so a quarter as many episodes must do.
        sample = self._sample_of(rule, run.policy, math.ceil(len(result.returns) / 4), seed, plan)
        sample.write(folder.rule_sample)
        return result

    def close(self) -> None:
        """Every call closes what it opens, so nothing is left."""

    def _train_and_score(self, outcome: Outcome, plan: Plan, give_up_at: float) -> Ending:
        job = outcome.job

        def score(policy: Policy, episodes: int) -> float:
            played = self._play(policy, episodes, job.episode_seed, job.stage, **_opponents(plan))
            if not math.isfinite(played.mean_return):
                raise TrainingError(f"The policy's mean return was {played.mean_return}.")
            return played.mean_return

        with self._trainer(job.folder, seed=job.seed, steps=job.steps, **job.changes) as trainer:
            for row in trainer:
                progress = row["TotalEnvInteracts"] / job.steps
                if progress >= 1:
                    continue
                if time.perf_counter() > give_up_at:
                    return Ending.OUT_OF_TIME
                is_unseen_trial = job.stage is Stage.TRIALS and outcome.early_score is None
                if is_unseen_trial and progress >= _EARLY_SHARE:
                    outcome.early_score = score(trainer.policy, math.ceil(plan.episodes / 2))
                    if job.bar is not None and outcome.early_score < job.bar:
                        return Ending.PRUNED
        began = time.perf_counter()
        outcome.score = score(trainer.policy, plan.episodes)
        outcome.episode_seconds = (time.perf_counter() - began) / plan.episodes
        return Ending.COMPLETE

    def _trainer(self, name: str, **options: Any) -> Trainer:
        # The other cores are busy with other runs. Neither option changes what a run learns.
        one_core = {"actors": 0, "threads": 1} if self.fixed.get("ray_address") is None else {}
        values: dict[str, Any] = {**one_core, **self.fixed, **options}
        values |= {"out": self.work / name, "quiet": True}
        # An environment or algorithm that is an object must not carry anything from run to run.
        if "algo" in values:
            values["algo"] = copy.deepcopy(values["algo"])
        return Trainer(copy.deepcopy(self.env), config=None, **values)

    def _eager(self) -> dict[str, int]:
        """The options with which a run learns from its first step on, as a timed run must."""
        replays = look_up_algorithm(self.fixed.get("algo") or "ppo").replays
        return {"learning_starts": 0} if replays else {}

    def _play(
        self, player: Player, episodes: int, seed: int, stage: Stage, **arguments: Any
    ) -> Evaluation:
        options = Options.parse(self.fixed)
        env, env_kwargs = options.eval_env, options.eval_env_kwargs
        if env is None:
            env, env_kwargs = self.env, options.env_kwargs | env_kwargs
        usual: dict[str, Any] = {
            "env_kwargs": env_kwargs,
            "max_episode_steps": options.max_episode_steps,
            "info_sums": options.info_sums,
            "opponents": options.opponents,
        }
        if self.scenarios:
            choosing, judging = self.scenarios
            usual["scenarios"] = judging if stage in (Stage.VERDICT, Stage.DONE) else choosing
        return evaluate(player, copy.deepcopy(env), episodes, seed, **usual | arguments)

    def _sample_of(
        self, rule: Player, policy: Policy, most_episodes: int, seed: int, plan: Plan
    ) -> StepSample:
        """Some of the rule's steps in the environment of training, where the policy's are from."""
        options, sample = Options.parse(self.fixed), StepSample()
        source = EnvSource.of(
            copy.deepcopy(self.env), options.env_kwargs, options.max_episode_steps
        )
        course = (source, seed, _opponents(plan).get("opponents", options.opponents))
        contestant = Contestant(load_player(rule), sample=sample)
        play_about(_RULE_STEPS, contestant, file_of(policy).specs, *course, most_episodes)
        return sample

    def _time_episodes(
        self, policy: Policy, rule: Player | None, seed: int, seconds: float
    ) -> float:
        """The time of an episode, from ever more of them until they take a third of `seconds`."""
        episodes = 1
        while True:
            began = time.perf_counter()
            self._play(policy, episodes, seed, Stage.PILOT, baseline=rule)
            elapsed = time.perf_counter() - began
            if elapsed > seconds / 3 or episodes >= _MOST_TIMED_EPISODES:
                return elapsed / episodes
            episodes *= 4

    def _is_zero_sum(self, policy: Policy, seed: int) -> bool:
        """Whether the policy plays all sides of a game in which the returns cancel out."""
        agents = sum(len(spec.agents) for spec in file_of(policy).specs.values())
        if agents == 1 or self.fixed.get("opponents"):
            return False
        return any(
            are_rivals(self._play(player, TRIAL_GAMES, seed, Stage.PILOT, deterministic=False))
            for player in (RANDOM, policy)
        )


def _opponents(plan: Plan) -> dict[str, Player]:
    """Against itself, a policy scores 0 in a zero-sum game however well it plays."""
    return {"opponents": RANDOM} if plan.pace.is_zero_sum else {}


@contextmanager
def _contained() -> Iterator[io.StringIO]:
    """Collect a run's warnings, and undo any change of directory that its environment makes."""
    try:
        with chdir(Path(*working_folder())), redirect_stderr(io.StringIO()) as warnings:
            yield warnings
    except KeyboardInterrupt:  # a Trainer heeds the terminal's Ctrl-C, which the search gets too
        sys.exit(1)
