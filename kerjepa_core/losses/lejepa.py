"""LeJEPA's loss as lightly computes it, in the limit of infinitely many slices."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kerjepa_core.engine.autograd import Estimate
from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.engine.interpolation import CPU_FLOAT64, ChebyshevInterpolant, Precision
from kerjepa_core.engine.pairs import PairFormula
from kerjepa_core.engine.quadrature import build_mean_cosine
from kerjepa_core.engine.random_blocks import count_blocks
from kerjepa_core.engine.validation import as_float, check_count, check_positive
from kerjepa_core.losses.discrepancy import Discrepancy
from kerjepa_core.losses.mmd import build_mmd_formula
from kerjepa_core.losses.objective import alignment


class LeJEPALoss(nn.Module):
    """lambda SIGReg + (1 - lambda) alignment, with the arguments of lightly's ``LeJEPALoss``.

    The value and the gradient are the expectations of lightly's over its random directions.

    Args:
        lambda_param: The weight of SIGReg, in [0, 1].
        gather_distributed: Compute SIGReg on the samples of all ranks.
        sigreg_knots: The number of nodes of the trapezoid rule over frequencies.
        sigreg_t_max: The largest frequency.
        sigreg_num_vectors: Ignored, because the expectations do not depend on it.
        block_size: Estimate the pairs of distinct samples from random blocks of at most this many,
            in time linear in n. The expected value and gradient are unchanged.
        generator: The random generator for the blocks; by default torch's global one.

    Example:
        >>> z = torch.randn(6, 256, 16)  # (views, n, d)
        >>> loss = kj.LeJEPALoss()(local_proj=z[2:], global_proj=z[:2])
    """

    def __init__(
        self,
        lambda_param: float = 0.05,
        gather_distributed: bool = False,
        sigreg_knots: int = 17,
        sigreg_t_max: float = 3.0,
        sigreg_num_vectors: int = 1024,
        *,
        block_size: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= lambda_param <= 1:
            raise ValueError(f"lambda_param must lie in [0, 1], got {lambda_param}.")
        self.lambda_param = lambda_param
        self.sigreg = SIGReg(
            sigreg_knots,
            sigreg_t_max,
            block_size=block_size,
            generator=generator,
            local=not gather_distributed,
        )

    def forward(self, *, local_proj: Tensor, global_proj: Tensor) -> Tensor:
        """Compute the loss. Every view is aligned with the mean of the global views.

        Args:
            local_proj: Shape ``(local views, n, d)``.
            global_proj: Shape ``(global views, n, d)``.

        Returns:
            A scalar.
        """
        local_proj, global_proj = as_float(local_proj), as_float(global_proj)
        if global_proj.ndim != 3 or local_proj.shape[1:] != global_proj.shape[1:]:
            raise ValueError(
                "Expected local_proj and global_proj of shape (views, n, d), with the same n and "
                f"d; got {tuple(local_proj.shape)} and {tuple(global_proj.shape)}."
            )
        z = torch.cat([global_proj, local_proj])
        invariance = alignment(z, anchors=len(global_proj), local=True)
        return self.lambda_param * self.sigreg(z) + (1 - self.lambda_param) * invariance


class SIGReg(Discrepancy):
    """n sum_k w_k |mean_i exp(i omega_k theta . z_i) - psi_k|^2, averaged over all directions.

    The omega_k are evenly spaced from 0 to ``t_max``, psi_k = exp(-omega_k^2 / 2), and w_k is psi_k
    times the trapezoid rule's weight. It is n times an MMD, with the three terms::

        phi(u) = sum_k w_k E cos(omega_k sqrt(u) theta_1)
        m(N) = sum_k w_k psi_k E cos(omega_k sqrt(N) theta_1)        C = sum_k w_k psi_k^2
    """

    def __init__(self, knots: int, t_max: float, **options: Any) -> None:
        super().__init__(**options)
        self.knots, self.t_max = knots, t_max
        self._validate_options()

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        batch_count, n, d = samples.shape
        if count_blocks(n, self.block_size) == 1:
            values, grad = super()._estimate(samples, task)
            return values * n, grad.mul_(n)
        # n V = (n - 1) U + mean_i h(z_i, z_i). The blocks' V would have n / n_b times that bias.
        values, grad = super()._estimate(samples, task._replace(unbiased=True))
        diagonal, diagonal_grad = super()._estimate(samples.reshape(-1, 1, d), task)
        grad.mul_(n - 1).add_(diagonal_grad.view_as(grad), alpha=1 / n)
        return values * (n - 1) + diagonal.view(batch_count, n).mean(1), grad

    def _is_squared_norm(self) -> bool:
        return self.block_size is None

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        step = self.t_max / (self.knots - 1)
        omega = (
            CPU_FLOAT64.to_tensor(torch.arange(1, self.knots)) * step
        )  # the term at omega = 0 is 0
        psi = (-omega.square() / 2).exp()
        w = 2 * step * psi
        w[-1] /= 2
        mean_cos = ChebyshevInterpolant(build_mean_cosine(d), 8 / d)

        def interpolate(weights: Tensor) -> ChebyshevInterpolant:
            def evaluate(x: Tensor) -> list[Tensor]:
                value, slope = mean_cos(x[..., None] * omega.square())
                return [value @ weights, slope @ (weights * omega.square())]

            return ChebyshevInterpolant(evaluate, 8 / d, precision)

        sharpness = math.sqrt(math.pi / 2) / d
        return build_mmd_formula(
            interpolate(w), interpolate(w * psi), float(w @ psi.square()), sharpness
        )

    def _validate_options(self) -> None:
        check_count("sigreg_knots", self.knots, minimum=2, maximum=1024)
        check_positive(sigreg_t_max=self.t_max)
        super()._validate_options()
