# %% [markdown]
# # Table 1: eleven regularizers on Imagenette
#
# *Paper: Section 5.*
#
# The paper trains ViT-S/8 for 800 epochs with each of eleven regularizers, and reports how often a
# linear classifier on the features is right. This notebook makes the same table from our far shorter
# runs, adds the controls that the paper lacks, and shows how each loss was tuned. It trains nothing:
# it reads the records in `runs/`. [The protocol](../docs/experiments.md) says how they were made.

# %% tags=["parameters"]
# Parameters: change any, then run all cells.
runs = None  # a directory of your own runs, instead of runs/
figures = None  # where to write the tables and figures, instead of out/figures/
pair = ["ksd-imq", "lejepa"]  # two methods; every other is compared with the second

# %%
import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from IPython.display import Markdown, display
from scipy import stats

from kerjepa_core import paths, results
from kerjepa_core.checks import agree, skipped
from kerjepa_core.choices import check_choice
from kerjepa_core.parameters import read_parameters
from kerjepa_core.results import COLOURS, PAPER
from kerjepa_core.results.contrasts import compute_contrast, get_difference_weights
from kerjepa_core.results.tables import (
    escape_markdown,
    format_latex,
    format_markdown,
    save_csv,
    save_text,
)
from kerjepa_core.style import save_figure, use_style

read_parameters(globals(), runs=str | None, figures=str | None, pair=object)
use_style(maths=False)
output_directory = Path(figures or paths.get_figures_directory())
all_runs = results.load_runs(runs)  # kj.read_runs, with extra columns for display
known_methods = {*PAPER.index, *results.CONTROLS, *all_runs.method}
if not isinstance(pair, list) or len(pair) != 2:
    raise ValueError(f"pair must list two methods, got {pair!r}. Give papermill a list with -y.")
for method in pair:
    check_choice("method", method, sorted(known_methods))

# %% [markdown]
# ## What the paper's error bars measure
#
# **Claim.** The ± beside each published accuracy is the error of scoring one model on a finite
# validation set. It does not say how far a second seed would land from the first.
#
# **Derivation.** A model that is right with probability $p$ gets a binomial number of $N$
# independent images right, so its measured accuracy has the standard error $\sqrt{p(1-p)/N}$.
#
# **Check.** With Imagenette's $N = 3925$, this gives all eleven published errors to the last digit.

# %%
binomial = np.sqrt(PAPER.top1 * (100 - PAPER.top1) / 3925)
agree("the published errors are binomial", binomial, PAPER.error, rtol=0, atol=0.005)  # rounding

# %% [markdown]
# **Takeaway.** The paper's table has no measure of the noise between seeds. Ours needs one.
#
# ## The table
#
# Each sweep whose name ends in `table` makes a column. A cell is the mean over seeds, in percent, ± the
# standard deviation between them. Runs share a cell only if they differ in nothing but their seed.
#
# We give two probes. The *linear* probe is fitted after training, and is our main measure. The *online*
# probe learns beside the encoder. It is what the paper reports, but a short run leaves it far behind.
#
# Some regularizers have a second stage of fresh seeds, which only [the verdicts](13_discussion.ipynb)
# use. So a difference there is a separate estimate from the same difference here.


# %%
def format_scores(scores):
    """The mean and, with several seeds, their standard deviation."""
    scores = scores.dropna()
    if scores.empty:
        return "no score"
    return (
        f"{scores.mean():.1f} ± {scores.std():.1f}" if len(scores) > 1 else f"{scores.mean():.1f}"
    )


def format_column(sweep, score):
    """One cell for each recipe, with the number of its runs that are unhealthy."""
    by_label = sweep.groupby("label", sort=False)
    unhealthy_counts = by_label.health.agg(lambda health: sum(health != "ok"))
    suffixes = unhealthy_counts.map(lambda count: f" ({count} unhealthy)" if count else "")
    cells = by_label[score].agg(format_scores) + suffixes
    if score == "top1_linear" and sweep.start_linear.notna().any():
        cells["untrained"] = format_scores(sweep.groupby("seed").start_linear.first())
    return cells


