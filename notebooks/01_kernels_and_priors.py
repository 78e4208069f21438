# %% [markdown]
# # Kernels and priors
#
# *Paper: Section 3.1, Appendices A and B.*
#
# Every KerJEPA regularizer is built from two choices. The **prior** $Q$ is the shape that the
# embeddings should take. The **kernel** $k$ sets the resolution at which a batch is compared
# with that shape. This notebook collects the four facts about them that the later ones use:
#
# 1. a kernel is an average of sinusoids, so it can be handled pair by pair or frequency by
#    frequency;
# 2. the IMQ kernel is an average of Gaussian kernels;
# 3. every prior is an average of Gaussian distributions;
# 4. every prior has a simple score, $\nabla \log q$.
#
# Facts 2 and 3 are why one Gaussian integral will serve every kernel and every prior. The last three
# sections go beyond the paper: two more kernels, and a bandwidth that is computed from the data.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
gamma = 0.7  # inverse squared length scale of the kernels
beta = 0.5  # tail exponent of the IMQ kernel
sigma = 0.8  # scale of the priors; not 1, which would hide a wrong exponent
nu = 6.0  # degrees of freedom of the Student-t prior
d = 8  # dimension
draws = 100_000  # number of samples in each Monte Carlo check
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import integrate, special, stats

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(),
    gamma=(0.05, 4.0),
    beta=(0.3, 2.0),
    sigma=(0.3, 3.0),
    nu=(6.0, 30.0),
    d=(2, 128),
    draws=(50_000, 200_000),
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)
rng = np.random.default_rng(seed)

# %% [markdown]
# ## A kernel is an average of sinusoids
#
# Our kernels depend on two points only through their squared distance,
# $k(x, y) = \varphi(u)$ with $u = \|x - y\|^2$. We call $\varphi$ the *profile*. The Gaussian
# kernel has $\varphi(u) = e^{-\gamma u}$: points count as alike up to a distance of about
# $1/\sqrt\gamma$.
#
# **Claim.** With frequencies sampled from the *spectral distribution*
# $\omega \sim N(0, 2\gamma I)$,
#
# $$e^{-\gamma \|x-y\|^2} = \mathbb E_\omega\, e^{i\omega^\top (x-y)}
# = \mathbb E_\omega \cos \omega^\top (x-y).$$
#
# **Derivation.** The number $\omega^\top(x-y)$ is normal with mean 0 and variance $2\gamma u$.
# A centred normal $T$ of variance $v$ has $\mathbb E\,e^{iT} = e^{-v/2}$, which here is
# $e^{-\gamma u}$. The sine averages to zero because $\omega$ and $-\omega$ are equally likely.
#
# The exponential splits into a factor for $x$ and a factor for $y$. So $k$ is an *inner product*
# between features: give each point the *Fourier features*
# $\Phi(x) = (e^{i\omega^\top x})_\omega$, and $k(x,y) = \langle \Phi(x), \Phi(y) \rangle$. For
# any weights $c_j$, the squared length of $\sum_j c_j \Phi(x_j)$ is
#
# $$\sum_{j,l} c_j c_l\, k(x_j, x_l)
# = \mathbb E_\omega \Big|\sum_j c_j e^{i\omega^\top x_j}\Big|^2 \ge 0 .$$
#
# Remember this line. Its left side costs $n^2$ pairs and its right side $n$ terms for each
# frequency, and every estimator in the paper is one side or the other. (Bochner's theorem says that
# every continuous, shift-invariant, positive definite kernel has such a spectral distribution.)
#
# The same inner product can be put on functions. Build them from kernels centred at the points,
# $f = \sum_j c_j\, k(x_j, \cdot)$, and let the sum above be $\|f\|_k^2$. Rapid oscillations need
# large weights of opposite signs, so this norm measures roughness. Such functions and their limits
# make up the *reproducing kernel Hilbert space* (RKHS). The name comes from the one property that
# we will use: an inner product with $k(x, \cdot)$ reproduces a value,
# $\langle f, k(x, \cdot)\rangle = f(x)$.
#
# **Check.** Average the cosines over sampled frequencies, and compare with the library's profile.

