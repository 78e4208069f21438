"""Which of a sweep's runs exist already, and which are to be trained."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kerjepa_core.storage import run_files
from kerjepa_core.storage.records import CONFIG, read_config, read_run
from kerjepa_core.storage.settings import find_differences
from kerjepa_core.sweep.plan import SweepJob
from kerjepa_core.training.config import RUNTIME_SETTINGS


def match_renamed_runs(jobs: Sequence[SweepJob]) -> list[SweepJob]:
    """Find stored runs that have a job's settings under another name.

    A name lists the axes, so it changes when ``seed = 0`` becomes ``seed = [0, 1]``.

    Args:
        jobs: The planned runs.

    Returns:
        The jobs. One with no run of its name gets the directory of a matching sibling run.
    """
    planned = {job.directory for job in jobs}
    unmatched: dict[Path, dict[Path, dict[str, Any]]] = defaultdict(dict)
    for parent in {job.directory.parent for job in jobs}:
        for directory in sorted({file.parent for file in parent.glob(f"*/{CONFIG}")} - planned):
            with suppress(ValueError):
                unmatched[parent][directory] = read_config(directory)

    def match_job(job: SweepJob) -> SweepJob:
        candidates = {} if (job.directory / CONFIG).exists() else unmatched[job.directory.parent]
        for directory, record in candidates.items():
            if record["data"] == job.config.data and not find_differences(record, job.config):
                del candidates[directory]
                return replace(job, directory=directory)
        return job

    return [match_job(job) for job in jobs]


def select_pending_jobs(
    jobs: Sequence[SweepJob], fingerprints: Mapping[str, str]
) -> list[SweepJob]:
    """Select the jobs to start or resume.

    Args:
        jobs: The planned runs.
        fingerprints: The dataset fingerprint by job name. Without one, images are not compared.

    Returns:
        The jobs with no finished run, and those whose unhealthy or failed run had other settings.

    Raises:
        ValueError: A job's directory holds a healthy run with other settings, images or loss code.
    """
    pending = []
    for job in jobs:
        finished = run_files.is_finished(job.directory)
        if not (finished or run_files.is_unfinished(job.directory)):
            pending.append(job)
            continue
        hint = "To train it again, move or delete that directory; --overwrite retrains every run."
        try:
            record = read_run(job.directory).config if finished else read_config(job.directory)
        except ValueError as error:
            raise ValueError(f"{error} {hint}") from None
        if not (changes := find_differences(record, job.config, fingerprints.get(job.name))):
            if not finished:
                pending.append(job)
        elif run_files.is_unhealthy(job.directory) or (job.log_path.exists() and not finished):
            pending.append(replace(job, overwrite=True))
        else:
            raise ValueError(f"{job.directory} holds another run: {'; '.join(changes)}. {hint}")
    return pending


def select_jobs_to_overwrite(jobs: Sequence[SweepJob]) -> list[SweepJob]:
    """Select the jobs that ``--overwrite`` trains.

    Args:
        jobs: The planned runs.

    Returns:
        All jobs or, after an interrupted ``--overwrite``, those that it did not complete.
    """

    def awaits_replacement(job: SweepJob) -> bool:
        replacement = job.directory / run_files.REPLACEMENT
        is_incomplete = replacement.is_dir() and not run_files.is_finished(replacement)
        return is_incomplete and not job.log_path.exists()

    def is_up_to_date(job: SweepJob) -> bool:
        with suppress(ValueError):
            record = read_run(job.directory).config
            return not awaits_replacement(job) and not find_differences(record, job.config)
        return False

    if any(map(awaits_replacement, jobs)):
        jobs = [job for job in jobs if not is_up_to_date(job)]
    return [replace(job, overwrite=True) for job in jobs]


def mark_for_overwriting(jobs: Sequence[SweepJob]) -> None:
    """Create an empty replacement directory in each run to replace, so that a sweep can resume."""
    for job in jobs:
        if job.overwrite and run_files.is_finished(job.directory):
            (job.directory / run_files.REPLACEMENT).mkdir(exist_ok=True)


def find_changed_defaults(job: SweepJob) -> list[str]:
    """Name the settings whose default or preset value has changed since ``job`` finished."""
    if job.config.init:  # its settings are inherited
        return []
    stored, current = read_config(job.directory), job.config.model_dump(mode="json")
    return [name for name in current.keys() - RUNTIME_SETTINGS if stored[name] != current[name]]
