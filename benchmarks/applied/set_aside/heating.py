"""Every half hour, choose a heat pump's level. The floor that it warms is slow to warm the room.

Power costs most in the evening, and the pump gives less heat for it in cold weather. A cold room
has a price too, which is higher by day than by night.
"""

import math

import gymnasium
import numpy as np
import paceline

from benchmarks.applied.task import Exam, Rule, Task

STEPS_A_DAY, LEVELS, KILOWATTS_A_LEVEL = 48, 4, 1.0
FLOOR_STORES, ROOM_STORES = 5.0, 3.0  # kWh a degree
FLOOR_GIVES, ROOM_LOSES = 0.5, 0.11  # kWh a step, for each degree of difference
COLD_COST = 0.08  # dollars a step, for each degree below the wanted temperature


def tariff(step):
    return 0.12 if step < 12 else 0.45 if 32 <= step < 40 else 0.25


def wanted(step):
    return 20.0 if 13 <= step < 45 else 17.0


def outdoors(step, weather):
    return 4 + weather - 4 * math.cos(2 * math.pi * (step - 6) / STEPS_A_DAY)


class Heating(paceline.CompiledEnv):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float32)
    action_space = gymnasium.spaces.Discrete(LEVELS)
    state = np.dtype([("step", "i8"), ("weather", "f8"), ("floor", "f8"), ("room", "f8")])
    max_episode_steps = 7 * STEPS_A_DAY

    @staticmethod
    def reset_state(s, p, rng):
        s.step, s.weather = rng.integers(0, STEPS_A_DAY), rng.normal(0.0, 4.0)
        s.floor, s.room = 23.5, 20.0

    @staticmethod
    def step_state(s, p, action, rng):
        outside, energy = outdoors(s.step, s.weather), 0.5 * KILOWATTS_A_LEVEL * action
        given = FLOOR_GIVES * (s.floor - s.room)
        s.floor += (energy * (3 + 0.07 * outside) - given) / FLOOR_STORES
        s.room += (given - ROOM_LOSES * (s.room - outside)) / ROOM_STORES + rng.normal(0.0, 0.05)
        cost = energy * tariff(s.step) + COLD_COST * max(wanted(s.step) - s.room, 0.0)
        s.step, s.weather = (s.step + 1) % STEPS_A_DAY, 0.99 * s.weather + rng.normal(0.0, 0.56)
        return -cost, False

    @staticmethod
    def observe(s, p, obs):
        angle = 2 * math.pi * s.step / STEPS_A_DAY
        obs[0], obs[1], obs[2] = s.room, s.floor, outdoors(s.step, s.weather)
        obs[3], obs[4] = tariff(s.step), wanted(s.step)
        obs[5], obs[6] = math.sin(angle), math.cos(angle)


def thermostat(target: float, gain: float, thrift: float) -> Rule:
    """Heats in proportion to the shortfall, and aims lower the more that power costs."""

    def rule(obs):
        shortfall = target - thrift * (obs[3] - 0.25) - obs[0]
        return int(min(max(round(gain * shortfall), 0), LEVELS - 1))

    return rule


TASK = Task(
    Heating,
    thermostat,
    settings={"target": 21.5, "gain": 1, "thrift": 40},
    grid={"target": (21, 21.5, 22), "gain": (0.5, 1, 2), "thrift": (20, 40, 60)},
    test=Exam(100),
    tuning=Exam(15),
)
