"""Plot the spectrum, radii and worst projection of embeddings against those of a prior sample."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from kerjepa_core.diagnosis.clusters import find_bimodal_direction
from kerjepa_core.diagnosis.spectrum import compute_principal_axes, compute_spectrum

PRIOR_STYLE: dict[str, Any] = {"color": "0.35", "linestyle": "--", "label": "prior sample"}


def plot_comparison(z: Tensor, prior_sample: Tensor, title: str) -> Figure:
    """Plot the spectrum, the radii and the worst projection in three panels.

    Args:
        z: Embeddings of shape ``(n, d)``.
        prior_sample: A sample of the prior, of shape ``(n, d)``.
        title: The title of the figure.

    Returns:
        The figure, which the caller shows or saves.
    """
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3.1), layout="constrained")
    figure.suptitle(title)

    variances, prior_variances = compute_spectrum(z), compute_spectrum(prior_sample)
    axis_numbers = np.arange(1, len(variances) + 1)
    min_variance = 1e-8 * float(variances[0] or prior_variances[0])  # a log axis cannot show 0
    left.plot(axis_numbers, variances.clamp_min(min_variance), ".-", ms=3, label="embeddings")
    left.plot(
        axis_numbers, prior_variances, marker="." if len(variances) < 16 else "", **PRIOR_STYLE
    )
    left.set(title="Spectrum", xlabel="principal axis", ylabel="variance", yscale="log")
    left.locator_params(axis="x", integer=True)
    left.legend()

    _plot_histograms(middle, z.norm(dim=1), prior_sample.norm(dim=1), lower_bound=0)
    middle.set(title="Radii", xlabel="distance from the origin", ylabel="fraction of samples")

    prior_marginal = prior_sample.flatten()[:200_000]  # the same in every direction
    name, projection = _find_worst_projection(z, prior_marginal)
    _plot_histograms(right, projection, prior_marginal)
    right.set(title="Worst projection", xlabel=name, ylabel="fraction of samples")
    return figure


def _find_worst_projection(z: Tensor, prior_marginal: Tensor) -> tuple[str, Tensor]:
    """Return the name and values of a bimodal projection, or else the farthest from the prior's.

    The principal axes and the mean are fitted to half of ``z`` and evaluated on the other half,
    since any sample deviates along a direction that was fitted to it.
    """
    bimodal_direction = find_bimodal_direction(z)
    if bimodal_direction is not None:
        return "the most bimodal direction", z @ bimodal_direction
    fitted, held_out = z.chunk(2)
    axes = compute_principal_axes(fitted)
    candidates = {
        f"principal axis {k + 1}": axes[:, k]
        for k in sorted({0, 1 % axes.shape[1], axes.shape[1] - 1})
    }
    candidates["direction of the mean"] = torch.nn.functional.normalize(fitted.mean(0), dim=0)
    names = [*candidates, *(f"coordinate {k}" for k in range(z.shape[1]))]
    directions = torch.stack([*candidates.values()], dim=1)
    projections = torch.cat([held_out @ directions, held_out], dim=1)
    levels = (torch.arange(len(held_out), dtype=z.dtype) + 0.5) / len(held_out)
    prior_quantiles = prior_marginal.quantile(levels)[:, None]
    wasserstein = (projections.sort(0).values - prior_quantiles).abs().mean(0)
    index = int(wasserstein.argmax())
    return f"{names[index]} (held-out samples)", projections[:, index]


def _plot_histograms(
    ax: Axes, values: Tensor, prior_values: Tensor, lower_bound: float = -np.inf
) -> None:
    """Overlay two histograms, with shared bins whose range excludes outliers."""
    samples = values.numpy(), prior_values.numpy()
    limits = np.concatenate([np.quantile(sample, [0.01, 0.99]) for sample in samples])
    margin = 0.12 * np.ptp(limits)
    bin_count = int(np.clip(1.5 * len(values) ** 0.5, 8, 50))
    bins = np.linspace(
        max(limits.min() - margin, lower_bound), limits.max() + margin, bin_count + 1
    )
    fractions = [np.histogram(sample, bins)[0] / len(sample) for sample in samples]
    ax.stairs(fractions[0], bins, fill=True, alpha=0.75)
    ax.stairs(fractions[1], bins, linewidth=1.2, **PRIOR_STYLE)
