"""Deciding which versions of a policy the agents play."""
