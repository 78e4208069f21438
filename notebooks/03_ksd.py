# %% [markdown]
# # Kernel Stein discrepancy
#
# *Paper: Section 3.3, Appendix D.*
#
# The [MMD](02_mmd.ipynb) compares means under $P$ with means under $Q$, so each new prior brings
# new integrals. Stein's idea avoids them: use only test functions whose mean under $Q$ is *known to
# be zero*. To build such functions takes nothing but the score $s = \nabla \log q$. The result is
# the kernel Stein discrepancy (KSD). With the IMQ kernel, it has the best accuracy in the paper's
# Table 1.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
gamma = 0.7  # inverse squared length scale of the kernels; in d dimensions, times 3 / d
beta = 0.5  # tail exponent of the IMQ kernel
sigma = 0.8  # scale of the priors
nu = 5.0  # degrees of freedom of the Student-t prior
d = 3  # dimension, where it is not 1 or 2
draws = 100_000  # number of samples in each Monte Carlo check
seed = 0

# %%
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch.autograd.functional import jacobian
from torch.func import grad, jacrev, vmap

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(),
    gamma=(0.02, 2.0),
    beta=(0.3, 2.0),
    sigma=(0.5, 1.5),
    nu=(3.0, 30.0),
    d=(2, 128),
    draws=(50_000, 200_000),
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)
rng = np.random.default_rng(seed)


# Each library object is paired with its definition, which the checks use as the reference.
def build_kernels(g):
    """Return the Gaussian and IMQ kernels of bandwidth g, as (library object, function k)."""
    return {
        "Gaussian": (kj.GaussianKernel(g), lambda x, y: torch.exp(-g * (x - y) @ (x - y))),
        "IMQ": (kj.IMQKernel(g, beta=beta), lambda x, y: (1 + g * (x - y) @ (x - y)) ** -beta),
    }


gamma_d = 3 * gamma / d  # a bandwidth must shrink like 1 / d, as the first notebook shows
kernels, kernels_d = build_kernels(gamma), build_kernels(gamma_d)
priors = {
    "Gaussian": (kj.GaussianPrior(sigma), lambda x: -x @ x / (2 * sigma**2)),
    "Laplace": (kj.LaplacePrior(sigma), lambda x: -x.norm() / sigma),
    "Student-t": (
        kj.StudentTPrior(sigma, nu),
        lambda x: -(nu + len(x)) / 2 * torch.log1p(x @ x / (nu * sigma**2)),
    ),
}
gaussian_kernel, gaussian_prior = kernels["Gaussian"][0], priors["Gaussian"][0]

# %% [markdown]
# ## The Stein identity
#
# **Claim.** For any smooth, bounded function $f$ with a bounded gradient,
#
# $$\mathbb E_Q\big[s(Y) f(Y) + \nabla f(Y)\big] = 0 .$$
#
# Under another distribution $P$ with a smooth density and the score $s_P$, the same mean is
# $\mathbb E_P[(s - s_P)(X)\, f(X)]$.
#
# **Derivation.** Since $q\,s = \nabla q$, the mean under $Q$ is
# $\int (f\,\nabla q + q\,\nabla f) = \int \nabla(q f)$. The integral of a derivative is its
# boundary value, and $qf$ vanishes at infinity. The same holds for $P$ with its own score, so
# $\mathbb E_P \nabla f = -\mathbb E_P\, s_P f$, which gives the second statement.
#
# **Check.** Take the sinusoid $f(x) = \sin(\omega^\top x + 1)$. Under each prior the mean is zero.
# Under $N(0, 4\sigma^2 I)$, with the Gaussian prior's score, it must be the mean of
# $-\frac{3}{4\sigma^2} X f(X)$, which is $-3\cos(1)\,\omega\, e^{-2\sigma^2\|\omega\|^2}$.

# %%
omega = torch.full((d,), 0.5 / (sigma * d**0.5))


def apply_stein_operator(prior, x):
    """Return s(x) f(x) + grad f(x) for f(x) = sin(omega . x + 1), of x's shape (n, d)."""
    phase = (x @ omega + 1)[:, None]
    return prior.score(x) * phase.sin() + omega * phase.cos()


