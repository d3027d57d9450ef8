"""Stepping every kind of environment through one interface: arrays with a row for each agent."""

from paceline.envs.rows import Envs, Heartbeat
from paceline.envs.source import EnvSource
from paceline.envs.task import Task

__all__ = ["EnvSource", "Envs", "Heartbeat", "Task"]
