"""Any model, any loss and any device, in PyTorch. The reference for the fused engine."""

from paceline.engines.torch.engine import TorchEngine
from paceline.engines.torch.model import build_model
from paceline.engines.torch.network import TorchNetwork

__all__ = ["TorchEngine", "TorchNetwork", "build_model"]
