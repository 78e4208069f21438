# %% [markdown]
# # The objective and its algorithms
#
# *Paper: Section 4.*
#
# The training objective adds two terms: *alignment*, which makes the embeddings of an image's
# augmented *views* agree, and a *discrepancy*, the distance from a batch of embeddings to a target
# distribution, the *prior*.
#
# So far we have only measured discrepancies. Now we train with them, and look at the estimators
# whose cost is linear in the batch size: the paper's finite-sliced algorithm, and random Fourier
# features. Each replaces an exact mean by a finite sum, and each such step leaves its own kind of
# error.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
gamma = 0.5  # inverse squared length scale of the kernel on each slice
sigma = 1.2  # scale of the priors
knots = 21  # Gauss-Hermite knots, as in the paper
d = 8  # dimension, where it is not varied
n = 64  # batch size
repeats = 24  # samples of the directions for each variance estimate
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import integrate, special, stats
from torch.nn.functional import normalize

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(),
    gamma=(0.25, 1.0),
    sigma=(0.8, 1.4),
    knots=(15, 64),
    d=(2, 128),
    n=(32, 128),
    repeats=(24, 48),
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)

kernel, prior = kj.GaussianKernel(gamma), kj.GaussianPrior(sigma)
laplace = kj.LaplaceMixturePrior(sigma)
families = {"MMD": kj.SlicedMMD, "KSD": kj.SlicedKSD}


def compute_value_and_gradient(loss, z):
    """Return loss(z) and its gradient in z."""
    z = z.clone().requires_grad_()
    value = loss(z)
    return value.detach(), torch.autograd.grad(value, z)[0]


# %% [markdown]
# ## Alignment plus a discrepancy
#
# Each of $n$ images is augmented $K$ times, and the encoder maps view $k$ of image $l$ to
# $z_l^k \in \mathbb R^d$. The paper's objective is
#
# $$\mathcal L = \operatorname*{mean}_{l,\; j \ne k}\, \|z_l^j - z_l^k\|^2
# + \lambda\,\Omega(Z; Q).$$
#
# The first term asks that views of one image agree. A constant encoder does that perfectly, so the
# discrepancy $\Omega$ asks that *different* images fill out the prior. The cheapest way to satisfy
# both is to encode what the views of an image have in common. Two conventions need care
# before a value of $\lambda$ means anything.
#
# **Claim.** (a) The paper's alignment is $2Kd/(K-1)$ times the library's, which follows LeJEPA:
# the squared distance to the image's mean view $\bar z_l$, averaged over views, images *and
# coordinates*.
#
# (b) $\Omega$ should be computed for each view and then averaged. If the views are
# pooled into one batch of $Kn$ samples, the U-statistic is no longer unbiased.
#
# **Derivation.** (a) Write $z^j - z^k = (z^j - \bar z) - (z^k - \bar z)$. The deviations sum to
# zero, so the cross terms vanish, and the sum over all pairs is $2K \sum_k \|z^k - \bar z\|^2$.
# Divide by the $K(K-1)$ pairs.
#
# (b) Views of one image are not independent. Once they are aligned, a fraction $(K-1)/(Kn-1)$ of
# the pooled pairs compares a point with its own copy. Under the prior such a pair has [the mean
# $1 - C$](02_mmd.ipynb#U-against-V) instead of 0.
#
# **Check.** Both, and the conversion from LeJEPA's loss
# $(1-\lambda)\,\text{alignment} + \lambda\,\mathrm{EP}$, in which
# [$\mathrm{EP} = n\sqrt{2\pi}\,V$](02_mmd.ipynb#Epps-Pulley-is-an-MMD).

# %%
view_count = 4
z = torch.randn(n, d) + 0.5 * torch.randn(view_count, n, d)
pairs = [
    (z[j] - z[k]).square().sum(1) for j in range(view_count) for k in range(view_count) if j != k
]
agree(
    "alignment", kj.alignment(z) * 2 * view_count * d / (view_count - 1), torch.stack(pairs).mean()
)

