"""Plotting a run's metrics against the epoch."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kerjepa_core.data.discovery import escape_unprintable
from kerjepa_core.paths import expand_user_path
from kerjepa_core.storage.records import MetricRow, get_regularizer_label, read_config, read_metrics

PANEL_TITLES = {
    "alignment": "Alignment loss",
    "regularizer": "Weighted regularizer",
    "top1_online": "Online probe, top-1 (%)",
    "lr": "Learning rate",
    "embedding_std": "Embedding standard deviation",
    "effective_rank": "Effective rank of the embeddings",
    "backbone_rank": "Effective rank of the backbone",
    "grad_norm": "Gradient norm",
    "seconds": "Training seconds",
}
# These use a log scale if they span a factor of 20, or the first epochs would flatten the rest.
_LOG_SCALE_COLUMNS = ("alignment", "regularizer", "grad_norm")


def plot_curves(run: Path | str) -> Figure:
    """Plot each column of ``metrics.csv`` against the epoch.

    Args:
        run: A run directory. It may be unfinished and needs no weights.

    Returns:
        A figure with one panel for each of `PANEL_TITLES`.
    """
    directory = expand_user_path(run)
    config, metrics = read_config(directory), read_metrics(directory)
    figure = Figure(figsize=(9, 6.6), layout="constrained")
    label = get_regularizer_label(config)
    title = f"{label}, preset {config['preset']}, on {config['dataset']['name']}"
    figure.suptitle(escape_unprintable(title), parse_math=False)
    for axes, column in zip(figure.subplots(3, 3).flat, PANEL_TITLES, strict=True):
        _plot_metric(axes, metrics, column)
    return figure


def _plot_metric(axes: Axes, metrics: list[MetricRow], column: str) -> None:
    axes.set(title=PANEL_TITLES[column], xlabel="epoch")
    measured = [row for row in metrics if row[column] is not None]
    if not measured:
        reason = "not measured" if metrics else "no epochs"
        axes.text(0.5, 0.5, reason, ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    epochs, values = [row["epoch"] for row in measured], [row[column] for row in measured]
    axes.plot(epochs, values, marker="." if len(values) <= 30 else "")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if column in _LOG_SCALE_COLUMNS and 0 < 20 * min(values) < max(values):
        axes.set_yscale("log")
    elif column == "seconds":
        axes.set_ylim(0, 1.1 * max(values))
