"""Synthetic photos and a description of the machine, for the data benchmarks."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def write_photos(directory: Path, count: int, shape: tuple[int, int], distinct: int = 200) -> Path:
    """Write synthetic JPEGs, which compress like photos, into ten class directories.

    Args:
        directory: The dataset's root, which is returned.
        count: The number of files.
        shape: Their ``(width, height)``.
        distinct: Files beyond this number are hard links to earlier ones.
    """
    rng = np.random.default_rng(0)
    paths = [directory / f"class{i % 10}" / f"{i:07}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if i >= distinct:
            path.hardlink_to(paths[i % distinct])
            continue
        coarse = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        grain = rng.integers(-12, 13, size=(shape[1], shape[0], 1), dtype=np.int16)
        pixels = (np.asarray(coarse.resize(shape)) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(path, quality=85)
    return directory


def describe_machine(*packages: str) -> dict[str, Any]:
    """Return the CPU model, core count and load, and the versions of ``packages``."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load_average": round(os.getloadavg()[1], 1),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
    }
