"""Locking, initializing and replacing a run directory. Does not import torch.

With ``overwrite``, the new run trains in ``OUT/replacement`` and moves to ``OUT`` once it has
finished. Only the files that a run writes are ever moved or deleted.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from kerjepa_core.files import acquire_lock, find_partial_files
from kerjepa_core.storage import records
from kerjepa_core.storage.records import (
    BACKBONE,
    CHECKPOINT,
    CONFIG,
    METRICS,
    RUN_FILES,
    SUMMARY,
    TIMM_WEIGHTS,
)

TENSORBOARD, REPLACEMENT = "tensorboard", "replacement"


@contextmanager
def lock_run_directory(out: Path) -> Iterator[None]:
    """Create ``out`` and lock it. Raise BlockingIOError if another process holds the lock."""
    check_run_output(out)
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(acquire_lock(out / "run.lock", wait=False))
        except BlockingIOError:
            raise BlockingIOError(
                f"Another process is writing {out}. Choose another out."
            ) from None
        yield


def is_finished(directory: Path) -> bool:
    """Return whether ``directory`` holds a run that has written its summary."""
    return (directory / SUMMARY).exists()


def is_unfinished(directory: Path) -> bool:
    """Return whether ``directory`` holds a run with metrics or a checkpoint, but no summary."""
    started = (directory / METRICS).exists() or (directory / CHECKPOINT).exists()
    return started and not is_finished(directory)


def is_unhealthy(directory: Path) -> bool:
    """Return whether ``directory`` holds a finished run whose health is not "ok"."""
    with suppress(ValueError):
        return bool(records.read_summary(directory)["health"] != "ok")
    return False


def get_latest_run(out: Path) -> Path:
    """Return ``out/replacement`` if a finished (so unhealthy) run remains there, else ``out``."""
    return out / REPLACEMENT if is_finished(out / REPLACEMENT) else out


def find_weights(directory: Path) -> Path:
    """Return the file with a run's final weights, or else its checkpoint; or raise ValueError."""
    for name in (records.ENCODER, CHECKPOINT):
        if (directory / name).is_file():
            return directory / name
    raise ValueError(
        f"{directory} has no weights: neither {records.ENCODER} nor {CHECKPOINT}. Train it first. "
        "The records in the repository have no weights, and support only `plot --only curves`."
    )


def check_run_output(out: Path) -> None:
    """Raise if ``out`` cannot be a run directory: it is a file, or is reserved by another run."""
    check_not_run_file(out / CONFIG, except_run=out)
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"out must be a directory, and {existing} is a file.")


def check_export_output(directory: Path, run: Path) -> None:
    """Raise ValueError if exporting the backbone of ``run`` to ``directory`` would harm any run."""
    restores_own_export = (
        directory.resolve() == run.resolve() / BACKBONE and not (directory / TIMM_WEIGHTS).exists()
    )
    for name in (CONFIG, TIMM_WEIGHTS):
        check_not_run_file(directory / name, except_run=run if restores_own_export else None)


def check_not_run_file(path: Path, *, except_run: Path | None = None) -> None:
    """Raise ValueError if writing ``path`` would replace a file of any run, or take its name.

    Args:
        path: The file to be written. Symbolic links and ``..`` in it are resolved.
        except_run: A run directory whose own files may be written.
    """
    spellings = (path.absolute(), path.parent.resolve() / path.name, path.resolve())
    for candidate in (each for spelling in spellings for each in (spelling, *spelling.parents)):
        for directory in candidate.parents[:2]:
            # Lower case, because the file system may ignore case.
            name = candidate.relative_to(directory).as_posix().lower()
            exempt = except_run is not None and directory.resolve() == except_run.resolve()
            if name in RUN_FILES and not exempt and _is_run_directory(directory.resolve()):
                raise ValueError(
                    f"Writing {path} must not replace {name} of the run in {directory.resolve()}. "
                    "Choose another --out."
                )


def select_run_directory(
    out: Path, overwrite: bool, differences: Callable[[dict[str, Any]], list[str]]
) -> tuple[Path, dict[str, Any] | None]:
    """Choose the directory to train in. The caller must hold the lock of ``out``.

    Args:
        out: The requested run directory.
        overwrite: Whether to replace a finished run, or an unfinished one with other settings.
        differences: Given a stored ``config.json``, lists how the requested run differs from it.

    Returns:
        ``out`` or ``out/replacement``; and the ``config.json`` there if that run is to be resumed.
    """
    promote_replacement(out)  # completes a move that a crash interrupted
    for directory in (out, out / REPLACEMENT) if overwrite else (out,):
        _check_no_foreign_files(directory)
        if is_unfinished(directory):
            config = records.read_config(directory)
            if not (changes := differences(config)):
                return directory, config
            if not overwrite:
                raise ValueError(
                    f"{out} holds an unfinished run with other settings: {'; '.join(changes)}. "
                    "Repeat its settings to resume, choose another out, or start again with "
                    "--overwrite."
                )
    if is_finished(out) and not overwrite:
        health = ", which is unhealthy" if is_unhealthy(out) else ""
        raise FileExistsError(
            f"{out} holds a finished run{health}. "
            "Choose another out, or replace it with --overwrite."
        )
    _check_no_symlinked_subdirectories(out)
    return out / REPLACEMENT if is_finished(out) or is_unfinished(out) else out, None


