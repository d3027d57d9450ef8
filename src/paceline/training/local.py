"""Setting up a run whose environments Paceline steps itself."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from paceline.acting.actor import Plan
from paceline.collectors.base import Collector
from paceline.config import Options
from paceline.envs import EnvSource, Task
from paceline.envs.teams import form_teams
from paceline.errors import OptionError
from paceline.learning.algorithms import Algorithm, find_algorithm
from paceline.runs.config_file import ConfigFile
from paceline.runs.console import Console
from paceline.runs.folder import RunFolder
from paceline.training.choices import choose_engine, draw_blueprint
from paceline.training.defaults import with_task_defaults
from paceline.training.group.checks import check_group
from paceline.training.group.learners import LearnerGroup
from paceline.training.group.state import GroupState
from paceline.training.loop import Callback, Loop
from paceline.training.placement import Placement, count_actors, take_places
from paceline.training.state import RunState


@dataclass(frozen=True)
class LocalRun:
    """A run with every option resolved and checked. Making one writes nothing."""

    plan: Plan
    options: Options
    algorithm: Algorithm
    engine_reason: str

    @classmethod
    def resolve(cls, env: str | Callable[..., Any], options: Options) -> "LocalRun":
        source = EnvSource.of(env, options.env_kwargs, options.max_episode_steps)
        algorithm = find_algorithm(options.algo)
        task = Task.survey(
            source, exact_episodes=algorithm.whole_episodes, needs_state=algorithm.central_critic
        )
        if algorithm.central_critic and not task.many_agents:
            raise OptionError(
                f"A central critic, as in mappo, needs a PettingZoo environment, and {source.name} "
                "has a single agent. Use algo ppo."
            )
        options = options.with_defaults(algo="ippo" if task.many_agents else "ppo")
        options = _count_copies(task, options)
        options = with_task_defaults(options, algorithm, task.spaces.values(), task.kind)
        engine, reason = choose_engine(options, algorithm)

        state_size = task.global_state.size if task.global_state else 0
        blueprints = {
            name: draw_blueprint(agents, task.spaces[agents[0]], options, state_size)
            for name, agents in form_teams(task.spaces, options.policies).items()
        }
        episodes = options.episodes_per_update if algorithm.whole_episodes else None
        sizes = (options.num_envs, options.rollout_len, episodes)
        plan = Plan(task, blueprints, options.seed, *sizes, engine, options.device)
        if options.learners > 1:
            check_group(plan, algorithm, options)
        actors = count_actors(plan, options)
        options = options.model_copy(update={"engine": engine, "actors": actors})
        return cls(plan, options, algorithm, reason)

    def train(self, folder: RunFolder, callback: Callback | None) -> None:
        """Start or carry on, in a folder that is already claimed."""
        plan, options = self.plan, self.options
        config = ConfigFile.of(plan.task.source.text, options)
        if not folder.config.exists():
            config.write(folder.config)  # first of all, so that even now a kill leaves a run
        console = Console(folder.log, options.steps, quiet=options.quiet)
        console.say(self._headline())
        kind = GroupState if options.learners > 1 else RunState
        state = kind(plan.blueprints, self.algorithm, options, depth=options.max_lag + 1)
        with closing(state), take_places(plan, options) as placement:
            loop = Loop(state, folder, console)
            config.write(folder.config)  # what a resume changed, now that it has proved to fit
            loop.run(lambda: _open_collector(placement, state, console), callback)

    def _headline(self) -> str:
        options = self.options
        algo = options.algo if isinstance(options.algo, str) else type(self.algorithm).__name__
        where = f"{options.actors} actor process{'es' * (options.actors > 1)}"
        if options.learners > 1:
            where = f"{where}, for " * bool(options.actors) + f"{options.learners} learners"
        elif not options.actors:
            where = "this process"
        if options.ray_address is not None:
            where += f" on the Ray cluster at {options.ray_address}"
        return (
            f"Training {self.plan.task.source.name} with {algo} on the {options.engine} engine "
            f"({self.engine_reason}): {options.num_envs} environments in {where}"
        )


def _open_collector(placement: Placement, state: RunState, console: Console) -> Collector:
    if isinstance(state, GroupState):
        return LearnerGroup(placement, state, console)
    return placement.open_actors(state, console.warn)


def _count_copies(task: Task, options: Options) -> Options:
    """A vector environment that the user's function makes has its own size, once an actor."""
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