# %%
gaussian, imq = kj.GaussianKernel(gamma), kj.IMQKernel(gamma, beta=beta)

distances = torch.linspace(0.2, 3, 8) / gamma**0.5
offsets = distances[:, None] * torch.nn.functional.normalize(torch.randn(8, d), dim=1)  # x - y
omega = (2 * gamma) ** 0.5 * torch.randn(draws, d)
matches_mean("Gaussian kernel", gaussian(distances**2), torch.cos(omega @ offsets.T))

# %% tags=["hide-input"]
offset_grid = torch.linspace(-5, 5, 400) / gamma**0.5
fig, axes = plt.subplots(1, 3, figsize=(8.4, 2.2), sharey=True)
for ax, frequency_count in zip(axes, (4, 32, 1024), strict=True):
    cosines = torch.cos(omega[:frequency_count, :1] * offset_grid)
    ax.plot(offset_grid, cosines[:8].T, color="0.85", lw=0.6)
    ax.plot(offset_grid, cosines.mean(0), label="their mean")
    ax.plot(offset_grid, gaussian(offset_grid**2), "k--", label="Gaussian kernel")
    ax.set(title=f"{frequency_count} frequencies", xlabel="$x - y$")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
plt.show()

# %% [markdown]
# **Figure 1.1.** All cosines (a few are in grey) peak together at $x = y$. Elsewhere they are out
# of phase and cancel.
#
# **Takeaway.** Choosing a kernel is choosing which frequencies matter. A large $\gamma$ brings
# in high frequencies and so looks at fine detail.

# %% [markdown]
# ## The IMQ kernel is a mixture of Gaussian kernels
#
# The inverse multiquadric (IMQ) kernel has the profile $\varphi(u) = (1 + \gamma u)^{-\beta}$.
# (The summary of the paper does not give its parametrisation; this one is ours.)
#
# **Claim.** For $g \sim \mathrm{Gamma}(\beta)$,
#
# $$(1 + \gamma u)^{-\beta} = \mathbb E_g\, e^{-\gamma g u},$$
#
# so its spectral distribution is that of $\omega = \sqrt{2\gamma g}\,\xi$ with $\xi \sim N(0, I)$.
#
# **Derivation.** The mean is
# $\frac{1}{\Gamma(\beta)} \int_0^\infty g^{\beta-1} e^{-(1+\gamma u) g}\,dg$. Substitute
# $g' = (1+\gamma u)\,g$: the factor $(1+\gamma u)^{-\beta}$ comes out, and what remains is
# $\Gamma(\beta)/\Gamma(\beta)$. For each $g$, expand the Gaussian kernel in Fourier features as
# above.
#
# **Check.** Once by quadrature over $g$, once by sampling frequencies.

# %%
mixture_integrals = [
    integrate.quad(lambda g, u=u: np.exp(-gamma * g * u) * stats.gamma.pdf(g, beta), 0, np.inf)[0]
    for u in (distances**2).numpy()
]
agree("IMQ kernel as a mixture", imq(distances**2), mixture_integrals, rtol=1e-7)

g = torch.from_numpy(rng.gamma(beta, size=(draws, 1)))
imq_omega = g.sqrt() * omega
matches_mean(
    "IMQ kernel from sampled frequencies", imq(distances**2), torch.cos(imq_omega @ offsets.T)
)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8))
r = torch.logspace(-1, 2, 200)
for quantile in np.linspace(0.05, 0.95, 10):
    component = torch.exp(-gamma * stats.gamma.ppf(quantile, beta) * r**2)
    left.plot(r, component, color="0.85", lw=0.7)
