"""These have moved to `calls`."""

from paceline.envs.calls import Answer, WatchedCall

__all__ = ["Answer", "WatchedCall"]
