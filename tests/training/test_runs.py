import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.run import segments
from kerjepa_core.storage import records
from kerjepa_core.training import backbone_forward, schedule, step
from kerjepa_core.training.model import Encoder


def make_config(**settings):
    return kj.Config(**{"preset": "demo", "epochs": 1, "views": 2, "holdout": True} | settings)


@pytest.mark.slow
def test_the_demo_beats_its_start_which_is_the_same_encoder_untrained(tmp_path, capsys):
    trained = kj.train(kj.Config(preset="demo"), tmp_path / "a")
    output = capsys.readouterr().out
    untrained = kj.train(kj.Config(preset="demo", epochs=0), tmp_path / "b", progress=False)
    for probe in ("linear", "knn"):
        start, end = trained[f"start_{probe}"], trained[f"top1_{probe}"]
        assert start == untrained[f"top1_{probe}"] < end - 3
        assert f"{start:6.1f} {end:6.1f}" in output
    assert trained["health"] == "ok"
    assert not re.search("below|low rank|clustered|wrong|collapse|unhealthy", output)


@pytest.mark.parametrize("name", kj.REGULARIZERS)
@pytest.mark.slow
def test_every_regularizer_lowers_its_loss_without_collapse(name, tmp_path):
    slices = 32 if "finite" in name or name == "lejepa" else None
    summary = kj.train(
        make_config(regularizer=name, epochs=2, slices=slices), tmp_path, progress=False
    )
    first, last = (r["alignment"] + r["regularizer"] for r in records.read_run(tmp_path).metrics)
    assert last < first
    assert summary["health"] == "ok"


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
@pytest.mark.slow
def test_timm_backbones_train_and_load_back(backbone, tmp_path):
    settings = {"image_size": 16, "drop_path": 0.1, "epochs": 6, "holdout": False}
    if backbone == "test_vit":
        settings |= {"backbone_args": {"patch_size": 8, "depth": 2}, "epochs": 12}
    summary = kj.train(
        config := make_config(backbone=backbone, **settings), tmp_path, progress=False
    )
    assert summary["top1_linear"] > summary["start_linear"] + 2
    assert kj.TrainedEncoder(tmp_path).model(torch.randn(2, 3, 16, 16)).shape == (2, config.dim)


def test_the_command_writes_the_records(tmp_path, capsys):
    arguments = "train --preset demo --epochs 2 --seed 3 --lr 5e-4 --tensorboard --out"
    assert main([*arguments.split(), str(tmp_path)]) == 0
    config, metrics, summary = records.read_run(tmp_path)
    assert (config["seed"], config["lr"], config["format_version"]) == (3, 5e-4, 3)
    assert torch.__version__.startswith(config["versions"]["torch"])
    assert all(value is not None for row in metrics for value in row.values())
    assert summary["train_seconds"] == pytest.approx(sum(r["seconds"] for r in metrics), abs=0.01)
    assert summary["top1_online"] == pytest.approx(metrics[-1]["top1_online"], abs=0.01)
    assert "Health: ok." in capsys.readouterr().out

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("alignment")
    assert [event.value for event in logged] == pytest.approx([r["alignment"] for r in metrics])


def test_running_out_of_memory_names_the_settings(tmp_path, monkeypatch):
    def allocate_too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"batch_size \(128\)"):
        patch.setattr(step.Trainer, "step", allocate_too_much)
        kj.train(make_config(), tmp_path, progress=False)
    assert kj.train(make_config(batch_size=64), tmp_path, progress=False)["epochs"] == 1


@pytest.mark.parametrize("count", [2, 12])
def test_a_few_unlabelled_images_train_without_a_probe(count, tmp_path, capsys):
    (tmp_path / "images").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 9, 20, 3))):
        Image.fromarray(pixels.astype("uint8")).save(tmp_path / "images" / f"{i}.png")
    summary = kj.train(
        kj.Config(preset="demo", data=tmp_path / "images", epochs=2), tmp_path / "run"
    )
    output = capsys.readouterr().out
    assert "no probe" in output and f"batches of {count}" in output
    assert summary["top1_linear"] is None
    assert [row["top1_online"] for row in records.read_run(tmp_path / "run").metrics] == [None] * 2


@pytest.mark.slow
def test_a_time_budget_replaces_epochs_and_finishes_the_schedule(tmp_path):
    kj.train(make_config(minutes=0.02, epochs=100_000), tmp_path, progress=False)
    rows = records.read_run(tmp_path).metrics
    assert len(rows) < 1000
    assert rows[-1]["lr"] < 0.2 * make_config().lr or len(rows) == 1