tables = results.split_sweeps(all_runs, "table")
tables = {name: results.label_recipes(sweep) for name, sweep in tables.items()}
models = {name: results.get_model_name(sweep) for name, sweep in tables.items()}
titles = {
    name: model if list(models.values()).count(model) == 1 else f"{model} ({name})"
    for name, model in models.items()
}
columns = {
    f"{titles[name]}: {probe}": format_column(sweep, f"top1_{probe}")
    for probe in ("linear", "online")
    for name, sweep in tables.items()
}
columns["The paper's: online"] = PAPER.apply(lambda row: f"{row.top1:.2f} ± {row.error}", axis=1)
table = pd.concat(columns, axis="columns").fillna("").rename_axis("Regularizer").reset_index()
table = table.sort_values("Regularizer", key=lambda names: names == "untrained", kind="stable")

csv_columns = ["run", "label", "seed", "top1_linear", "top1_online", "top1_knn", "health"]
table_runs = pd.concat([all_runs[:0], *tables.values()]).reindex(columns=csv_columns)
save_csv(output_directory / "table1.csv", table_runs)
save_text(output_directory / "table1.tex", format_latex(table))
notes = [
    f"**{escape_markdown(titles[name])}.** {results.format_provenance(sweep)}"
    for name, sweep in tables.items()
]
missing = results.format_missing_sweeps(
    tables, "cpu-table", "cpu-vit-table", "small-table", "paper-table"
)
caption = "Top-1 in percent. Our ± is the standard deviation over seeds, and the paper's its binomial error."
Markdown(
    save_text(output_directory / "table1.md", format_markdown(table), caption, *notes, missing)
)

# %%
fig, axes = plt.subplots(
    1, len(tables) + 1, figsize=(3.2 + 2.5 * len(tables), 4.4), sharey=True, squeeze=False
)
# The control without a regularizer would compress the axis.
plotted = [sweep[sweep.method != "no regularizer"] for sweep in tables.values()]
labels = list(dict.fromkeys([*PAPER.index, *(label for sweep in plotted for label in sweep.label)]))
for ax, name, sweep in zip(axes[0], tables, plotted, strict=False):
    colours = [COLOURS.get(method, "0.4") for method in sweep.method]
    ax.scatter(sweep.top1_linear, sweep.label.map(labels.index), c=colours, s=16, lw=0)
    means = sweep.groupby("label").top1_linear.mean()
    ax.plot(means, means.index.map(labels.index), "k|", ms=9)
    ax.set(
        title=f"Ours, on {tables[name].images.iloc[0]}\n{titles[name]}", xlabel="linear probe (%)"
    )
for index, (name, (top1, error)) in enumerate(PAPER.iterrows()):
    axes[0, -1].errorbar(top1, index, xerr=error, fmt="o", ms=4, color=COLOURS[name])
axes[0, -1].set(title="The paper's, on Imagenette\nViT-S/8, 800 epochs", xlabel="online probe (%)")
axes[0, 0].set_yticks(range(len(labels)), labels)
axes[0, 0].invert_yaxis()
save_figure(fig, output_directory / "table1")
plt.show()

# %% [markdown]
# **Figure 10.1.** Our runs, with a dot for each seed and a black mark at their mean, beside the paper's
# numbers with their binomial errors. The panels have different scales, so compare only within one.
#
# ## Which differences are more than noise
#
# Two runs with the same seed start from the same weights and see the same views, and all are scored on
# the same images. So we subtract seed by seed and image by image, and what the two share cancels. That
# is called *pairing*. Each cell below is a difference in the linear probe, ± half its 95% interval:
# the paired $t$ interval over seeds, widened by the variance over images.

# %%
first, second = pair


def compare_with_second(sweep):
    """Each recipe minus the second method of ``pair``, by label."""
    is_second = sweep.label == second
    differences = {
        label: compute_contrast(
            sweep, get_difference_weights(sweep, sweep.label == label, is_second)
        )
        for label in sweep.label.unique()
    }
    return {label: difference for label, difference in differences.items() if difference}


contrasts = {name: compare_with_second(sweep) for name, sweep in tables.items()}
paragraphs = ["There is nothing to compare."]
if columns := {
    titles[name]: pd.Series(column).map(str) for name, column in contrasts.items() if column
}:
    table = pd.concat(columns, axis="columns").fillna("").rename_axis(f"Minus {second}")
    paragraphs = [
        format_markdown(table.reset_index()),
        "Points of the linear probe, ± half the 95% interval.",
    ]
Markdown(save_text(output_directory / "table1-differences.md", *paragraphs))

# %% [markdown]
# **Check.** We recompute one difference from the stored result of each image. Without the variance over
# images, its p-value must be that of SciPy's paired $t$ test. `tests/results/test_contrasts.py` checks
# the coverage of the whole interval by simulation.

