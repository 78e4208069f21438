# %% [markdown]
# # What the losses do to a batch
#
# *Paper: Section 4.2. The experiments and the failure modes are ours.*
#
# Every discrepancy is zero at the prior and positive elsewhere. An optimizer needs more than that:
# a gradient that leads there from wherever it starts. Here we take the encoder away and treat the
# embeddings as free particles, so that we can watch the regularizer alone. Then we derive three
# ways in which a Stein discrepancy fails.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
n = 150  # particles
steps = 250  # optimizer steps of each flow
learning_rate = 0.1
d = 128  # dimension in the section on collapse
view_share = 0.5  # fraction of the embeddings' variance that differs between views
seed = 0

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from scipy import stats

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(
    globals(),
    n=(120, 200),
    steps=(250, 400),
    learning_rate=(0.1, 0.15),
    d=(64, 256),
    view_share=(0.3, 0.8),
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)

prior = kj.GaussianPrior(1.0)

# %% [markdown]
# ## Particles flow to each prior
#
# **Claim.** Descending the IMQ MMD takes a collapsed, a clustered or a wide batch to the prior.
#
# **Derivation.** Differentiate the V-statistic with respect to one sample:
#
# $$-\frac n2\,\nabla_{z_i} V = -\frac1n \sum_j \nabla k(z_i, z_j) + \nabla m(z_i)
# = -\nabla w(z_i).$$
#
# Each particle descends the [witness](02_mmd.ipynb#Three-forms-of-one-distance), away from where
# the batch has too much mass and towards where it has too little. The motion stops when the witness
# is flat at every particle. That is so at the prior, but nothing proves that it is so *only* there,
# and so we experiment. (In an *exactly* collapsed batch, all samples get the same gradient and can
# never separate. Ours has a jitter of 0.01.)
#
# **Check.** We run Adam in the plane, and judge the result without kernels. If the particles follow
# the prior, their radii follow its radial distribution and their angles are uniform. The
# Kolmogorov-Smirnov distances must be below the 5% critical value for a true sample.

# %%
cluster_centres = torch.tensor([[2.5, 1.0], [-2.0, 2.0], [0.5, -2.5]])
starts = {
    "collapsed": torch.tensor([1.5, 1.5]) + 0.01 * torch.randn(n, 2),
    "clustered": cluster_centres[torch.arange(n) % 3] + 0.15 * torch.randn(n, 2),
    "wide": 4 * torch.randn(n, 2),
}


def run_flow(loss, start):
    """Minimise `loss` with Adam from `start`. Return every iterate, stacked on a first axis."""
    z = start.float().requires_grad_()
    optimizer = torch.optim.Adam([z], lr=learning_rate)
    trajectory = [z.detach().clone()]
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        loss(z).backward()
        optimizer.step()
        trajectory.append(z.detach().clone())
    return torch.stack(trajectory)


def compute_ks_distance(z, radii):
    """Return the larger Kolmogorov-Smirnov distance: of z's radii, or of its angles."""
    radial = stats.ks_2samp(z.norm(dim=1), radii, method="asymp").statistic
    angular = stats.kstest(z[:, 1].atan2(z[:, 0]), "uniform", (-np.pi, 2 * np.pi)).statistic
    return max(radial, angular)


priors = {  # without a sigma, each has variance 1
    "Gaussian": prior,
    "Laplace": kj.LaplacePrior(),
    "Laplace mixture": kj.LaplaceMixturePrior(),
    "Student-t": kj.StudentTPrior(nu=3),
}
radii = {name: target_prior.sample(5000, 2).norm(dim=1) for name, target_prior in priors.items()}
stacked_starts = torch.stack(list(starts.values()))  # a leading axis: three flows in one
critical_value = stats.kstwo.ppf(0.95, n)
trajectories = {}
for name, target_prior in priors.items():
    loss = kj.MMD(kernel=kj.IMQKernel(1.0), prior=target_prior)
    trajectories[name] = run_flow(loss, stacked_starts)
    final_distances = np.array(
        [compute_ks_distance(z, radii[name]) for z in trajectories[name][-1]]
    )
    holds(f"all three starts reach the {name} prior", final_distances < critical_value)
