"""What a run records for later comparison: answers by image, curves, few labels, distances."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import kerjepa_core as kj
from kerjepa_core.data import load_dataset
from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.evaluation.features import extract_features
from kerjepa_core.run import embeddings, scores
from kerjepa_core.storage import records
from kerjepa_core.training.model import Encoder
from kerjepa_core.training.schedule import get_phase
from kerjepa_core.training.step import Trainer, TrainingModel
from kerjepa_core.training.views import NOISE_WIDTH

EXTRAS = {"curve_points": 12, "few_label_draws": 2}


def train(out, **settings):
    config = kj.Config(**{"preset": "demo", "epochs": 3} | settings)
    return kj.train(config, out, progress=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(out, **EXTRAS)
    return out


@pytest.mark.slow
def test_the_stored_answers_are_those_of_scikit_learn_image_by_image(run):
    encoder = kj.TrainedEncoder(run)
    data = encoder.dataset()
    seen, unseen = (encoder.features(split).numpy() for split in (data.train, data.val))
    scaler = StandardScaler().fit(seen)
    model = LogisticRegression(max_iter=5000, tol=1e-7)
    model.fit(scaler.transform(seen), data.train.labels)
    expected = model.predict(scaler.transform(unseen)) == data.val.labels

    answers, summary = records.read_answers(run), records.read_run(run).summary
    assert (answers["linear"] != expected).sum() <= 1
    for probe, right in answers.items():
        assert 100 * right.mean() == pytest.approx(summary[f"top1_{probe}"], abs=1e-3)


def test_few_label_scores_are_those_of_evaluate(run):
    encoder = kj.TrainedEncoder(run)
    actual = encoder.evaluate(encoder.dataset(), shots=scores.FEW_LABEL_SHOTS, draws=2)[
        "top1_few_label"
    ]
    summary = records.read_run(run).summary
    for shots, draws in actual.items():
        assert summary[f"top1_{shots}_shot"] == pytest.approx(np.mean(draws), abs=0.3)


@pytest.mark.slow
def test_a_curve_has_its_points_and_does_not_change_the_training(run, tmp_path):
    points, metrics = records.read_curve(run), records.read_metrics(run)
    total = points[-1]["step"]
    assert [p["step"] for p in points] == [-(-k * total // 12) for k in range(1, 13)]
    assert points[-1]["top1_online"] == pytest.approx(metrics[-1]["top1_online"], abs=1e-2)

    train(tmp_path)
    assert not (tmp_path / records.CURVE).exists()
    weights = [(directory / "encoder.safetensors").read_bytes() for directory in (run, tmp_path)]
    assert weights[0] == weights[1]


@pytest.mark.slow
def test_a_resumed_run_has_the_same_curve(run, tmp_path, monkeypatch):
    take_step = Trainer.step

    def step_until_interrupted(trainer, batch, noise, lr_factor, step):
        if step == 17:
            raise KeyboardInterrupt
        return take_step(trainer, batch, noise, lr_factor, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", step_until_interrupted)
        train(tmp_path, checkpoint_seconds=0, **EXTRAS)
    train(tmp_path, **EXTRAS)
    assert records.read_curve(tmp_path) == records.read_curve(run)


@pytest.mark.parametrize("other", [{"seed": 1}, {"holdout": True}, {"mean": [0, 0, 0]}])
@pytest.mark.slow
def test_initial_score_cache_distinguishes_runs(run, tmp_path, other):
    trained = train(tmp_path / "trained", epochs=1, **other)
    untrained = train(tmp_path / "untrained", epochs=0, **other)
    assert trained["start_linear"] == untrained["top1_linear"]
    assert trained["start_knn"] == untrained["top1_knn"]


def test_shape_distance_ignores_scale_and_prior_distance_does_not(tmp_path, monkeypatch):
    z = torch.randn(512, 16, generator=torch.Generator().manual_seed(0))
    actual = {}
    for name, batch in {"prior": z, "narrow": z / 3, "flat": z * (torch.arange(16) < 2)}.items():
        monkeypatch.setattr(embeddings, "_embed_training_views", lambda *_, batch=batch: batch)
        actual[name] = train(tmp_path / name, epochs=0)
    # Between N(0, a) and N(0, b) on a line, the kernel exp(-u / 2) has mean (1 + a + b)^(-1/2).
    exact = (1 + 2 / 9) ** -0.5 - 2 * (2 + 1 / 9) ** -0.5 + 3**-0.5
    assert actual["narrow"]["prior_distance"] == pytest.approx(exact, rel=0.03)
    assert abs(actual["prior"]["prior_distance"]) < 1e-3
    assert abs(actual["narrow"]["shape_distance"]) < 1e-3 < 5e-3 < actual["flat"]["shape_distance"]
    assert actual["flat"]["final_rank"] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("content", [{"images": 99, "linear": "AAAA"}, {"linear": "AAAA"}])
def test_damaged_answers_are_named(tmp_path, content):
    (tmp_path / records.ANSWERS).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"answers\.json is damaged"):
        records.read_answers(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_stratified_subsample_keeps_class_proportions_in_any_order(seed):
    generator = torch.manual_seed(seed)
    counts = torch.randint(1, 400, (7,), generator=generator) ** 2 // 400 + 1
    labels = torch.arange(-1, 6).repeat_interleave(counts)
    labels = labels[torch.randperm(len(labels), generator=generator)]
    indices = scores.subsample_stratified(labels, 50, every_class=True)
    actual, expected = labels[indices].bincount(), 50 * counts[1:] / counts[1:].sum()
    assert len(indices.unique()) == len(indices)
    assert actual.min() >= 1 and (actual - expected).abs().max() <= 1


def write_noise_images(root, counts):
    rng = np.random.default_rng(0)
    for directory, count in counts.items():
        (root / directory).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(256, size=(8, 8, 3), dtype="uint8")
            Image.fromarray(pixels).save(root / directory / f"{index}.png")


def test_imbalanced_classes_get_balanced_accuracy_and_the_majority_baseline(tmp_path, capsys):
    write_noise_images(tmp_path, {"train/a": 57, "train/b": 3, "val/a": 38, "val/b": 2})
    config = kj.Config(preset="demo", data=tmp_path, steps=1)
    summary = kj.train(config, tmp_path / ".run")
    correct = records.read_answers(tmp_path / ".run")["linear"]
    expected = 50 * (correct[:38].mean() + correct[38:].mean())
    assert summary["balanced_linear"] == pytest.approx(expected, abs=1e-3)
    assert summary["majority_baseline"] == 95
    assert "majority baseline is 95.0%" in capsys.readouterr().out


def test_one_step_epochs_are_evaluated_rarely_but_first_and_last(tmp_path):
    write_noise_images(tmp_path, {"train/a": 5, "train/b": 5, "val/a": 20, "val/b": 20})
    train(tmp_path / ".run", data=tmp_path, epochs=40, eval_size=16)
    metrics = records.read_metrics(tmp_path / ".run")
    # A step costs 3 x 40 views of 64 pixels, and an evaluation 50 images of 256: 8 of those are
    # 13.3 steps.
    assert [row["epoch"] for row in metrics if row["top1_online"] is not None] == [1, 15, 29, 40]


def test_probe_images_trains_the_probe_on_the_features_that_it_is_scored_on():
    config = kj.Config(preset="cpu", data="digits", precision="fp32", probe_images=3)
    images = ImageLoader(load_dataset("digits", size=96).train, torch.device("cpu"))
    model = TrainingModel(config, Encoder(config), 10, DistributedContext()).train()
    batch, noise = next(images.batches(torch.arange(8), 8)), torch.rand(4, 8, NOISE_WIDTH)
    actual = model(batch, noise, get_phase(config, 0))[2]
    assert all(module.training for module in model.modules())
    features = extract_features(model.encoder.backbone, images, config, "fp32", torch.arange(3))
    expected = torch.nn.functional.cross_entropy(model.probe(features), batch.labels[:3])
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_probe_images_does_not_change_the_encoder(tmp_path):
    for count in (0, 8):
        train(tmp_path / str(count), probe_images=count, drop_path=0.1, epochs=1, labels="none")
    weights = [(tmp_path / name / "encoder.safetensors").read_bytes() for name in ("0", "8")]
    assert weights[0] == weights[1]
