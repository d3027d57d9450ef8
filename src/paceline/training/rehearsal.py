"""Compiling the learner's kernels on another core, while the run compiles its actors' and acts.

Numba compiles one function at a time in a process, and only when it is called. So a second process
makes one update on invented steps, which leaves the learner's kernels in the cache.
"""

import logging
import warnings
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from paceline.algorithms import ALGORITHMS, open_learners
from paceline.algorithms.base import BaseAlgorithm
from paceline.collectors.process import ProcessWorker
from paceline.collectors.worker import make_opener
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import SampleBatch
from paceline.runtime.kernel_cache import on_miss
from paceline.runtime.machine import has_interpreter, usable_cores
from paceline.training.options import Options
from paceline.training.setup import ResolvedRun

_STEPS = 32
# These keep the update small. No kernel depends on their values.
_SMALL = {"epochs": 1, "vf_iters": 1, "buffer_size": 1000, "learning_starts": 0, "threads": 1}


class Rehearsal:
    """Starts the second process if a kernel is missing from the cache before the first update."""

    def __init__(self, run: ResolvedRun[Options]) -> None:
        self._run, self._watching = run, ExitStack()
        self._worker: ProcessWorker | None = None
        # A user's own algorithm is left out, since its methods may do more than compute.
        is_built_in = type(run.algorithm) in ALGORITHMS.values()
        compiles_here = run.options.engine == "fused" and run.options.learners == 1
        if is_built_in and compiles_here:
            self._watching.enter_context(on_miss(self._start))

    def follow_update(self) -> None:
        """It is too late to start now. End the process once it has done its work."""
        self._watching.close()
        if self._worker and self._worker.reply(timeout=0) is not None:
            self.close()

    def close(self) -> None:
        self._watching.close()
        if self._worker:
            self._worker.kill()  # it has nothing to close
            self._worker = None

    def _start(self) -> None:
        self._watching.close()
        if usable_cores() == 1 or not has_interpreter():
            return
        run, plain = self._run, bool | int | float | str | tuple | None
        values = {
            name: getattr(run.options, name)
            for name in run.options.model_fields_set & Options.model_fields.keys()
        }
        values = {name: value for name, value in values.items() if isinstance(value, plain)}
        stage = partial(_Stage, run.specs, type(run.algorithm), values | _SMALL)
        with suppress(Exception):  # without the process, the run compiles the kernels itself
            self._worker = ProcessWorker(make_opener(stage))
            self._worker.submit("rehearse")


class _Stage:
    """What the second process holds."""

    def __init__(
        self,
        specs: dict[str, ModelSpec],
        algorithm: type[BaseAlgorithm],
        values: dict[str, Any],
        heartbeat: object,
    ) -> None:
        self._specs, self._algorithm = specs, algorithm()
        self._options = Options().with_values(**values)
        logging.disable()  # the run has announced the compiling
        warnings.simplefilter("ignore")

    def rehearse(self) -> bool:
        with open_learners(self._specs, self._algorithm, self._options, seed=0) as learners:
            for name, learner in learners.items():
                learner.update(_invented_batch(self._specs[name]), 0.0, {})
        return True

    def close(self) -> None:
        pass


def _invented_batch(spec: ModelSpec) -> SampleBatch:
    steps = np.zeros(_STEPS, spec.step_type)
    steps["masks"], steps["rewards"] = True, np.arange(_STEPS) % 3
    return SampleBatch.of_episodes(steps, np.arange(0, _STEPS, 8))
