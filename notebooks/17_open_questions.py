# %% [markdown]
# # What the paper leaves open
#
# *Paper: Section 7. The experiments are ours.*
#
# The paper ends with questions that it did not test. Three of them are within reach of small runs:
# whether the prior matters, whether the ranking survives when labels are scarce, and how the batch size
# changes the case for the closed form. [The protocol](../docs/experiments.md) describes the runs.

# %% tags=["parameters"]
# Parameters: change any, then run all cells.
runs = None  # a directory of your own runs, instead of runs/
figures = None  # where to write the tables and figures, instead of out/figures/

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import Markdown

from kerjepa_core import paths, results
from kerjepa_core.parameters import read_parameters
from kerjepa_core.results import COLOURS, MARKERS, PAPER
from kerjepa_core.results.contrasts import compute_contrast, get_closed_form_weights
from kerjepa_core.results.tables import escape_markdown, format_markdown, save_text
from kerjepa_core.style import save_figure, use_style

read_parameters(globals(), runs=str | None, figures=str | None)
use_style(maths=False)
output_directory = Path(figures or paths.get_figures_directory())
all_runs = results.load_runs(runs)
DISTANCES = {
    "prior_distance": "distance from the prior",
    "shape_distance": "the same, ignoring scale",
    "final_rank": "effective rank",
}
SHOTS = {"top1_1_shot": "1", "top1_5_shot": "5", "top1_10_shot": "10", "top1_linear": "all"}
all_runs = all_runs.reindex(columns=all_runs.columns.union([*DISTANCES, *SHOTS]))

# %% [markdown]
# ## Does the prior matter, or only the prevention of collapse?
#
# The regularizer shapes the projector's output, but the probe reads the backbone, some layers earlier.
# So there are two hypotheses. In one, the prior is a good target, and the nearer the embeddings come to it,
# the better the features. In the other, any loss that keeps embeddings apart is enough.
#
# The first hypothesis predicts that accuracy rises as the distance from the prior falls. Every run records
# that distance, by one metric for all losses: the [sliced MMD](04_sliced_mmd.ipynb). Embeddings that
# are merely too small are far from the prior, so we also measure it after rescaling them, from
# $N(0, I)$. The *effective rank* counts the directions that they use.
#
# Runs are comparable only if they had the same network, length, batch, dimension and scoring images, so
# we look within such groups. We leave out unhealthy runs, since both hypotheses say that those are bad.

# %%
measured = all_runs[all_runs.shape_distance.notna() & (all_runs.health == "ok")]
measured = measured[measured.minutes.isna()].drop_duplicates(["recipe", "seed"])
group_keys = ["preset", "fingerprint", "holdout", "epochs", "batch_size", "dim"]
groups = [group for _, group in measured.groupby(group_keys) if len(group) >= 12]
groups.sort(key=len, reverse=True)

if groups:
    fig, panels = plt.subplots(
        len(groups[:2]), 3, figsize=(9, 2.7 * len(groups[:2])), sharey="row", squeeze=False
    )
    palette = {method: COLOURS.get(method, "0.4") for method in [*COLOURS, *measured.method]}
    markers = {method: MARKERS.get(method, "o") for method in palette}
    for panel_row, group in zip(panels, groups, strict=False):
        for ax, (name, label) in zip(panel_row, DISTANCES.items(), strict=True):
            sns.scatterplot(
                group,
                x=name,
                y="top1_linear",
                hue="method",
                palette=palette,
                style="method",
                markers=markers,
                s=22,
                legend=False,
                ax=ax,
            )
            split = "held-out" if group.holdout.all() else "validation"
            is_log_scale = group[name].max() > 30 * group[name].min()
            ax.set(
                xscale="log" if is_log_scale else "linear",
                xlabel=label,
                ylabel=f"linear probe, {split} (%)",
            )
            ax.xaxis.set(major_formatter="{x:g}", minor_formatter="")
            ax.locator_params(axis="x", **{"numticks" if is_log_scale else "nbins": 4})
    plotted_methods = [
        method for method in palette if any((group.method == method).any() for group in groups[:2])
    ]
    handles = [
        plt.Line2D([], [], ls="", marker=markers[method], color=palette[method])
        for method in plotted_methods
    ]
    fig.legend(handles, plotted_methods, loc="outside lower center", ncols=6)
    save_figure(fig, output_directory / "prior-distance")
    plt.show()

