# %% [markdown]
# # Maximum mean discrepancy
#
# *Paper: Section 3.2, Appendix C.*
#
# We have a batch $z_1, \dots, z_n$ from some distribution $P$, and we want a differentiable number
# that says how far $P$ is from the prior $Q$. The maximum mean discrepancy (MMD) is the first of
# the paper's two answers. We derive it, give it in closed form, recognise LeJEPA's Epps-Pulley
# statistic as a special case, and find what is lost by having only $n$ points.
#
# Throughout, a discrepancy is *squared* and carries no factor $n$.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
gamma = 0.7  # inverse squared length scale of the kernels; in d dimensions, times 3 / d
sigma = 0.8  # scale of the priors
d = 3  # dimension, where it is not 1
n = 40  # batch size
draws = 50_000  # number of samples in each Monte Carlo check
seed = 0

# %%
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import integrate, stats
from torch.autograd.functional import jacobian

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(),
    gamma=(0.02, 2.0),
    sigma=(0.5, 1.5),
    d=(1, 128),
    n=(16, 128),
    draws=(20_000, 200_000),
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)
rng = np.random.default_rng(seed)

kernel, prior = kj.GaussianKernel(gamma), kj.GaussianPrior(sigma)

# %% [markdown]
# ## Three forms of one distance
#
# Two distributions are equal if every test function has the same mean under both. So look for the
# function that tells them apart best, among those that are smooth as measured by the kernel:
#
# $$\mathrm{MMD}(P, Q) = \sup_{\|f\|_k \le 1}\; \mathbb E_P f(X) - \mathbb E_Q f(Y).$$
#
# **Claim.** The supremum has a closed form, in pairs or in frequencies:
#
# $$\mathrm{MMD}^2
# = \underbrace{\mathbb E\,k(X, X')}_{\text{repulsion}}
# - \underbrace{2\,\mathbb E\,k(X, Y)}_{\text{attraction}}
# + \underbrace{\mathbb E\,k(Y, Y')}_{\text{constant}}
# = \mathbb E_\omega\, |\psi_P(\omega) - \psi_Q(\omega)|^2 ,$$
#
# where $X, X' \sim P$ and $Y, Y' \sim Q$ are independent,
# $\psi_P(\omega) = \mathbb E\,e^{i\omega^\top X}$ is the characteristic function, and $\omega$
# follows the kernel's [spectral distribution](01_kernels_and_priors.ipynb).
#
# **Derivation.** A function in the RKHS is linear in the features:
# $f(x) = \langle f, k(x, \cdot)\rangle$. The difference between the means is therefore
# $\langle f, w\rangle$, where
#
# $$w(\cdot) = \mathbb E\,k(X, \cdot) - \mathbb E\,k(Y, \cdot)$$
#
# is called the *witness*. By Cauchy-Schwarz the best $f$ is $w/\|w\|$, and
# $\mathrm{MMD}^2 = \langle w, w \rangle$. Multiplying out, with
# $\langle k(x,\cdot), k(y,\cdot)\rangle = k(x,y)$, gives the three pair terms. Now write each
# $k(x,y)$ as $\mathbb E_\omega\, e^{i\omega^\top x} e^{-i\omega^\top y}$. The terms become
# $|\psi_P|^2 - 2\,\mathrm{Re}\,\psi_P\overline{\psi_Q} + |\psi_Q|^2$, a square. Both of our
# spectral distributions cover every frequency, so the MMD is zero only if $\psi_P = \psi_Q$, that
# is, only if $P = Q$.
#
# **Check.** On the line, let $P$ be a batch of two clusters. The library sums over pairs. We
# integrate the witness against $P - Q$, and the characteristic functions over frequencies.

# %%
x = sigma * (0.25 * torch.randn(n) + torch.where(torch.arange(n) % 3 == 0, -2.2, 1.3))
library_value = kj.MMD(kernel=kernel, prior=prior)(x[:, None])