for name, (prior, _) in priors.items():
    matches_mean(f"{name} prior", 0, apply_stein_operator(prior, prior.sample(draws, d)))

expected = -3 * np.cos(1) * omega * torch.exp(-2 * sigma**2 * omega @ omega)
wide_samples = 2 * sigma * torch.randn(draws, d)
matches_mean("data twice too wide", expected, apply_stein_operator(gaussian_prior, wide_samples))

# %% [markdown]
# Now let $f$ be the kernel centred at $y$, and vary $y$. This gives a vector field, the *Stein
# witness*:
#
# $$w(y) = \mathbb E_P\big[s(X)\,k(X, y) + \nabla_X k(X, y)\big]
# = \mathbb E_P\big[(s - s_P)(X)\, k(X, y)\big].$$
#
# The first form can be computed from a batch. The second says what it means: the difference between
# the two scores, smoothed by the kernel. We measure that difference without ever estimating $s_P$.

# %% tags=["hide-input"]
ticks = torch.linspace(-3, 3, 15) * sigma
grid = torch.cartesian_prod(ticks, ticks)
noise = sigma * torch.randn(2000, 2)
planar_batches = {
    "From the prior": noise,
    "Too narrow": 0.4 * noise,
    "Shifted": noise + sigma * torch.tensor([1.0, 0.5]),
    "On a line": noise * torch.tensor([1.4, 0.05]),
}
fig, axes = plt.subplots(1, 4, figsize=(8.6, 2.35))
for ax, (name, x) in zip(axes, planar_batches.items(), strict=True):
    offset = x[:, None] - grid
    kernel_values = torch.exp(-gamma * offset.square().sum(-1, keepdim=True))
    witness = ((gaussian_prior.score(x)[:, None] - 2 * gamma * offset) * kernel_values).mean(0)
    ax.scatter(*x[:400].T, s=3, lw=0)
    ax.quiver(*grid.T, *witness.T, color="0.2", scale=4.5, width=0.006, minlength=0.5)
    limits = (-3.2 * sigma, 3.2 * sigma)
    ax.set(title=name, xlim=limits, ylim=limits, xticks=[], yticks=[], aspect=1)
plt.show()

# %% [markdown]
# **Figure 3.1.** The Stein witness for the Gaussian prior. It vanishes for a true sample.
# Otherwise it shows how the mass should move.
#
# **Takeaway.** The score of $Q$ turns any function into a test that $Q$ passes. It takes no
# samples of $Q$, no integral over $Q$ and no normalising constant.

# %% [markdown]
# ## The Stein kernel
#
# The squared KSD is the squared RKHS norm of the witness, summed over its $d$ components.
#
# **Claim.** $\mathrm{KSD}^2 = \mathbb E\,h(X, X')$ for independent $X, X' \sim P$, where
#
# $$h(x, y) = s(x)^\top s(y)\,k + s(x)^\top \nabla_y k + s(y)^\top \nabla_x k
# + \operatorname{tr} \nabla_x \nabla_y^\top k .$$
#
# For a kernel $k = \varphi(u)$ with $u = \|x-y\|^2$, this is
#
# $$h = s(x)^\top s(y)\,\varphi - 2\varphi'\,\big[(s(x) - s(y))^\top (x - y) + d\big]
# - 4u\,\varphi'' .$$
#
# **Derivation.** The witness is the mean of the feature
# $\xi_x = s(x)\,k(x,\cdot) + \nabla_x k(x, \cdot)$, so its squared norm is
# $\mathbb E\langle \xi_X, \xi_{X'}\rangle$. An inner product with $k(x,\cdot)$ evaluates a
# function at $x$, and one with $\nabla_x k(x,\cdot)$ differentiates it there. Two terms times two
# terms give the four of $h$. For a profile, the chain rule gives
# $\nabla_x k = 2\varphi'\,(x-y) = -\nabla_y k$, and once more,
#
# $$\nabla_x\nabla_y^\top k = -2\varphi' I - 4\varphi''(x-y)(x-y)^\top,$$
#
# whose trace is $-2d\varphi' - 4u\varphi''$.
#
# With a score $s(x) = -c_x x$, all of this depends on the batch only through its Gram matrix
# $G = x^\top y$, so it costs one matrix product. For the Gaussian kernel and prior,
#
# $$h = e^{-\gamma u}\Big[\frac{x^\top y}{\sigma^4} + 2\gamma d
# - \Big(\frac{2\gamma}{\sigma^2} + 4\gamma^2\Big) u\Big]. \qquad \text{(S)}$$
#
# **Check.** We transcribe the *first* formula and leave every derivative to autograd. The
# U-statistic of a batch of two samples is $h(x, y)$ itself, which lets us read the library's Stein
# kernel pair by pair.


