# %% [markdown]
# # Related work
#
# *Paper: Section 2.* We have only that section's title, so **this account is ours**. It rests on
# the abstracts of the papers below and on the code that we name, not on their full texts.
#
# Two lines of work meet in KerJEPA. One asks how to keep an encoder from collapsing. The other asks
# how to measure the distance between a sample and a distribution.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
blur = 0.5  # variance of the Gaussian smoothing in the Cramér-Wold distance
d = 64  # dimension
seed = 0

# %%
import matplotlib.pyplot as plt
import torch

import kerjepa_core as kj
from kerjepa_core.checks import agree, holds
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(globals(), blur=(0.1, 2.0), d=(32, 256), seed=int)
use_style()
torch.set_default_dtype(torch.float64)
_ = torch.manual_seed(seed)

# %% [markdown]
# ## Ways to prevent collapse
#
# Each method here pulls the views of an image together. They differ in what keeps different images
# apart.
#
# | Method | What keeps the images apart | What that constrains |
# |---|---|---|
# | [SimCLR](https://arxiv.org/abs/2002.05709) (Chen, Kornblith, Norouzi and Hinton, 2020) | A view must be nearer its partner than the other images of the batch | Directions are uniform; lengths are ignored |
# | [VICReg](https://arxiv.org/abs/2105.04906) (Bardes, Ponce and LeCun, 2022) | Each coordinate must keep some variance, and no two may be correlated | The covariance, and nothing else |
# | [LeJEPA](https://arxiv.org/abs/2511.08544) (Balestriero and LeCun, 2025) | Every random projection must pass a test of normality | The whole distribution: $N(0, I)$ |
# | KerJEPA | A kernel discrepancy to a prior must be small | The whole distribution: any prior |
#
# SimCLR is called *contrastive*, because it compares images with each other. Its repulsive term is
# closely related to [the MMD on a sphere](08_hypersphere.ipynb#The-MMD-is-the-uniformity-loss).
# LeJEPA's authors argue that $N(0, I)$ is the best distribution for later prediction tasks, and so
# prescribe all of it.
#
# **Claim.** Prescribing a distribution asks for more than prescribing a covariance.
#
# **Derivation.** Put a quarter of the images on each corner $(\pm1, \pm1)$ of a square. Both
# coordinates have variance 1, and they are uncorrelated, so VICReg's two terms are zero. Yet the
# encoder can tell only four kinds of image apart. An MMD is zero only at the prior, so it is
# positive here.
#
# **Check.** Three batches with exactly the same mean and covariance.

# %%
angles = torch.arange(400) * 2 * torch.pi / 400
batches = {
    "Gaussian": torch.randn(400, 2),
    "ring": torch.stack([angles.cos(), angles.sin()], dim=1),
    "four points": torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).repeat(100, 1),
}
mmd, ratios = kj.MMD(kernel=kj.GaussianKernel(1.0)), {}
for name, z in batches.items():
    z = z - z.mean(0)
    z = batches[name] = z @ torch.linalg.cholesky(z.T.cov()).inverse().T
    agree(f"{name}: the covariance is I", z.T.cov(), torch.eye(2), atol=1e-9)
    ratios[name] = mmd(z) / mmd.sampling_floor(400, 2)
holds("the MMD accepts the Gaussian batch", ratios["Gaussian"] < 3)
holds("and neither of the others", min(ratios["ring"], ratios["four points"]) > 10)

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 3, figsize=(6.6, 2.6), subplot_kw={"xticks": [], "yticks": []})
for ax, (name, z) in zip(axes, batches.items(), strict=True):
    ax.scatter(*z.T, s=40 if name == "four points" else 5, lw=0)
    ax.set(title=name, xlabel=f"{ratios[name]:.1f} times", xlim=(-3, 3), ylim=(-3, 3), aspect=1)
plt.show()