u_statistic = kj.SlicedMMD(kernel=kernel, prior=prior, estimator="u")
aligned = sigma * torch.randn(2000, 1, 16, d).expand(-1, view_count, -1, -1)  # batches of 16 images
per_view = u_statistic.values(aligned).mean(1).numpy()
pooled = u_statistic.values(aligned.flatten(1, 2)).numpy()
mean_diagonal = 1 - (1 + 4 * gamma * sigma**2) ** -0.5
matches_mean("U, view by view", 0, per_view)
matches_mean("U, views pooled", mean_diagonal * (view_count - 1) / (view_count * 16 - 1), pooled)

weight = kj.weight_from_lambda(0.02, batch_size=256, source="lejepa")
agree("LeJEPA's λ = 0.02 as our weight", weight, 0.02 / 0.98 * 256 * np.sqrt(2 * np.pi))

# %% tags=["hide-input"]
fig, ax = plt.subplots(figsize=(5, 2.6))
bins = np.linspace(per_view.min(), np.quantile(pooled, 0.998), 45)
ax.hist(per_view, bins, alpha=0.7, lw=0, label="view by view")
ax.hist(pooled, bins, alpha=0.7, lw=0, label="views pooled")
ax.axvline(0, color="k", lw=0.8)
ax.set(xlabel="U-statistic of perfect embeddings", ylabel="batches")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 6.1.** Aligned views that follow the prior are the optimum. Pooling penalises them for
# being aligned.
#
# **Takeaway.** In code the objective is `kj.alignment(z) + kj.regularizer(name)(z)`, for `z` of
# shape `(views, n, d)`. A weight from another code base must be converted, not copied.

# %% [markdown]
# ## The finite-sliced algorithm
#
# On a slice with the projections $t_i = \theta^\top z_i$, the spectral forms of the
# [MMD](02_mmd.ipynb#Three-forms-of-one-distance) and the [KSD](03_ksd.ipynb#Two-spectral-forms)
# are both $\mathbb E_\omega\, |\operatorname{mean}_i f_i(\omega)|^2$, with
#
# $$f_i = e^{i\omega t_i} - \psi_Q(\omega) \quad\text{(MMD)}, \qquad
# f_i = \big(s(t_i) + i\omega\big)\,e^{i\omega t_i} \quad\text{(KSD)}.$$
#
# The algorithm samples $r$ directions, and takes the mean over $\omega \sim N(0, 2\gamma)$ by
# Gauss-Hermite quadrature: a weighted sum over $q$ fixed *knots*, chosen so that it is exact for
# every polynomial of degree below $2q$.
#
# **Claim.** From the tabulated nodes $\xi_j$ and weights $w_j$, the right knots and weights are
#
# $$\omega_j = 2\sqrt\gamma\;\xi_j, \qquad a_j = w_j/\sqrt\pi .$$
#
# **Derivation.** The tables integrate against $e^{-\xi^2}$, which is $\sqrt\pi$ times the density
# of $N(0, \frac12)$. To reach the variance $2\gamma$, multiply by $2\sqrt\gamma$. The printed
# algorithm does not state this step, and has no $\gamma$ among its inputs. (We have only a summary
# of the paper, so the omission may be the summary's.) With raw nodes, the bandwidth is
# $\gamma = 1/4$ whatever was intended.
#
# **Check.** Here is the whole algorithm. On the same directions it must equal the library, and the
# exact pairwise discrepancy of each slice.

# %%
targets = {  # the characteristic function and the score of a slice
    prior: (lambda w: torch.exp(-(sigma**2) * w**2 / 2), lambda t: -t / sigma**2),
    laplace: (lambda w: 1 / (1 + sigma**2 * w**2), lambda t: -t.sign() / sigma),
}


