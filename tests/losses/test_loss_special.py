"""The hypergeometric functions, and the approximations that the losses run, against mpmath."""

import mpmath
import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.engine.interpolation import Precision, fit_power_tails
from kerjepa_core.engine.quadrature import build_beta_mean

DIMENSIONS = [1, 2, 3, 5, 16, 128, 1024, 4096]
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-9}
X = torch.cat([torch.zeros(1), torch.logspace(-6, 8, 30)])


def compute_with_mpmath(beta, a, c, x=X):
    def evaluate(x):
        if beta is None:  # Kummer's transformation: a series with no cancellation
            return mpmath.exp(-x) * mpmath.hyp1f1(c - a, c, x, maxterms=10**6)
        if c < 100:
            return mpmath.hyp2f1(beta, a, c, -x)
        # mpmath's series is slow at large c, so take Euler's integral, in s = sqrt(T).
        breakpoints = [0, *(s for s in (x**-0.5 if x else 1, 1e-3, 0.03) if s < 0.1), 0.1, 0.3, 1]
        size = (x + c) ** a  # quad's tolerance is absolute
        integral = mpmath.quad(
            lambda s: (
                size * s ** (2 * a - 1) * (1 - s * s) ** (c - a - 1) / (1 + x * s * s) ** beta
            ),
            sorted(breakpoints),
        )
        return 2 * integral / size / mpmath.beta(a, c - a)

    return torch.tensor([float(evaluate(value)) for value in x.tolist()], dtype=torch.float64)


def assert_close(actual, expected):
    tiny = torch.finfo(actual.dtype).tiny
    torch.testing.assert_close(actual.double(), expected, rtol=TOLERANCE[actual.dtype], atol=tiny)


@pytest.mark.parametrize("d", DIMENSIONS)
@pytest.mark.parametrize(
    "beta, a, shift", [(None, 0.5, 0), (None, 1.5, 1), (0.5, 0.5, 0), (2.8, 1.5, 2)]
)
@pytest.mark.slow
def test_hypergeometric_functions(d, beta, a, shift):
    c, x = d / 2 + shift, X if beta is None or d < 128 else X[::5]
    expected = compute_with_mpmath(beta, a, c, x)
    for dtype in TOLERANCE:
        argument = -x.to(dtype)
        actual = kj.hyp1f1(a, c, argument) if beta is None else kj.hyp2f1(beta, a, c, argument)
        assert actual.dtype == dtype
        assert_close(actual, expected)


@pytest.mark.parametrize("d", [*DIMENSIONS[1:], 8, 11, 32])
def test_sliced_kernel_approximation_matches_mpmath(d):
    derivatives = build_beta_mean(lambda u: kj.GaussianKernel(1.0).profile(u, 1), 0.5, d / 2)
    expected = compute_with_mpmath(None, 0.5, d / 2), -compute_with_mpmath(None, 1.5, d / 2 + 1) / d
    for dtype in TOLERANCE:
        approximation = fit_power_tails(
            derivatives, (0, 1), 2 / d, Precision(X.device, dtype, dtype)
        )
        for actual, expected_values in zip(approximation(X.to(dtype)), expected, strict=True):
            assert_close(actual, expected_values)


@pytest.mark.parametrize("c", [0.5, 1.0, 64.0])
def test_derivatives_follow_the_contiguous_relation(c):
    x = (-X.double()).requires_grad_()
    (slope,) = torch.autograd.grad(kj.hyp1f1(0.5, c, x).sum(), x)
    torch.testing.assert_close(
        slope, 0.5 / c * compute_with_mpmath(None, 1.5, c + 1), rtol=1e-8, atol=1e-300
    )
    (slope,) = torch.autograd.grad(kj.hyp2f1(0.8, 0.5, c, x).sum(), x)
    torch.testing.assert_close(
        slope, 0.4 / c * compute_with_mpmath(1.8, 1.5, c + 1), rtol=1e-8, atol=0
    )


def test_hypergeometric_functions_reject_arguments_outside_domain():
    assert kj.hyp1f1(0.5, 4, torch.tensor([0.1, -1e30, torch.nan])).isnan().all()
    assert kj.hyp1f1(0.5, 4, torch.tensor(0.0)).item() == 1
    with pytest.raises(ValueError, match="c >= a"):
        kj.hyp1f1(2.0, 1.0, X)
