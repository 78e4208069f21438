"""A failed run reports its cause, and a healthy one reports none."""

import gc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.run import loop
from kerjepa_core.storage import records
from kerjepa_core.training import step
from kerjepa_core.training.presets import PRESETS


@pytest.mark.parametrize(
    "flags, health, advice",
    [
        ("--epochs 2 --lr 30", "exploded", "Lower lr (30)"),
        ("--epochs 4 --lr 0.5 --optimizer adamw", "dead backbone", "Lower lr (0.5)"),
        ("--epochs 3 --weight-decay 100", "dead backbone", "Lower weight_decay (100)"),
        ("--epochs 5 --weight-scale 0 --lr 0.02", "collapsed", "Raise weight_scale (0)"),
        (
            "--epochs 2 --weight-decay 100 --backbone test_resnet --image-size 16 --labels none",
            "dead backbone",
            "Lower weight_decay",
        ),
    ],
)
@pytest.mark.slow
def test_unhealthy_run_keeps_its_files_and_names_the_setting(
    flags, health, advice, tmp_path, capsys
):
    assert main(["train", "--preset", "demo", "--out", str(tmp_path), *flags.split()]) == 3
    out, err = capsys.readouterr()
    assert f"({health})" in err and advice in err
    summary = records.read_run(tmp_path).summary
    assert summary["health"] == health
    if summary["top1_linear"] is not None:
        assert ("below its start" in out) == (summary["top1_linear"] < summary["start_linear"])
    assert health in kj.TrainedEncoder(tmp_path).notes[0]
    with pytest.raises(ValueError, match="ended unhealthy"):
        kj.train(kj.Config(preset="demo", init=tmp_path), tmp_path / "more")


@pytest.mark.slow
def test_persistently_unhealthy_run_stops_early(tmp_path):
    config = kj.Config(preset="demo", views=2, epochs=60, weight_decay=100)
    with pytest.warns(RuntimeWarning, match="dead backbone.*stopped early"):
        assert kj.train(config, tmp_path, progress=False)["epochs"] < 15


def test_a_loss_that_is_not_finite_stops_the_run_and_frees_its_trainer(tmp_path, monkeypatch):
    trainers, prepare = [], step.Trainer.prepare
    monkeypatch.setattr(
        step.Trainer,
        "prepare",
        lambda t, *args: (trainers.append(weakref.ref(t)), prepare(t, *args)),
    )
    gc.disable()
    try:
        with pytest.warns(RuntimeWarning, match=r"epoch 1, step 1, .* the regularizer is inf"):
            summary = kj.train(
                kj.Config(preset="demo", weight_scale=1e45), tmp_path, progress=False
            )
        assert [trainer() for trainer in trainers] == [None]
    finally:
        gc.enable()
    assert (summary["health"], summary["top1_linear"]) == ("exploded", None)
    assert not (tmp_path / "backbone").exists()


def test_the_logged_rank_is_that_of_the_backbones_features(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for i in range(20):
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype="uint8")).save(
            tmp_path / "images" / f"{i}.png"
        )
    config = kj.Config(preset="demo", data=tmp_path / "images", epochs=3, device="cpu")
    kj.train(config, tmp_path / "run", progress=False)
    features = kj.TrainedEncoder(tmp_path / "run").embed(config.data)["features"]
    fractions = np.linalg.svd(features - features.mean(0), compute_uv=False) ** 2
    expected = np.exp(torch.special.entr(torch.tensor(fractions / fractions.sum())).sum().item())
    logged = records.read_metrics(tmp_path / "run")[-1]["backbone_rank"]
    assert logged == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"finetune"}))
@pytest.mark.slow
def test_a_few_steps_of_any_preset_are_healthy(preset, tmp_path):
    small = {"image_size": 16, "batch_size": 32, "views": 2, "labels": "none"}
    config = kj.Config(preset=preset, data="digits", steps=4, **small)
    assert kj.train(config, tmp_path, progress=False)["health"] == "ok"


@pytest.mark.parametrize(
    "start, end, health", [(75.5, 28, "degraded"), (90, 78, "degraded"), (90, 83, "ok")]
)
@pytest.mark.slow
def test_large_drop_of_the_linear_probe_is_degraded(start, end, health, tmp_path, monkeypatch):
    evaluate = loop.evaluate_probes
    replaced = {"start_linear": start, "top1_linear": end}
    monkeypatch.setattr(loop, "evaluate_probes", lambda run: evaluate(run) | replaced)
    status = main(f"train --preset demo --steps 1 --out {tmp_path}".split())
    assert records.read_run(tmp_path).summary["health"] == health
    assert status == (0 if health == "ok" else 3)
