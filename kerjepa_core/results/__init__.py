"""What the results notebooks share: the paper's numbers, and how runs are named and coloured."""

import itertools
import re
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import pandas as pd
import seaborn as sns

from kerjepa_core.results.tables import escape_markdown
from kerjepa_core.storage.frames import SETTINGS, read_runs

# Table 1 of KerJEPA (arXiv 2512.19605): the online probe of ViT-S/8 after 800 epochs. Not ours.
PAPER = pd.DataFrame(
    {
        "lejepa": (91.13, 0.45),
        "mmd": (91.29, 0.45),
        "mmd-analytic": (91.13, 0.45),
        "mmd-finite-laplace": (90.25, 0.47),
        "ksd": (91.31, 0.45),
        "ksd-laplace": (91.18, 0.45),
        "ksd-imq": (91.90, 0.44),
        "ksd-imq-laplace": (91.12, 0.45),
        "ksd-analytic": (91.11, 0.45),
        "ksd-finite": (91.36, 0.45),
        "ksd-finite-laplace": (90.70, 0.46),
    },
    index=["top1", "error"],
).T

# Only these references get a short name. Any other custom loss keeps its FILE.py:NAME.
BASELINES = {f"sweeps/baselines.py:{name}": name for name in ("VICReg", "SimCLR", "VISReg")}
CONTROLS = ("ksd-imq+student-t", *BASELINES.values(), "no regularizer")
COLOURS = {
    **dict(zip(PAPER.index[:4], sns.color_palette("crest", 4), strict=True)),
    **dict(zip([*PAPER.index[4:], CONTROLS[0]], sns.color_palette("flare", 8), strict=True)),
    **dict(zip(CONTROLS[1:], ("#029e73", "#949494", "#d4b106", "black"), strict=True)),
}
# Adjacent methods of a family differ little in hue, so they differ in marker too.
MARKERS = dict(zip(COLOURS, itertools.cycle("os^Dv")))
CLOSED_FORM = "all (closed form)"
SLICE_COLOURS = {"16": "#d55e00", "128": "#029e73", "1024": "#56b4e9", CLOSED_FORM: "black"}
FAMILIES = {"lejepa": "MMD", "mmd-analytic": "MMD", "ksd-finite": "KSD", "ksd-analytic": "KSD"}
MODEL_NAMES = {
    "cpu": "Small convolutional network",
    "cpu-vit": "Small ViT",
    "small": "ViT of width 192",
    "paper": "ViT-S/8",
    "fast": "ViT-S/8 with Muon",
    "fast-resnet": "ResNet-18",
}


