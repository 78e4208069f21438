"""Finding the finished runs under a directory."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerjepa_core.diagnosis.spectrum import COLLAPSE_THRESHOLD
from kerjepa_core.storage import records
from kerjepa_core.storage.run_files import BACKBONE, TENSORBOARD

_RUN_MARKERS = {records.CONFIG, records.METRICS, records.SUMMARY}


@dataclass(frozen=True, eq=False)
class FinishedRun:
    """The records of a finished run. ``name`` is its directory, relative to the search root."""

    name: str
    config: dict[str, Any]
    metrics: list[dict[str, Any]]
    summary: dict[str, Any]
    curve: list[dict[str, float]]
    answers: dict[str, NDArray[np.bool_]]

    @property
    def health(self) -> str:
        """The stored health. In format 1, a collapse may show only in the last epoch's metrics."""
        collapsed = any(row["embedding_std"] < COLLAPSE_THRESHOLD for row in self.metrics[-1:])
        if collapsed and self.config["format_version"] == 1:
            return "collapsed"
        return str(self.summary["health"])


def find_runs(root: Path) -> tuple[list[FinishedRun], dict[str, str]]:
    """Read every finished run under ``root``, at any depth, following symbolic links.

    Args:
        root: The directory to search. It may itself be a run.

    Returns:
        The runs, with ``config["regularizer"]`` set to the label of the regularizer that they
        trained with; and the reason for skipping each other directory, by its relative path.
    """
    runs, skipped = [], {}
    for parent, subdirectories, filenames in os.walk(root, followlinks=True):
        directory = Path(parent)
        name = directory.relative_to(root).as_posix() if directory != root else root.resolve().name
        subdirectories[:] = sorted(
            child
            for child in subdirectories
            if not child.startswith(".") and not _is_symlink_cycle(directory / child)
        )
        if (subdirectories or directory == root) and _RUN_MARKERS.isdisjoint(filenames):
            continue
        try:
            runs.append(_read_finished_run(directory, name))
        except (ValueError, OSError) as error:
            skipped[name] = str(error).replace(str(directory), name)
            # Keep searching: a stray config.json must not hide the runs below it.
            subdirectories[:] = sorted(set(subdirectories) - {BACKBONE, TENSORBOARD})
        else:
            subdirectories.clear()
    return runs, skipped


def _read_finished_run(directory: Path, name: str) -> FinishedRun:
    config, metrics, summary = records.read_run(directory)
    config["regularizer"] = records.get_regularizer_label(config)
    curve, answers = records.read_curve(directory), records.read_answers(directory)
    return FinishedRun(name, config, metrics, summary, curve, answers)


def _is_symlink_cycle(path: Path) -> bool:
    return path.is_symlink() and any(path.resolve() == parent.resolve() for parent in path.parents)
