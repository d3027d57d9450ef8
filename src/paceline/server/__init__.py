"""The training server that people's own programs connect to."""

from paceline.server.server import Server

__all__ = ["Server"]
