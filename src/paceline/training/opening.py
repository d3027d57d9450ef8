"""Assembling a resolved run in its folder."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

from paceline.collectors.base import Collector
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder
from paceline.training.loop import TrainingLoop
from paceline.training.options import Options
from paceline.training.run_log import RunLog, open_console
from paceline.training.setup import ResolvedRun
from paceline.training.state import Checkpointed, RunState


def open_run(
    run: ResolvedRun[Options],
    folder: RunFolder,
    config: ConfigFile,
    resources: ExitStack,
    open_collector: Callable[[], Collector],
    *,
    headline: str,
    notices: Iterable[str] = (),
    extras: Mapping[str, Checkpointed] | None = None,
    make_log: Callable[[RunState, RunFolder, ConfigFile, Console], RunLog] = RunLog,
) -> TrainingLoop:
    """Start a run in a claimed folder, or restore it from its newest good checkpoint."""
    console = open_console(folder, config, run.options)
    console.say(headline)
    for notice in notices:
        console.warn(notice)
    learners = resources.enter_context(run.open_learners())
    state = RunState(run, learners, 1, extras)
    return TrainingLoop(make_log(state, folder, config, console), open_collector)
