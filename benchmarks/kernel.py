"""The fused engine's share of one core's multiply-add peak, on each workload.

An epoch's time includes everything: activations, losses, clipping and Adam. Only the matrix
products count as work. The peak is that of independent multiply-adds that never leave registers.
"""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import numba
import numpy as np
from paceline.algorithms.ppo import Algorithm
from paceline.algorithms.ppo_loss import PpoLoss
from paceline.data.layers import ACTOR, CRITIC
from paceline.data.model_spec import ModelSpec
from paceline.data.sample_batch import HEAD, Ending, SampleBatch
from paceline.data.spaces import ActionLayout, ObservationLayout
from paceline.data.steps import StepTable
from paceline.engines.fused import FusedEngine
from paceline.engines.kernels.target import TARGET
from paceline.engines.kernels.vectors import Emitter, at, inlined
from paceline.engines.models import with_layers
from paceline.training.options import Options

from benchmarks.common.tables import print_table
from benchmarks.common.workloads import MLP_WORKLOADS, WORKLOADS, Workload

ROUNDS = 60
CHAINS = TARGET.product_height * TARGET.product_vectors  # enough to hide their latency
PEAK_STEPS = 3_000_000


@inlined(TARGET.lanes, pointers=1, numbers=1)
def multiply_adds(emit: Emitter, numbers: object, steps: object) -> None:
    places = [emit.step(numbers, i, emit.width) for i in range(CHAINS + 1)]
    factor, *starts = map(emit.load, places)
    sums = [emit.register(start) for start in starts]
    with emit.loop(steps):
        for total in sums:
            emit.accumulate(total, factor, factor)
    for total, place in zip(sums, places[1:], strict=True):
        emit.store(emit.builder.load(total), place)


@numba.njit
def run_at_peak(numbers: np.ndarray, steps: int) -> None:
    multiply_adds((at(numbers, 0),), (steps,))


def peak() -> float:
    numbers = np.ones((CHAINS + 1) * TARGET.lanes, np.float32)
    return gigaflops(lambda: run_at_peak(numbers, PEAK_STEPS), PEAK_STEPS * CHAINS * TARGET.lanes)


def gigaflops(work: Callable[[], object], multiply_adds: int) -> float:
    began = time.perf_counter()
    work()
    return 2 * multiply_adds / (time.perf_counter() - began) / 1e9


def random_episode(spec: ModelSpec, steps: int, random: np.random.Generator) -> SampleBatch:
    table, head = StepTable(spec, steps), np.zeros(1, HEAD)
    table.inputs.features[:] = random.normal(size=table.inputs.features.shape)
    table.actions[:] = spec.actions.argmax(random.random(table.masks.shape))
    head["lengths"], head["endings"] = steps, Ending.TERMINATED
    return SampleBatch(table.records, head, np.zeros(1, spec.step_type))


def epoch_timer(workload: Workload) -> Callable[[], float]:
    env, steps, random = workload.make_env(), workload.steps_per_update, np.random.default_rng(0)
    layouts = ObservationLayout(env.observation_space), ActionLayout(env.action_space)
    spec = with_layers(ModelSpec(("agent",), *layouts, hidden=workload.hidden))
    options = Options(threads=1)
    loaded = FusedEngine(spec, options, seed=0).load(random_episode(spec, steps, random))
    log_probs = loaded.predict(PpoLoss(Algorithm(), options, (ACTOR,), ()))[ACTOR]
    advantages, returns = random.normal(size=(2, steps)).astype(np.float32)
    loaded.set_targets(old_log_probs=log_probs, advantages=advantages, returns=returns)
    order, minibatches = random.permutation(steps), steps // workload.minibatch_size

    def epoch() -> None:
        for network in (ACTOR, CRITIC):  # in turn, and so on one core
            loss = PpoLoss(Algorithm(), options, (network,), ())
            loaded.epoch(loss, order, minibatches, {network: 1e-5})

    work = sum(multiply_adds_a_row(spec.layers.network(name).widths) for name in (ACTOR, CRITIC))
    return lambda: gigaflops(epoch, steps * work)


def multiply_adds_a_row(widths: tuple[int, ...]) -> int:
    """Three products a layer, but the first layer's inputs need no gradient."""
    return 3 * sum(a * b for a, b in pairwise(widths)) - widths[0] * widths[1]


def main() -> None:
    rows = []
    for name in MLP_WORKLOADS:
        epoch = epoch_timer(WORKLOADS[name])
        pairs = [(epoch(), peak()) for _ in range(ROUNDS + 1)][1:]
        rates = [f"{median(column):.0f}" for column in zip(*pairs, strict=True)]
        rows.append([name, *rates, f"{median(ours / most for ours, most in pairs):.0%}"])
    header = ["Workload", "Epoch, GFLOP/s", "Peak, GFLOP/s", "Share"]
    print_table(header, rows, f"With {TARGET.name} tiles")
