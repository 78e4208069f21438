"""Measure the level, power and time of kj.diagnose; rewrites results/normality_diagnose.json.

python benchmarks/normality_diagnose.py
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from normality_record import write_record
from scipy.stats import ortho_group, uniform_direction

from kerjepa_core.diagnosis import diagnose

SHAPE = N, D = 1024, 128
TIMED_SHAPES = [(100, 16), SHAPE, (256, 2048), (3925, 384), (1_000_000, 128)]
rng = np.random.default_rng(2512)


def sample_two_clusters() -> np.ndarray:
    direction = uniform_direction(D).rvs(random_state=rng)
    return rng.standard_normal(SHAPE) + rng.choice([-2, 2], (N, 1)) * direction


ALTERNATIVES: dict[str, Callable[[], np.ndarray]] = {
    "uniform": lambda: rng.uniform(-(3**0.5), 3**0.5, SHAPE),
    "exponential": lambda: rng.exponential(size=SHAPE) - 1,
    "binary": lambda: rng.choice([-1.0, 1.0], SHAPE),
    "uniform, rotated": lambda: ALTERNATIVES["uniform"]() @ ortho_group.rvs(D, random_state=rng),
    "two clusters at +-2": sample_two_clusters,
    "two clusters at +-2, rescaled to unit variance": lambda: rescale_first_axis(
        sample_two_clusters()
    ),
    "scale 1.01": lambda: 1.01 * rng.standard_normal(SHAPE),
    "shift 0.03": lambda: 0.03 + rng.standard_normal(SHAPE),
}


def rescale_first_axis(z: np.ndarray) -> np.ndarray:
    """Rescale the first principal axis to unit variance, so that only its shape deviates."""
    axis = np.linalg.eigh(z.T @ z).eigenvectors[:, -1]
    return z + np.outer(z @ axis, axis) * (1 / np.std(z @ axis) - 1)


def measure_rejection_rate(sample: Callable[[], np.ndarray], count: int) -> dict[str, Any]:
    verdicts = Counter(diagnose(sample()).verdict for _ in range(count))
    rejected = 100 * (1 - verdicts["consistent with the prior"] / count)
    return {"samples": count, "percent_rejected": round(rejected, 1), "verdicts": dict(verdicts)}


def measure_command_seconds(file: Path) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "kerjepa_core", "diagnose", str(file)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure_times(n: int, d: int) -> dict[str, Any]:
    z = rng.standard_normal((n, d), dtype=np.float32)
    timing: dict[str, Any] = {"n": n, "d": d}
    for call in ("first_call_s", "second_call_s"):
        start = time.process_time()
        result = diagnose(z)
        timing[call] = round(time.process_time() - start, 2)
    with tempfile.TemporaryDirectory() as directory:
        np.save(file := Path(directory) / "z.npy", z)
        timing["command_s"] = round(median(measure_command_seconds(file) for _ in range(3)), 2)
    return timing | {"rows_used": result.rows_used, "draws": result.draws}


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_record(
        "normality_diagnose",
        "kj.diagnose with its defaults, at the 5% level. Rates are at n = 1024, d = 128. Times are "
        "CPU seconds on one thread, on float32 Gaussian rows; a second call reuses the simulated "
        "null. Calls are timed once; the command, with Python's start, is a median of three.",
        [],
        timings=[measure_times(n, d) for n, d in TIMED_SHAPES],
        level=measure_rejection_rate(lambda: rng.standard_normal(SHAPE), 2000),
        power={name: measure_rejection_rate(sample, 200) for name, sample in ALTERNATIVES.items()},
    )
