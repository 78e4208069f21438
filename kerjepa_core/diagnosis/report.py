"""`diagnose` tests embeddings against a prior, and `Diagnosis` reports the result."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kerjepa_core.diagnosis.check_statistics import CheckResult, get_mmd, run_checks
from kerjepa_core.diagnosis.findings import CONSISTENT, Finding, classify_deviations
from kerjepa_core.diagnosis.spectrum import (
    compute_rank_from_spectrum,
    compute_rms_std,
    compute_spectrum,
)
from kerjepa_core.losses.priors import GaussianPrior, Prior
from kerjepa_core.normality import montecarlo
from kerjepa_core.normality.samples import check_finite, check_shape, to_float_tensor, to_sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_ROWS = 10
MAX_MAGNITUDE = 1e30
MIN_ALPHA = 1e-4  # requires 50,000 prior samples


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """The result of ``diagnose``. Print it, call ``plot``, or read its fields."""

    findings: list[Finding]  # causes before symptoms
    pvalue: float
    discrepancy: float  # squared MMD to the prior, V-statistic
    floor: float  # its mean over prior samples of this size
    effective_rank: float
    prior_effective_rank: float  # of one prior sample of this size
    spread: float  # RMS standard deviation per coordinate
    n: int
    d: int
    rows_used: int  # size of the subsample
    draws: int  # number of simulated prior samples
    prior: Prior
    checks: dict[str, CheckResult]
    rows: Tensor  # the subsample, (rows_used, d)
    reference: Tensor  # a prior sample of the same shape

    @property
    def verdict(self) -> str:
        """The first finding: consistent with the prior, collapsed, clustered, low rank, shifted,
        wrong tails or wrong scale."""
        return self.findings[0].verdict

    @property
    def summary(self) -> str:
        """A one-line summary, for a log."""
        verdicts = ", ".join(finding.verdict for finding in self.findings)
        return (
            f"{verdicts} ({self._format_pvalue()}; spread {self.spread:.3g}, "
            f"effective rank {self.effective_rank:.1f} of {self.d})"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict and every field except the tensors, as JSON-serializable values."""
        return {
            "verdict": self.verdict,
            **{key: value for key, value in vars(self).items() if not isinstance(value, Tensor)},
            "findings": [finding._asdict() for finding in self.findings],
            "prior": repr(self.prior),
            "checks": {name: vars(check).copy() for name, check in self.checks.items()},
        }

    def plot(self) -> "Figure":
        """Plot the spectrum, the radii and the worst projection against the prior's."""
        from kerjepa_core.diagnosis.report_figure import plot_comparison  # imports matplotlib

        title = self.summary
        if self.rows_used < self.n:
            title += f"; {self.rows_used:,} of {self.n:,} samples"
        return plot_comparison(self.rows, self.reference, title)

    def __repr__(self) -> str:
        shape = f"{self.n:,} samples of {self.d} dimensions"
        if self.rows_used < self.n:
            shape += f"; every norm and a random subsample of {self.rows_used:,} were examined"
        lines = [
            f"Verdict: {self.verdict} ({self._format_pvalue()}, from {self.draws} prior samples)",
            *(
                f"  - {finding.verdict}: {finding.detail}.\n    {finding.advice}"
                for finding in self.findings
                if finding.verdict != CONSISTENT
            ),
            f"Embeddings      {shape}",
            f"Prior           {self.prior!r}",
            f"Discrepancy     {self.discrepancy:.3g} (MMD^2); sampling floor {self.floor:.3g}",
            f"Effective rank  {self.effective_rank:.1f}; "
            f"a prior sample of this size has {self.prior_effective_rank:.1f}",
            f"Spread          {self.spread:.3g} (standard deviation per coordinate)",
        ]
        return "\n".join(lines)

    def _format_pvalue(self) -> str:
        return f"p {'<=' if self.pvalue == 1 / (1 + self.draws) else '='} {self.pvalue:.3g}"