grid = torch.linspace(-9, 9, 901) * sigma
q = torch.softmax(-(grid**2) / (2 * sigma**2), 0)  # the prior as masses on a grid


def smooth_batch(t):
    """Return the mean of k(t, x) over the batch x, for each entry of t."""
    return torch.exp(-gamma * (t[:, None] - x) ** 2).mean(1)


def smooth_prior(t):
    """Return the mean of k(t, Y) over the prior, for each entry of t."""
    return torch.exp(-gamma * (t[:, None] - grid) ** 2) @ q


def compute_witness(t):
    return smooth_batch(t) - smooth_prior(t)


agree("MMD² by the witness", library_value, compute_witness(x).mean() - compute_witness(grid) @ q)

omega = torch.linspace(-9, 9, 901) * (2 * gamma) ** 0.5
rho = torch.softmax(-(omega**2) / (4 * gamma), 0)  # the spectral distribution, likewise
psi_batch = torch.exp(1j * omega[:, None] * x).mean(1)
psi_prior = torch.exp(-(sigma**2) * omega**2 / 2)
agree("MMD² by frequencies", library_value, (psi_batch - psi_prior).abs().square() @ rho)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 2.9))
left.plot(grid, smooth_batch(grid), label="smoothed batch")
left.plot(grid, smooth_prior(grid), label="smoothed prior")
left.fill_between(grid, compute_witness(grid), color="C2", alpha=0.5, lw=0, label="witness")
left.plot(x, torch.full_like(x, -0.5), "|", color="C0")
left.set(xlabel="$x$", xlim=(-5 * sigma, 5 * sigma), title="In space")
left.set(ylim=(-0.55, 1.1))
left.legend(loc="upper left")
right.plot(omega, psi_batch.real, label="batch, real part")
right.plot(omega, psi_batch.imag, ":", color="C0", label="batch, imaginary part")
right.plot(omega, psi_prior, color="C1", label="prior")
right.fill_between(omega, rho / rho.max(), color="0.9", lw=0, label="spectral distribution")
right.set(xlabel=r"$\omega$", xlim=(0, omega[-1] * 0.6), title="In frequency")
right.set(ylim=(-1.1, 1.7), yticks=[-1, 0, 1])
right.legend(loc="upper center", ncols=2, columnspacing=1)
plt.show()

# %% [markdown]
# **Figure 2.1.** Left: the witness is positive where the batch (ticks) has too much mass and
# negative where it has too little. Right: the same mismatch between characteristic functions. It
# counts only where the spectral distribution has weight.
#
# **Takeaway.** Minimising the MMD moves each point along the negative gradient of the witness. The
# first term pushes embeddings apart, which prevents collapse. The second attracts them to the
# prior.

# %% [markdown]
# ## The prior can be integrated exactly
#
# A two-sample MMD would sample points from $Q$, and add their noise to the loss. We know $Q$, so we
# can do better.
#
# **Claim.** For the Gaussian kernel and a prior $Y = \sqrt v\,\xi$, with $D = 1 + 2\gamma v$,
#
# $$m(x) = \mathbb E\,k(x, Y) = \mathbb E_v\, D^{-d/2} e^{-\gamma\|x\|^2/D},
# \qquad C = \mathbb E\,k(Y, Y') = \mathbb E_{v, v'} \big(1 + 2\gamma(v + v')\big)^{-d/2}.$$
#
# For the IMQ kernel, put $\gamma g$ for $\gamma$ and average over $g \sim \mathrm{Gamma}(\beta)$
# as well.
#
# **Derivation.** Given $v$, coordinate $j$ of $x - Y$ is $N(x_j, v)$. Apply the
# [Gaussian integral (G)](01_kernels_and_priors.ipynb#The-bandwidth-must-follow-the-dimension) to
# each coordinate and multiply. For $C$, each coordinate of $Y - Y'$ is $N(0, v + v')$.
#
# For the Gaussian prior $v = \sigma^2$ is fixed, and the whole loss takes four lines. We now work
# in $d$ dimensions, where the bandwidth must shrink like $1/d$. The code calls it `gamma_d`.

