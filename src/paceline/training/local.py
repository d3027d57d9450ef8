"""Starting and resuming a run whose environments Paceline steps, here or on a cluster."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline.acting.config import ActorConfig, ActorStart
from paceline.algorithms import find_algorithm, look_up_algorithm
from paceline.algorithms.imitation import IMITATION
from paceline.collectors.base import Collector
from paceline.data.storage import PathLike
from paceline.data.values import copy_data
from paceline.distributed.learner_pool import LearnerPool
from paceline.distributed.placement import Placement, open_placement
from paceline.envs import EnvSource, Task
from paceline.envs.policy_mapping import map_policies
from paceline.envs.running_statistics import explain_normalizers
from paceline.errors import FileError, OptionError
from paceline.evaluation.opponents import locate_opponents, locate_player, open_opponents
from paceline.runs.config_file import ConfigFile
from paceline.runs.fingerprint import as_before_use, note_use
from paceline.runs.folder import RunFolder, read_given_config
from paceline.runtime.imports import Reference
from paceline.runtime.machine import working_folder
from paceline.runtime.paths import user_path
from paceline.training.baseline import Baseline
from paceline.training.initial import with_algo_of_initial
from paceline.training.kept_inputs import EarlierRun, keep_opponents, name_of_log, with_files
from paceline.training.loop import TrainingLoop
from paceline.training.opening import open_run
from paceline.training.options import Options
from paceline.training.setup import is_same_algorithm, resolve
from paceline.training.workers import check_learners, count_actors, count_threads

# The options that a resumed run may change, or may need to be given again.
RESUME_OPTIONS = (
    *("steps", "actors", "learners", "ray_address", "engine", "device", "threads"),
    *("actor_timeout", "max_restarts"),
    *("checkpoint_every", "keep_checkpoints", "quiet"),
    *("baseline", "eval_every", "eval_episodes", "eval_env", "eval_env_kwargs"),
    *("model", "algo", "env_kwargs", "policies", "opponents"),
)


def start_run(env: object, config: PathLike | None, values: dict[str, Any]) -> TrainingLoop:
    """Open a run in a new folder. The user's `values` win over those in the file `config`."""
    if env is not None:
        values["env"] = env
    earlier = None
    if config is not None:
        stored = read_given_config(config)
        earlier = EarlierRun.of(RunFolder(Path(config).parent), stored, values)
        if "lr" in values:  # learning rates that defaulted to the stored lr follow the new one
            for name in earlier.lr_followers:
                stored.values.pop(name, None)
        values = stored.overridden_by(values)
    if "env" not in values:
        raise OptionError("Name an environment to train on, such as CartPole-v1.")
    base = Path(*working_folder())  # making an environment may change the working directory
    with ExitStack() as resources:
        local = LocalRun(values.pop("env"), Options.parse(values), resources, earlier)
        baseline = local.measure_baseline()  # first, so that a rule that fails leaves no folder
        folder = RunFolder.create(local.options.out, local.actor_config.task.source.name, base)
        return local.open(resources.enter_context(closing(folder)), baseline)