def load_runs(
    directory: str | None,
    per: Literal["run", "epoch", "point"] = "run",
    *,
    second_stage: bool = False,
) -> pd.DataFrame:
    """Call ``read_runs``, drop duplicate runs, and add the columns that the notebooks show.

    Args:
        directory: The runs to read. The default is the project's ``runs/``.
        per: As for ``read_runs``.
        second_stage: Merge each table or stability sweep named ``NAME-more`` into sweep ``NAME``,
            with ``stage`` 2. Otherwise such sweeps are dropped.

    Returns:
        The runs, with the extra columns ``stage``, ``method``, ``family`` and ``slicing``.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        runs = read_runs(directory, per)
    runs["stage"] = 1 + runs["sweep"].str.endswith(("table-more", "stability-more")).astype(int)
    runs = _merge_stages(runs) if second_stage else runs[runs["stage"] == 1]
    is_duplicate = runs["run"] != runs.groupby(["sweep", "recipe", "seed"])["run"].transform(
        "first"
    )
    if per == "run":
        for warning in caught:
            print(warning.message)
        for name in runs["run"][is_duplicate]:
            print(f"Left out {name}: it repeats another.")
    runs = runs[~is_duplicate].copy()
    runs["method"] = runs["regularizer"].replace(BASELINES)
    runs["family"] = runs["method"].map(FAMILIES)
    runs["slicing"] = runs["slices"].map(lambda count: f"{count:g}" if count > 0 else CLOSED_FORM)
    return runs


def split_sweeps(runs: pd.DataFrame, suffix: str) -> dict[str, pd.DataFrame]:
    """Group runs by sweep.

    Args:
        runs: The result of ``load``.
        suffix: Only sweeps whose name ends in this are returned.

    Returns:
        Each sweep's runs, largest first, by a name that is safe to use as a file name.
    """
    selected = runs[runs["sweep"].map(lambda name: name.endswith(suffix)).astype(bool)]
    sweeps = {re.sub(r"[^\w-]+", "-", name): group for name, group in selected.groupby("sweep")}
    return dict(sorted(sweeps.items(), key=lambda item: -item[1]["run"].nunique()))


def label_recipes(runs: pd.DataFrame) -> pd.DataFrame:
    """Give each recipe a distinct label: its method and, if that has several, how they differ.

    Args:
        runs: The runs of one sweep, from ``load``.

    Returns:
        The runs with a ``label`` column, in the order of Table 1.
    """
    settings = pd.concat([describe_varying_settings(group) for _, group in runs.groupby("method")])
    labels = (runs["method"] + ", " + settings).str.removesuffix(", ")
    # No setting distinguishes two versions of one custom loss's code.
    is_ambiguous = runs["recipe"].groupby(labels).transform("nunique") > 1
    labels = labels.mask(is_ambiguous, labels + ", recipe " + runs["recipe"])
    positions = {method: index for index, method in enumerate([*PAPER.index, *CONTROLS])}
    labelled = runs.assign(label=labels, position=runs["method"].map(positions))
    return labelled.sort_values(["position", "label", "seed"]).drop(columns="position")


def describe_varying_settings(runs: pd.DataFrame, ignore: tuple[str, ...] = ()) -> pd.Series:
    """Describe each run by the settings in which the runs differ.

    Args:
        runs: One row for each run.
        ignore: Settings to omit.

    Returns:
        A text for each run, such as "dim 8, lr 0.5".
    """
    varying = [name for name in SETTINGS if runs[name].nunique(dropna=False) > 1]
    # gamma and weight are derived from other settings, so they are named only if those are equal.
    varying = [name for name in varying if name not in ("gamma", "weight")] or varying
    varying = [name for name in varying if name not in ignore]
    descriptions = [
        ", ".join(f"{name} {_format_value(run[name])}" for name in varying if pd.notna(run[name]))
        for _, run in runs.iterrows()
    ]
    return pd.Series(descriptions, index=runs.index, dtype=object)


def get_slice_plot_options(runs: pd.DataFrame) -> dict[str, Any]:
    """seaborn options that colour ``runs`` by number of slices, with a band spanning all seeds."""
    order = sorted(set(runs["slicing"]), key=lambda name: (len(name), name))
    palette = {name: SLICE_COLOURS.get(name, "0.6") for name in order}
    return {"hue": "slicing", "hue_order": order, "palette": palette, "errorbar": ("pi", 100)}


def get_model_name(runs: pd.DataFrame) -> str:
    """The display name of the first run's model, such as "Small ViT"."""
    run = runs.iloc[0]
    if run["format_version"] == 1:
        return f"Preset {run['preset']} of version 0.1"
    return str(MODEL_NAMES.get(run["preset"], f"Preset {run['preset']}"))


def format_provenance(runs: pd.DataFrame) -> str:
    """A Markdown paragraph with the sweep, hardware, epochs, seeds and images of ``runs``."""
    runs = runs.drop_duplicates("run")

    def join_values(column: str) -> str:
        return ", ".join(map(str, sorted(set(runs[column]))))

    split = "held-out training" if runs["holdout"].all() else "validation"
    return escape_markdown(
        f"{len(runs)} of our runs, from sweep {join_values('sweep')}, on {join_values('hardware')} "
        f"({join_values('precision')}). Epochs: {join_values('epochs_done')}. "
        f"Seed numbers: {join_values('seed')}. "
        f"Scored on {join_values('val_images')} {split} images of {join_values('images')}."
    )


def format_missing_sweeps(existing: Iterable[str], *planned: str) -> str:
    """A Markdown list with the command for each ``planned`` sweep that is not in ``existing``."""
    names = set(existing)
    missing = [name for name in planned if name not in names]
    return "\n".join(f"- **Not run:** `kerjepa sweep sweeps/{name}.toml`" for name in missing)


def _merge_stages(runs: pd.DataFrame) -> pd.DataFrame:
    """Give each second-stage run the first stage's sweep and recipe, even in another precision."""
    is_second = runs["stage"] == 2
    sweep = runs["sweep"].mask(is_second, runs["sweep"].str.removesuffix("-more"))
    settings = [runs[name] for name in SETTINGS if name != "precision"]
    first_recipes = runs["recipe"].mask(is_second).groupby([sweep, *settings], dropna=False)
    recipe = first_recipes.transform("first").where(is_second).fillna(runs["recipe"])
    return runs.assign(sweep=sweep, recipe=recipe)


def _format_value(value: object) -> str:
    """pandas converts integers to floats in a column that has missing values."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
