# %% [markdown]
# # Slicing the MMD
#
# *Paper: Sections 3.4 and 3.5, Appendices E and G.*
#
# A *slice* is a batch of embeddings projected onto one direction, and the *maximum mean
# discrepancy* ([MMD](02_mmd.ipynb)) is a distance between two distributions, here the slice and a
# Gaussian.
#
# LeJEPA's regularizer, SIGReg, never compares distributions in $\mathbb R^d$. It samples random
# directions $\theta$, applies a one-dimensional MMD, the
# [Epps-Pulley statistic](02_mmd.ipynb#Epps-Pulley-is-an-MMD), to each slice, and averages:
#
# $$\mathrm{SIGReg}(P) = \mathbb E_\theta\; \mathrm{MMD}^2\big(\theta^\top X,\; N(0, \sigma^2)\big).$$
#
# (As always, we drop LeJEPA's constant factor $n\sqrt{2\pi}$.) Slicing loses nothing. The
# characteristic function of the slice along $\theta$ is $\omega \mapsto \psi_P(\omega\theta)$, so
# the slices together determine $\psi_P$ (the Cramér-Wold theorem).
#
# The paper's central observation is that the average over *all* directions has a closed form. The
# result is an ordinary MMD, with a kernel that slicing defines implicitly.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
gamma = 0.7  # inverse squared length scale of the kernel on each slice
beta = 0.5  # tail exponent of the IMQ kernel
sigma = 0.8  # scale of the priors
d = 16  # dimension
n = 32  # batch size
draws = 100_000  # number of samples in each Monte Carlo check
seed = 0

# %%
import matplotlib.pyplot as plt
import mpmath
import numpy as np
import torch
from scipy import special, stats
from torch.autograd.functional import jacobian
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
    n=(16, 128),
    draws=(50_000, 200_000),
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)

kernel, imq = kj.GaussianKernel(gamma), kj.IMQKernel(gamma, beta=beta)
prior = kj.GaussianPrior(sigma)

# %% [markdown]
# ## SIGReg is an MMD
#
# **Claim.** $\mathrm{SIGReg}(P) = \mathrm{MMD}^2_{\kappa}\big(P, N(0, \sigma^2 I)\big)$, for the
# kernel
#
# $$\kappa_d(x, y) = \mathbb E_\theta\, e^{-\gamma(\theta^\top x - \theta^\top y)^2}
# = {}_1F_1\Big(\frac12;\, \frac d2;\, -\gamma\|x-y\|^2\Big).$$
#
# **Derivation.** *First, swap two averages.* The slice of $N(0, \sigma^2 I)$ is $N(0, \sigma^2)$,
# so each of the MMD's three terms is a mean of $k(\theta^\top x, \theta^\top y)$ over points of
# $\mathbb R^d$. The MMD is linear in its kernel, so $\mathbb E_\theta$ moves inside and applies to
# $k$.
#
# *Then find the mean.* Rotate $x - y$ onto the first axis. The exponent becomes $-\gamma u T$,
# where $u = \|x-y\|^2$ and $T = \theta_1^2$ is the fraction of a squared distance that remains
# after projection. Since $\theta = \xi/\|\xi\|$ for a normal $\xi$, we have
# $T = \chi^2_1/(\chi^2_1 + \chi^2_{d-1})$, which follows $\mathrm{Beta}(\frac12, \frac{d-1}2)$.
# Expand the exponential and insert the Beta moments $\mathbb E\,T^m = (\frac12)_m/(\frac d2)_m$,
# where $(a)_m = a(a+1)\cdots(a+m-1)$:
#
# $$\mathbb E\,e^{-\gamma u T} = \sum_{m \ge 0} \frac{(1/2)_m}{(d/2)_m} \frac{(-\gamma u)^m}{m!}.$$
#
# This series is the definition of Kummer's function ${}_1F_1$, written 1F1 in plain text and
# `hyp1f1` in code. Here it only ever means *the mean of an
# exponential over a Beta distribution*.
#
# **Check.** The kernel, against real random directions, so that the Beta step is tested too. Then
# the whole claim in the plane, where we can integrate over all directions.

