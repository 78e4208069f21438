# %% [markdown]
# # Slicing the KSD
#
# *Paper: Section 3.6, Appendix F.*
#
# The *kernel Stein discrepancy* ([KSD](03_ksd.ipynb)) measures how far a batch is from a target
# distribution, the *prior*, using only the gradient of its log density, the *score*; to *slice* it
# is to apply it to projections of the batch onto single directions, and average.
#
# [For the MMD](04_sliced_mmd.ipynb) that average only changed the kernel. Here it is more work,
# because the score depends on the direction too. For the Gaussian prior it still has a closed form.
# We derive it, find that one printed sign must change, and rewrite it in a form that is safe to
# differentiate.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
gamma = 0.7  # inverse squared length scale of the kernel on each slice
beta = 0.5  # tail exponent of the IMQ kernel
sigma = 0.8  # scale of the prior
d = 8  # dimension
draws = 100_000  # number of samples in each Monte Carlo check
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import special
from torch.func import grad, vmap
from torch.nn.functional import normalize

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(),
    gamma=(0.2, 2.0),
    beta=(0.3, 2.0),
    sigma=(0.5, 1.5),
    d=(2, 128),
    draws=(50_000, 200_000),
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)

kernel, prior = kj.GaussianKernel(gamma), kj.GaussianPrior(sigma)

# %% [markdown]
# ## The definition
#
# All checks start from here. On the line, with the prior $N(0, \sigma^2)$, the Stein kernel of two
# projections $p$ and $q$ comes from autograd. In three dimensions we can average it over the whole
# sphere, with a product rule that is exact to rounding. In more, we sample directions.


# %%
def build_line_stein_kernel(profile, sigma):
    """Return h(p, q) on the line for the prior N(0, sigma²), with derivatives from autograd."""

    def k(p, q):
        return profile((p - q) ** 2)

    def h(p, q):
        score_p, score_q = -p / sigma**2, -q / sigma**2
        first = score_p * grad(k, argnums=1)(p, q) + score_q * grad(k, argnums=0)(p, q)
        return score_p * score_q * k(p, q) + first + grad(grad(k, argnums=0), argnums=1)(p, q)

    return vmap(h)


heights, weights = map(torch.from_numpy, special.roots_legendre(200))
height, angle = torch.cartesian_prod(heights, torch.arange(400) * torch.pi / 200).T
ring_radius = (1 - height**2).sqrt()
sphere_directions = torch.stack(
    [ring_radius * angle.cos(), ring_radius * angle.sin(), height], dim=1
)
area_weights = weights.repeat_interleave(400) / 800


def integrate_definition(x, y, profile=lambda u: torch.exp(-gamma * u), sigma=sigma):
    """Return the sliced Stein kernel of x and y in three dimensions, by quadrature."""
    return (
        build_line_stein_kernel(profile, sigma)(sphere_directions @ x, sphere_directions @ y)
        @ area_weights
    )


def evaluate_library(x, y, kernel=kernel, prior=prior):
    """Return the library's h(x, y), which is the U-statistic of a batch of two samples."""
    return kj.SlicedKSD(kernel=kernel, prior=prior, estimator="u").values(torch.stack([x, y], -2))


