"""The names of a run's files, and reading and writing its text records. Does not import torch."""

import base64
import csv
import functools
import json
import math
import platform
import shutil
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerjepa_core.files import write_atomically
from kerjepa_core.paths import expand_user_path
from kerjepa_core.storage.migrations import NEWER_METRICS, upgrade_config, upgrade_summary
from kerjepa_core.storage.schemas import ConfigSchema, MetricSchema, SummarySchema, check_record
from kerjepa_core.training.presets import NO_REGULARIZER

FORMAT_VERSION = 3

CONFIG, METRICS, SUMMARY = "config.json", "metrics.csv", "summary.json"
ANSWERS, CURVE = "answers.json", "curve.csv"
CHECKPOINT, ENCODER = "checkpoint.safetensors", "encoder.safetensors"
START = "start.safetensors"  # the encoder before training, unless the seed determines it
BACKBONE, TIMM_WEIGHTS = "backbone", "model.safetensors"
FILES = (CONFIG, METRICS, ANSWERS, CURVE, SUMMARY)
"""The text records, in the order of writing: a run is finished once it has a summary."""
RUN_FILES = (
    *FILES,
    f"{BACKBONE}/{CONFIG}",
    f"{BACKBONE}/{TIMM_WEIGHTS}",
    START,
    ENCODER,
    CHECKPOINT,
)
"""Every file of a run except its TensorBoard event files, relative to the run directory."""

METRIC_COLUMNS = (
    "epoch",
    "alignment",
    "regularizer",
    "lr",
    "top1_online",
    "embedding_std",
    "effective_rank",
    "backbone_rank",
    "grad_norm",
    "seconds",
)
CURVE_COLUMNS = ("step", "progress", "top1_online")
SCORES = ("top1_online", "top1_linear", "top1_knn")
START_SCORES = ("start_linear", "start_knn")

MetricRow = dict[str, Any]


class RunRecords(NamedTuple):
    """The contents of ``config.json``, ``metrics.csv`` and ``summary.json``."""

    config: dict[str, Any]
    metrics: list[MetricRow]
    summary: dict[str, Any]


def read_run(directory: Path) -> RunRecords:
    """Read and validate the records of a finished run.

    Args:
        directory: The run directory.

    Returns:
        The records, upgraded to the current format.

    Raises:
        ValueError: If the run is unfinished, or a record is missing, damaged or inconsistent.
    """
    directory = expand_user_path(directory)
    config, summary = read_config(directory), read_summary(directory)
    metrics = read_metrics(directory)
    epochs = [row["epoch"] for row in metrics]
    if len(epochs) != summary["epochs"] or epochs != list(range(1, len(epochs) + 1)):
        raise ValueError(f"{directory / METRICS} does not hold epochs 1 to {summary['epochs']}.")
    val_count = config["dataset"]["val"]
    for name in SCORES if summary["health"] != "exploded" else ():  # an exploded run has no scores
        if (summary[name] is None) == (val_count > 0):
            raise ValueError(
                f"{directory / SUMMARY} has {name}={summary[name]}, "
                f"but the run has {val_count} validation images."
            )
    return RunRecords(config, metrics, summary)


def read_config(directory: Path) -> dict[str, Any]:
    """Return the validated ``config.json`` of a finished or unfinished run, or raise ValueError."""
    path = directory / CONFIG
    if not path.is_file():
        reason = f"it has no {CONFIG}" if directory.is_dir() else "there is no such directory"
        raise ValueError(f"{directory} is not a run: {reason}.")
    config = _read_json(path)
    check_format(config.get("format_version"), path)
    return check_record(upgrade_config(config), ConfigSchema, path)


def read_summary(directory: Path) -> dict[str, Any]:
    """Return the validated ``summary.json`` of a finished run, or raise ValueError."""
    path = directory / SUMMARY
    if not path.is_file():
        raise ValueError(f"{directory} is unfinished: it has no {SUMMARY}.")
    return check_record(upgrade_summary(_read_json(path)), SummarySchema, path)


