"""A whole sweep: validate every run, then train the missing ones or estimate their time."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from tqdm import tqdm

from kerjepa_core.paths import expand_user_path, get_runs_directory
from kerjepa_core.run.monitor import is_below_start
from kerjepa_core.storage import run_files
from kerjepa_core.storage.collection import find_runs
from kerjepa_core.storage.records import read_config, read_run
from kerjepa_core.storage.settings import load_run_dataset
from kerjepa_core.sweep import status
from kerjepa_core.sweep.cost import estimate_training_times, format_duration
from kerjepa_core.sweep.devices import get_worker_environments
from kerjepa_core.sweep.engines import select_engine
from kerjepa_core.sweep.plan import SweepJob, read_sweeps, select_shard
from kerjepa_core.sweep.workers import run_jobs

# The settings that determine which images and labels a run loads.
DATASET_SETTINGS = ("data", "stored_size", "holdout", "skip_broken", "labels")


def sweep(
    files: Sequence[Path],
    *,
    out: Path = Path("runs"),
    data: str | None = None,
    shard: str = "0/1",
    workers: int = 1,
    gpus: str | None = None,
    engine: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, str]:
    """Train every run of the sweep files, as ``kerjepa sweep`` does.

    Args:
        files: TOML sweep files, trained in this order.
        out: A run is written to ``out/<file's stem>/<run's name>``.
        data: Replaces the ``data`` setting of every run.
        shard: ``"I/N"`` selects every N-th run from index I.
        workers: The number of concurrent runs on each GPU, or on the CPU.
        gpus: Indices among the visible GPUs, as in ``"0,2"``. The default is all of them.
        engine: "papermill" or "direct". The default is papermill if it is installed.
        overwrite: Train finished runs again.
        dry_run: Only validate the settings and print the estimated training time.

    Returns:
        The reason for each run that failed, by the run's name.
    """
    jobs = select_shard(status.match_renamed_runs(read_sweeps(files, out, data)), shard)
    environments = get_worker_environments(workers, gpus)
    start_engine = select_engine(engine)
    for job in jobs:
        is_timed = job.config.minutes and (overwrite or not run_files.is_finished(job.directory))
        if is_timed and workers > 1:
            raise ValueError(f"minutes: {job.name} is timed, so it needs --workers 1.")
    fingerprints = {} if dry_run else _load_datasets(jobs)
    if overwrite:
        pending = status.select_jobs_to_overwrite(jobs)
    else:
        pending = status.select_pending_jobs(jobs, fingerprints)
    pending_directories = {job.directory for job in pending}
    finished = [job for job in jobs if job.directory not in pending_directories]

    print(f"Runs: {len(finished)} finished, {len(pending)} to do.", flush=True)
    if changed := sorted({name for job in finished for name in status.find_changed_defaults(job)}):
        print(
            f"Some finished runs have other defaults than today's ({', '.join(changed)}). "
            "They are kept; --overwrite trains them again."
        )
    if dry_run:
        _print_time_estimates(pending, expand_user_path(out))
        return {}
    for parent in {job.directory.parent for job in pending}:
        parent.mkdir(parents=True, exist_ok=True)
    status.mark_for_overwriting(pending)

    failures = {}
    with (
        tqdm(total=len(pending), unit="run", smoothing=0, disable=None if pending else True) as bar,
        closing(run_jobs(pending, environments, engine=start_engine)) as completed,
    ):
        for count, (job, failure) in enumerate(completed, 1):
            if failure:
                failures[job.name] = failure.reason
                job.log_path.write_text(f"{failure.reason}\n\n{failure.traceback}", "utf-8")
                message = f"FAILED. {failure.reason} (see {job.log_path})"
            else:
                job.log_path.unlink(missing_ok=True)
                message = _format_result(job)
            bar.write(f"[{count}/{len(pending)}] {job.name}: {message}")
            sys.stdout.flush()  # a cluster's log shows each run as it ends
            bar.update()
    _print_unhealthy_runs(jobs)
    return failures


def _load_datasets(jobs: Sequence[SweepJob]) -> dict[str, str]:
    """Decode each dataset once, before the workers share it. Return its fingerprint by job name."""
    fingerprints: dict[tuple[object, ...], str] = {}

    def get_fingerprint(job: SweepJob) -> str:
        record = None
        with suppress(ValueError):
            record = read_config(job.directory)
        settings = [getattr(job.config, name) for name in DATASET_SETTINGS]
        key = (*settings, str(record and record["dataset"]))
        if key not in fingerprints:
            fingerprints[key] = load_run_dataset(job.config, record).fingerprint
        return fingerprints[key]

    return {job.name: get_fingerprint(job) for job in jobs}


def _format_result(job: SweepJob) -> str:
    summary = read_run(run_files.get_latest_run(job.directory)).summary
    parts = [
        f"{probe} {summary[f'top1_{probe}']:.1f}%"
        for probe in ("online", "linear", "knn")
        if summary[f"top1_{probe}"] is not None
    ]
    parts.append(format_duration(summary["train_seconds"]))
    if is_below_start(summary):
        parts.append(f"below its start of {summary['start_linear']:.1f}%")
    if summary["health"] != "ok":
        parts.append(summary["health"])
    return ", ".join(parts)


def _print_unhealthy_runs(jobs: Sequence[SweepJob]) -> None:
    directories = [run_files.get_latest_run(job.directory) for job in jobs]
    if unhealthy := list(filter(run_files.is_unhealthy, directories)):
        print("Unhealthy runs, which start again if you change their settings:")
    for directory in unhealthy:
        summary = read_run(directory).summary
        print(f"  {directory}: {summary['health']}. {summary.get('cause') or ''}".rstrip())


def _print_time_estimates(jobs: Sequence[SweepJob], out: Path) -> None:
    roots = {get_runs_directory().resolve(), out.resolve()}
    finished_runs = [run for root in sorted(roots) for run in find_runs(root)[0]]
    estimates = estimate_training_times(jobs, finished_runs)
    seconds_by_basis = defaultdict(list)
    for job, (seconds, basis) in zip(jobs, estimates, strict=True):
        print(f"{'?' if seconds is None else format_duration(seconds):>9}  {job.name}")
        seconds_by_basis[basis].append(seconds)
    for basis, times in seconds_by_basis.items():
        total = "unknown" if None in times else format_duration(sum(filter(None, times)))
        print(f"Training time of {len(times)} runs on one device: {total} ({basis}).")
    print("This excludes compilation and evaluation. Runs that shared a device overstate an epoch.")
