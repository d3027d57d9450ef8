"""`imitate`: copying a teacher, by behaviour cloning of its past steps or by DAgger."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.acting.players import RANDOM, OpenPlayer, PlayerRows
from paceline.acting.policy_file import PolicyFile
from paceline.algorithms import ALGORITHMS, find_algorithm
from paceline.algorithms.imitation import IMITATION, Imitation
from paceline.algorithms.off_policy import OffPolicy
from paceline.collectors.base import Collector, InlineCollector
from paceline.data.experience import Experience
from paceline.data.model_spec import CANDIDATES_MODEL, SOLE_AGENT, ModelSpec
from paceline.data.spaces.tree import Space
from paceline.envs import EnvSource, Task
from paceline.envs.policy_mapping import PolicySpaces, map_policies
from paceline.errors import OptionError
from paceline.evaluation.play import check_fit
from paceline.logs import Log, open_log
from paceline.logs.examples import from_pairs, is_minari
from paceline.logs.reading import is_table
from paceline.logs.recordings import Recordings
from paceline.logs.table_files import is_table_file
from paceline.offline.demonstrations import DatasetCollector, examples_of
from paceline.options import ModelOptions
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder
from paceline.runs.policies import load_player, names_code
from paceline.runtime.machine import working_folder
from paceline.runtime.paths import user_path
from paceline.training.baseline import Baseline
from paceline.training.loop import Callback, check_callback
from paceline.training.opening import open_run
from paceline.training.options import Options
from paceline.training.run import Run
from paceline.training.setup import ResolvedRun, resolve

IMITATION_OPTIONS = (
    *("steps", "seed", "out", "checkpoint_every", "keep_checkpoints", "init_from", "quiet"),
    *("env_kwargs", "max_episode_steps", "policies", "info_sums", "num_envs", "rollout_len"),
    *("epochs", "minibatch_size", "lr", "anneal_lr", "ent_coef", "max_grad_norm"),
    *ModelOptions.model_fields,
    *("normalize_obs", "sequence_len", "engine", "device", "threads", "log_std_init"),
    *("baseline", "eval_every", "eval_episodes", "eval_env", "eval_env_kwargs"),
)
_QUICK_MODELS = ("mlp", CANDIDATES_MODEL)  # these can afford more passes over the examples
_DAGGER_STEPS, _UPDATES = 50_000, 50
# In DAgger, the teacher's share of executed actions falls from 1 to 0 over this part of the run.
_TEACHER_LEAVES_AT = 0.4


def imitate(
    teacher: object,
    env: object = None,
    *,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    callback: Callback | None = None,
    **options: object,
) -> Run:
    """Train a policy to act like a teacher, and save the run in a new folder.

    Args:
        teacher: A player to ask in `env`: a function from an observation to an action, a Policy or
            the path of one. Or examples: a Log, a server's run folder with recordings, a Minari
            dataset or its id, or an iterable of `(obs, action)` or `(obs, action, mask)`.
        env: The environment, in any form that `train` takes. Examples need none.
        observation_space: The space of the observations in an iterable, if there is no `env`.
        action_space: The space of the actions in an iterable, if there is no `env`.
        callback: As in `train`.
        **options: Those that `paceline imitate --help` lists; see docs/imitation.md.
    """
    check_callback(callback)
    parsed, base = Options.parse(options), Path(*working_folder())
    if refused := sorted(parsed.model_fields_set - {*IMITATION_OPTIONS, "algo"}):
        raise OptionError(f"imitate has no use for {', '.join(refused)}.")
    replaying = [name for name, kind in ALGORITHMS.items() if kind.replays]
    if str(parsed.algo).lower() not in ("ppo", "ippo", *replaying):
        raise OptionError(
            f"imitate takes the algo {' or '.join(replaying)}, for a policy that those can go on "
            "from. For any other, leave it out."
        )
    family = find_algorithm(parsed.algo)
    algorithm = Imitation(family if isinstance(family, OffPolicy) else None)
    teacher, parsed = _open_teacher(teacher), parsed.with_values(algo=IMITATION)
    with ExitStack() as resources:
        task, name, config_env = None, IMITATION, getattr(teacher, "env", None)
        if env is not None:
            source = EnvSource.of(env, parsed.env_kwargs, parsed.max_episode_steps)
            task = Task.inspect(replace(source, info_sums=parsed.info_sums), parsed.seed, keep=True)
            resources.callback(task.release)
            name, config_env = source.name, source.text or env
        if isinstance(teacher, PolicyFile | str) or callable(teacher):
            run, open_collector = _dagger(teacher, task, algorithm, parsed)
        else:
            spaces = (observation_space, action_space)
            run, open_collector = _cloning(teacher, task, spaces, algorithm, parsed)
        config = ConfigFile.of(config_env, run.options)
        baseline = Baseline.open(run, task, config)
        folder = resources.enter_context(closing(RunFolder.create(run.options.out, name, base)))
        loop = open_run(
            replace(run, judge_returns=False),
            folder,
            config,
            resources,
            open_collector,
            headline=f"Copying the teacher by {run.method}",
            baseline=baseline,
        )
        loop.log.resume_command = f"imitate again, with init_from={folder.path}"
        loop.run(callback)
        return loop.result()


def _open_teacher(teacher: object) -> object:
    """Load the teacher as a player, Recordings, a Log, or an iterable of pairs."""
    if isinstance(teacher, str | os.PathLike) and teacher != RANDOM and not names_code(teacher):
        path = user_path(teacher)
        if RunFolder(path).has_recordings():
            return Recordings(path)
        if not path.exists() or is_table_file(path):
            return open_log(teacher)
    elif isinstance(teacher, Log) or is_minari(teacher) or is_table(teacher):
        return open_log(teacher)
    elif isinstance(teacher, Iterable) and not (callable(teacher) or isinstance(teacher, str)):
        return teacher
    return load_player(teacher)


def _dagger(
    teacher: OpenPlayer, task: Task | None, algorithm: Imitation, options: Options
) -> tuple[ResolvedRun[Options], Callable[[], Collector]]:
    if task is None:
        raise OptionError(
            "To be copied, a player needs an environment to play in. Name one; or give examples: "
            "a log, pairs, a Minari dataset, or the folder of a server with record=True."
        )
    options = options.with_defaults(steps=_DAGGER_STEPS, num_envs=task.fixed_copies or 1)
    steps_an_update = max(options.steps / _UPDATES, min(options.steps / 10, 500))
    options = options.with_defaults(rollout_len=math.ceil(steps_an_update / options.num_envs))
    policies = map_policies(task.spaces, options.policies)
    run = resolve(policies, algorithm, options, task)
    examples_an_update = 30_000 if run.options.model in _QUICK_MODELS else 4_000
    epochs = math.ceil(examples_an_update / (options.rollout_len * options.num_envs))
    options = run.options.with_defaults(epochs=epochs)
    if isinstance(teacher, PolicyFile):
        check_fit(teacher.specs, task)
    sizes = (options.num_envs, options.rollout_len, None)
    config = ActorConfig(task, run.specs, options.seed, *sizes, options.engine, options.device)
    return replace(run, options=options), lambda: _DaggerCollector(config, teacher, options.steps)


def _cloning(
    teacher: Any,
    task: Task | None,
    spaces: tuple[Space | None, Space | None],
    algorithm: Imitation,
    options: Options,
) -> tuple[ResolvedRun[Options], Callable[[], Collector]]:
    if task:
        task.release()
    if isinstance(teacher, Log):
        spaces = (teacher.observation_space, teacher.action_space)
    if isinstance(teacher, Recordings):
        policies = teacher.policies
        if "model" not in options.model_fields_set and options.init_from is None:
            options = options.with_defaults(**Options.parse(teacher.model).explicit_values())
    elif spaces[0] is not None and spaces[1] is not None:
        policies = {SOLE_AGENT: PolicySpaces((SOLE_AGENT,), spaces[0], spaces[1])}
    else:
        policies = map_policies(task.spaces, options.policies) if task else {}
        if len(policies) != 1:
            raise OptionError(
                "Pairs need their spaces: observation_space and action_space, or an environment "
                "whose agents share one policy."
            )
    options = options.with_defaults(num_envs=1, epochs=1)
    run = resolve(policies, algorithm, options, task)
    if task:
        check_fit(run.specs, task)
    batches = {
        name: examples_of(_log_of(teacher, name, spec), spec) for name, spec in run.specs.items()
    }
    # The default is 30 passes over the examples. It is clamped, but never to fewer than 3 passes.
    examples = max(map(len, batches.values()))
    least = 400_000 if run.options.model in _QUICK_MODELS else 60_000
    most = max(10 * least, 3 * examples)
    options = run.options.with_defaults(steps=max(least, min(30 * examples, most)))
    options = options.with_defaults(rollout_len=math.ceil(options.steps / _UPDATES))
    masked = frozenset(
        name for name, spec in run.specs.items() if spec.was_masked(batches[name].steps)
    )
    steps_an_update = options.epochs * options.rollout_len * options.num_envs
    collector = DatasetCollector(batches, steps_an_update, masked)
    return replace(run, options=options), lambda: collector


def _log_of(teacher: Any, policy: str, spec: ModelSpec) -> Log:
    if isinstance(teacher, Recordings):
        return teacher.log(policy)
    return teacher if isinstance(teacher, Log) else from_pairs(teacher, spec)


class _DaggerCollector(InlineCollector):
    """Collects the student's steps, labelled with the teacher's actions. Early in the run the
    teacher's actions are also the ones that are executed."""

    def __init__(self, config: ActorConfig, teacher: OpenPlayer, steps: int) -> None:
        self._teachers = {
            name: PlayerRows(
                [teacher],
                spec,
                range(config.num_envs),
                config.seed,
                agents=len(config.task.spaces),
                must_be_legal=True,
            )
            for name, spec in config.specs.items()
        }
        super().__init__(Actor(config, ActorStart(range(config.num_envs)), players=self._teachers))
        self._steps = steps

    def receive(self) -> Experience:
        experience = super().receive()
        for teacher in self._teachers.values():
            teacher.share -= experience.steps / (_TEACHER_LEAVES_AT * self._steps)
        return experience
