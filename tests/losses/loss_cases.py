"""Every supported discrepancy and shared helpers, for tests of properties common to all."""

import functools

import torch

import kerjepa_core as kj

KERNELS = {"gaussian": kj.GaussianKernel(0.3), "imq": kj.IMQKernel(0.4, 0.8)}
PRIORS = {
    "gaussian": kj.GaussianPrior(1.3),
    "radial": kj.LaplacePrior(0.6),
    "mixture": kj.LaplaceMixturePrior(0.8),
    "student": kj.StudentTPrior(1.2, 4.5),
}


def _iterate_combinations():
    """Yield the 32 supported combinations of discrepancy, kernel and prior."""
    for kernel_name, kernel in KERNELS.items():
        finite = {"slices": 12, "knots": 21 if kernel_name == "gaussian" else None}
        for name, discrepancy_class, options, priors in [
            ("mmd", kj.MMD, {}, "gaussian radial student"),
            ("ksd", kj.KSD, {}, "gaussian radial student"),
            ("mmd-finite", kj.SlicedMMD, finite, "gaussian mixture student"),
            ("ksd-finite", kj.SlicedKSD, finite, "gaussian mixture student"),
            ("mmd-analytic", kj.SlicedMMD, {}, "gaussian mixture student"),
            ("ksd-analytic", kj.SlicedKSD, {}, "gaussian"),
        ]:
            for prior in priors.split():
                build = functools.partial(
                    discrepancy_class, kernel=kernel, prior=PRIORS[prior], **options
                )
                yield f"{name}-{kernel_name}-{prior}", build


def _asymmetric_log_density(x):
    return x[..., 0] - (1 + x.square().sum(-1)).sqrt()


COMBINATIONS = dict(_iterate_combinations())
OTHER_DISCREPANCIES = {
    "mmd-spectral": functools.partial(
        kj.SpectralMMD, kernel=KERNELS["imq"], prior=PRIORS["radial"], features=12
    ),
    "ksd-spectral": functools.partial(
        kj.SpectralKSD, kernel=KERNELS["gaussian"], prior=PRIORS["student"], features=12
    ),
    "ksd-custom": functools.partial(
        kj.KSD, kernel=KERNELS["imq"], prior=kj.CustomPrior(log_density=_asymmetric_log_density)
    ),
    "mmd-sphere": functools.partial(kj.SphereMMD, 1.7),
    "ksd-sphere": functools.partial(kj.SphereKSD, 1.7),
}
ALL_DISCREPANCIES = COMBINATIONS | OTHER_DISCREPANCIES


def sample_normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def compute_gaussian_mmd(z, gamma=0.3):
    """The V-statistic to N(0, I), in plain torch operations."""
    d, u = z.shape[-1], (z[..., :, None, :] - z[..., None, :, :]).square().sum(-1)
    cross = (1 + 2 * gamma) ** (-d / 2) * (-gamma * z.square().sum(-1) / (1 + 2 * gamma)).exp()
    return (-gamma * u).exp().mean() - 2 * cross.mean() + (1 + 4 * gamma) ** (-d / 2)


def value_and_grad(loss, z, seed=0):
    torch.manual_seed(seed)
    z = z.detach().requires_grad_()
    value = loss(z)
    return value.detach(), torch.autograd.grad(value, z)[0]


def assert_all_close(actual, expected, rtol, atol=0.0):
    """Assert that each tensor is finite and within rtol times the largest expected magnitude."""
    for a, e in zip(actual, expected, strict=True):
        a, e = a.double().cpu(), e.double().cpu()
        assert a.isfinite().all()
        assert (a - e).abs().max() <= rtol * e.abs().max() + atol
