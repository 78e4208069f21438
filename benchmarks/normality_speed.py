"""Time the Henze-Zirkler statistic against pingouin's; rewrites results/normality_speed.json.

pip install pingouin && python benchmarks/normality_speed.py
"""

import time
from collections.abc import Callable
from statistics import median

import numpy as np
import pingouin
import torch
from normality_record import write_record
from threadpoolctl import threadpool_limits

from kerjepa_core import normality

REPEATS_BY_SHAPE = {(50, 4): 25, (1000, 8): 15, (3000, 20): 5, (10_000, 64): 3}
IMPLEMENTATIONS: dict[str, Callable[[np.ndarray], float]] = {
    "kerjepa": lambda x: normality.henze_zirkler(x).statistic,
    "pingouin": lambda x: pingouin.multivariate_normality(x).hz,
}


def compare_times(n: int, d: int, repeats: int) -> dict[str, float]:
    """Return each implementation's median CPU time on ``(n, d)`` samples."""
    rng = np.random.default_rng(0)
    seconds: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    for _ in range(repeats):
        x, values = rng.standard_normal((n, d)), []
        for name, statistic in IMPLEMENTATIONS.items():
            start = time.process_time()
            values.append(statistic(x))
            seconds[name].append(time.process_time() - start)
        np.testing.assert_allclose(values[0], values[1], rtol=1e-9)
    kerjepa_seconds, pingouin_seconds = median(seconds["kerjepa"]), median(seconds["pingouin"])
    times = {
        "kerjepa_ms": round(1e3 * kerjepa_seconds, 2),
        "pingouin_ms": round(1e3 * pingouin_seconds, 2),
    }
    return {"n": n, "d": d, **times, "speedup": round(pingouin_seconds / kerjepa_seconds, 1)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        timings = [compare_times(n, d, repeats) for (n, d), repeats in REPEATS_BY_SHAPE.items()]
    uniform = np.random.default_rng(0).uniform(size=(1024, 128))
    write_record(
        "normality_speed",
        "Median CPU time on one thread, alternating on the same fresh float64 Gaussian samples. "
        "Both times include checking and standardizing the input. Pingouin's includes its "
        "log-normal p-value; kerjepa's excludes the simulated one.",
        ["pingouin"],
        timings=timings,
        pingouin_pvalue_for_1024_uniform_rows_of_128=str(
            pingouin.multivariate_normality(uniform).pval
        ),
    )
