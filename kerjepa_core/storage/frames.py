"""The finished runs under a directory, as a pandas data frame."""

import hashlib
import json
import os
import warnings
from typing import Any, Literal

import pandas as pd

from kerjepa_core.choices import check_choice
from kerjepa_core.paths import expand_user_path, get_runs_directory
from kerjepa_core.storage.collection import FinishedRun, find_runs
from kerjepa_core.storage.records import CURVE_COLUMNS, METRIC_COLUMNS, SCORES, START_SCORES
from kerjepa_core.training.config import RUNTIME_SETTINGS, Config

_SCORING_SETTINGS = {"curve_images", "curve_points", "few_label_draws"}  # they change no weight
_EXCLUDED_SETTINGS = {*RUNTIME_SETTINGS, *_SCORING_SETTINGS, "seed"}
SETTINGS = (
    *(name for name in Config.model_fields if name not in _EXCLUDED_SETTINGS),
    *("gamma", "weight", "fingerprint", "world_size"),
)
"""The columns that determine what a run computed, apart from its seed."""

_RUN_COLUMNS = (
    *("run", "sweep", "recipe", "seed", *SETTINGS, "images", "train_images", "val_images"),
    *("format_version", "hardware", "epochs_done", "train_seconds", "health"),
    *(*SCORES, *START_SCORES, "right_linear", "right_online"),
)
_TEXT_COLUMNS = ("run", "sweep", "regularizer", "hardware", "precision")
_FLOAT_COLUMNS = (*SCORES, *START_SCORES, "slices", "minutes", "backbone_rank")
# The additional columns for each value of `per`. "regularizer" is already the label's column.
_DETAIL_COLUMNS = {
    "run": (),
    "epoch": tuple("discrepancy" if name == "regularizer" else name for name in METRIC_COLUMNS),
    "point": ("epoch", *CURVE_COLUMNS[1:]),
}


def read_runs(
    folder: str | os.PathLike[str] | None = None, per: Literal["run", "epoch", "point"] = "run"
) -> pd.DataFrame:
    """Read the finished runs under ``folder``, at any depth. Warn of each skipped directory.

    Args:
        folder: The directory to search; by default the project's ``runs/``.
        per: One row for each "run"; for each "epoch", with the columns of ``metrics.csv`` (NaN
            where not measured); or for each "point" of the learning curve, which comes from
            ``curve.csv`` if the run has one, and otherwise from the epochs that were scored.

    Returns:
        A data frame whose columns are the settings, all of ``summary.json``, and these:

        - ``run`` is the run's directory and ``sweep`` its parent, relative to ``folder``.
        - ``regularizer`` is what the run trained with ("no regularizer" if ``weight_scale`` is 0),
          and ``gamma`` and ``weight`` are its values.
        - ``recipe`` is equal for runs that differ only in their seed. Average only over those.
        - ``right_linear`` and ``right_online`` hold a boolean for each validation image, true where
          the probe's prediction is correct.
    """
    check_choice("per", per, _DETAIL_COLUMNS)
    root = expand_user_path(get_runs_directory() if folder is None else folder)
    if not root.is_dir():
        raise FileNotFoundError(f"Cannot read runs from {root.resolve()}: no such directory.")
    runs, skipped = find_runs(root)
    for name, reason in skipped.items():
        warnings.warn(f"Left out {name}: {reason}", stacklevel=2)
    rows = []
    for run in runs:
        run_columns = _get_run_columns(run, root.resolve().name)
        rows += [run_columns | details for details in _get_detail_rows(run, per)]
    frame = pd.DataFrame(rows)
    columns = list(dict.fromkeys([*_RUN_COLUMNS, *_DETAIL_COLUMNS[per], *frame]))
    # Explicit dtypes, because pandas cannot infer that of an empty or all-missing column.
    dtypes = dict.fromkeys(_TEXT_COLUMNS, "str")
    dtypes |= {name: "float" for name in _FLOAT_COLUMNS if name in columns}
    return frame.reindex(columns=columns).astype(dtypes)


def _get_run_columns(run: FinishedRun, root_name: str) -> dict[str, Any]:
    """Return the values that all rows of ``run`` share."""
    config, summary, dataset = run.config, run.summary, run.config["dataset"]
    settings = _get_setting_columns(run)
    # How many steps a time-limited run takes depends on the hardware.
    hardware = summary["device"] if config["minutes"] else None
    recipe = repr((settings, sorted(config["loss"].items()), hardware))
    return {
        **{name: value for name, value in summary.items() if name != "device"},
        **settings,
        "recipe": hashlib.sha256(recipe.encode()).hexdigest()[:8],
        "run": run.name,
        "sweep": run.name.rpartition("/")[0] or root_name,
        "seed": config["seed"],
        "images": dataset["name"],
        "train_images": dataset["train"],
        "val_images": dataset["val"],
        "format_version": config["format_version"],
        "hardware": summary["device"],
        "epochs_done": summary["epochs"],
        "health": run.health,
        **{f"right_{probe}": correct for probe, correct in run.answers.items()},
    }


def _get_setting_columns(run: FinishedRun) -> dict[str, Any]:
    """Return the `SETTINGS` of ``run`` as hashable values, with automatic ones resolved."""
    config, loss = run.config, run.config["loss"]
    settings = {name: config.get(name) for name in SETTINGS}
    for name, value in settings.items():
        if isinstance(value, dict | list):
            settings[name] = json.dumps(value, sort_keys=True)
    for name in ("gamma", "weight"):
        if isinstance(loss.get(name), int | float):
            settings[name] = loss[name]
    return settings | {
        "slices": config["slices"] or loss.get("slices"),
        "precision": run.summary["precision"],
        "fingerprint": config["dataset"]["fingerprint"],
    }


def _get_detail_rows(run: FinishedRun, per: str) -> list[dict[str, Any]]:
    """Return the `_DETAIL_COLUMNS` of each row of ``run``."""
    if per == "run":
        return [{}]
    if per == "epoch":
        return [
            dict(zip(_DETAIL_COLUMNS[per], map(row.get, METRIC_COLUMNS), strict=True))
            for row in run.metrics
        ]
    planned_epochs: float = len(run.metrics)
    if run.curve:
        points = [(point["progress"], point["top1_online"]) for point in run.curve]
        planned_epochs /= points[-1][0]  # an unhealthy run may have stopped early
    else:
        scored_rows = [row for row in run.metrics if row["top1_online"] is not None] or run.metrics
        points = [(row["epoch"] / planned_epochs, row["top1_online"]) for row in scored_rows]
    return [
        {"epoch": progress * planned_epochs, "progress": progress, "top1_online": top1}
        for progress, top1 in points
    ]