# %%
gamma_d = 3 * gamma / d
kernel_d = kj.GaussianKernel(gamma_d)


def compute_gaussian_mmd(z):
    """Return the V-statistic of z, of shape (n, d), for the Gaussian kernel and prior."""
    denominator = 1 + 2 * gamma_d * sigma**2
    repulsion = torch.exp(-gamma_d * (z[:, None] - z).square().sum(-1)).mean()
    attraction = (
        denominator ** (-d / 2) * torch.exp(-gamma_d * z.square().sum(1) / denominator).mean()
    )
    return repulsion - 2 * attraction + (1 + 4 * gamma_d * sigma**2) ** (-d / 2)


z = sigma * (0.5 + 0.6 * torch.randn(n, d))
mmd = kj.MMD(kernel=kernel_d, prior=prior)
agree("four lines against the library", mmd(z), compute_gaussian_mmd(z))
agree("the gradient of the MMD", jacobian(mmd, z), jacobian(compute_gaussian_mmd, z), rtol=1e-7)

# %% [markdown]
# **Check.** For every kernel and prior, compare the library with the two-sample estimate that it
# replaces. The prior's points come from SciPy and NumPy, not from the library.


# %%
def sample_gaussian_mixture(variance):
    """Return `draws` samples of N(0, variance I); `variance` is a scalar or one for each sample."""
    return torch.from_numpy(np.sqrt(variance) * rng.standard_normal((draws, d)))


variance_shape = (draws, 1)
laplace_sigma = 2 * sigma / (d + 1) ** 0.5  # so that this distribution does not widen with d
student = stats.multivariate_t(shape=sigma**2 * np.eye(d), df=5, seed=rng)
priors = {
    "Gaussian": (prior, lambda: sample_gaussian_mixture(sigma**2)),
    "Laplace": (
        kj.LaplacePrior(laplace_sigma),
        lambda: sample_gaussian_mixture(
            rng.gamma((d + 1) / 2, 2 * laplace_sigma**2, variance_shape)
        ),
    ),
    "Laplace mixture": (
        kj.LaplaceMixturePrior(sigma),
        lambda: sample_gaussian_mixture(rng.exponential(2 * sigma**2, variance_shape)),
    ),
    "Student-t": (
        kj.StudentTPrior(sigma, 5),
        lambda: torch.from_numpy(student.rvs(draws)).reshape(draws, d),
    ),
}
kernels = {
    "Gaussian": (kernel_d, lambda u: torch.exp(-gamma_d * u)),
    "IMQ": (kj.IMQKernel(gamma_d, beta=0.5), lambda u: (1 + gamma_d * u).rsqrt()),
}
estimates = {}
for prior_name, (tested_prior, sample_prior) in priors.items():
    y, y_other = sample_prior(), sample_prior()
    for kernel_name, (tested_kernel, profile) in kernels.items():
        two_sample = (  # one value for each pair of samples from the prior
            profile(torch.cdist(z, z).square()).mean()
            - 2 * profile(torch.cdist(y, z).square()).mean(1)
            + profile((y - y_other).square().sum(1))
        )
        closed_form = kj.MMD(kernel=tested_kernel, prior=tested_prior)(z)
        matches_mean(f"{kernel_name} kernel, {prior_name} prior", closed_form, two_sample)
        estimates[kernel_name, prior_name] = two_sample / closed_form

# %% tags=["hide-input"]
fig, ax = plt.subplots()
pair_counts = torch.arange(1, draws + 1)
plotted_indices = np.unique(np.geomspace(10, draws, 200).astype(int)) - 1
for name in priors:
    ax.semilogx(
        pair_counts[plotted_indices],
        (estimates["Gaussian", name].cumsum(0) / pair_counts)[plotted_indices],
        label=name,
    )