def read_metrics(directory: Path) -> list[MetricRow]:
    """Return one dict for each finished epoch. A value that was not measured is None."""
    path = directory / METRICS
    try:
        rows = [
            {name: float(row[name]) if row[name] != "" else None for name in METRIC_COLUMNS}
            | {"epoch": int(row["epoch"])}
            for row in (NEWER_METRICS | row for row in _read_csv(path))
        ]
    except (FileNotFoundError, KeyError, TypeError, ValueError, csv.Error) as error:
        raise ValueError(f"{path} is missing or damaged ({error!r}).") from None
    return [check_record(row, MetricSchema, path) for row in rows]


def read_curve(directory: Path) -> list[dict[str, float]]:
    """Return the points of ``curve.csv``, or an empty list if the run has no such file."""
    path = directory / CURVE
    if not path.exists():
        return []
    try:
        return [{name: float(row[name]) for name in CURVE_COLUMNS} for row in _read_csv(path)]
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from None


def read_answers(directory: Path) -> dict[str, NDArray[np.bool_]]:
    """Return the arrays that `write_answers` stored, or an empty dict if the run has none."""
    path = directory / ANSWERS
    if not path.exists():
        return {}
    encoded = _read_json(path)
    try:
        image_count = encoded.pop("images")
        packed = {
            probe: np.frombuffer(base64.b64decode(text), np.uint8)
            for probe, text in encoded.items()
        }
        if any(len(bits) != math.ceil(image_count / 8) for bits in packed.values()):
            raise ValueError(f"expected {image_count} bits for each probe")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from None
    return {probe: np.unpackbits(bits, count=image_count) == 1 for probe, bits in packed.items()}


def check_format(version: object, path: Path) -> None:
    """Raise ValueError unless this release reads format ``version``, found in the file ``path``."""
    if version is None:
        raise ValueError(f"{path} was not written by kerjepa: it has no format version.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, and this kerjepa reads up to {FORMAT_VERSION}. "
            "Upgrade kerjepa."
        )


def get_regularizer_label(config: dict[str, Any]) -> str:
    """Return the name of the regularizer that a run trained with, given its ``config.json``."""
    return NO_REGULARIZER if config["weight_scale"] == 0 else str(config["label"])


def write_metrics(directory: Path, rows: list[MetricRow]) -> None:
    """Write ``metrics.csv`` atomically, with one of ``rows`` for each finished epoch."""
    write_csv(directory / METRICS, METRIC_COLUMNS, rows)


def write_answers(directory: Path, answers: dict[str, NDArray[np.bool_]]) -> None:
    """Write ``answers.json`` atomically, with one bit for each probe and validation image.

    Args:
        directory: The run directory.
        answers: For each probe, ``(n,)`` booleans that are true where its prediction is correct.
    """
    encoded = {
        probe: base64.b64encode(np.packbits(correct).data).decode()
        for probe, correct in answers.items()
    }
    write_json(directory / ANSWERS, {"images": len(answers["linear"]), **encoded})


def write_csv(path: Path, columns: Sequence[str], rows: list[MetricRow]) -> None:
    """Write a header of ``columns`` and then ``rows`` to ``path`` atomically."""
    with write_atomically(path) as temporary, temporary.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write ``content`` to ``path`` as indented JSON, atomically."""
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n")


@functools.cache
def get_provenance() -> dict[str, Any]:
    """Return this package's git ``commit`` (None outside a checkout) and library ``versions``."""
    root, commit = Path(__file__).parents[2], None
    if (root / ".git").exists() and shutil.which("git"):

        def run_git(*args: str) -> str:
            process = subprocess.run(["git", *args], cwd=root, capture_output=True, text=True)
            return process.stdout.strip()

        commit = run_git("rev-parse", "HEAD")
        if run_git("status", "--porcelain", "kerjepa_core"):
            commit += "-modified"
    versions = {name: metadata.version(name) for name in ("torch", "torchvision", "timm", "numpy")}
    return {"commit": commit, "versions": {"python": platform.python_version(), **versions}}


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} was not written by kerjepa: it holds no JSON object.")
    return content
