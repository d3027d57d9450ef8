"""A table of layers as a PyTorch module. It keeps the same contract as a user's own model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from paceline.data.layers import (
    ACTOR,
    CONVOLUTION,
    CRITIC,
    DENSE,
    ENCODER,
    GRID_CONVOLUTION,
    LAYER_NORM,
    LAYER_NORM_EPSILON,
    LSTM,
    POOL,
    RECURRENT,
    GridShape,
    LayerTable,
)
from paceline.engines.models import initial_gain


class _GridConvolution(nn.Module):
    """Convolves the grid among its inputs, and passes the other features on: see GridShape."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self._shape = GridShape(*shape)
        self.weight, self.bias = (nn.Parameter(torch.zeros(t)) for t in self._shape.tensors())

    def forward(self, features: Tensor) -> Tensor:
        _, inputs, first, planes, height, width, depth, filters, side = self._shape
        size = planes * height * width * depth
        before, grid, after = features.split([first, size, inputs - first - size], dim=1)
        # The channels stay last in memory, which convolves fastest and is the outputs' order.
        grid = grid.reshape(-1, planes, height, width, depth).permute(0, 2, 3, 1, 4).flatten(3)
        weight = self.weight.permute(4, 0, 3, 1, 2).reshape(filters, -1, side, side)
        maps = nn.functional.conv2d(grid.permute(0, 3, 1, 2), weight, self.bias, padding=side // 2)
        outputs = maps.relu_().permute(0, 2, 3, 1).flatten(1)
        return outputs if size == inputs else torch.cat([before, outputs, after], dim=1)


# For each kind of layer, a function that makes its module from its shape.
_MODULES: dict[str, Callable[..., nn.Module]] = {
    DENSE: lambda outputs, inputs: nn.Linear(inputs, outputs),
    LAYER_NORM: lambda outputs, inputs: nn.LayerNorm(outputs, LAYER_NORM_EPSILON),
    LSTM: lambda width, inputs: nn.LSTM(inputs, width),
    CONVOLUTION: lambda filters, channels, side, stride: nn.Conv2d(channels, filters, side, stride),
    GRID_CONVOLUTION: _GridConvolution,
    POOL: nn.Identity,  # it reads several rows, so candidates.py does it
}


class BuiltInModel(nn.Module):
    """An actor and one critic, with the encoder and the LSTM that they share if there are any."""

    def __init__(self, table: LayerTable, images: int) -> None:
        super().__init__()
        if table.network(ENCODER).rows:
            self.encoder = _Encoder(table, images)
        self.actor, self.critic = _network(table, ACTOR), _network(table, CRITIC)
        if table.network(RECURRENT).rows:
            self.lstm = _network(table, RECURRENT)[0]


class _Encoder(nn.Module):
    """Convolves each image, and passes the results and the other features through one network."""

    def __init__(self, table: LayerTable, images: int) -> None:
        super().__init__()
        self.towers = nn.ModuleList(_network(table, f"image_{index}") for index in range(images))
        self.merge = _network(table, ENCODER)

    def forward(self, features: Tensor, images: list[Tensor]) -> Tensor:
        # Flattening in channels-last order, as the convolutions leave it, saves a copy.
        maps = (tower(image) for tower, image in zip(self.towers, images, strict=True))
        parts = [part.permute(0, 2, 3, 1).flatten(1) for part in maps]
        if features.shape[1]:
            parts.append(features)
        merged: Tensor = self.merge(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])
        return merged


def _network(table: LayerTable, name: str) -> nn.Sequential:
    return sequential(table, table.network(name))


def sequential(table: LayerTable, layers: LayerTable) -> nn.Sequential:
    """Some `layers` of a model's `table` as a module, with their first weights."""
    network = nn.Sequential()
    for layer in layers.rows:
        module = _MODULES[layer.kind](*layer.shape)
        for tensor_name, tensor in module.named_parameters():
            if "bias" in tensor_name:
                nn.init.zeros_(tensor)
            elif tensor.ndim > 1:
                nn.init.orthogonal_(tensor, initial_gain(table, layer))
        network.append(module)
        if layer.activation != "linear":
            network.append(nn.ReLU(inplace=True) if layer.activation == "relu" else nn.Tanh())
    return network