# %% [markdown]
# **Figure 17.1.** Our runs, a dot for each, from the largest groups of comparable ones. The baselines
# have no prior, so they are missing on the left.
#
# The table gives *rank correlations* with accuracy: +1 if the two always rise together, -1 if one always
# falls as the other rises, and 0 if they are unrelated. A cluster of half-collapsed runs could make a
# correlation by itself, so we repeat it for the better half of the runs. The first hypothesis needs a clearly
# negative number for the distance, say below -0.3, both times.
#
# A confounder can also move both. Few slices make the gradient noisy, which may cost accuracy *and*
# keep the embeddings from the prior. So the column "equal slices" compares each run only with those
# that have its number of slices.

# %%
table_rows = []
for group in groups:
    run, columns = group.iloc[0], [*DISTANCES, "top1_linear"]
    description = f"{results.get_model_name(group)}, {run.epochs}-epoch runs, batch {run.batch_size}, d = {run.dim}"
    better_half = group[group.top1_linear >= group.top1_linear.median()]
    ranks = group[columns].astype(float).rank()
    within_slicing = ranks - ranks.groupby(group.slicing).transform("mean")
    overall, in_better_half = (
        subset[columns].corr("spearman").top1_linear for subset in (group, better_half)
    )
    table_rows.append(
        {
            "Distance": overall.prior_distance,
            "In the better half": in_better_half.prior_distance,
            "At equal slices": within_slicing.corr().top1_linear.prior_distance,
            "Ignoring scale": overall.shape_distance,
            "Effective rank": overall.final_rank,
            "Runs": str(len(group)),
            "Group": f"{description}, held out" if run.holdout else description,
        }
    )
paragraphs = [results.format_missing_sweeps({}, "cpu-search")]
if table_rows:
    correlations = pd.DataFrame(table_rows)
    supports_prior = correlations[["Distance", "In the better half"]].max(axis="columns") < -0.3
    paragraphs = [
        format_markdown(correlations.map(lambda v: v if isinstance(v, str) else f"{v:+z.2f}"))
    ]
    takeaway = (
        f"**Takeaway.** In the largest group, runs nearer the prior "
        f"{'do score higher' if supports_prior[0] else 'do not score clearly higher'}: the correlation is "
        f"{correlations.Distance[0]:+z.2f}, and {correlations['In the better half'][0]:+z.2f} in the better half. "
        f"The first hypothesis passes our test in {supports_prior.sum()} of the {len(correlations)} groups."
    )
    if supports_prior.any():
        medians = correlations[supports_prior].median(numeric_only=True)
        takeaway += (
            f" In those the median correlation is {medians.Distance:+z.2f}, and "
            f"{medians['At equal slices']:+z.2f} at equal slices; with the rank it is "
            f"{medians['Effective rank']:+z.2f}."
        )
    paragraphs.append(takeaway)
Markdown(save_text(output_directory / "prior-distance.md", *paragraphs))

# %% [markdown]
# ## Does the ranking hold with few labels?
#
# The point of learning without labels is to need few of them afterwards. So each run of Table 1 also
# fits its linear probe on only 1, 5 and 10 labelled images of each class. It does so for ten random
# choices of those images, the same for every run, and keeps the mean.