def build_hermite_rule(count, gamma):
    """Return `count` knots and their weights, for a mean over N(0, 2 gamma)."""
    nodes, weights = map(torch.from_numpy, special.roots_hermite(count))
    return 2 * gamma**0.5 * nodes, weights / torch.pi**0.5


def compute_finite_sliced(z, directions, rule, target=prior):
    """Return the finite-sliced MMD and KSD of z, (n, d), on `directions`, (r, d)."""
    (omega, a), (psi, score) = rule, targets[target]
    t = (z @ directions.T)[..., None]  # (n, r, 1)
    fourier_features = torch.exp(1j * omega * t)  # (n, r, knots)
    features = {
        "MMD": fourier_features - psi(omega),
        "KSD": (score(t) + 1j * omega) * fourier_features,
    }
    return {name: (f.mean(0).abs().square() @ a).mean() for name, f in features.items()}


z = (sigma * (0.3 + 0.6 * torch.randn(n, d))).requires_grad_()
directions = normalize(torch.randn(16, d), dim=1)
for target in targets:
    reference = compute_finite_sliced(z, directions, build_hermite_rule(knots, gamma), target)
    for name, family in families.items():
        loss = family(kernel=kernel, prior=target, directions=directions, knots=knots)
        value, gradient = compute_value_and_gradient(loss, z)
        (expected,) = torch.autograd.grad(reference[name], z, retain_graph=True)
        agree(f"{name}, {type(target).__name__}", value, reference[name])
        agree(f"{name}, {type(target).__name__}, gradient", gradient, expected, atol=1e-12)
z = z.detach()


def compute_exact_slices(family, gamma):
    """Return the pairwise discrepancy of each slice of z, averaged over `directions`."""
    return family(kernel=kj.GaussianKernel(gamma), prior=prior)((directions @ z.T)[..., None])


scaled_values = compute_finite_sliced(z, directions, build_hermite_rule(128, gamma))
raw_rule = (torch.from_numpy(special.roots_hermite(128)[0]), build_hermite_rule(128, gamma)[1])
raw_values = compute_finite_sliced(z, directions, raw_rule)
for name, family in [("MMD", kj.MMD), ("KSD", kj.KSD)]:
    agree(
        f"{name}: scaled knots give gamma",
        scaled_values[name],
        compute_exact_slices(family, gamma),
        rtol=1e-6,
    )
    agree(
        f"{name}: raw knots give 1/4",
        raw_values[name],
        compute_exact_slices(family, 0.25),
        rtol=1e-6,
    )

