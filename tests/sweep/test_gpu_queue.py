"""`make gpu`, on a CPU: the real list, over sweep files and commands that take a second."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from kerjepa_core.storage import records
from kerjepa_core.storage.collection import find_runs
from sweeps import gpu_queue

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TINY = 'preset = "demo"\ndevice = "cpu"\nviews = 2\ncheckpoint_seconds = 0\n'


@pytest.fixture
def root(tmp_path):
    files = dict.fromkeys(["gpu-check", "paper-100", *gpu_queue.LATER_SWEEPS], "steps = 1")
    files["gpu-minute"] = "minutes = 1e-4\n[run.vit]\n[run.resnet]\nimage_size = 16"
    for directory in ("sweeps", "benchmarks/results"):
        (tmp_path / directory).mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "sweeps" / f"{name}.toml").write_text(TINY + text)
    return tmp_path


def run_queue(root, seconds=600, code="pass"):
    def iterate_stubbed_tasks():
        for task in gpu_queue.iterate_tasks(root, "digits"):
            is_command = isinstance(task, gpu_queue.CommandTask)
            yield task._replace(arguments=[sys.executable, "-c", code]) if is_command else task

    return gpu_queue.run_tasks(iterate_stubbed_tasks(), root, time.monotonic() + seconds)


def test_each_task_runs_once_and_leaves_only_small_records(root, capsys):
    assert run_queue(root) == 0
    runs = {run.name: run for run in find_runs(root / "runs")[0]}
    best = max(("vit", "resnet"), key=lambda n: runs[f"gpu-minute/{n}"].summary["top1_linear"])
    assert runs[f"gpu-longer/{best}"].config["minutes"] == 8e-4
    assert len(runs) == 5 + len(gpu_queue.LATER_SWEEPS)
    assert {path.suffix for path in (root / "runs").rglob("*.*")} == {".json", ".csv"}
    capsys.readouterr()
    assert run_queue(root, code="raise SystemExit(1)") == 0
    assert "==" not in capsys.readouterr().out


def test_failed_required_task_stops_the_queue(root):
    assert run_queue(root, code="raise SystemExit(1)") == 1
    assert not (root / "runs").exists()
    (root / "sweeps" / "gpu-check.toml").write_text(TINY + "epochs = 2\nlr = 30")
    with pytest.warns(RuntimeWarning, match="exploded"):
        assert run_queue(root) == 1
    assert [path.name for path in (root / "runs").iterdir()] == ["gpu-check"]


def test_deadline_stops_the_queue_and_the_next_call_resumes(root, monkeypatch, capsys):
    assert run_queue(root, seconds=0.3, code="import time; time.sleep(600)") == 0
    assert not list((root / "benchmarks" / "results").iterdir())

    (root / "sweeps" / "gpu-check.toml").write_text(TINY + "epochs = 3")
    write = records.write_metrics

    def expire_after_second_epoch(directory, rows):
        if len(rows) == 2:
            monkeypatch.undo()
            gpu_queue.signal.raise_signal(gpu_queue.signal.SIGALRM)
        write(directory, rows)

    monkeypatch.setattr(records, "write_metrics", expire_after_second_epoch)
    assert run_queue(root) == 0
    assert not (root / "runs").exists()
    monkeypatch.setattr(gpu_queue, "LATER_SWEEPS", ())
    assert run_queue(root, seconds=149) == 0
    output = capsys.readouterr().out
    assert "Resuming after epoch 2" in output and "No time now for training_speed_gpu" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="for machines without a GPU")
def test_the_gpu_targets_fail_without_one():
    python = f"GPU_PYTHON={sys.executable}"
    for target, message in ("test-gpu", "needs a GPU"), ("gpu", "needs a GPU that torch can use"):
        done = subprocess.run(["make", target, python], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode != 0 and message in done.stdout + done.stderr
