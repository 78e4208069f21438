# %% [markdown]
# # What the experiments do and do not show
#
# *Paper: Sections 6 and 7.*
#
# The earlier notebooks check the paper's theorems, which hold or fail exactly. Its empirical claims
# can only be tested statistically. Here each gets a verdict, computed from `runs/` by [the protocol's
# rules](../docs/experiments.md#Verdicts). **A verdict holds at the scale of its runs.** "Not
# supported" on a small model trained briefly does not refute the paper at 800 epochs, and "supported"
# does not confirm it there.
#
# We have a summary of the paper and not its text, so each claim is our reading of that summary.

# %% tags=["parameters"]
# Parameters: change any, then run all cells.
runs = None  # a directory of your own runs, instead of runs/
figures = None  # where to write the tables and figures, instead of out/figures/
margin = 1.65  # the largest difference that counts as small: the range of the paper's own table

# %%
import itertools
from bisect import bisect
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from IPython.display import Markdown
from scipy import stats

import kerjepa_core as kj
from kerjepa_core import paths, results
from kerjepa_core.checks import holds
from kerjepa_core.parameters import read_parameters
from kerjepa_core.results import PAPER
from kerjepa_core.results.contrasts import (
    compute_contrast,
    compute_curve_metrics,
    get_closed_form_weights,
    get_difference_weights,
)
from kerjepa_core.results.tables import escape_markdown, format_markdown, save_csv, save_text
from kerjepa_core.style import use_style

read_parameters(globals(), runs=str | None, figures=str | None, margin=(0.1, 10.0))
use_style(maths=False)
output_directory = Path(figures or paths.get_figures_directory())
load_runs = partial(results.load_runs, runs, second_stage=True)
all_runs = load_runs().join(compute_curve_metrics(load_runs(per="point")), on="run")

# %% [markdown]
# ## The rules
#
# A claim says that some *contrasts*, or differences between methods, lie between two bounds. "A beats B"
# says that A minus B lies between 0 and infinity. "A and B score alike" says that it lies between minus
# and plus `margin`. Each contrast gets a paired $t$ test over seeds, with the variance over images added.
#
# A *p-value* is the probability that noise alone would give evidence this strong. To be **supported**, a
# claim needs a small p-value for every contrast and every bound. To be **not supported**, it needs one
# contrast that is clearly out of bounds. If neither is clear, it is **undecided**.
#
# With twenty claims, one would pass a test at 5% by chance. *Holm's method* prevents that. It takes the
# claims in order of their p-values, and divides the significance level by the number that remain.
#
# Some claims got more seeds after a first look at the runs, in the protocol's *second stage*. The first
# stage's data decided which and how many, so those claims are judged on the fresh seeds alone. Since a
# claim could be tested twice, we also halve the level for all claims.

# %%
SIGNIFICANCE_LEVEL = 0.025 / 2  # one side of a 95% interval, shared between two stages
MIN_SEEDS, MAX_SEEDS = 3, 1000


class Claim(NamedTuple):
    """The statement that every contrast lies between two bounds. A missing contrast is None."""

    text: str
    contrasts: dict
    lower_bound: float = 0.0
    upper_bound: float = np.inf

    @property
    def is_testable(self):
        return all(c and c.seed_count >= MIN_SEEDS for c in self.contrasts.values())

    def compute_evidence(self, seed_count=0):
        """The verdict that the data favour and its p-value, extrapolated to ``seed_count`` seeds."""
        contrasts = [c.extrapolate(max(seed_count, c.seed_count)) for c in self.contrasts.values()]
        p_inside = np.array(
            [
                (c.compute_p_value(self.lower_bound), 1 - c.compute_p_value(self.upper_bound))
                for c in contrasts
            ]
        )
        p_values = {
            "supported": p_inside.max(),
            "not supported": len(contrasts) * (1 - p_inside).min(),
        }
        return min(p_values.items(), key=lambda item: item[1])

    def estimate_required_seeds(self, level):
        """Find by bisection the fewest seeds whose p-value would be at most ``level``."""
        current = min(c.seed_count for c in self.contrasts.values())
        required = bisect(
            range(MAX_SEEDS + 1), -level, lo=current + 1, key=lambda n: -self.compute_evidence(n)[1]
        )
        if required > MAX_SEEDS:
            return f"over {MAX_SEEDS}"
        return f'about {required}, for "{self.compute_evidence(required)[0]}"'

    def find_weakest_contrast(self):
        """The name of the contrast that is least far inside the bounds."""
        values = {name: contrast.value for name, contrast in self.contrasts.items()}
        return min(
            values, key=lambda n: min(values[n] - self.lower_bound, self.upper_bound - values[n])
        )


