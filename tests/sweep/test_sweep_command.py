"""`kerjepa sweep` from end to end, with real training on the digits."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from kerjepa_core.cli import main
from kerjepa_core.storage.records import read_run

pytestmark = pytest.mark.slow

SWEEP = """
preset = "demo"
device = "cpu"
epochs = 1
[run.first]
[run.diverges]
lr = 1e30
[run.fails]
image_size = 9
[run.last]
regularizer = "mmd"
"""


@pytest.fixture(scope="module")
def completed_sweep(tmp_path_factory):
    """A sweep that ran in a Python where nothing of Jupyter can be imported."""
    directory = tmp_path_factory.mktemp("sweep")
    (directory / "s.toml").write_text(SWEEP)
    blocked_modules = [
        "papermill",
        "jupytext",
        "ipykernel",
        "jupyter_client",
        "nbformat",
        "IPython",
    ]
    (directory / "sitecustomize.py").write_text(
        f"import sys\nsys.modules |= dict.fromkeys({blocked_modules})"
    )
    process = subprocess.run(
        [sys.executable, "-m", "kerjepa_core", "sweep", "s.toml"],
        cwd=directory,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(directory), *sys.path]), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    return directory, process


@pytest.fixture
def workspace(completed_sweep, tmp_path, monkeypatch):
    shutil.copytree(completed_sweep[0] / "runs", tmp_path / "runs")
    (tmp_path / "s.toml").write_text(
        SWEEP.replace("[run.diverges]\nlr = 1e30\n[run.fails]\nimage_size = 9\n", "")
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_sweep_without_jupyter_continues_after_a_failure_and_reports_it(completed_sweep):
    directory, process = completed_sweep
    assert process.returncode == 1
    assert "s/fails failed. ValueError" in process.stderr
    assert "[4/4] s/last: online" in process.stdout
    assert "Traceback" in (directory / "runs/s/fails.log").read_text()
    assert "runs/s/diverges: exploded. At epoch 1" in process.stdout
    assert read_run(directory / "runs/s/last").summary["regularizer"] == "mmd"


def test_papermill_gives_the_same_runs_in_one_kernel(workspace, monkeypatch, capsys):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (workspace / "s.toml").write_text(SWEEP)
    assert main(["sweep", "s.toml", "--out", "again"]) == 1
    assert "s/fails failed. ValueError" in capsys.readouterr().err
    assert (workspace / "again/s/diverges/train.ipynb").exists()
    counts = []
    for name in ("first", "last"):
        direct, notebook = (read_run(workspace / out / "s" / name) for out in ("runs", "again"))
        assert notebook.metrics[0]["alignment"] == direct.metrics[0]["alignment"]
        assert notebook.summary["top1_linear"] == direct.summary["top1_linear"]
        executed = json.loads((workspace / "again/s" / name / "train.ipynb").read_bytes())
        counts += [cell["execution_count"] for cell in executed["cells"] if "outputs" in cell]
    assert counts == sorted(set(counts))  # a second kernel would count from 1 again


def test_finished_runs_are_skipped(workspace, capsys):
    before = (workspace / "runs/s/first/summary.json").stat().st_mtime_ns
    assert main(["sweep", "s.toml"]) == 0
    assert "2 finished, 0 to do" in capsys.readouterr().out
    assert (workspace / "runs/s/first/summary.json").stat().st_mtime_ns == before


def test_a_finished_run_with_other_settings_is_neither_skipped_nor_replaced(workspace, capsys):
    (workspace / "s.toml").write_text('preset = "demo"\nepochs = 2\n[run.new]\n[run.first]')
    assert main(["sweep", "s.toml"]) == 1
    assert "epochs was 1 and is now 2" in capsys.readouterr().err
    assert not (workspace / "runs/s/new").exists()


def test_a_finished_run_on_other_images_is_not_skipped(workspace, capsys):
    path = workspace / "runs/s/first/config.json"
    record = json.loads(path.read_bytes())
    record["dataset"]["fingerprint"] = "other"
    path.write_text(json.dumps(record))
    assert main(["sweep", "s.toml"]) == 1
    assert "other images" in capsys.readouterr().err


@pytest.mark.parametrize(
    "last, options, message",
    [
        ("lr = -1", [], "lr: "),
        ('data = "nowhere"', [], "nowhere does not exist"),
        ("minutes = 1", ["--workers", "2"], "needs --workers 1"),
    ],
)
def test_an_invalid_last_run_prevents_all_training(workspace, capsys, last, options, message):
    (workspace / "t.toml").write_text(f'preset = "demo"\n[run.good]\n[run.bad]\n{last}')
    assert main(["sweep", "t.toml", *options]) == 1
    assert message in capsys.readouterr().err
    assert not (workspace / "runs/t").exists()


def test_a_dry_run_estimates_from_finished_runs_and_writes_nothing(workspace, capsys, monkeypatch):
    monkeypatch.setenv("KERJEPA_RUNS", str(workspace / "runs"))
    (workspace / "t.toml").write_text('preset = "demo"\nepochs = 40\nseed = [0, 1]')
    for name in ("first", "last"):
        path = workspace / "runs/s" / name / "summary.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"train_seconds": 3.0}))
    assert main(["sweep", "t.toml", "--dry-run"]) == 0
    assert "2 runs on one device: 4 min (3.00 s an epoch" in capsys.readouterr().out
    assert not (workspace / "runs/t").exists()


def get_modification_times(directory):
    return {path.parent.name: path.stat().st_mtime_ns for path in directory.glob("*/summary.json")}


def test_only_the_corrected_run_starts_again(workspace, capsys):
    before = get_modification_times(workspace / "runs/s")
    (workspace / "s.toml").write_text(SWEEP.replace("[run.fails]\nimage_size = 9\n", ""))
    assert main(["sweep", "s.toml"]) == 0
    assert re.search("3 finished, 0 to do.*diverges: exploded", capsys.readouterr().out, re.S)
    (workspace / "s.toml").write_text((workspace / "s.toml").read_text().replace("1e30", "1e-3"))
    assert main(["sweep", "s.toml", "--engine", "direct"]) == 0
    assert {
        name
        for name, mtime in get_modification_times(workspace / "runs/s").items()
        if mtime != before[name]
    } == {"diverges"}
    assert read_run(workspace / "runs/s/diverges").summary["health"] == "ok"


def test_a_renamed_run_is_matched_by_its_settings(workspace, capsys):
    text = 'preset = "demo"\nepochs = 1\nseed = [0, 1]\nregularizer = ["ksd-imq", "mmd", "ksd"]'
    (workspace / "s.toml").write_text(text)
    assert main(["sweep", "s.toml", "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert "2 finished, 4 to do" in output
    assert re.findall(r"s/(\S+)_seed-0", output) == ["ksd"]


def test_an_interrupted_overwrite_resumes(workspace, capsys):
    before = get_modification_times(workspace / "runs/s")
    (workspace / "runs/s/last/replacement").mkdir()
    assert main(["sweep", "s.toml", "--overwrite", "--engine", "direct"]) == 0
    assert {
        name
        for name, mtime in get_modification_times(workspace / "runs/s").items()
        if mtime != before[name]
    } == {"last"}
    assert main(["sweep", "s.toml", "--overwrite", "--dry-run"]) == 0
    assert "0 finished, 2 to do" in capsys.readouterr().out


@pytest.mark.parametrize("engine", ["direct", "papermill"])
def test_custom_losses_keep_their_helper_modules_and_an_edit_is_detected(
    tmp_path, monkeypatch, capsys, engine
):
    monkeypatch.chdir(tmp_path)
    loss = "from helpers import VALUE\n\ndef make():\n    return lambda z: VALUE + 0 * z.sum()\n"
    text = 'preset = "demo"\nsteps = 1\n'
    for name, value in {"a": 1, "b": 2}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "loss.py").write_text(loss)
        (tmp_path / name / "helpers.py").write_text(f"VALUE = {value}\n")
        text += f'[run.{name}]\nregularizer = "{name}/loss.py:make"\n'
    (tmp_path / "s.toml").write_text(text)
    command = ["sweep", "s.toml", "--engine", engine]
    assert main(command) == 0
    values = [read_run(tmp_path / "runs/s" / name).metrics[0]["regularizer"] for name in "ab"]
    assert values == [1, 2]

    for path in (tmp_path / "b/loss.py", tmp_path / "b/helpers.py"):
        assert main(command) == 0
        assert "2 finished, 0 to do" in capsys.readouterr().out
        original = path.read_text()
        path.write_text(f"{original}VALUE = 30\n")
        assert main(command) == 1
        assert "runs/s/b holds another run" in capsys.readouterr().err
        path.write_text(original)


# This loss creates a file at its third training step, long before the first epoch's checkpoint.
SLOW_LOSS = """
import itertools, pathlib, time

