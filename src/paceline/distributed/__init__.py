"""Runs over several learners, or on a Ray cluster. PyTorch and Ray are imported only if used."""