def judge_claims(claims):
    """Apply Holm's method. Return each claim's verdict and, if undecided, the seeds required."""
    verdicts, failed_level = {}, None
    for rank, key in enumerate(sorted(claims, key=lambda key: claims[key].compute_evidence()[1])):
        verdict, p_value = claims[key].compute_evidence()
        level = SIGNIFICANCE_LEVEL / (len(claims) - rank)
        if failed_level is None and p_value <= level:
            verdicts[key] = verdict, ""
        else:
            failed_level = failed_level or level  # every later claim is undecided too
            verdicts[key] = "undecided", claims[key].estimate_required_seeds(failed_level)
    return verdicts


# %% [markdown]
# **Check.** The rules must give few false positives, and still detect a real difference. We simulate two
# methods near 91%, with a known true difference. As in real runs, some images are hard for both methods,
# and some are easier for one of them.

# %%
rng = np.random.default_rng(0)


def simulate_contrast(true_difference, seed_count, image_count=3925):
    difficulty = 0.95 * rng.standard_normal(image_count) + 0.07 * rng.standard_normal(
        (2, 1, image_count)
    )
    difficulty = difficulty + np.sqrt(1 - 0.95**2 - 0.07**2) * rng.standard_normal(
        (2, seed_count, image_count)
    )
    means = 91.13 + np.array([[true_difference], [0]]) + 0.2 * rng.standard_normal((2, seed_count))
    correct = (difficulty < stats.norm.ppf(means / 100)[..., None]).reshape(-1, image_count)
    table = pd.DataFrame(itertools.product("ab", range(seed_count)), columns=["recipe", "seed"])
    table = table.assign(top1_linear=100 * correct.mean(1), right_linear=list(correct))
    return compute_contrast(table, pd.Series({"a": 1, "b": -1}))


def estimate_power(true_difference, seed_count, trial_count):
    """The percentage of simulated trials whose verdict is "supported"."""
    claims = (
        Claim("", {0: simulate_contrast(true_difference, seed_count)}) for _ in range(trial_count)
    )
    return 100 * np.mean([judge_claims({0: claim})[0][0] == "supported" for claim in claims])


paper_lead = PAPER.top1["ksd-imq"] - PAPER.top1["lejepa"]
true_differences = [0, 0.4, paper_lead, 1.2]
power = {
    seed_count: [
        estimate_power(value, seed_count, 60 if value else 150) for value in true_differences
    ]
    for seed_count in (3, 5, 12)
}
false_positive_rate = np.mean([rates[0] for rates in power.values()])
holds("with no true difference, under 5% of trials support one", false_positive_rate < 5)
holds("with 12 seeds, the paper's own difference is detected in over 90%", power[12][2] > 90)

# %% tags=["hide-input"]
fig, ax = plt.subplots(figsize=(5.0, 2.6))
for seed_count, rates in power.items():
    ax.plot(true_differences, rates, "o-", label=f"{seed_count} seeds")
ax.axvline(paper_lead, color="0.35", ls=":")
ax.set(xlabel="true difference (points)", ylabel='verdict "supported" (%)')
ax.legend(loc="upper left")
plt.show()

# %% [markdown]
# **Figure 13.1.** Simulated, not measured: how often the rules support a difference of a given true size.
# The dotted line is the paper's lead of `ksd-imq` over `lejepa`.
#
# ## The claims
#
# First those that rest on [Table 1](10_table.ipynb). Scores are the linear probe's, except where a
# claim is about the course of training. `mmd-analytic` counts as heavy-tailed, since
# [slicing gives its kernel a heavy tail](04_sliced_mmd.ipynb#Slicing-gives-the-Gaussian-kernel-a-heavy-tail).

