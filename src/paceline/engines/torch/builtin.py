"""The built-in models. They keep the same contract as a user's own."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paceline.engines.mlp import HIDDEN_GAIN, POLICY_GAIN, VALUE_GAIN

# (channels, kernel, stride). The first is Mnih et al.'s network for Atari, which needs 36 pixels.
_LARGE_IMAGE_SIDE, _LARGE_CONVOLUTIONS = 36, ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_MEDIUM_IMAGE_SIDE, _MEDIUM_CONVOLUTIONS = 12, ((16, 4, 2), (32, 3, 1))
_SMALL_CONVOLUTIONS = ((16, 2, 1), (32, 2, 1))


class ModelShape(NamedTuple):
    """What a model's factory is told."""

    features: int
    images: list[tuple[int, int, int]]  # channels, height, width
    outputs: int  # of the actor: all logits, then all Gaussian means (or what sac or dqn needs)
    state: int  # numbers appended to the critic's input: the global state, or sac's action
    hidden: tuple[int, ...]
    activation: type[nn.Module]


class Mlp(nn.Module):
    """An actor and a critic that share nothing."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.actor, self.critic = _heads(shape, shape.features, shape.hidden)


class Cnn(nn.Module):
    """The shared encoder has the first hidden width; actor and critic each have the rest."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        width, *rest = shape.hidden or (64,)
        self.encoder = _Encoder(shape, width)
        self.actor, self.critic = _heads(shape, width, rest or [width] * bool(shape.state))


class Lstm(Cnn):
    """A Cnn with an LSTM between its encoder and its heads."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__(shape)
        self.lstm = nn.LSTM(self.encoder.width, self.encoder.width)
        for name, parameter in self.lstm.named_parameters():
            (nn.init.zeros_ if name.startswith("bias") else nn.init.orthogonal_)(parameter)


class _Encoder(nn.Module):
    def __init__(self, shape: ModelShape, width: int) -> None:
        super().__init__()
        self.width = width
        self.towers = nn.ModuleList(_tower(image) for image in shape.images)
        blanks = (torch.zeros(1, *image) for image in shape.images)
        size = sum(tower(blank).numel() for tower, blank in zip(self.towers, blanks, strict=True))
        layer = _initialized(nn.Linear(shape.features + size, width), HIDDEN_GAIN)
        self.merge = nn.Sequential(layer, shape.activation())

    def forward(self, features: Tensor, images: list[Tensor]) -> Tensor:
        # Flattening in channels-last order, as the convolutions leave it, saves a copy.
        maps = (tower(image) for tower, image in zip(self.towers, images, strict=True))
        parts = [part.permute(0, 2, 3, 1).flatten(1) for part in maps]
        parts += [features] * bool(features.shape[1])
        merged: Tensor = self.merge(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])
        return merged


def _tower(image: tuple[int, int, int]) -> nn.Sequential:
    channels, side = image[0], min(image[1:])
    plan: Sequence[tuple[int, int, int]] = _SMALL_CONVOLUTIONS
    if side >= _MEDIUM_IMAGE_SIDE:
        plan = _LARGE_CONVOLUTIONS if side >= _LARGE_IMAGE_SIDE else _MEDIUM_CONVOLUTIONS
    tower = nn.Sequential()
    for filters, kernel, stride in plan:
        tower.append(_initialized(nn.Conv2d(channels, filters, kernel, stride), HIDDEN_GAIN))
        tower.append(nn.ReLU(inplace=True))
        channels = filters
    return tower


def _heads(shape: ModelShape, inputs: int, hidden: Sequence[int]) -> tuple[nn.Module, nn.Module]:
    actor = dense([inputs, *hidden, shape.outputs], shape.activation, POLICY_GAIN)
    return actor, dense([inputs + shape.state, *hidden, 1], shape.activation, VALUE_GAIN)


def dense(widths: Sequence[int], activation: type[nn.Module], last_gain: float) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [_initialized(nn.Linear(before, after), HIDDEN_GAIN), activation()]
    return nn.Sequential(*layers, _initialized(nn.Linear(widths[-2], widths[-1]), last_gain))


def _initialized(layer: nn.Linear | nn.Conv2d, gain: float) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
