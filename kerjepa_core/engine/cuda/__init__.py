"""Triton kernels and CUDA graphs. They change how a formula is executed, not its value."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor


def get_fused_reduction(
    kind: Literal["pairs", "projections"],
    functions: Sequence[Any],
    z: Tensor,
    kernel_cache: dict[Any, Any],
) -> Callable[..., Tensor] | None:
    """Return a formula's reduction as one Triton kernel, building it on first use.

    Args:
        kind: Selects ``FusedPairReduction`` or ``FusedProjectionReduction``.
        functions: The elementwise torch functions that this class takes.
        z: Gives the device and the dtype.
        kernel_cache: Stores the result. Each formula has its own.

    Returns:
        The reduction, or None if Triton is unavailable or cannot express the functions.
    """
    if not can_fuse(z):
        return None
    # These import triton, which is optional.
    from kerjepa_core.engine.cuda.fused_pairs import FusedPairReduction
    from kerjepa_core.engine.cuda.fused_projections import FusedProjectionReduction
    from kerjepa_core.engine.cuda.trace import UntraceableError

    key = z.device, z.dtype
    if key not in kernel_cache:
        build: Any = FusedPairReduction if kind == "pairs" else FusedProjectionReduction
        try:
            kernel_cache[key] = build(*functions, like=z)
        except UntraceableError:
            kernel_cache[key] = None
    return kernel_cache[key]


def can_fuse(z: Tensor) -> bool:
    """Return whether Triton kernels can run on ``z``. KERJEPA_FUSE=0 disables them."""
    return z.is_cuda and os.environ.get("KERJEPA_FUSE") != "0" and _has_triton(z.device)


@cache
def _has_triton(device: torch.device) -> bool:
    supported = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return supported and not find_missing_triton_dependencies()


def find_missing_triton_dependencies() -> str:
    """Name Triton's missing dependencies in one phrase, or return "" if there are none."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    dependencies = {
        "a C compiler": any(map(shutil.which, compilers)),
        "Python.h": Path(sysconfig.get_path("include", scheme), "Python.h").exists(),
        "the triton package": importlib.util.find_spec("triton"),
    }
    return " and ".join(name for name, present in dependencies.items() if not present)