# %%
LAPLACE_VARIANTS = {"lejepa": "mmd-finite-laplace"}
LAPLACE_VARIANTS |= {name: f"{name}-laplace" for name in ("ksd", "ksd-imq", "ksd-finite")}
PRIOR_CLAIM = "The choice of prior matters little"

# Each is keyed by (study, claim's text). The linear probe decides; the online probe is only shown.
claims, online_claims, stages = {}, {}, {}
remarks, judged_sweeps = {}, set()


def add_study(study, sweep, create_claims):
    """Take each claim from the second stage if that can test it, and otherwise from the first."""
    judged_sweeps.update(sweep.sweep)
    for stage in (1, 2):
        linear, online = (
            create_claims(sweep, stage, probe) for probe in ("top1_linear", "top1_online")
        )
        for claim, online_claim in zip(linear, online, strict=True):
            if stage == 1 or claim.is_testable:
                key = study, claim.text
                claims[key], online_claims[key], stages[key] = claim, online_claim, stage


def compare_methods(sweep, stage, first, second, score="top1_linear"):
    """The mean of the ``first`` methods minus that of the ``second``; None unless all were run."""
    if not {*first, *second} <= set(sweep.method):
        return None
    weights = get_difference_weights(sweep, sweep.method.isin(first), sweep.method.isin(second))
    return compute_contrast(sweep[sweep.stage == stage], weights, score)


def create_table_claims(sweep, stage, probe):
    compare = partial(compare_methods, sweep, stage, score=probe)

    def compare_pairs(pairs):
        return {f"{a} minus {b}": compare([a], [b]) for a, b in pairs}

    names = list(PAPER.index)
    gaussian, laplace = zip(*LAPLACE_VARIANTS.items(), strict=True)
    light, heavy, finite = ["mmd", "ksd"], ["mmd-analytic", "ksd-imq"], ["lejepa", "ksd-finite"]
    return [
        Claim("KSD with the IMQ kernel beats LeJEPA", compare_pairs([("ksd-imq", "lejepa")])),
        Claim(
            "It is the best of the eleven regularizers",
            compare_pairs(("ksd-imq", name) for name in names if name != "ksd-imq"),
        ),
        Claim(
            "All eleven regularizers score alike",
            compare_pairs(itertools.combinations(names, 2)),
            -margin,
            margin,
        ),
        Claim(
            "A heavy-tailed kernel is not needed",
            {"light minus heavy": compare(light, heavy)},
            -margin,
        ),
        Claim(PRIOR_CLAIM, {"Gaussian minus Laplace": compare(gaussian, laplace)}, -margin, margin),
        Claim(
            "Unsliced losses learn faster at first",
            {"early, unsliced minus finite": compare(light, finite, score="early")},
        ),
    ]


for name, sweep in results.split_sweeps(all_runs, "table").items():
    sweep = sweep[sweep.method.isin(PAPER.index)]
    if (
        len(sweep) and sweep.recipe.nunique() == sweep.method.nunique()
    ):  # one recipe per regularizer
        study = f"Table 1, {results.get_model_name(sweep)} ({name})"
        add_study(study, sweep, create_table_claims)
        by_regularizer = {
            gaussian: compare_methods(sweep, stages[study, PRIOR_CLAIM], [gaussian], [laplace])
            for gaussian, laplace in LAPLACE_VARIANTS.items()
        }
        if all(by_regularizer.values()):
            values = ", ".join(
                f"{method} {contrast}" for method, contrast in by_regularizer.items()
            )
            remarks[study] = f"Gaussian minus Laplace is a mean. One by one, it is: {values}."

# %% [markdown]
# Then those that rest on [the stability grid](11_stability.ipynb). Each contrast is a mean over all the
# settings that it does not name, so it uses only the seeds that have run every one of those.


