# %% [markdown]
# # Are my embeddings Gaussian?
#
# KerJEPA regularizes embeddings towards a prior, and this notebook tests the fit. It derives the
# normality statistics of LeJEPA's appendix (arXiv 2511.08544) from their integrals, measures which
# of them still work as the dimension grows, and then diagnoses a trained encoder.
# [Diagnosing embeddings](../docs/diagnosis.md) is the reference for the functions used here.

# %% tags=["parameters"]
# Parameters: change any, then run all cells. The next cell gives their ranges.
seed = 0
repeats = 50  # samples per rejection rate; four times as many for the level

# %%
import tempfile
import warnings
from pathlib import Path

warnings.filterwarnings("ignore", "IProgress not found")  # timm's progress bars are not used here

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from scipy import stats
from scipy.integrate import quad
from sklearn.datasets import load_iris

import kerjepa_core as kj
from kerjepa_core import normality
from kerjepa_core.checks import agree, holds
from kerjepa_core.parameters import read_parameters
from kerjepa_core.style import use_style

read_parameters(globals(), seed=int, repeats=(30, 100))
use_style()
rng = np.random.default_rng(seed)

# %% [markdown]
# ## The Gaussian integral
#
# The statistics depend on a sample only through its standardized residuals
# $Y_j = S^{-1/2}(X_j - \bar X)$, where the covariance $S$ is divided by $n$. If $X$ is Gaussian,
# the distribution of the $Y_j$ depends only on $n$ and $d$, so simulation gives exact p-values. Write
#
# $$\psi_n(t) = \frac1n\sum_j e^{it\cdot Y_j},\qquad R_n = \operatorname{Re}\psi_n,\qquad
# M_n(t) = \frac1n\sum_j e^{t\cdot Y_j}.$$
#
# Each statistic integrates products of these against a Gaussian weight. Completing the square
# gives the only integral we need, for real or complex $a$:
#
# $$I_\gamma(a) = \int e^{a\cdot t - \gamma\|t\|^2}dt
# = \Big(\frac\pi\gamma\Big)^{d/2} e^{a\cdot a/(4\gamma)}.$$
#
# **Check.** For every closed form below we sum the defining integral on a grid, for a skewed sample
# in the plane. The trapezoid rule is exact to rounding for such smooth, fast-decaying integrands.

# %%
x = rng.gamma(2, size=(12, 2))
n, d = x.shape
variances, axes = np.linalg.eigh(np.cov(x.T, bias=True))
y = (x - x.mean(0)) @ axes / np.sqrt(variances) @ axes.T

grid, step = np.linspace(-12, 12, 161, retstep=True)
t = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, d)
t2, ty = (t**2).sum(1), t @ y.T
psi, M = np.exp(1j * ty).mean(1), np.exp(ty).mean(1)


def integrate(values, gamma):
    """Integrate ``values`` on the grid against the weight exp(-gamma |t|^2)."""
    return np.exp(-gamma * t2) @ values * step**d


# %% [markdown]
# ## BHEP is an MMD
#
# **Claim.** With $w$ the density of $N(0, \beta^2 I)$,
#
# $$\begin{aligned}
# \mathrm{BHEP} &= n\int \big|\psi_n(t) - e^{-\|t\|^2/2}\big|^2 w(t)\,dt \\
# &= \frac1n\sum_{j,k} e^{-\beta^2\|Y_j - Y_k\|^2/2}
# - \frac{2}{(1+\beta^2)^{d/2}}\sum_j e^{-\frac{\beta^2\|Y_j\|^2}{2(1+\beta^2)}}
# + \frac{n}{(1+2\beta^2)^{d/2}}.
# \end{aligned}$$
#
# **Derivation.** Put $c = 1/(2\beta^2)$, so that $w = e^{-c\|t\|^2}/I_c(0)$, and expand the square.
# Its three terms are $I_c(i(Y_j - Y_k))$, $I_{c+1/2}(iY_j)$ and $I_{c+1}(0)$, each over $I_c(0)$.
#
# The first term is the Gaussian kernel $k$ with $\gamma = \beta^2/2$. The other two are its means
# $\mathbb E\,k(Y_j, Z)$ and $\mathbb E\,k(Z, Z')$ over standard normal $Z, Z'$. So BHEP is $n$
# times the V-statistic of the squared MMD between the residuals and $N(0, I)$, and the library
# computes it with the training loss. Henze and Zirkler's test is the choice
# $\beta = ((2d+1)n/4)^{1/(d+4)}/\sqrt2$.


