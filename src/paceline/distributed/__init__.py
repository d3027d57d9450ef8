"""Runs over several learners, or on a Ray cluster. PyTorch and Ray are imported only if used."""

from paceline.errors import TrainingError


class PeerLostError(TrainingError):
    """A learner has lost touch with the others. Another learner may be the one that failed."""