def resume_run(path: PathLike, overrides: Mapping[str, object]) -> TrainingLoop:
    """Open a stored run at its newest good checkpoint. An override of None changes nothing."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    with ExitStack() as resources:
        folder = resources.enter_context(closing(RunFolder.existing(user_path(path))))
        folder.claim()
        stored, fresh = folder.read_config(), not folder.checkpoints()
        _check_resume(folder.path, stored, overrides)
        if "baseline" in stored.unsaved:  # its measurement is stored, so it is not needed again
            overrides.setdefault("baseline", None)
        values = stored.overridden_by(overrides)
        if fresh and folder.initial.exists():  # use the copy: the original may have changed
            values["init_from"] = folder.initial
        if "env" not in values:
            raise FileError(f"{folder.config} names no environment. Pass env=...")
        earlier = EarlierRun.of(folder, stored, overrides)
        local = LocalRun(values.pop("env"), Options.parse(values), resources, earlier, fresh=fresh)
        return local.open(folder, local.measure_baseline(folder))


class LocalRun:
    """A run whose options are all resolved and checked. Nothing is written until `open`."""

    def __init__(
        self,
        env: object,
        options: Options,
        resources: ExitStack,
        earlier: EarlierRun | None = None,
        *,
        fresh: bool = True,
    ) -> None:
        self._resources, earlier = resources, earlier or EarlierRun()
        options = _pin_inputs(options, fresh=fresh)
        if fresh:
            options = with_algo_of_initial(options)
        source = EnvSource.of(env, options.env_kwargs, options.max_episode_steps)
        self._env = source.text or env
        # Fingerprint the user's objects now, because using them may change them. A log may be huge,
        # and the run keeps a copy of it.
        self._labels = ConfigFile.of(self._env, options.with_values(replay_from=None)).labels
        # config.toml stores the opponents' paths, but the run uses the policies as read here.
        named_opponents, files = options.opponents, earlier.opponents(options.opponents)
        options = options.with_values(opponents=with_files(options.opponents, files))
        algorithm = find_algorithm(options.algo)
        task = Task.inspect(
            replace(source, info_sums=options.info_sums),
            options.seed,
            # To collect whole episodes, a finished copy must pause, which vector envs cannot do.
            vector=source.suits_vector_form() and not algorithm.whole_episodes,
            needs_state=algorithm.central_critic,
            keep=True,
        )
        resources.callback(task.release)
        options = _count_copies(task, options)
        options = options.with_defaults(algo="ippo" if task.kind.many_agents else "ppo")
        is_only_copy = options.num_envs == (task.fixed_copies or 1) and not options.actors
        if not is_only_copy or options.ray_address is not None:
            task.release()  # close the inspected copy, so that all copies are made the same way
        opponents = open_opponents(options.opponents, task)
        policies = map_policies(task.spaces, options.policies, without=opponents)
        run = resolve(policies, algorithm, options, task, fresh=fresh, earlier=earlier)

        options = run.options
        if options.past_selves and len(task.spaces) - len(opponents) < 2:
            raise OptionError(
                "past_selves needs a game with at least two trained agents, one of which a "
                "snapshot can take over. Leave it out."
            )
        episodes = options.episodes_per_update if algorithm.whole_episodes else None
        sizes = (options.num_envs, options.rollout_len, episodes)
        acting = (options.engine, options.device, options.noise_exponent)
        self.actor_config = ActorConfig(
            *(task, run.specs, options.seed, *sizes, *acting, opponents, options.past_selves),
            rollouts_grow="rollout_len" in options.adaptive(),
        )
        if options.learners > 1:
            check_learners(self.actor_config, algorithm, options)
        actors = count_actors(self.actor_config, options)
        self.options = options.with_values(actors=actors, opponents=named_opponents)
        self._run = replace(run, options=self.options, opponent_files=files)
        self._resolved_config = ConfigFile.of(self._env, self.options)

    def measure_baseline(self, resumed: RunFolder | None = None) -> Baseline | None:
        """Measure the run's rule, unless the folder that is `resumed` has that measurement."""
        return Baseline.open(self._run, self.actor_config.task, self._config(resumed), resumed)

    def open(self, folder: RunFolder, baseline: Baseline | None) -> TrainingLoop:
        """Open the run in an already locked folder. The returned loop closes the resources."""
        options, actor_config, task = self.options, self.actor_config, self.actor_config.task
        config = self._config(folder)
        labels = config.labels
        self._resources.callback(lambda: note_use(labels, ConfigFile.of(self._env, options).labels))
        placement = self._resources.enter_context(
            open_placement(actor_config, options, count_threads(actor_config, options))
        )
        loop: TrainingLoop = open_run(
            self._run,
            folder,
            config,
            self._resources,
            lambda: _open_collector(loop, placement),
            headline=self._headline(),
            baseline=baseline,
        )
        keep_opponents(folder, self._run.opponent_files)
        if task.normalizers:  # `resolve` refuses these wrappers in a new run, but not in a resume
            loop.console.warn(explain_normalizers(task.source.name, task.normalizers))
        if options.learners > 1:
            is_reference = isinstance(options.algo, str) and ":" in options.algo
            source = Reference.parse(options.algo) if is_reference else None
            if baseline:  # the learners get their options by pickle, which may fail for a rule
                options = options.with_values(baseline=None)
            loop.learner_pool = LearnerPool(
                placement, self._run.algorithm, source, options, loop.state.learners, loop.console
            )
        loop.resources.push(self._resources.pop_all())
        return loop

    def _config(self, folder: RunFolder | None) -> ConfigFile:
        """The run's config.toml, with the labels that the user's objects had before their use."""
        config = self._resolved_config
        labels = {name: self._labels.get(name, text) for name, text in config.labels.items()}
        if folder and folder.config.exists():
            labels = as_before_use(labels, folder.read_config().labels)
        return replace(config, labels=labels, following=self._run.lr_followers)

    def _headline(self) -> str:
        options, task = self.options, self.actor_config.task
        places = []
        if options.actors:
            places.append(f"{options.actors} actor process{'es' if options.actors > 1 else ''}")
        if options.learners > 1:
            places.append(f"{options.learners} learners")
        where = ", for ".join(places) or "this process"
        if options.ray_address is not None:
            where += f" on the Ray cluster at {options.ray_address}"
        envs = f"{options.num_envs} {'compiled ' if task.compiled else ''}environments"
        return f"Training {task.source.name} with {self._run.method}: {envs} in {where}"