# %%
r = torch.logspace(-0.5, 2, 16) / gamma**0.5
theta = normalize(torch.randn(draws, d), dim=1)
per_direction = torch.exp(-gamma * (theta[:, :1] * r) ** 2)
matches_mean("sliced kernel", kj.hyp1f1(0.5, d / 2, -gamma * r**2), per_direction)

# Two clusters, which only some directions tell apart.
planar_batch = sigma * torch.randn(120, 2) * torch.tensor([0.3, 1.0])
planar_batch[:, 0] += sigma * (-1) ** torch.arange(120)
planar_batch = planar_batch @ torch.tensor([[0.8, 0.6], [-0.6, 0.8]])
angles = torch.arange(180) * torch.pi / 180
planar_directions = torch.stack([angles.cos(), angles.sin()], dim=1)
univariate_mmd, sliced_mmd = (
    kj.MMD(kernel=kernel, prior=prior),
    kj.SlicedMMD(kernel=kernel, prior=prior),
)


def compute_slice_mmds(z):
    """Return the squared MMD of each planar direction's slice of z, of shape (directions,)."""
    return univariate_mmd.values((planar_directions @ z.T)[..., None])


mmd_by_angle, closed_form = compute_slice_mmds(planar_batch), sliced_mmd(planar_batch)
agree("SIGReg in the plane", closed_form, mmd_by_angle.mean(), rtol=1e-7)
mean_gradient = jacobian(lambda z: compute_slice_mmds(z).mean(), planar_batch)
agree(
    "its gradient in the plane",
    jacobian(sliced_mmd, planar_batch),
    mean_gradient,
    rtol=1e-6,
    atol=1e-11,
)

# %% tags=["hide-input"]
fig, (left, middle, right) = plt.subplots(1, 3, figsize=(8.6, 2.7), width_ratios=(1, 1.1, 1.4))
left.scatter(*planar_batch.T, s=6, color="0.4", lw=0)
right.plot(angles.rad2deg(), mmd_by_angle, color="0.4", label="one slice")
right.axhline(closed_form, color="k", ls="--", label="closed form")
for index, colour in [(mmd_by_angle.argmax(), "C3"), (mmd_by_angle.argmin(), "C0")]:
    left.axline((0, 0), planar_directions[index].tolist(), color=colour)
    projections = (planar_batch @ planar_directions[index]).numpy()
    middle.hist(projections, np.linspace(-3, 3, 19) * sigma, density=True, color=colour, alpha=0.55)
    right.plot(angles[index].rad2deg(), mmd_by_angle[index], "o", color=colour)
plot_grid = np.linspace(-3, 3, 100)
middle.plot(
    plot_grid * sigma, np.exp(-(plot_grid**2) / 2) / (sigma * np.sqrt(2 * np.pi)), "k", lw=0.9
)
limits = (-3 * sigma, 3 * sigma)
left.set(title="A batch", xlim=limits, ylim=limits, xticks=[], yticks=[], aspect=1)
middle.set(title="Two slices, and the prior", xlabel=r"$\theta^\top z$", yticks=[])
right.set(title="Discrepancy of each slice", xlabel="angle (degrees)", xticks=[0, 45, 90, 135, 180])
right.legend(loc="upper right")
plt.show()

# %% [markdown]
# **Figure 4.1.** Some slices expose the two clusters (orange) and others hide them (blue). LeJEPA
# samples the grey curve at random angles. The closed form is its exact mean.
#
# **Takeaway.** Random directions are not part of what SIGReg measures. They are one way to compute
# it, and a noisy one.

