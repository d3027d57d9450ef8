"""Logs: what a controller, a service or a player did, read from wherever it was stored."""

from paceline.logs.log import Log
from paceline.logs.reading import open_log, read_log, replayed_steps

__all__ = ["Log", "open_log", "read_log", "replayed_steps"]