# %%
def integrate_bhep(beta):
    difference = np.abs(psi - np.exp(-t2 / 2)) ** 2
    return n * integrate(difference, 1 / (2 * beta**2)) / (2 * np.pi * beta**2) ** (d / 2)


beta = 1.3
mmd = kj.MMD(kernel=kj.GaussianKernel(beta**2 / 2), prior=kj.GaussianPrior(1.0), estimator="v")
agree("BHEP is its integral", normality.bhep(x, beta).statistic, integrate_bhep(beta))
agree("n times the MMD is that integral", n * mmd(torch.tensor(y)), integrate_bhep(beta))
hz_beta = ((2 * d + 1) * n / 4) ** (1 / (d + 4)) / np.sqrt(2)
agree("Henze-Zirkler", normality.henze_zirkler(x).statistic, integrate_bhep(hz_beta))

# %% [markdown]
# ### Two misprints
#
# The appendix prints the closed form above, but its integral differs in two places. The target
# reads $e^{-\|t\|/2}$, without the square, which is a Cauchy distribution's characteristic function. The
# weight's exponent reads $-\|t\|^2/2$, without $\beta^2$, so $\beta$ would only rescale the result.
# For the sample $\pm1$, $\psi_n(t) = \cos t$, and at $\beta = 2$ both corrections are needed:


# %%
def integrate_two_points(power, width, beta=2.0):
    def integrand(t):
        weight = np.exp(-(t**2) / (2 * width**2)) / np.sqrt(2 * np.pi * beta**2)
        return (np.cos(t) - np.exp(-(t**power) / 2)) ** 2 * weight

    return 2 * 2 * quad(integrand, 0, 40, limit=200)[0]  # n = 2, and the integrand is even


closed_form = normality.bhep([[-1.0], [1.0]], 2.0).statistic
variants = pd.Series(
    {
        "as printed": integrate_two_points(power=1, width=1),
        "target corrected": integrate_two_points(power=2, width=1),
        "weight corrected": integrate_two_points(power=1, width=2),
        "both corrected": integrate_two_points(power=2, width=2),
    }
)
agree("both corrections give the closed form", variants["both corrected"], closed_form, rtol=1e-7)
holds("no other variant does", (variants[:3] - closed_form).abs() > 0.01)
variants.round(6).to_frame("integral")

# %% [markdown]
# ## The moment generating function
#
# **Claim.** For $\beta > 1$, with $p_{jk} = \|Y_j + Y_k\|^2$,
#
# $$n\int\big(M_n(t) - e^{\|t\|^2/2}\big)^2 e^{-\beta\|t\|^2}dt
# = \pi^{d/2}\Big[\sum_{j,k}\frac{e^{p_{jk}/(4\beta)}}{n\beta^{d/2}}
# - \sum_j\frac{2e^{\|Y_j\|^2/(4\beta-2)}}{(\beta-\frac12)^{d/2}}
# + \frac{n}{(\beta-1)^{d/2}}\Big].$$
#
# **Derivation.** The square's terms are $I_\beta(Y_j + Y_k)$, $I_{\beta-1/2}(Y_j)$ and
# $I_{\beta-1}(0)$. The last is finite only for $\beta > 1$.

# %%
expected = n * integrate((M - np.exp(t2 / 2)) ** 2, 2.5)
agree("the MGF statistic is its integral", normality.mgf(x, 2.5).statistic, expected)