# %% tags=["hide-input"]
fig, ax = plt.subplots()
gammas = np.geomspace(0.03, 1.5, 14).tolist()
ax.semilogx(
    gammas, [compute_exact_slices(kj.MMD, g) for g in gammas], "ko", ms=4, label="definition"
)
with_scaling = [
    compute_finite_sliced(z, directions, build_hermite_rule(128, g))["MMD"] for g in gammas
]
ax.semilogx(gammas, with_scaling, label=r"knots $2\sqrt{\gamma}\,\xi_j$", zorder=1)
ax.semilogx(gammas, [raw_values["MMD"]] * len(gammas), "--", label=r"raw knots $\xi_j$")
ax.set(xlabel=r"intended $\gamma$", ylabel="sliced MMD of one batch")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 6.2.** Raw knots are right at $\gamma = 1/4$ and nowhere else. (We use 128 knots here,
# to make the quadrature error negligible.)
#
# **Takeaway.** The batch enters only through means over samples, so the cost is linear in $n$, and
# several GPUs would need to exchange only those means. The terms are even in $\omega$, so 21
# knots hold just 11 distinct values.

# %% [markdown]
# ## The missing sine term
#
# The printed MMD compares only the mean of $\cos \omega t_i$ with $\psi_Q$. Again, the omission may
# be the summary's. The printed KSD has both parts.
#
# **Claim.** Without the term $(\operatorname{mean}_i \sin \omega t_i)^2$, the loss cannot tell $P$
# from its mirror image, and is zero for some distributions far from the prior.
#
# **Derivation.** Since $\psi_Q$ is real,
#
# $$|\psi_P - \psi_Q|^2 = (\mathbb E\cos\omega T - \psi_Q)^2 + (\mathbb E \sin\omega T)^2.$$
#
# The cosine is even, so the first part does not change if any points change sign. Fold a normal
# sample onto the positive half-line, and that part stays zero.
#
# **Check.** The half-normal distribution at $\gamma = 1/2$, $\sigma = 1$. Its sine transform is
# $\frac{2}{\sqrt\pi} F(\omega/\sqrt2)$, with Dawson's function $F$, and that gives the true value.

# %%
half_normal = torch.from_numpy(stats.halfnorm.ppf((np.arange(2000) + 0.5) / 2000))[:, None]
expected_mmd, _ = integrate.quad(
    lambda w: 4 / np.pi * special.dawsn(w / 2**0.5) ** 2 * stats.norm.pdf(w), -12, 12
)
omega, a = build_hermite_rule(21, 0.5)
printed_value = (torch.cos(omega * half_normal).mean(0) - torch.exp(-(omega**2) / 2)).square() @ a
standard_settings = {"kernel": kj.GaussianKernel(0.5), "prior": kj.GaussianPrior(1.0)}
library_value = kj.SlicedMMD(**standard_settings, slices=1, knots=21)(half_normal)
print(
    f"definition {expected_mmd:.5f}   with the sine term {library_value:.5f}   as printed {printed_value:.5f}"
)
agree("the library keeps the sine term", library_value, expected_mmd, rtol=1e-3)
holds("the printed loss is zero for a half-normal", printed_value < 1e-6)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8, 2.7))
plot_grid = torch.linspace(-4, 4, 200)
left.hist(half_normal[:, 0].numpy(), np.linspace(0, 4, 25), density=True, alpha=0.6, label="batch")
left.plot(plot_grid, stats.norm.pdf(plot_grid), "k--", label="prior")
left.set(xlabel="$t$", ylabel="density")
left.legend()
right.plot(plot_grid, torch.cos(plot_grid * half_normal).mean(0), label="mean cosine")
right.plot(plot_grid, torch.sin(plot_grid * half_normal).mean(0), color="C3", label="mean sine")
right.plot(plot_grid, torch.exp(-(plot_grid**2) / 2), "k--", label="prior")
right.set(xlabel=r"$\omega$")
right.legend()
plt.show()

# %% [markdown]
# **Figure 6.3.** The cosine part of a half-normal matches the prior exactly. All of the evidence is
# in the sine part.
#
# **Takeaway.** The sine term holds everything that is asymmetric about a batch. The library always
# includes it.

# %% [markdown]
# ## Quadrature error and aliasing
#
# **Claim.** With a fixed rule, the algorithm is exact for a *different kernel*,
#
# $$\tilde k(t, t') = \sum_j a_j \cos \omega_j (t - t').$$
#
# This is close to the Gaussian near $t = t'$, but comes back to almost $\pm1$ far away. So a batch
# that is too wide can stay in a spurious minimum, or be pushed further out.
#
# **Derivation.** The rule is a spectral distribution with finitely many atoms, and $\tilde k$ is
# the kernel of that distribution. The central knots are almost evenly spaced, about
# $\Delta = \pi\sqrt{2\gamma/q}$ apart for $q$ knots. At a distance of
# $2\pi/\Delta = \sqrt{2q/\gamma}$ their cosines are therefore in phase again, just as a signal that
# is sampled too coarsely shows a false frequency. The rule is accurate to a little over half of
# that distance.
#
# Random frequencies have no such pattern. They cost some noise, but are unbiased at every distance.
#
# **Check.** Find the false peak of the paper's rule. Then compute the KSD of normal batches of
# growing width in three ways, at $\gamma = 1/2$, $\sigma = 1$ and 21 knots.