# %% [markdown]
# ## The closed form
#
# Let $u = \|x-y\|^2$, and let $\eta = (x-y)/\sqrt u$ be the direction from $y$ to $x$. Split the
# inner product $x^\top y$ into its part along $\eta$ and the rest:
# $a = (\eta^\top x)(\eta^\top y)$ and $b = x^\top y - a$. Write
# $M_1 = {}_1F_1(\frac12; \frac d2; -\gamma u)$ and
# $M_2 = {}_1F_1(\frac32; \frac d2 + 1; -\gamma u)$.
#
# **Claim.** The sliced KSD is $\mathbb E\,h(X, X')$, with
#
# $$h = \Big(2\gamma + \frac{b}{\sigma^4(d-1)}\Big) M_1
# + \frac{1}{d\sigma^4}\Big(a - \frac{b}{d-1}\Big) M_2
# \;{\color{red}-}\; \frac1d\Big(\frac{2\gamma}{\sigma^2} + 4\gamma^2\Big)\, u\, M_2 .$$
#
# **Derivation.** Start from [formula (S)](03_ksd.ipynb#The-Stein-kernel) at $d = 1$, for the
# projections. With $T = (\theta^\top\eta)^2$, their squared distance is $uT$:
#
# $$h_\theta = e^{-\gamma u T}\Big[\frac{(\theta^\top x)(\theta^\top y)}{\sigma^4} + 2\gamma
# - \Big(\frac{2\gamma}{\sigma^2} + 4\gamma^2\Big)\, u\,T\Big].$$
#
# Only the first term depends on more of $\theta$ than $T$. So fix $T$ and average over the rest.
# Write $\theta = \pm\sqrt T\,\eta + \sqrt{1-T}\,\zeta$, where $\zeta$ is uniform on the unit
# sphere of the $d-1$ dimensions at right angles to $\eta$. Terms that are linear in $\zeta$ vanish,
# and $\mathbb E\,\zeta\zeta^\top = (I - \eta\eta^\top)/(d-1)$. Hence
#
# $$\mathbb E\big[(\theta^\top x)(\theta^\top y) \,\big|\, T\big] = a\,T + \frac{b}{d-1}\,(1 - T).$$
#
# Now $h_\theta$ is $e^{-\gamma uT}$ times a linear function of $T$, and
# [the hypergeometric integrals](04_sliced_mmd.ipynb#The-hypergeometric-integrals) complete the
# derivation: $\mathbb E\,e^{-\gamma uT} = M_1$ and $\mathbb E\,Te^{-\gamma uT} = M_2/d$.
#
# **Check.** Over the whole sphere in three dimensions, and with random directions in $d$.


# %%
def compute_closed_form(x, y, sign=-1, gamma=gamma, sigma=sigma):
    """Return h(x, y) for x and y of shape (..., d). `sign` multiplies the last term."""
    dim, u = x.shape[-1], (x - y).square().sum(-1)
    a = ((x - y) * x).sum(-1) * ((x - y) * y).sum(-1) / u
    b = (x * y).sum(-1) - a
    m1 = torch.as_tensor(special.hyp1f1(0.5, dim / 2, -gamma * u.numpy()))
    m2 = torch.as_tensor(special.hyp1f1(1.5, dim / 2 + 1, -gamma * u.numpy()))
    return (
        (2 * gamma + b / (sigma**4 * (dim - 1))) * m1
        + (a - b / (dim - 1)) * m2 / (dim * sigma**4)
        + sign * (2 * gamma / sigma**2 + 4 * gamma**2) * u * m2 / dim
    )


xs, ys = sigma * torch.randn(2, 10, 3)
definition = [integrate_definition(x, y) for x, y in zip(xs, ys, strict=True)]
agree("the closed form, d = 3", compute_closed_form(xs, ys), definition, rtol=1e-7)
agree("the library, d = 3", evaluate_library(xs, ys), definition, rtol=1e-7)

x, y = sigma * torch.randn(2, d)
theta = normalize(torch.randn(draws, d), dim=1)
per_direction = build_line_stein_kernel(lambda u: torch.exp(-gamma * u), sigma)(
    theta @ x, theta @ y
)
matches_mean(f"the closed form, d = {d}", compute_closed_form(x, y), per_direction)
matches_mean(f"the library, d = {d}", evaluate_library(x, y), per_direction)

# %% tags=["hide-input"]
fig, ax = plt.subplots(figsize=(5, 2.8))
scaled_distance = np.geomspace(0.1, 100, 200)
m1, m2 = (
    special.hyp1f1(0.5, d / 2, -(scaled_distance**2)),
    special.hyp1f1(1.5, d / 2 + 1, -(scaled_distance**2)),
)
ax.loglog(scaled_distance, (m1 - m2 / d) / (d - 1), label=r"$b$, across $x - y$")
ax.loglog(scaled_distance, m2 / d, label=r"$a$, along $x - y$")
ax.set(xlabel=r"$\sqrt{\gamma}\,\|x-y\|$", ylabel=r"coefficient in $\sigma^4 h$")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 5.1.** For close points, both parts of the inner product have the weight $1/d$. Distant
# points are close only on slices orthogonal to $x - y$, and those do not depend on $a$.
#
# **Takeaway.** Two functions of the distance, and three inner products: the sliced KSD also needs
# only the Gram matrix. It is *not* the KSD of the sliced kernel $\kappa_d$, which would treat $a$
# and $b$ alike.

