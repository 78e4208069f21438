"""Sample the minimum and maximum norm of n prior samples, at a cost independent of n."""

import math

import numpy as np
from numpy.typing import NDArray

from kerjepa_core.losses.priors import Prior

FloatArray = NDArray[np.float64]


def sample_extreme_norms(
    prior: Prior, n: int, d: int, draws: int, seed: int
) -> tuple[FloatArray, FloatArray]:
    """Sample the joint distribution of min |Y| and max |Y| over n samples Y of the prior.

    The probability masses below the minimum, between the two and above the maximum follow
    Dirichlet(1, n - 1, 1). The quantile function of |Y| converts the outer two into norms.

    Args:
        prior: The distribution of Y.
        n: The number of samples that the extremes are taken over.
        d: The dimension of Y.
        draws: The number of independent pairs.
        seed: The seed of the private generator.

    Returns:
        The minima and the maxima, each of shape ``(draws,)``.
    """
    gammas = np.random.default_rng([seed % 2**32, n]).gamma([1, n - 1, 1], size=(draws, 3))
    log_lower_tail, _, log_upper_tail = np.log(gammas.T.clip(1e-300) / gammas.sum(1))
    grid, masses = _discretize_log_squared_norm(prior, d)
    half_step = (grid[1] - grid[0]) / 2
    log_min = np.interp(log_lower_tail, np.log(masses.cumsum()), grid + half_step)
    log_max = np.interp(log_upper_tail, np.log(masses[::-1].cumsum()), grid[::-1] - half_step)
    return np.exp(log_min / 2), np.exp(log_max / 2)


def _discretize_log_squared_norm(prior: Prior, d: int) -> tuple[FloatArray, FloatArray]:
    """Return a grid of log |Y|^2 and its masses, for |Y|^2 = scale * g^power * 2 Gamma(d / 2)."""
    scale, shape, power = prior.mixing(d)
    step = 0.02 / math.sqrt(max(1, d / 2, shape))
    start, masses = _discretize_log_gamma(d / 2, step)
    if power:  # the logarithm of the product is a sum, whose distribution is a convolution
        first, mixing = _discretize_log_gamma(shape, step / abs(power))
        start += min(power * first, power * (first + (len(mixing) - 1) * step / abs(power)))
        masses = np.convolve(masses, mixing if power > 0 else mixing[::-1])
    return math.log(2 * scale) + start + step * np.arange(len(masses)), masses.clip(1e-300)


def _discretize_log_gamma(shape: float, step: float) -> tuple[float, FloatArray]:
    """Return the first point and the masses of a grid with all but e^-40 of log Gamma(shape)."""
    extent = 40 / shape + 9 / math.sqrt(shape)
    t = np.arange(-extent, math.log1p(extent), step)  # log(g / shape)
    masses = np.exp(shape * (t - np.expm1(t)))
    return math.log(shape) - extent, masses / masses.sum()