def make():
    calls = itertools.count()

    def loss(z):
        if next(calls) >= 3:
            pathlib.Path("training").touch()
            time.sleep(0.5)
        return (z.std(1) - 1).square().mean()

    return loss
"""


@pytest.mark.parametrize(
    "engine, signal_number",
    [("direct", signal.SIGTERM), ("papermill", signal.SIGINT), ("papermill", signal.SIGKILL)],
)
def test_a_signal_stops_every_process_and_saves_a_checkpoint(tmp_path, engine, signal_number):
    (tmp_path / "slow.py").write_text(SLOW_LOSS)
    text = 'preset = "demo"\nepochs = 1000\nbatch_size = 4\nregularizer = "slow.py:make"'
    (tmp_path / "s.toml").write_text(text)
    with (
        tempfile.TemporaryDirectory() as scratch,  # tmp_path is too long for a Unix socket
        subprocess.Popen(
            [sys.executable, "-m", "kerjepa_core", "sweep", "s.toml", "--engine", engine],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": scratch, "PYTHONPATH": os.pathsep.join(sys.path)},
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as sweep,
    ):
        while sweep.poll() is None and not (tmp_path / "training").exists():
            time.sleep(0.1)
        children = psutil.Process(sweep.pid).children(recursive=True)
        assert children and any(Path(scratch).glob("kerjepa-*"))
        assert not any(tmp_path.glob("runs/s/*/checkpoint*"))
        sweep.send_signal(signal_number)
        stderr = sweep.communicate(timeout=60)[1]
        _, remaining = psutil.wait_procs(children, timeout=5)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining)
        if signal_number != signal.SIGKILL:
            assert (sweep.returncode, stderr) == (130, b"kerjepa sweep: interrupted.\n")
            assert any(tmp_path.glob("runs/s/*/checkpoint*"))
            assert not any(Path(scratch).glob("kerjepa-*"))
