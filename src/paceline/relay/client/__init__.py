"""`Agent` and `Episode`, with which a user's program acts for a training server."""

from paceline.relay.client.agent import Agent, AgentStatus
from paceline.relay.client.episode import Episode

__all__ = ["Agent", "AgentStatus", "Episode"]