# %% [markdown]
# ## The printed sign
#
# In the text that we have, the last term carries a plus. That text is a summary of the paper, so
# the misprint may be the summary's.
#
# **Claim.** With a plus, the formula is not the sliced KSD, nor any Stein discrepancy.
#
# **Derivation.** The term $u M_2$ is positive, so the two versions differ at every pair of
# distinct points. The right one has mean zero under the prior, by Stein's identity on each slice.
# The other must then have a positive mean there.
#
# **Check.** Both signs against the definition, at $x = e_1$, $y = e_2$, $d = 3$, $\gamma = 1/2$,
# $\sigma = 1$. Then both under the prior.

# %%
e1, e2, _ = torch.eye(3)
expected_h = integrate_definition(e1, e2, lambda u: torch.exp(-u / 2), sigma=1.0)
with_minus, with_plus = (
    compute_closed_form(e1, e2, sign, gamma=0.5, sigma=1.0) for sign in (-1, +1)
)
print(f"definition {expected_h:.7f}   with a minus {with_minus:.7f}   as printed {with_plus:.7f}")
agree("the minus sign", with_minus, expected_h)
agree(
    "the library",
    evaluate_library(e1, e2, kj.GaussianKernel(0.5), kj.GaussianPrior(1.0)),
    expected_h,
)
holds("the printed sign differs from the definition", abs(with_plus - expected_h) > 1)

first, second = sigma * torch.randn(2, draws, d)
matches_mean("mean under the prior, with a minus", 0, compute_closed_form(first, second))
printed_values = compute_closed_form(first, second, sign=+1)
holds(
    "as printed it is far from zero", printed_values.mean() > 50 * printed_values.std() / draws**0.5
)
at_prior, collapsed = (
    compute_closed_form(s * first / sigma, s * second / sigma, +1, gamma=0.5, sigma=1.0)
    for s in (1, 0.01)
)
holds(
    "and at gamma = 1/2, collapse scores better than the prior", collapsed.mean() < at_prior.mean()
)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3))
distances = torch.linspace(0.02, 6, 120)
start = (sigma * e1).expand(120, 3)
ends = start + sigma * distances[:, None] * normalize(e2 - e1, dim=0)
scales = torch.linspace(0.05, 2.5, 40)
for sign, name, style in [(-1, "with a minus", "-"), (+1, "as printed", "--")]:
    left.plot(distances, compute_closed_form(start, ends, sign), style, label=name)
    means = [compute_closed_form(s * first[:5000], s * second[:5000], sign).mean() for s in scales]
    right.plot(scales, means, style)
definition_values = [integrate_definition(start[0], end) for end in ends[::8]]
left.plot(distances[::8], definition_values, "ko", ms=3.5, label="definition")
left.set(xlabel=r"$\|x - y\|/\sigma$", ylabel="$h(x, y)$", title="One pair, $d = 3$")
left.legend()
right.axvline(1, color="k", lw=0.8)
right.set(xlabel=r"scale of the data $/\ \sigma$", title="Mean over Gaussian data")
plt.show()

# %% [markdown]
# **Figure 5.2.** Left: only the minus sign follows the definition. Right: with it, the discrepancy
# touches zero at the prior. As printed, its minimum is at a collapsed batch.
#
# **Takeaway.** Copied as printed, the regularizer would *favour* collapse. That the paper's
# analytic KSD trains well suggests that its experiments had the right sign.