# %%
checkable = {
    name: column[first]
    for name, column in contrasts.items()
    if first in column and column[first].seed_count > 2 and tables[name].right_linear.notna().all()
}
if not checkable:
    skipped("the paired error", f"it needs three seeds of {first} and {second}, with their answers")
for name, contrast in checkable.items():
    correct = (
        tables[name].pivot(index="seed", columns="label", values="right_linear")[pair].dropna()
    )
    a, b = (100 * np.stack(correct[label]).mean(axis=1) for label in pair)  # one score per seed
    agree(f"{titles[name]}: the difference", contrast.value, (a - b).mean(), atol=0.002)
    p_value = contrast._replace(image_variance=0).compute_p_value(0)
    agree(
        "its p-value over seeds",
        p_value,
        stats.ttest_rel(a, b, alternative="greater").pvalue,
        atol=0.005,
    )

# %% tags=["hide-input"]
findings = []
for name, sweep in tables.items():
    means = sweep.groupby("label").top1_linear.mean().dropna()
    in_paper = means.index.isin(PAPER.index)
    regularizers, controls = means[in_paper], means[~in_paper]
    if len(regularizers) > 1:
        findings.append(
            f"{titles[name]}: {len(regularizers)} regularizers score from {regularizers.min():.1f}% "
            f"({regularizers.idxmin()}) to {regularizers.max():.1f}% ({regularizers.idxmax()})."
        )
    if len(controls):
        scores = ", ".join(f"{label} {top1:.1f}%" for label, top1 in controls.items())
        findings.append(f"Beside them: {scores}.")
    if first in contrasts[name]:
        findings.append(f"{first} minus {second} is {contrasts[name][first]} points.")
Markdown("**Takeaway.** " + escape_markdown(" ".join(findings) or "No table has been run."))

# %% [markdown]
# ## Tuning
#
# A loss can lose merely because its settings are poor. So each gets the same search: nine settings
# around its starting point. For ours these vary the kernel's bandwidth $\gamma$ and the weight
# $\lambda$. The runs are scored on a tenth of the *training* images, which are held out, so choosing
# among them does not touch the validation images.
#
# Theory says where to expect failure. If all embeddings are equal, the alignment is zero, and only the
# regularizer penalizes it. For a KSD that penalty is proportional to $\lambda\gamma$. With a small
# weight and a small $\gamma$ (a wide kernel), it is too weak, and the encoder *collapses* to a constant.
# That corner is the lower left of each panel.

# %%
AXIS_LABELS = {"weight_scale": "weight ×", "gamma_scale": "γ ×", "lr": "learning rate"}


def find_search_axes(method_runs):
    """Return the runs with ``regularizer_args`` as columns, and the two settings that vary."""
    options = pd.DataFrame(map(json.loads, method_runs.regularizer_args), index=method_runs.index)
    method_runs = method_runs.assign(**options)
    varying = [name for name in [*AXIS_LABELS, *options] if method_runs[name].nunique() > 1]
    return method_runs, list(dict.fromkeys([*varying, *AXIS_LABELS]))[:2]


