"""The fused engine: the built-in MLP and LSTM on compiled kernels."""

from paceline.engines.fused.engine import FusedEngine
from paceline.engines.fused.lstm import FusedLstmNetwork
from paceline.engines.fused.mlp import FusedNetwork

__all__ = ["FusedEngine", "FusedLstmNetwork", "FusedNetwork"]