@pytest.mark.parametrize("step_seconds", [0.013, 0.4, 7])
def test_segments_fill_a_time_budget_to_within_a_step(step_seconds):
    elapsed, segment = 0.0, segments.Segment(0, 0, 0)
    while segment.end < 1:
        segment = segments.plan_by_time(elapsed, 36, step_seconds, budget=60)
        elapsed += segment.step_count * step_seconds
    assert 60 - 1.01 * step_seconds <= elapsed <= 60


def test_the_learning_rate_is_torchs_warm_up_then_cosine():
    from torch.optim import SGD, lr_scheduler

    config = make_config(warmup=0.1)
    optimizer = SGD([torch.zeros(1)], lr=1)
    parts = [
        lr_scheduler.LinearLR(optimizer, 1e-12, total_iters=10),
        lr_scheduler.CosineAnnealingLR(optimizer, 90),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, parts, [10])
    for done in range(100):
        assert schedule.get_lr_factor(done / 100, config, 1) == pytest.approx(
            scheduler.get_last_lr()[0], abs=1e-9
        )
        optimizer.step()
        scheduler.step()


@pytest.mark.slow
def test_training_imports_no_jupyter_and_help_imports_no_torch(tmp_path):
    script = """
import sys
from kerjepa_core.cli import main
try:
    main(["train", "--help"])
except SystemExit:
    assert "torch" not in sys.modules
assert main(["train", "--preset", "demo", "--epochs", "1", "--out", sys.argv[1]]) == 0
assert not {"IPython", "ipykernel", "jupyter_client", "nbformat", "papermill"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("summary.json", None, "unfinished"),
        ("metrics.csv", lambda text: text[:-30], "damaged"),
        ("metrics.csv", lambda text: text + text.splitlines()[-1], "epochs 1 to 1"),
        ("config.json", lambda text: text[:50], "not valid JSON"),
        ("config.json", lambda text: json.dumps({"format_version": 99}), "Upgrade"),
    ],
)
@pytest.mark.slow
def test_a_damaged_record_is_named(name, damage, message, tmp_path):
    kj.train(make_config(), tmp_path, progress=False)
    path = tmp_path / name
    path.write_text(damage(path.read_text())) if damage else path.unlink()
    with pytest.raises(ValueError, match=message):
        records.read_run(tmp_path)


@pytest.mark.slow
def test_closing_phase_uses_full_size_views_and_all_tokens(tmp_path, monkeypatch):
    seen, features = [], backbone_forward.compute_vit_features

    def spy(vit, images, *, token_fraction, **kwargs):
        seen.append((*images.shape[::3], token_fraction))
        return features(vit, images, token_fraction=token_fraction, **kwargs)

    monkeypatch.setattr(backbone_forward, "compute_vit_features", spy)
    cheap = {"token_share": 0.5, "early_size": 12, "local_views": 3, "local_size": 8}
    config = make_config(
        epochs=4, closing=0.25, image_size=16, batch_size=1000, recompute=False, **cheap
    )
    kj.train(config, tmp_path, progress=False)
    early, closing, local = (2000, 12, 0.5), (2000, 16, 1), (3000, 8, 1)
    assert seen == [early, local] * 3 + [closing, local]


def test_muon_takes_the_backbones_linear_layers_and_adamw_all_the_rest():
    trainer = step.Trainer(
        make_config(), Encoder(make_config()), 10, DistributedContext(torch.device("cpu"))
    )
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    adamw, muon = (
        [names[p] for group in optimizer.param_groups for p in group["params"]]
        for optimizer in trainer.optimizers
    )
    assert sorted(adamw + muon) == sorted(names.values())
    assert {name.split(".")[-2] for name in muon} == {"qkv", "proj", "fc1", "fc2"}
    assert all(".blocks." in name for name in muon)


def test_labels_never_reach_the_encoder(tmp_path, monkeypatch):
    kj.train(make_config(), tmp_path / "true", progress=False)
    run = step.Trainer.step

    def step_with_wrong_labels(self, batch, *rest):
        return run(self, batch._replace(labels=batch.labels * 0), *rest)

    monkeypatch.setattr(step.Trainer, "step", step_with_wrong_labels)
    kj.train(make_config(), tmp_path / "false", progress=False)
    true, false = (tmp_path / name / "encoder.safetensors" for name in ("true", "false"))
    assert true.read_bytes() == false.read_bytes()
