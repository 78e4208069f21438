# %% [markdown]
# # The hypersphere
#
# *Paper: Appendix H.*
#
# The *hypersphere* is the set of vectors of length 1, and this chapter measures how far a batch of
# such embeddings is from covering it uniformly, by two distances between distributions: the maximum
# mean discrepancy ([MMD](02_mmd.ipynb)) and the kernel Stein discrepancy ([KSD](03_ksd.ipynb)).
#
# Contrastive methods such as SimCLR normalise their embeddings to length 1, and distribute them
# over the sphere. That is KerJEPA's objective in another space, with the uniform distribution as
# the prior.
#
# **The derivations here are ours.** Of the appendix we know only its headings and its setting, a
# uniform prior with the von Mises-Fisher kernel that is defined below. The paper's formulas may
# differ.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
kappa = 3.0  # concentration of the kernel
d = 5  # the sphere lies in this many dimensions
n = 40  # batch size
draws = 100_000  # number of samples in each Monte Carlo check
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import special, stats
from torch.func import jacrev, vmap
from torch.nn.functional import normalize

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(), kappa=(0.5, 8.0), d=(2, 128), n=(8, 128), draws=(50_000, 200_000), seed=int
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)


def sample_sphere(*shape):
    """Return uniform unit vectors of this shape; the last axis is the dimension."""
    return normalize(torch.randn(*shape), dim=-1)


# %% [markdown]
# ## The MMD is the uniformity loss
#
# For unit vectors with the cosine $t = x^\top y$, we have $\|x-y\|^2 = 2 - 2t$. So the von
# Mises-Fisher kernel $k = e^{\kappa(t - 1)}$ is just the Gaussian kernel with $\gamma = \kappa/2$.
#
# **Claim.** Against the uniform distribution,
#
# $$\mathrm{MMD}^2 = \mathbb E\,k(X, X') - C, \qquad
# C = e^{-\kappa}\; {}_0F_1\Big(;\frac d2; \frac{\kappa^2}{4}\Big).$$
#
# **Derivation.** The uniform distribution looks the same from every point, so the attraction
# $m(x) = \mathbb E\,k(x, Y)$ is the constant $C$. The [three terms](02_mmd.ipynb) become
# $\mathbb E\,k - 2C + C$. To find $C$, expand $\mathbb E\,e^{\kappa t}$. Odd powers vanish, and
# $t^2$ is the Beta variable [of slicing](04_sliced_mmd.ipynb#SIGReg-is-an-MMD), with the moments
# $(\frac12)_m/(\frac d2)_m$. As $(2m)! = 4^m\,m!\,(\frac12)_m$,
#
# $$\mathbb E\,e^{\kappa t} = \sum_m \frac{\kappa^{2m}}{(2m)!}\frac{(1/2)_m}{(d/2)_m}
# = \sum_m \frac{(\kappa^2/4)^m}{m!\,(d/2)_m},$$
#
# which is the series of ${}_0F_1$, a rescaled Bessel function.
#
# **Check.** Against a two-sample estimate. Then exactly, on the circle: there the kernel has the
# Fourier series $\sum_m b_m e^{im(\alpha - \alpha')}$ with $b_m = e^{-\kappa} I_m(\kappa)$, so the
# squared MMD is $\sum_{m \ne 0} b_m |c_m|^2$, where $c_m$ is the batch's mean of $e^{im\alpha}$.

# %%
mmd = kj.SphereMMD(kappa=kappa)
z = normalize(torch.randn(n, d) + 0.7, dim=1)
repulsion = torch.exp(kappa * (z @ z.T - 1)).mean()
constant = np.exp(-kappa) * special.hyp0f1(d / 2, kappa**2 / 4)
agree("the MMD's formula", mmd(z), repulsion - constant)

y, y_other = sample_sphere(2, draws, d)
attraction = torch.exp(kappa * (y @ z.T - 1)).mean(1)
two_sample = repulsion - 2 * attraction + torch.exp(kappa * ((y * y_other).sum(1) - 1))
matches_mean("two samples", mmd(z), two_sample)

angles = 0.5 * torch.randn(n) + torch.pi * (torch.arange(n) % 3 == 0)
circle_points = torch.stack([angles.cos(), angles.sin()], dim=1)
orders = torch.arange(1.0, 61.0)
power = torch.exp(1j * orders[:, None] * angles).mean(1).abs().square()
b = torch.from_numpy(special.ive(orders.numpy(), kappa))
agree("Fourier series on the circle", mmd(circle_points), 2 * b @ power)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8))
cosines = torch.linspace(-1, 1, 201)
for dim in (3, 16, 128):
    density = stats.beta.pdf((cosines + 1) / 2, (dim - 1) / 2, (dim - 1) / 2) / 2
    left.plot(cosines[1:-1], density[1:-1], label=f"$d = {dim}$")
    kappas = np.geomspace(0.1, 30, 100)
    right.loglog(kappas, np.exp(-kappas) * special.hyp0f1(dim / 2, kappas**2 / 4))
