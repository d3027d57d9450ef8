"""Choosing how many actors a run has, and checking that its workers could do their part."""

import math
import time
from contextlib import closing

import cloudpickle
import numpy as np

from paceline.acting.config import ActorConfig
from paceline.algorithms.base import BaseAlgorithm
from paceline.distributed.placement import cluster_needs
from paceline.envs.global_random import callers_state_kept
from paceline.envs.rows import no_heartbeat
from paceline.envs.task import Kind
from paceline.errors import OptionError, require
from paceline.runtime.machine import has_interpreter, usable_cores
from paceline.training.options import Options

# Actor processes take a second or two to start, so a run with less stepping than this uses none.
_WORTH_PROCESSES_SECONDS = 5.0
_PROBE_STEPS, _PROBE_SECONDS = 30, 0.05
# The fewest environments, and steps of a rollout, that repay a thread's overhead in Python.
_ROWS_A_THREAD, _STEPS_A_THREAD = 8, 1024


def count_actors(config: ActorConfig, options: Options) -> int:
    """The number of actor processes: the user's, or a default. Raises if the run cannot use it."""
    is_set = "actors" in options.model_fields_set
    if options.ray_address is None:
        actors = options.actors if is_set else _choose_actors(config, options)
        _check_actors(actors, config, options)
        return actors
    require("ray", "ray", "ray_address")
    from paceline.distributed.ray.backend import check_room, free_cpus
    from paceline.distributed.ray.connection import connected

    with connected(options.ray_address):
        actors = options.actors if is_set else _choose_cluster_actors(config, options, free_cpus())
        _check_actors(actors, config, options)
        check_room(*cluster_needs(actors, options.learners, options.device))
    return actors


def count_threads(config: ActorConfig, options: Options) -> int:
    """How many threads of this process step a compiled environment's copies. 0 if none do."""
    if not config.in_one_kernel or options.actors or options.learners > 1:
        return 0
    if threads := options.threads:
        return max(1, min(threads, config.num_envs // 2))
    cores = usable_cores() // (2 if options.max_lag else 1)  # leave half for the learner
    steps = config.num_envs * config.rollout_len
    return max(1, min(cores, config.num_envs // _ROWS_A_THREAD, steps // _STEPS_A_THREAD))


def check_learners(config: ActorConfig, algorithm: BaseAlgorithm, options: Options) -> None:
    """Refuse a run that several learner processes could not train."""
    learners = options.learners
    if not algorithm.data_parallel:
        raise OptionError("This algo has only one learner. Leave learners out.")
    require("torch", "torch", f"Averaging the gradients of {learners} learners")
    _check_processes(learners, "learners", options)
    kind, _, index = options.device.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise OptionError(
            f"Several learners cannot use the device {options.device!r}. Use cpu or cuda."
        )
    if kind == "cuda" and options.ray_address is None:
        import torch

        if (missing := int(index or 0) + learners - torch.cuda.device_count()) > 0:
            raise OptionError(
                f"{learners} learners need a GPU each, from {options.device} on, and this machine "
                f"lacks {missing}. Lower learners, or use the device cpu."
            )
    if error := _pickling_error(config, algorithm, options):
        raise OptionError(
            f"The environment, model or algorithm cannot be sent to a learner process: {error}. "
            "Create such objects where they are used, or set learners=1."
        )


def _check_processes(count: int, role: str, options: Options) -> None:
    if count > options.num_envs:
        raise OptionError(
            f"{count} {role} cannot share {options.num_envs} environments. "
            f"Lower {role} or raise num_envs."
        )
    if count and options.ray_address is None and not has_interpreter():
        raise OptionError(
            "This program is frozen or embedded, and has no Python to start workers with. "
            f"Set {'actors=0' if role == 'actors' else 'learners=1'}."
        )


def _check_actors(actors: int, config: ActorConfig, options: Options) -> None:
    _check_processes(actors, "actors", options)
    if 0 < actors < options.learners:
        raise OptionError(
            f"Each of {options.learners} learners needs an actor of its own, and actors is "
            f"{actors}. Raise it, or set it to 0 for learners that step their own environments."
        )
    if options.ray_address is not None and not actors and options.learners == 1:
        raise OptionError(
            "With actors=0 and one learner, nothing would run on the Ray cluster. "
            "Raise actors, or leave ray_address out."
        )
    if actors and (error := _pickling_error(config)):
        raise OptionError(
            f"The environment or model cannot be sent to an actor process: {error}. Create such "
            "objects inside the factory, name the factory as module:name, or set actors=0."
        )


def _choose_actors(config: ActorConfig, options: Options) -> int:
    """Choose the number of actor processes. For a non-vector environment this may time a few
    steps. Runs stay reproducible, because there the number of actors never changes the result."""
    cores = usable_cores() if has_interpreter() else 1
    if (
        config.num_envs == 1
        or cores <= options.learners
        or config.task.fixed_copies
        or (config.in_one_kernel and options.learners == 1)  # threads do better
        or _pickling_error(config)
    ):
        return 0
    if config.task.kind is Kind.VECTOR or config.task.compiled:
        # The steps are batched already, so a process helps only by acting while the learner learns.
        return options.learners if options.max_lag else 0
    if _seconds_a_step(config) * options.steps < _WORTH_PROCESSES_SECONDS:
        return 0
    actors = _fewest_actors(config.num_envs, cores)
    return max(actors, options.learners) if actors > options.learners or options.max_lag else 0


def _choose_cluster_actors(config: ActorConfig, options: Options, free_cpus: int) -> int:
    """As many actors as the free CPUs allow. A vector environment gets the minimum instead,
    because its results depend on the number, and must not depend on the cluster's load."""
    cpus = free_cpus - (options.learners if options.learners > 1 else 0)
    if config.task.kind is Kind.VECTOR or cpus < options.learners:
        return 0 if options.learners > 1 else 1
    return max(options.learners, _fewest_actors(config.num_envs, cpus))


def _fewest_actors(num_envs: int, cores: int) -> int:
    """The fewest actors that step `num_envs` environments as quickly as one on each core would."""
    return math.ceil(num_envs / math.ceil(num_envs / cores))


def _pickling_error(*objects: object) -> Exception | None:
    try:
        cloudpickle.dumps(objects)
    except Exception as error:
        return error
    return None


def _seconds_a_step(config: ActorConfig) -> float:
    """The median time of a few steps of a spare environment, which takes its first legal action."""
    specs = config.specs | config.opponent_specs
    seconds: list[float] = []
    with callers_state_kept(), closing(config.task.open(specs, range(1), no_heartbeat)) as envs:
        envs.start([config.seed_of_env(0)], [None], ())
        while len(seconds) < _PROBE_STEPS and sum(seconds[1:]) < _PROBE_SECONDS:
            for rows in envs.rows.values():
                layout, steps = rows.spec.actions, rows.steps
                steps.actions[:] = layout.argmax(steps.masks)
                if not layout.legal(steps.actions, steps.masks)[rows.acting].all():
                    return 0.0  # no action is legal, which the run itself will report
            began = time.perf_counter()
            envs.step()
            seconds.append(time.perf_counter() - began)
    return float(np.median(seconds))
