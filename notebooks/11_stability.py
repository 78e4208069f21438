# %% [markdown]
# # Stability: finite against analytic slicing
#
# *Paper: Section 5.*
#
# A finite-sliced loss looks at the embeddings along a few random directions, sampled anew at each
# step. The closed form, which the paper calls *analytic*, is its mean over all directions. Both aim at
# the same target, so what separates their learning curves is the noise of the directions. The paper
# reports that this noise slows and destabilizes training, more so in high dimension, for MMD and KSD alike.
#
# The grid is the paper's: two families (the sliced MMD and the sliced KSD), three dimensions, three
# numbers of slices and the closed form, and three lengths of training, or *horizons*. Each horizon is a
# separate run, not the start of a longer one.
# [The protocol](../docs/experiments.md) has the details.

# %% tags=["parameters"]
# Parameters: change any, then run all cells.
runs = None  # a directory of your own runs, instead of runs/
figures = None  # where to write the tables and figures, instead of out/figures/
families = ["MMD", "KSD"]

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from IPython.display import Markdown

from kerjepa_core import paths, results
from kerjepa_core.checks import agree
from kerjepa_core.parameters import read_parameters
from kerjepa_core.results.contrasts import (
    compute_contrast,
    compute_curve_metrics,
    get_closed_form_weights,
)
from kerjepa_core.results.tables import escape_markdown, format_markdown, save_csv, save_text
from kerjepa_core.style import save_figure, use_style

read_parameters(globals(), runs=str | None, figures=str | None, families={"MMD", "KSD"})
use_style(maths=False)
plt.rcParams["figure.constrained_layout.use"] = False  # seaborn lays out its grids itself
output_directory = Path(figures or paths.get_figures_directory())

# One row for each point of each curve, and one for each run.
points = results.load_runs(runs, per="point").query("family in @families")
final_scores = (
    results.load_runs(runs)
    .query("family in @families")
    .join(compute_curve_metrics(points), on="run")
)
curves, grids = (
    results.split_sweeps(points, "stability"),
    results.split_sweeps(final_scores, "stability"),
)

# %% [markdown]
# ## Learning curves
#
# Each figure is one family. If the noise of the directions matters, the coloured curves lie below the
# black one, and further below in the right-hand column.

# %%
for name, grid in curves.items():
    for family, family_runs in grid.groupby("family", sort=False):
        panels = sns.relplot(
            family_runs.assign(epoch=family_runs.epoch.round(3)),
            x="epoch",
            y="top1_online",
            row="epochs",
            col="dim",
            kind="line",
            marker="o",
            markersize=2.5,
            markeredgewidth=0,
            height=1.9,
            aspect=1.25,
            facet_kws={"sharex": "row", "sharey": "row"},
            **results.get_slice_plot_options(family_runs),
        )
        panels.set_titles("d = {col_name}, {row_name}-epoch run")
        panels.set_axis_labels("epoch", "online probe (%)")
        panels.legend.set_title("slices")
        panels.figure.suptitle(f"Sliced {family}. {results.get_model_name(family_runs)}", y=1.02)
        save_figure(panels.figure, output_directory / f"{name}-{family.lower()}")
        plt.show()

# %% [markdown]
# **Figure 11.1.** Our runs: the online probe on validation images, during training. A line is the mean
# over seeds, and its band runs from the lowest seed to the highest. Panels in a row share their axes.
#
# ## A number for instability
#
# The paper judges stability by eye; this measure is ours. Whenever a curve $a_1, \dots, a_T$ goes down,
# note by how much, and average over all its steps:
#
# $$I = \frac1{T - 1} \sum_{t=2}^{T} \max(a_{t-1} - a_t,\; 0).$$
#
# The curve 40, 50, 47, 55 falls once, by 3, in three steps, so $I = 1$. A curve that never falls has
# $I = 0$, so a run is not called unstable for being slow.
#
# **Check.** That example. Then a flat curve with independent normal noise of size $\sigma$: a step has
# the standard deviation $\sqrt2\,\sigma$, and the mean of its positive part is $\sigma/\sqrt\pi$.