# %%
def build_stein_kernel(k, log_q):
    """Return h(x, y) for batches of pairs, with every derivative from autograd."""
    score = grad(log_q)

    def h(x, y):
        return (
            score(x) @ score(y) * k(x, y)
            + score(x) @ grad(k, argnums=1)(x, y)
            + score(y) @ grad(k, argnums=0)(x, y)
            + jacrev(grad(k, argnums=0), argnums=1)(x, y).trace()
        )

    return vmap(h)


def evaluate_library_pairs(kernel, prior, x, y):
    """Return the library's h(x, y) for each pair; x and y have shape (pairs, d)."""
    return kj.KSD(kernel=kernel, prior=prior, estimator="u").values(torch.stack([x, y], dim=1))


def compute_gradient(h, x, y):
    """Return the gradient of h(x, y) in x, for each pair."""
    return jacobian(lambda x: h(x, y).sum(), x)


x, y = sigma * torch.randn(2, 20, d)
for kernel_name, (kernel, k) in kernels_d.items():
    for prior_name, (prior, log_q) in priors.items():
        h, library_h = build_stein_kernel(k, log_q), partial(evaluate_library_pairs, kernel, prior)
        claim = f"{kernel_name} kernel, {prior_name} prior"
        agree(claim, library_h(x, y), h(x, y))
        agree(
            f"{claim}, gradient",
            compute_gradient(library_h, x, y),
            compute_gradient(h, x, y),
            rtol=1e-6,
        )

u = (x - y).square().sum(1)
u_coefficient = 2 * gamma_d / sigma**2 + 4 * gamma_d**2
formula_values = torch.exp(-gamma_d * u) * (
    (x * y).sum(1) / sigma**4 + 2 * gamma_d * d - u_coefficient * u
)
agree(
    "formula (S)",
    evaluate_library_pairs(kernels_d["Gaussian"][0], gaussian_prior, x, y),
    formula_values,
)

# %% [markdown]
# Nothing here needs the prior to be isotropic. Any log density will do, such as this
# unnormalised mixture of two Gaussians.

# %%
centres = torch.stack([torch.ones(d), -torch.ones(d)])


def compute_mixture_log_density(x):
    return torch.logsumexp(-(x[..., None, :] - centres).square().sum(-1) / (2 * sigma**2), -1)


custom_prior = kj.CustomPrior(log_density=compute_mixture_log_density)
for name, (kernel, k) in kernels_d.items():
    autograd_values = build_stein_kernel(k, compute_mixture_log_density)(x, y)
    agree(
        f"{name} kernel, mixture prior",
        evaluate_library_pairs(kernel, custom_prior, x, y),
        autograd_values,
    )

# %% tags=["hide-input"]
ticks = torch.linspace(-4, 4, 80) * sigma
pairs = torch.cartesian_prod(ticks, ticks)
fig, axes = plt.subplots(2, 3, figsize=(7, 4.3), sharex=True, sharey=True)
levels = np.linspace(-5.25, 5.25, 22) / sigma**2
for axes_row, (kernel_name, (_, k)) in zip(axes, kernels.items(), strict=True):
    for ax, (prior_name, (_, log_q)) in zip(axes_row, priors.items(), strict=True):
        h = build_stein_kernel(k, log_q)(pairs[:, :1], pairs[:, 1:]).reshape(80, 80)
        contours = ax.contourf(ticks, ticks, h, levels, cmap="RdBu_r", extend="both")
        ax.set(
            title=f"{prior_name} prior", xlabel="$x$", ylabel=f"{kernel_name} kernel\n$y$", aspect=1
        )
        ax.label_outer()
