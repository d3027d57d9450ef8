"""Acting with a PyTorch model."""

import torch

from paceline.blueprint import Blueprint
from paceline.engines.base import Floats
from paceline.engines.torch.model import build_model, find_device
from paceline.spaces import Inputs


class TorchNetwork:
    def __init__(self, blueprint: Blueprint, device: str) -> None:
        self._device = find_device(device)
        self.model = build_model(blueprint, seed=0).to(self._device)

    def load(self, parameters: Floats) -> None:
        self.model.load_flat(parameters)
        self._log_std: Floats = self.model.log_std.numpy(force=True).copy()

    @torch.inference_mode()
    def forward(self, features: Floats, inputs: Inputs) -> tuple[Floats, Floats, Floats]:
        arrays = (features, inputs.pixels, inputs.memory)
        outputs, memory = self.model(*(torch.from_numpy(a).to(self._device) for a in arrays))
        return outputs.contiguous().cpu().numpy(), self._log_std, memory.cpu().numpy()
