"""An interrupted run resumes to the exact weights and metrics of an uninterrupted one."""

import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kerjepa_core as kj
from kerjepa_core.storage import checkpoint, records
from kerjepa_core.training.step import Trainer

# Every source of randomness and state: slices, dropped paths and tokens, two optimizers, phases.
CONFIG = kj.Config(
    preset="demo", epochs=5, views=2, regularizer="lejepa", slices=8, drop_path=0.2,
    token_share=0.5, closing=0.4, checkpoint_seconds=0, device="cpu",
)  # fmt: skip
pytestmark = pytest.mark.slow
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["kerjepa_core.run.loop"])


def train_in_subprocess(out, cache, fault):
    os.environ["KERJEPA_CACHE"] = cache
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    save = Path.write_bytes

    def faulty_save(path, content):
        second = (out / records.CHECKPOINT).exists()
        if second and fault == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        save(path, content)
        if second and fault == "killed while saving":
            os.truncate(path, 10_000)
            os.kill(os.getpid(), signal.SIGKILL)

    take_step = Trainer.step

    def step_and_signal(trainer, batch, noise, lr_factor, step):
        if step == fault[1]:
            signal.raise_signal(fault[0])
        return take_step(trainer, batch, noise, lr_factor, step)

    Path.write_bytes, config = faulty_save, CONFIG
    if isinstance(fault, tuple):  # only the signal can cause a checkpoint
        Trainer.step = step_and_signal
        config = CONFIG.model_copy(update={"checkpoint_seconds": 1e6})
    kj.train(config, out, progress=False)


def run_process(out, fault=None):
    process = PROCESSES.Process(
        target=train_in_subprocess, args=(out, os.environ["KERJEPA_CACHE"], fault)
    )
    process.start()
    if isinstance(fault, signal.Signals):
        while process.is_alive() and not (out / records.CHECKPOINT).exists():
            time.sleep(0.002)
        os.kill(process.pid, fault)
    process.join(120)
    return process.exitcode


def read_outcome(out):
    _, metrics, summary = records.read_run(out)
    untimed = [{k: v for k, v in row.items() if "seconds" not in k} for row in [*metrics, summary]]
    return untimed, load_file(out / records.ENCODER)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    assert run_process(out) == 0
    return read_outcome(out)


@pytest.mark.parametrize(
    "fault", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "killed while saving", "full disk"]
)
def test_interrupted_run_resumes_exactly(fault, uninterrupted, tmp_path):
    assert run_process(tmp_path, fault) != 0
    state = checkpoint.load_checkpoint(tmp_path / records.CHECKPOINT).state
    kept = state["rows"]
    assert state["step"] >= 1 and len(kept) < CONFIG.epochs
    assert run_process(tmp_path) == 0
    rows, weights = read_outcome(tmp_path)
    assert rows == uninterrupted[0]
    torch.testing.assert_close(weights, uninterrupted[1], rtol=0, atol=0)
    assert records.read_metrics(tmp_path)[: len(kept)] == kept  # timings too: it did not restart
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("number, step", [(signal.SIGTERM, 3), (signal.SIGINT, 37)])
def test_signal_within_an_epoch_saves_that_step(number, step, uninterrupted, tmp_path):
    exit_code = run_process(tmp_path, (number, step))
    assert exit_code == (-number if number == signal.SIGTERM else 1)
    assert checkpoint.load_checkpoint(tmp_path / records.CHECKPOINT).state["step"] == step + 1
    assert run_process(tmp_path) == 0
    rows, weights = read_outcome(tmp_path)
    assert rows == uninterrupted[0]
    torch.testing.assert_close(weights, uninterrupted[1], rtol=0, atol=0)


def test_resuming_with_other_settings_names_them_and_keeps_the_checkpoint(tmp_path):
    run_process(tmp_path, signal.SIGKILL)
    before = (tmp_path / records.CHECKPOINT).read_bytes()
    with pytest.raises(ValueError, match=r"seed was 0 and is now 1; epochs was 5 and is now 9"):
        kj.train(CONFIG.model_copy(update={"epochs": 9, "seed": 1}), tmp_path, progress=False)
    assert (tmp_path / records.CHECKPOINT).read_bytes() == before


def test_checkpoint_of_a_newer_format_is_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 99)
        checkpoint.save_checkpoint(
            tmp_path / "later", checkpoint.Checkpoint({"x": torch.ones(1)}, {})
        )
    with pytest.raises(ValueError, match="format version 99"):
        checkpoint.load_checkpoint(tmp_path / "later")