plt.setp([ax.title for ax in axes[1]], text="")
fig.colorbar(
    contours,
    ax=axes,
    label="$h(x, y)$",
    shrink=0.8,
    ticks=levels[-1] * np.array([-1, 0, 1]),
    format="%.0f",
)
plt.show()

# %% [markdown]
# **Figure 3.2.** Stein kernels on the line. Red pairs raise the loss and blue pairs lower it.
# The red diagonal is the repulsion. With the Gaussian prior, close pairs cost more the further out
# they are. The discontinuities for the Laplace prior are the jump in its score.
#
# **Takeaway.** The KSD has no separate attraction term: the prior is inside the pair function. Note
# the blue corners of the lower left panel, where points far out on *opposite* sides lower the loss
# without limit. [That will matter](07_flows.ipynb#The-U-statistic-can-run-away).

# %% [markdown]
# ## The bias of the V-statistic
#
# **Claim.** Under the prior, $\mathbb E\,U = 0$ and
#
# $$\mathbb E\,V = \frac{J - 2d\,\varphi'(0)}{n}, \qquad J = \mathbb E\,\|s(Y)\|^2 ,$$
#
# where $-\varphi'(0)$ is $\gamma$ for the Gaussian kernel and $\beta\gamma$ for IMQ.
#
# **Derivation.** By Stein's identity $\mathbb E\,\xi_Y = 0$, so pairs of different samples have
# mean zero. As [for the MMD](02_mmd.ipynb#U-against-V), the diagonal holds a fraction $1/n$ of the
# pairs, and there $u = 0$ leaves $h(x, x) = \|s(x)\|^2 - 2d\varphi'(0)$.
#
# The summary of the paper gives the $O(1/n)$ bias "for bounded kernels". The diagonal shows that
# more is needed: $\|s(X)\|^2$ must have a finite mean under the data's distribution.
#
# **Check.** With [the values of $J$](01_kernels_and_priors.ipynb#The-score-points-to-the-origin).

# %%
fisher_information = {
    "Gaussian": d / sigma**2,
    "Laplace": 1 / sigma**2,
    "Student-t": d * (nu + d) / ((nu + d + 2) * sigma**2),
}
batch_sizes, biases = np.array([4, 16, 64]), {}
for prior_name, (prior, _) in priors.items():
    batches = [prior.sample(1500, n, d) for n in batch_sizes]
    bandwidth = gamma_d * sigma**2 / prior.variance(d)  # a wider prior needs a wider kernel
    slopes = {"Gaussian": bandwidth, "IMQ": beta * bandwidth}
    for kernel_name, (kernel, _) in build_kernels(bandwidth).items():
        losses = [kj.KSD(kernel=kernel, prior=prior, estimator=estimator) for estimator in "uv"]
        u_values, v_values = (torch.stack([f.values(z) for z in batches], dim=1) for f in losses)
        constant = fisher_information[prior_name] + 2 * d * slopes[kernel_name]
        name = f"{kernel_name} kernel, {prior_name} prior"
        matches_mean(f"E U, {name}", 0, u_values)
        matches_mean(f"E V, {name}", constant / batch_sizes, v_values)
        biases[name] = constant, v_values.mean(0)

# %% tags=["hide-input"]
fig, ax = plt.subplots(figsize=(6.6, 2.9))
for index, (name, (constant, measured)) in enumerate(biases.items()):
    ax.loglog(batch_sizes, measured, "o", color=f"C{index}", label=name)
    ax.loglog(batch_sizes, constant / batch_sizes, color=f"C{index}", lw=0.8)
ax.set(xlabel="batch size $n$", ylabel="mean of V under the prior")
ax.set_xticks(batch_sizes, labels=batch_sizes)
ax.minorticks_off()
fig.legend(loc="outside right center")
plt.show()

# %% [markdown]
# **Figure 3.3.** Measured means (dots) and the formula (lines).
#
# **Takeaway.** For the Gaussian prior, $V$ exceeds $\frac{n-1}{n}U$ by a constant plus
# $\frac{1}{n\sigma^4}$ times the mean of $\|z_i\|^2$. So the bias is a small weight decay on the
# embeddings.

