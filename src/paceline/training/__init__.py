"""The one loop, and how a run is set up for it."""