# %% [markdown]
# ## The hypergeometric integrals
#
# Every sliced formula, here and [for the KSD](05_sliced_ksd.ipynb), reduces to a few means over
# $T = \theta_1^2$. Write $M(a, c) = {}_1F_1(a; c; -x)$.
#
# **Claim.**
#
# $$\begin{aligned}
# \mathbb E\,e^{-xT} &= M(\tfrac12, \tfrac d2), &
# \mathbb E\,(1-T)\,e^{-xT} &= \tfrac{d-1}{d}\, M(\tfrac12, \tfrac d2 + 1), \\
# \mathbb E\,T e^{-xT} &= \tfrac1d\, M(\tfrac32, \tfrac d2 + 1), &
# \mathbb E\,T(1-T)\,e^{-xT} &= \tfrac{d-1}{d(d+2)}\, M(\tfrac32, \tfrac d2 + 2).
# \end{aligned}$$
#
# Also $\frac{d}{dx} M(a, c) = -\frac ac M(a+1, c+1)$, and the sliced IMQ kernel is
# $\mathbb E\,(1 + xT)^{-\beta} = {}_2F_1(\beta, \frac12; \frac d2; -x)$.
#
# **Derivation.** As above, $M(a, c)$ is the mean of $e^{-xT}$ over $\mathrm{Beta}(a, c-a)$, whose
# density is proportional to $T^{a-1}(1-T)^{c-a-1}$. A factor $T$ raises $a$ and $c$ by one, and a
# factor $1-T$ raises only $c$. The constants are the values at $x = 0$: $\mathbb E\,T = 1/d$ and
# $\mathbb E\,T^2 = 3/(d(d+2))$. Differentiating in $x$ brings down a factor $-T$. For IMQ, average
# the series over $\gamma g$: the moments $\mathbb E\,g^m = (\beta)_m$ add the factor that turns
# ${}_1F_1$ into Gauss's ${}_2F_1$ (2F1, or `hyp2f1`).
#
# **Check.** Integrate over the *angle* $\alpha$ between $\theta$ and the first axis, which has the
# density $\sin^{d-2}\alpha$. Then test the library's functions, which are differentiable torch
# code, against mpmath's over twelve decades.

# %%
nodes, weights = map(torch.from_numpy, special.roots_legendre(400))
alpha = (nodes + 1) * torch.pi / 4  # from 0 to 90 degrees
density = normalize(weights * alpha.sin() ** (d - 2), p=1, dim=0)
t = alpha.cos() ** 2
x = torch.logspace(-2, 3, 11)
decay = torch.exp(-x[:, None] * t)
integrals = {  # the factor in the mean, the constant, a, c
    "1": (1, 1, 0.5, d / 2),
    "1 - T": (1 - t, (d - 1) / d, 0.5, d / 2 + 1),
    "T": (t, 1 / d, 1.5, d / 2 + 1),
    "T(1 - T)": (t * (1 - t), (d - 1) / (d * (d + 2)), 1.5, d / 2 + 2),
}
for name, (factor, constant, a, c) in integrals.items():
    agree(f"factor {name}", constant * kj.hyp1f1(a, c, -x), (factor * decay) @ density, rtol=1e-8)
sliced_imq = (1 + x[:, None] * t) ** -beta @ density
agree("sliced IMQ kernel", kj.hyp2f1(beta, 0.5, d / 2, -x), sliced_imq, rtol=1e-8)

variable = x.clone().requires_grad_()
(slope,) = torch.autograd.grad(kj.hyp1f1(0.5, d / 2, -variable).sum(), variable)
agree("derivative", slope, -(t * decay) @ density, rtol=1e-7)

arguments = torch.logspace(-4, 8, 13)
for dim in (2, 16, 128):
    mpmath_values = [float(mpmath.hyp1f1(0.5, dim / 2, -value)) for value in arguments.tolist()]
    agree(
        f"against mpmath, d = {dim}", kj.hyp1f1(0.5, dim / 2, -arguments), mpmath_values, rtol=1e-8
    )

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 2.9))
cosine = torch.linspace(-0.999, 0.999, 801)
cosine_density = (1 - cosine**2) ** ((d - 3) / 2) / special.beta(0.5, (d - 1) / 2)
left.plot(cosine, cosine_density, "k", label=r"density of $\theta_1$")
for value, opacity in [(d / 2, 0.25), (10 * d, 0.8)]:
    label = rf"times $e^{{-x\theta_1^2}}$, $x = {value:g}$"
    left.fill_between(
        cosine,
        cosine_density * torch.exp(-value * cosine**2),
        color="C0",
        alpha=opacity,
        lw=0,
        label=label,
    )