# %% [markdown]
# ## Two spectral forms
#
# **Claim.** With $\omega$ from the kernel's spectral distribution,
#
# $$\mathrm{KSD}^2 = \mathbb E_\omega \big\| \mathbb E_P\,(s(X) + i\omega)\,e^{i\omega^\top X}
# \big\|^2 ,$$
#
# and for the Gaussian prior, in terms of the characteristic function $\psi_P$ alone,
#
# $$\mathrm{KSD}^2 = \mathbb E_\omega \Big\| \omega\,\psi_P(\omega)
# + \frac{\nabla\psi_P(\omega)}{\sigma^2} \Big\|^2 .$$
#
# **Derivation.** The Stein kernel is the operator $s + \nabla$ applied to both arguments of $k$.
# Write $k(x,y) = \mathbb E_\omega\, e^{i\omega^\top x}\, \overline{e^{i\omega^\top y}}$. On a
# Fourier feature, $\nabla$ is multiplication by $i\omega$, so each factor gains $s + i\omega$.
# Averaging over independent $X$ and $X'$ gives a vector times its own conjugate. For the Gaussian
# prior, $s(X) = -X/\sigma^2$, and $\mathbb E\,X e^{i\omega^\top X} = -i\nabla\psi_P$. The vector is
# then $i(\omega\psi_P + \nabla\psi_P/\sigma^2)$.
#
# The second form is the residual of a differential equation,
# $\nabla\psi = -\sigma^2\omega\,\psi$. With $\psi(0) = 1$, its only solution is
# $e^{-\sigma^2\|\omega\|^2/2}$. That proves that this KSD is zero only at the prior.
#
# **Check.** In the plane, integrate over a grid of frequencies for the Gaussian kernel, and
# sample them for IMQ. In the second form, autograd supplies $\nabla\psi_P$.

# %%
z = sigma * (0.4 + 0.7 * torch.randn(12, 2))
ticks = torch.linspace(-8, 8, 81) * (2 * gamma) ** 0.5
frequencies = torch.cartesian_prod(ticks, ticks)
rho = torch.softmax(-frequencies.square().sum(1) / (4 * gamma), 0)
g = torch.from_numpy(rng.gamma(beta, size=(draws, 1)))
imq_frequencies = (2 * gamma * g).sqrt() * torch.randn(draws, 2)


def compute_first_form(log_q, omega):
    """Return the first form's integrand on the batch z, for omega of shape (frequencies, 2)."""
    fourier_features = torch.exp(1j * (omega @ z.T)) / len(z)  # (frequencies, n)
    score = vmap(grad(log_q))(z).to(fourier_features.dtype)
    return (
        (fourier_features @ score + 1j * omega * fourier_features.sum(1, keepdim=True))
        .abs()
        .square()
        .sum(1)
    )


for name, (prior, log_q) in priors.items():
    pairwise = kj.KSD(kernel=gaussian_kernel, prior=prior)(z)
    agree(
        f"first form, {name} prior",
        pairwise,
        compute_first_form(log_q, frequencies) @ rho,
        rtol=1e-7,
    )
    pairwise = kj.KSD(kernel=kernels["IMQ"][0], prior=prior)(z)
    matches_mean(
        f"first form, {name} prior, IMQ kernel",
        pairwise,
        compute_first_form(log_q, imq_frequencies),
    )


def compute_second_form(omega, batch):
    """Return the second form's integrand on `batch`, at one frequency omega."""

    def psi(omega):  # real and imaginary part
        return torch.stack([torch.cos(batch @ omega).mean(), torch.sin(batch @ omega).mean()])

    return (psi(omega)[:, None] * omega + jacrev(psi)(omega) / sigma**2).square().sum()


compute_residuals = vmap(compute_second_form, in_dims=(0, None))
pairwise = kj.KSD(kernel=gaussian_kernel, prior=gaussian_prior)(z)
agree("second form", pairwise, compute_residuals(frequencies, z) @ rho, rtol=1e-7)