# %% [markdown]
# ## A form without division
#
# The direction $\eta$ is undefined at $x = y$, and its gradient explodes nearby. Close pairs are
# common early in training, and the V-statistic contains $x = y$ itself. The following form is
# ours, and the library computes a rearrangement of it.
#
# **Claim.** Let $G = x^\top y$ and $H_j(p, c) = \gamma^j\,{}_1F_1(p; c; -\gamma u)$. Then
#
# $$\begin{aligned}
# h ={}& \frac{1}{\sigma^4}\Big[\frac Gd\,H_0(\tfrac12, \tfrac d2 + 1)
# + \frac{2(\|x\|^2 - G)(\|y\|^2 - G)}{d(d+2)}\,H_1(\tfrac32, \tfrac d2 + 2)\Big] \\
# &+ 2H_1(\tfrac12, \tfrac d2)
# - \frac ud\Big[\frac{2}{\sigma^2}H_1(\tfrac32, \tfrac d2 + 1) + 4H_2(\tfrac32, \tfrac d2 + 1)\Big].
# \end{aligned}$$
#
# For the IMQ kernel the same holds with
# $H_j(p, c) = \gamma^j (\beta)_j\; {}_2F_1(\beta + j, p; c; -\gamma u)$.
#
# **Derivation.** Put $b = G - a$ in the conditional mean above. It becomes
# $G\,\frac{1-T}{d-1} + a\,\frac{Td - 1}{d-1}$. The first part is one of our integrals. In the
# second, $a = -(\|x\|^2 - G)(\|y\|^2 - G)/u$ holds the division, so we need a factor $u$ from
# elsewhere. Integration by parts against the Beta density, which is Stein's identity for that
# distribution, gives $\mathbb E\,(Td - 1) f(T) = 2\,\mathbb E\,T(1-T) f'(T)$. For
# $f = e^{-\gamma uT}$, the derivative brings down $-\gamma u$, and $u$ cancels.
#
# The formula is linear in the kernel, so for IMQ we average over $\gamma g$. A factor $g^j$ turns
# $\mathrm{Gamma}(\beta)$ into $(\beta)_j$ times $\mathrm{Gamma}(\beta + j)$.
#
# **Check.** For both kernels, at ordinary pairs and at $x = y$; and at $d = 1$, where slicing must
# change nothing.


# %%
def compute_division_free(x, y, f):
    """Return h(x, y) by the form without division; f(j, p, c, u) computes H_j(p, c)."""
    dim, inner, u = x.shape[-1], (x * y).sum(-1), (x - y).square().sum(-1)
    along = 2 * (x.square().sum(-1) - inner) * (y.square().sum(-1) - inner) / (dim * (dim + 2))
    c = dim / 2
    return (
        (inner / dim * f(0, 0.5, c + 1, u) + along * f(1, 1.5, c + 2, u)) / sigma**4
        + 2 * f(1, 0.5, c, u)
        - u / dim * (2 * f(1, 1.5, c + 1, u) / sigma**2 + 4 * f(2, 1.5, c + 1, u))
    )


def compute_h_gaussian(j, p, c, u):
    """Return H_j(p, c) for the Gaussian kernel, at the squared distances u."""
    return gamma**j * torch.as_tensor(special.hyp1f1(p, c, -gamma * u.numpy()))


def compute_h_imq(j, p, c, u):
    """Return H_j(p, c) for the IMQ kernel, at the squared distances u."""
    values = special.hyp2f1(beta + j, p, c, -gamma * u.numpy())
    return gamma**j * special.poch(beta, j) * torch.as_tensor(values)


ys[0] = xs[0]
for name, tested_kernel, profile, f in [
    ("Gaussian", kernel, lambda u: torch.exp(-gamma * u), compute_h_gaussian),
    ("IMQ", kj.IMQKernel(gamma, beta=beta), lambda u: (1 + gamma * u) ** -beta, compute_h_imq),
]:
    definition = [integrate_definition(x, y, profile) for x, y in zip(xs, ys, strict=True)]
    agree(f"{name} kernel: the formula", compute_division_free(xs, ys, f), definition, rtol=1e-7)
    agree(
        f"{name} kernel: the library",
        evaluate_library(xs, ys, tested_kernel),
        definition,
        rtol=1e-7,
    )
    unsliced = kj.KSD(kernel=tested_kernel, prior=prior, estimator="u")
    univariate_values = unsliced.values(torch.stack([xs[:, :1], ys[:, :1]], dim=1))
    agree(
        f"{name} kernel: d = 1",
        compute_division_free(xs[:, :1], ys[:, :1], f),
        univariate_values,
        rtol=1e-7,
    )

# %% [markdown]
# How much does it matter? We move two points together and differentiate both forms in float32,
# which is what the losses use in training.


