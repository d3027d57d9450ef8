"""SBX, which is Stable-Baselines3 with its networks and updates in JAX."""

import jax
from sbx import PPO, SAC

from benchmarks.common.workloads import Workload
from benchmarks.contenders.sb3 import make_envs, sac_settings, time_learning


def measure(workload: Workload, seconds: float) -> float:
    layers = list(workload.hidden)
    if workload.algo == "sac":
        model = SAC(policy_kwargs={"net_arch": layers}, **sac_settings(workload))
        return time_learning(model, seconds)
    model = PPO(
        "MlpPolicy",
        make_envs(workload),
        n_steps=workload.rollout_len,
        n_epochs=workload.epochs,
        batch_size=workload.minibatch_size,
        policy_kwargs={"net_arch": {"pi": layers, "vf": layers}, "activation_fn": jax.nn.tanh},
        device="cpu",
        seed=0,
    )
    return time_learning(model, seconds)
