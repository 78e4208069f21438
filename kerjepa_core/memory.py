"""Detecting out-of-memory errors, which torch raises with several types and messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether ``error`` reports a failed CPU or GPU allocation. Does not import torch."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    pattern = "CPUAllocator|bad_alloc|out of memory"
    return isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))


@contextmanager
def translate_memory_error(advice: str) -> Iterator[None]:
    """Re-raise an out-of-memory error as a one-line MemoryError that ends with ``advice``."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if type(error) is MemoryError and str(error):
            cause = str(error)
        else:
            cause = f"The {'GPU' if 'CUDA' in str(error) else 'machine'} ran out of memory."
        raise MemoryError(f"{cause} {advice}") from error
