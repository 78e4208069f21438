"""The worker processes, with a fake engine."""

import os
import signal
import sys
import time
from contextlib import closing, contextmanager

import psutil
import pytest
import torch

from kerjepa_core.sweep import workers
from kerjepa_core.sweep.plan import SweepJob
from kerjepa_core.training.config import Config

pytestmark = pytest.mark.slow


@contextmanager
def start_fake_engine(scratch):
    """A job writes its process id and worker index to a file, then acts as its name says."""
    allocations = []

    def train_job(job):
        name = job.directory.name

        def save_and_exit(*_):
            time.sleep(0.5)
            job.directory.with_name("checkpoint").touch()
            sys.exit(143)

        if name.endswith("sigterm"):
            signal.signal(signal.SIGTERM, save_and_exit if "saves" in name else signal.SIG_IGN)
        job.directory.write_text(f"{os.getpid()} {os.environ['INDEX']} {torch.get_num_threads()}")
        match name:
            case "value-error":
                raise ValueError("no such directory")
            case "cuda-error":
                raise RuntimeError("CUDA error")
            case "crashes":
                os._exit(7)
            case "allocates":
                allocations.append(b"x" * 400_000_000)
                time.sleep(1.1)  # loky measures memory at most once a second
            case "saves-on-sigterm" | "ignores-sigterm":
                time.sleep(600)
            case "waits":
                while len(list(job.directory.parent.glob("*sigterm"))) < 2:
                    time.sleep(0.01)
                time.sleep(0.1)

    yield train_job


def start_jobs(directory, names, worker_count=1):
    jobs = [SweepJob(Config(preset="demo"), directory / name) for name in names]
    environments = [{"INDEX": str(index), "OMP_NUM_THREADS": "1"} for index in range(worker_count)]
    return workers.run_jobs(jobs, environments, engine=start_fake_engine)


def test_worker_is_reused_until_an_unrecoverable_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    names = ["first", "allocates", "value-error", "cuda-error", "crashes", "last"]
    failures = {job.directory.name: failure for job, failure in start_jobs(tmp_path, names)}
    assert list(failures) == names
    assert failures["first"] is failures["last"] is None
    assert failures["value-error"].reason == "ValueError: no such directory"
    assert "EXIT(7)" in failures["crashes"].reason
    pids, _, thread_counts = zip(*((tmp_path / n).read_text().split() for n in names), strict=True)
    assert len(set(pids[:4])) == 1 and len(set(pids)) == 3
    assert set(thread_counts) == {"1"}
    assert os.environ["OMP_NUM_THREADS"] == "2" and "INDEX" not in os.environ


def test_closing_sends_sigterm_and_kills_workers_after_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "SHUTDOWN_TIMEOUT_SECONDS", 3)
    names = ["saves-on-sigterm", "ignores-sigterm", "waits"]
    with closing(start_jobs(tmp_path, names, worker_count=3)) as completed:
        assert next(completed)[0].directory.name == "waits"
    assert (tmp_path / "checkpoint").exists()
    pids, indices, _ = zip(*((tmp_path / name).read_text().split() for name in names), strict=True)
    assert indices == ("0", "1", "2")
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