left.set(
    xlabel=r"$\theta_1$", ylim=(0, 1.6 * cosine_density[400]), xticks=[-1, 0, 1], title=f"$d = {d}$"
)
left.legend(loc="upper left")
log_grid = torch.logspace(-2, 3.3, 200)
for index, (name, (factor, constant, a, c)) in enumerate(integrals.items()):
    style = {"color": f"C{index}", "ls": "--" if index % 2 else "-"}
    right.loglog(log_grid, constant * kj.hyp1f1(a, c, -log_grid), label=f"${name}$", **style)
    right.loglog(x, (factor * decay) @ density, "k.", ms=3)
right.set(xlabel="$x$", ylabel=r"mean of factor $\times\ e^{-xT}$")
right.legend(title="factor")
plt.show()

# %% [markdown]
# **Figure 4.2.** Left: the shaded area is $M(\frac12, \frac d2)$. As $x$ grows, a narrowing band of
# directions around $\theta_1 = 0$ remains. Right: the four closed forms (lines) and quadrature
# (dots). Since $T$ is small, the factor $1 - T$ changes little.
#
# **Takeaway.** These are smooth, positive, decreasing functions of one variable. Each is flat up
# to $x \approx d/2$ and a power law beyond.

# %% [markdown]
# ## Slicing gives the Gaussian kernel a heavy tail
#
# **Claim.** For $d \ge 2$, far away,
#
# $$\kappa_d \sim \frac{\Gamma(d/2)}{\Gamma((d-1)/2)}\, \frac{1}{\sqrt{\gamma u}},$$
#
# and in high dimension, with an error of order $1/d$,
#
# $$\kappa_d \approx \Big(1 + \frac{2\gamma}{d}\,u\Big)^{-1/2}.$$
#
# **Derivation.** However far apart two points are, a direction almost at right angles to $x - y$
# projects them close together. It takes $|\theta_1| \lesssim 1/\sqrt{\gamma u}$, and the
# probability of that falls only like the inverse distance. Precisely, for large $u$ only the
# density of $\theta_1$ at zero matters. It is $\Gamma(d/2)/(\sqrt\pi\,\Gamma((d-1)/2))$, and it
# multiplies $\int e^{-\gamma u t^2} dt = \sqrt{\pi/\gamma u}$.
#
# For large $d$, $\theta_1$ is close to $N(0, 1/d)$, and the
# [Gaussian integral (G)](01_kernels_and_priors.ipynb#The-bandwidth-must-follow-the-dimension)
# gives the second formula. It is the IMQ kernel with $\beta = 1/2$ and the bandwidth $2\gamma/d$.
#
# **Check.** The tail's constant. Then the limit, for the whole loss: the sliced MMD must approach
# the *unsliced* IMQ MMD, with a difference that falls like $1/d$.

# %%
large_argument = torch.tensor(1e6 * d)
tail_constant = np.exp(special.gammaln(d / 2) - special.gammaln((d - 1) / 2))
agree(
    "tail", kj.hyp1f1(0.5, d / 2, -large_argument) * large_argument.sqrt(), tail_constant, rtol=1e-5
)

dims, relative_differences = np.array([32, 128, 512, 2048]), []
for dim in dims.tolist():
    narrow_batch = 0.5 * sigma * torch.randn(n, dim)
    value = sliced_mmd(narrow_batch)
    limit = kj.MMD(kernel=kj.IMQKernel(2 * gamma / dim, beta=0.5), prior=prior)(narrow_batch)
    relative_differences.append(abs(value / limit - 1).item())
    print(f"d = {dim:4d}: sliced Gaussian {value:.5f}, unsliced IMQ {limit:.5f}")
