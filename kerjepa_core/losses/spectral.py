"""MMD and KSD through random Fourier features, in time linear in n; paper Section 3.3.1.

A kernel is the mean of cos(omega . (x - y)) over its spectrum, omega = sqrt(2 gamma g) N(0, I).
New frequencies at each call make these unbiased estimates of MMD and KSD on the same batch.
"""

from typing import Any

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_phase_dtype, get_widest_dtype, write_cos_sin
from kerjepa_core.engine.autograd import Estimate
from kerjepa_core.engine.blocks import get_direction_block_size
from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.engine.projections import reduce_projections
from kerjepa_core.engine.validation import check_count
from kerjepa_core.losses.discrepancy import Euclidean
from kerjepa_core.losses.ksd import KSD
from kerjepa_core.losses.mmd import MMD
from kerjepa_core.losses.sliced import build_projected_mmd


class _Spectral(Euclidean):
    """Base class of the discrepancies that sample random Fourier features."""

    def __init__(self, *, features: int = 1024, **options: Any) -> None:
        self.features = features
        super().__init__(**options)

    def spread_price(self, d: int) -> float:
        return 1.0 if self.prior.is_isotropic else 0.0  # a CustomPrior has no known scale

    def settings(self, d: int) -> dict[str, Any]:
        return super().settings(d) | {"features": self.features}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, features={self.features}"

    def _is_pairwise(self) -> bool:
        return False

    def _sample_frequencies(self, z: Tensor, task: EstimatorTask) -> Tensor:
        """Sample ``(features, d)`` frequencies, identical on all ranks."""
        d, kernel = z.shape[-1], self.kernel_at(z.shape[-1])
        normal = self._allocate_random_buffer(z, self.features, d).normal_(generator=self.generator)
        g = kernel.mixing_sample(normal[:, :1], self.generator)
        omega = task.ranks.broadcast((normal * (2 * kernel.bandwidth * g).sqrt()).to(z.device))
        return omega.to(get_phase_dtype(z, omega.norm(dim=1)))

    def _validate_options(self) -> None:
        super()._validate_options()
        check_count("features", self.features)
        self._check_spectrum()


class SpectralMMD(_Spectral, MMD):
    """An unbiased estimate of ``MMD`` from random Fourier features, in time linear in n.

    Maps ``(..., n, d)`` to the scalar E_omega |mean_i exp(i omega . z_i) - psi(|omega|)|^2.

    Args:
        features: The number of frequencies that are sampled at each call.
        options: Those of ``MMD``, except ``block_size``.

    Example:
        >>> loss = kj.SpectralMMD(features=256)(torch.randn(4096, 16))
    """

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        omega = self._sample_frequencies(samples, task)
        psi = self.prior.characteristic(omega.norm(dim=1)[None], samples.shape[-1])
        ones = torch.ones_like(psi)  # each omega is one direction, with the single frequency 1
        formula = self._get_or_create_cached(
            "projections", lambda: build_projected_mmd(task.unbiased)
        )
        return reduce_projections(formula, samples, omega, torch.stack([ones, ones, psi]), task)


class SpectralKSD(_Spectral, KSD):
    """An unbiased estimate of ``KSD`` from random Fourier features; paper Proposition 4.

    Maps ``(..., n, d)`` to the scalar E_omega |mean_i (s(z_i) + i omega) exp(i omega . z_i)|^2,
    in time linear in n.

    Args:
        features: The number of frequencies that are sampled at each call.
        options: Those of ``KSD``, except ``block_size``.

    Example:
        >>> loss = kj.SpectralKSD(features=256)(torch.randn(4096, 16))
    """

    def _appends_scores(self) -> bool:
        return True

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        frequencies = self._sample_frequencies(samples.chunk(2, dim=-1)[0], task)
        z, s = samples.to(frequencies.dtype).chunk(2, dim=-1)
        batch_count, n, _ = z.shape
        values, grad = (
            z.new_zeros(batch_count, dtype=get_widest_dtype(z)),
            z.new_zeros(samples.shape),
        )
        grad_z, grad_s = grad.chunk(2, dim=-1)
        for block in task.get_local_blocks(
            self.features, get_direction_block_size(samples, copies=8)
        ):
            omega = frequencies[block]
            cos_sin = z.new_empty(batch_count, 2 * len(omega), n)
            cos, sin = cos_sin.chunk(2, dim=1)
            write_cos_sin(1.0, omega @ z.mT, cos, sin)

            # F = sum_i f_i, with Re f = s cos - omega sin and Im f = s sin + omega cos
            total = torch.cat([-omega * sin.sum(-1, True), omega * cos.sum(-1, True)], dim=1)
            total.baddbmm_(cos_sin, s)
            values += total.square().sum((1, 2), dtype=values.dtype)
            if task.unbiased:  # |f|^2 = |s|^2 + |omega|^2
                values -= len(omega) * s.square().sum((1, 2)) + n * omega.square().sum()
            if not task.gradient:
                continue

            # Half the gradient of |F|^2 is Re F cos + Im F sin in s, and in the phase it is
            # (Im F . s - Re F . omega) cos - (Re F . s + Im F . omega) sin.
            grad_s += cos_sin.mT @ total
            if task.unbiased:
                grad_s.sub_(s, alpha=len(omega))
            re_s, im_s = (total @ s.mT).chunk(2, dim=1)
            re_omega, im_omega = (total * omega.repeat(2, 1)).sum(-1, True).chunk(2, dim=1)
            grad_phase = (im_s - re_omega).mul_(cos).addcmul_(re_s + im_omega, sin, value=-1)
            grad_z += grad_phase.mT @ omega
        count = self.features * task.count_pairs(n)
        return values / count, grad.mul_(2 / count)