def get_starting_point(method_runs, axes):
    """On each axis, the factor 1 if it was tried, and otherwise the middle value."""
    tried = [sorted(set(method_runs[axis])) for axis in axes]
    return [1 if 1 in values else values[len(values) // 2] for values in tried]


search_sweeps = results.split_sweeps(all_runs, "search")
searches = {
    name: {
        method: find_search_axes(method_runs)
        for method, method_runs in results.label_recipes(sweep).groupby("method", sort=False)
    }
    for name, sweep in search_sweeps.items()
}
for name, search in searches.items():
    row_count = math.ceil(len(search) / 4)
    fig, panels = plt.subplots(row_count, 4, figsize=(9, 2.05 * row_count), squeeze=False)
    best = search_sweeps[name].top1_linear.max()
    for ax, (method, (method_runs, axes)) in zip(panels.flat, search.items(), strict=False):
        cells = method_runs[method_runs.seed == method_runs.seed.min()].groupby(axes)
        grid = cells.top1_linear.mean().unstack()[::-1]
        stars = cells.health.agg(lambda health: "*" if any(health != "ok") else "")
        text = grid.map("{:.1f}".format) + stars.unstack()[::-1].fillna("")
        sns.heatmap(
            grid, annot=text, fmt="", cmap="Blues", vmin=best - 12, vmax=best, cbar=False, ax=ax
        )
        y, x = get_starting_point(method_runs, axes)
        corner = list(grid.columns).index(x), list(grid.index).index(y)
        ax.add_patch(plt.Rectangle(corner, 1, 1, fill=False, ec="#d55e00", lw=2))
        ylabel, xlabel = (AXIS_LABELS.get(axis, axis) for axis in axes)
        ax.set(title=method, ylabel=ylabel, xlabel=xlabel)
    for ax in panels.flat[len(search) :]:
        ax.set_axis_off()
    save_figure(fig, output_directory / f"sensitivity-{name}")
    plt.show()

# %% [markdown]
# **Figure 10.2.** Our search: the linear probe, in percent, on held-out images, from one seed. The frame
# marks each loss's starting point, and a star an unhealthy run. The baselines have settings of
# their own, under lightly's names.
#
# The best of nine noisy scores is partly luck. So a setting that leads the starting point by more than
# 1.5 points is run again, beside it, with three fresh seeds. It wins only if its lead on those seeds is
# beyond noise.

# %%
MIN_LEAD = 1.5

paragraphs = []
for name, search in searches.items():
    sweep, decisions = search_sweeps[name], []
    fresh = sweep[sweep.seed > sweep.seed.min()]
    for method, (method_runs, axes) in search.items():
        tried = method_runs[method_runs.seed == method_runs.seed.min()].dropna(subset="top1_linear")
        start = tried[(tried[axes] == get_starting_point(method_runs, axes)).all(axis="columns")]
        if start.empty:
            continue
        start, best = start.iloc[0], tried.loc[tried.top1_linear.idxmax()]
        lead = best.top1_linear - start.top1_linear
        weights = get_difference_weights(
            fresh, fresh.recipe == best.recipe, fresh.recipe == start.recipe
        )
        retest = compute_contrast(fresh, weights) if lead > MIN_LEAD else None
        wins = retest and retest.seed_count >= 3 and retest.value > retest.ci_half_width
        decisions.append(
            {
                "Method": method,
                "Start": f"{start.top1_linear:.1f}",
                "Best setting": ", ".join(
                    f"{AXIS_LABELS.get(axis, axis)} {best[axis]:g}" for axis in axes
                ),
                "Its lead": f"{lead:.1f}",
                "On fresh seeds": str(retest or "not run") if lead > MIN_LEAD else "",
                "Chosen": "best" if wins else "start",
            }
        )
    if decisions:
        decisions = pd.DataFrame(decisions)
        changed = ", ".join(decisions.Method[decisions.Chosen == "best"]) or "none"
        paragraphs += [format_markdown(decisions), results.format_provenance(sweep)]
        paragraphs.append(
            f"**Takeaway.** Of {len(decisions)} losses, these have a setting that beats their starting "
            f"point beyond noise: {escape_markdown(changed)}. "
            f"{sum(sweep.health != 'ok')} of {len(sweep)} runs were unhealthy."
        )
missing = results.format_missing_sweeps(searches, "cpu-search", "small-search", "paper-search")
Markdown(save_text(output_directory / "sensitivity.md", *paragraphs, missing))

# %% [markdown]
# ## Any other runs
#
# Runs need not come from one of our sweeps. Give a directory as the parameter `runs`, and whatever the
# chapters do not use is tabulated here, with the settings in which its runs differ.

# %%
REPORTED_ELSEWHERE = ("table", "search", "stability", "batch", "levers", "cpu-minutes", "cpu-avx2")
paragraphs = []
for name, sweep in all_runs.groupby("sweep"):
    if not name.endswith(REPORTED_ELSEWHERE):
        run_names = sweep.run.str.rpartition("/")[2]
        settings = results.describe_varying_settings(sweep, ignore=("regularizer",))
        sweep = sweep.assign(Settings=settings.where(settings.str.len() < 80, "see " + run_names))
        table = sweep.groupby("recipe", sort=False).agg(
            Regularizer=("method", "first"),
            Linear=("top1_linear", format_scores),
            kNN=("top1_knn", format_scores),
            Start=("start_linear", format_scores),
            Seeds=("seed", "size"),
            Settings=("Settings", "first"),
        )
        paragraphs += [results.format_provenance(sweep), format_markdown(table)]
display(
    Markdown(
        save_text(output_directory / "other-runs.md", *paragraphs or ["There are no other runs."])
    )
)