agree(
    "exponent of the difference in d",
    np.polyfit(np.log(dims), np.log(relative_differences), 1)[0],
    -1,
    atol=0.15,
)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3), sharey=True)
log_grid = torch.logspace(-1, 3, 300)
left.loglog(log_grid, torch.exp(-(log_grid**2)), "k", label="1")
for index, dim in enumerate((2, 16, 128, 1024)):
    values = kj.hyp1f1(0.5, dim / 2, -(log_grid**2))
    left.loglog(log_grid, values, color=f"C{index}", label=dim)
    right.loglog(log_grid / dim**0.5, values, color=f"C{index}")
right.loglog(log_grid / 10, (1 + 2 * (log_grid / 10) ** 2) ** -0.5, "k--", label="IMQ limit")
left.set(xlabel=r"$\sqrt{\gamma}\,\|x-y\|$", ylabel=r"$\kappa_d$", ylim=(5e-3, 1.5))
right.set(xlabel=r"$\sqrt{\gamma/d}\,\|x-y\|$", xlim=(0.03, 100))
left.legend(title="$d$", loc="lower left")
right.legend()
plt.show()

# %% [markdown]
# **Figure 4.3.** Left: at $d = 1$ the kernel is Gaussian. Beyond, it widens with $d$ and decays
# like one over the distance. Right: with distances divided by $\sqrt d$, the curves converge to one
# IMQ kernel.
#
# **Takeaway.** At the dimensions used in practice, LeJEPA minimises what is almost an IMQ MMD.
# Slicing has two useful side effects: it gives the kernel a heavy tail, and it [scales the bandwidth
# by $1/d$](01_kernels_and_priors.ipynb#The-bandwidth-must-follow-the-dimension).

# %% [markdown]
# ## An unbiased estimator without directions
#
# **Claim.** With $D = 1 + 2\gamma\sigma^2$, this has the mean $\mathrm{SIGReg}(P)$:
#
# $$U = \frac{1}{n(n-1)} \sum_{i \ne j} \kappa_d(z_i, z_j)
# - \frac{2}{n\sqrt D} \sum_i {}_1F_1\Big(\frac12; \frac d2; -\frac{\gamma\|z_i\|^2}{D}\Big)
# + \frac{1}{\sqrt{1 + 4\gamma\sigma^2}} .$$
#
# LeJEPA's statistic with infinitely many slices is the V-statistic. Its mean lies above that of
# $U$ by at most $1/n$ times the largest value of $h(x, x)$, which is below 2.
#
# **Derivation.** On one slice, (G) gives the attraction
# $D^{-1/2} e^{-\gamma(\theta^\top z)^2/D}$ and the constant $C = (1+4\gamma\sigma^2)^{-1/2}$. The
# attraction is again a Gaussian in $\theta^\top z$, so its mean over directions is the same
# ${}_1F_1$ with $\gamma/D$ for $\gamma$. The rest is [U against V](02_mmd.ipynb#U-against-V), with
# $h(x,x) = 1 - 2m(x) + C$. For other priors and for IMQ, average over $v$ and $g$ as before.
#
# **Check.** First the formula, with SciPy's ${}_1F_1$.


# %%
def compute_unbiased_sigreg(z):
    """Return the U-statistic of z, of shape (n, d), with SciPy's 1F1."""
    denominator = 1 + 2 * gamma * sigma**2
    repulsion = special.hyp1f1(0.5, d / 2, -gamma * torch.pdist(z).square().numpy()).mean()
    attraction = special.hyp1f1(0.5, d / 2, -gamma * z.square().sum(1).numpy() / denominator).mean()
    return repulsion - 2 * attraction / denominator**0.5 + (1 + 4 * gamma * sigma**2) ** -0.5


u_statistic = kj.SlicedMMD(kernel=kernel, prior=prior, estimator="u")
v_statistic = kj.SlicedMMD(kernel=kernel, prior=prior, estimator="v")
z = sigma * (0.5 + 0.6 * torch.randn(n, d))
agree("the estimator", u_statistic(z), compute_unbiased_sigreg(z), rtol=1e-7)

