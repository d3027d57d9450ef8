"""Choosing the engine, the policies and the number of actors, where the user has not."""

import math
import time
from contextlib import closing
from dataclasses import replace

import numpy as np

from paceline.acting.actor import Plan
from paceline.blueprint import BUILT_IN_MODELS, OWN_MODEL, Blueprint
from paceline.collectors.processes import pack
from paceline.config import Options
from paceline.engines import memory_size
from paceline.engines.fused import TARGET
from paceline.envs.task import Kind
from paceline.errors import EnvError, OptionError, did_you_mean, require
from paceline.imports import Reference
from paceline.learning.algorithms import Algorithm
from paceline.machine import usable_cores
from paceline.spaces import ActionLayout, ObservationLayout
from paceline.spaces.tree import Space

# Actor processes take a second or two to start, so they need this much stepping to share.
_WORTH_PROCESSES_SECONDS = 5.0
_PROBE_STEPS, _PROBE_SECONDS = 30, 0.05


def choose_engine(options: Options, algorithm: Algorithm) -> tuple[str, str]:
    """The engine, and the reason for it."""
    needs_torch = None
    if options.model != "mlp":
        needs_torch = f"the {options.model if options.model in BUILT_IN_MODELS else 'given'} model"
    elif algorithm.fused_objective() is None:
        needs_torch = "the algorithm's own loss"
    elif options.device != "cpu":
        needs_torch = f"the device {options.device}"
    if options.engine == "fused" and needs_torch:
        raise OptionError(
            f"The fused engine runs the built-in MLP and losses on a CPU, so not {needs_torch}. "
            "Leave engine at auto, or set it to torch."
        )
    if not needs_torch and options.engine != "torch":
        return "fused", f"built-in MLP and loss on a CPU, {TARGET.name} tiles"
    require("torch", "torch", f"Training with {needs_torch or 'the torch engine'}")
    return "torch", f"needed for {needs_torch}" if needs_torch else "as asked"


def draw_blueprint(
    agents: tuple[str, ...], spaces: tuple[Space, Space], options: Options, state_size: int = 0
) -> Blueprint:
    model, factory = OWN_MODEL, None
    if not isinstance(options.model, str):
        factory = options.model
    elif options.model in BUILT_IN_MODELS:
        model = options.model
    elif ":" not in options.model:
        raise OptionError(
            f"There is no model {options.model!r}.{did_you_mean(options.model, BUILT_IN_MODELS)} "
            f"Choose from {', '.join(BUILT_IN_MODELS)}, or name your own as module:name."
        )
    observations = ObservationLayout(spaces[0], keep_images=model != "mlp")
    if model == "cnn" and not observations.pixels:
        raise OptionError(
            f"The cnn model needs an image, which is a uint8 Box of 2 to 4 dimensions, and "
            f"{spaces[0]} has none. Use model mlp."
        )
    if not observations.features + observations.pixels:
        raise EnvError(f"The observation space {spaces[0]} holds nothing for a policy to read.")
    blueprint = Blueprint(
        agents,
        observations,
        ActionLayout(spaces[1]),
        model,
        options.hidden,
        options.activation,
        state_size,
        factory=factory or (Reference.parse(str(options.model)) if model == OWN_MODEL else None),
    )
    return replace(blueprint, memory_size=memory_size(blueprint))


def choose_actors(plan: Plan, options: Options) -> int:
    """For a scalar environment the choice never changes the result, so it may rest on a timing."""
    cores = usable_cores()
    if cores <= options.learners or plan.task.fixed_copies or not _can_travel(plan):
        return 0
    if plan.task.kind is Kind.VECTOR:  # already batched: a process helps only by overlapping
        return options.learners if options.max_lag else 0
    if _seconds_a_step(plan) * options.steps < _WORTH_PROCESSES_SECONDS:
        return 0
    actors = _fewest_actors(plan.num_envs, cores)
    return max(actors, options.learners) if actors > options.learners or options.max_lag else 0


def choose_cluster_actors(plan: Plan, options: Options, free_cpus: int) -> int:
    """As many as fit. A vector environment's results depend on the number, so it is the least."""
    cpus = free_cpus - (options.learners if options.learners > 1 else 0)
    if plan.task.kind is Kind.VECTOR or cpus < options.learners:
        return 0 if options.learners > 1 else 1
    return max(options.learners, _fewest_actors(plan.num_envs, cpus))


def _fewest_actors(num_envs: int, cores: int) -> int:
    """The fewest whose largest share is as small as the cores allow."""
    return math.ceil(num_envs / math.ceil(num_envs / cores))


def _can_travel(plan: Plan) -> bool:
    try:
        pack(plan)
    except OptionError:
        return False
    return True


def _seconds_a_step(plan: Plan) -> float:
    """The median over a few steps of a spare copy, which takes its first legal action."""
    spare = range(plan.num_envs, plan.num_envs + 1)
    seconds: list[float] = []
    with closing(plan.task.open(plan.blueprints, spare, lambda steps: None)) as envs:
        envs.start([plan.seed_of_env(spare.start)])
        while len(seconds) < _PROBE_STEPS and sum(seconds[1:]) < _PROBE_SECONDS:
            actions = {}
            for name, rows in envs.rows.items():
                layout = rows.blueprint.actions
                actions[name] = layout.favourites(rows.masks)
                if not layout.legal(actions[name], rows.masks)[rows.acting].all():
                    return 0.0  # the run is about to say what is wrong
            began = time.perf_counter()
            envs.step(actions)
            seconds.append(time.perf_counter() - began)
    return float(np.median(seconds))