bins = np.linspace(-4, 4, 82) * (2 * gamma) ** 0.5
for name, kernel, frequencies in [("Gaussian", gaussian, omega), ("IMQ", imq, imq_omega)]:
    left.loglog(r, kernel(r**2), label=name)
    right.hist(frequencies.flatten().numpy(), bins, density=True, histtype="step", lw=1.2)
left.set(xlabel=r"distance $\|x-y\|$", ylabel="kernel", ylim=(1e-3, 1.5), title="Profiles")
right.set(xlabel=r"frequency $\omega_1$", ylabel="density", title="Spectral distributions")
left.legend(loc="lower left")
plt.show()

# %% [markdown]
# **Figure 1.2.** Left: the IMQ kernel is the mean of Gaussian kernels of many widths (grey), and
# the widest of them give it a polynomial tail. Right: the same fact, seen as extra weight on
# low frequencies.
#
# **Takeaway.** Any formula that is linear in the kernel carries over from Gaussian to IMQ: put
# $\gamma g$ for $\gamma$ and average over $g$. With its heavy tail, the IMQ kernel still
# connects points that are far apart.

# %% [markdown]
# ## The bandwidth must follow the dimension
#
# **Claim.** Two independent points of $N(0, \sigma^2 I_d)$ have the mean kernel value
#
# $$C = \mathbb E\, e^{-\gamma\|Y - Y'\|^2} = (1 + 4\gamma\sigma^2)^{-d/2}.$$
#
# **Derivation.** Here is the one Gaussian integral of these notebooks. For $T \sim N(\mu, v)$ on
# the line, completing the square in the exponent gives
#
# $$\mathbb E\, e^{-\gamma T^2} = D^{-1/2}\, e^{-\gamma \mu^2 / D},
# \qquad D = 1 + 2\gamma v. \qquad \text{(G)}$$
#
# Each coordinate of $Y - Y'$ has $\mu = 0$ and $v = 2\sigma^2$, and the kernel is a product over
# coordinates.
#
# **Check.** In 128 dimensions, at $\gamma = 1/(d\sigma^2)$.

# %%
pairs = sigma * torch.randn(2, 10_000, 128)
squared_distance = (pairs[0] - pairs[1]).square().sum(1)
scaled_kernel = kj.GaussianKernel(1 / (128 * sigma**2))
matches_mean("mean kernel value", (1 + 4 / 128) ** -64, scaled_kernel(squared_distance))

# %% tags=["hide-input"]
dims = 2 ** np.arange(0, 11)
fig, ax = plt.subplots()
ax.loglog(dims, (1 + 4 * 0.5) ** (-dims / 2), "o-", label=r"$\gamma\sigma^2 = 1/2$")
ax.loglog(dims, (1 + 4 / dims) ** (-dims / 2), "s-", label=r"$\gamma\sigma^2 = 1/d$")
ax.set(xlabel="dimension $d$", ylabel="mean kernel value $C$", ylim=(1e-16, 10))
ax.legend()
plt.show()

# %% [markdown]
# **Figure 1.3.** At a fixed bandwidth, the kernel between typical points vanishes exponentially
# with the dimension.
#
# **Takeaway.** Typical squared distances are $2d\sigma^2$, so a kernel on $\mathbb R^d$ needs
# $\gamma$ of order $1/(d\sigma^2)$. With a fixed $\gamma$ every point resembles only itself, and
# the loss has no gradient. [Slicing](04_sliced_mmd.ipynb) makes this adjustment by itself.

