"""Environments that are written in plain Python, and that Numba compiles."""

import gymnasium

_MODULE = "paceline.envs.compiled.classic_control"

gymnasium.register(
    "paceline/CartPole-v1", f"{_MODULE}:CartPole", reward_threshold=475.0, max_episode_steps=500
)
gymnasium.register("paceline/Pendulum-v1", f"{_MODULE}:Pendulum", max_episode_steps=200)