left.set(xlabel="cosine $t$ between uniform points", ylabel="density", xticks=[-1, 0, 1])
left.legend()
right.set(xlabel=r"$\kappa$", ylabel="mean kernel value $C$", ylim=(1e-8, 2))
plt.show()

# %% [markdown]
# **Figure 8.1.** In high dimension, uniform points are almost at right angles, so $C$ approaches
# $e^{-\kappa}$. Here $\kappa$ should be of order 1 at any $d$.
#
# **Takeaway.** On the sphere the MMD is repulsion alone. The "uniformity" loss of contrastive
# learning is the logarithm of the same mean kernel value, so it has the same minimisers.

# %% [markdown]
# ## A Stein kernel for the sphere
#
# The uniform density is constant, so one might put $s = 0$ in the
# [Euclidean Stein kernel](03_ksd.ipynb#The-Stein-kernel). That is wrong. Stein's identity was
# integration by parts, and on a curved surface that has an extra term.
#
# **Claim.** With the projection $\Pi_x = I - xx^\top$ onto the tangent plane, the operator
#
# $$\mathcal A f(x) = \Pi_x \nabla f(x) - (d - 1)\,x\,f(x)$$
#
# has mean zero under the uniform distribution. Its Stein kernel is
#
# $$h = k\,\Big[(d-1)^2\,t + \kappa\big((d-1) - (2d-1)(1 - t^2)\big) - \kappa^2\,t\,(1 - t^2)\Big].$$
#
# **Derivation.** Borrow the identity from the Gaussian. Extend $f$ to all of space as
# $F(\xi) = \|\xi\|\,f(\xi/\|\xi\|)$, whose gradient at $x = \xi/\|\xi\|$ is
# $\Pi_x\nabla f + x f$. For $\xi \sim N(0, I)$, Stein's identity says
# $\mathbb E\,\nabla F = \mathbb E\,\xi F = \mathbb E\,\|\xi\|^2\,x f$. The length of $\xi$ is
# independent of its direction, which is uniform, and $\mathbb E\|\xi\|^2 = d$. So
# $\mathbb E\,\Pi_x \nabla f = (d-1)\,\mathbb E\,x f$.
#
# Now apply $\mathcal A$ to each argument of $k$. In $y$, it gives the vector $k\,w$ with
# $w = \kappa x - (\kappa t + d - 1)\,y$. In $x$, summed over components, it gives three terms:
#
# $$\begin{aligned}
# (\Pi_x\nabla k)^\top w &= -k\,\kappa\,(\kappa t + d - 1)(1 - t^2), \\
# k \operatorname{tr}(\Pi_x \nabla w) &= k\,\kappa\,\big((d - 1) - (1 - t^2)\big), \\
# -(d-1)\,k\,x^\top w &= k\,(d-1)\big((d-1)\,t - \kappa(1 - t^2)\big).
# \end{aligned}$$
#
# **Check.** Autograd applies the operator twice. Then we test the mean under the uniform
# distribution, of this kernel and of the naive one.


# %%
def k(x, y):
    return torch.exp(kappa * (x @ y - 1))


def apply_stein_operator(f, x):
    """Return the sphere's Stein operator on f at x. It adds a last axis to f's value."""
    return jacrev(f)(x) @ (torch.eye(d) - x.outer(x)) - (d - 1) * f(x)[..., None] * x


def compute_h_autograd(x, y):
    """Return the Stein kernel of one pair, by applying the operator to each argument."""
    return apply_stein_operator(lambda x: apply_stein_operator(lambda y: k(x, y), y), x).trace()


def compute_h_formula(t):
    """Return the Stein kernel at the cosines t, by the formula above."""
    first_order_term = kappa * ((d - 1) - (2 * d - 1) * (1 - t**2))
    return torch.exp(kappa * (t - 1)) * (
        (d - 1) ** 2 * t + first_order_term - kappa**2 * t * (1 - t**2)
    )


def compute_h_naive(t):
    """Return the Euclidean formula (S) with a zero score, at gamma = kappa / 2."""
    return torch.exp(kappa * (t - 1)) * (kappa * d - 2 * kappa**2 * (1 - t))