# %% [markdown]
# ## Every prior is a mixture of Gaussians
#
# **Claim.** Each prior is the distribution of $Y = \sqrt v\,\xi$, with $\xi \sim N(0, I_d)$ and one
# random variance $v$ shared by all coordinates. Write $r = \|y\|$.
#
# | Prior | Density, up to a constant | $v$ | Variance per coordinate |
# |---|---|---|---|
# | Gaussian | $e^{-r^2/2\sigma^2}$ | $\sigma^2$ | $\sigma^2$ |
# | Laplace (radial) | $e^{-r/\sigma}$ | $2\sigma^2\,\mathrm{Gamma}(\frac{d+1}2)$ | $(d+1)\sigma^2$ |
# | Student-t | $(1 + r^2/\nu\sigma^2)^{-(\nu+d)/2}$ | $\nu\sigma^2/\chi^2_\nu$ | $\nu\sigma^2/(\nu-2)$ |
#
# **Derivation.** The mixture's density is proportional to
# $\mathbb E_v\, v^{-d/2} e^{-r^2/2v}$. For Student-t the precision $1/v$ is Gamma distributed,
# and this is the integral of the IMQ kernel again. For Laplace, $v$ has the density
# $v^{(d-1)/2} e^{-v/2\sigma^2}$, whose power is chosen to cancel the dimension:
#
# $$\int_0^\infty v^{-1/2}\, e^{-r^2/2v - v/2\sigma^2}\,dv = \sqrt{2\pi}\,\sigma\, e^{-r/\sigma}.$$
#
# (Put $v = w^2$; the exponent is $-\frac12(w/\sigma - r/w)^2 - r/\sigma$, and the integral of
# the square's part does not depend on $r$.) In each case the variance of a coordinate is
# $\mathbb E\,v$.
#
# **Check.** The library samples through $v$. We use only the *density*: integrating $r^{d-1} q(r)$
# gives the probability that the norm is below a radius, which the samples must match.

# %%
priors = {
    "Gaussian": kj.GaussianPrior(sigma),
    "Laplace": kj.LaplacePrior(sigma),
    "Student-t": kj.StudentTPrior(sigma, nu),
}
log_densities = {  # of the radius r, in `dim` dimensions
    "Gaussian": lambda r, dim: -(r**2) / (2 * sigma**2),
    "Laplace": lambda r, dim: -r / sigma,
    "Student-t": lambda r, dim: -(nu + dim) / 2 * torch.log1p(r**2 / (nu * sigma**2)),
}
variances = {
    "Gaussian": sigma**2,
    "Laplace": (d + 1) * sigma**2,
    "Student-t": nu * sigma**2 / (nu - 2),
}
samples = {name: prior.sample(draws, d) for name, prior in priors.items()}

log_r, masses = torch.linspace(-12, 8, 100_000), {}
for name, y in samples.items():
    # The power is d and not d - 1, since dr = r d(log r).
    mass = masses[name] = torch.softmax(d * log_r + log_densities[name](log_r.exp(), d), 0)
    probabilities = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])
    radii = log_r.exp()[torch.searchsorted(mass.cumsum(0), probabilities)]
    matches_mean(
        f"{name}: distribution of the radius", probabilities, y.norm(dim=1, keepdim=True) < radii
    )
    matches_mean(f"{name}: variance", variances[name], y.square().mean(1))

# %% tags=["hide-input"]
fig, ax = plt.subplots(figsize=(5, 2.7))
bin_edges = np.linspace(0, samples["Laplace"].norm(dim=1).quantile(0.999).item(), 90)
for index, (name, y) in enumerate(samples.items()):
    ax.hist(y.norm(dim=1).numpy(), bin_edges, density=True, color=f"C{index}", alpha=0.4, lw=0)
    density = masses[name] / (log_r.exp() * (log_r[1] - log_r[0]))
    ax.plot(log_r.exp()[::50], density[::50], color=f"C{index}", label=name)
ax.set(xlabel="radius $r$", ylabel="density", xlim=(0, bin_edges[-1]))
ax.legend()
plt.show()

# %% [markdown]
# **Figure 1.4.** Radii of the mixtures' samples (bars), and of the densities (lines). At one
# $\sigma$, the Laplace distribution is by far the widest.
#
# **Takeaway.** To integrate anything against a prior, do the Gaussian integral (G) and then
# average over the single number $v$. Also, a projection $\theta^\top Y$ onto a unit vector is
# $\sqrt v$ times a standard normal: it has the same distribution in every direction.