for name in ("Laplace", "Laplace mixture", "Student-t"):
    final_batch = trajectories[name][-1].flatten(0, 1)
    target_distance = compute_ks_distance(final_batch, radii[name])
    is_nearer = target_distance < compute_ks_distance(final_batch, radii["Gaussian"])
    holds(f"the {name} result is nearer its own distribution than the Gaussian", is_nearer)
holds(
    "no start would have passed",
    [compute_ks_distance(z, radii["Gaussian"]) > critical_value for z in stacked_starts],
)

# %% tags=["hide-input"]
fig, axes = plt.subplots(3, 5, figsize=(8.6, 5.4), subplot_kw={"xticks": [], "yticks": []})
for start_index, (start_name, start) in enumerate(starts.items()):
    axes[start_index, 0].scatter(*start.T, s=5, color="0.3", lw=0)
    axes[start_index, 0].set(ylabel=start_name)
    for prior_index, trajectory in enumerate(trajectories.values(), start=1):
        axes[start_index, prior_index].plot(
            *trajectory[::3, start_index, :12].permute(2, 0, 1), color="0.8", lw=0.6, zorder=1
        )
        axes[start_index, prior_index].scatter(
            *trajectory[-1, start_index].T, s=5, color=f"C{prior_index - 1}", lw=0
        )
for ax, title in zip(axes[0], ["Start", *priors], strict=True):
    ax.set(title=title)
plt.setp(axes, xlim=(-4.5, 4.5), ylim=(-4.5, 4.5), aspect=1)
plt.show()

# %% [markdown]
# **Figure 7.1.** The IMQ MMD, with the paths of a few particles in grey. Some of the wide start
# lies outside the frame. All four priors have variance 1, so a heavier tail comes with a denser
# core.
#
# Does every discrepancy do as well? We keep the Gaussian prior and change the loss. The table gives
# the final Kolmogorov-Smirnov distance; a true sample would be below the critical value printed
# under it.

# %%
gaussian, imq = kj.GaussianKernel(1.0), kj.IMQKernel(1.0)
losses = {
    "MMD, Gaussian": kj.MMD(kernel=gaussian, prior=prior),
    "MMD, sliced": kj.SlicedMMD(kernel=gaussian, prior=prior),
    "KSD, Gaussian": kj.KSD(kernel=gaussian, prior=prior),
    "KSD, IMQ": kj.KSD(kernel=imq, prior=prior),
    "KSD, sliced": kj.SlicedKSD(kernel=gaussian, prior=prior),
}
trajectory_by_loss = {"MMD, IMQ": trajectories["Gaussian"]} | {
    name: run_flow(f, stacked_starts) for name, f in losses.items()
}
table = pd.DataFrame(
    {
        name: [compute_ks_distance(z, radii["Gaussian"]) for z in trajectory[-1]]
        for name, trajectory in trajectory_by_loss.items()
    },
    index=list(starts),
).T
table.round(2)

# %%
print(f"critical value {critical_value:.2f}")
heavy_tailed = ["MMD, IMQ", "MMD, sliced", "KSD, IMQ", "KSD, sliced"]
holds("every heavy-tailed loss succeeds from every start", table.loc[heavy_tailed] < critical_value)
holds(
    "the Gaussian MMD fails from the wide start",
    table.loc["MMD, Gaussian", "wide"] > critical_value,
)

# %% tags=["hide-input"]
fig, axes = plt.subplots(2, 3, figsize=(6, 4.2), subplot_kw={"xticks": [], "yticks": []})
order = ["MMD, Gaussian", "MMD, IMQ", "MMD, sliced", "KSD, Gaussian", "KSD, IMQ", "KSD, sliced"]
for ax, name in zip(axes.flat, order, strict=True):
    trajectory = trajectory_by_loss[name][:, 2]
    ax.plot(*trajectory[::5, :50].permute(2, 0, 1), color="0.85", lw=0.6, zorder=1)
    ax.scatter(*trajectory[-1].T, s=5, lw=0)
    ax.set(title=name, xlim=(-13, 13), ylim=(-13, 13), aspect=1)
plt.show()