# %% [markdown]
# ## Both functions at once
#
# A standard Gaussian has $R(t)M(t) = e^{-\|t\|^2/2}e^{\|t\|^2/2} = 1$, so
# $U_n = \sqrt n\,(R_nM_n - 1)$ should be small. A product of one exponential and one cosine
# integrates to
#
# $$\operatorname{Re} I_\gamma(a + ib) = \Big(\frac\pi\gamma\Big)^{d/2} e(a, b),\qquad
# e(a, b) = e^{(\|a\|^2 - \|b\|^2)/(4\gamma)}\cos\frac{a\cdot b}{2\gamma}.$$
#
# That is already the **simplified** statistic, which is signed and so is tested on both sides:
#
# $$\int U_n e^{-\gamma\|t\|^2}dt = \Big(\frac\pi\gamma\Big)^{d/2}\sqrt n\,
# \Big(\frac1{n^2}\sum_{j,k}e(Y_j, Y_k) - 1\Big).$$
#
# In $U_n^2$ the exponentials multiply to $e^{t\cdot(Y_j + Y_k)}$, and
# $2\cos u\cos v = \cos(u - v) + \cos(u + v)$ splits the cosines, which leaves $n^4$ terms:
#
# $$\int U_n^2 e^{-\gamma\|t\|^2}dt = \Big(\frac\pi\gamma\Big)^{d/2}\Big[\frac1{2n^3}
# \sum_{j,k,l,m}\sum_\pm e(Y_j + Y_k, Y_l \pm Y_m) - \frac2n\sum_{j,k}e(Y_j, Y_k) + n\Big].$$

# %%
U = np.sqrt(n) * (psi.real * M - 1)
agree("CF/MGF, simplified", normality.cf_mgf_simplified(x, 1.5).statistic, integrate(U, 1.5))
agree("CF/MGF", normality.cf_mgf(x, 1.5).statistic, integrate(U**2, 1.5))

# %% [markdown]
# ## Henze-Visagie: a differential equation
#
# Only $e^{\|t\|^2/2}$ solves $\nabla M = tM$ with $M(0) = 1$. This is Stein's identity for the test
# functions $e^{t\cdot y}$, which makes the statistic a relative of the KSD.
#
# **Derivation.** $\nabla M_n - tM_n$ is the mean of $(Y_j - t)e^{t\cdot Y_j}$. The factor
# $e^{t\cdot(Y_j + Y_k) - \gamma\|t\|^2}$ is $I_\gamma(Y_j + Y_k)$ times a Gaussian density with
# mean $(Y_j + Y_k)/(2\gamma)$ and covariance $I/(2\gamma)$. Averaging $(Y_j - t)\cdot(Y_k - t)$
# over that density gives
#
# $$n\int\|\nabla M_n - tM_n\|^2 e^{-\gamma\|t\|^2}dt = \frac1n\Big(\frac\pi\gamma\Big)^{d/2}
# \sum_{j,k} e^{p_{jk}/(4\gamma)}\Big(Y_j\cdot Y_k - \frac{p_{jk}}{2\gamma} + \frac d{2\gamma}
# + \frac{p_{jk}}{4\gamma^2}\Big).$$

# %%
difference = np.exp(ty) @ y / n - t * M[:, None]
expected = n * integrate((difference**2).sum(1), 2.5)
agree("Henze-Visagie is its integral", normality.henze_visagie(x, 2.5).statistic, expected)

# %% [markdown]
# ## Skewness and kurtosis
#
# Let $m_r(t)$ be the mean of $(t\cdot Y_j)^r$, the $r$-th moment of a projection, and average over
# $t \sim N(0, I)$. Pairing up the factors of $t$ (Isserlis' theorem) gives
#
# $$\mathbb E\,m_4 = 3b_2,\qquad \|\mathbb E\,t\,m_3\|^2 = 9\tilde b_1,\qquad
# \mathbb E\,m_3^2 = 6b_1 + 9\tilde b_1,$$
#
# where $b_2 = \frac1n\sum_j\|Y_j\|^4$ is Mardia's kurtosis,
# $\tilde b_1 = \|\frac1n\sum_j\|Y_j\|^2Y_j\|^2$ the Móri-Rohatgi-Székely skewness, and
# $b_1 = \frac1{n^2}\sum_{j,k}(Y_j\cdot Y_k)^3$ Mardia's skewness. Near $t = 0$ the first term of
# $M_n$ that standardizing has not fixed is $m_3/6$. So a narrow weight turns Henze-Visagie into a
# skewness test: $16\gamma^{2+d/2}\,\mathrm{HV}/(n\pi^{d/2}) \to 2b_1 + \tilde b_1$.


# %%
def compute_gaussian_mean(values):
    return integrate(values, 0.5) / (2 * np.pi) ** (d / 2)


