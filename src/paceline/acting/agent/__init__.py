"""Acting inside somebody's own program, for a training server."""

from paceline.acting.agent.agent import Agent, AgentStatus
from paceline.acting.agent.episode import Episode

__all__ = ["Agent", "AgentStatus", "Episode"]