# %%
def create_stability_claims(grid, stage, probe):
    min_slices, is_closed_form = grid.slices.min(), grid.slices.isna()
    high_d, low_d = grid.dim == grid.dim.max(), grid.dim == grid.dim.min()
    short, long = grid.epochs == grid.epochs.min(), grid.epochs == grid.epochs.max()
    estimate = partial(compute_contrast, grid[grid.stage == stage], score=probe)
    get_lead_weights = partial(get_closed_form_weights, grid, min_slices)

    by_slices = {
        f"over {slices:g} slices": estimate(get_closed_form_weights(grid, slices))
        for slices in sorted(set(grid.slices.dropna()))
    }
    by_family = {
        f"lead in the {family}": estimate(get_lead_weights(grid.family == family))
        for family in ("MMD", "KSD")
    }
    lead = get_lead_weights()
    lead_by_dimension = get_lead_weights(high_d) - get_lead_weights(low_d)
    lead_by_horizon = get_lead_weights(short) - get_lead_weights(long)
    closed_form_by_dimension = get_difference_weights(
        grid, is_closed_form & high_d, is_closed_form & low_d
    )
    return [
        Claim("The closed form is the most accurate", by_slices),
        Claim("Too few slices slow convergence", {"early lead": estimate(lead, score="early")}),
        Claim(
            "Too few slices make training less stable",
            {"added instability": estimate(-lead, score="instability")},
        ),
        Claim(
            "They cost more accuracy in high dimension",
            {f"lead over {min_slices:g} slices, high minus low d": estimate(lead_by_dimension)},
        ),
        Claim(
            "They cost more stability in high dimension",
            {
                "added instability, high minus low d": estimate(
                    -lead_by_dimension, score="instability"
                )
            },
        ),
        Claim(
            "They cost most in short runs", {"lead, short minus long": estimate(lead_by_horizon)}
        ),
        Claim("MMD and KSD both lose from too few slices", by_family),
        Claim(
            "With the closed form, d does not matter",
            {"high minus low d": estimate(closed_form_by_dimension)},
            -margin,
            margin,
        ),
    ]


for name, sweep in results.split_sweeps(all_runs, "stability").items():
    axis_sizes = sweep[["family", "dim", "slicing", "epochs"]].nunique()
    if sweep.recipe.nunique() == axis_sizes.prod() and axis_sizes.min() > 1:  # a full grid
        study = f"Stability, {results.get_model_name(sweep)} ({name})"
        add_study(study, sweep, create_stability_claims)

# %% [markdown]
# The last claim needs no training. The paper says that the gradient of a finite-sliced loss gets noisier
# as $d$ grows. We sample 128 slices repeatedly on one batch, and measure how far the gradient deviates
# from the closed form's. A seed is a new batch. A weight can rescale a gradient arbitrarily, so what counts
# is the variance *relative* to the squared gradient. We print the absolute variance too.


# %%
def compute_gradient(loss, z):
    return torch.autograd.grad(loss(z.requires_grad_()), z)[0]


rows = []
for name, d, seed in itertools.product(["SlicedMMD", "SlicedKSD"], [16, 128, 1024], range(5)):
    z = 0.5 * torch.randn(64, d, generator=torch.manual_seed(seed))
    exact = compute_gradient(getattr(kj, name)(), z)
    finite_loss = getattr(kj, name)(slices=128, knots=21)
    variance = np.mean(
        [(compute_gradient(finite_loss, z) - exact).square().sum() for _ in range(8)]
    )
    log_relative = np.log10(variance / exact.square().sum().item())
    rows.append((f"{name} {d}", d, seed, variance, log_relative))
noise = pd.DataFrame(rows, columns=["recipe", "d", "seed", "variance", "log_relative"])
for d, group in noise.groupby("d"):
    print(
        f"d = {d:4}: variance {group.variance.mean():.1e}, relative {10 ** group.log_relative.mean():.2g}"
    )

increases = {
    f"log10 of it, d = {high} minus {low}": compute_contrast(
        noise, get_difference_weights(noise, noise.d == high, noise.d == low), "log_relative"
    )
    for low, high in [(16, 128), (128, 1024)]
}
claim = Claim("The gradient's relative noise grows with d", increases)
claims["One step, on random batches", claim.text] = claim