b1, b2 = normality.mardia_skewness(x).statistic, normality.mardia_kurtosis(x).statistic
b1_tilde = normality.mori_rohatgi_szekely_skewness(x).statistic
m3, m4 = (ty**3).mean(1), (ty**4).mean(1)
agree("Mardia's kurtosis", 3 * b2, compute_gaussian_mean(m4))
agree(
    "Móri-Rohatgi-Székely skewness",
    9 * b1_tilde,
    (compute_gaussian_mean(t * m3[:, None]) ** 2).sum(),
)
agree("Mardia's skewness", 6 * b1 + 9 * b1_tilde, compute_gaussian_mean(m3**2))
gamma = 5000
scaled_statistic = (
    normality.henze_visagie(x, gamma).statistic * 16 * gamma ** (2 + d / 2) / np.pi ** (d / 2)
)
agree(
    "Henze-Visagie's limit", scaled_statistic / n, 2 * b1 + b1_tilde, rtol=0.01
)  # the error is O(1/gamma)

# %% [markdown]
# **A published value.** For Fisher's 50 *Iris setosa* flowers, the R package MVN reports a
# Henze-Zirkler statistic of 0.9488453.

# %%
statistic, pvalue = normality.henze_zirkler(load_iris().data[:50], draws=999)
agree("Henze-Zirkler on iris", statistic, 0.9488453, atol=5e-8)
print(f"p = {pvalue:.3f}")

# %% [markdown]
# ## Level and power
#
# We draw 40 points from four distributions and count rejections at the 5% level. Each has mean 0 and
# covariance $I$, so only its shape differs from the Gaussian. The first column of each panel is the level.
# The other cells use `repeats` samples, so with 50 their standard error is up to 7 points.

# %%
DISTRIBUTIONS = {
    "Gaussian": lambda n, d: rng.standard_normal((n, d)),
    "uniform": lambda n, d: rng.uniform(-np.sqrt(3), np.sqrt(3), (n, d)),
    "exponential": lambda n, d: rng.exponential(size=(n, d)) - 1,
    "Student-t": lambda n, d: rng.standard_normal((n, d)) * np.sqrt(3 / rng.chisquare(5, (n, 1))),
}
TESTS = {
    "BHEP": normality.bhep,
    "Henze-Zirkler": normality.henze_zirkler,
    "MGF": normality.mgf,
    "CF/MGF": normality.cf_mgf,
    "CF/MGF, simplified": normality.cf_mgf_simplified,
    "Henze-Visagie": normality.henze_visagie,
    "Mardia skewness": normality.mardia_skewness,
    "MRS skewness": normality.mori_rohatgi_szekely_skewness,
    "Mardia kurtosis": normality.mardia_kurtosis,
    "kj.diagnose": kj.diagnose,
}
draws = 599


def measure_rejection_rates(n, d):
    rates = {}
    for distribution, sample in DISTRIBUTIONS.items():
        samples = [sample(n, d) for _ in range(repeats * (4 if distribution == "Gaussian" else 1))]
        rates[distribution] = {
            name: 100 * np.mean([test(x, draws=draws).pvalue <= 0.05 for x in samples])
            for name, test in TESTS.items()
        }
    return pd.DataFrame(rates)


rates = {d: measure_rejection_rates(40, d) for d in (2, 8, 24)}

fig, panels = plt.subplots(1, 3, figsize=(9, 3.8), sharey=True)
for ax, (d, table) in zip(panels, rates.items(), strict=True):
    sns.heatmap(table, vmin=0, vmax=100, cmap="Blues", annot=True, fmt=".0f", cbar=False, ax=ax)
    ax.tick_params(axis="x", rotation=30)
    ax.set_title(f"% rejected, n = 40, d = {d}")
plt.show()

# %% [markdown]
# **Figure 14.1.** How often each test rejects each distribution, in percent, measured here on simulated samples.
# In the first column, 5 is nominal; in the others, higher is better.

# %%
# A level varies with the samples tested and with the null draws that they share.
levels = np.array([table["Gaussian"] for table in rates.values()]) / 100
max_rejections = stats.betabinom(4 * repeats, 0.05 * (draws + 1), 0.95 * (draws + 1)).ppf(1 - 1e-4)
holds("every level is within sampling error of 5%", levels <= max_rejections / (4 * repeats))
agree("the mean level", levels.mean(), 0.05, atol=0.02)

