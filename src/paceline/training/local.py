"""A run whose environments Paceline steps itself, on this machine or on a cluster."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from paceline.acting.config import ActorConfig, ActorStart
from paceline.algorithms import find_algorithm
from paceline.collectors.base import Collector
from paceline.data.values import copy_data
from paceline.distributed.learner_group import LearnerPool
from paceline.distributed.placement import open_placement
from paceline.engines import check_device
from paceline.envs import EnvSource, Task
from paceline.envs.policy_mapping import map_policies
from paceline.envs.running_statistics import explain_normalizers
from paceline.errors import OptionError
from paceline.evaluation.opponents import located, open_opponents
from paceline.runs.config_file import ConfigFile
from paceline.runs.fingerprint import as_before_use, note_use
from paceline.runs.folder import RunFolder
from paceline.runtime.imports import Reference
from paceline.runtime.paths import user_path
from paceline.training.kept_inputs import Earlier, keep_opponents, keep_recorded, label_opponents
from paceline.training.loop import TrainingLoop
from paceline.training.options import Options
from paceline.training.run_log import RunLog, open_console
from paceline.training.setup import resolve
from paceline.training.state import RunState
from paceline.training.workers import check_learners, count_actors, count_threads


class LocalRun:
    """A run with every option resolved and checked. Making one writes nothing."""

    def __init__(
        self,
        env: Any,
        options: Options,
        resources: ExitStack,
        earlier: Earlier,
        *,
        fresh: bool = True,
    ) -> None:
        if options.ray_address is None or options.learners == 1:  # else only the cluster needs it
            check_device(options.device)
        options = _pin_down(options, fresh=fresh)
        source = EnvSource.of(env, options.env_kwargs, options.max_episode_steps)
        # Now, before the objects have been used and have changed.
        self._labels = ConfigFile.of(source.text or env, options).labels
        self._env = source.text or env
        # config.toml names opponents as the user did. The run plays them as they are now.
        self._named_opponents = options.opponents
        self._opponents = earlier.opponents(options.opponents)
        options = options.model_copy(update={"opponents": self._opened_opponents()})
        algorithm = find_algorithm(options.algo)
        task = Task.inspect(
            replace(source, info_sums=options.info_sums),
            options.seed,
            # A copy in a vector environment cannot wait for the others' episodes to end.
            vector=source.suits_vector_form() and not algorithm.whole_episodes,
            needs_state=algorithm.central_critic,
            keep=True,
        )
        resources.callback(task.release)
        options = _count_copies(task, options)
        options = options.with_defaults(algo="ippo" if task.kind.many_agents else "ppo")
        alone = options.num_envs == (task.fixed_copies or 1) and not options.actors
        if not alone or options.ray_address is not None:
            task.release()  # so that all copies are made alike, wherever they run
        opponents = open_opponents(options.opponents, task)
        policies = map_policies(task.spaces, options.policies, without=opponents)
        run = resolve(
            policies, task.kind, algorithm, options, task=task, fresh=fresh, earlier=earlier
        )

        options = run.options
        episodes = options.episodes_per_update if algorithm.whole_episodes else None
        sizes = (options.num_envs, options.rollout_len, episodes)
        if options.past_selves and len(task.spaces) - len(opponents) < 2:
            raise OptionError(
                "past_selves needs a game with at least two trained agents, one of which a "
                "snapshot can take over. Leave it out."
            )
        acting = (options.engine, options.device, options.noise_exponent)
        config = ActorConfig(
            task, run.specs, options.seed, *sizes, *acting, opponents, options.past_selves
        )
        if options.learners > 1:
            check_learners(config, algorithm, options)
        self.options = options.model_copy(update={"actors": count_actors(config, options)})
        self.actor_config, self._run = config, replace(run, options=self.options)
        self._threads = count_threads(config, self.options)

    def open(self, folder: RunFolder, resources: ExitStack) -> TrainingLoop:
        """Start or carry on, in a folder that is already claimed."""
        run, options, depth = self._run, self.options, self.options.max_lag + 1
        config = self._config()
        labels = {name: self._labels.get(name, text) for name, text in config.labels.items()}
        if folder.config.exists():
            labels = as_before_use(labels, folder.read_config().labels)
        config = replace(config, labels=labels, following=run.following)
        resources.callback(lambda: note_use(labels, self._config().labels))
        console = open_console(folder, config, options)
        keep_recorded(folder, run.recorded)
        console.say(self._headline())
        if (task := self.actor_config.task).normalizers:  # a new run has been refused
            console.warn(explain_normalizers(task.source.name, task.normalizers))
        # A group's learners have the devices. The ones here are then only copies.
        learners = resources.enter_context(
            run.open_learners("cpu" if options.learners > 1 else None)
        )
        placement = resources.enter_context(
            open_placement(self.actor_config, options, self._threads)
        )
        pool = None
        if options.learners > 1:
            named = isinstance(options.algo, str) and ":" in options.algo
            source = Reference.parse(options.algo) if named else None
            pool = LearnerPool(placement, run.algorithm, source, options, learners, console)
        state = RunState(run, pool.learners if pool else learners, depth)

        def open_collector() -> Collector:
            counters, copies = state.counters, range(options.num_envs)
            if counters.reseeds and counters.failures:
                console.warn(
                    "The last attempt failed at this point, so it is not replayed. "
                    "Every environment starts a new episode, with a new seed."
                )
            start = ActorStart(
                copies, state.actors, counters.updates, 0, counters.reseeds, state.calls_made()
            )
            return (
                pool.open(start, counters.steps)
                if pool
                else placement.open_actors(start, console.warn)
            )

        log = RunLog(state, folder, config, console, inputs=label_opponents(self._opponents))
        keep_opponents(folder, self._opponents)
        return TrainingLoop(log, open_collector, after_update=pool.after_update if pool else None)

    def _config(self) -> ConfigFile:
        named = self.options.model_copy(update={"opponents": self._named_opponents})
        return ConfigFile.of(self._env, named)

    def _opened_opponents(self) -> dict[str, list[Any]]:
        policies = self._opponents
        return {
            agent: [policies.get(own, own) if isinstance(own, str) else own for own in players]
            for agent, players in self._named_opponents.items()
        }

    def _headline(self) -> str:
        options = self.options
        where = f"{options.actors} actor process{'es' * (options.actors > 1)}"
        if options.learners > 1:
            where = f"{where}, for " * bool(options.actors) + f"{options.learners} learners"
        elif not options.actors:
            where = "this process"
        if options.ray_address is not None:
            where += f" on the Ray cluster at {options.ray_address}"
        compiled = "compiled " * self.actor_config.task.compiled
        return (
            f"Training {self.actor_config.task.source.name} with {self._run.method}: "
            f"{options.num_envs} {compiled}environments in {where}"
        )


def _pin_down(options: Options, *, fresh: bool) -> Options:
    """Find the user's code and files before an environment can change the directory, and copy
    the arguments before the user can change them."""
    for name in ("env_kwargs", "eval_env_kwargs"):
        options = options.model_copy(update={name: copy_data(getattr(options, name))})
    if fresh and isinstance(source := options.init_from, str | os.PathLike):
        options = options.model_copy(update={"init_from": str(user_path(source).absolute())})
    if source := options.replay_from:
        options = options.model_copy(update={"replay_from": user_path(source).absolute()})
    for name in ("algo", "model", "eval_env"):
        if isinstance(text := getattr(options, name), str) and ":" in text:
            reference = Reference.parse(text)
            reference.import_module()
            options = options.model_copy(update={name: str(reference)})
    if options.opponents:
        options = options.model_copy(update={"opponents": located(options.opponents)})
    return options


def _count_copies(task: Task, options: Options) -> Options:
    """A vector environment that the user's function makes has its own size, once an actor."""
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