# %%
distance = torch.linspace(0, 14, 1401)  # in units of 1 / sqrt(gamma)
aliased = {}
for count in (21, 64):
    omega, a = build_hermite_rule(count, 1.0)
    aliased[count] = torch.cos(distance[:, None] * omega) @ a
error = (aliased[21] - torch.exp(-(distance**2))).abs()
holds("21 knots: the error is below 0.001 up to a distance of 4", error[distance <= 4] < 1e-3)
agree("21 knots: the false peak", distance[error[:900].argmax()], (2 * 21) ** 0.5, rtol=0.02)
holds("it is as high as the true one", error.max() > 0.99)

normal_batch = torch.from_numpy(stats.norm.ppf((np.arange(256) + 0.5) / 256))[:, None]
scales = torch.linspace(0.25, 6, 47)
exact, with_knots = (
    kj.KSD(**standard_settings),
    kj.SlicedKSD(**standard_settings, slices=1, knots=21),
)
with_random_frequencies = kj.SlicedKSD(**standard_settings, slices=64)
curves = {
    name: torch.stack([loss(scale * normal_batch) for scale in scales])
    for name, loss in [
        ("exact", exact),
        ("21 knots", with_knots),
        ("random", with_random_frequencies),
    ]
}
agree("knots at scale 0.5", with_knots(0.5 * normal_batch), exact(0.5 * normal_batch), rtol=1e-6)
holds("the exact KSD rises with the scale", curves["exact"][scales >= 1.25].diff() > 0)
holds(
    "with knots it is ten times too low at 4",
    with_knots(4 * normal_batch) < exact(4 * normal_batch) / 10,
)
slope = (
    compute_value_and_gradient(with_knots, 3 * normal_batch)[1].flatten() @ normal_batch.flatten()
)
holds("and at scale 3 its gradient pushes outwards", slope < 0)
estimates = [with_random_frequencies(4 * normal_batch) for _ in range(100)]
matches_mean("random frequencies at scale 4", exact(4 * normal_batch), estimates)

# %% [markdown]
# The knots must also resolve the *prior's* characteristic function. The Laplace one has poles at
# $\omega = \pm i/\sigma$, and polynomial rules converge slowly near a pole. We measure this on the
# constant $C = \mathbb E_\omega\,\psi_Q^2$.

# %%
knot_counts = [5, 11, 21, 31, 41]
constant_errors = {}
for name, (psi, _) in zip(("Gaussian", "Laplace"), targets.values(), strict=True):
    grid = torch.linspace(-12, 12, 20_001) * (2 * gamma) ** 0.5
    constant = psi(grid).square() @ torch.softmax(-(grid**2) / (4 * gamma), 0)
    rules = [build_hermite_rule(count, gamma) for count in knot_counts]
    constant_errors[name] = np.array([abs(psi(w).square() @ a - constant) for w, a in rules])
    print(f"{name} prior: error in C with 21 knots {constant_errors[name][2]:.0e}")
ratio = constant_errors["Laplace"][2] / constant_errors["Gaussian"][2]
holds("the Laplace prior is resolved far less well", ratio > 3)

# %% tags=["hide-input"]
fig, (left, middle, right) = plt.subplots(1, 3, figsize=(9, 2.9))
for count, values in aliased.items():
    left.plot(distance, values, label=f"{count} knots", color="C0" if count == 21 else "C4")
left.plot(distance, torch.exp(-(distance**2)), "k--", label="Gaussian")
left.set(xlabel=r"$\sqrt{\gamma}\,|t - t'|$", title="The kernel that is used")
left.legend(loc="lower left")
middle.plot(scales, curves["21 knots"], label="21 knots")
middle.plot(scales, curves["random"], ".", color="C2", label="random")
middle.plot(scales, curves["exact"], "k--", label="exact")
middle.set(xlabel="scale of the batch", title="KSD of a normal batch", ylim=(-0.05, 2.6))
middle.legend(loc="upper left")
for (name, values), style in zip(constant_errors.items(), ("o-", "s--"), strict=True):
    right.semilogy(knot_counts, values.clip(1e-12), style, color="0.3", label=f"{name} prior")