# %% [markdown]
# **Takeaway.** All hold their level, and none is best everywhere. The skewness tests cannot detect a
# symmetric distribution with light tails. Nor, at this size, can MGF, CF/MGF and Henze-Visagie,
# whose exponentials are dominated by the largest norms. Standardizing estimates $d(d+3)/2$
# parameters, so as $d$ nears $n$ all nine lose power against the uniform distribution, and
# Henze-Zirkler against every one. `kj.diagnose` does not standardize and keeps its power, though at
# $d = 2$ BHEP detects skewness better.
#
# ### Henze-Zirkler loses its power in high dimension
#
# Residuals lie about $\sqrt{2d}$ apart, and Henze and Zirkler's $\beta$ tends to $1/\sqrt2$, so
# each term with $j \ne k$ is near $e^{-d/2}$. Only the $n$ diagonal terms remain, and the statistic
# is 1 whatever the data. Like the unsliced training losses, BHEP needs $\beta^2$ of order $1/d$,
# which is the default of `bhep`.

# %%
dimensions = [2, 4, 8, 16, 32, 64, 96, 128]
fig, ax = plt.subplots()
for name in ("Henze-Zirkler", "BHEP"):
    values = [
        [TESTS[name](DISTRIBUTIONS["Gaussian"](256, d)).statistic for _ in range(8)]
        for d in dimensions
    ]
    variation = np.std(values, axis=1) / np.mean(values, axis=1)
    ax.loglog(dimensions, np.maximum(variation, 1e-15), "o-", label=name)
ax.axhspan(1e-16, 1e-15, color="0.85", label="rounding error or less")
ax.set(xlabel="dimension $d$ (n = 256)", ylabel="relative variation between samples")
ax.legend()
plt.show()

# %% [markdown]
# **Figure 14.2.** How much each statistic varies between Gaussian samples, measured here. A statistic
# that does not vary has no power.

# %%
skewed = DISTRIBUTIONS["exponential"](256, 128)
try:
    normality.henze_zirkler(skewed).pvalue
except normality.NoPowerError as error:
    print(error)
else:
    raise AssertionError("Henze-Zirkler should have no power at d = 128.")
holds("BHEP rejects the same exponential sample", normality.bhep(skewed, draws=99).pvalue <= 0.05)

# %% [markdown]
# ## A trained encoder
#
# The tests above allow any mean and covariance, and need $n > d$. Training targets the
# prior itself. `kj.diagnose` tests that, and classifies the deviation. We train the `demo` preset on
# scikit-learn's digits and diagnose held-out images, before and after the projector.

# %% tags=["trained"]
config = kj.Config(preset="demo", regularizer="mmd-analytic", seed=seed)
with tempfile.TemporaryDirectory() as directory:
    kj.train(config, Path(directory) / "run", progress=False)
    encoder = kj.TrainedEncoder(Path(directory) / "run", device="cpu")

features = encoder.features(encoder.dataset().val)
with torch.no_grad():
    embeddings = encoder.model.projector(features)

backbone = kj.diagnose(features)
print(backbone)
backbone.plot()
plt.show()

# %% [markdown]
# **Figure 14.3.** The backbone's features from our run, against a sample of the prior: the variance along
# each direction, the norms, and the least Gaussian projection.

# %% tags=["trained"]
projector = kj.diagnose(embeddings)
print(projector)
projector.plot()
plt.show()

# %% [markdown]
# **Figure 14.4.** The same for the projector's output, on which the regularizer acts.

# %%
holds("the projector is far closer to the prior", projector.discrepancy < backbone.discrepancy / 3)
rank_fractions = [
    result.effective_rank / result.prior_effective_rank for result in (backbone, projector)
]
holds("and uses more of its dimensions", rank_fractions[1] > rank_fractions[0])
holds("yet neither is a sample of it", max(backbone.pvalue, projector.pvalue) <= 0.05)

# %% [markdown]
# **Takeaway.** The regularizer acts on the projector's output, and only that comes near the prior.
# The backbone is not regularized, and its final layer norm gives all features a similar norm. Even
# the projector's output is rejected, as expected when images of one digit form a
# cluster. After training, read the findings and the discrepancy against its floor: the p-value
# says only that some difference is real.
