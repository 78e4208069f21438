"""MMD and KSD averaged over one-dimensional projections; paper Sections 3.4 to 4.1.

Over all directions the mean has a closed form, which is again a mean over pairs. Over finitely
many (Figure 1), with t_i = theta . z_i and the kernel's frequencies omega_k at weights a_k::

    V = sum_k a_k |mean_i f_ik|^2
    U = V + (V - sum_k a_k mean_i |f_ik|^2) / (n - 1)

where f is the feature that ``build_projected_mmd`` or ``build_projected_ksd`` defines.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_phase_dtype, get_widest_dtype
from kerjepa_core.engine.autograd import Estimate
from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.engine.interpolation import (
    CPU_FLOAT64,
    Precision,
    fit_power_tails,
    interpolate_in_root,
)
from kerjepa_core.engine.pairs import PairFormula
from kerjepa_core.engine.projections import ProjectionFormula, ProjectionMeans, reduce_projections
from kerjepa_core.engine.quadrature import build_beta_mean
from kerjepa_core.engine.validation import as_float, check_count, check_positive
from kerjepa_core.losses.discrepancy import Euclidean
from kerjepa_core.losses.kernels import Kernel
from kerjepa_core.losses.ksd import build_isotropic_ksd, compute_stein_kernel
from kerjepa_core.losses.mmd import (
    build_mean_embedding,
    build_mmd_formula,
    build_unsliced_mmd,
    compute_prior_constant,
)
from kerjepa_core.losses.priors import Mixing, Prior


@lru_cache(maxsize=64)
def build_analytic_sliced_mmd(
    kernel: Kernel, mixing: Mixing, d: int, precision: Precision
) -> PairFormula:
    """Build the closed-form sliced MMD of Theorem 7.

    A slice scales u and N by T = theta_1^2 ~ Beta(1/2, (d - 1)/2), so::

        MMD^2 = mean_ij E phi(u_ij T) - 2 mean_i E m(N_i T) + C,    with m and C at d = 1

    E phi(u T) is 1F1(1/2; d/2; -gamma u) for the Gaussian kernel, and a 2F1 for the IMQ.
    """
    if d == 1:
        return build_unsliced_mmd(kernel, mixing, d, precision)
    phi = build_beta_mean(lambda u: kernel.profile(u, 1), 0.5, d / 2)
    m = build_beta_mean(build_mean_embedding(kernel, mixing, 1, CPU_FLOAT64), 0.5, d / 2)
    rate = 2 * kernel.rate / d
    widening = 1 if mixing.power else 1 + 2 * kernel.rate * mixing.scale
    if kernel.smoothness == math.inf:
        phi = fit_power_tails(phi, (0, 1), rate, precision)
        m = fit_power_tails(m, (0, 1), rate / widening, precision)
    else:
        phi = interpolate_in_root(phi, (False, kernel.smoothness < 1), rate, precision)
        m = interpolate_in_root(m, (False, False), max(rate, 1 / mixing.scale), precision)
    return build_mmd_formula(phi, m, compute_prior_constant(kernel, mixing, 1), kernel.slope / d)


@lru_cache(maxsize=64)
def build_analytic_sliced_ksd(
    kernel: Kernel, prior: Prior, d: int, precision: Precision
) -> PairFormula:
    """Build the closed-form sliced KSD of Theorem 9, for the Gaussian prior.

    With G = x.y and R = (Nx - G)(Ny - G)::

        h = A(u) + G B(u) - 2 R B'(u)

    A is the mean over slices of the one-dimensional h without its term s(x) s(y) phi, and B is
    the mean of phi(u T) / (d sigma^4) over T ~ Beta(1/2, (d + 1)/2). This is the printed formula
    with the sign of its third line reversed, in a form that never divides by u.
    """
    if d == 1:
        return build_isotropic_ksd(kernel, prior, d)
    c = prior.scale(d) ** -2

    def evaluate_slice(u: Tensor) -> list[Tensor]:
        # (s(x) - s(y)) (x - y) = -c u
        h, h_u, _, phi1 = compute_stein_kernel(kernel, u, torch.zeros_like(u), -c * u, 1)
        return [h, h_u + 2 * c * phi1]

    a_functions = build_beta_mean(evaluate_slice, 0.5, d / 2)
    b_functions = build_beta_mean(lambda u: kernel.profile(u, 2), 0.5, d / 2 + 1)

    def integrate(u: Tensor) -> list[Tensor]:
        return [*a_functions(u), *(b * (c * c / (2 * d)) for b in b_functions(u))]

    rate, has_cusp = 2 * kernel.rate / d, kernel.smoothness < 2
    if kernel.smoothness == math.inf:
        functions = fit_power_tails(integrate, (0, 1, 0, 1, 2), rate, precision)
    else:
        has_pole = False, has_cusp, False, False, has_cusp  # A' and B'' contain phi''
        functions = interpolate_in_root(integrate, has_pole, rate, precision)

    def pair(u: Tensor, nx: Tensor, ny: Tensor) -> Sequence[Tensor]:
        a, a1, b, b1, b2 = functions(u)  # A, A', and half of B, B', B''
        twice_g, n_diff = (nx + ny).sub_(u), nx - ny
        minus_4r = (n_diff - u).mul_(n_diff + u)
        # h = A + G B - 2 R B'
        h = a.addcmul_(twice_g, b).addcmul_(minus_4r, b1)
        # dh/du = A' - B / 2 + (G - u) B' - 2 R B''
        h_u = a1.sub_(b).addcmul_(twice_g.sub_(u, alpha=2), b1).addcmul_(minus_4r, b2)
        # dh/dNx = B / 2 + (Nx - Ny) B'
        return h, h_u, b.addcmul_(n_diff, b1, value=2)

    return PairFormula(pair, sharpness=math.inf if has_cusp else kernel.slope / d)


def build_projected_mmd(unbiased: bool) -> ProjectionFormula:
    """Build the MMD of one projection, with the feature f = exp(i omega t) - psi(omega).

    The paper's pseudo-code keeps only the real part of the mean, which cannot detect asymmetry.
    """

    def term(
        mean: ProjectionMeans, omega: Tensor, psi: Tensor, u_correction: Any
    ) -> tuple[Tensor, ProjectionMeans]:
        re, im = mean.cos - psi, mean.sin
        value = re * re + im * im
        if not unbiased:
            return value, ProjectionMeans(re, im)
        diagonal = 1.0 - 2.0 * psi * mean.cos + psi * psi  # the terms with i = j: mean |f|^2
        grad = ProjectionMeans(re + (re + psi) * u_correction, im + im * u_correction)
        return value + (value - diagonal) * u_correction, grad

    return ProjectionFormula(term)


def build_projected_ksd(
    unbiased: bool, score: Callable[[Tensor], Sequence[Any]]
) -> ProjectionFormula:
    """Build the KSD of one projection, with the feature f = (s(t) + i omega) exp(i omega t)."""

    def term(
        mean: ProjectionMeans, omega: Tensor, psi: Tensor, u_correction: Any
    ) -> tuple[Tensor, ProjectionMeans]:
        # The mean of f is (s cos - omega sin) + i (s sin + omega cos).
        re, im = mean.s_cos.addcmul(omega, mean.sin, value=-1), mean.s_sin.addcmul(omega, mean.cos)
        value = (re * re).addcmul_(im, im)
        if unbiased:
            diagonal = mean.s_s + omega * omega  # the terms with i = j: mean |f|^2
            value = value + (value - diagonal) * u_correction
            re, im = re + re * u_correction, im + im * u_correction
        grad_s_s = u_correction * -0.5 if unbiased else 0.0
        return value, ProjectionMeans(omega * im, -omega * re, re, im, grad_s_s)

    return ProjectionFormula(term, score)


class Sliced(Euclidean):
    """Base class of ``SlicedMMD`` and ``SlicedKSD``. Maps ``(..., n, d)`` to a scalar.

    Args:
        slices: The number of random directions for each call, at a cost linear in n. None is the
            closed-form limit of infinitely many, which is deterministic and quadratic in n.
        knots: The number of Gauss-Hermite nodes over frequencies; the paper uses 21. They alias:
            21 are accurate while sqrt(gamma) |t_i - t_j| < 4, and create false minima beyond.
        frequencies: Without ``knots``, the number of random frequencies for each slice. They are
            stratified, and unbiased at any scale.
        directions: Fixed directions of shape ``(slices, d)``, instead of random ones.
        options: ``kernel``, ``prior``, and the options of ``Discrepancy``. An omitted gamma is
            1 / (2 variance). ``block_size`` requires the closed form.

    Example:
        >>> closed_form, as_in_paper = kj.SlicedMMD(), kj.SlicedMMD(slices=1024, knots=21)
    """

    sliced = True

    def __init__(
        self,
        *,
        slices: int | None = None,
        knots: int | None = None,
        frequencies: int = 8,
        directions: Tensor | None = None,
        **options: Any,
    ) -> None:
        if directions is not None:
            directions = as_float(directions).detach().clone()  # .half() would round a buffer
            slices = directions[..., :1].numel() if slices is None and directions.ndim else slices
        self.slices, self.knots, self.frequencies = slices, knots, frequencies
        self.directions = directions
        super().__init__(**options)

    def spread_price(self, d: int) -> float:
        return 1 + 6 / d if self.slices else 0.0  # aliasing is strongest at small d

    def settings(self, d: int) -> dict[str, Any]:
        sampled = {"frequencies": self.frequencies} if self.slices and not self.knots else {}
        return super().settings(d) | {"slices": self.slices, "knots": self.knots} | sampled

    def traits(self) -> dict[str, str]:
        finite = f"{self.knots}-knots" if self.knots else "random-frequencies"
        return super().traits() | {"slices": finite if self.slices else "all-slices"}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, slices={self.slices}, knots={self.knots}"

    def _is_pairwise(self) -> bool:
        return self.slices is None

    def _build_projection_formula(self) -> ProjectionFormula:
        raise NotImplementedError

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        if self.slices is None:
            return super()._estimate(samples, task)
        directions = task.ranks.broadcast(self._get_directions(samples, self.slices))
        if self.knots is None:
            spectrum = self._sample_spectrum(samples, self.slices, task)
        else:
            key = "knots", samples.shape[-1], samples.device, samples.dtype
            spectrum = self._get_or_create_cached(
                key, lambda: self._build_hermite_spectrum(samples)
            )
        dtype = get_phase_dtype(samples, spectrum[0])
        directions = directions.to(dtype)
        directions /= torch.linalg.vector_norm(directions, dim=1, keepdim=True).clamp_min_(1e-12)
        formula = self._get_or_create_cached("projections", self._build_projection_formula)
        return reduce_projections(formula, samples, directions, spectrum.to(dtype), task)

    def _get_directions(self, z: Tensor, slices: int) -> Tensor:
        """Return a new ``(slices, d)`` tensor of directions, not yet normalized."""
        fixed_directions, d = self.directions, z.shape[-1]
        if fixed_directions is None:
            return (
                self._allocate_random_buffer(z, slices, d)
                .normal_(generator=self.generator)
                .to(z.device)
            )
        if fixed_directions.shape[1] != d:
            raise ValueError(
                f"The directions have d = {fixed_directions.shape[1]}, the embeddings d = {d}."
            )
        on_device = self._get_or_create_cached(
            ("directions", z.device), lambda: fixed_directions.detach().to(z.device)
        )
        return on_device.clone(memory_format=torch.contiguous_format)

    def _build_hermite_spectrum(self, z: Tensor) -> Tensor:
        """omega = 2 sqrt(gamma) xi and a = w / sqrt(pi), at the Hermite nodes xi and weights w."""
        assert self.knots is not None
        d = z.shape[-1]
        xi, w = np.polynomial.hermite.hermgauss(self.knots)
        a = w / math.sqrt(math.pi) * np.where(xi > 0, 2, 1)  # the terms are even in omega
        # At omega = 0 an MMD's term is 0, and the outermost weights are lost in rounding.
        keep = (xi >= 0 if self.stein else xi > 0) & (a > torch.finfo(z.dtype).eps)
        omega = torch.from_numpy(2 * math.sqrt(self.kernel_at(d).bandwidth) * xi[keep])
        columns = [omega, torch.from_numpy(a[keep]), self.prior.characteristic(omega, d)]
        return torch.stack(columns)[..., None].to(z.device, get_widest_dtype(z))

    def _sample_spectrum(self, z: Tensor, slices: int, task: EstimatorTask) -> Tensor:
        """omega = sqrt(2 gamma g) |N(0, 1)|, with one normal from each of k equal strata."""
        d, k, kernel = z.shape[-1], self.frequencies, self.kernel_at(z.shape[-1])
        uniform = self._allocate_random_buffer(z, slices, k).uniform_(generator=self.generator)
        tail = (torch.arange(1, k + 1, device=uniform.device) - uniform) / (2 * k)  # in (0, 1/2]
        g = kernel.mixing_sample(uniform, self.generator)
        omega = -torch.special.ndtri(tail) * (2 * kernel.bandwidth * g).sqrt()
        omega = task.ranks.broadcast(omega.to(z.device, z.dtype)).T
        psi = omega if self.stein else self.prior.characteristic(omega, d)  # a KSD ignores it
        return torch.stack([omega, torch.full_like(omega, 1 / k), psi])

    def _validate_options(self) -> None:
        super()._validate_options()
        check_count("slices", self.slices)
        check_count("knots", self.knots, minimum=2, maximum=300)
        check_count("frequencies", self.frequencies, maximum=1024)
        if (fixed_directions := self.directions) is not None:
            if fixed_directions.ndim != 2 or len(fixed_directions) != self.slices:
                raise ValueError(
                    f"Expected directions of shape (slices, d) with slices = {self.slices}, "
                    f"got {tuple(fixed_directions.shape)}."
                )
            if not (fixed_directions / fixed_directions.norm(dim=1, keepdim=True)).isfinite().all():
                raise ValueError("Every direction must be finite and non-zero.")
        if self.slices is not None:
            self._check_spectrum()
        if self.knots is not None and self.slices is None:
            raise ValueError("`knots` requires `slices`. Omit knots, or set slices=1024.")
        if self.knots is not None and not self.kernel.has_gaussian_spectrum:
            raise ValueError(
                "Gauss-Hermite knots integrate only the spectrum of the Gaussian kernel. "
                "Omit knots to sample random frequencies."
            )


class SlicedMMD(Sliced):
    """The squared MMD, averaged over one-dimensional projections. See ``Sliced`` for arguments.

    Maps embeddings ``(..., n, d)`` to a scalar. With a Gaussian kernel and prior this is LeJEPA's
    SIGReg divided by n sqrt(2 pi).

    Example:
        >>> loss = kj.SlicedMMD(slices=1024, knots=21)(torch.randn(4, 256, 16))
    """

    def mean_diagonal(self, d: int) -> float:
        kernel = self.kernel_at(d)
        return kernel.peak - compute_prior_constant(kernel, self.prior.mixing(d), 1)

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        return build_analytic_sliced_mmd(self.kernel_at(d), self.prior.mixing(d), d, precision)

    def _build_projection_formula(self) -> ProjectionFormula:
        return build_projected_mmd(self.estimator == "u")


class SlicedKSD(Sliced):
    """The squared KSD, averaged over one-dimensional projections.

    Maps embeddings ``(..., n, d)`` to a scalar. The closed form requires the Gaussian prior.

    Args:
        jump_width: For ``LaplaceMixturePrior``, whose score -sign(t) / sigma has a zero derivative
            almost everywhere, so that the exact gradient does not centre the embeddings. If set,
            sign(t) keeps its value and takes the gradient of tanh(t / jump_width). For training,
            use about half the prior's standard deviation.
        options: See ``Sliced``.

    Example:
        >>> loss = kj.SlicedKSD()(torch.randn(4, 256, 16))
    """

    stein = True

    def __init__(self, *, jump_width: float | None = None, **options: Any) -> None:
        self.jump_width = jump_width
        super().__init__(**options)

    def mean_diagonal(self, d: int) -> float:
        kernel = self.kernel_at(d)
        return self.prior.mean_square_score(1) * kernel.peak + 2 * kernel.slope

    def settings(self, d: int) -> dict[str, Any]:
        return super().settings(d) | ({"jump_width": self.jump_width} if self.jump_width else {})

    def traits(self) -> dict[str, str]:
        ignores_jump = self.prior.score_jumps and self.jump_width is None
        return super().traits() | ({"jump": "plain-jump"} if ignores_jump else {})

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        return build_analytic_sliced_ksd(self.kernel_at(d), self.prior, d, precision)

    def _build_projection_formula(self) -> ProjectionFormula:
        prior, width = self.prior, self.jump_width
        if width is None:
            return build_projected_ksd(self.estimator == "u", prior.line_score)
        height = -4 / (prior.scale(1) * width)

        def score(t: Tensor) -> tuple[Tensor, Tensor]:
            # d/dt tanh(t / width) = 4 p (1 - p) / width, with p = sigmoid(2 t / width)
            p = (t * (2 / width)).sigmoid_()
            return prior.line_score(t)[0], p.addcmul_(p, p, value=-1).mul_(height)

        return build_projected_ksd(self.estimator == "u", score)

    def _validate_options(self) -> None:
        super()._validate_options()
        check_positive(jump_width=self.jump_width)
        if self.slices is None and not self.prior.score_is_linear:
            raise ValueError(
                "The sliced KSD has a closed form only for the Gaussian prior, got "
                f"{type(self.prior).__name__}. Use the regularizer 'ksd-finite' "
                "(SlicedKSD(slices=1024))."
            )
        if self.jump_width is not None and not self.prior.score_jumps:
            raise ValueError("jump_width requires LaplaceMixturePrior; other scores have no jump.")