# %%
def compute_instability(curve):
    one_run = pd.DataFrame({"run": "a", "progress": 0.0, "top1_online": curve})
    return compute_curve_metrics(one_run).instability["a"]


agree("the example", compute_instability([40, 50, 47, 55]), 1)
noise = 2 * np.random.default_rng(0).standard_normal(100_000)
agree("pure noise of size 2", compute_instability(50 + noise), 2 / np.sqrt(np.pi), rtol=0.02)

# %% [markdown]
# ## Where the runs end
#
# The curves use the online probe, since it can be read during training. For the final score we fit the
# linear probe.

# %%
for name, grid in grids.items():
    panels = sns.catplot(
        grid,
        x="dim",
        y="top1_linear",
        row="family",
        col="epochs",
        kind="point",
        markersize=3,
        linewidth=1.2,
        height=2.1,
        aspect=1.1,
        **results.get_slice_plot_options(grid),
    )
    panels.set_titles("{row_name}, {col_name}-epoch run")
    panels.set_axis_labels("dimension d", "linear probe (%)")
    panels.legend.set_title("slices")
    save_figure(panels.figure, output_directory / f"{name}-final")
    plt.show()

# %% [markdown]
# **Figure 11.2.** Our runs: the linear probe at the end. Bars run from the lowest seed to the highest.
#
# The table gives what the closed form gains over each number of slices, as the mean over the families
# and dimensions. *Early* is the mean of a curve's first third.

# %%
METRICS = {"top1_linear": "Linear probe", "early": "Early", "instability": "Instability"}


def compare_with_closed_form(grid, slices, score="top1_linear"):
    """The closed forms minus the losses with ``slices`` slices."""
    return compute_contrast(grid, get_closed_form_weights(grid, slices), score)


paragraphs = []
for name, grid in grids.items():
    columns = ["run", "family", "dim", "slicing", "epochs", "seed", *METRICS]
    save_csv(output_directory / f"{name}.csv", grid[columns])
    paragraphs.append(
        f"**{escape_markdown(results.get_model_name(grid))}.** {results.format_provenance(grid)}"
    )
    slice_counts, horizons = sorted(set(grid.slices.dropna())), dict(list(grid.groupby("epochs")))
    if not slice_counts:
        continue
    table = pd.DataFrame(
        {"Closed form minus": f"{slices:g} slices", "Epochs": epochs}
        | {
            label: compare_with_closed_form(horizon_runs, slices, score) or ""
            for score, label in METRICS.items()
        }
        for slices in slice_counts
        for epochs, horizon_runs in horizons.items()
    )
    paragraphs += [format_markdown(table), "Points, ± half the 95% interval."]

    min_slices, max_slices = slice_counts[0], slice_counts[-1]
    leads = {
        epochs: compare_with_closed_form(group, min_slices) for epochs, group in horizons.items()
    }
    mean_lead = compare_with_closed_form(grid, max_slices)
    if len(horizons) > 1 and all(leads.values()) and mean_lead:
        by_horizon = ", ".join(f"{lead} at {epochs}" for epochs, lead in leads.items())
        paragraphs.append(
            f"**Takeaway.** The closed form leads {min_slices:g} slices by {by_horizon} epochs. The "
            "paper has that lead largest in the shortest run. "
            f"Its lead over {max_slices:g} slices is {mean_lead} points on average."
        )
missing = results.format_missing_sweeps(
    grids, "cpu-stability", "small-stability", "paper-stability"
)
Markdown(save_text(output_directory / "stability.md", *paragraphs, missing))

# %% [markdown]
# [The discussion](13_discussion.ipynb) tests each of the paper's claims against these runs, except for one
# that it tests against a second stage of fresh seeds.