# %% [markdown]
# Then its mean. We let $P$ be a Gaussian with one stretched axis. Its slice is normal with the
# variance $\sigma^2(1 + 15\,T)$, so the true SIGReg is an integral over the angle that involves no
# hypergeometric function.


# %%
def compute_normal_mmd(variance):
    """Return the squared MMD from N(0, variance) to N(0, sigma²) on the line."""
    cross = (1 + 2 * gamma * (variance + sigma**2)) ** -0.5
    return (1 + 4 * gamma * variance) ** -0.5 - 2 * cross + (1 + 4 * gamma * sigma**2) ** -0.5


axis_stds = sigma * torch.tensor([4.0] + [1.0] * (d - 1))
variance = sigma**2 * (1 + 15 * t)
population_sigreg = compute_normal_mmd(variance) @ density
bias_coefficient = (1 - (1 + 4 * gamma * variance) ** -0.5) @ density  # E h(X, X) - SIGReg
sample_sizes = np.array([4, 8, 16, 32, 64])
u_values, v_values = (
    torch.stack(
        [loss.values(axis_stds * torch.randn(1500, size, d)) for size in sample_sizes], dim=1
    )
    for loss in (u_statistic, v_statistic)
)
matches_mean("E U is SIGReg", population_sigreg, u_values)
matches_mean(
    "E V lies above by a multiple of 1/n",
    population_sigreg + bias_coefficient / torch.tensor(sample_sizes),
    v_values,
)

# %% [markdown]
# Last, every kernel and prior against the definition: sample a direction and two points of the
# prior, project, and evaluate the kernel on the line.

# %%
priors = {
    "Gaussian": prior,
    "Laplace": kj.LaplacePrior(sigma),
    "Laplace mixture": kj.LaplaceMixturePrior(sigma),
    "Student-t": kj.StudentTPrior(sigma, 5),
}
small_batch, direction_count = z[:6], draws // 2
projected_batch = theta[:direction_count] @ small_batch.T  # (direction_count, 6)
for prior_name, tested_prior in priors.items():
    y, y_other = (
        (tested_prior.sample(direction_count, d) * theta[:direction_count]).sum(1) for _ in range(2)
    )
    for kernel_name, k in [("Gaussian", kernel), ("IMQ", imq)]:
        mmd_samples = (
            k((projected_batch[:, :, None] - projected_batch[:, None]) ** 2).mean((1, 2))
            - 2 * k((projected_batch - y[:, None]) ** 2).mean(1)
            + k((y - y_other) ** 2)
        )
        expected = kj.SlicedMMD(kernel=k, prior=tested_prior)(small_batch)
        matches_mean(f"{kernel_name} kernel, {prior_name} prior", expected, mmd_samples)

# %% tags=["hide-input"]
fig, ax = plt.subplots()
for name, values, marker in [("V (LeJEPA)", v_values, "o"), ("U", u_values, "s")]:
    ax.plot(sample_sizes, values.mean(0), marker, label=name)
log_grid = np.geomspace(3.5, 70, 100)
ax.plot(log_grid, population_sigreg.item() + bias_coefficient.item() / log_grid, color="C0", lw=0.8)
ax.axhline(population_sigreg, color="k", ls="--", lw=0.8, label="true SIGReg")
ax.set(xscale="log", ylim=(0, None), xlabel="batch size $n$", ylabel="mean estimate")
ax.set_xticks(sample_sizes, labels=sample_sizes)
ax.set_xticks([], minor=True)
ax.legend()
plt.show()

# %% [markdown]
# **Figure 4.4.** Measured means (dots) and the formulas (lines). At small batch sizes, most of
# LeJEPA's statistic is bias.
#
# **Takeaway.** The estimator has no directions, no frequencies and no quadrature. Given the batch,
# it is deterministic.