def diagnose(
    z: Any,
    prior: Prior | None = None,
    *,
    alpha: float = 0.05,
    draws: int | None = None,
    max_rows: int | None = None,
    seed: int = 0,
) -> Diagnosis:
    """Test whether embeddings are a sample of a prior, and classify any deviation.

    The embeddings are not standardized, so a Gaussian with another mean or scale is rejected.
    They must be independent: pass one view of each image.

    Args:
        z: An array, memory map, tensor or data frame of shape ``(n, d)``. n may be below d.
        prior: Any prior that can be sampled. By default N(0, I).
        alpha: The verdict is "consistent with the prior" exactly when ``pvalue > alpha``.
        draws: The number of simulated prior samples, which are cached per shape. By default 999,
            falling to 199 for the largest inputs.
        max_rows: The size of the random subsample of a larger input; all norms are still used. By
            default 4096 up to d = 128, falling to 1024 from d = 512.
        seed: The seed of the subsample and the prior samples. Global random state is not used.

    Returns:
        The findings, the p-value and summary statistics.
    """
    prior = GaussianPrior() if prior is None else prior
    if not isinstance(prior, Prior):
        raise ValueError(
            f"Expected a prior that can be sampled, such as kj.LaplacePrior(), got {prior!r}."
        )
    validate_alpha(alpha, draws)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        z, norms = _subsample_embeddings(z, max_rows, seed)
        n, d = z.shape
        if draws is None:
            default_draws = 100 * min(10, max(2, int(3e6 / (n * d * (1 + min(n, d) / 256)))))
            draws = max(default_draws, math.ceil(5 / alpha)) - 1
        draws = montecarlo.resolve_draw_count(draws, n * d)

        checks = run_checks(z, norms, prior, draws, seed)
        generator = montecarlo.create_null_generator(seed)
        reference = prior.sample(n, d, generator=generator, dtype=torch.float32).double()
        variances, prior_variances = compute_spectrum(z), compute_spectrum(reference)
        return Diagnosis(
            findings=classify_deviations(z, norms, checks, variances, reference, alpha),
            pvalue=min(check.pvalue for check in checks.values()),
            discrepancy=float(get_mmd(prior)(z)),
            floor=get_mmd(prior).sampling_floor(n, d),
            effective_rank=float(compute_rank_from_spectrum(variances)),
            prior_effective_rank=float(compute_rank_from_spectrum(prior_variances)),
            spread=float(compute_rms_std(z)),
            n=len(norms),
            d=d,
            rows_used=n,
            draws=draws,
            prior=replace(prior, sigma=prior.scale(d)),
            checks=checks,
            rows=z,
            reference=reference,
        )


def validate_alpha(alpha: float, draws: int | None) -> None:
    """Raise if ``draws`` is too small to reach ``alpha``, or its default would be too large."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, got {alpha}.")
    if draws is None and alpha < MIN_ALPHA:
        raise ValueError(
            f"alpha = {alpha:g} would take {5 / alpha:,.0f} samples of the prior. "
            f"Choose at least {MIN_ALPHA:g}, or set draws."
        )
    if draws is not None and alpha < 1 / (1 + montecarlo.resolve_draw_count(draws, 0)):
        raise ValueError(f"{draws} draws can never reach alpha = {alpha}: increase draws.")


def _subsample_embeddings(z: Any, max_rows: int | None, seed: int) -> tuple[Tensor, Tensor]:
    """Return a shuffled subsample of at most ``max_rows`` and all n norms, as CPU float64."""
    if not isinstance(z, Tensor | np.ndarray):
        z = to_sample(z)
    check_shape(tuple(z.shape))
    n, d = z.shape
    max_rows = min(4096, max(1024, 2**19 // d)) if max_rows is None else max_rows
    if min(n, max_rows) < MIN_ROWS:
        raise ValueError(f"A diagnosis needs at least {MIN_ROWS} rows, got {min(n, max_rows)}.")
    norms = torch.empty(n, dtype=torch.float64, device="cpu")
    chunk_size = max(1, 2**18 // d)  # a memory map is read in chunks
    for start in range(0, n, chunk_size):
        chunk = to_float_tensor(z[start : start + chunk_size]).detach()
        check_finite(chunk, start)
        if (largest := float(chunk.abs().max())) > MAX_MAGNITUDE:
            raise ValueError(f"Values up to {MAX_MAGNITUDE:g} are supported, got {largest:.3g}.")
        norms[start : start + chunk_size] = chunk.double().norm(dim=1)
    indices = np.random.default_rng(seed % 2**32).choice(n, min(n, max_rows), replace=False)
    return to_float_tensor(z[indices]).detach().cpu().double(), norms
