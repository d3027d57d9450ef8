"""The compiled environments that Paceline registers. They match Gymnasium's of the same names."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from paceline.envs.compiled.env import CompiledEnv

_TRACK, _TILT = 2.4, 12 * math.pi / 180  # the position and angle at which an episode ends
_CARTPOLE_BOUNDS = np.array([2 * _TRACK, np.inf, 2 * _TILT, np.inf], np.float32)
_TOP_SPEED, _TOP_TORQUE = 8.0, 2.0
_PENDULUM_BOUNDS = np.array([1, 1, _TOP_SPEED], np.float32)


class CartPole(CompiledEnv):
    """A pole to balance on a cart, without friction, integrated by Euler's method."""

    observation_space = Box(-_CARTPOLE_BOUNDS, _CARTPOLE_BOUNDS)
    action_space = Discrete(2)
    state = np.dtype([(name, "f8") for name in ("x", "x_dot", "theta", "theta_dot")])
    params = {  # noqa: RUF012
        "gravity": 9.8,
        "masscart": 1.0,
        "masspole": 0.1,
        "length": 0.5,  # half the length of the pole
        "force_mag": 10.0,
        "tau": 0.02,  # seconds per step
    }

    @staticmethod
    def reset_state(s: Any, p: Any, rng: Any) -> None:
        s.x, s.x_dot = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)
        s.theta, s.theta_dot = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)

    @staticmethod
    def step_state(s: Any, p: Any, action: int, rng: Any) -> tuple[float, bool]:
        sin, cos = math.sin(s.theta), math.cos(s.theta)
        mass, moment = p.masspole + p.masscart, p.masspole * p.length
        force = p.force_mag if action == 1 else -p.force_mag
        push = (force + moment * s.theta_dot**2 * sin) / mass
        turning = (p.gravity * sin - cos * push) / (p.length * (4 / 3 - p.masspole * cos**2 / mass))
        s.x += p.tau * s.x_dot
        s.x_dot += p.tau * (push - moment * turning * cos / mass)
        s.theta += p.tau * s.theta_dot
        s.theta_dot += p.tau * turning
        return 1.0, abs(s.x) > _TRACK or abs(s.theta) > _TILT

    @staticmethod
    def observe(s: Any, p: Any, obs: Any) -> None:
        obs[0], obs[1], obs[2], obs[3] = s.x, s.x_dot, s.theta, s.theta_dot


class Pendulum(CompiledEnv):
    """A rod to swing up with a weak motor, integrated by the semi-implicit Euler method."""

    observation_space = Box(-_PENDULUM_BOUNDS, _PENDULUM_BOUNDS)
    action_space = Box(-_TOP_TORQUE, _TOP_TORQUE, (1,), np.float32)
    state = np.dtype([("theta", "f8"), ("theta_dot", "f8")])  # upright at theta = 0
    params = {"g": 10.0, "m": 1.0, "l": 1.0, "dt": 0.05}  # noqa: RUF012

    @staticmethod
    def reset_state(s: Any, p: Any, rng: Any) -> None:
        s.theta, s.theta_dot = rng.uniform(-math.pi, math.pi), rng.uniform(-1.0, 1.0)

    @staticmethod
    def step_state(s: Any, p: Any, action: Any, rng: Any) -> tuple[float, bool]:
        torque = min(max(action[0], -_TOP_TORQUE), _TOP_TORQUE)
        angle = (s.theta + math.pi) % (2 * math.pi) - math.pi
        cost = angle**2 + 0.1 * s.theta_dot**2 + 0.001 * torque**2
        turning = 3 * p.g / (2 * p.l) * math.sin(s.theta) + 3 / (p.m * p.l**2) * torque
        s.theta_dot = min(max(s.theta_dot + turning * p.dt, -_TOP_SPEED), _TOP_SPEED)
        s.theta += s.theta_dot * p.dt
        return -cost, False

    @staticmethod
    def observe(s: Any, p: Any, obs: Any) -> None:
        obs[0], obs[1], obs[2] = math.cos(s.theta), math.sin(s.theta), s.theta_dot