right.set(xlabel="knots", title="Error in $C$")
right.legend()
plt.show()

# %% [markdown]
# **Figure 6.4.** Left: aliasing. Middle: with knots, the loss turns down again, and a batch five
# times too wide looks almost as good as the prior. Right: the error of the prior's own term.
#
# **Takeaway.** 21 knots are excellent while the embeddings are about as wide as a Gaussian prior,
# and misleading from about twice that. The library uses random frequencies unless it is given
# `knots`, as the finite-sliced regularizers of Table 1 are. Those therefore also
# [penalise the norm](../docs/losses.md#Wide-batches) of a batch that is too wide.

# %% [markdown]
# ## The Laplace score hides part of the gradient
#
# **Claim.** With the score $-\operatorname{sign}(t)/\sigma$, automatic differentiation gives the
# sliced KSD a gradient of exactly zero along a common shift of the batch. The true slope is not
# zero.
#
# **Derivation.** A shift $\mu$ multiplies each $f_i$ by the same phase $e^{i\omega\mu}$, which the
# modulus removes. So the loss changes only when a point crosses zero and its sign flips. It is
# piecewise constant in $\mu$, and autograd differentiates the constant pieces. The library's
# `jump_width` keeps the value of the sign, but gives it the derivative of $\tanh(t/\text{width})$.
#
# **Check.** Shift a Laplace batch by $\sigma/2$, and compare with a finite difference over many
# jumps.

# %%
batch = torch.from_numpy(stats.laplace.ppf((np.arange(80) + 0.5) / 80, scale=sigma))[:, None]
settings = {"kernel": kernel, "prior": laplace, "slices": 1, "knots": 64}
plain_loss, smoothed_loss = (
    kj.SlicedKSD(**settings),
    kj.SlicedKSD(**settings, jump_width=0.15 * sigma),
)
shift, step = 0.5 * sigma, 0.3 * sigma
true_slope = (plain_loss(batch + shift + step) - plain_loss(batch + shift - step)) / (2 * step)
value, plain_gradient = compute_value_and_gradient(plain_loss, batch + shift)
smoothed_value, smoothed_gradient = compute_value_and_gradient(smoothed_loss, batch + shift)
agree("autograd's slope", plain_gradient.sum(), 0, atol=1e-9)
agree("the slope with jump_width", smoothed_gradient.sum(), true_slope, rtol=0.2)
agree("the value is unchanged", smoothed_value, value)

# %% tags=["hide-input"]
fig, ax = plt.subplots()
shifts, tangent_offsets = torch.linspace(-1.1, 1.1, 900) * sigma, torch.tensor([-0.3, 0.3]) * sigma
ax.plot(shifts, plain_loss.values(batch + shifts[:, None, None]), "k", lw=1, label="loss")
ax.plot(
    shift + tangent_offsets,
    value + tangent_offsets * plain_gradient.sum(),
    label="autograd's tangent",
)
ax.plot(
    shift + tangent_offsets,
    value + tangent_offsets * smoothed_gradient.sum(),
    label="with jump_width",
)
ax.set(xlabel=r"shift $\mu$", ylabel="sliced KSD, Laplace prior")
ax.legend(loc="upper center")
plt.show()

# %% [markdown]
# **Figure 6.5.** The loss rises when the batch is off centre, but its plain gradient is zero.
#
# **Takeaway.** A correct value does not make a correct gradient. The regularizer
# `ksd-finite-laplace` sets `jump_width`, which is our addition.

