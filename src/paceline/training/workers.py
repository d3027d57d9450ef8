"""Choosing how many actors a run has, and checking that its workers could do their part."""

import math
import sys
import time
from contextlib import closing

import cloudpickle
import numpy as np

from paceline.acting.config import ActorConfig
from paceline.algorithms.base import BaseAlgorithm
from paceline.distributed.placement import cluster_needs
from paceline.envs.global_random import callers_state_kept
from paceline.envs.task import Kind
from paceline.errors import OptionError, require
from paceline.runtime.machine import usable_cores
from paceline.training.options import Options

# Actor processes take a second or two to start, so they need this much stepping to share.
_WORTH_PROCESSES_SECONDS = 5.0
_PROBE_STEPS, _PROBE_SECONDS = 30, 0.05
# A smaller share of a rollout does not repay its part in Python.
_ROWS_A_THREAD, _STEPS_A_THREAD = 8, 1024
_NO_INTERPRETER = "This program is frozen or embedded, and has no Python to start workers with."


def count_actors(config: ActorConfig, options: Options) -> int:
    """The number given or chosen, once it has proved to fit the run and the cluster."""
    given = "actors" in options.model_fields_set
    if options.ray_address is None:
        return _checked(
            options.actors if given else _choose_actors(config, options), config, options
        )
    require("ray", "ray", "ray_address")
    from paceline.distributed.ray.backend import check_room, free_cpus
    from paceline.distributed.ray.connection import connected

    with connected(options.ray_address):
        actors = options.actors if given else _choose_cluster_actors(config, options, free_cpus())
        check_room(
            *cluster_needs(_checked(actors, config, options), options.learners, options.device)
        )
    return actors


def count_threads(config: ActorConfig, options: Options) -> int:
    """How many threads of this process share a compiled environment's copies, if any do."""
    if not config.in_one_kernel or options.actors or options.learners > 1:
        return 0
    if threads := options.threads:
        return max(1, min(threads, config.num_envs // 2))
    cores = usable_cores() // (2 if options.max_lag else 1)  # the learner is at work too
    worth = min(
        config.num_envs // _ROWS_A_THREAD, config.num_envs * config.rollout_len // _STEPS_A_THREAD
    )
    return max(1, min(cores, worth))


def check_learners(config: ActorConfig, algorithm: BaseAlgorithm, options: Options) -> None:
    """Refuse what `options.learners` processes could not do."""
    learners = options.learners
    if not algorithm.data_parallel:
        raise OptionError("This algo has only one learner. Leave learners out.")
    require("torch", "torch", f"Averaging the gradients of {learners} learners")
    if learners > options.num_envs:
        raise OptionError(
            f"{learners} learners cannot share {options.num_envs} environments. "
            "Lower learners or raise num_envs."
        )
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
    if options.ray_address is None and not _has_interpreter():
        raise OptionError(f"{_NO_INTERPRETER} Set learners=1.")
    if error := _pickling_error(config, algorithm, options):
        raise OptionError(
            f"The environment, model or algorithm cannot be sent to a learner process: {error}. "
            "Create such objects where they are used, or set learners=1."
        )


def _checked(actors: int, config: ActorConfig, options: Options) -> int:
    if actors > options.num_envs:
        raise OptionError(
            f"{actors} actors cannot share {options.num_envs} environments. "
            "Lower actors or raise num_envs."
        )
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
    if actors and options.ray_address is None and not _has_interpreter():
        raise OptionError(f"{_NO_INTERPRETER} Set actors=0.")
    if actors and (error := _pickling_error(config)):
        raise OptionError(
            f"The environment or model cannot be sent to an actor process: {error}. Create such "
            "objects inside the factory, name the factory as module:name, or set actors=0."
        )
    return actors


def _choose_actors(config: ActorConfig, options: Options) -> int:
    """For a scalar environment the choice never changes the result, so it may rest on a timing."""
    cores = usable_cores() if _has_interpreter() else 1
    if (
        config.num_envs == 1
        or cores <= options.learners
        or config.task.fixed_copies
        or (config.in_one_kernel and options.learners == 1)  # threads do better
        or _pickling_error(config)
    ):
        return 0
    if config.task.kind is Kind.VECTOR or config.task.compiled:
        # Already batched: a process helps only by overlapping.
        return options.learners if options.max_lag else 0
    if _seconds_a_step(config) * options.steps < _WORTH_PROCESSES_SECONDS:
        return 0
    actors = _fewest_actors(config.num_envs, cores)
    return max(actors, options.learners) if actors > options.learners or options.max_lag else 0


def _choose_cluster_actors(config: ActorConfig, options: Options, free_cpus: int) -> int:
    """As many as fit. A vector environment's results depend on the number, so it is the least."""
    cpus = free_cpus - (options.learners if options.learners > 1 else 0)
    if config.task.kind is Kind.VECTOR or cpus < options.learners:
        return 0 if options.learners > 1 else 1
    return max(options.learners, _fewest_actors(config.num_envs, cpus))


def _fewest_actors(num_envs: int, cores: int) -> int:
    """The fewest whose largest share is as small as the cores allow."""
    return math.ceil(num_envs / math.ceil(num_envs / cores))


def _has_interpreter() -> bool:
    """In a frozen program, `sys.executable` would start the program itself again."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _pickling_error(*objects: object) -> Exception | None:
    try:
        cloudpickle.dumps(objects)
    except Exception as error:
        return error
    return None


def _seconds_a_step(config: ActorConfig) -> float:
    """The median over a few steps of a spare copy, which takes its first legal action."""
    spare = range(1)
    seconds: list[float] = []
    with (
        callers_state_kept(),
        closing(
            config.task.open(config.specs | config.opponent_specs, spare, lambda steps: None)
        ) as envs,
    ):
        envs.start([config.seed_of_env(0)], [None], ())
        while len(seconds) < _PROBE_STEPS and sum(seconds[1:]) < _PROBE_SECONDS:
            for rows in envs.rows.values():
                layout, steps = rows.spec.actions, rows.steps
                steps.actions[:] = layout.argmax(steps.masks)
                if not layout.legal(steps.actions, steps.masks)[rows.acting].all():
                    return 0.0  # the run is about to say what is wrong
            began = time.perf_counter()
            envs.step()
            seconds.append(time.perf_counter() - began)
    return float(np.median(seconds))