ax.axhline(1, color="k", ls="--", lw=0.8)
ax.set(xlabel="pairs sampled from the prior", ylabel="two-sample estimate / closed form")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 2.2.** The two-sample estimate needs thousands of samples to reach the value that the
# closed form gives at once (Gaussian kernel).
#
# **Takeaway.** The prior costs one function of $\|z_i\|$ for each sample, and a constant. Only the
# repulsion is quadratic in $n$.

# %% [markdown]
# ## Epps-Pulley is an MMD
#
# LeJEPA tests a one-dimensional sample $t_1, \dots, t_n$ for normality with the statistic of Epps
# and Pulley, a weighted distance between characteristic functions:
#
# $$\mathrm{EP} = n \int \Big|\frac1n \sum_j e^{i\omega t_j} - e^{-\sigma^2\omega^2/2}\Big|^2\,
# e^{-\omega^2/2}\, d\omega .$$
#
# **Claim.** $\mathrm{EP} = n\sqrt{2\pi}\;\mathrm{MMD}^2$ between the sample and $N(0, \sigma^2)$,
# for the Gaussian kernel with $\gamma = 1/2$.
#
# **Derivation.** This is the frequency form of the MMD. The weight $e^{-\omega^2/2}$ is
# $\sqrt{2\pi}$ times the density of $N(0, 1)$, which is the spectral distribution $N(0, 2\gamma)$
# at $\gamma = 1/2$. A weight of another width is another $\gamma$.
#
# **Check.** Adaptive quadrature of the definition, for three samples.


# %%
def compute_integrand(frequency, t):
    """Return the Epps-Pulley integrand of the sample t at one frequency."""
    difference = np.exp(1j * frequency * t).mean() - np.exp(-(sigma**2) * frequency**2 / 2)
    return len(t) * abs(difference) ** 2 * np.exp(-(frequency**2) / 2)


samples = {
    "Gaussian": sigma * rng.standard_normal(200),
    "skewed": sigma * (rng.exponential(size=200) - 1),
    "two clusters": sigma * (0.3 * rng.standard_normal(200) + 0.95 * (-1) ** np.arange(200)),
}
epps_pulley_mmd = kj.MMD(kernel=kj.GaussianKernel(0.5), prior=prior)
for name, t in samples.items():
    epps_pulley, _ = integrate.quad(compute_integrand, -10, 10, args=(t,), limit=200)
    from_mmd = len(t) * np.sqrt(2 * np.pi) * epps_pulley_mmd(torch.from_numpy(t)[:, None])
    agree(f"Epps-Pulley, {name}", from_mmd, epps_pulley, rtol=1e-7)

# %% tags=["hide-input"]
fig, ax = plt.subplots()
frequencies = np.linspace(0, 4.5, 200)
for name, t in samples.items():
    integrand_values = [compute_integrand(frequency, t) for frequency in frequencies]
    ax.plot(frequencies, integrand_values, label=name)
    ax.fill_between(frequencies, integrand_values, alpha=0.15)
ax.set(xlabel=r"frequency $\omega$", ylabel="Epps-Pulley integrand")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 2.3.** The statistic is twice the shaded area. All three samples come from distributions
# of about the same mean and variance, so they agree at low frequencies. They differ further out.
#
# **Takeaway.** LeJEPA's statistic is one point in a family: Gaussian kernel, Gaussian prior,
# $\gamma = 1/2$. Seeing it as an MMD is what lets the paper change each of these.