# %% [markdown]
# **Figure 7.2.** From the wide start. The Gaussian MMD loses every particle that is too far for the
# prior's attraction, since only the repulsion acts on those. The heavy-tailed MMDs leave a few
# outliers, and the KSDs none.
#
# **Takeaway.** For free particles, collapse is easy to leave. What separates the losses is a batch
# that is too wide. An MMD needs the
# [heavy tail](04_sliced_mmd.ipynb#Slicing-gives-the-Gaussian-kernel-a-heavy-tail) of the IMQ or the
# sliced kernel to bring it back. A KSD has the Gaussian score, which
# [gives a gradient at any distance](03_ksd.ipynb#The-KSD-has-a-gradient-far-from-the-prior).

# %% [markdown]
# ## A weak score lets particles escape
#
# The KSD accepts any prior that has a score. It does not follow that gradient descent on it
# *converges* to any prior.
#
# **Claim.** Scale a batch up without limit. With the Laplace prior, $V$ tends to exactly its mean
# on a true sample. With the Student-t prior, it tends to something *lower*.
#
# **Derivation.** These scores are bounded, and the kernel and its derivatives vanish at a distance.
# So only [the diagonal](03_ksd.ipynb#The-bias-of-the-V-statistic) survives:
#
# $$V \longrightarrow \frac{\operatorname{mean}_i \|s(z_i)\|^2 - 2d\varphi'(0)}{n}.$$
#
# A true sample has the same mean, with $J$ for the first term. The Laplace score has the same norm
# everywhere, so the two are equal. The Student-t score decays to zero. Only the Gaussian score
# grows, and penalises the distance.
#
# **Check.** The limits. Then the same flows as before, with the IMQ KSD.

# %%
scale_factors = torch.logspace(-1, 4, 41)
scaled_ratios, final_ksd_batches = {}, {}
for name in ("Gaussian", "Laplace", "Student-t"):
    loss = kj.KSD(kernel=imq, prior=priors[name])
    sample = priors[name].sample(10, n, 2)
    loss_by_scale = loss.values(scale_factors[:, None, None, None] * sample).mean(1)
    scaled_ratios[name] = loss_by_scale / loss.sampling_floor(n, 2)
    final_ksd_batches[name] = (
        trajectory_by_loss["KSD, IMQ"] if name == "Gaussian" else run_flow(loss, stacked_starts)
    )[-1]
    ks_distances = ", ".join(
        f"{compute_ks_distance(z, radii[name]):.2f}" for z in final_ksd_batches[name]
    )
    print(f"{name} prior: Kolmogorov-Smirnov distances {ks_distances}")
holds("Gaussian: the loss grows with the scale", scaled_ratios["Gaussian"][-1] > 1000)
agree(
    "Laplace: the loss tends to that of a true sample", scaled_ratios["Laplace"][-1], 1, rtol=0.02
)
holds("Student-t: the loss tends to a lower value", scaled_ratios["Student-t"][-1] < 0.9)
escaped = [
    compute_ks_distance(z, radii["Student-t"]) > critical_value
    for z in final_ksd_batches["Student-t"]
]
holds("and no start reaches the Student-t prior", escaped)

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 4, figsize=(8.8, 2.5), width_ratios=(1.5, 1, 1, 1))
for ax, (name, ratio), colour in zip(
    axes[1:], scaled_ratios.items(), ("C0", "C1", "C3"), strict=True
):
    axes[0].loglog(scale_factors, ratio, color=colour)
    ax.scatter(*final_ksd_batches[name][1].T, s=5, color=colour, lw=0)
    ax.set(title=name, xlim=(-13, 13), ylim=(-13, 13), xticks=[], yticks=[], aspect=1)
axes[0].axhline(1, color="k", ls="--", lw=0.8)
axes[0].set(xlabel="scale of the batch", ylabel="V / V of a true sample", ylim=(0.1, 1000))
plt.show()

# %% [markdown]
# **Figure 7.3.** Left: the loss of a true sample as it is scaled. With a heavy-tailed prior, the
# loss decreases at large scales too, away from the minimum at scale 1. Right: where the clustered
# start ends.
#
# **Takeaway.** The MMD reached all of these priors, and the KSD only the Gaussian. In training, the
# alignment term supplies the missing inward gradient. So a Laplace KSD depends on the balance
# between the two terms more than a Gaussian one does.

