"""d3rlpy, which learns from a log."""

import time

import d3rlpy
import gymnasium
import numpy as np
import torch
from d3rlpy.algos import DiscreteCQLConfig, IQLConfig, TD3PlusBCConfig
from d3rlpy.preprocessing import ReturnBasedRewardScaler, StandardObservationScaler


def configure(algo: str) -> d3rlpy.base.LearnableConfig:
    """The settings of d3rlpy's own reproductions. Those of discrete CQL are for Atari and millions
    of steps, so it gets the rate and minibatch of the other two, and more frequent targets."""
    scaled = {"observation_scaler": StandardObservationScaler()}
    if algo == "IQL":
        return IQLConfig(reward_scaler=ReturnBasedRewardScaler(multiplier=1000.0), **scaled)
    if algo == "TD3+BC":
        return TD3PlusBCConfig(**scaled)
    tuned = {"learning_rate": 3e-4, "batch_size": 256, "target_update_interval": 200}
    return DiscreteCQLConfig(**tuned, **scaled)


def learn(algo: str, env_id: str, path: str, steps: int, seed: int, seeds: list[int]) -> tuple:
    """Learns from the arrays in `path`. Returns the mean return on `seeds`, and the CPU time."""
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    log = np.load(path)
    began = time.process_time()
    dataset = d3rlpy.dataset.MDPDataset(
        *(log[name] for name in ("obs", "action", "reward", "terminated")),
        timeouts=log["last"] & ~log["terminated"],
    )
    learner = configure(algo).create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    learner.fit(dataset, n_steps=steps, n_steps_per_epoch=steps, **quiet)
    seconds = time.process_time() - began

    env, total = gymnasium.make(env_id), 0.0
    for episode_seed in seeds:
        obs, _ = env.reset(seed=episode_seed)
        terminated = truncated = False
        while not (terminated or truncated):
            action = learner.predict(obs[None].astype(np.float32))[0]
            obs, reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
    return total / len(seeds), seconds
