"""`improve`: learning a better policy than the one that wrote a log, from the log alone."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from paceline.algorithms.dqn import Dqn
from paceline.algorithms.improvement import COPYING, Improvement
from paceline.algorithms.logged_bandit import LoggedBandit
from paceline.algorithms.off_policy import OffPolicy
from paceline.algorithms.sac import Sac
from paceline.data.model_spec import BUILT_IN_MODELS, SOLE_AGENT, ModelSpec
from paceline.data.seen_episodes import SeenEpisodes
from paceline.data.sources import Source
from paceline.data.storage import PathLike
from paceline.envs.policy_mapping import PolicySpaces
from paceline.errors import OptionError
from paceline.logs import Log, open_log
from paceline.offline.aside import part_to_learn_from
from paceline.offline.demonstrations import DatasetCollector
from paceline.options import ModelOptions
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder
from paceline.runtime.machine import working_folder
from paceline.training.loop import Callback, TrainingLoop, check_callback
from paceline.training.opening import open_run
from paceline.training.options import Options
from paceline.training.run import Run
from paceline.training.setup import resolve

IMPROVE_OPTIONS = (
    *("steps", "seed", "out", "checkpoint_every", "keep_checkpoints", "quiet"),
    *("gamma", "lr", "vf_lr", "minibatch_size", "tau", "n_step", "max_grad_norm", "joint_choices"),
    *ModelOptions.model_fields,
    *("normalize_obs", "engine", "device", "threads"),
)
_FAMILIES: dict[str, type[OffPolicy]] = {"sac": Sac, "dqn": Dqn, "bandit": LoggedBandit}
_UPDATES = 50
# By default there is a gradient step for every few rows, within these limits.
_ROWS_A_STEP, _FEWEST_STEPS, _MOST_STEPS = 4, 8000, 50_000
_FEW_FEATURES = 16
# A reward reaches one step further back for every 1 / tau gradient steps, and there are few.
_QUICK_TAU = 0.05
# A logger's noise moves the values only a little, and a slower critic would not learn that in time.
_QUICK_CRITIC_RATE = 4e-3


def improve(log: Log | PathLike, *, callback: Callback | None = None, **options: object) -> Run:
    """Learn a better policy from a log alone, and save the run in a new folder.

    A quarter of the episodes is kept aside, and `estimate` judges the policy only on those. Where
    the log cannot show a better action, the policy is a copy of the logger, and the run says so.

    Args:
        log: A Log from `read_log`, or the folder of a server that has recordings.
        callback: As in `train`.
        **options: Those that `paceline improve --help` lists, such as `out`, `gamma` and `seed`.
            Here `steps` counts gradient steps. See docs/logs.md.
    """
    check_callback(callback)
    given, base = Options.parse(options), Path(*working_folder())
    if refused := sorted(given.model_fields_set - {*IMPROVE_OPTIONS}):
        raise OptionError(f"improve has no use for {', '.join(refused)}.")
    log = open_log(log)
    log.require_rewards("improve")
    part = part_to_learn_from(log)
    chosen = _with_defaults(given, part)
    family = _FAMILIES[chosen.algo]()
    spaces = PolicySpaces((SOLE_AGENT,), log.observation_space, log.action_space)
    run = resolve({SOLE_AGENT: spaces}, family, chosen, None)
    collector = _collector(part, run.specs[SOLE_AGENT], chosen.rollout_len)
    seen = SeenEpisodes.of(part.keys)
    run = replace(run, algorithm=Improvement(family), judge_returns=False, seen=seen)
    config = replace(ConfigFile.of(None, run.options), labels={"log": log.name})
    rows = f"all {len(log):,}" if part is log else f"{len(part):,} of the {len(log):,}"
    headline = f"Learning from {rows} rows of {log.name}, with {run.method}"
    with ExitStack() as resources:
        folder = resources.enter_context(closing(RunFolder.create(chosen.out, "improve", base)))
        loop = open_run(run, folder, config, resources, lambda: collector, headline=headline)
        loop.log.resume_command = "improve again"
        loop.run(callback)
        _say_if_copy(loop, log)
        return loop.result()


def _with_defaults(options: Options, log: Log) -> Options:
    """Choose the algorithm, and set it up to take a gradient step for each of `steps`."""
    actions = log.spec.actions
    if actions.gaussians and (actions.logits or not actions.bounded):
        raise OptionError(
            f"improve takes actions that are all choices, or all amounts with finite bounds, and "
            f"not {log.action_space}. Give read_log such an action_space."
        )
    steps = min(max(len(log) // _ROWS_A_STEP, _FEWEST_STEPS), _MOST_STEPS)
    options = options.with_defaults(steps=steps)
    if actions.gaussians or log.episodic:
        options = options.with_values(algo="sac" if actions.gaussians else "dqn")
        options = options.with_defaults(**_network_defaults(options, log.spec), n_step=1)
        if actions.gaussians:
            options = options.with_defaults(tau=_QUICK_TAU)
    else:
        options = options.with_values(algo="bandit")
    return options.with_values(
        num_envs=1,
        rollout_len=math.ceil(options.steps / _UPDATES),
        buffer_size=len(log) + len(log.batch.heads),
        updates_per_step=1.0,
    )


def _network_defaults(options: Options, spec: ModelSpec) -> dict[str, object]:
    if options.model not in BUILT_IN_MODELS:
        return {}
    # Layer norm bounds the values far from the log (Ball et al., 2023).
    defaults: dict[str, object] = {"layer_norm": True}
    if spec.observations.features <= _FEW_FEATURES and not spec.observations.pixels:
        defaults["hidden"] = (64, 64)
        if spec.actions.gaussians and "lr" not in options.model_fields_set:
            defaults["vf_lr"] = _QUICK_CRITIC_RATE
    return defaults


def _collector(log: Log, spec: ModelSpec, steps_an_update: int) -> DatasetCollector:
    batch = log.transitions(spec)
    if not len(batch):
        raise OptionError(f"No row of {log.name} has a known outcome, so nothing can be learned.")
    steps, heads = batch.steps.copy(), batch.heads.copy()
    steps["sources"] = Source.POLICY  # so that a return may run over several of them
    heads["returns"] = np.nan  # they are the logger's, and must not be shown as the policy's
    masked = frozenset([SOLE_AGENT] if log.masked else [])
    return DatasetCollector(
        {SOLE_AGENT: replace(batch, steps=steps, heads=heads)}, steps_an_update, masked
    )


def _say_if_copy(loop: TrainingLoop, log: Log) -> None:
    finished = loop.state.counters.steps >= loop.state.run.options.steps
    if finished and loop.log.latest_row[COPYING]:
        loop.console.warn(
            f"The policy is a copy of the logger. In {log.name}, the same observation leads to the "
            "same action, so nothing shows what another action would do. To improve on the logger, "
            "add a little random noise to its actions, and log again."
        )
