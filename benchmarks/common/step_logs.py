"""Logs of what a player did in a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import paceline

Steps = dict[str, np.ndarray]
_RECENT_EPISODES = 20


def half_trained(env_id: str, score: float) -> paceline.Policy:
    """PPO's policy at the moment when its training returns first reach `score`."""
    rows = []

    def is_below_score(row: dict[str, float]) -> bool:
        if row["Episodes"]:
            rows.append((row["AverageEpRet"], int(row["Episodes"])))
        recent = [mean for mean, episodes in rows for _ in range(episodes)][-_RECENT_EPISODES:]
        return len(recent) < _RECENT_EPISODES or bool(np.mean(recent) < score)

    return paceline.train(env_id, callback=is_below_score, actors=0, threads=1, quiet=True).policy


def play(env: gymnasium.Env, act: Callable[..., Any], rows: int, seed: int = 0) -> Steps:
    """Whole episodes, until there are `rows` steps. `act` takes the observation and the mask."""
    names, steps, episode = ("episode", "obs", "mask", "action", "reward", "terminated"), [], 0
    while len(steps) < rows:
        obs, info = env.reset(seed=None if episode else seed)
        terminated = truncated = False
        while not (terminated or truncated):
            mask = info.get("action_mask")
            action = act(obs, mask)
            next_obs, reward, terminated, truncated, info = env.step(action)
            steps.append((episode, obs, () if mask is None else mask, action, reward, terminated))
            obs = next_obs
        episode += 1
    log = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
    log["obs"] = log["obs"].astype(np.float32)
    return log | {"last": np.diff(log["episode"], append=-1) != 0}


def with_noise(rule: Callable[..., Any], space: gymnasium.Space, noise: float, seed: int) -> Any:
    """The rule as a player for `play`. `noise` is the deviation of what is added to an amount, or
    the share of choices that are made at random."""
    random = np.random.default_rng(seed)

    def act(obs: np.ndarray, mask: np.ndarray | None) -> Any:
        if isinstance(space, gymnasium.spaces.Box):
            return np.clip(rule(obs) + random.normal(0, noise, space.shape), space.low, space.high)
        if random.random() < noise:
            return random.choice(space.n if mask is None else np.flatnonzero(mask))
        return rule(obs)

    return act


def as_log(steps: Steps, action_space: gymnasium.Space) -> paceline.Log:
    table, roles = {name: steps[name] for name in ("episode", "reward", "terminated")}, {}
    for role, name in {"observation": "obs", "action": "action", "mask": "mask"}.items():
        columns = steps[name].reshape(len(steps["reward"]), -1).T
        roles[role] = [f"{name}_{index}" for index in range(len(columns))] or None
        table |= dict(zip(roles[role] or (), columns, strict=True))
    return paceline.read_log(
        table, **roles, episode="episode", terminated="terminated", action_space=action_space
    )
