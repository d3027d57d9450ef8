"""Setting a run up, the training loop, and the run's checkpoints."""