pairs = sample_sphere(20, 2, d)
expected = vmap(compute_h_autograd)(pairs[:, 0], pairs[:, 1])
agree("the Stein kernel's formula", compute_h_formula(pairs.prod(1).sum(1)), expected)
u_statistic = kj.SphereKSD(kappa=kappa, estimator="u")
agree("the library's Stein kernel", u_statistic.values(pairs), expected)

t = (y * y_other).sum(1)
matches_mean("mean under the uniform distribution", 0, compute_h_formula(t))
holds(
    "the naive kernel's is not zero",
    compute_h_naive(t).mean() > 20 * compute_h_naive(t).std() / draws**0.5,
)
eigenvalues = torch.linalg.eigvalsh(compute_h_formula(z @ z.T))
holds("the Stein kernel is positive semidefinite", eigenvalues > -1e-9 * eigenvalues.max())

# %% tags=["hide-input"]
fig, ax = plt.subplots()
angle = torch.linspace(0, torch.pi, 300)
weight = angle.sin() ** (d - 2)
weight /= torch.trapezoid(weight, angle)
for name, h in [
    ("the sphere's Stein kernel", compute_h_formula),
    ("Euclidean, with zero score", compute_h_naive),
]:
    ax.plot(angle.rad2deg(), h(angle.cos()) * weight, label=name)
    ax.fill_between(angle.rad2deg(), h(angle.cos()) * weight, alpha=0.15)
ax.set(xlabel="angle between the points (degrees)", ylabel=r"$h\ \times$ density of the angle")
ax.set(xticks=[0, 45, 90, 135, 180])
ax.legend()
plt.show()

# %% [markdown]
# **Figure 8.2.** The signed area is the mean under the uniform distribution. It cancels for the
# right kernel only.
#
# **Takeaway.** The curvature term $-(d-1)x$ has the role of the score. This Stein operator is not
# the only one: rotations give another, so the paper's kernel need not be ours.

# %% [markdown]
# ## Both distribute points evenly
#
# **Claim.** Descending either discrepancy takes a tight cluster to an even cover of the sphere,
# which is more regular than a random sample.
#
# **Derivation.** Both are sums of squares, as the Fourier series showed on the circle. In general,
# each is a weighted sum of the squared batch means of all spherical harmonics but the constant.
# With $n$ free points, descent can bring many of these means to zero. A random sample leaves each
# of them an error of order $1/\sqrt n$.
#
# **Check.** In three dimensions, by Archimedes' theorem: every coordinate of a uniform point is
# uniform on $[-1, 1]$.

# %%
start = normalize(torch.tensor([1.0, 0.0, 0.3]) + 0.15 * torch.randn(200, 3), dim=1)
point_sets = {"Start": start, "A random sample": sample_sphere(200, 3)}
for name, family in [("After the MMD", kj.SphereMMD), ("After the KSD", kj.SphereKSD)]:
    loss = family(kappa=12)  # narrow enough to resolve the spacing of 200 points
    points = start.clone().requires_grad_()  # the losses normalise the samples themselves
    optimizer = torch.optim.Adam([points], betas=(0.9, 0.9))
    for step in range(800):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 800)
        optimizer.zero_grad()
        loss(points).backward()
        optimizer.step()
    point_sets[name] = normalize(points.detach(), dim=1)

test_directions = sample_sphere(30, 3)
ks_distances = {
    name: stats.kstest(test_directions @ point_set.T, "uniform", (-1, 2), axis=1).statistic.mean()
    for name, point_set in point_sets.items()
}
for name, ks_distance in ks_distances.items():
    print(f"{name}: Kolmogorov-Smirnov distance {ks_distance:.2f}")
expected_distance = stats.kstwo.mean(200)
for name in ("After the MMD", "After the KSD"):
    holds(
        f"{name}, the points are more even than a typical random sample",
        ks_distances[name] < 0.7 * expected_distance,
    )

# %% tags=["hide-input"]
fig, axes = plt.subplots(2, 2, figsize=(7, 4), subplot_kw={"projection": "mollweide"})
for index, (ax, (name, point_set)) in enumerate(zip(axes.flat, point_sets.items(), strict=True)):
    colour = "0.3" if index < 2 else f"C{index - 2}"
    ax.scatter(
        point_set[:, 1].atan2(point_set[:, 0]), point_set[:, 2].asin(), s=8, lw=0, color=colour
    )
    ax.set(title=name, xticklabels=[], yticklabels=[])
plt.show()

# %% [markdown]
# **Figure 8.3.** The sphere on an equal-area map.
#
# **Takeaway.** Contrastive uniformity and KerJEPA's Gaussian prior are one idea on two spaces. In
# high dimension even the spaces meet, since $N(0, I_d)$ lies close to a sphere of radius $\sqrt d$.
#
# Next: [training an encoder](09_train.ipynb).