# %% [markdown]
# ## The score points to the origin
#
# The *score* $s(x) = \nabla \log q(x)$ is all that the [Stein discrepancy](03_ksd.ipynb) needs
# to know about a prior. The normalising constant of $q$ drops out of it.
#
# **Claim.** Each score is $s(x) = -c\,x$. Its mean square under the prior,
# $J = \mathbb E\|s(Y)\|^2$, will set the bias of the Stein estimators.
#
# | Prior | $c$ | $J$ |
# |---|---|---|
# | Gaussian | $1/\sigma^2$ | $d/\sigma^2$ |
# | Laplace (radial) | $1/(\sigma r)$ | $1/\sigma^2$ |
# | Student-t | $(\nu+d)/(\nu\sigma^2 + r^2)$ | $d(\nu+d)/((\nu+d+2)\sigma^2)$ |
#
# **Derivation.** If $\log q = \ell(r)$, the chain rule gives $s = \ell'(r)\,x/r$. For the first
# two priors $J$ can be read off. For Student-t, $B = r^2/(\nu\sigma^2 + r^2)$ follows
# $\mathrm{Beta}(d/2, \nu/2)$, and $\|s\|^2 = (\nu+d)^2 B(1-B)/(\nu\sigma^2)$ is a Beta moment.
#
# **Check.** Differentiate the log densities automatically.

# %%
fisher_information = {
    "Gaussian": d / sigma**2,
    "Laplace": 1 / sigma**2,
    "Student-t": d * (nu + d) / ((nu + d + 2) * sigma**2),
}
for name, prior in priors.items():
    y = samples[name].clone().requires_grad_()
    (score,) = torch.autograd.grad(log_densities[name](y.norm(dim=1), d).sum(), y)
    agree(f"{name}: score", prior.score(y[:20]), score[:20])
    if name == "Laplace":  # its score has the same norm everywhere: nothing to average
        agree(f"{name}: J", score.square().sum(1).mean(), fisher_information[name])
    else:
        matches_mean(f"{name}: J", fisher_information[name], score.square().sum(1))

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 4, figsize=(8.6, 2.35))
ticks = torch.linspace(-4.5, 4.5, 8) * sigma
grid = torch.cartesian_prod(ticks, ticks)
ray = torch.linspace(0.01, 16, 200)[:, None] * torch.tensor([sigma, 0.0])
for index, (name, prior) in enumerate(priors.items()):
    ax, colour = axes[index], f"C{index}"
    ax.scatter(*prior.sample(500, 2).T, s=2, color=colour, lw=0)
    arrows = prior.score(grid)
    ax.quiver(
        *grid.T, *arrows.T, color="0.3", scale=9 * arrows.norm(dim=1).max().item(), width=0.006
    )
    ax.set(title=name, xlim=(-5 * sigma, 5 * sigma), ylim=(-5 * sigma, 5 * sigma), aspect=1)
    ax.set(xticks=[], yticks=[])
    axes[3].plot(ray[:, 0], prior.score(ray).norm(dim=1), color=colour)
axes[3].set(xlabel="radius $r$", title=r"Norm of the score", ylim=(0, 4 / sigma))
plt.show()

# %% [markdown]
# **Figure 1.5.** Samples and scores in the plane. Each panel's arrows have their own scale.
#
# **Takeaway.** The Gaussian score grows linearly with the radius, the Laplace score has a constant
# norm, and the Student-t score decays to zero for outliers. The Laplace score jumps at the origin,
# where we set it to 0.