# %% [markdown]
# ## Why a KSD can prefer collapse
#
# Free particles can use every axis at once. Early in training an encoder cannot: its output has low
# rank, and much of it is augmentation noise, which the alignment term wants to shrink. So what
# matters is how the regularizer ranks collapse against the *poor* alternatives that the encoder can
# reach.
#
# **Claim.** Take the prior $N(0, I)$, the Gaussian kernel, and Gaussian data with the variances
# $v_1, \dots, v_d$. With $D_j = 1 + 4\gamma v_j$,
#
# $$\mathrm{KSD}^2 = \prod_j D_j^{-1/2} \;\sum_j \frac{2\gamma\,(1 - v_j)^2}{D_j}.$$
#
# Collapse costs only $2\gamma d$. If the right total variance is concentrated on $\ell$ axes, the
# cost is about $2\gamma d\cdot\frac d\ell\,e^{-2\gamma d}$. So the KSD prefers collapse to any rank
# below about $d\,e^{-2\gamma d}$.
#
# **Derivation.** The [difference between the scores](03_ksd.ipynb#The-Stein-identity) is
# $(1/v_j - 1)\,x_j$ on axis $j$, so
#
# $$\mathrm{KSD}^2 = \sum_j (1/v_j - 1)^2\; \mathbb E\,X_j X'_j\,k(X, X').$$
#
# Write $X_j X'_j$ as a
# quarter of $(X_j + X'_j)^2 - (X_j - X'_j)^2$. The sum and the difference are independent, and the
# kernel depends only on the difference. The Gaussian integral and its derivative in $\gamma$ then
# give $2\gamma v_j^2/D_j$, times the product. For the estimate, put $v_j = d/\ell$ on $\ell$ axes,
# with $\ell$ well above $\gamma d$ and well below $d$.
#
# The cause is the factor $(1 - v_j)^2$. An axis of zero variance contributes 1, and one of large
# variance contributes without limit. The MMD has no such factor, since its kernel is bounded.
#
# **Check.** The formula against the library, and the ranking that it implies.


# %%
def compute_normal_ksd(variances, gamma):
    """Return the squared KSD from N(0, diag(variances)) to N(0, I)."""
    denominators = 1 + 4 * gamma * variances
    return denominators.prod(-1).rsqrt() * (2 * gamma * (1 - variances) ** 2 / denominators).sum(-1)


def compute_normal_mmd(variances, gamma):
    """Return the squared MMD from N(0, diag(variances)) to N(0, I)."""

    def compute_mean_kernel(difference_variances):
        return (1 + 2 * gamma * difference_variances).prod(-1).rsqrt()

    constant = (1 + 4 * gamma) ** (-d / 2)
    return compute_mean_kernel(2 * variances) - 2 * compute_mean_kernel(variances + 1) + constant


def build_low_rank_variances(rank):
    """Return d variances that sum to d, of which the first `rank` are non-zero."""
    return (torch.arange(d) < rank) * d / rank


cases = {
    "MMD, $\\gamma = 1/d$": (kj.MMD, compute_normal_mmd, 1 / d),
    "KSD, $\\gamma = 1/d$": (kj.KSD, compute_normal_ksd, 1 / d),
    "KSD, $\\gamma = 2/d$": (kj.KSD, compute_normal_ksd, 2 / d),
}
ranks = sorted({max(d >> shift, 1) for shift in range(1, 8)})
variances = torch.stack([build_low_rank_variances(rank) for rank in ranks])
relative_cost, measured = {}, {}
for name, (family, formula, gamma) in cases.items():
    label = f"{family.__name__} at gamma = {gamma * d:.0f}/d"
    loss = family(kernel=kj.GaussianKernel(gamma), prior=prior, estimator="u")
    collapse_value = formula(torch.zeros(d), gamma)
    agree(f"{label}, collapsed", loss(torch.zeros(8, d)), collapse_value)
    values = loss.values(torch.randn(60, 1, 128, d) * variances[:, None].sqrt())
    matches_mean(f"{label}, each rank", formula(variances, gamma), values)
    relative_cost[name] = formula(variances, gamma) / collapse_value
    measured[name] = values.mean(0) / collapse_value

