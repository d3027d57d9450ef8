"""Data-parallel learning. Importing any module here imports PyTorch, for its collectives."""

from paceline.errors import TrainingError


class PeerLostError(TrainingError):
    """An exchange with the other learners failed. The fault is most likely one of theirs."""