# %% tags=["hide-input"]
ticks = torch.linspace(-3.5, 3.5, 41) * (2 * gamma) ** 0.5
frequencies = torch.cartesian_prod(ticks, ticks)
weight = torch.exp(-frequencies.square().sum(1) / (4 * gamma))
integrands = {
    name: compute_residuals(frequencies, x[:500]) * weight for name, x in planar_batches.items()
}
levels = np.linspace(0, max(integrand.max() for integrand in integrands.values()), 16)
fig, axes = plt.subplots(1, 4, figsize=(8.6, 2.4), sharey=True)
for ax, (name, integrand) in zip(axes, integrands.items(), strict=True):
    ax.contourf(ticks, ticks, integrand.reshape(41, 41).T, levels, cmap="Blues")
    ax.set(title=name, xlabel=r"$\omega_1$", aspect=1)
axes[0].set(ylabel=r"$\omega_2$")
plt.show()

# %% [markdown]
# **Figure 3.4.** The weighted residual for the batches of Figure 3.1, on one colour scale. A shift
# shows at frequency zero, a wrong scale on a ring, and a missing axis along that axis.
#
# **Takeaway.** In frequencies the KSD is again the square of a *mean over samples*. That is what
# the [finite-sliced and random-feature estimators](06_objective.ipynb) compute in time linear in
# $n$.

# %% [markdown]
# ## The KSD has a gradient far from the prior
#
# **Claim.** For the shifted prior $P = N(\mu, \sigma^2 I)$ and the Gaussian kernel, with
# $D = 1 + 4\gamma\sigma^2$ and $C = D^{-d/2}$,
#
# $$\mathrm{MMD}^2 = 2C\,\big(1 - e^{-\gamma\|\mu\|^2/D}\big), \qquad
# \mathrm{KSD}^2 = C\,\|\mu\|^2/\sigma^4 .$$
#
# **Derivation.** In the MMD, both outer terms equal $C$, and (G) gives the cross term. For the
# KSD, use the witness's second form:
#
# $$\mathrm{KSD}^2 = \mathbb E\,(s - s_P)(X)^\top (s - s_P)(X')\,k(X, X').$$
#
# The difference between the scores is the constant $-\mu/\sigma^2$.
#
# **Check.** The U-statistics of shifted samples.

# %%
shifts = torch.tensor([0.5, 1, 2, 4, 8, 16]) * sigma
denominator = 1 + 4 * gamma_d * sigma**2
formulas = {
    kj.MMD: lambda shift: (
        2 * denominator ** (-d / 2) * (1 - torch.exp(-gamma_d * shift**2 / denominator))
    ),
    kj.KSD: lambda shift: denominator ** (-d / 2) * shift**2 / sigma**4,
}
measured = {}
for family, formula in formulas.items():
    loss = family(kernel=kernels_d["Gaussian"][0], prior=gaussian_prior, estimator="u")
    batches = sigma * torch.randn(300, 1, 64, d)
    values = loss.values(batches + shifts[:, None, None] * torch.eye(d)[0])
    matches_mean(f"{family.__name__} of a shift", formula(shifts), values)
    measured[family] = values.mean(0)

# %% tags=["hide-input"]
fig, ax = plt.subplots()
shift_grid = torch.logspace(-0.5, 1.3, 100) * sigma
for index, (family, formula) in enumerate(formulas.items()):
    ax.loglog(shift_grid / sigma, formula(shift_grid), color=f"C{index}", label=family.__name__)
    ax.loglog(shifts / sigma, measured[family], "o", color=f"C{index}")
ax.set(xlabel=r"shift $\|\mu\|/\sigma$", ylabel="squared discrepancy")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 3.5.** Formulas (lines) and estimates (dots).
#
# **Takeaway.** Once the shift exceeds the kernel's length scale, the MMD's gradient vanishes. The
# KSD evaluates the score at the batch itself, wherever that is. Its failure modes lie elsewhere, in
# [batches that are collapsed or very wide](07_flows.ipynb).