# %%
def compute_with_division(x, y):
    """Return the first closed form for one pair, in differentiable torch code."""
    u = (x - y).square().sum()
    a = ((x - y) @ x) * ((x - y) @ y) / u
    b = x @ y - a
    m1, m2 = kj.hyp1f1(0.5, d / 2, -gamma * u), kj.hyp1f1(1.5, d / 2 + 1, -gamma * u)
    h = (2 * gamma + b / (sigma**4 * (d - 1))) * m1 + (a - b / (d - 1)) * m2 / (d * sigma**4)
    return h - (2 * gamma / sigma**2 + 4 * gamma**2) * u * m2 / d


def compute_gradient(h, x, y, dtype):
    """Return the gradient of h(x, y) in x, computed in `dtype`."""
    x = x.to(dtype, copy=True).requires_grad_()
    return torch.autograd.grad(h(x, y.to(dtype)), x)[0]


offsets = torch.logspace(-6, 0, 13)
errors = {"with division": [], "library": []}
for offset in offsets:
    nearby_points = (
        (x + offset * torch.randn(8, d)).float().double()
    )  # the same points in both precisions
    float64_gradient = torch.stack(
        [
            compute_gradient(compute_with_division, point, x, torch.float64)
            for point in nearby_points
        ]
    )
    for name, h in [("with division", compute_with_division), ("library", evaluate_library)]:
        float32_gradient = torch.stack(
            [compute_gradient(h, point, x, torch.float32) for point in nearby_points]
        )
        errors[name].append(
            ((float32_gradient - float64_gradient).norm() / float64_gradient.norm()).item()
        )
holds("the library's float32 gradient is right at every distance", max(errors["library"]) < 1e-3)
holds("the division loses digits", max(errors["with division"]) > 20 * max(errors["library"]))

# %% tags=["hide-input"]
fig, ax = plt.subplots()
for name, values in errors.items():
    ax.loglog(offsets, values, "o-", label=name)
ax.set(xlabel="offset in each coordinate", ylabel="relative error of the float32 gradient")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 5.3.** The terms with $\eta$ cancel as the points meet, but their rounding errors do not.
#
# **Takeaway.** The two forms are equal in exact arithmetic. Only the second is defined for a
# collapsed batch, which is when the regularizer is needed most.

# %% [markdown]
# ## Finite slices converge to it
#
# **Claim.** The paper's [finite-sliced KSD](06_objective.ipynb#The-finite-sliced-algorithm) with
# $r$ directions scatters around the closed form, with an error proportional to $r^{-1/2}$.
#
# **Derivation.** It is the mean of $r$ independent values, and the closed form is their
# expectation.
#
# **Check.** Repeat the estimate on one batch, and fit the rate.

# %%
z = sigma * (0.3 + torch.randn(32, d) * torch.linspace(0.2, 1.2, d))
limit = kj.SlicedKSD(kernel=kernel, prior=prior)(z)
slice_counts = np.array([4, 16, 64, 256, 1024])
finite_losses = [
    kj.SlicedKSD(kernel=kernel, prior=prior, slices=r, knots=256) for r in slice_counts.tolist()
]
values = np.array([[loss(z) for loss in finite_losses] for _ in range(100)])
matches_mean("finite slices are unbiased", limit, values)
rate = np.polyfit(np.log(slice_counts), np.log(values.std(0)), 1)[0]
agree("exponent of their error in r", rate, -0.5, atol=0.12)

# %% tags=["hide-input"]
fig, ax = plt.subplots()
jitter = np.geomspace(0.85, 1.18, len(values))[:, None]
ax.scatter(
    slice_counts * jitter, values, s=7, alpha=0.7, lw=0, label="one sample of the directions"
)
ax.axhline(limit, color="k", ls="--", lw=0.8, label="closed form")
ax.set(xscale="log", xlabel="slices $r$", ylabel="sliced KSD of one batch")
ax.set_xticks(slice_counts, labels=slice_counts)
ax.minorticks_off()
ax.legend(frameon=True)
plt.show()

# %% [markdown]
# **Figure 5.4.** Sixteen times as many slices give a quarter of the error.
#
# **Takeaway.** The derivation needed a score that is *linear* on each slice, so it holds for the
# Gaussian prior alone. For the Laplace and Student-t priors we know no closed form, and the library
# requires `slices`.
#
# Next: [the objective and its algorithm](06_objective.ipynb).
