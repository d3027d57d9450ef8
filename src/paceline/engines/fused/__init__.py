"""The built-in MLP in Numba, compiled for the processor at hand."""

from paceline.engines.fused.engine import FusedEngine, FusedNetwork
from paceline.engines.fused.target import TARGET

__all__ = ["TARGET", "FusedEngine", "FusedNetwork"]
