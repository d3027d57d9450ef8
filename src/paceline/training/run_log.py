"""Keeping a run's folder and console in step with its state."""

import time
from typing import Any

from paceline.algorithms.off_policy import ReplayLearner
from paceline.data.storage import write_atomically, writing
from paceline.options import RunOptions
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.fingerprint import changed_options
from paceline.runs.folder import GoodCheckpoint, RunFolder
from paceline.runs.progress import ProgressLog, Row
from paceline.runs.replay_files import ReplayFiles
from paceline.training.state import RunState


def open_console(folder: RunFolder, config: ConfigFile, options: RunOptions) -> Console:
    """A new run's first writes. The config comes first, so that even now a kill leaves a run."""
    if not folder.config.exists():
        config.write(folder.config)
    return Console(folder.log, options.steps, quiet=options.quiet)


class RunLog:
    """The writer of a run's rows, checkpoints and policy files."""

    def __init__(
        self,
        state: RunState,
        folder: RunFolder,
        config: ConfigFile,
        console: Console,
        resume_command: str | None = None,
        inputs: dict[str, str] | None = None,
    ) -> None:
        """Restore `state` from the folder's newest good checkpoint, if it has one.

        `inputs` has labels for those parts of the task that `config` only points to.
        """
        from paceline.runs.events import EventLog  # a program that only acts needs no TensorBoard

        self.state, self.folder, self.console = state, folder, console
        self._options: RunOptions = state.run.options
        self._config, self._resume_command = config, resume_command
        self._task = config.task() | (inputs or {})
        self._latest: Row = {}
        self._unsent: Row = {}  # to TensorBoard
        learners = state.learners.items()
        buffers = {name: own.replay for name, own in learners if isinstance(own, ReplayLearner)}
        self._replay = ReplayFiles(folder, buffers, console.warn)
        checkpoint = folder.read_checkpoint(self._restore)
        counters = state.counters
        self._saved_step, self._saved_at = (
            counters.steps if checkpoint else None,
            time.perf_counter(),
        )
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
        if checkpoint:
            self._go_back_to(checkpoint)
        state.task = self._task
        if not checkpoint and state.run.initial:
            state.run.initial.write(folder.initial)
            self.save()
            console.say(f"Starting from {self._options.init_from}")
        if not checkpoint and (recorded := sum(map(len, buffers.values()))):
            console.say(f"Starting with {recorded:,} recorded observations in the replay buffer")
        config.write(folder.config)  # what a resume changed, now that it has proved to fit

    def add_row(self, metrics: Row) -> Row:
        """Write and show an update's row, with the user's own columns as they stand."""
        self.flush()
        self._latest = metrics
        row = self._progress.append(metrics | self.state.steering.logged)
        self._unsent = dict(row)
        self.console.show(row)
        return dict(row)

    def reopen_row(self, row: Row) -> None:
        """The user gets the checkpoint's latest row again, and may add to it."""
        self._latest = row

    def log(self, metrics: Row) -> None:
        """Add the user's own columns to the latest row, and to those to come."""
        self.state.steering.logged |= metrics
        if self._latest:
            self._progress.replace_last(self._latest | self.state.steering.logged)
            self._unsent |= metrics | {"TotalEnvInteracts": self._latest["TotalEnvInteracts"]}

    def flush(self) -> None:
        """An event cannot be changed, so a row's waits until the user has had the row."""
        unsent, self._unsent = self._unsent, {}
        if unsent:
            self._events.append(unsent)

    def save_if_due(self) -> None:
        """Between updates. A server also asks while it waits, as the next may never come."""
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
        self._saved_at = time.perf_counter()

    def trim(self, most_bytes: float) -> None:
        """Once the three logs are larger in all, drop the older half of each."""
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
        self.save()  # which records the events' new size

    def how_to_resume(self) -> str:
        step, saved = self.state.counters.steps, self._saved_step
        command = self._resume_command or self.folder.resume_command(self._config.unsaved)
        if saved is None:
            return f"Stopped at step {step:,}, with no checkpoint. To start again: {command}"
        earlier = f" from step {saved:,}" * (saved != step)
        return f"Stopped at step {step:,}, with a checkpoint{earlier}. To carry on: {command}"

    def summary(self) -> str:
        c = self.state.counters
        each = " in each actor" if self.state.run.options.actors else ""
        # One kernel does both for a compiled environment.
        apart = f" {c.environment:.1f} s" * bool(c.environment or not c.acting)
        summary = (
            f"{c.steps:,} steps in {c.elapsed:.1f} s: environment{apart} and acting "
            f"{c.acting:.1f} s{each}, learning {c.learning:.1f} s, waiting {c.waiting:.1f} s\n"
            f"Saved in {self.folder.path}"
        )
        return summary + f"\n{self.how_to_resume()}" * (c.steps < self._options.steps)

    def _restore(self, saved: dict[str, Any]) -> None:
        self.state.restore(saved)
        self._replay.restore(saved)

    def _go_back_to(self, checkpoint: GoodCheckpoint) -> None:
        """Make the folder agree with the state just restored, and that with the task at hand."""
        state, folder, console = self.state, self.folder, self.console
        for path, fault in checkpoint.damaged.items():
            console.warn(
                f"{fault} It is kept as {folder.set_aside(path).name}, and the run goes back to "
                f"{checkpoint.path.name}."
            )
        console.say(f"Resuming from step {state.counters.steps:,}")
        # Older checkpoints do not record their task, and config.toml still has it.
        changed = changed_options(self._task, state.task, folder.read_config().task())
        state.task = self._task
        if changed:
            self._leave_behind(changed)
        else:
            self._write_policies()

    def _leave_behind(self, changed: list[str]) -> None:
        """Drop what no longer holds, now that these options of the task have changed."""
        state, notices = self.state, ["earlier scores no longer count for the best."]
        if state.best:
            kept = self.folder.best_until(state.counters.steps)
            state.policy_file(state.best).write(kept)
            notices.append(f"The best policy so far is kept as {kept.name}.")
        state.best = state.best_test_score = state.episode_stats.best_score = None
        if not all(name.startswith("eval_") for name in changed):
            state.leave_task()
            if state.run.algorithm.replays:
                notices.append("The replay buffer starts empty.")
        # They were meant for the old environment, and would override the new one's arguments.
        if {"env", "env_kwargs"} & set(changed) and state.steering.calls:
            state.steering.calls, state.steering.cut_short = [], None
            notices.append("Earlier call_envs are not repeated.")
        self.save()
        self.console.warn(f"The run's {' and '.join(changed)} changed, so {' '.join(notices)}")

    def _write_policies(self) -> None:
        state, folder = self.state, self.folder
        state.policy_file(state.requests[-1]).write(folder.policy)
        state.policy_file(state.best or state.requests[-1]).write(folder.best)
