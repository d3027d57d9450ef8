"""Training with several learners, or on a Ray cluster. PyTorch and Ray are imported if used."""
