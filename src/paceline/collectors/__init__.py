"""Ways to turn weights into experience."""
