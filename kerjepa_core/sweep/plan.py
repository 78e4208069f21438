"""From a sweep file to a list of validated runs.

Top-level keys are settings of every run. Each ``[[grid]]`` and each ``[run.NAME]`` adds its
own, and wherever a value is a list, it is an axis of the grid.
"""

import itertools
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kerjepa_core.choices import check_choice
from kerjepa_core.paths import expand_user_path
from kerjepa_core.training.config import Config

MAX_RUNS = 10_000
MAX_BYTES = 2**20

TomlTable = dict[str, Any]


@dataclass(frozen=True)
class SweepJob:
    """One run of a sweep, and its output directory."""

    config: Config
    directory: Path
    overwrite: bool = False

    @property
    def name(self) -> str:
        return f"{self.directory.parent.name}/{self.directory.name}"

    @property
    def log_path(self) -> Path:
        """The file for the traceback of a failed run."""
        return self.directory.with_name(f"{self.directory.name}.log")


def read_sweeps(files: Sequence[Path], out: Path, data: str | None = None) -> list[SweepJob]:
    """Parse and validate sweep files.

    Args:
        files: TOML sweep files.
        out: A run's directory is ``out/<file's stem>/<run's name>``.
        data: Replaces the ``data`` setting of every run.

    Returns:
        The distinct runs, file by file, and within a file in order of their seeds.
    """
    jobs: dict[str, SweepJob] = {}
    for file in map(expand_user_path, files):
        try:
            for name, config in _expand_document(_parse_toml(file), data):
                job = SweepJob(config, expand_user_path(out) / file.stem / name)
                # Names that differ only in case are one directory on macOS and Windows.
                if jobs.setdefault(job.name.casefold(), job).config != config:
                    raise ValueError(f"Two different runs are both named {job.name!r}.")
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
    return list(jobs.values())


def select_shard(jobs: Sequence[SweepJob], shard: str) -> list[SweepJob]:
    """Select one shard of a sweep. It does not depend on which runs are finished.

    Args:
        jobs: All runs of the sweep.
        shard: ``"I/N"``, with 0 <= I < N.

    Returns:
        Every N-th job from index I.
    """
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"--shard needs I/N with 0 <= I < N, such as 0/8; got {shard!r}.")
    return list(jobs[int(match[1]) :: int(match[2])])


def _parse_toml(file: Path) -> TomlTable:
    if file.stat().st_size > MAX_BYTES:
        raise ValueError("A sweep file may hold 1 MB at most.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("TOML must be UTF-8. Save the file again in that encoding.") from None
    except tomllib.TOMLDecodeError as error:
        # Quote the line, since the parser gives only its number.
        line_number = re.search(r"at line (\d+)", str(error))
        lines = file.read_text(encoding="utf-8-sig").rstrip().split("\n")
        line = lines[min(int(line_number[1]), len(lines)) - 1] if line_number else lines[-1]
        hint = " Put a path with backslashes in single quotes." if "\\" in line else ""
        raise ValueError(f"{error}: {line.strip()[:200]!r}{hint}") from None


def _expand_document(document: TomlTable, data: str | None) -> list[tuple[str, Config]]:
    if not document:
        raise ValueError("The file has no settings.")
    points = list(itertools.islice(_iterate_grid_points(document), MAX_RUNS + 1))
    if len(points) > MAX_RUNS:
        raise ValueError(f"A sweep file may hold {MAX_RUNS:,} runs at most.")
    overrides = {"data": data} if data else {}
    runs = [(name, _create_config(name, settings | overrides)) for name, settings in points]
    # The seed is the outermost loop, so an interrupted sweep leaves complete tables.
    return sorted(runs, key=lambda run: run[1].seed)


def _iterate_grid_points(document: TomlTable) -> Iterator[tuple[str, TomlTable]]:
    """Yield each run's name and settings."""
    common = dict(document)
    grids, named_runs = common.pop("grid", []), common.pop("run", {})
    grids = grids if isinstance(grids, list) else [grids]
    if not all(isinstance(grid, dict) for grid in grids):
        raise ValueError("grid: write each grid as a [[grid]] table.")
    if not isinstance(named_runs, dict) or not all(
        isinstance(run, dict) for run in named_runs.values()
    ):
        raise ValueError("run: write each named run as a [run.NAME] table.")
    for name in named_runs:
        if not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
            raise ValueError(
                f"run.{name}: a run's name must have only letters, digits and . _ - + ="
            )
    for key in common:
        check_choice("parameter", key, [*Config.model_fields, "grid", "run"])

    tables = [("", grid) for grid in grids] + list(named_runs.items())
    for prefix, overrides in tables or [("", {})]:
        settings = common | overrides
        axes = {key: value for key, value in settings.items() if isinstance(value, list)}
        for key, values in axes.items():
            if not values:
                raise ValueError(f"{key}: an empty list gives no runs.")
        if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
            raise ValueError(f"{' x '.join(axes)} is {count:,} runs; the limit is {MAX_RUNS:,}.")
        # A name depends on nothing but the run's own values, so extending a list renames no run.
        name_keys = {*axes} if prefix else {*axes, *overrides}
        for choice in itertools.product(*axes.values()):
            point = settings | dict(zip(axes, choice, strict=True))
            yield _format_run_name(prefix, {key: point[key] for key in name_keys}), point


def _format_run_name(prefix: str, values: TomlTable) -> str:
    keys = sorted(values, key=lambda key: (key != "regularizer", key == "seed", key))
    parts = [prefix, *(_format_name_part(key, values[key]) for key in keys)]
    name = "_".join(filter(None, parts)) or "run"
    if len(name.encode()) > 200:
        raise ValueError(f"The name {name[:60]}... is over 200 bytes long; use [run.NAME].")
    return name


def _format_name_part(key: str, value: Any) -> str:
    text = f"{value:.12g}" if isinstance(value, float) else str(value)
    text = re.sub(r"[^\w.+-]+", "-", text.lower() if isinstance(value, bool) else text).strip("-")
    return text if key == "regularizer" else f"{key}-{text}"


def _create_config(name: str, settings: TomlTable) -> Config:
    try:
        config = Config(**settings)
        timm_name = config.init and re.fullmatch(r"\w+\.[\w-]+", config.init)
        if "backbone" in settings or timm_name:  # timm takes seconds to import
            from kerjepa_core.training.model import check_backbone

            check_backbone(config.backbone)
            if timm_name and not Path(timm_name[0]).is_dir():
                check_backbone(timm_name[0])
        if config.device.startswith("cuda:"):
            raise ValueError("device: a sweep assigns the devices itself; choose GPUs with --gpus.")
    except ValueError as error:
        raise ValueError(f"{error} (in run {name})") from None
    return config
