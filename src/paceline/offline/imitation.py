"""A run that copies a teacher: from its past steps, or by asking it about the student's own."""

import math
import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paceline.acting.actor import Actor
from paceline.acting.config import ActorConfig, ActorStart
from paceline.acting.players import RANDOM, PlayerRows
from paceline.acting.policy import Policy
from paceline.algorithms import find_algorithm
from paceline.algorithms.imitation import IMITATION, Imitation
from paceline.algorithms.off_policy import OffPolicy
from paceline.collectors.base import InlineCollector
from paceline.data.experience import Experience
from paceline.data.model_spec import SOLE_AGENT
from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces.tree import Space
from paceline.data.weights import Weights
from paceline.engines import check_device
from paceline.envs import EnvSource, Task
from paceline.envs.policy_mapping import PolicySpaces, map_policies
from paceline.envs.task import Kind
from paceline.errors import FileError, OptionError
from paceline.evaluation.play import check_fit
from paceline.offline.demonstrations import from_pairs, minari_pairs, open_minari
from paceline.runs.config_file import ConfigFile
from paceline.runs.folder import RunFolder
from paceline.runs.policies import names_code, open_player
from paceline.runs.recordings import RecordedEpisodes
from paceline.runtime.machine import working_folder
from paceline.runtime.paths import user_path
from paceline.training.loop import Callback, TrainingLoop, check_callback
from paceline.training.options import Options
from paceline.training.run import Run
from paceline.training.run_log import RunLog, open_console
from paceline.training.setup import ResolvedRun, resolve
from paceline.training.state import RunState

IMITATION_OPTIONS = (
    *("steps", "seed", "out", "checkpoint_every", "keep_checkpoints", "init_from", "quiet"),
    *("env_kwargs", "max_episode_steps", "policies", "info_sums", "num_envs", "rollout_len"),
    *("epochs", "minibatch_size", "lr", "anneal_lr", "ent_coef", "max_grad_norm"),
    *("model", "hidden", "activation", "normalize_images", "normalize_obs", "sequence_len"),
    *("engine", "device", "threads", "log_std_init"),
    *("eval_every", "eval_episodes", "eval_env", "eval_env_kwargs"),
)
_DAGGER_STEPS, _UPDATES = 50_000, 50
_TEACHER_LEAVES_AT = 0.4  # of the run; until then its share of the actions falls from 1
# Examples to train on, by model: in each update of DAgger, and at least in all of a dataset's run.
_EXAMPLES = {"mlp": (30_000, 400_000)}
_EXAMPLES_OF_OTHER_MODELS = (4_000, 60_000)
_DATASET_EPOCHS, _MOST_TIMES_LEAST = 30, 10


