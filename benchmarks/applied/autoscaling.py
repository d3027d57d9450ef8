"""Every five minutes, add or remove up to two replicas in each of a service's three tiers.

A new replica is paid for at once, and works from the next step. Traffic follows the time of day,
with noise. Requests that the narrowest tier cannot take are lost, at a price.
"""

import math

import gymnasium
import numpy as np
import paceline

from benchmarks.applied.task import Exam, Rule, Task

TIERS, MAX_CHANGE, MAX_REPLICAS, STEPS_A_DAY = 3, 2, 40, 288
CAPACITY = (100.0, 60.0, 150.0)  # the requests a second that one replica takes
RENT = (0.01, 0.02, 0.05)  # dollars for a replica and a step
LOSS_COST = 0.02  # dollars a step, for each request a second that is lost


def traffic(step, surge):
    return (600 - 400 * math.cos(2 * math.pi * step / STEPS_A_DAY)) * math.exp(surge)


class Autoscaling(paceline.CompiledEnv):
    observation_space = gymnasium.spaces.Box(-1, np.inf, (4 + 2 * TIERS,), np.float32)
    action_space = gymnasium.spaces.MultiDiscrete([2 * MAX_CHANGE + 1] * TIERS)
    state = np.dtype(
        [("step", "i8"), ("surge", "f8"), ("recent_peak", "f8"), ("replicas", "i8", TIERS)]
    )
    max_episode_steps = STEPS_A_DAY

    @staticmethod
    def reset_state(s, p, rng):
        s.step, s.surge = rng.integers(0, STEPS_A_DAY), 0.0
        s.recent_peak = traffic(s.step, s.surge)
        for tier in range(TIERS):
            s.replicas[tier] = math.ceil(1.3 * s.recent_peak / CAPACITY[tier])

    @staticmethod
    def step_state(s, p, action, rng):
        s.step, s.surge = s.step + 1, 0.95 * s.surge + rng.normal(0.0, 0.05)
        served = load = traffic(s.step, s.surge)
        s.recent_peak, rent = max(load, 0.98 * s.recent_peak), 0.0
        for tier in range(TIERS):
            replicas = min(max(s.replicas[tier] + action[tier] - MAX_CHANGE, 1), MAX_REPLICAS)
            working = min(replicas, s.replicas[tier])
            s.replicas[tier] = replicas
            served = min(served, working * CAPACITY[tier])
            rent += replicas * RENT[tier]
        return -(rent + LOSS_COST * (load - served)), False

    @staticmethod
    def observe(s, p, obs):
        load, angle = traffic(s.step, s.surge), 2 * math.pi * s.step / STEPS_A_DAY
        obs[0], obs[1], obs[2], obs[3] = load, s.recent_peak, math.sin(angle), math.cos(angle)
        for tier in range(TIERS):
            obs[4 + tier] = s.replicas[tier]
            obs[4 + TIERS + tier] = load / (s.replicas[tier] * CAPACITY[tier])


def target_utilisation(target: float, caution: float) -> Rule:
    """As Kubernetes scales. With a `caution` of 1 it sizes for the recent peak, not the load."""

    def rule(obs):
        load = obs[0] + caution * (obs[1] - obs[0])
        change = np.ceil(load / target / np.array(CAPACITY)) - obs[4 : 4 + TIERS]
        return change.clip(-MAX_CHANGE, MAX_CHANGE).astype(int) + MAX_CHANGE

    return rule


TASK = Task(
    Autoscaling,
    target_utilisation,
    settings={"target": 0.9, "caution": 0},
    grid={"target": (0.86, 0.88, 0.9, 0.92, 0.94), "caution": (0, 0.25, 0.5)},
    test=Exam(100),
    tuning=Exam(25),
)