def _open_collector(loop: TrainingLoop, placement: Placement) -> Collector:
    state, counters, copies = loop.state, loop.state.counters, range(placement.config.num_envs)
    if counters.reseeds and counters.failures:
        loop.console.warn(
            "The last attempt failed at this point, so it is not replayed. "
            "Every environment starts a new episode, with a new seed."
        )
    start = ActorStart(
        copies, state.actors, counters.updates, 0, counters.reseeds, state.calls_made()
    )
    if loop.learner_pool:
        return loop.learner_pool.open(start, counters.steps)
    return placement.open_actors(start, loop.console.warn)


def _check_resume(path: Path, stored: ConfigFile, overrides: Mapping[str, object]) -> None:
    if "spaces" in stored.values:
        raise FileError(f"{path} is a server's run. To carry on: paceline serve --out {path}")
    if stored.values.get("algo") == IMITATION:
        raise FileError(
            f"{path} is a run of imitate, whose examples are not stored. Go on from its policy: "
            "pass it to train or imitate as init_from."
        )
    if "log" in stored.labels:
        raise FileError(
            f"{path} is a run of improve, whose log is not stored. Go on from its policy: pass it "
            "to train or to a Server as init_from."
        )
    unknown = overrides.keys() - {*Options.model_fields, *stored.values, *stored.unsaved, "env"}
    Options.parse_exactly({name: overrides[name] for name in unknown})  # raises if there are any
    allowed = (*RESUME_OPTIONS, *stored.unsaved, "env")
    if fixed := [name for name in overrides if name not in allowed]:
        raise OptionError(
            f"A resumed run cannot change {', '.join(fixed)}. It takes {', '.join(RESUME_OPTIONS)}."
        )
    if "algo" in overrides and not is_same_algorithm(stored, overrides["algo"]):
        raise OptionError(
            f"{path} was trained with {stored.name_of('algo') or 'your own algorithm'}, so it "
            f"cannot go on with {overrides['algo']!r}. Resume with the same, or train a new run."
        )


def _pin_inputs(options: Options, *, fresh: bool) -> Options:
    """Make paths absolute and import the user's code, before an environment can change the
    working directory. Copy the environment's arguments, before the user can change them."""
    pinned = {name: copy_data(getattr(options, name)) for name in ("env_kwargs", "eval_env_kwargs")}
    if fresh and isinstance(options.init_from, str | os.PathLike):
        pinned["init_from"] = str(user_path(options.init_from).absolute())
    if isinstance(options.replay_from, str | os.PathLike):
        pinned["replay_from"] = name_of_log(options.replay_from)
    for name in ("algo", "model", "eval_env"):
        text = getattr(options, name)
        if isinstance(text, str) and ":" in text:
            reference = Reference.parse(text)
            reference.import_module()
            pinned[name] = str(reference)
    if "baseline" not in look_up_algorithm(options.algo).own_options:
        pinned["baseline"] = locate_player(options.baseline)
    return options.with_values(**pinned, opponents=locate_opponents(options.opponents))


def _count_copies(task: Task, options: Options) -> Options:
    """Set `num_envs` where the environment dictates it, and refuse a value that disagrees."""
    if task.source.instance is not None:
        options = options.with_defaults(num_envs=task.fixed_copies or 1, actors=0)
        if options.num_envs != (task.fixed_copies or 1) or options.actors or options.learners > 1:
            raise OptionError(
                f"This {task.source.name} is already made, so there can be no other copy, and no "
                "other process can step it. Leave num_envs and actors out, or pass a function that "
                "makes one."
            )
    if task.fixed_copies is None:
        return options
    copies = task.fixed_copies * (options.actors or options.learners)
    options = options.with_defaults(num_envs=copies)
    if options.num_envs != copies:
        raise OptionError(
            f"{task.source.name} makes a vector environment of {task.fixed_copies} copies, one "
            f"for each actor, so num_envs is {copies} and not {options.num_envs}. Leave it out."
        )
    return options