# %% [markdown]
# ## U against V
#
# Gather the three terms into one function of a pair,
#
# $$h(x, y) = k(x, y) - m(x) - m(y) + C, \qquad \mathrm{MMD}^2 = \mathbb E\,h(X, X').$$
#
# A batch offers two averages. The **V-statistic** takes all $n^2$ pairs. It is the exact MMD of
# the batch, as computed so far, and is never negative. The **U-statistic** takes the $n(n-1)$
# pairs with $i \ne j$.
#
# **Claim.** For independent samples, $U$ is unbiased, and
#
# $$\mathbb E\,V = \mathrm{MMD}^2 + \frac{\mathbb E\,h(X, X) - \mathrm{MMD}^2}{n}.$$
#
# When $P = Q$ this is $\mathbb E\,V = (1 - C)/n$.
#
# **Derivation.** Each pair with $i \ne j$ is a pair of independent samples, with mean
# $\mathrm{MMD}^2$. The other $n$ pairs, a fraction $1/n$ of all, compare a point with itself and
# have mean $\mathbb E\,h(X, X) = 1 - 2\,\mathbb E\,m(X) + C$. Under the prior,
# $\mathbb E\,m(Y) = C$.
#
# **Check.** Under the prior for several $n$, and for data that is too wide,
# $P = N(0, s^2 I)$, where (G) gives every term.

# %%
u_statistic = kj.MMD(kernel=kernel_d, prior=prior, estimator="u")
v_statistic = kj.MMD(kernel=kernel_d, prior=prior, estimator="v")


def compute_mean_kernel(variance):
    """Return E k(X, Y) when each coordinate of X - Y is N(0, variance)."""
    return (1 + 2 * gamma_d * variance) ** (-d / 2)


constant = compute_mean_kernel(2 * sigma**2)
batch_sizes = np.array([2, 4, 8, 16, 32, 64])
u_values, v_values = (  # `values` gives one number for each batch; here 2000 of each size
    torch.stack(
        [loss.values(sigma * torch.randn(2000, batch_size, d)) for batch_size in batch_sizes], dim=1
    )
    for loss in (u_statistic, v_statistic)
)
matches_mean("under the prior, E U = 0", 0, u_values)
matches_mean("under the prior, E V = (1 - C)/n", (1 - constant) / batch_sizes, v_values)
agree("the library's sampling_floor", v_statistic.sampling_floor(n, d), (1 - constant) / n)

s = 1.5 * sigma
population_mmd = compute_mean_kernel(2 * s**2) - 2 * compute_mean_kernel(s**2 + sigma**2) + constant
mean_diagonal = 1 - 2 * compute_mean_kernel(s**2 + sigma**2) + constant
wide_batches = s * torch.randn(2000, n, d)
matches_mean("wide data, E U", population_mmd, u_statistic.values(wide_batches))
expected_v = population_mmd + (mean_diagonal - population_mmd) / n
matches_mean("wide data, E V", expected_v, v_statistic.values(wide_batches))

holds("V is never negative", v_values > 0)
holds("U is negative for more than a third of the batches", (u_values < 0).double().mean() > 1 / 3)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8))
u_plotted, v_plotted = u_values[:, -1].numpy(), v_values[:, -1].numpy()
bins = np.linspace(u_plotted.min(), np.quantile(v_plotted, 0.998), 45)
left.hist(v_plotted, bins, alpha=0.7, lw=0, label="V")
left.hist(u_plotted, bins, alpha=0.7, lw=0, label="U")
left.axvline(0, color="k", lw=0.8)
left.locator_params(axis="x", nbins=5)
left.set(
    xlabel="estimate", ylabel="batches", title=f"$n = {batch_sizes[-1]}$, sampled from the prior"
)
left.legend()
right.plot(1 / batch_sizes, v_values.mean(0), "o", label="mean of V")
right.plot(1 / batch_sizes, u_values.mean(0), "s", label="mean of U")
right.plot([0, 0.5], [0, (1 - constant) / 2], "k--", lw=0.8, label="$(1 - C)/n$")
right.set(xlabel="$1/n$", title="The bias")
right.legend()
plt.show()

# %% [markdown]
# **Figure 2.4.** The true discrepancy is zero here. $U$ scatters around it; $V$ sits a distance
# $(1-C)/n$ above.
#
# **Takeaway.** A loss that stalls near $(1 - C)/n$ is as small as that of a true sample of the
# prior. For Epps-Pulley at $\sigma = 1$ this level is $\sqrt{2\pi}(1 - 1/\sqrt3) \approx 1.06$,
# not 0. Use $U$ to *measure* a discrepancy. To *minimise* one, the library defaults to $V$, for a
# reason that shows only with the Stein discrepancy:
# [its U-statistic has no lower bound](07_flows.ipynb#The-U-statistic-can-run-away).

