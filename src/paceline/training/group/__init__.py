"""Data-parallel learners, each in a process of its own."""