# %% [markdown]
# ## There are two Laplace distributions
#
# On the line, the Laplace distribution has the density $e^{-|t|/\sigma}/2\sigma$ and the
# characteristic function $\psi(\omega) = \mathbb E\,e^{i\omega T} = 1/(1 + \sigma^2\omega^2)$. In
# $d$ dimensions one can keep the first property or the second, but not both.
#
# **Claim.** The projections of the two distributions have these characteristic functions:
#
# | Distribution | Keeps | $v$ | $\psi(\omega)$ |
# |---|---|---|---|
# | `LaplacePrior` | the density $e^{-r/\sigma}$ | $2\sigma^2\,\mathrm{Gamma}(\frac{d+1}2)$ | $(1+\sigma^2\omega^2)^{-(d+1)/2}$ |
# | `LaplaceMixturePrior` | Laplace projections | $2\sigma^2\,\mathrm{Gamma}(1)$ | $(1+\sigma^2\omega^2)^{-1}$ |
#
# **Derivation.** Given $v$, a projection is $N(0, v)$, so
# $\psi(\omega) = \mathbb E_v\, e^{-v\omega^2/2}$. That is the Gamma integral of the IMQ kernel
# once more. The two shapes, $(d+1)/2$ and 1, are equal only at $d = 1$.
#
# **Check.** Project samples onto a random direction.

# %%
radial, mixture = kj.LaplacePrior(sigma), kj.LaplaceMixturePrior(sigma)
frequencies = torch.linspace(0.1, 1.5, 8) / sigma
projections = {}
for dim in (1, d):
    theta = torch.nn.functional.normalize(torch.randn(dim), dim=0)
    for name, prior, shape in [("radial", radial, (dim + 1) / 2), ("mixture", mixture, 1)]:
        t = projections[dim, name] = prior.sample(draws, dim) @ theta
        psi = (1 + sigma**2 * frequencies**2) ** -shape
        matches_mean(f"{name} distribution, d = {dim}", psi, torch.cos(t[:, None] * frequencies))

ratio = projections[d, "radial"].var() / projections[d, "mixture"].var()
agree("their variances differ by the factor (d + 1)/2", ratio, (d + 1) / 2, rtol=0.05)
holds("so they are different distributions", ratio > 1.2)

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 2, figsize=(8, 2.7), sharey=True)
bins = np.linspace(-8, 8, 66) * sigma
for ax, dim in zip(axes, (1, d), strict=True):
    for name in ("radial", "mixture"):
        t = projections[dim, name].numpy()
        ax.hist(t, bins, density=True, histtype="step", lw=1.2, label=name)
    plot_grid = np.linspace(bins[0], bins[-1], 401)
    ax.plot(
        plot_grid,
        stats.laplace.pdf(plot_grid, scale=sigma),
        "k--",
        lw=0.8,
        label="Laplace on the line",
    )
    ax.set(title=f"$d = {dim}$", xlabel=r"projection $\theta^\top Y$")
axes[0].set(ylabel="density")
axes[1].legend()
plt.show()

# %% [markdown]
# **Figure 1.6.** Projections of the radial distribution widen and turn Gaussian as $d$ grows. Those
# of the mixture stay Laplace.
#
# **Takeaway.** The paper's sliced algorithm uses $1/(1+\sigma^2\omega^2)$, so it targets the
# mixture. Its unsliced Stein discrepancy needs a score in $\mathbb R^d$, and there we take the
# radial distribution (our choice: the summary does not say). The "Laplace" regularizers of the
# paper's Table 1 may therefore not share a target, and the library gives the two distributions
# different names.