# %% [markdown]
# ## Gradient noise grows with the dimension
#
# The paper finds that finite slicing trains less stably as $d$ grows. Here is a reason.
#
# **Claim.** Let $\hat g$ be the gradient from $r$ independent directions, and $g$ that of the
# closed form. For any batch and any sliced loss,
#
# $$\frac{\mathbb E\,\|\hat g - g\|^2}{\|g\|^2} \;\ge\; \frac{d - 1}{r} .$$
#
# **Derivation.** One slice depends on a sample only through $\theta^\top z_i$, so it can move that
# sample only along $\theta$. Its gradient is $w(\theta)\,\theta$ for some number $w$, with the mean
# square $\mathbb E\,w^2$. Let $e$ be the direction of the mean gradient $g_i = \mathbb E\,w\theta$.
# By Cauchy-Schwarz,
#
# $$\|g_i\|^2 = (\mathbb E\,w\,\theta^\top e)^2
# \le \mathbb E\,w^2\;\mathbb E\,(\theta^\top e)^2 = \mathbb E\,w^2/d .$$
#
# So the variance $\mathbb E\,w^2 - \|g_i\|^2$ is at least $(d-1)\|g_i\|^2$. Sum over samples, and
# divide by $r$ for the mean of $r$ directions. (This bound is ours.)
#
# **Check.** Measure the noise on a batch of half the right scale, for a grid of $r$ and $d$ that
# spans the paper's. Then fit powers of $r$ and $d$ to the variance, and to its ratio to $\|g\|^2$.

# %%
slice_counts, dims = np.array([16, 64, 256, 1024]), np.array([16, 128, 1024])
variance = {name: np.zeros((len(dims), len(slice_counts))) for name in families}
signal = {name: np.zeros((len(dims), 1)) for name in families}
for dim_index, dim in enumerate(dims.tolist()):
    z = 0.5 * sigma * torch.randn(n, dim, dtype=torch.float32)
    for name, family in families.items():
        _, limit = compute_value_and_gradient(family(kernel=kernel, prior=prior), z)
        signal[name][dim_index] = limit.square().sum()
        for slice_index, count in enumerate(slice_counts.tolist()):
            loss = family(kernel=kernel, prior=prior, slices=count, knots=knots)
            errors = [
                (compute_value_and_gradient(loss, z)[1] - limit).norm() for _ in range(repeats)
            ]
            variance[name][dim_index, slice_index] = torch.stack(errors).square().mean()
noise = {name: variance[name] / signal[name] for name in families}

bound = (dims[:, None] - 1) / slice_counts
log_r, log_d = (grid.ravel() for grid in np.meshgrid(np.log(slice_counts), np.log(dims)))
design = np.stack([np.ones_like(log_r), log_r, log_d], axis=1)
for name in families:
    for label, measured in [("variance", variance[name]), ("variance / signal", noise[name])]:
        log_c, p, q = np.linalg.lstsq(design, np.log(measured).ravel())[0]
        print(f"{name}: {label} = {np.exp(log_c):.2g} r^{p:.2f} d^{q:.2f}")
    holds("the ratio's rates are -1 and 1, to within 0.1", [abs(p + 1) < 0.1, abs(q - 1) < 0.1])
    holds("the bound holds, up to the error of the measurement", noise[name] > 0.8 * bound)

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 2, figsize=(8, 3.1), sharey=True)
for ax, (name, measured) in zip(axes, noise.items(), strict=True):
    for index, dim in enumerate(dims):
        ax.loglog(slice_counts, measured[index], "o", color=f"C{index}", label=f"$d = {dim}$")
        ax.loglog(slice_counts, bound[index], color=f"C{index}", lw=0.8)
    ax.axhline(1, color="k", ls="--", lw=0.8)
    ax.set(title=f"Sliced {name}", xlabel="slices $r$")
    ax.set_xticks(slice_counts, labels=slice_counts)
    ax.set_xticks([], minor=True)
