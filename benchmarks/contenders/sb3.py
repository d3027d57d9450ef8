"""Stable-Baselines3."""

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.common.machine import usable_cores
from benchmarks.common.stopwatch import Stopwatch
from benchmarks.common.workloads import LEARNING_STARTS, Workload


class LapAfterEachUpdate(BaseCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.stopwatch = stopwatch

    def _on_rollout_start(self) -> None:
        # There is no hook after an update, but the next rollout starts straight after one.
        if self.model.num_timesteps > getattr(self.model, "learning_starts", 0):
            self.stopwatch.lap(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return self.stopwatch.running


def make_envs(workload: Workload) -> DummyVecEnv:
    # SubprocVecEnv takes a process for each environment, and on two cores its messages cost more
    # than it gains, even on Pong. make_vec_env would add a monitor and a slow render mode.
    return DummyVecEnv([workload.make_env] * workload.num_envs)


def sac_settings(workload: Workload) -> dict[str, object]:
    """As many gradient steps at a time as Paceline takes, which SBX compiles into one call."""
    return {
        "policy": "MlpPolicy",
        "env": make_envs(workload),
        "batch_size": workload.minibatch_size,
        "learning_starts": LEARNING_STARTS,
        "train_freq": workload.rollout_len,
        "gradient_steps": workload.steps_per_update,
        "device": "cpu",
        "seed": 0,
    }


def time_learning(model: BaseAlgorithm, seconds: float) -> float:
    stopwatch = Stopwatch(seconds)
    model.learn(10**10, callback=LapAfterEachUpdate(stopwatch))
    model.env.close()
    return stopwatch.steps_per_second()


def measure(workload: Workload, seconds: float) -> float:
    # A small MLP gains nothing from a second thread, and loses on small minibatches.
    torch.set_num_threads(usable_cores() if max(workload.hidden) >= 256 else 1)
    torch.distributions.Distribution.set_default_validate_args(False)
    if workload.algo == "sac":
        network = {"net_arch": list(workload.hidden), "optimizer_kwargs": {"fused": True}}
        return time_learning(SAC(policy_kwargs=network, **sac_settings(workload)), seconds)
    if workload.model == "cnn":
        policy = "CnnPolicy"
        network = {"features_extractor_kwargs": {"features_dim": workload.hidden[0]}}
    else:
        policy = "MlpPolicy"
        layers = list(workload.hidden)
        network = {"net_arch": {"pi": layers, "vf": layers}, "activation_fn": torch.nn.Tanh}
    model = PPO(
        policy,
        make_envs(workload),
        n_steps=workload.rollout_len,
        n_epochs=workload.epochs,
        batch_size=workload.minibatch_size,
        # Its own Adam settings, in PyTorch's single-kernel form.
        policy_kwargs={**network, "optimizer_kwargs": {"eps": 1e-5, "fused": True}},
        device="cpu",
        seed=0,
    )
    return time_learning(model, seconds)