def initialize_run(directory: Path, record: dict[str, Any]) -> None:
    """Delete the files of any run in ``directory``, and write ``record`` as its ``config.json``."""
    directory.mkdir(exist_ok=True)
    _delete_run(directory)
    records.write_json(directory / CONFIG, record)


def promote_replacement(out: Path) -> None:
    """Move a finished ``out/replacement`` to ``out``, unless it is unhealthy and ``out`` is not.

    The old ``config.json`` is deleted last and the new one is moved last, so calling this again
    after a crash at any point completes the move.
    """
    replacement = out / REPLACEMENT
    if replacement.is_symlink() or not _has_format_version(replacement):
        return
    has_old_run = (out / CONFIG).exists()
    if has_old_run and not is_finished(replacement):
        return
    if has_old_run and is_unhealthy(replacement) and not is_unhealthy(out):
        return
    _check_no_foreign_files(replacement)
    _check_no_symlinked_subdirectories(out)
    if has_old_run:
        _check_no_foreign_files(out)
        _delete_run(out)
    moves = {path: out / path.relative_to(replacement) for path in _list_run_files(replacement)}
    if existing := [target.name for target in moves.values() if target.exists()]:
        raise FileExistsError(f"{out} already holds {', '.join(existing)}. Choose another out.")
    for source, target in moves.items():
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
    _remove_empty_directories(replacement / BACKBONE, replacement / TENSORBOARD, replacement)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left while writing this run's files."""
    for name in RUN_FILES:
        for path in find_partial_files(directory / name):
            path.unlink()


def _list_run_files(directory: Path) -> list[Path]:
    """Return the run's existing files: first the checkpoint and summary, last ``config.json``."""
    names = dict.fromkeys([CHECKPOINT, SUMMARY, *reversed(RUN_FILES)])
    paths = [directory / name for name in names if (directory / name).exists()]
    return [*paths[:-1], *_list_event_files(directory), *paths[-1:]] if paths else []


def _list_event_files(directory: Path) -> Iterator[Path]:
    """Yield the TensorBoard event files that log this package's metrics, and not the user's."""
    for path in (directory / TENSORBOARD).glob("events.out.tfevents.*"):
        if path.is_file():
            with path.open("rb") as file:
                header = file.read(4096)
            if b"embedding_std" in header and b"effective_rank" in header:
                yield path


def _delete_run(directory: Path) -> None:
    remove_partial_files(directory)
    for path in _list_run_files(directory):
        path.unlink()
    _remove_empty_directories(directory / BACKBONE, directory / TENSORBOARD)


def _remove_empty_directories(*directories: Path) -> None:
    for directory in directories:
        with suppress(OSError):  # it is missing, or holds the user's files
            directory.rmdir()


def _has_format_version(directory: Path) -> bool:
    """Return whether ``config.json`` is a run's, even a truncated one or one of a later format."""
    path = directory / CONFIG
    return path.is_file() and bool(re.search(rb'"format_version"\s*:', path.read_bytes()))


def _is_run_directory(directory: Path) -> bool:
    """Return whether ``directory`` holds a run, or is reserved for the replacement of one."""
    if directory.name.lower() == REPLACEMENT and _has_format_version(directory.parent):
        return True
    return _has_format_version(directory) or all(
        (directory / name).is_file() for name in (CONFIG, METRICS)
    )


def _check_no_foreign_files(directory: Path) -> None:
    """Raise FileExistsError if a file has the name of a run's file, but no run wrote it."""
    if names := [name for name in RUN_FILES if (directory / name).exists()]:
        try:
            config = records.read_config(directory)
        except ValueError as error:
            raise FileExistsError(
                f"{directory} already holds {', '.join(names)}. {error} Choose another out."
            ) from None
        if records.CURVE in names and not config["curve_points"]:
            raise FileExistsError(
                f"The run did not write {directory / records.CURVE}, and that name is reserved. "
                "Rename the file, or choose another out."
            )


def _check_no_symlinked_subdirectories(out: Path) -> None:
    """Raise FileExistsError if replacing the run's files could reach outside ``out``."""
    subdirectories = [
        directory / name
        for directory in (out, out / REPLACEMENT)
        for name in (BACKBONE, TENSORBOARD)
    ]
    for path in (out / REPLACEMENT, *subdirectories):
        if path.is_symlink() or path.is_file():
            raise FileExistsError(
                f"{path} must be a directory of the run, and is a file or a symbolic link. "
                "Move it, or choose another out."
            )