# %% [markdown]
# ## Which kernels are smooth enough
#
# The Stein kernel differentiates $k$ once in each argument. That restricts the
# [Matérn kernels](01_kernels_and_priors.ipynb#Matern-kernels-tend-to-the-Gaussian-kernel), which the
# paper does not use. Here $\nu$ is their smoothness, and $r = 2\sqrt{\nu\gamma u}$.
#
# **Claim.** The diagonal $h(x, x) = \|s(x)\|^2 - 2d\,\varphi'(0)$ is finite only for $\nu > 1$, with
# $-\varphi'(0) = \gamma\nu/(\nu - 1)$.
#
# | $\nu$ | $-\varphi'$ | $u\,\varphi''$ | $h$ as $y \to x$ |
# |---|---|---|---|
# | 1/2 | $\gamma\,e^{-r}/r$ | $\gamma\,(1 + r)\,e^{-r}/2r$ | diverges like $2\gamma\,(d - 1)/r$ |
# | 3/2 | $3\gamma\,e^{-r}$ | $\frac32\gamma\,r\,e^{-r}$ | is finite, with a cusp |
# | 5/2 | $\frac53\gamma\,(1 + r)\,e^{-r}$ | $\frac56\gamma\,r^2 e^{-r}$ | is differentiable |
#
# The energy kernel has $-\varphi' = 1/2\sqrt u$, so it diverges like the first row.
#
# **Derivation.** A mixture $\varphi = \mathbb E\,e^{-\gamma g u}$ has
# $-\varphi'(0) = \gamma\,\mathbb E\,g$, and $g = \nu/G$ has a finite mean only for $\nu > 1$. For the
# table, apply $d/du = (2\nu\gamma/r)\,d/dr$ to the profiles. The trace term of $h$ is
# $-2d\varphi' - 4u\varphi''$. In the second row that is $6\gamma\,(d - r)\,e^{-r}$, which is linear
# in $r$ near zero.
#
# **Check.** The two smooth kernels against autograd, and their diagonal, also as the value at
# duplicate samples. Then the rate of divergence, and that the library rejects the other two.


# %%
def build_matern_function(smoothness):
    """Return the function k(x, y) of a Matérn kernel of bandwidth gamma_d."""

    def k(x, y):
        r = 2 * (smoothness * gamma_d) ** 0.5 * (x - y).norm()
        return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[smoothness] * torch.exp(-r)

    return k


def is_rejected(kernel):
    try:
        kj.KSD(kernel=kernel)(x)
    except ValueError:
        return True
    return False


x, y = sigma * torch.randn(2, 20, d)
log_q = priors["Gaussian"][1]
for smoothness in (1.5, 2.5):
    h = build_stein_kernel(build_matern_function(smoothness), log_q)
    kernel = kj.MaternKernel(gamma_d, nu=smoothness)
    library_h = partial(evaluate_library_pairs, kernel, gaussian_prior)
    agree(f"nu = {smoothness}", library_h(x, y), h(x, y))
    gradients = [compute_gradient(function, x, y) for function in (library_h, h)]
    agree(f"nu = {smoothness}, gradient", *gradients, rtol=1e-6)
    diagonal = x.square().sum(1) / sigma**4 + 2 * d * gamma_d * smoothness / (smoothness - 1)
    agree(f"nu = {smoothness}, diagonal", library_h(x, x), diagonal, rtol=1e-6)

r = 1e-6
nearby = x + r / (2 * gamma_d) ** 0.5 * torch.eye(d)[0]
divergent_values = build_stein_kernel(build_matern_function(0.5), log_q)(x, nearby)
agree(
    "nu = 0.5: r h tends to 2 gamma (d - 1)",
    r * divergent_values.mean(),
    2 * gamma_d * (d - 1),
    rtol=1e-2,
)
holds("the KSD rejects nu = 0.5", is_rejected(kj.MaternKernel(gamma_d, nu=0.5)))
holds("and the energy kernel", is_rejected(kj.EnergyKernel()))

# %% [markdown]
# **Takeaway.** A KSD needs $\nu \ge 3/2$. At $3/2$ its gradient is bounded, but jumps where two samples
# coincide. The MMD uses only the values of $k$, so it accepts all of these kernels.
#
# Next: [slicing the MMD](04_sliced_mmd.ipynb).
