"""Seeding a model's first weights without PyTorch's global generator, which all threads share."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# PyTorch's random functions that take a `generator`. Those of torch.nn.init are not listed, as
# they always arrive with that keyword.
_DRAWS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"),
    *("uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_"),
    "geometric_",
}
# These take a generator only in later releases of PyTorch, so a new tensor is filled instead.
_FILLS = {"rand_like": "uniform_", "randn_like": "normal_"}


class SeededDraws(TorchFunctionMode):
    """Within this context, random draws come from `seed`. Other threads are unaffected."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (name in _DRAWS or "generator" in kwargs) and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        elif name in _FILLS and "generator" not in kwargs:
            empty = torch.empty_like(*args, **kwargs)
            getattr(empty.detach(), _FILLS[name])(generator=self._generator)
            return empty
        return func(*args, **kwargs)