mmd, ksd, _ = relative_cost.values()
holds("the MMD prefers every rank to collapse", mmd < 1)
holds("the KSD prefers collapse to rank d/16 and below", ksd[np.array(ranks) <= d / 16] > 1)

# %% [markdown]
# Now add the alignment term. Let the embeddings have the variance $t$ on every axis, of which a
# fraction $\rho$ differs between views. The objective is $\rho\,t + \lambda\,\mathrm{KSD}^2$.
# Differentiating the formula at $t = 0$ shows that **collapse is a local minimum** when
#
# $$\rho > 4\lambda\gamma d\,\big(1 + \gamma(d + 2)\big).$$
#
# A larger weight $\lambda$ would prevent this, but too large a weight dominates the alignment. To
# compare the three losses fairly, we give each the weight at which a batch of rank $d/4$ costs
# 0.03, as it does in LeJEPA. (`kj.suggest_weight` starts from the same rule.)

# %%
scales = torch.linspace(0, 1.1, 221)
objectives, best_scale = {}, {}
content, noise = torch.randn(1, 512, d), torch.randn(4, 512, d)
noise = (noise - noise.mean(0)) / 0.75**0.5  # differences between views, of variance 1
unit_views = (1 - view_share) ** 0.5 * content + view_share**0.5 * noise
for name, (family, formula, gamma) in cases.items():
    weight = 0.03 / formula(build_low_rank_variances(d // 4), gamma)
    curve = view_share * scales**2 + weight * formula(scales[:, None].expand(-1, d) ** 2, gamma)
    objectives[name], best_scale[name] = curve, scales[curve.argmin()]
    label = f"{family.__name__} at gamma = {gamma * d:.0f}/d"
    print(f"{label}: weight {weight:.3f}, best scale {best_scale[name]:.2f}")
    if family is kj.KSD:
        loss = kj.KSD(kernel=kj.GaussianKernel(gamma), prior=prior, estimator="u")
        t = torch.tensor(1e-6, requires_grad=True)
        z = t.sqrt() * unit_views
        (slope,) = torch.autograd.grad(kj.alignment(z) + weight * loss(z), t)
        expected_slope = view_share - 4 * weight * gamma * d * (1 + gamma * (d + 2))
        agree("slope of the objective at collapse", slope, expected_slope, rtol=0.02, atol=0.02)
        holds(
            "collapse is the minimum if and only if that slope is positive",
            (best_scale[name] == 0) == (slope > 0),
        )

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3.1))
for index, name in enumerate(cases):
    colour = f"C{index}"
    left.plot(ranks, relative_cost[name], color=colour, label=name)
    left.plot(ranks, measured[name], "o", color=colour, ms=4)
    right.plot(scales, objectives[name], color=colour)
    right.plot(best_scale[name], objectives[name].min(), "v", color=colour, ms=7, clip_on=False)
left.axhline(1, color="k", ls="--", lw=0.8)
left.set(xscale="log", xlabel="rank", ylabel="loss / loss at collapse", title="The regularizer")
left.set_yscale("log")
left.set_xticks(ranks, labels=ranks)
left.set_xticks([], minor=True)
left.legend()
right.set(xlabel="scale of the embeddings", ylabel="objective", title="With alignment")
right.set(ylim=(0, 1.7), xlim=(0, 1.1))
plt.show()

# %% [markdown]
# **Figure 7.4.** Left: formulas (lines) and estimates (dots). Above the dashed line, collapse has
# the lower loss. Right: triangles mark the minima. For the KSD at $\gamma = 1/d$, the minimum is
# collapse itself.
#
# **Takeaway.** A bandwidth that suits the MMD can make a KSD collapse, and doubling it changes the
# outcome. The library's KSDs therefore default to narrower kernels than its MMDs. Even then,
# embeddings settle *below* the prior's scale, because alignment keeps shrinking them.

