"""Affine-invariant tests of whether a sample is Gaussian, with any mean and covariance.

The statistics depend on the sample only through its standardized residuals, so their null
distribution depends only on (n, d), and standard normal samples simulate it exactly.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerjepa_core.normality import montecarlo, statistics
from kerjepa_core.normality.result import Result
from kerjepa_core.normality.samples import check_covariance, compute_residuals, to_sample
from kerjepa_core.normality.statistics import LogScaledValue

CF_MGF_MAX_SAMPLES = 200

StatisticFunction = Callable[..., LogScaledValue]


def bhep(x: Any, beta: float | None = None, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by the Baringhaus-Henze-Epps-Pulley distance of characteristic functions.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        beta: The standard deviation of the frequencies. The default, ``min(1, 2 / sqrt(d))``, is
            the customary 1 up to d = 4. It then shrinks, as a fixed value loses power as d grows.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    x = to_sample(x)
    if beta is None:
        beta = min(1.0, 2 / math.sqrt(x.shape[1]))
    args = (_validate_above("beta", beta, 0),)
    return _run_test("bhep", statistics.compute_bhep, x, args, draws, seed)


def henze_zirkler(x: Any, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by BHEP at beta = ((2d + 1) n / 4)^(1 / (d + 4)) / sqrt(2).

    The test has no power from about d = 100.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    x = to_sample(x)
    n, d = x.shape
    beta = ((2 * d + 1) * n / 4) ** (1 / (d + 4)) / math.sqrt(2)
    return _run_test("henze_zirkler", statistics.compute_bhep, x, (beta,), draws, seed)


def mgf(x: Any, beta: float = 2.5, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by the distance of moment generating functions, which detects heavy tails.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        beta: The decay rate of the weight function exp(-beta |t|^2), above 1.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    x, args = to_sample(x), (_validate_above("beta", beta, 1),)
    return _run_test("mgf", statistics.compute_mgf, x, args, draws, seed)


def cf_mgf(x: Any, gamma: float = 1.5, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by the product of the characteristic and moment generating functions.

    The product is 1 for a Gaussian. The statistic integrates its squared error, in n^4 terms.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with d < n <= 200.
        gamma: The decay rate of the weight function exp(-gamma |t|^2), above 0.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    x, args = to_sample(x), (_validate_above("gamma", gamma, 0),)
    n = len(x)
    if n > CF_MGF_MAX_SAMPLES:
        raise ValueError(
            f"cf_mgf sums n^4 terms and is limited to {CF_MGF_MAX_SAMPLES} rows, got {n}. "
            "Use cf_mgf_simplified, which sums n^2."
        )
    return _run_test("cf_mgf", statistics.compute_cf_mgf, x, args, draws, seed, term_count=4 * n**3)


def cf_mgf_simplified(
    x: Any, gamma: float = 1.5, *, draws: int | None = None, seed: int = 0
) -> Result:
    """Test normality as ``cf_mgf`` does, but by the signed error: two-sided, in n^2 terms.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        gamma: The decay rate of the weight function exp(-gamma |t|^2), above 0.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    x, args = to_sample(x), (_validate_above("gamma", gamma, 0),)
    function = statistics.compute_cf_mgf_simplified
    return _run_test("cf_mgf_simplified", function, x, args, draws, seed, two_sided=True)


