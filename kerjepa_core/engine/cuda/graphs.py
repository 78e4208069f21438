"""CUDA graphs, for computations whose kernel launches take longer than their kernels."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

ValueAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]

_CALLS_BEFORE_CAPTURE = 3
_MAX_GRAPHS = 8  # each graph holds its own working memory
_MAX_WORK = 2**23  # above this many pairs or projections, launch overhead is negligible


class CUDAGraphRunner:
    """Captures ``function(*example_inputs)`` as a CUDA graph, and replays it on each call.

    Args:
        function: Runs once eagerly, which gives ``warmup_output``, and once under capture.
        example_inputs: Tensors with the shapes and dtypes of every later call.
        empty_cache: Free the warm-up's memory before the capture allocates its own. This
            synchronizes the device.
    """

    def __init__(
        self, function: Callable[..., Any], *example_inputs: Tensor, empty_cache: bool = False
    ) -> None:
        self.inputs = [x.clone(memory_format=torch.contiguous_format) for x in example_inputs]
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        capture_stream = _get_capture_stream(stream)
        capture_stream.wait_stream(stream)
        with torch.cuda.stream(capture_stream):
            # Compilation, autotuning and cuBLAS's workspace allocation cannot be captured.
            self.warmup_output = function(*self.inputs)
            if empty_cache:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            # "thread_local" lets data loader threads use CUDA during the capture.
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.output = function(*self.inputs)
            finally:
                self.graph.capture_end()
        stream.wait_stream(capture_stream)

    def __call__(self, *inputs: Tensor) -> Any:
        """Replay the graph on ``inputs``. The next call overwrites the returned tensors."""
        for static_input, tensor in zip(self.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        return self.output


class CUDAGraphCache:
    """Runs ``compute(z)``, through a CUDA graph for small shapes that occur repeatedly."""

    def __init__(self) -> None:
        self.call_counts: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, CUDAGraphRunner] = {}

    def __call__(
        self, compute: ValueAndGradient, z: Tensor, options: Hashable
    ) -> tuple[Tensor, Tensor]:
        """Return ``compute(z)``. Each distinct ``compute`` must have distinct ``options``."""
        batch_count, n, d = z.shape
        with torch.cuda.device(z.device):
            work = batch_count * n * max(n, d, 1024)
            if work > _MAX_WORK or torch.cuda.is_current_stream_capturing():
                return compute(z)
            stream = torch.cuda.current_stream()
            key = options, z.shape, z.dtype, stream, torch.is_inference_mode_enabled()
            if key in self.graphs:
                value, grad = self.graphs[key](z)
                return value.clone(), grad.clone()
            if len(self.call_counts) > 1024:
                self.call_counts.clear()
            self.call_counts[key] += 1
            if self.call_counts[key] < _CALLS_BEFORE_CAPTURE or len(self.graphs) >= _MAX_GRAPHS:
                return compute(z)
            self.graphs[key] = CUDAGraphRunner(compute, z)
            value, grad = self.graphs[key].warmup_output
            return value.clone(), grad.clone()


@cache
def _get_capture_stream(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return one side stream per ``stream``, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(stream.device)