# %% [markdown]
# ## Matern kernels tend to the Gaussian kernel
#
# The IMQ kernel mixes in *wide* Gaussian kernels, which gives it a heavy tail. A Matérn kernel mixes
# in *narrow* ones, which makes it less smooth at zero: $g = \nu/G$, for
# $G \sim \mathrm{Gamma}(\nu)$. This $\nu$ is the kernel's smoothness, not the Student-t prior's
# degrees of freedom.
#
# **Claim.** With $r = 2\sqrt{\nu\gamma u}$, the profile $\varphi_\nu = \mathbb E\,e^{-\gamma g u}$ is
#
# $$\varphi_{1/2} = e^{-r}, \qquad \varphi_{3/2} = (1 + r)\,e^{-r}, \qquad
# \varphi_{5/2} = (1 + r + r^2/3)\,e^{-r}.$$
#
# As $\nu$ grows it tends to $e^{-\gamma u}$, with a difference of order $1/\nu$.
#
# **Derivation.** Since $\gamma g u = r^2/4G$,
#
# $$\varphi_\nu = \frac{1}{\Gamma(\nu)} \int_0^\infty G^{\nu-1}\, e^{-G - r^2/4G}\,dG.$$
#
# At $\nu = 1/2$ this is the [Laplace prior's integral](01_kernels_and_priors.ipynb#Every-prior-is-a-mixture-of-Gaussians).
# Differentiating in $r$ lowers the power of $G$ by one, so
# $d\varphi_{\nu+1}/dr = -r\,\varphi_\nu/2\nu$. Integrate that from infinity to get the other two. For
# the limit, $g$ converges to 1, and both its bias and its variance are of order $1/\nu$.
#
# **Check.** Against quadrature over $G$, and against the usual definition by the Bessel function
# $K_\nu$. The library has three values of $\nu$, so that definition also supplies the limit.


# %%
def compute_matern_profile(u, smoothness):
    """Return 2 (r / 2)^nu K_nu(r) / Gamma(nu), for an array u of squared distances."""
    r = 2 * np.sqrt(smoothness * gamma * u)
    return 2 * (r / 2) ** smoothness * special.kv(smoothness, r) / special.gamma(smoothness)


u = (distances**2).numpy()
matern_kernels = {value: kj.MaternKernel(gamma, nu=value) for value in (0.5, 1.5, 2.5)}
for smoothness, kernel in matern_kernels.items():
    mixture_integrals, _ = integrate.quad_vec(
        lambda t, shape=smoothness: np.exp(-gamma * u * shape / t) * stats.gamma.pdf(t, shape),
        0,
        np.inf,
    )
    profile = kernel(distances**2)
    agree(f"nu = {smoothness}, as a mixture", profile, mixture_integrals, rtol=1e-6)
    agree(f"nu = {smoothness}, by K_nu", profile, compute_matern_profile(u, smoothness))

smoothnesses = [10, 20, 40, 80]
differences = [abs(compute_matern_profile(u, s) - np.exp(-gamma * u)).max() for s in smoothnesses]
slope = np.polyfit(np.log(smoothnesses), np.log(differences), 1)[0]
agree("exponent in nu of the difference from the Gaussian kernel", slope, -1, atol=0.05)

# %% tags=["hide-input"]
fig, ax = plt.subplots(figsize=(5, 2.6))
offset_grid = torch.linspace(-3, 3, 401)
for smoothness, kernel in matern_kernels.items():
    ax.plot(offset_grid, kernel(offset_grid**2 / gamma), label=rf"$\nu = {smoothness}$")
ax.plot(offset_grid, gaussian(offset_grid**2 / gamma), "k--", label="Gaussian")
ax.set(xlabel=r"$\sqrt{\gamma}\,(x - y)$", ylabel="kernel")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 1.7.** The Matérn kernels at one $\gamma$. The first, also called the Laplacian kernel, has
# a cusp at zero.
#
# **Takeaway.** $\gamma$ sets the same length scale for every $\nu$, and every formula for mixtures
# applies. A small $\nu$ gives more weight to high frequencies, and
# [limits the use of the KSD](03_ksd.ipynb#Which-kernels-are-smooth-enough).