def henze_visagie(x: Any, gamma: float = 5.0, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by the error of the moment generating function in grad M(t) = t M(t).

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        gamma: The decay rate of the weight function exp(-gamma |t|^2), above 0.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    x, args = to_sample(x), (_validate_above("gamma", gamma, 0),)
    return _run_test("henze_visagie", statistics.compute_henze_visagie, x, args, draws, seed)


def mardia_skewness(x: Any, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by Mardia's b_1, the sum of squared third moments. Tables list n b_1 / 6.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    function = statistics.compute_mardia_skewness
    return _run_test("mardia_skewness", function, to_sample(x), (), draws, seed)


def mori_rohatgi_szekely_skewness(x: Any, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by the squared norm of the mean of ``|Y|^2 Y`` over the residuals Y.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    name, function = "mori_rohatgi_szekely_skewness", statistics.compute_mrs_skewness
    return _run_test(name, function, to_sample(x), (), draws, seed, term_count=0)


def mardia_kurtosis(x: Any, *, draws: int | None = None, seed: int = 0) -> Result:
    """Test normality by Mardia's b_2, the mean of ``|Y|^4``, near d (d + 2). Two-sided.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``, with n > d.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples.

    Returns:
        The statistic and its p-value.
    """
    name, function = "mardia_kurtosis", statistics.compute_mardia_kurtosis
    return _run_test(name, function, to_sample(x), (), draws, seed, term_count=0, two_sided=True)


class _NullDistribution(NamedTuple):
    """The cache key of a simulated null distribution."""

    compute_statistic: StatisticFunction
    args: tuple[float, ...]
    n: int
    d: int
    cost: int
    seed: int


def _validate_above(name: str, value: float, lower_bound: float) -> float:
    if not lower_bound < value < math.inf:
        raise ValueError(f"{name} must be finite and above {lower_bound}, got {value}.")
    return float(value)


def _run_test(
    name: str,
    compute_statistic: StatisticFunction,
    x: Tensor,
    args: tuple[float, ...],
    draws: int | None,
    seed: int,
    *,
    term_count: int | None = None,
    two_sided: bool = False,
) -> Result:
    """Compute the statistic now and defer its p-value. ``term_count`` defaults to n^2."""
    check_covariance(x)
    n, d = x.shape
    cost = (n * n if term_count is None else term_count) + n * d * (8 + d // 8)  # sum + QR
    draws = montecarlo.resolve_draw_count(draws, cost)
    statistic = compute_statistic(compute_residuals(x), *args)
    observed = LogScaledValue(*(part.detach() for part in statistic))
    null = _NullDistribution(compute_statistic, args, n, d, cost, seed)
    get_pvalue = partial(_compute_pvalue, name, observed, null, draws, two_sided)
    return Result(name, statistic.to_tensor(), draws, get_pvalue)


def _compute_pvalue(
    name: str, observed: LogScaledValue, null: _NullDistribution, draws: int, two_sided: bool
) -> float:
    if null.n == null.d + 1:
        raise montecarlo.NoPowerError(
            f"{name} has no power at n = d + 1, where the residuals of every sample form "
            "the same simplex: add rows."
        )
    # A short pilot simulation detects a constant statistic before the long one starts.
    pilot, log_unit = _simulate_null(null, 19)
    montecarlo.check_power(
        f"{name} at n = {null.n}, d = {null.d}",
        float(observed.to_tensor(log_unit)),
        pilot,
        _estimate_rounding_error(null, log_unit),
        "Use bhep with its default beta, or kj.diagnose.",
    )
    values, log_unit = _simulate_null(null, draws)
    observed_value = float(observed.to_tensor(log_unit))
    return montecarlo.compute_pvalue(observed_value, values, two_sided=two_sided)


@lru_cache(maxsize=256)
def _simulate_null(null: _NullDistribution, draws: int) -> tuple[Tensor, float]:
    """Return the statistics of ``draws`` Gaussian samples over exp(log_unit), and log_unit."""
    generator = montecarlo.create_null_generator(null.seed)

    def simulate_batch(count: int) -> Tensor:
        x = torch.randn(count, null.n, null.d, generator=generator, dtype=torch.float32)
        return torch.stack(null.compute_statistic(compute_residuals(x), *null.args), dim=-1)

    values = LogScaledValue(*montecarlo.simulate_in_batches(simulate_batch, draws, null.cost).T)
    log_unit = float(values.exponent.median())
    return values.to_tensor(log_unit), log_unit


@lru_cache(maxsize=256)
def _estimate_rounding_error(null: _NullDistribution, log_unit: float) -> float:
    """Return the statistic's standard deviation over permutations that should not change it."""
    x = torch.randn(null.n, null.d, generator=montecarlo.create_null_generator(null.seed))
    permuted = [compute_residuals(x.roll((k, k), (0, 1))) for k in range(4)]
    values = [null.compute_statistic(y, *null.args).to_tensor(log_unit) for y in permuted]
    return float(torch.stack(values).std())
