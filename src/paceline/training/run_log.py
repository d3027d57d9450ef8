"""Keeping a run's folder and console in step with its state."""

import time
from typing import Any

from paceline.algorithms.off_policy import ReplayLearner
from paceline.data.storage import write_atomically, writing
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.fingerprint import changed_options
from paceline.runs.folder import GoodCheckpoint, RunFolder
from paceline.runs.progress import ProgressLog, Row
from paceline.runs.replay_files import ReplayFiles
from paceline.runs.step_sample import StepSample
from paceline.runtime.files import delete_file
from paceline.training.kept_inputs import label_opponents
from paceline.training.state import RunState


class RunLog:
    """Writes a run's history, TensorBoard events, checkpoints and policy files."""

    resume_command: str | None = None  # what to tell the user in place of `paceline resume`

    def __init__(
        self, state: RunState, folder: RunFolder, config: ConfigFile, console: Console
    ) -> None:
        """Restore `state` from the folder's newest good checkpoint, if it has one."""
        from paceline.runs.events import EventLog  # a program that only acts needs no TensorBoard

        self.state, self.folder, self.console = state, folder, console
        self._options, self._config = state.run.options, config
        self.latest_row: Row = {}  # the row that `add_user_columns` adds to
        self.sample = StepSample()  # recent steps, from which a report shows what the policy does
        self._unsent: Row = {}  # the columns that have not been sent to TensorBoard yet
        buffers = {
            name: learner.replay
            for name, learner in state.learners.items()
            if isinstance(learner, ReplayLearner)
        }
        self._replay = ReplayFiles(folder, buffers, console.warn)
        checkpoint = folder.read_checkpoint(self._restore)
        counters = state.counters
        self._saved_step = counters.steps if checkpoint else None
        self._saved_at = time.perf_counter()
        self._progress = ProgressLog(
            folder.progress, counters.updates, console.warn, counters.trimmed
        )
        self._events = EventLog(folder.events)
        if not self._events.carry_on(counters.events_size, counters.events_checksum):
            if checkpoint:
                console.warn(
                    f"{self._events.path} is not whole. Writing it again from the history."
                )
            self._events.rewrite(folder.progress)
        stored_task, state.task = (
            state.task,
            config.task() | label_opponents(state.run.opponent_files),
        )
        if checkpoint:
            self._finish_resume(checkpoint, stored_task)
        elif state.run.initial:
            state.run.initial.write(folder.initial)
            self.save()
            console.say(f"Starting from {self._options.init_from}")
        if not checkpoint and (recorded := sum(map(len, buffers.values()))):
            console.say(f"Starting with {recorded:,} recorded observations in the replay buffer")
        config.write(folder.config)  # last, so that a resume that fails keeps the old options

    def add_row(self, metrics: Row) -> Row:
        """Write and show an update's row, with the latest values of the user's columns."""
        self.flush()
        self.latest_row = metrics
        row = self._progress.append(metrics | self.state.steering.logged)
        self._unsent = dict(row)
        self.console.show(row)
        return dict(row)

    def add_user_columns(self, metrics: Row) -> None:
        """Add columns from `Trainer.log` to the latest row, and to all later rows."""
        self.state.steering.logged |= metrics
        if self.latest_row:
            self._progress.replace_last(self.latest_row | self.state.steering.logged)
            self._unsent |= metrics | {"TotalEnvInteracts": self.latest_row["TotalEnvInteracts"]}

    def flush(self) -> None:
        """Send the latest row to TensorBoard. Call this only once the user can add no more columns
        to the row, because an event cannot be changed once it is written."""
        unsent, self._unsent = self._unsent, {}
        if unsent:
            self._events.append(unsent)

    def save_if_due(self) -> None:
        """Write a checkpoint if there are new steps and `checkpoint_every` seconds have passed."""
        self.flush()
        due = time.perf_counter() - self._saved_at >= self._options.checkpoint_every
        if due and self.state.counters.steps != (self._saved_step or 0):
            self.save()

    def save(self) -> None:
        self.flush()
        counters, keep = self.state.counters, self._options.keep_checkpoints
        counters.events_size, counters.events_checksum = self._events.size, self._events.checksum
        self.folder.write_checkpoint(
            counters.updates, self.state.describe() | self._replay.write(), keep
        )
        self._replay.prune()
        self._saved_step = counters.steps
        self._write_policies()
        self.sample.write(self.folder.sample)
        self._saved_at = time.perf_counter()

    def trim(self, most_bytes: float) -> None:
        """If the history, events and run.log together exceed `most_bytes`, halve each of them."""
        folder, counters = self.folder, self.state.counters
        logs = (folder.progress, self._events.path, folder.log)
        if sum(path.stat().st_size for path in logs if path.exists()) <= most_bytes:
            return
        self.flush()
        counters.trimmed = (counters.trimmed + counters.updates) // 2
        self._progress.trim(counters.trimmed)
        self._events.rewrite(folder.progress)
        with writing(folder.log), folder.log.open("a+b") as file:
            file.seek(file.tell() // 2)
            newer_lines = file.read().partition(b"\n")[2]
        write_atomically(folder.log, newer_lines)
        self.save()  # the checkpoint must record the new size of the events file

    def how_to_resume(self) -> str:
        step, saved = self.state.counters.steps, self._saved_step
        needed = [name for name in self._config.unsaved if name != "baseline"]  # it is measured
        command = self.resume_command or self.folder.resume_command(needed)
        if saved is None:
            return f"Stopped at step {step:,}, with no checkpoint. To start again: {command}"
        earlier = f" from step {saved:,}" if saved != step else ""
        return f"Stopped at step {step:,}, with a checkpoint{earlier}. To carry on: {command}"

    def summary(self) -> str:
        counters = self.state.counters
        environment = f"environment {counters.environment:.1f} s"
        if counters.acting and not counters.environment:  # one kernel did both, timed as acting
            environment = "environment"
        each = " in each actor" if self._options.actors else ""
        summary = f"{counters.steps:,} steps in {counters.elapsed:.1f} s"
        if counters.acting or self.state.run.judge_returns:  # else it learned from stored steps
            summary += (
                f": {environment} and acting {counters.acting:.1f} s{each}, learning "
                f"{counters.learning:.1f} s, waiting {counters.waiting:.1f} s"
            )
        summary += f"\nSaved in {self.folder.path}"
        if counters.steps < self._options.steps:
            summary += f"\n{self.how_to_resume()}"
        return summary

    def _restore(self, saved: dict[str, Any]) -> None:
        self.state.restore(saved)
        self._replay.restore(saved)

    def _finish_resume(self, checkpoint: GoodCheckpoint, stored_task: dict[str, str]) -> None:
        """Finish a resume: set damaged checkpoints aside, and see whether the task has changed."""
        state, folder, console = self.state, self.folder, self.console
        for path, fault in checkpoint.damaged.items():
            console.warn(
                f"{fault} It is kept as {folder.set_aside(path).name}, and the run goes back to "
                f"{checkpoint.path.name}."
            )
        console.say(f"Resuming from step {state.counters.steps:,}")
        # Older checkpoints do not record their task, so config.toml is the fallback.
        if changed := changed_options(state.task, stored_task, folder.read_config().task()):
            self._forget_old_task(changed)
        else:
            self._write_policies()

    def _forget_old_task(self, changed: list[str]) -> None:
        """Forget the scores and experience that the `changed` options have made obsolete."""
        state, notices = self.state, ["earlier scores no longer count for the best."]
        if state.best:
            kept = self.folder.best_until(state.counters.steps)
            state.policy_file(state.best).write(kept)
            notices.append(f"The best policy so far is kept as {kept.name}.")
        state.best = state.best_test_score = state.episode_stats.best_score = None
        if not all(name.startswith("eval_") for name in changed):
            state.leave_task()
            with writing(self.folder.sample):
                delete_file(self.folder.sample)
            if state.run.algorithm.replays:
                notices.append("The replay buffer starts empty.")
        # Earlier calls were meant for the old environment, and would override the new arguments.
        if {"env", "env_kwargs"} & set(changed) and state.steering.calls:
            state.steering.calls, state.steering.cut_short = [], None
            notices.append("Earlier call_envs are not repeated.")
        self.save()
        self.console.warn(f"The run's {' and '.join(changed)} changed, so {' '.join(notices)}")

    def _write_policies(self) -> None:
        self.state.policy_file().write(self.folder.policy)
        self.state.policy_file(self.state.best).write(self.folder.best)