axes[0].set(ylabel="gradient noise / signal")
axes[1].legend()
plt.show()

# %% [markdown]
# **Figure 6.6.** Measured noise (dots) and the bound $(d-1)/r$ (lines). Above the dashed line, the
# gradient is more noise than signal.
#
# **Takeaway.** On this batch the variance itself hardly changes with $d$. It is the signal that
# decays, like $1/d$, so no choice of weight restores the ratio. What counts is $d/r$: it takes at
# least as many slices as dimensions for the signal to match the noise. The closed form is the limit
# $r = \infty$. The [stability experiment](11_stability.ipynb) looks for the effect on training.

# %% [markdown]
# ## Random features for large batches
#
# The paper suggests random Fourier features for batches that are too large for $n^2$ pairs.
#
# **Claim.** Sample $m$ frequencies $\omega \in \mathbb R^d$ from the kernel's spectral
# distribution, and use them in the spectral forms. This estimates the *unsliced* MMD and KSD
# without bias, with an error proportional to $m^{-1/2}$, at a cost of $nmd$. The error does not
# grow with $n$.
#
# **Derivation.** Each frequency gives one independent sample of the integrand, whose mean is the
# discrepancy. The integrand depends on the batch through means over samples, which converge as $n$
# grows. A frequency is a direction times a length, so for the MMD this is slicing with one random
# knot on each slice, and the bound on the gradient noise applies with $m$ in place of $r$.
#
# **Check.** Against the pairwise values, for three batches with different defects. Then the rate.

# %%
imq = kj.IMQKernel(4 * gamma / d)
forms = [("MMD", kj.MMD, kj.SpectralMMD), ("KSD", kj.KSD, kj.SpectralKSD)]
z = sigma * torch.randn(32, d)
defective_batches = torch.stack([0.3 * z, 2 * z, z + 0.7 * sigma])  # narrow, wide, shifted
for name, pairwise, spectral in forms:
    loss = spectral(kernel=imq, prior=prior, features=2048)
    estimates = [loss.values(defective_batches) for _ in range(50)]
    matches_mean(
        f"spectral {name}", pairwise(kernel=imq, prior=prior).values(defective_batches), estimates
    )

feature_counts = np.array([16, 64, 256, 1024])
relative_std = {}
for name, pairwise, spectral in forms:
    for batch_size in (64, 512):
        z = sigma * (0.3 + 0.6 * torch.randn(batch_size, d))
        limit = pairwise(kernel=imq, prior=prior)(z).item()
        losses = [spectral(kernel=imq, prior=prior, features=m) for m in feature_counts.tolist()]
        values = np.array([[loss(z) for loss in losses] for _ in range(100)])
        relative_std[name, batch_size] = values.std(0) / limit
        rate = np.polyfit(np.log(feature_counts), np.log(relative_std[name, batch_size]), 1)[0]
        agree(f"{name}, n = {batch_size}: exponent of the error in m", rate, -0.5, atol=0.15)

# %% tags=["hide-input"]
fig, ax = plt.subplots()
for (name, batch_size), values in relative_std.items():
    style = {"color": "C0" if name == "MMD" else "C1", "ls": "-" if batch_size == 512 else ":"}
    ax.loglog(feature_counts, values, marker="o", label=f"{name}, $n = {batch_size}$", **style)
ax.set(xlabel="features $m$", ylabel="relative standard error")
ax.set_xticks(feature_counts, labels=feature_counts)
ax.set_xticks([], minor=True)
ax.legend()
plt.show()

# %% [markdown]
# **Figure 6.7.** The error depends on the number of features, and hardly on the batch size.
#
# **Takeaway.** Use a closed form while $n^2$ pairs are affordable. Slices and features are linear in
# $n$, and you need several times $d$ of them. For a large batch, [random blocks](18_large_batches.ipynb#Which-to-use-when)
# are usually better.
#
# Next: [what these losses do to a batch](07_flows.ipynb).