# %% [markdown]
# ## The verdicts
#
# Contrasts are in points of accuracy unless they say otherwise. The last column is the number of seeds
# that would decide an undecided claim, and which way, if its contrasts and their noise stayed as measured.
# A contrast's own interval can exclude a bound while the claim is undecided, since the verdict also
# corrects for the number of contrasts and claims.
#
# The paper used the online probe, so the same contrast by that probe stands beside the evidence. It
# decides nothing, but a reader should see where the two probes disagree.

# %%
verdicts = judge_claims({key: claim for key, claim in claims.items() if claim.is_testable})


def format_verdict(key):
    """The cells of a claim's row, from its verdict onward."""
    claim = claims[key]
    if not all(claim.contrasts.values()):
        return ["not run", "", "", "", "", ""]
    verdict, required_seeds = verdicts.get(key, ("needs three seeds", ""))
    name = claim.find_weakest_contrast()
    contrast, online = claim.contrasts[name], online_claims.get(key, claim).contrasts[name]
    online_text = str(online) if online and online.value != contrast.value else ""
    sample = [str(stages.get(key, 1)), str(contrast.seed_count)]
    return [verdict, f"{name}: {contrast}", online_text, *sample, required_seeds]


columns = [
    "Study",
    "Claim",
    "Verdict",
    "Evidence",
    "Online probe",
    "Stage",
    "Seeds",
    "Seeds needed",
]
table = pd.DataFrame([[*key, *format_verdict(key)] for key in claims], columns=columns)
save_csv(output_directory / "verdicts.csv", table)

paragraphs = [
    "The evidence is the contrast least favourable to the claim, ± half its 95% interval. Stage 1 has "
    "the seeds of the tables and figures, and stage 2 only fresh ones. Beside a contrast of the linear "
    "probe stands the same contrast by the paper's probe, the online one."
]
for study, rows in table.groupby("Study", sort=False):
    paragraphs += [
        f"**{escape_markdown(study)}**",
        format_markdown(rows.iloc[:, 1:]),
        remarks.get(study, ""),
    ]
counts = Counter(verdict for verdict, _ in verdicts.values())
paragraphs.append(
    f"**Takeaway.** Of {len(verdicts)} verdicts, {counts['supported']} are supported, "
    f"{counts['not supported']} are not supported and {counts['undecided']} are undecided. "
    "An undecided claim is neither confirmed nor refuted."
)
online_evidence = {
    key: claim.compute_evidence() for key, claim in online_claims.items() if claim.is_testable
}
contradicted = [
    f'"{text}" in {study}'
    for (study, text), (verdict, p_value) in online_evidence.items()
    if verdict == "not supported" and p_value < 0.025
]
if contradicted:
    paragraphs.append(
        "The online probe speaks against these, at 2.5% and with no correction for the number of "
        f"claims: {escape_markdown('; '.join(contradicted))}."
    )
if unjudged := sorted(set(all_runs.sweep) - judged_sweeps):
    paragraphs.append(
        f"**Not judged:** {escape_markdown(', '.join(unjudged))}. A sweep is judged if its name ends in `table` and "
        "it has one recipe for each of its regularizers of Table 1, or ends in `stability` and it is a full grid."
    )
planned = [
    f"{model}-{kind}" for kind in ("table", "stability") for model in ("cpu", "small", "paper")
]
missing = results.format_missing_sweeps(all_runs.sweep, "cpu-vit-table", *planned)
Markdown(save_text(output_directory / "verdicts.md", *paragraphs, missing))

# %% [markdown]
# ## What no run here can show
#
# - **That one regularizer is better than another, rather than better tuned.** Each had the same search of
#   nine settings, but the network, the views and the learning rate were chosen with `ksd-imq`. The
#   paper's settings are unknown to us.
# - **That slicing must be slow.** The stability grid keeps one weight and one learning rate for all
#   slices and dimensions. A noisier gradient might prefer others.
# - **That any of this lasts at scale.** Imagenette has ten easy classes and under ten thousand
#   training images. Nothing here tests large models, detection or segmentation, and the paper says the
#   same of itself.
# - **What happens at very large batches.** The closed forms cost $n^2 d$ for a batch of $n$. Every run
#   here has a small one. [Notebook 18](18_large_batches.ipynb) compares the linear-time estimators.
#
# Three questions that the paper leaves open have [a notebook of their own](17_open_questions.ipynb).
