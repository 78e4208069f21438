"""Monte Carlo p-values, which are exact at any n and d."""

from collections.abc import Callable
from numbers import Integral

import torch
from torch import Tensor
from tqdm import tqdm

# Null samples are batched up to about this many terms, which keeps a batch in the CPU cache.
MAX_BATCH_COST = 2**18


class NoPowerError(ValueError):
    """The statistic is constant to rounding error, so the test has no power and no p-value."""


def resolve_draw_count(draws: int | None, cost: float) -> int:
    """Validate the number of null samples, or choose a default that falls with their cost.

    Args:
        draws: The requested number, or None.
        cost: The number of terms in the statistic of one sample.

    Returns:
        The number of null samples to simulate.
    """
    if draws is None:
        return 9999 if cost < 3e4 else 999 if cost < 1e7 else 199
    if not isinstance(draws, Integral) or draws < 19:
        raise ValueError(
            f"draws must be an integer of at least 19, got {draws!r}. "
            "With fewer, no sample can be rejected at the 5% level."
        )
    return int(draws)


def create_null_generator(seed: int) -> torch.Generator:
    """Return a generator whose stream differs from that of ``torch.manual_seed(seed)``.

    Otherwise the null samples could repeat data that the caller generated with the same seed.
    """
    return torch.Generator().manual_seed((int(seed) + 0x9E3779B9) % 2**32)


def simulate_in_batches(simulate_batch: Callable[[int], Tensor], draws: int, cost: float) -> Tensor:
    """Simulate the null distribution of a statistic, with a progress bar if it is slow.

    Args:
        simulate_batch: Maps ``count`` to the ``(count, ...)`` statistics of new null samples.
        draws: The total number of null samples.
        cost: The number of terms in the statistic of one sample, which sets the batch size.

    Returns:
        The statistics, of shape ``(draws, ...)``.
    """
    batch_size = max(1, int(MAX_BATCH_COST // cost))
    batches = []
    progress = tqdm(desc="simulating the null", total=draws, delay=5, leave=False, disable=None)
    with progress, torch.no_grad(), torch.autocast("cpu", enabled=False):
        for start in range(0, draws, batch_size):
            batches.append(simulate_batch(min(batch_size, draws - start)))
            progress.update(len(batches[-1]))
    return torch.cat(batches)


def compute_pvalue(observed: float, null: Tensor, *, two_sided: bool = False) -> float:
    """Rank an observed statistic among simulated ones.

    Args:
        observed: The statistic of the data.
        null: The statistics of the null samples, of shape ``(draws,)``.
        two_sided: Whether small values count as extreme too.

    Returns:
        (1 + number of null values at least as extreme) / (1 + draws), doubled if two-sided.
    """
    upper_tail, lower_tail = (
        (1 + int(mask.sum())) / (1 + len(null)) for mask in (null >= observed, null <= observed)
    )
    return min(1.0, 2 * min(upper_tail, lower_tail)) if two_sided else upper_tail


def check_power(name: str, observed: float, null: Tensor, tolerance: float, advice: str) -> None:
    """Raise `NoPowerError` if the observed and null statistics differ only by rounding error.

    Args:
        name: The test's name in the error message.
        observed: The statistic of the data.
        null: The statistics of the null samples, of shape ``(draws,)``.
        tolerance: The statistic's rounding error. Machine precision applies if it is larger.
        advice: The last sentence of the error message.
    """
    low, median, high = null.double().quantile(null.new_tensor([0.25, 0.5, 0.75]).double()).tolist()
    tolerance = max(tolerance, torch.finfo(null.dtype).eps * abs(median))
    if high - low <= 20 * tolerance and observed <= float(null.max()) + 1000 * tolerance:
        raise NoPowerError(
            f"{name} has no power: the statistic is constant to rounding error, "
            f"so there is no p-value. {advice}"
        )
