"""Replaying a minibatch step as a CUDA graph, which spares launching each kernel from Python."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_WARM_UP_STEPS = 3  # PyTorch asks for a few real steps on a side stream before a capture
_MOST_GRAPHS = 64


class StepGraphs:
    """One CUDA graph for each kind of step. After a failed capture, new kinds run without a graph.

    A replay runs no Python. So graphs are not for a user's model or loss, which may read Python
    values that change.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._seen: Counter[Hashable] = Counter()
        self._capturable = True
        self.clear()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        """Drop all graphs, because a buffer that they read has moved."""
        self._graphs.clear()
        # A step leaves no tensor in the memory pool, so all graphs can share one pool.
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, step: Callable[[Tensor], None], steps: Tensor, kind: Hashable) -> None:
        """Do `step(steps)`. All calls of the same `kind` and size must do the same work."""
        key = (kind, len(steps))
        with torch.cuda.device(self._device):
            if key not in self._graphs and self._capturable and len(self._graphs) < _MOST_GRAPHS:
                self._seen[key] += 1
                if self._seen[key] <= _WARM_UP_STEPS:
                    return self._warm_up(step, steps)
                self._capture(step, steps.clone(), key)
            if key not in self._graphs:
                return step(steps)
            graph, recorded_steps = self._graphs[key]
            recorded_steps.copy_(steps)
            graph.replay()

    def _warm_up(self, step: Callable[[Tensor], None], steps: Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step(steps)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, step: Callable[[Tensor], None], steps: Tensor, key: Hashable) -> None:
        graph, usual_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # By default a capture fails if another thread, such as a server's, uses CUDA meanwhile.
        capture = torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        )
        try:
            with capture:
                step(steps)
        except RuntimeError as error:
            self._capturable = False
            torch.cuda.set_stream(usual_stream)  # a failed capture leaves its own stream current
            # Leaving a failed capture raises a second error, so report the first one instead.
            warnings.warn(
                "The training step could not be recorded as a CUDA graph, so it will run more "
                f"slowly. The cause: {error.__context__ or error}",
                stacklevel=2,
            )
        else:
            self._graphs[key] = (graph, steps)