def imitate(
    teacher: Any,
    env: Any = None,
    *,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Train a policy to act like a teacher, and save the run in a new folder.

    A player (a function of an observation, a Policy or the path of one) is asked in `env`, for
    `steps` steps. Examples are a server's run folder, a Minari dataset or its id, or an iterable
    of (observation, action), whose spaces come from `env` or the two keywords. `options` are
    listed in docs/imitation.md.
    """
    check_callback(callback)
    given, base = Options.parse(options), Path(*working_folder())
    if others := sorted(given.model_fields_set - {*IMITATION_OPTIONS, "algo"}):
        raise OptionError(f"imitate has no use for {', '.join(others)}.")
    if given.algo not in ("ppo", "ippo", "sac", "dqn"):
        raise OptionError(
            "imitate takes the algo sac or dqn, for a policy that those can go on from. For any "
            "other, leave it out."
        )
    family = find_algorithm(given.algo)
    method = Imitation(family if isinstance(family, OffPolicy) else None)
    check_device(given.device)
    teacher, given = _open_teacher(teacher), given.model_copy(update={"algo": IMITATION})
    with ExitStack() as resources:
        task = None
        if env is not None:
            source = EnvSource.of(env, given.env_kwargs, given.max_episode_steps)
            task = Task.inspect(replace(source, info_sums=given.info_sums), given.seed, keep=True)
            resources.callback(task.release)
        if isinstance(teacher, Policy | str) or callable(teacher):
            run, collector = _dagger(teacher, task, method, given)
        else:
            run, collector = _cloning(
                teacher, task, (observation_space, action_space), method, given
            )
        name = task.source.name if task else IMITATION
        folder = resources.enter_context(closing(RunFolder.create(run.options.out, name, base)))
        known = getattr(teacher, "env", None) if task is None else task.source.text or env
        config = ConfigFile.of(known, run.options)
        console = open_console(folder, config, run.options)
        console.say(f"Copying the teacher by {run.method}")
        state = RunState(run, resources.enter_context(run.open_learners()), depth=1)
        log = RunLog(state, folder, config, console, f"imitate again, with init_from={folder.path}")
        TrainingLoop(log, collector, rank_by_returns=False).run(callback)
        return Run(folder.path, run.options.model)


def _open_teacher(teacher: Any) -> Any:
    """A player, RecordedEpisodes, a Minari dataset, or pairs."""
    if isinstance(teacher, str | os.PathLike) and teacher != RANDOM and not names_code(teacher):
        path = user_path(teacher)
        if RunFolder(path).has_recordings():
            return RecordedEpisodes(path)
        if not path.exists() and (dataset := open_minari(str(teacher))) is not None:
            return dataset
        if not path.exists():
            raise FileError(
                f"There is no run folder, policy file or local Minari dataset {teacher}."
            )
    elif isinstance(teacher, Iterable) and not (callable(teacher) or isinstance(teacher, str)):
        return teacher
    return open_player(teacher)


def _dagger(
    teacher: Any, task: Task | None, method: Imitation, given: Options
) -> tuple[ResolvedRun[Options], Any]:
    if task is None:
        raise OptionError(
            "To be copied, a player needs an environment to play in. Name one; or give examples: "
            "pairs, a Minari dataset, or the folder of a server with record=True."
        )
    given = given.with_defaults(steps=_DAGGER_STEPS, num_envs=task.fixed_copies or 1)
    rounds = math.ceil(max(given.steps / _UPDATES, min(given.steps / 10, 500)) / given.num_envs)
    run = resolve(
        map_policies(task.spaces, given.policies),
        task.kind,
        method,
        given.with_defaults(rollout_len=rounds),
        task=task,
    )
    examples = _EXAMPLES.get(str(run.options.model), _EXAMPLES_OF_OTHER_MODELS)[0]
    epochs = math.ceil(examples / (run.options.rollout_len * given.num_envs))
    options = run.options.with_defaults(epochs=epochs)
    if isinstance(teacher, Policy):
        check_fit(teacher._specs, task)
    sizes = (options.num_envs, options.rollout_len, None)
    config = ActorConfig(task, run.specs, options.seed, *sizes, options.engine, options.device)
    return replace(run, options=options), lambda: _DaggerCollector(config, teacher, options.steps)


def _cloning(
    teacher: Any, task: Task | None, spaces: tuple[Any, Any], method: Imitation, given: Options
) -> tuple[ResolvedRun[Options], Any]:
    if task:
        task.release()
    if isinstance(teacher, RecordedEpisodes):
        policies = teacher.policies
        if "model" not in given.model_fields_set and given.init_from is None:
            served = Options.parse(teacher.model)
            given = given.with_defaults(**{name: getattr(served, name) for name in teacher.model})
    else:
        if hasattr(teacher, "iterate_episodes"):
            spaces, teacher = (
                (teacher.observation_space, teacher.action_space),
                minari_pairs(teacher),
            )
        if all(space is not None for space in spaces):
            policies = {SOLE_AGENT: PolicySpaces((SOLE_AGENT,), *spaces)}
        else:
            policies = map_policies(task.spaces, given.policies) if task else {}
        if len(policies) != 1:
            raise OptionError(
                "Pairs need their spaces: observation_space and action_space, or an environment "
                "whose agents share one policy."
            )
    run = resolve(
        policies,
        task.kind if task else Kind.SCALAR,
        method,
        given.with_defaults(num_envs=1, epochs=1),
        task=task,
    )
    if task:
        check_fit(run.specs, task)
    if isinstance(teacher, RecordedEpisodes):
        batches = teacher.examples(run.specs)
    else:
        batches = {name: from_pairs(teacher, spec) for name, spec in run.specs.items()}
    least = _EXAMPLES.get(str(run.options.model), _EXAMPLES_OF_OTHER_MODELS)[1]
    count = max(map(len, batches.values()))
    steps = max(least, min(_DATASET_EPOCHS * count, max(_MOST_TIMES_LEAST * least, 3 * count)))
    options = run.options.with_defaults(steps=steps)
    options = options.with_defaults(rollout_len=math.ceil(options.steps / _UPDATES))
    collector = _DatasetCollector(batches, options.epochs * options.rollout_len * options.num_envs)
    return replace(run, options=options), lambda: collector


class _DaggerCollector(InlineCollector):
    """The student's steps with the teacher's actions. At first the teacher's are executed too."""

    def __init__(self, config: ActorConfig, teacher: Any, steps: int) -> None:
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


@dataclass
class _DatasetCollector:
    """Hands all the examples to the first update. A step is then one example trained on."""

    batches: dict[str, SampleBatch]
    steps: int

    def request(self, weights: dict[str, Weights]) -> None:
        pass

    def receive(self) -> Experience:
        batches = self.batches
        self.batches = {name: SampleBatch.join([b.split(0)[0]] * 2) for name, b in batches.items()}
        masked = frozenset(n for n, batch in batches.items() if not batch.steps["masks"].all())
        return Experience(batches, self.steps, masked)

    def close(self) -> None:
        pass
