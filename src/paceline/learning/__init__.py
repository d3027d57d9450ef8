"""The half that learns: advantages, algorithms and the update."""
