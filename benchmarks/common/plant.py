"""A heated tank, and the controller that runs it. It only writes a log and gives the ground truth:
no learner may step it."""

import gymnasium
import numpy as np
import paceline

SENSORS, LENGTH = ["temp", "jacket", "feed", "setpoint"], 100


class Tank(gymnasium.Env):
    """A valve heats the jacket, which heats the tank. Missing the setpoint costs, as does steam."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(SENSORS),), np.float32)
    action_space = gymnasium.spaces.Box(0, 100, (1,), np.float32)  # the valve, in percent

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.state = 0, self.np_random.uniform([45, 60, 15, 52], [65, 80, 25, 62])
        return self.state.astype(np.float32), {}

    def step(self, action):
        (temp, jacket, feed, setpoint), valve = self.state, float(action[0])
        temp += 0.15 * (jacket - temp) + 0.05 * (feed - temp) + self.np_random.normal(0, 0.1)
        jacket += 0.25 * (30 + 90 * (valve / 100) ** 1.5 - jacket)
        feed += 0.05 * (20 - feed) + self.np_random.normal(0, 0.8)
        self.steps, self.state = self.steps + 1, np.array([temp, jacket, feed, setpoint])
        reward = -abs(temp - setpoint) - 0.005 * valve
        return self.state.astype(np.float32), reward, False, self.steps == LENGTH, {}


def controller(obs: np.ndarray) -> np.ndarray:
    """Proportional control, which settles short of the setpoint."""
    temp, _, _, setpoint = obs
    return np.clip([50 + setpoint - temp], 0, 100).astype(np.float32)


def plant_table(noise: float, episodes: int = 200, seed: int = 0) -> dict[str, np.ndarray]:
    """The controller's log, by column. `noise` is the deviation of what is added to the valve."""
    env, random, rows = Tank(), np.random.default_rng(seed), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=seed * episodes + episode)
        for _ in range(LENGTH):
            action = np.clip(controller(obs) + random.normal(0, noise), 0, 100)
            next_obs, reward, *_ = env.step(action)
            rows.append([episode, *obs, action[0], reward])
            obs = next_obs
    names = ["episode", *SENSORS, "valve", "reward"]
    table = dict(zip(names, np.transpose(rows), strict=True))
    return table | {"episode": table["episode"].astype(int)}


def plant_log(noise: float, episodes: int = 200, seed: int = 0, **more: object) -> paceline.Log:
    table = plant_table(noise, episodes, seed)
    return paceline.read_log(table, observation=SENSORS, action="valve", episode="episode", **more)
