"""RLtools, which compiles SAC in C++ for the sizes at hand, and steps Gymnasium from there."""

import sys
import tempfile

import gymnasium

from benchmarks.common.stopwatch import Stopwatch
from benchmarks.common.workloads import LEARNING_STARTS, Workload


def measure(workload: Workload, seconds: float) -> float:
    tempfile.tempdir = sys.prefix  # where it then keeps its builds, for the next round
    from rltools import SAC

    def make_env() -> gymnasium.Env:
        env = gymnasium.wrappers.RescaleAction(workload.make_env(), -1, 1)
        env.reset(seed=0)
        return env

    sizes = {"BATCH_SIZE": workload.minibatch_size, "HIDDEN_DIM": workload.hidden[0]}
    sac = SAC(
        make_env,
        enable_evaluation=False,
        interface_name=f"width_{workload.hidden[0]}",  # each keeps its own build
        STEP_LIMIT=1_000_000,
        N_WARMUP_STEPS=LEARNING_STARTS,
        **{f"{net}_{name}": size for net in ("ACTOR", "CRITIC") for name, size in sizes.items()},
    )
    state, stopwatch, steps = sac.State(0), Stopwatch(seconds), 0
    while stopwatch.running:
        state.step()
        steps += 1
        if steps > LEARNING_STARTS and not steps % workload.rollout_len:
            stopwatch.lap(steps)
    return stopwatch.steps_per_second()