# %%
tables = results.split_sweeps(all_runs[all_runs.top1_1_shot.notna()], "table")
paragraphs = []
for name, sweep in tables.items():
    means = results.label_recipes(sweep).groupby("label")[list(SHOTS)].mean().rename(columns=SHOTS)
    means = means.sort_values("all", ascending=False)
    regularizers = means[means.index.isin(PAPER.index)]
    table = means.map("{:.1f}".format).rename_axis("Labels in each class").reset_index()
    paragraphs += [
        f"**{escape_markdown(results.get_model_name(sweep))}.** {results.format_provenance(sweep)}",
        format_markdown(table),
    ]
    if len(regularizers) > 2:
        rank_correlations = regularizers.corr("spearman")["all"]
        paragraphs.append(
            "**Takeaway.** The regularizers' order with all labels has a rank correlation of "
            + ", ".join(f"{rank_correlations[n]:+z.2f} with that at {n}" for n in ("1", "5", "10"))
            + f". With 1 label per class, {regularizers['1'].idxmax()} leads, and they span "
            f"{regularizers['1'].max() - regularizers['1'].min():.1f} points; with all, {regularizers['all'].idxmax()} leads, "
            f"and they span {regularizers['all'].max() - regularizers['all'].min():.1f}."
        )

        fig, ax = plt.subplots(figsize=(6.4, 3.4))
        for method, scores in (
            (means - regularizers.mean()).drop("no regularizer", errors="ignore").iterrows()
        ):
            style = MARKERS.get(method, "o") + ("-" if method in PAPER.index else "--")
            ax.plot(scores, style, ms=4, color=COLOURS.get(method, "0.4"), label=method)
        ax.set(
            title=results.get_model_name(sweep),
            xlabel="labels per class",
            ylabel="points above the mean regularizer",
        )
        fig.legend(loc="outside right center")
        save_figure(fig, output_directory / f"few-labels-{name}")
        plt.show()

# %% [markdown]
# **Figure 17.2.** Our runs: each method's accuracy, minus the mean of the eleven regularizers, as labels become
# plentiful. Lines that cross are a ranking that changes.

# %%
Markdown(
    save_text(
        output_directory / "few-labels.md",
        *paragraphs,
        results.format_missing_sweeps(tables, "cpu-table", "cpu-vit-table"),
    )
)

# %% [markdown]
# ## Closed forms and slices, by batch size
#
# A small batch is a noisy sample of the embeddings' distribution. That noise might dominate the noise of the
# directions, and then the closed form would gain nothing. Every run here has the same number of epochs
# and the same learning rate, so a smaller batch also takes more steps. Compare within a batch size.

# %%
plt.rcParams["figure.constrained_layout.use"] = False  # seaborn lays out its grids itself
batches = results.split_sweeps(all_runs[all_runs.family.notna()], "batch")
batches = {name: sweep for name, sweep in batches.items() if name != "large-batch"}  # notebook 18
for name, sweep in batches.items():
    panels = sns.catplot(
        sweep,
        x="batch_size",
        y="top1_linear",
        col="family",
        kind="point",
        markersize=3,
        linewidth=1.2,
        height=2.7,
        **results.get_slice_plot_options(sweep),
    )
    panels.set_titles("Sliced {col_name}").set_axis_labels("batch size", "linear probe (%)")
    panels.legend.set_title("slices")
    save_figure(panels.figure, output_directory / name)
    plt.show()

# %% [markdown]
# **Figure 17.3.** Our runs: the mean over seeds, with bars from the lowest seed to the highest.

# %%
paragraphs = []
for sweep in batches.values():
    leads = pd.DataFrame(
        {
            f"Closed form minus {slices:g} slices": {
                size: compute_contrast(group, get_closed_form_weights(group, slices))
                for size, group in sweep.groupby("batch_size")
            }
            for slices in sorted(set(sweep.slices.dropna()))
        }
    ).dropna()
    if not leads.empty:
        paragraphs += [
            results.format_provenance(sweep),
            format_markdown(leads.rename_axis("Batch").reset_index()),
        ]
        sentences = [
            f"{label} is {column.iloc[0]} points at batch {column.index[0]}, and {column.iloc[-1]} at {column.index[-1]}."
            for label, column in leads.items()
        ]
        smallest_batch_lead = leads.iloc[0, 0]
        verb = (
            "keeps a clear"
            if smallest_batch_lead.value > smallest_batch_lead.ci_half_width
            else "has no clear"
        )
        answer = f"At the smallest batch, the closed form {verb} lead over the fewest slices."
        paragraphs += [
            "Points, ± half the 95% interval.",
            " ".join(["**Takeaway.**", answer, *sentences]),
        ]
Markdown(
    save_text(
        output_directory / "batch-size.md",
        *paragraphs,
        results.format_missing_sweeps(batches, "cpu-batch"),
    )
)
