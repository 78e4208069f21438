# %% [markdown]
# # Accuracy against time
#
# The paper's best accuracy takes 800 epochs. Most people have minutes. This notebook shows the
# accuracy after minutes, on a CPU and on a GPU, with the same kind of loss. None of it is in the paper.
#
# Every run starts from random weights, and its encoder never sees a label.
# [Performance](../docs/performance.md) describes the recipes, and how lightly's SimCLR was tuned.

# %% tags=["parameters"]
# Parameters: change any, then run all cells.
runs = None  # a directory of your own runs, instead of runs/
figures = None  # where to write the tables and figures, instead of out/figures/
presets = ["cpu", "cpu-vit", "fast", "fast-resnet", "paper"]  # the presets to plot

# %%
import json
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
from IPython.display import Markdown

from kerjepa_core import paths, results
from kerjepa_core.checks import agree, skipped
from kerjepa_core.parameters import read_parameters
from kerjepa_core.results import PAPER
from kerjepa_core.results.contrasts import compute_contrast, get_difference_weights
from kerjepa_core.results.tables import escape_markdown, format_markdown, save_csv, save_text
from kerjepa_core.style import save_figure, use_style
from kerjepa_core.training.presets import PRESETS

read_parameters(globals(), runs=str | None, figures=str | None, presets=set(PRESETS))
use_style(maths=False)
output_directory = Path(figures or paths.get_figures_directory())
all_runs = results.load_runs(runs)

# %% [markdown]
# ## Accuracy by time budget
#
# We take the Imagenette runs that were given a time budget, and the single runs of the paper's recipe.
# Runs from the larger sweeps share their machine with each other, so their times mean little.

# %%
on_imagenette = (all_runs.train_images == 9469) & (all_runs.val_images == 3925)
has_exclusive_machine = all_runs.minutes.notna() | all_runs.sweep.str.fullmatch(r"paper-\d+")
timed = all_runs[on_imagenette & has_exclusive_machine & all_runs.preset.isin(presets)].dropna(
    subset="top1_linear"
)
timed = timed.assign(
    machine=timed.hardware + ", " + timed.precision,
    model=[results.get_model_name(timed.loc[[index]]) for index in timed.index],
)
recipes = timed.groupby("recipe", as_index=False).agg(
    **{name: (name, "first") for name in ("model", "machine")},
    **{
        name: (name, "mean") for name in ("train_seconds", "top1_linear", "top1_knn", "top1_online")
    },
    seeds=("seed", "nunique"),
)
recipes = recipes.sort_values(["machine", "model", "train_seconds"]).drop(columns="recipe")
save_csv(output_directory / "time-to-accuracy.csv", recipes)

fig, ax = plt.subplots(figsize=(7.4, 3.4))
if len(recipes):
    sns.lineplot(
        recipes,
        x="train_seconds",
        y="top1_linear",
        hue="model",
        style="machine",
        markers=True,
        ms=7,
        ax=ax,
    )
    # A checkout has the benchmark of lightly's SimCLR. Its times compare only on the same device.
    benchmark_path = paths.get_paper_directory() / "benchmarks/results/accuracy_per_second.json"
    benchmark = json.loads(benchmark_path.read_bytes()) if benchmark_path.exists() else {}
    if benchmark.get("device") in set(timed.hardware):
        peer = pd.DataFrame(benchmark["rows"]).query("who == 'lightly'")
        label = f"lightly's SimCLR, tuned\n({benchmark['device']})"
        ax.plot(peer.seconds, peer.linear, "^-", color="black", ms=5, label=label)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
ax.axhline(PAPER.top1.max(), color="0.35", ls=":")
ax.annotate(
    "the paper's best: online probe, 800 epochs",
    (0.02, PAPER.top1.max() - 2.5),
    xycoords=("axes fraction", "data"),
    color="0.35",
)
ax.set(
    xscale="log",
    xlim=(10, 3000),
    xlabel="training time (seconds)",
    ylabel="linear probe, top-1 (%)",
)
ax.xaxis.set(major_formatter="{x:g}", minor_formatter="")
save_figure(fig, output_directory / "time-to-accuracy")
plt.show()

# %% [markdown]
# **Figure 12.1.** Our runs on Imagenette. Each point is a whole run, or the mean of its seeds, with a
# schedule fitted to that time. Preset `cpu` gives a longer budget a larger network, so its three points
# are three sizes. lightly's SimCLR is a whole recipe of its own, from one seed.
# The dotted line is the paper's number, on its own hardware and images.

# %%
table = pd.DataFrame(
    {
        "Seconds": recipes.train_seconds.map("{:.0f}".format),
        "Linear": recipes.top1_linear.map("{:.1f}".format),
        "kNN": recipes.top1_knn.map("{:.1f}".format),
        "Online": recipes.top1_online.map("{:.1f}".format),
        "Seeds": recipes.seeds,
        "Model": recipes.model,
    }
)
paragraphs = [
    f"**{escape_markdown(machine)}**\n\n{format_markdown(rows)}"
    for machine, rows in table.groupby(recipes.machine)
]
if len(recipes):
    best = recipes.loc[recipes.top1_linear.idxmax()]
    paragraphs.append(
        f"**Takeaway.** Our best is {best.top1_linear:.1f}%, after {best.train_seconds:.0f} seconds "
        f"({escape_markdown(best.model)}; {escape_markdown(best.machine)})."
    )
missing = results.format_missing_sweeps(all_runs.sweep, "gpu-minute", "paper-100")
Markdown(save_text(output_directory / "time-to-accuracy.md", *paragraphs, missing))

# %% [markdown]
# **Check.** A run records its time twice: epoch by epoch in `metrics.csv`, and in total in `summary.json`.

# %%
by_epoch = results.load_runs(runs, per="epoch").groupby("run").seconds.sum()
timings = timed.set_index("run").join(by_epoch, how="inner")
if len(timings):
    agree(
        "the epochs add up to the training time", timings.seconds, timings.train_seconds, rtol=0.01
    )
else:
    skipped("the epochs add up to the training time", "there is no timed run")

# %% [markdown]
# ## Ablations
#
# An ablation makes one change to a recipe. In a sweep whose name ends in `levers`, each run is compared with
# the one named `baseline`. Gains need not add up, and one seed gives only a hint.

# %%
paragraphs, ablations = [], results.split_sweeps(all_runs, "levers")
for sweep in ablations.values():
    is_baseline = sweep.run.str.contains(r"/baseline(?:_seed-\d+)?$")
    rows = [
        {
            "Gain": compute_contrast(
                sweep, get_difference_weights(sweep, sweep.recipe == recipe, is_baseline)
            )
            or "",
            "Linear": f"{recipe_runs.top1_linear.mean():.1f}",
            "Run": recipe_runs.run.iloc[0].rpartition("/")[2],
            "Health": ", ".join(sorted(set(recipe_runs.health))),
        }
        for recipe, recipe_runs in sweep.groupby("recipe", sort=False)
    ]
    paragraphs += [results.format_provenance(sweep), format_markdown(pd.DataFrame(rows))]
Markdown(
    save_text(
        output_directory / "levers.md",
        *paragraphs,
        results.format_missing_sweeps(ablations, "fast-levers"),
    )
)