# %% [markdown]
# ## What slicing costs and saves
#
# **Claim.** With $r$ directions and $q$ frequencies on each, slicing takes about $n\,r\,(d + q)$
# multiplications, and the closed form about $n^2 d$. So slicing *saves* work once
# $n > r\,(1 + q/d)$. It *costs* signal: a defect in one axis of $d$ shows in the average slice at a
# strength of order $1/d^2$.
#
# **Derivation.** Slicing projects $n$ samples on $r$ directions, and evaluates $q$ Fourier features
# at each projection. The closed form needs the $n \times n$ Gram matrix.
#
# For the signal, let one axis of the prior collapse. A slice keeps the variance
# $\sigma^2(1 - T)$, and $T$ is about $1/d$: almost every direction misses the defect. A squared
# discrepancy is quadratic near its zero. Expanding `compute_normal_mmd` to second order gives
# $3\gamma^2\sigma^4 (1+4\gamma\sigma^2)^{-5/2}\,T^2$, and $\mathbb E\,T^2 = 3/(d(d+2))$.
#
# **Check.** The work is a matter of counting. For the signal, compare the library with the exact
# mean over directions, and that with the expansion.

# %%
batches = sigma * torch.randn(300, 128, d)
batches[..., 0] = 0
expected = compute_normal_mmd(sigma**2 * (1 - t)) @ density
matches_mean(f"signal of one collapsed axis, d = {d}", expected, u_statistic.values(batches))

dims = 2 ** np.arange(2, 11)
signal = np.array(
    [
        compute_normal_mmd(sigma**2 * (1 - t))
        @ normalize(weights * alpha.sin() ** (dim - 2), p=1, dim=0)
        for dim in dims
    ]
)
expansion = 9 * gamma**2 * sigma**4 * (1 + 4 * gamma * sigma**2) ** -2.5 / (dims * (dims + 2))
agree("its expansion, d = 1024", expansion[-1], signal[-1], rtol=0.02)
sampling_floor = (1 - (1 + 4 * gamma * sigma**2) ** -0.5) / 256
holds(
    "at d = 128 it is far below the bias of V at n = 256", signal[dims == 128] < sampling_floor / 20
)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3))
batch_sizes = 2.0 ** np.arange(5, 17)
left.loglog(batch_sizes, batch_sizes * 1024 * (128 + 21), label="1024 slices: $nr(d + q)$")
left.loglog(batch_sizes, batch_sizes**2 * 128, label="closed form: $n^2 d$")
left.axvline(256, color="k", ls=":", lw=0.8, label="the paper's batch")
left.set(xlabel="batch size $n$", ylabel="multiplications", title="Work, $d = 128$")
left.legend()
right.loglog(dims, signal, "o", color="C2", label="exact")
right.loglog(dims, expansion, color="C2", lw=0.8, label="expansion")
right.axhline(sampling_floor, color="k", ls="--", lw=0.8, label="bias of V, $n = 256$")
right.set(xlabel="dimension $d$", ylabel="SIGReg", title="Signal of one collapsed axis")
right.legend(loc="lower left")
plt.show()

# %% [markdown]
# **Figure 4.5.** Left: the two counts. They leave out the sines, cosines and ${}_1F_1$, so see the
# [measured timings](../docs/performance.md#Which-estimator-is-fastest) for where the curves cross
# in seconds. Right: the signal of one collapsed axis decays quickly with the dimension.
#
# **Takeaway.** At the paper's $n = 256$ and $r = 1024$, the exact value is *cheaper* than its
# approximation. Finite slicing is faster only for batches of thousands, and it adds
# [gradient noise](06_objective.ipynb#Gradient-noise-grows-with-the-dimension). The weak signal is
# due to the kernel's $1/d$ bandwidth, so the closed form shares it: a small loss does not prove
# that every axis is in use.

