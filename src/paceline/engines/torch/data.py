"""One update's data on the device, and minibatches drawn from it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.data.sample_batch import SampleBatch
from paceline.data.spaces import Inputs
from paceline.engines.base import Indices


class Selection(NamedTuple):
    """Some steps. For a recurrent model, also how they line up as padded sequences."""

    steps: Tensor
    padded: Tensor | None = None  # [time, sequence]: a place in `steps`
    unpadded: Tensor | None = None  # for each of `steps`: its place in `padded`, flattened
    firsts: Tensor | None = None  # each sequence's first step


class DeviceData:
    """A batch's arrays, each moved to the device once. On an accelerator it goes into the same
    buffer as last time, where a recorded graph will look for it."""

    def __init__(self, device: torch.device, sequence_len: int | None) -> None:
        self._device, self._sequence_len = device, sequence_len
        self._tensors: dict[str, Tensor] = {}
        self.generation = 0  # changes whenever a buffer moves

    def load(self, batch: SampleBatch, standardized: Inputs) -> None:
        for name, array in standardized._asdict().items():
            self.put(name, array)
        for name in ("masks", "actions"):
            self.put(name, batch.column(name))
        self.masked = not batch.steps["masks"].all()
        self.steps, inputs = len(batch), len(standardized.features)
        firsts = batch.sequence_starts(self._sequence_len or 1)
        self.units = len(firsts)
        # Each input that is only bootstrapped from is one more unit, after those that train.
        self._bounds = np.concatenate([firsts, np.arange(self.steps, inputs + 1)])
        self.all_units = len(self._bounds) - 1

    def select(self, units: Indices) -> Selection:
        if self._sequence_len is None:
            return Selection(torch.from_numpy(units).to(self._device))
        firsts = self._bounds[units]
        lengths = self._bounds[units + 1] - firsts
        sequence, time = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        padded = np.zeros((lengths.max(), len(units)), np.int64)
        padded[time, sequence] = np.arange(len(time))
        indices = (firsts[sequence] + time, padded, time * len(units) + sequence, firsts)
        return Selection._make(torch.from_numpy(index).to(self._device) for index in indices)

    def take(self, name: str, steps: Any) -> Tensor:
        tensor = self._tensors[name]
        return tensor.index_select(0, steps) if tensor.numel() else tensor[: len(steps)]

    def put(self, name: str, array: NDArray[Any]) -> None:
        values = torch.from_numpy(array)
        if self._device.type == "cpu":
            self._tensors[name] = values
            return
        if name not in self._tensors or len(self._tensors[name]) < len(values):
            shape = (len(values) + len(values) // 4, *values.shape[1:])
            self._tensors[name] = values.new_empty(shape, device=self._device)
            self.generation += 1
        self._tensors[name][: len(values)] = values
