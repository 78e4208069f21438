# %% [markdown]
# # Large batches
#
# *Paper: Sections 3.3.1, 3.5 and 7 raise the question. The answer is ours.*
#
# The closed forms sum over all $n^2$ pairs of a batch. That is cheap at the paper's $n = 256$, and
# too slow at tens of thousands. What should replace them there? We compare four approximations.
#
# | Approximation | It samples | Cost | In the library |
# |---|---|---|---|
# | [Slices](04_sliced_mmd.ipynb#What-slicing-costs-and-saves) | $r$ directions | $nrd$ | `kj.SlicedMMD(slices=r)` |
# | [Fourier features](06_objective.ipynb#Random-features-for-large-batches) | $m$ frequencies | $nmd$ | `kj.SpectralKSD(features=m)` |
# | Blocks | a partition into blocks of $b$ | $nbd$ | `kj.KSD(block_size=b)` |
# | A coreset | $m$ representative samples | $nmd$, plus their selection | no; it is written below |
#
# The costs look alike. The errors do not: the other three share one random choice between all
# samples, while each block has its own noise, which averages out.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
gamma = 0.3  # inverse squared length scale of the kernel, in the checks of the formulas
sigma = 0.8  # scale of the prior, in the same checks
draws = 4000  # number of samples in each Monte Carlo check
timings_output = None  # a JSON path: measure the times on this machine, use them, and write them
seed = 0

# %%
import json
import time
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from IPython.display import Markdown

import kerjepa_core as kj
from kerjepa_core import paths, results
from kerjepa_core.checks import agree, holds, matches_mean
from kerjepa_core.parameters import read_parameters
from kerjepa_core.results.contrasts import compute_contrast, get_difference_weights
from kerjepa_core.results.tables import escape_markdown, format_markdown
from kerjepa_core.style import use_style
from kerjepa_core.training.hardware import get_device_name

read_parameters(
    globals(),
    gamma=(0.05, 1.0),
    sigma=(0.5, 1.5),
    draws=(4000, 20_000),
    timings_output=str | None,
    seed=int,
)
use_style()
torch.set_default_dtype(torch.float64)
torch.manual_seed(seed)
records_directory = paths.get_paper_directory() / "runs" / "large-batch"

# %% [markdown]
# ## The bias of the block estimator
#
# Every pairwise discrepancy is the mean of a [pair function](02_mmd.ipynb#U-against-V) $h$. Shuffle
# the batch, split it into $B$ blocks of $b = n/B$ samples, and average the exact U- or V-statistic
# over the blocks. Call the results $U_b$ and $V_b$. This is the statistic of the B-test (Zaremba,
# Gretton and Blaschko, 2013).
#
# **Claim.** Fix any batch, and let $H$ be the mean of $h(z_i, z_i)$. Over random partitions,
#
# $$\mathbb E\,U_b = U, \qquad \mathbb E\,V_b = U + \frac{H - U}{b}.$$
#
# If $B$ does not divide $n$, weight each block by its size. The formulas then hold with $b = n/B$.
#
# **Derivation.** Two positions in one block hold a uniformly random pair of different samples, and
# the mean of $h$ over those pairs is $U$. One position holds a uniformly random sample. A block of
# $n_k$ samples has a fraction $1/n_k$ of its pairs on the diagonal, so its V-statistic has the mean
# $U + (H - U)/n_k$. With the weights $n_k/n$, each of the $B$ blocks contributes $(H - U)/n$.
#
# **Check.** We write out $h$ for the Gaussian MMD. The batch is sorted by cluster, and its 50
# samples do not divide into equal blocks. Without the shuffle the estimate must be far too large.

# %%
build_mmd = partial(kj.MMD, kernel=kj.GaussianKernel(gamma), prior=kj.GaussianPrior(sigma))


