"""Spend some minutes of a GPU on the most useful experiment that has no record yet.

    make gpu MINUTES=9 [DATA=DIR]

It runs the tasks of `iterate_tasks` in order until the deadline. Runs train in out/gpu, where the
next call resumes them. Only a finished run's small records are copied to runs/.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

STARTED = time.monotonic()  # the imports below take seconds, and those count

import torch  # noqa: E402

import kerjepa_core as kj  # noqa: E402
from kerjepa_core.storage import records, run_files  # noqa: E402
from kerjepa_core.sweep.plan import SweepJob, read_sweeps  # noqa: E402
from kerjepa_core.training import hardware  # noqa: E402

ROOT = Path(__file__).parents[1]
RESERVE_SECONDS = 8  # for saving a checkpoint and exiting
LATER_SWEEPS = ("small-table", "small-stability", "fast-levers")
LATER_SWEEPS += ("paper-table", "paper-stability", "paper-search")


class CommandTask(NamedTuple):
    """A subprocess that cannot resume, so it starts only if about ``seconds`` are left."""

    arguments: list[str]
    record: Path
    seconds: float
    is_required: bool = False
    """Nothing later runs until this has passed."""


class TrainingTask(NamedTuple):
    job: SweepJob
    is_required: bool = False


def iterate_tasks(root: Path, data: str) -> Iterator[CommandTask | TrainingTask]:
    """Yield the tasks in order of priority."""

    def read_jobs(name: str) -> list[SweepJob]:
        return read_sweeps([root / "sweeps" / f"{name}.toml"], root / "runs", data)

    results, python = root / "benchmarks" / "results", sys.executable
    tests = ["make", "test-gpu", f"GPU_PYTHON={python}"]
    yield CommandTask(tests, results / "gpu_tests.json", 0, is_required=True)
    yield from (TrainingTask(job, is_required=True) for job in read_jobs("gpu-check"))
    yield from map(TrainingTask, candidates := read_jobs("gpu-minute"))
    yield from map(TrainingTask, read_jobs("paper-100"))

    record = results / "training_speed_gpu.json"
    timing = [python, "benchmarks/training_speed.py", "--data", data, "--out", str(record)]
    yield CommandTask(timing, record, 150)
    timing = [python, "benchmarks/losses_peer.py", "--device", "cuda"]
    yield CommandTask(timing, results / "losses_peer_cuda_provenance.json", 150)

    best = max(candidates, key=lambda j: records.read_run(j.directory).summary["top1_linear"] or 0)
    print(f"The better minute is {best.name}: it should be the default on a GPU.")
    longer = kj.Config(**best.config.given | {"minutes": 8 * (best.config.minutes or 1)})
    yield TrainingTask(SweepJob(longer, root / "runs" / "gpu-longer" / best.directory.name))
    for name in LATER_SWEEPS:
        yield from map(TrainingTask, read_jobs(name))


def run_tasks(tasks: Iterator[CommandTask | TrainingTask], root: Path, deadline: float) -> int:
    """Run ``tasks`` until ``deadline``. Return the exit status: 1 if a task failed, else 0."""

    def interrupt(*_: object) -> None:
        signal.raise_signal(signal.SIGINT)  # on which a training run saves a checkpoint

    # A shell starts a background job with SIGINT ignored.
    handlers = {signal.SIGALRM: interrupt, signal.SIGINT: signal.default_int_handler}
    previous_handlers = {number: signal.signal(number, h) for number, h in handlers.items()}
    status = 0
    try:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
        for task in tasks:
            if isinstance(task, TrainingTask):
                passed = _run_training(task.job, root) or not task.is_required
            else:
                passed = _run_command(task, root, deadline - time.monotonic())
            status |= not passed
            if task.is_required and not passed:
                print("This task must pass before the others run.", file=sys.stderr)
                break
        else:
            print("All tasks are done.")
    except KeyboardInterrupt:
        print("\nStopped by the deadline or Ctrl-C. Repeat the command to continue.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return status


def _run_training(job: SweepJob, root: Path) -> bool:
    """Train ``job`` unless it has a record, and copy its records. Return whether it is healthy."""
    if not run_files.is_finished(job.directory):
        print(f"\n== {job.name}", flush=True)
        work_directory = root / "out" / "gpu" / job.name
        if not run_files.is_finished(work_directory):
            kj.train(job.config, work_directory, overwrite=True)
        job.directory.mkdir(parents=True, exist_ok=True)
        for name in records.FILES:
            if (file := run_files.get_latest_run(work_directory) / name).exists():
                shutil.copy(file, job.directory)
    if unhealthy := run_files.is_unhealthy(job.directory):
        print(f"{job.name} is unhealthy. To repeat it, delete it from runs/ and out/gpu/.")
    return not unhealthy


def _run_command(command: CommandTask, root: Path, seconds_left: float) -> bool:
    """Run ``command`` unless it has a record or too little time. Return False if it failed."""
    if command.record.exists():
        return True
    if seconds_left < command.seconds:
        print(f"No time now for {command.record.stem}.")
        return True
    print(f"\n== {command.record.stem}", flush=True)
    torch.cuda.empty_cache()
    with subprocess.Popen(command.arguments, cwd=root, start_new_session=True) as process:
        try:
            process.wait()
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode == 0 and not command.record.exists():
        device = hardware.get_device_name(hardware.select_device("auto"))
        records.write_json(command.record, {"device": device, **records.get_provenance()})
    return process.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--data", default="imagenette")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("make gpu needs a GPU that torch can use, and found none.")
    status = run_tasks(
        iterate_tasks(ROOT, args.data), ROOT, STARTED + 60 * args.minutes - RESERVE_SECONDS
    )
    print("Commit runs/ and benchmarks/results/; `make paper` then fills in the figures.")
    return status


if __name__ == "__main__":
    sys.exit(main())
