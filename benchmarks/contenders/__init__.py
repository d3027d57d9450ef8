"""Who takes part in the throughput benchmark.

A contender's module has `measure(workload, seconds, **options)`, which returns steps a second. It
is imported only in the process that is being measured.
"""

import importlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.common import machine
from benchmarks.common.processes import GRACE_SECONDS, calling, run
from benchmarks.common.workloads import MLP_WORKLOADS, SAC_WORKLOADS, WORKLOADS
from benchmarks.contenders.venvs import peer_python

ALL_WORKLOADS = tuple(WORKLOADS)
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


@dataclass(frozen=True)
class Contender:
    module: str
    workloads: tuple[str, ...]
    options: Mapping[str, object] = field(default_factory=dict)
    peer: str | None = None  # A key of venvs.REQUIREMENTS; None runs where Paceline is.

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"

    def trial(self, workload: str, seconds: float, **options: object) -> tuple[float, str]:
        """Steps a second in a fresh process, and the versions of its libraries."""
        python = peer_python(self.peer) if self.peer else sys.executable
        arguments = (self.module, workload, seconds, {**self.options, **options})
        command = calling("contenders:measure_here", *arguments, python=python)
        return run(*command, env=CPU_ONLY, timeout=seconds + GRACE_SECONDS)


def measure_here(module: str, workload: str, seconds: float, options: dict) -> tuple[float, str]:
    measure = importlib.import_module(f"{__name__}.{module}").measure
    return measure(WORKLOADS[workload], seconds, **options), machine.library_versions()


PPO_WORKLOADS, CARTPOLE = (*MLP_WORKLOADS, "pong"), ("cartpole",)
COMPILED, LSTM = {"max_lag": 1, "compiled": True}, {"max_lag": 1, "model": "lstm"}
CONTENDERS = {
    "paceline": Contender("ours", PPO_WORKLOADS, {"max_lag": 1}),
    "paceline-lag0": Contender("ours", ALL_WORKLOADS, {"max_lag": 0}),
    "paceline-compiled": Contender("ours", CARTPOLE, COMPILED),
    "paceline-compiled-lag0": Contender("ours", CARTPOLE, COMPILED | {"max_lag": 0}),
    "paceline-compiled-one-epoch": Contender("ours", CARTPOLE, COMPILED | {"epochs": 1}),
    "paceline-one-process": Contender("ours", MLP_WORKLOADS, {"max_lag": 1, "actors": 0}),
    "paceline-torch": Contender("ours", MLP_WORKLOADS, {"max_lag": 1, "engine": "torch"}),
    "paceline-scalar": Contender("ours", CARTPOLE, {"max_lag": 1, "scalar_envs": True}),
    "paceline-lstm": Contender("ours", CARTPOLE, LSTM),
    "paceline-lstm-torch": Contender("ours", CARTPOLE, LSTM | {"engine": "torch"}),
    "sb3": Contender("sb3", ALL_WORKLOADS, peer="sb3"),
    "sbx": Contender("sbx", (*MLP_WORKLOADS, *SAC_WORKLOADS), peer="sbx"),
    "rejax": Contender("rejax", CARTPOLE, peer="rejax"),
    "rllib": Contender("rllib", MLP_WORKLOADS, peer="rllib"),
    "sample-factory": Contender("sample_factory", MLP_WORKLOADS, peer="sample-factory"),
    "rltools": Contender("rltools", tuple(SAC_WORKLOADS), peer="rltools"),
    "envs-alone": Contender("envs_alone", PPO_WORKLOADS),
}