# %% [markdown]
# ## The U-statistic can run away
#
# The U-statistic is unbiased, and the true KSD is never negative. It is tempting to conclude that
# $U$ is safe to minimise.
#
# **Claim.** For the Gaussian prior and the IMQ kernel with $\beta < 1$, $U$ has no lower bound. For
# the two samples $\pm R\,e_1$,
#
# $$U \sim -\frac{R^{2 - 2\beta}}{\sigma^4\,(4\gamma)^\beta} \longrightarrow -\infty .$$
#
# With the Gaussian kernel, $U$ tends to 0 as the samples diverge, which is its value at the prior.
#
# **Derivation.** In the [Stein kernel](03_ksd.ipynb#The-Stein-kernel), the term
# $x^\top y\,\varphi(u)/\sigma^4$ is $-R^2 (1 + 4\gamma R^2)^{-\beta}/\sigma^4$. The other terms
# have a derivative of $\varphi$, and vanish as $R$ grows. With a Gaussian $\varphi$, all of them
# vanish.
#
# This does not contradict unbiasedness, which is a statement about *independent* samples. An
# optimizer makes the samples dependent. In any centred batch,
# $\sum_{i \ne j} z_i^\top z_j = -\sum_i \|z_i\|^2$, so the inner products are negative on average.
# The V-statistic keeps the diagonal, which adds just that amount back, and it can never be
# negative.
#
# **Check.** The two samples. Then a centred batch of 64 samples in $d$ dimensions, descending each
# estimator from several scales.

# %%
estimators = {
    "U": kj.KSD(kernel=imq, prior=prior, estimator="u"),
    "V": kj.KSD(kernel=imq, prior=prior, estimator="v"),
}
opposite_pair = torch.tensor([[1.0, 0.0], [-1.0, 0.0]])
agree("U at R = 100", estimators["U"](100 * opposite_pair), -100 / 4**0.5, rtol=1e-3)
holds("V is large there", estimators["V"](100 * opposite_pair) > 1000)
vanishing = kj.KSD(kernel=gaussian, prior=prior, estimator="u")(100 * opposite_pair)
agree("U with the Gaussian kernel", vanishing, 0, atol=1e-12)

batch = torch.randn(64, d)
initial = torch.tensor([0.3, 1.0, 3.0])[:, None, None] * (batch - batch.mean(0))
batch_stds, values = {}, {}
for name in estimators:
    loss = kj.KSD(kernel=kj.IMQKernel(8 / d), prior=prior, estimator=name.lower())
    trajectory = run_flow(loss, initial)[::5]
    batch_stds[name] = trajectory.square().mean((2, 3)).sqrt()
    values[name] = loss.values(trajectory)
holds("under U every start diverges", batch_stds["U"][-1] > 5)
holds("while U falls below zero", values["U"][-1] < -1)
holds("under V every start stays bounded", batch_stds["V"][-1] < 1.5)

# %% tags=["hide-input"]
fig, (left, right) = plt.subplots(1, 2, figsize=(8.4, 2.9))
step_indices = np.arange(0, steps + 1, 5)
for name, colour in [("U", "C3"), ("V", "C0")]:
    left.plot(step_indices, values[name], color=colour)[0].set_label(f"descending {name}")
    right.semilogy(step_indices, batch_stds[name], color=colour)
left.axhline(0, color="k", lw=0.8)
left.set(xlabel="step", ylabel="loss")
left.legend()
right.axhline(1, color="k", ls="--", lw=0.8)
right.set(xlabel="step", ylabel="scale of the batch")
plt.show()

# %% [markdown]
# **Figure 7.5.** The loss under $U$ looks like fine progress while the batch diverges, and it
# levels off only because the learning rate decays to zero. Under $V$ all starts end at one scale.
# That is below the prior's (dashed): so few samples cannot fill $d$ dimensions, and
# [the bias](03_ksd.ipynb#The-bias-of-the-V-statistic) acts as a weight decay.
#
# **Takeaway.** A measurement should be unbiased, and a loss must be bounded below. The
# library trains with $V$ and offers `estimator="u"` for measuring.
#
# Next: [the hypersphere](08_hypersphere.ipynb).
