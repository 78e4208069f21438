"""Selecting the device and the precision, and compiling for a GPU."""

import ctypes
import functools
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kerjepa_core.engine.cuda import find_missing_triton_dependencies


def uses_gpu(name: str) -> bool:
    """Return whether the ``device`` setting ``name`` resolves to a GPU."""
    return name.startswith("cuda") or (name == "auto" and torch.cuda.device_count() > 0)


def select_device(name: str, local_rank: int = 0) -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N", and check that a selected GPU runs a kernel."""
    if not uses_gpu(name):
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    index = int(name.partition(":")[2] or local_rank)
    if index >= gpu_count:
        raise ValueError(f"This run needs cuda:{index}, but torch sees {gpu_count} GPUs.")
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=torch.device("cuda", index)).add_(1).item()
    except RuntimeError as error:
        raise ValueError(
            f"torch {torch.__version__} counts a GPU but cannot use it: "
            f"{str(error).strip().partition(chr(10))[0]}\nUsually the driver or the card does not "
            f"suit this build, which is for CUDA {torch.version.cuda}. nvidia-smi shows the newest "
            "CUDA that the driver takes: install a torch that is built for it (see docs/gpu.md), "
            "update the driver, or pass --device cpu."
        ) from error
    return torch.device("cuda", index)


def supports_triton(device: torch.device) -> bool:
    """Return whether ``device`` is a GPU that Triton, and so ``torch.compile``, supports."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def check_compiler() -> None:
    """Raise ValueError if Triton cannot build its C extensions; its own error is obscure."""
    if missing := find_missing_triton_dependencies():
        raise ValueError(
            f"Compiling for the GPU needs {missing}, which this machine lacks. On Debian, "
            "apt-get install gcc python3-dev; or pass --compile false to train more slowly."
        )


def has_bf16(device: torch.device) -> bool:
    """Return whether bf16 runs natively. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # get_capabilities describes the processor; get_cpu_capability respects ATEN_CPU_CAPABILITY.
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(native) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def select_precision(name: str, device: torch.device) -> str:
    """Resolve the ``precision`` setting ``name`` to "bf16" or "fp32"."""
    return name if name != "auto" else "bf16" if has_bf16(device) else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # Cached casts would outlive a CUDA graph's capture.
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    threads = torch.get_num_threads()
    return f"{name} CPU, {threads} {'threads' if threads > 1 else 'thread'}"


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep glibc from returning freed memory to the OS, which causes page faults in every step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(mmap_threshold, 2**25)
    libc.mallopt(trim_threshold, 2**30)
    try:
        yield
    finally:  # the value at which glibc's dynamic threshold settles after large allocations
        libc.mallopt(trim_threshold, 2**26)
        libc.malloc_trim(0)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def get_rng_states(device: torch.device) -> dict[str, Tensor]:
    """Return the state of torch's global RNG on the CPU and on ``device``, by device type."""
    states = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states


def set_rng_states(states: dict[str, Tensor], device: torch.device) -> None:
    """Restore those of `get_rng_states` that apply: a run may resume on other hardware."""
    if "cpu" in states:
        torch.set_rng_state(states["cpu"])
    if "cuda" in states and device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device)


def maybe_compile(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """Return ``function``, compiled if ``enabled``. All layers and runs share the compiled code."""
    return _compile_cached(function) if enabled else function


@functools.cache
def _compile_cached(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=False)

    def call(*args: Any, **kwargs: Any) -> Any:
        # A sweep meets more shapes than the default limit, past which torch silently runs eagerly.
        config: Any = torch.compiler.config
        with config.patch(recompile_limit=128), warnings.catch_warnings():
            # The losses need full float32: their terms cancel below the resolution of TF32.
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
            return compiled(*args, **kwargs)

    return call


def get_peak_memory(device: torch.device) -> dict[str, float]:
    """Return a GPU's peak allocated and reserved memory, as entries of the run's summary."""
    if device.type != "cuda":
        return {}
    return {
        "peak_memory_gb": round(torch.cuda.max_memory_allocated(device) / 1e9, 2),
        "reserved_memory_gb": round(torch.cuda.max_memory_reserved(device) / 1e9, 2),
    }
