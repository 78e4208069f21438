"""Runs written in each released format still open whole. Never regenerate these directories."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.storage import records

FORMAT_1 = Path(__file__).parent / "format1"
EVERY_FORMAT = pytest.mark.parametrize(
    "stored", [FORMAT_1, FORMAT_1.with_name("format2")], ids=["1", "2"]
)


@EVERY_FORMAT
def test_a_finished_run_gives_the_accuracy_that_it_recorded(stored):
    encoder = kj.TrainedEncoder(stored / "finished", device="cpu")
    scores = encoder.evaluate(encoder.dataset(), shots=())
    summary = records.read_run(stored / "finished").summary
    for name in ("top1_linear", "top1_knn"):
        assert scores[name] == pytest.approx(summary[name], abs=0.7)  # three images


@EVERY_FORMAT
def test_a_checkpoint_resumes_to_the_finished_run(stored, tmp_path):
    run = shutil.copytree(stored / "unfinished", tmp_path / "run")
    recorded = records.read_config(run)
    config = kj.Config(**{name: recorded[name] for name in recorded["given"]})
    kj.train(config, run, progress=False)
    assert records.read_metrics(run)[:1] == records.read_metrics(stored / "unfinished")
    actual, expected = (kj.TrainedEncoder(r, device="cpu") for r in (run, stored / "finished"))
    images = actual.dataset().val
    # Muon rounds to bf16, which differs a little between processors.
    torch.testing.assert_close(
        actual.features(images), expected.features(images), atol=0.02, rtol=0
    )


def test_format_1_infers_given_settings_from_its_presets():
    record = records.read_config(FORMAT_1 / "unfinished")
    assert set(record["given"]) == {"preset", "epochs", "views", "head_dim", "projector_dim", "dim"}
    assert records.read_run(FORMAT_1 / "finished").summary["health"] == "ok"


@pytest.mark.parametrize("name", ["cpu", "resnet"])
def test_a_command_of_format_1_resumes_after_its_preset_and_optimizer_changed(name, tmp_path):
    """The expected rows are those with which that release finished the same checkpoint."""
    run = shutil.copytree(FORMAT_1 / name, tmp_path / "run")
    assert main(["train", *(run / "command.txt").read_text().split(), "--out", str(run)]) == 0
    expected = pd.read_csv(run / "finished-metrics.csv")
    actual = pd.read_csv(run / "metrics.csv")
    for column in ("alignment", "regularizer", "lr", "grad_norm"):
        assert list(actual[column]) == pytest.approx(list(expected[column]), rel=0.02)