# %% [markdown]
# ## Two samples
#
# This section and the next two go beyond the paper. If $Q$ can only be sampled, all three terms come
# from data: $x_1, \dots, x_n$ from $P$, and $y_1, \dots, y_m$ from $Q$. That is `kj.TwoSampleMMD`.
#
# **Claim.** This is unbiased for $\mathrm{MMD}^2$:
#
# $$U = \frac{\sum_{i \ne j} k(x_i, x_j)}{n(n-1)} - \frac{2 \sum_{i, j} k(x_i, y_j)}{nm}
# + \frac{\sum_{i \ne j} k(y_i, y_j)}{m(m-1)} .$$
#
# $V$ includes the pairs $i = j$, and divides by $n^2$ and $m^2$. Each sample adds its own bias:
#
# $$\mathbb E\,V = \mathrm{MMD}^2 + \frac{\varphi(0) - \mathbb E\,k(X, X')}{n}
# + \frac{\varphi(0) - \mathbb E\,k(Y, Y')}{m}.$$
#
# **Derivation.** Every term of $U$ pairs two independent points. The middle sum has no diagonal to
# exclude. In $V$, a fraction $1/n$ of the first sum and $1/m$ of the last are $\varphi(0)$ instead.
#
# **Check.** The formula of $U$, with both gradients. Then the two means, for the wide data above
# against samples of the prior.


# %%
def compute_two_sample_u(x, y):
    """Return the U-statistic of x (n, d) and y (m, d), for the Gaussian kernel."""
    within = sum(torch.exp(-gamma_d * torch.pdist(t).square()).mean() for t in (x, y))
    return within - 2 * torch.exp(-gamma_d * (x[:, None] - y).square().sum(-1)).mean()


two_sample_u, two_sample_v = (kj.TwoSampleMMD(kernel=kernel_d, estimator=name) for name in "uv")
m = 7
x, y = s * torch.randn(n, d), sigma * torch.randn(m, d)
agree("the two-sample U-statistic", two_sample_u(x, y), compute_two_sample_u(x, y))
actual, expected = (torch.cat(jacobian(f, (x, y))) for f in (two_sample_u, compute_two_sample_u))
agree("its gradients in x and y", actual, expected, rtol=1e-7)

x_batches, y_batches = wide_batches[:1000], sigma * torch.randn(1000, m, d)
bias = (1 - compute_mean_kernel(2 * s**2)) / n + (1 - constant) / m
matches_mean("two samples, E U", population_mmd, two_sample_u.values(x_batches, y_batches))
matches_mean("two samples, E V", population_mmd + bias, two_sample_v.values(x_batches, y_batches))

# %% [markdown]
# **Takeaway.** Any distribution that can be sampled can be a prior. The bias from $y$ does not depend
# on $x$, so it does not change the gradient in $x$. The price is the noise of Figure 2.2.

# %% [markdown]
# ## The energy distance
#
# **Claim.** With the [energy kernel](01_kernels_and_priors.ipynb#The-energy-kernel-has-no-bandwidth),
#
# $$\mathrm{MMD}^2 = 2\,\mathbb E\|X - Y\| - \mathbb E\|X - X'\| - \mathbb E\|Y - Y'\| .$$
#
# On the line this is $2\int (F - G)^2\,dt$, for the distribution functions $F$ of $P$ and $G$ of $Q$.
#
# **Derivation.** Put $k = -\|x - y\|$ in the three terms. On the line, $|x - y|$ is the length of the
# set of thresholds $t$ that separate $x$ from $y$. So
# $\mathbb E|X - Y| = \int F(1 - G) + G(1 - F)\,dt$. The other two means are $\int 2F(1-F)\,dt$ and
# $\int 2G(1-G)\,dt$, and the sum is a square.
#
# **Check.** SciPy computes the square root of this distance from the distribution functions. In $d$
# dimensions, compare the library's closed form for the Gaussian prior with samples of the prior.

