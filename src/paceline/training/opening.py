"""Assembling a run in its folder. Local runs, servers and `imitate` all do it here."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing

from paceline.algorithms import open_learners
from paceline.algorithms.off_policy import ReplayLearner
from paceline.collectors.base import Collector
from paceline.data.spaces.columns import is_observed
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder
from paceline.training.baseline import Baseline
from paceline.training.kept_inputs import keep_recorded
from paceline.training.loop import TrainingLoop
from paceline.training.options import Options
from paceline.training.rehearsal import Rehearsal
from paceline.training.run_log import RunLog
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
    baseline: Baseline | None = None,
    extras: Mapping[str, Checkpointed] | None = None,
    make_log: Callable[[RunState, RunFolder, ConfigFile, Console], RunLog] = RunLog,
) -> TrainingLoop:
    """Start a run in a locked folder, or restore it from the folder's newest good checkpoint.

    Args:
        resources: The stack that will close the learners.
        open_collector: Makes the source of experience, when the loop first needs some.
        headline: The run's first line on the console. `notices` follow it as warnings.
        baseline: The user's rule, already measured.
        extras: Further objects to store in checkpoints, by key.
    """
    options = run.options
    rehearsal = resources.enter_context(closing(Rehearsal(run)))
    if not folder.config.exists():  # written first, so a run killed during setup can be resumed
        config.write(folder.config)
    console = Console(folder.log, options.steps, quiet=options.quiet)
    if not options.remote:
        keep_recorded(folder, run.recorded)
    console.say(headline)
    for notice in notices:
        console.warn(notice)
    for space in (spec.actions.space for spec in run.specs.values()):
        if run.initial and is_observed(space):
            console.warn(
                f"Actions stay within the range of the log that init_from learned from, {space}. "
                "To allow more, give read_log the whole action_space, and learn from that."
            )

    if options.learners > 1:  # the learner processes use the GPUs; this process only keeps copies
        options = options.with_values(device="cpu")
    initial = {name: p.weights for name, p in run.initial.policies.items()} if run.initial else None
    learners = resources.enter_context(
        open_learners(run.specs, run.algorithm, options, options.seed, initial)
    )
    for name, learner in learners.items():
        if name in run.recorded and isinstance(learner, ReplayLearner):
            learner.start_from_log(run.recorded.pop(name))

    state = RunState(run, learners, extras or {})
    log = make_log(state, folder, config, console)
    if baseline:
        baseline.announce(log)
    return TrainingLoop(state, log, open_collector, rehearsal, baseline)