# %% [markdown]
# **Figure 16.1.** Three batches that a covariance cannot tell apart. Under each is its squared MMD
# from $N(0, I)$, as a multiple of what a true sample scores on average.
#
# **Takeaway.** A discrepancy detects shapes that VICReg does not. Whether that helps an encoder is
# another question, and [Table 1](10_table.ipynb) tests it on real images.
#
# ## Ways to compare a sample with a distribution
#
# - **The MMD.**
#   [Gretton, Borgwardt, Rasch, Schölkopf and Smola (2012)](https://jmlr.org/papers/v13/gretton12a.html)
#   use it to test whether two samples come from one distribution. [Notebook 2](02_mmd.ipynb)
#   replaces the second sample by exact integrals over the prior.
# - **The KSD.** [Liu, Lee and Jordan (2016)](https://proceedings.mlr.press/v48/liub16.html) and
#   [Chwialkowski, Strathmann and Gretton (2016)](https://arxiv.org/abs/1602.02964) combine Stein's
#   identity with kernels. The result tests a sample against a density whose normalising constant is
#   unknown. [Notebook 3](03_ksd.ipynb) derives it.
# - **The choice of kernel.** [Gorham and Mackey (2017)](https://arxiv.org/abs/1703.01717) show that
#   the usual KSDs can miss that samples do not approach the target, even a Gaussian one. Kernels
#   with slowly decaying tails repair that. The IMQ kernel of the paper's best regularizer has such
#   a tail.
#
# These papers *measure* with a discrepancy. KerJEPA *minimises* one, and that brings
# [failures of its own](07_flows.ipynb).
#
# ## The Cramér-Wold distance
#
# [Knop, Spurek, Tabor, Podolak, Mazur and Jastrzębski (2020)](https://jmlr.org/papers/v21/19-560.html)
# trained an *auto-encoder*, a network that rebuilds its input from an embedding. They wanted those
# embeddings to follow $N(0, I)$, without sampling random slices. Their distance projects the batch
# and the prior onto a line, smooths both with a Gaussian of variance $b$, and integrates the
# squared difference of the two densities. Then it averages over all directions, in closed form.
#
# **Claim.** That distance is the [sliced MMD](04_sliced_mmd.ipynb#SIGReg-is-an-MMD), up to a
# factor:
#
# $$\mathrm{CW}^2 = \frac{1}{2\sqrt{\pi b}}\; \mathrm{SIGReg}, \qquad \gamma = \frac{1}{4b}.$$
#
# **Derivation.** Smoothing puts a density $N(t_i, b)$ on each projected point. Squaring the
# difference of the densities gives products of two Gaussians, and such a product integrates to
#
# $$\int N(x;\, t, b)\; N(x;\, t', b)\,dx = \frac{1}{2\sqrt{\pi b}}\; e^{-(t - t')^2/4b}.$$
#
# This is the Gaussian kernel, so the three terms of the square are the three terms of the MMD.
#
# **Check.** In the plane, we follow the definition on a grid. The authors' package, `cw-torch`,
# puts $(1 + u/(b\,(2d - 3)))^{-1/2}$ in place of the ${}_1F_1$ kernel. That is an IMQ kernel, and
# in $d$ dimensions it must be close to ours.

# %%
z = batches["four points"][:4] * torch.tensor([1.3, 0.4])
direction_angles = torch.arange(180) * torch.pi / 180
t = z @ torch.stack([direction_angles.cos(), direction_angles.sin()])  # (points, directions)
x = torch.linspace(-14, 14, 2001)


def compute_normal_density(centre, variance):
    """Return the density of N(centre, variance) on the grid x."""
    return torch.exp(-((x - centre) ** 2) / (2 * variance)) / (2 * torch.pi * variance) ** 0.5


difference = compute_normal_density(t[..., None], blur).mean(0) - compute_normal_density(
    0, 1 + blur
)
expected_distance = torch.trapezoid(difference.square(), x).mean()
sliced_mmd = kj.SlicedMMD(kernel=kj.GaussianKernel(1 / (4 * blur)))
agree(
    "the Cramér-Wold distance",
    sliced_mmd(z) / (2 * (torch.pi * blur) ** 0.5),
    expected_distance,
    rtol=1e-6,
)

u = d * torch.logspace(-2, 3, 60)
exact = kj.hyp1f1(0.5, d / 2, -u / (4 * blur))
approximate = (1 + u / (blur * (2 * d - 3))) ** -0.5
agree(f"its approximate kernel, d = {d}", approximate, exact, rtol=0.01)

# %% tags=["hide-input"]
fig, ax = plt.subplots()
ax.loglog(u.sqrt(), exact, label=r"the sliced kernel, ${}_1F_1$")
ax.loglog(u.sqrt()[::3], approximate[::3], "o", ms=4, label="the approximation in cw-torch")
ax.set(xlabel=r"distance $\|x - y\|$", ylabel="kernel", title=f"$d = {d}$")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 16.2.** The kernel of the closed-form sliced MMD (line), and the one that the Cramér-Wold
# auto-encoder trains with (dots). Both are computed here from their formulas.
#
# **Takeaway.** With a Gaussian kernel and prior, the closed-form sliced MMD was in use for
# auto-encoders by 2020. KerJEPA's step is to recognise LeJEPA's loss as that same quantity, and to
# carry the idea to other kernels, other priors and the KSD.