# %% [markdown]
# ## The energy kernel has no bandwidth
#
# The energy kernel is minus the distance: $\varphi(u) = -\sqrt u$.
#
# **Claim.** Up to a constant, it mixes Gaussian kernels of every width:
#
# $$-\sqrt u = \frac{1}{2\sqrt\pi} \int_0^\infty \big(e^{-gu} - 1\big)\, g^{-3/2}\,dg .$$
#
# So $\sum_{j,l} c_j c_l\,k(x_j, x_l) \ge 0$ for weights that *sum to zero*, though not for all
# weights.
#
# **Derivation.** Integration by parts turns the integral into
# $-2u \int g^{-1/2} e^{-gu}\,dg = -2\sqrt{\pi u}$. If the weights sum to zero, the constant $-1$
# drops out of the double sum, and each Gaussian kernel contributes a square.
#
# **Check.** Quadrature, and the eigenvalues of a kernel matrix before and after projecting out the
# constant vector.

# %%
energy = kj.EnergyKernel()
integrals, _ = integrate.quad_vec(lambda t: np.expm1(-np.exp(t) * u) * np.exp(-t / 2), -60, 60)
agree("energy kernel as a mixture", energy(distances**2), integrals / (2 * np.pi**0.5), rtol=1e-7)

points = torch.randn(40, d)
kernel_matrix, centring = energy((points[:, None] - points).square().sum(2)), torch.eye(40) - 1 / 40
holds("it is not positive definite", torch.linalg.eigvalsh(kernel_matrix)[0] < -1)
eigenvalues = torch.linalg.eigvalsh(centring @ kernel_matrix @ centring)
holds("but it is on weights that sum to zero", eigenvalues[1:] > 1e-9)  # the first is the constant

# %% [markdown]
# **Takeaway.** An MMD weights one distribution positively and the other negatively, so this is
# enough for it. There is no $\gamma$ to choose. But the mixture has infinite mass, so there is no
# spectral distribution from which to sample Fourier features.

# %% [markdown]
# ## The median heuristic
#
# `gamma="median"` sets $\gamma = 1/\operatorname{median}_{i<j} \|z_i - z_j\|^2$ for each batch, and
# treats it as a constant in the gradient. (A batch of more than 1,024 samples is subsampled. On
# slices, where squared distances are $d$ times smaller, $\gamma$ is $d$ times larger.)
#
# **Claim.** For a large sample of $N(0, \sigma^2 I_d)$,
#
# $$\gamma \to \frac{1}{2\sigma^2 \operatorname{median} \chi^2_d}
# \approx \frac{1}{2\sigma^2\,(d - 2/3)}.$$
#
# **Derivation.** Each coordinate of $Y - Y'$ is $N(0, 2\sigma^2)$, so $u$ follows
# $2\sigma^2\chi^2_d$. The cube root of $\chi^2_d/d$ is nearly normal, with the mean $1 - 2/9d$.
# Cubing that gives the median.
#
# **Check.** The library's MMD must equal the one with this $\gamma$ as a fixed number, in value and
# in gradient. Then the limit.

# %%
z = (sigma * torch.randn(102, d)).requires_grad_()  # an odd number of pairs has one median
median_gamma = 1 / torch.pdist(z).square().median().item()
adaptive, fixed = (kj.MMD(kernel=kj.GaussianKernel(value))(z) for value in ("median", median_gamma))
agree("the MMD at the median", adaptive, fixed, rtol=1e-7)
agree("its gradient", *(torch.autograd.grad(loss, z) for loss in (adaptive, fixed)), atol=1e-10)

medians = [torch.pdist(sigma * torch.randn(500, d)).square().median() for _ in range(30)]
matches_mean("the median of u", 2 * sigma**2 * stats.chi2.median(d), medians)
agree("the median of chi-squared", stats.chi2.median(d), d - 2 / 3, atol=0.06)

# %% [markdown]
# **Takeaway.** The heuristic finds the [scaling by $1/d\sigma^2$](01_kernels_and_priors.ipynb#The-bandwidth-must-follow-the-dimension)
# without knowing $\sigma$. That is useful for two samples of unknown scale. A regularizer already
# knows its prior's scale, and a fixed $\gamma$ keeps its values comparable between steps.
#
# Next: [the maximum mean discrepancy](02_mmd.ipynb).
