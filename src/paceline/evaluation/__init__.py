"""Measuring how well a player does: by playing episodes, and from the episodes of training."""
