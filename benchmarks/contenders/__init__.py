"""Who takes part in the throughput benchmark.

Each module of this package has `measure(workload, seconds, **options)`, which returns steps a
second. It is imported only in the process that is being measured.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

MLP_WORKLOADS = ("cartpole", "lunar", "cheetah")
ALL_WORKLOADS = (*MLP_WORKLOADS, "pong")


@dataclass(frozen=True)
class Contender:
    module: str
    workloads: tuple[str, ...]
    options: Mapping[str, object] = field(default_factory=dict)
    peer: str | None = None  # A key of peer_venvs.REQUIREMENTS; None runs where Paceline is.

    @property
    def is_ours(self) -> bool:
        return self.module == "ours"


CONTENDERS = {
    "paceline": Contender("ours", ALL_WORKLOADS, {"max_lag": 1}),
    "paceline-lag0": Contender("ours", ALL_WORKLOADS, {"max_lag": 0}),
    "paceline-one-process": Contender("ours", MLP_WORKLOADS, {"max_lag": 1, "actors": 0}),
    "paceline-torch": Contender("ours", MLP_WORKLOADS, {"max_lag": 1, "engine": "torch"}),
    "paceline-scalar": Contender("ours", ("cartpole",), {"max_lag": 1, "scalar_envs": True}),
    "sb3": Contender("sb3", ALL_WORKLOADS, peer="sb3"),
    "sbx": Contender("sbx", MLP_WORKLOADS, peer="sbx"),
    "rejax": Contender("rejax", ("cartpole",), peer="rejax"),
    "rllib": Contender("rllib", MLP_WORKLOADS, peer="rllib"),
    "sample-factory": Contender("sample_factory", MLP_WORKLOADS, peer="sample-factory"),
    "envs-alone": Contender("envs_alone", ALL_WORKLOADS),
}