def compute_pair_function(x, y):
    """Return h(x, y) of the Gaussian MMD, for samples of shape (..., d) that broadcast."""
    d, denominator = x.shape[-1], 1 + 2 * gamma * sigma**2
    attraction = sum(torch.exp(-gamma * t.square().sum(-1) / denominator) for t in (x, y))
    repulsion = torch.exp(-gamma * (x - y).square().sum(-1))
    return repulsion - denominator ** (-d / 2) * attraction + (2 * denominator - 1) ** (-d / 2)


sorted_batch = sigma * (0.5 * torch.randn(50, 3) + torch.arange(50)[:, None] // 25 * 2 - 0.7)
h = compute_pair_function(sorted_batch[:, None], sorted_batch)
exact_u, mean_diagonal = (h.sum() - h.trace()) / (50 * 49), h.trace() / 50
batch_copies = sorted_batch.expand(draws, -1, -1)  # each copy gets its own partition
for block_size, block_count in [(5, 10), (8, 7)]:
    u_values, v_values = (
        build_mmd(estimator=estimator, block_size=block_size).values(batch_copies)
        for estimator in "uv"
    )
    matches_mean(f"E U, {block_count} blocks", exact_u, u_values)
    expected_v = exact_u + (mean_diagonal - exact_u) * block_count / 50
    matches_mean(f"E V, {block_count} blocks", expected_v, v_values)
unshuffled = build_mmd(estimator="u")(sorted_batch.view(10, 5, 3))
holds("consecutive blocks are biased", unshuffled > 1.5 * exact_u)

# %% [markdown]
# **Takeaway.** $U_b$ is unbiased in whatever order the data arrives. $V_b$ has the bias of a batch
# of $b$, however large $n$ is. For the KSD that bias is
# [a weight decay on the embeddings](03_ksd.ipynb#The-bias-of-the-V-statistic).

# %% [markdown]
# ## Its variance
#
# Now let the batch be random too, with independent samples from $P$. Split the pair function into
# its mean $D$, the effects of single samples, and a remainder (Hoeffding's decomposition):
#
# $$h(x, y) = D + g(x) + g(y) + e(x, y), \qquad g(x) = \mathbb E\,h(x, X') - D.$$
#
# **Claim.** With $\zeta = \mathbb E\,g(X)^2$ and $\rho = \mathbb E\,e(X, X')^2$,
#
# $$\operatorname{Var} U_b = \frac{4\zeta}{n} + \frac{2\rho}{n\,(b - 1)}.$$
#
# The case $b = n$ is the exact U-statistic.
#
# **Derivation.** Each sample is in $b - 1$ of the $n(b-1)/2$ pairs that are used, so
# $U_b = D + \frac2n \sum_i g(z_i) + \bar e$, where $\bar e$ is the mean of $e$ over those pairs. By
# construction $e(x, X')$ has the mean 0 for every $x$. So $e$ is uncorrelated with $g$, and
# between two pairs, even if they share a sample. The variances add.
#
# **Check.** Let $P$ be uniform on the 50 points above. Then $\zeta$ and $\rho$ are finite sums.

# %%
main_effect = h.mean(1) - h.mean()
zeta = main_effect.square().mean()
rho = (h - h.mean() - main_effect[:, None] - main_effect).square().mean()
random_batches = sorted_batch[torch.randint(50, (draws, 32))]
for block_size in (2, 4, 8, 32):
    u_values = build_mmd(estimator="u", block_size=block_size).values(random_batches)
    variance = 4 * zeta / 32 + 2 * rho / (32 * (block_size - 1))
    matches_mean(f"variance, n = 32, b = {block_size}", variance, (u_values - h.mean()) ** 2)

# %% [markdown]
# **Takeaway.** The first term is the noise of sampling a batch, which the exact estimator has too.
# Blocks raise only the second, so they lose little once $b$ is well above $\rho/2\zeta$. At $P = Q$,
# however, $\zeta = 0$, and they multiply the variance by $(n-1)/(b-1)$. They suit optimization
# better than they suit a test of fit.

# %% [markdown]
# ## The noise cancels in the weights
#
# Training uses the gradient, and only its sum over the batch. If a linear map makes the embeddings,
# $z_i = W^\top x_i$, the optimizer receives $\sum_i x_i\,(\nabla_{z_i} U_b)^\top$.
#
# **Claim.** Fix the batch. Let $S_i^2$ be the variance of $\nabla_{z_i} h(z_i, z_j)$ over the
# $n - 1$ values of $j \ne i$, summed over coordinates and with the divisor $n - 2$. Then
#
# $$\mathbb E\,\big\|\nabla_{z_i} U_b - \nabla_{z_i} U\big\|^2
# = \frac{4 S_i^2}{n^2} \Big(\frac1{b-1} - \frac1{n-1}\Big).$$
#
# So for $n \gg b$, and away from a minimum of the loss, the relative error is of order $1/\sqrt b$ for
# a sample. In the weights it is of order $1/\sqrt{nb}$, while that of slices does not decrease
# with $n$.
#
# **Derivation.** $\nabla_{z_i} U_b$ is $2/n$ times the mean of $\nabla_{z_i} h(z_i, z_j)$ over
# $b - 1$ partners, sampled without replacement from $n - 1$. The formula is the variance of such a
# mean.
#
# The weights' gradient is itself a block U-statistic, of the pair function $\nabla_W h$. By the
# previous section, the blocks add a variance of order $1/nb$ to it, and its mean does not depend on
# $n$. Slices, in contrast, use the same $r$ directions for every sample. As $n$ grows their
# gradient converges to the population's gradient *along those directions*, with its
# [error of order $\sqrt{d/r}$](06_objective.ipynb#Gradient-noise-grows-with-the-dimension). Fourier
# features and a coreset are shared by all samples in the same way.
#
# **Check.** The formula, for each sample. Then the exponents of the errors in $n$, on clustered
# inputs and a linear map that stretches some axes.


# %%
def compute_gradient(loss, z):
    """Return the gradient of `loss` at z, of z's shape."""
    z = z.detach().requires_grad_()
    return torch.autograd.grad(loss(z), z)[0]


pair_gradients = compute_gradient(  # (50, 50, 3): the gradient of h(z_i, z_j) in z_i
    lambda x: compute_pair_function(x, sorted_batch).sum(), sorted_batch[:, None].repeat(1, 50, 1)
)
pair_gradients = pair_gradients[~torch.eye(50, dtype=torch.bool)].view(50, 49, 3)
block_gradients = draws * compute_gradient(build_mmd(estimator="u", block_size=10), batch_copies)
matches_mean(
    "squared error of each sample's gradient",
    4 * pair_gradients.var(1).sum(1) / 50**2 * (1 / 9 - 1 / 49),
    (block_gradients - 2 / 50 * pair_gradients.mean(1)).square().sum(2),
)


def sample_linear_model(n, d):
    """Return inputs x from ten clusters and embeddings z = x W, both of shape (n, d)."""
    x = 0.6 * torch.randn(10, d)[torch.arange(n) % 10] + 0.8 * torch.randn(n, d)
    axis_stds = torch.logspace(0, -1, d)
    return x, x @ (torch.randn(d, d) * axis_stds / axis_stds.norm())  # a mean variance near 1


def measure_errors(estimate_gradient, x, z, exact_gradient, repeats):
    """Return the relative root mean square errors of the gradient in z and in W."""
    errors = torch.stack([estimate_gradient(z) - exact_gradient for _ in range(repeats)])
    return [
        (error.norm() / exact.norm()).item() / repeats**0.5
        for error, exact in [(errors, exact_gradient), (x.T @ errors, x.T @ exact_gradient)]
    ]


def build_estimator(discrepancy_class, estimator="u", **options):
    """Return a function that maps z to the gradient of this discrepancy."""
    return partial(compute_gradient, discrepancy_class(estimator=estimator, **options))


batch_sizes = [256, 512, 1024, 2048]
x, z = sample_linear_model(batch_sizes[-1], 32)
exact_gradients = {n: build_estimator(kj.SlicedMMD)(z[:n]) for n in batch_sizes}
for name, options, exponents in [
    ("blocks", {"block_size": 16}, [0, -0.5]),
    ("slices", {"slices": 16, "knots": 21}, [0, 0]),
]:
    estimator = build_estimator(kj.SlicedMMD, **options)
    errors = [measure_errors(estimator, x[:n], z[:n], exact_gradients[n], 40) for n in batch_sizes]
    slopes = np.polyfit(np.log(batch_sizes), np.log(errors), 1)[0]
    for target, slope, exponent in zip(("a sample", "the weights"), slopes, exponents, strict=True):
        agree(f"{name}: exponent in n of the error for {target}", slope, exponent, atol=0.15)

# %% [markdown]
# **Takeaway.** At a fixed cost for each sample, a larger batch makes the blocks *more* accurate
# where it matters. The error for a single sample hides this.

# %% [markdown]
# ## A coreset by kernel herding
#
# A *coreset* is a small subset whose mean kernel is close to that of the whole batch. If each sample
# is repelled by the $m$ points of a coreset instead of by all $n$, the MMD's gradient costs $nmd$.
# Kernel herding (Chen, Welling and Smola, 2010) selects the points greedily. Each step adds the
# sample at which the [witness](02_mmd.ipynb#Three-forms-of-one-distance) between the batch and the
# coreset is largest.
#
# Herding needs the batch's mean kernel at every sample, which is quadratic again. Faster algorithms
# exist, such as Compress++ with kernel thinning. So we also time a *random* subset of the same size:
# no selection can be faster than that.
#
# **Check.** With the whole batch as its coreset, the gradient must be the library's. And herding
# must select a subset with a smaller MMD to the batch than random ones have.


# %%
def compute_kernel_matrix(x, y):
    """Return the Gaussian kernel of bandwidth 1 / d between x (n, d) and y (m, d), as (n, m)."""
    negative_distances = torch.addmm(-y.square().sum(1), x, y.T, alpha=2)
    return negative_distances.sub_(x.square().sum(1, keepdim=True)).div_(x.shape[1]).exp_()


def select_by_herding(z, size):
    """Return `size` different samples of z, selected greedily."""
    batch_mean = torch.cat([compute_kernel_matrix(chunk, z).mean(1) for chunk in z.split(128)])
    coreset_sum, squared_norms, indices = torch.zeros_like(batch_mean), z.square().sum(1), []
    for count in range(1, size + 1):
        index = (batch_mean - coreset_sum / count).argmax()
        coreset_sum += torch.exp(
            (2 * (z @ z[index]) - squared_norms - squared_norms[index]) / z.shape[1]
        )
        batch_mean[index] = -torch.inf  # excludes it from later steps
        indices.append(index)
    return z[torch.stack(indices)]


def select_at_random(z, size):
    return z[torch.randperm(len(z))[:size]]


def compute_coreset_gradient(select, size, z):
    """Return the gradient of kj.MMD's U-statistic, with the repulsion of a coreset alone."""
    (n, d), coreset, gradients = z.shape, select(z, size), []
    for chunk in z.split(256):
        k = compute_kernel_matrix(chunk, coreset)
        repulsion = (k @ coreset - k.sum(1, keepdim=True) * chunk) * (n / (n - 1) / size)
        attraction = torch.exp(-chunk.square().sum(1, keepdim=True) / (d + 2)) * chunk
        gradients.append(repulsion + (1 + 2 / d) ** (-d / 2 - 1) * attraction)
    return torch.cat(gradients) * (4 / (n * d))


def compute_subset_mmd(subset, z):
    """Return the squared MMD between a subset and the batch z."""
    terms = [(1, subset, subset), (-2, subset, z), (1, z, z)]
    return sum(factor * compute_kernel_matrix(a, b).mean() for factor, a, b in terms)


z = z[:512]
agree(
    "the whole batch as its coreset",
    compute_coreset_gradient(select_at_random, len(z), z),
    build_estimator(kj.MMD)(z),
    atol=1e-14,
)
random_mmds = torch.stack([compute_subset_mmd(select_at_random(z, 64), z) for _ in range(20)])
holds(
    "herding beats 20 random subsets", compute_subset_mmd(select_by_herding(z, 64), z) < random_mmds
)

# %% [markdown]
# ## Gradient error against time
#
# One batch of 8,192 samples at $d = 128$, from the same linear model. We take three discrepancies at
# their default bandwidths, and compare each approximation with the gradient of the exact U-statistic
# that it estimates.
#
# The errors are computed here. The times are for float32 on one thread, and come from
# `runs/large-batch/timings.json`, so that this notebook is reproducible. To measure your own
# machine, set the parameter `timings_output`.

# %%
x, z = (tensor.float() for tensor in sample_linear_model(8192, 128))
discrepancies = {
    "sliced MMD": kj.SlicedMMD,
    "MMD": kj.MMD,
    "IMQ KSD": partial(kj.KSD, kernel=kj.IMQKernel()),
}
estimators = {}  # by discrepancy, approximation and size
for name, discrepancy_class in discrepancies.items():
    estimators[name, "exact", len(z)] = build_estimator(discrepancy_class)
for size in (64, 256, 1024):
    estimators |= {
        (name, f"blocks, {statistic.upper()}", size): build_estimator(
            discrepancy_class, statistic, block_size=size
        )
        for name, discrepancy_class in discrepancies.items()
        for statistic in "uv"
    } | {
        ("sliced MMD", "slices", size): build_estimator(kj.SlicedMMD, slices=size, knots=21),
        ("MMD", "Fourier features", size): build_estimator(kj.SpectralMMD, features=size),
        ("IMQ KSD", "Fourier features", size): build_estimator(
            kj.SpectralKSD, kernel=kj.IMQKernel(), features=size
        ),
        ("MMD", "herded coreset", size): partial(compute_coreset_gradient, select_by_herding, size),
        ("MMD", "random subset", size): partial(compute_coreset_gradient, select_at_random, size),
    }

exact_gradients = {name: estimators[name, "exact", len(z)](z) for name in discrepancies}
errors = {}
for (name, method, size), estimator in estimators.items():
    inputs = [x, z, exact_gradients[name]]
    repeats = max(1 if method.startswith("blocks") else 3, 512 // size)  # shared noise varies more
    if method == "herded coreset":  # deterministic, but float32 rounding could change its selection
        inputs, repeats = [tensor.double() for tensor in inputs], 1
    if method != "exact":
        errors[name, method, size] = measure_errors(estimator, *inputs, repeats)
measurements = pd.DataFrame(errors, index=["sample", "weights"]).T.sort_index()

sample_errors, weight_errors = (  # a column for each approximation
    measurements[column].unstack(1).drop(columns="blocks, V") for column in measurements
)
holds(
    "in the weights, blocks have the smallest error at every size",
    weight_errors.idxmin(axis="columns") == "blocks, U",
)
holds(
    "for a sample, the herded coreset has the smallest",
    sample_errors.loc["MMD"].idxmin(axis="columns") == "herded coreset",
)
holds(
    "the KSD's blocks of 64 have over three times the error in the weights with V as with U",
    measurements.loc["IMQ KSD", "blocks, V", 64].weights
    > 3 * weight_errors.loc["IMQ KSD", 64]["blocks, U"],
)


# %%
def measure_milliseconds(estimator, z):
    """Return the CPU time of this thread for one gradient."""
    start = time.thread_time()
    estimator(z)
    return 1000 * (time.thread_time() - start)


timings_path = Path(timings_output or records_directory / "timings.json")
if timings_output:
    torch.set_num_threads(1)
    rounds = [[measure_milliseconds(f, z) for f in estimators.values()] for _ in range(5)]
    medians = np.median(rounds, axis=0).round(1)
    record = {
        "hardware": f"{get_device_name(z.device)}, {torch.backends.cpu.get_cpu_capability()}",
        "torch": torch.__version__,
        "milliseconds": {
            "/".join(map(str, key)): median for key, median in zip(estimators, medians, strict=True)
        },
    }
    timings_path.parent.mkdir(parents=True, exist_ok=True)
    timings_path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
record = json.loads(timings_path.read_text(encoding="utf-8"))
milliseconds = {key: record["milliseconds"]["/".join(map(str, key))] for key in estimators}
measurements["ms"] = pd.Series(milliseconds)

# %% tags=["hide-input"]
line_styles = {
    "blocks, U": "C0o-",
    "blocks, V": "C0.:",
    "slices": "C3s-",
    "Fourier features": "C1^-",
    "herded coreset": "C2D-",
    "random subset": "C2d:",
}
fig, axes = plt.subplots(2, 3, figsize=(8.6, 5), sharex=True, sharey=True)
handles = {}
for column, name in zip(axes.T, discrepancies, strict=True):
    for ax, error_name in zip(column, ("sample", "weights"), strict=True):
        for method, rows in measurements.loc[name].groupby(level=0):
            (handles[method],) = ax.loglog(rows["ms"], rows[error_name], line_styles[method], ms=4)
        handles["exact"] = ax.axvline(milliseconds[name, "exact", len(z)], c="k", ls="--", lw=0.8)
    column[0].set(title=name)
    column[1].set(xlabel="time (ms)")
axes[0, 0].set(ylabel="relative error for a sample")
axes[1, 0].set(ylabel="relative error in the weights")
labels = [*line_styles, "exact"]
fig.legend([handles[label] for label in labels], labels, loc="outside lower center", ncols=4)
plt.show()

# %% [markdown]
# **Figure 18.1.** Gradient error against time; lower left is better. The points of a line are the
# sizes 64, 256 and 1,024. The dashed line is the time of the exact estimator, whose error is zero.
#
# From the upper row to the lower, only the blocks' error falls by an order of magnitude. Herding is far
# more accurate than a random subset, but its error is common to all samples and does not cancel. Even
# if its selection took no time, blocks of the same size would be more accurate in the weights.

# %% tags=["hide-input"]
table = measurements.query("ilevel_2 == 256").droplevel(2).rename_axis(["Discrepancy", "Size 256"])
table = table.map("{:.3g}".format).set_axis(
    ["For a sample", "In the weights", "ms"], axis="columns"
)
blocks, slices = (
    measurements.loc["sliced MMD", *key] for key in [("blocks, U", 256), ("slices", 1024)]
)
Markdown(
    f"{format_markdown(table.reset_index())}\n\n"
    f"Times: {escape_markdown(record['hardware'])}, torch {escape_markdown(record['torch'])}.\n\n"
    f"**Takeaway.** Against LeJEPA's 1,024 slices, blocks of 256 take {blocks.ms / slices.ms:.2f} "
    f"times the time, and have {blocks.weights / slices.weights:.2f} times the error in the weights."
)

# %% [markdown]
# ## Which to use when
#
# | Task | Use | Because |
# |---|---|---|
# | Training, while the loss is a small part of a step | The exact estimator | It adds no noise, and has no size to choose |
# | Training with thousands of samples in a batch | `block_size=256`, or 128 for more speed | In the weights, it has the smallest error for its time |
# | The same with a KSD | Blocks of 256 or more | Small blocks increase the bias of $V$, and [$U$ has no lower bound](07_flows.ipynb#The-U-statistic-can-run-away) |
# | Testing or reporting a fit to the prior | The exact U-statistic | Near the prior, blocks multiply the variance by $n/b$ |
# | Moving the samples themselves, as in a [particle flow](07_flows.ipynb) | The exact estimator, or large blocks | No sum over samples cancels the noise. A herded coreset is more accurate at equal size, and pays if its selection is fast or reused |
# | Reproducing LeJEPA | Slices | That is its definition |
#
# These errors are those of one synthetic batch, far from its prior. Nearer the prior the exact
# gradient is smaller, so expect larger relative errors. And a GPU, which multiplies large matrices
# more efficiently than small ones, may rank the times differently: see
# [the timings](../docs/performance.md#Which-estimator-is-fastest).

# %% [markdown]
# ## A training run at batch 1024
#
# A smaller gradient error is only worth having if it trains better. The advice predicts that blocks
# train like the exact estimator, and that as many slices do not.
#
# `kerjepa sweep sweeps/large-batch.toml` trains the `demo` preset on the digits with the sliced MMD:
# exact (`mmd-analytic`), in blocks of 64, and on 64 slices (`lejepa`). All three use the default
# V-statistic, and the same network and optimizer.

# %%
LABELS = ["exact", "blocks", "slices"]


def load_labelled_runs(per):
    """Return the sweep's records, with the name of each run's approximation."""
    frame = results.load_runs(str(records_directory), per)
    conditions = [frame.block_size.notna(), frame.slices.notna()]
    return frame.assign(approximation=np.select(conditions, LABELS[1:], LABELS[0]))


runs, epochs = load_labelled_runs("run"), load_labelled_runs("epoch")
by_seed = runs.pivot(index="seed", columns="approximation")
for score in ("top1_linear", "top1_knn", "final_rank", "prior_distance"):
    difference = by_seed[score].sub(by_seed[score]["exact"], axis="index").abs()
    holds(
        f"{score}: with every seed, blocks are nearer to exact than slices are",
        difference["blocks"] < difference["slices"],
    )

# %% tags=["hide-input"]
fig, axes = plt.subplots(1, 2, figsize=(8.4, 2.8))
curves = {"top1_online": "online probe (%)", "effective_rank": "effective rank of the embeddings"}
for ax, (column, label) in zip(axes, curves.items(), strict=True):
    sns.lineplot(
        epochs,
        x="epoch",
        y=column,
        hue="approximation",
        palette=dict(zip(LABELS, ["k", "C0", "C3"], strict=True)),
        errorbar=("pi", 100),
        legend=ax is axes[0],
        ax=ax,
    )
    ax.set(xlabel="step", ylabel=label)
plt.show()

# %% [markdown]
# **Figure 18.2.** Our runs: the mean over seeds, with a band from the lowest seed to the highest.

# %% tags=["hide-input"]
columns = {
    "start_linear": ("Untrained", "{:.1f}"),
    "top1_linear": ("Linear", "{:.1f}"),
    "top1_knn": ("kNN", "{:.1f}"),
    "final_rank": ("Effective rank", "{:.1f}"),
    "prior_distance": ("Distance from the prior", "{:.4f}"),
}
means = runs.groupby("approximation")[list(columns)].mean().loc[LABELS]
table = pd.DataFrame(
    {title: means[name].map(spec.format) for name, (title, spec) in columns.items()}
)
blocks_lead = {
    other: compute_contrast(
        runs,
        get_difference_weights(runs, runs.approximation == "blocks", runs.approximation == other),
    )
    for other in ("exact", "slices")
}
Markdown(
    f"{results.format_provenance(runs)}\n\n"
    f"{format_markdown(table.rename_axis('Estimator').reset_index())}\n\n"
    f"**Takeaway.** By the linear probe, blocks minus exact is {blocks_lead['exact']} points, and "
    f"blocks minus slices is {blocks_lead['slices']} (± half the 95% interval)."
)

# %% [markdown]
# The prediction holds here: with every seed, blocks end nearer to the exact estimator than slices do.
# These runs can show a large loss of accuracy, but three seeds cannot show that two estimators are
# equal. They are short, and all use one learning rate, which we chose with the exact estimator: a
# noisier gradient might catch up in a longer run. We did not train with LeJEPA's 1,024 slices, which
# at this batch size [take more work than the exact value](04_sliced_mmd.ipynb#What-slicing-costs-and-saves).
# Nor do the runs show a saving of time, since the encoder dominates a step.