# %% [markdown]
# ## Slicing only rescales the energy kernel
#
# Slicing turned the Gaussian kernel into a different kernel. That does not happen to the
# [energy kernel](01_kernels_and_priors.ipynb#The-energy-kernel-has-no-bandwidth), which the paper
# does not use.
#
# **Claim.**
#
# $$\mathbb E_\theta\,\big|\theta^\top(x - y)\big| = c_d\,\|x - y\|, \qquad
# c_d = \frac{\Gamma(d/2)}{\sqrt\pi\;\Gamma((d+1)/2)} \approx \sqrt{\frac{2}{\pi d}} .$$
#
# So the sliced [energy distance](02_mmd.ipynb#The-energy-distance) is $c_d$ times the unsliced one.
#
# **Derivation.** Slicing replaces a profile $\varphi(u)$ with $\mathbb E\,\varphi(uT)$. A power of $u$
# factors out of that mean: $\mathbb E\sqrt{uT} = \sqrt u\;\mathbb E\sqrt T$. The constant is the
# moment $(\frac12)_m/(\frac d2)_m$ of $T$ at $m = 1/2$. The Gaussian profile is not a power, so its
# shape changes.
#
# **Check.** The kernel, against real directions. Then the library's losses: their ratio is $c_d$ for
# batches of any scale, and for the Gaussian kernel it is not constant. Last, two samples in the
# plane, with SciPy's energy distance on each slice.


# %%
def compute_energy_factor(dim):
    return special.beta(dim / 2, 0.5) / np.pi


matches_mean("c_d", compute_energy_factor(d), theta[:, 0].abs())

energy = kj.EnergyKernel()
scaled_batches = torch.tensor([0.1, 0.5, 3.0, 10.0])[:, None, None] * z
energy_ratios, gaussian_ratios = (
    kj.SlicedMMD(kernel=k, prior=prior).values(scaled_batches)
    / kj.MMD(kernel=k, prior=prior).values(scaled_batches)
    for k in (energy, kernel)
)
agree("sliced over unsliced", energy_ratios, [compute_energy_factor(d)] * 4, rtol=1e-6)
holds(
    "for the Gaussian kernel the ratio varies", gaussian_ratios.max() > 1.1 * gaussian_ratios.min()
)

planar_sample = sigma * torch.randn(80, 2)
slice_distances = [
    stats.energy_distance((planar_batch @ direction).numpy(), (planar_sample @ direction).numpy())
    for direction in planar_directions
]
unsliced = kj.TwoSampleMMD(kernel=energy)(planar_batch, planar_sample)
agree(
    "in the plane",
    compute_energy_factor(2) * unsliced,
    np.square(slice_distances).mean(),
    rtol=1e-3,
)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3), sharex=True)
log_grid = torch.logspace(-1, 2, 200)
left.loglog(log_grid, -torch.expm1(-(log_grid**2)), "k", label="1")
right.loglog(log_grid, log_grid, "k")
for index, dim in enumerate((2, 16, 128)):
    colour, distances = f"C{index}", log_grid[::22]
    projections = normalize(torch.randn(4000, dim), dim=1)[:, :1] * distances
    left.loglog(log_grid, 1 - kj.hyp1f1(0.5, dim / 2, -(log_grid**2)), color=colour, label=dim)
    left.loglog(distances, -torch.expm1(-(projections**2)).mean(0), ".", color=colour)
    right.loglog(log_grid, compute_energy_factor(dim) * log_grid, color=colour)
    right.loglog(distances, projections.abs().mean(0), ".", color=colour)
left.set(
    title="Gaussian kernel",
    xlabel=r"$\sqrt{\gamma}\,\|x-y\|$",
    ylabel=r"$\kappa_d(x, x) - \kappa_d(x, y)$",
)
right.set(title="Energy kernel", xlabel=r"$\|x-y\|$")
left.legend(title="$d$", loc="lower right")
plt.show()

# %% [markdown]
# **Figure 4.6.** How far each sliced kernel falls below its value at zero: the formulas (lines) and
# random directions (dots). Black is the unsliced kernel. A constant factor is a vertical shift here,
# and on the right that is all that slicing does.
#
# **Takeaway.** The heavy tail and the $1/d$ bandwidth come from slicing a kernel that has a length
# scale. With the energy kernel, `kj.SlicedMMD` and `kj.MMD` are one loss at two weights.
#
# Next: [slicing the KSD](05_sliced_ksd.ipynb).