# %%
energy = kj.EnergyKernel()
agree(
    "energy distance on the line",
    kj.TwoSampleMMD(kernel=energy)(x[:, :1], y[:, :1]),
    stats.energy_distance(x[:, 0].numpy(), y[:, 0].numpy()) ** 2,
    rtol=1e-6,
)
y_first, y_second = sigma * torch.randn(2, draws, d)
energy_samples = (
    2 * torch.cdist(y_first, x).mean(1)
    - torch.cdist(x, x).mean()
    - (y_first - y_second).norm(dim=1)
)
matches_mean("energy distance to the prior", kj.MMD(kernel=energy, prior=prior)(x), energy_samples)

# %% [markdown]
# **Takeaway.** The gradient of a distance is a unit vector. So the attraction does not decay far from
# the prior, as it does with a bounded kernel.

# %% [markdown]
# ## The gradient in the bandwidth
#
# $\gamma$ may be a tensor that requires a gradient.
#
# **Claim.** For two samples, and any kernel whose profile depends only on $\gamma u$,
#
# $$\frac{\partial\,\mathrm{MMD}^2}{\partial\gamma} = \frac{1}{2\gamma}
# \Big(\sum_i x_i^\top \nabla_{x_i} + \sum_j y_j^\top \nabla_{y_j}\Big)\,\mathrm{MMD}^2 .$$
#
# **Derivation.** Scaling all points by $t$ multiplies every $u$ by $t^2$, so it is the same as
# replacing $\gamma$ with $t^2\gamma$. Differentiate both at $t = 1$. If the prior is integrated
# exactly, its scale takes the role of the $y_j$, with the term $\sigma\,\partial/\partial\sigma$.
#
# **Check.** The library's gradient in $\gamma$ against the formula: for two samples, and for the
# prior, with a finite difference in $\sigma$.


# %%
def compute_prior_mmd(kernel, scale=sigma, batch=x):
    return kj.MMD(kernel=kernel, prior=kj.GaussianPrior(scale))(batch)


bandwidth = torch.tensor(gamma_d, requires_grad=True)
for kernel_class in (kj.GaussianKernel, kj.IMQKernel, kj.MaternKernel):
    name, learned, fixed = kernel_class.__name__, kernel_class(bandwidth), kernel_class(gamma_d)
    (slope,) = torch.autograd.grad(kj.TwoSampleMMD(kernel=learned)(x, y), bandwidth)
    point_gradients = torch.cat(jacobian(kj.TwoSampleMMD(kernel=fixed), (x, y)))
    expected = (torch.cat([x, y]) * point_gradients).sum() / (2 * gamma_d)
    agree(f"{name}, two samples", slope, expected, rtol=1e-5, atol=1e-9)

    (slope,) = torch.autograd.grad(compute_prior_mmd(learned), bandwidth)
    batch_term = (x * jacobian(partial(compute_prior_mmd, fixed, sigma), x)).sum()
    above, below = (compute_prior_mmd(fixed, sigma * factor) for factor in (1.0001, 0.9999))
    expected = (batch_term + (above - below) / 0.0002) / (2 * gamma_d)
    agree(f"{name}, the prior", slope, expected, rtol=1e-4, atol=1e-9)
holds(
    "the MMD vanishes with gamma",
    compute_prior_mmd(kj.GaussianKernel(1e-5 * gamma_d)) < 0.01 * compute_prior_mmd(kernel_d),
)

# %% [markdown]
# **Takeaway.** Do not *minimise* a discrepancy over $\gamma$: as $\gamma \to 0$ the kernel becomes
# constant, and any batch has an MMD of zero. Maximise it, to find the scale at which two
# distributions differ most.
#
# Next: [the kernel Stein discrepancy](03_ksd.ipynb).
