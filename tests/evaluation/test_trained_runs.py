"""embed, evaluate, export and plot, on runs trained on a small directory of images."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.decomposition import PCA

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.evaluation.learning_curves import PANEL_TITLES, plot_curves
from kerjepa_core.evaluation.pictures import (
    compute_pca_colours,
    extract_patch_features,
    plot_neighbours,
)
from kerjepa_core.evaluation.trained import TrainedEncoder
from kerjepa_core.storage.backbone import export_backbone
from kerjepa_core.storage.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from kerjepa_core.storage.records import read_run, write_metrics
from kerjepa_core.training.config import Config
from kerjepa_core.training.model import Encoder

CLASSES = ["$\\blue$", "green tea", "r\u00e9d"]  # the first is not valid as mathtext
RESNET = {"channels": [8, 8, 16, 16], "layers": [1, 1, 1, 1]}
BACKBONES = {"vit": {}, "resnet": {"backbone": "resnet18", "backbone_args": RESNET}}


def make_config(data, **settings):
    sizes = {"image_size": 16, "stored_size": 16, "epochs": 2, "batch_size": 16, "device": "cpu"}
    return Config(preset="demo", data=data, **sizes | settings)


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noisy squares of the stored size, so that no resizing comes between file and model."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in (("train", 11), ("val", 4)):
        for channel, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                pixels = rng.integers(120, size=(16, 16, 3), dtype=np.uint8)
                pixels[..., channel] += 130
                Image.fromarray(pixels).save(root / split / name / f"{i}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERJEPA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield root


@pytest.fixture(scope="module")
def runs(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, settings in BACKBONES.items():
        kj.train(make_config(photos, **settings), root / name, progress=False)
    return root


@pytest.fixture
def run(runs):
    return runs / "vit"


PLAIN_TIMM = """
import sys, numpy as np, timm, torch
from PIL import Image
for run, photos, file in zip(*[iter(sys.argv[1:])] * 3):
    model = timm.create_model(f"local-dir:{run}/backbone", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    saved = np.load(file)
    images = torch.stack([transform(Image.open(f"{photos}/{name}")) for name in saved["names"]])
    np.testing.assert_allclose(model(images).detach(), saved["features"], atol=1e-4)
assert not any(name.startswith("kerjepa") for name in sys.modules)
"""


@pytest.mark.slow
def test_plain_timm_gives_the_features_that_embed_writes(runs, photos, tmp_path):
    arguments = []
    for name in BACKBONES:
        file = tmp_path / f"{name}.npz"
        assert run_cli("embed", runs / name, photos, "--out", file, "--device", "cpu") == 0
        arguments += [runs / name, photos, file]
    subprocess.run([sys.executable, "-c", PLAIN_TIMM, *arguments], check=True, cwd=tmp_path)


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet.r160_in1k", "test_vit3"])
def test_an_exported_backbone_gives_the_same_outputs(name, tmp_path):
    settings = Config(preset="demo", backbone=name, image_size=16, eval_size=32)
    model = Encoder(settings).backbone.to(memory_format=torch.channels_last).eval()
    export_backbone(model, settings, tmp_path)
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert tuple(timm.data.resolve_model_data_config(loaded)["input_size"]) == (3, 32, 32)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(loaded(images), model(images))


@pytest.mark.slow
def test_embed_writes_labels_and_projections_that_diagnose_reads(run, photos, tmp_path, capsys):
    file = tmp_path / "new directory" / "features.NPZ"
    assert run_cli("embed", run, photos, "--out", file) == 0
    saved = np.load(file, allow_pickle=False)
    assert len(saved["names"]) == 45
    assert list(saved["classes"][saved["labels"]]) == [n.split("/")[1] for n in saved["names"]]
    expected = (
        TrainedEncoder(run, device="cpu").model.projector(torch.tensor(saved["features"])).detach()
    )
    np.testing.assert_allclose(saved["projections"], expected, atol=1e-3)
    assert run_cli("diagnose", file, "--draws", 39) == 0
    assert run_cli("diagnose", file, "--draws", 39, "--key", "features") == 0


@pytest.mark.parametrize("name", BACKBONES)
def test_evaluate_reproduces_the_scores_of_the_summary(runs, name, tmp_path, capsys):
    file = tmp_path / "scores.json"
    options = "--shots", 2, 99, "--draws", 3, "--untrained", "--out", file
    assert run_cli("evaluate", runs / name, *options) == 0
    scores, summary = json.loads(file.read_text()), read_run(runs / name).summary
    for key in ("top1_linear", "top1_knn"):
        assert scores["trained"][key] == pytest.approx(summary[key], abs=1e-3)
    assert {n: len(draws) for n, draws in scores["untrained"]["top1_few_label"].items()} == {"2": 3}
    assert "balanced_linear" not in scores["trained"]
    assert "too few images" in capsys.readouterr().out


@pytest.mark.slow
def test_untrained_is_the_runs_initial_weights(run, photos, tmp_path):
    kj.train(make_config(photos, epochs=0), tmp_path, progress=False)
    encoder = TrainedEncoder(run)
    images = encoder.dataset().val
    start = TrainedEncoder(tmp_path).features(images)
    assert torch.equal(encoder.untrained().features(images), start)
    assert not torch.allclose(encoder.features(images), start)
    assert run_cli("plot", tmp_path, "--only", "curves") == 0


@pytest.mark.parametrize("state, note", [({"step": 7}, "using step 7"), ({}, "using epoch 2")])
def test_an_unfinished_run_is_exported_from_its_checkpoint(run, state, note, tmp_path, capsys):
    unfinished = tmp_path / "run"
    unfinished.mkdir()
    shutil.copy(run / "config.json", unfinished)
    weights = load_checkpoint(run / "encoder.safetensors").tensors
    tensors = {f"model/encoder.{name}": tensor for name, tensor in weights.items()}
    saved = Checkpoint(tensors, {"rows": read_run(run).metrics, **state})
    save_checkpoint(unfinished / "checkpoint.safetensors", saved)
    for out in (tmp_path / "model", unfinished / "backbone"):
        assert run_cli("export", unfinished, "--out", out) == 0
        assert f"unfinished: {note}" in capsys.readouterr().out
        for name in ("model.safetensors", "config.json"):
            assert (out / name).read_bytes() == (run / "backbone" / name).read_bytes()


@pytest.mark.parametrize("method", ["write_bytes", "write_text", "replace"])
@pytest.mark.parametrize("name", ["config", "model"])
def test_a_failed_export_does_not_block_the_retry(run, method, name, tmp_path, monkeypatch):
    original = getattr(Path, method)

    def fail_on_name(path, *args):
        if method != "replace" or name in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method, fail_on_name)
        assert run_cli("export", run, "--out", tmp_path) == 1
    assert run_cli("export", run, "--out", tmp_path) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}
    assert run_cli("export", run, "--out", tmp_path) == 1  # a complete export is never replaced


def test_export_from_python_never_replaces_a_file_of_a_run(runs, run):
    encoder = TrainedEncoder(run).untrained()
    for directory in (run, run / "backbone", runs / "resnet", runs / "resnet" / "backbone"):
        with pytest.raises(ValueError, match="must not replace"):
            encoder.export(directory)


def test_imbalanced_classes_add_balanced_accuracy_and_the_baseline(run, tmp_path, capsys):
    """All images are equal, so the probe predicts the largest class: one recall is 1, one is 0."""
    counts = {"train/normal": 18, "train/defect": 2, "val/normal": 9, "val/defect": 1}
    for directory, count in counts.items():
        (tmp_path / "data" / directory).mkdir(parents=True)
        for i in range(count):
            Image.new("RGB", (16, 16), "teal").save(tmp_path / "data" / directory / f"{i}.png")
    out = tmp_path / "scores.json"
    assert run_cli("evaluate", run, "--data", tmp_path / "data", "--shots", 1, "--out", out) == 0
    scores = json.loads(out.read_text())["trained"]
    actual = [scores[key] for key in ("top1_linear", "balanced_linear", "majority_baseline")]
    assert actual == pytest.approx([90, 50, 90])
    output = " ".join(capsys.readouterr().out.split())
    assert "linear, balanced 50.0 majority baseline 90.0" in output


def test_the_runs_own_data_keeps_its_holdout_and_is_checked(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    kj.train(make_config(data, epochs=0, holdout=True), tmp_path / "run", progress=False)
    encoder = TrainedEncoder(tmp_path / "run")
    assert all(name.startswith("train/") for name in encoder.dataset().val.names)
    (data / "train" / CLASSES[0] / "0.png").unlink()
    with pytest.raises(ValueError, match="other images than the run"):
        encoder.dataset()
    assert encoder.dataset(data).val
    data.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="Give its path with --data"):
        encoder.dataset()


def test_invalid_arguments_are_reported_and_change_no_file(run, photos, tmp_path, capsys):
    records = shutil.copytree(run, tmp_path / "r", ignore=shutil.ignore_patterns("*.safetensors"))
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    for arguments, message in [
        (("embed", photos, photos, "--out", tmp_path / "f.npz"), "is not a run"),
        (("embed", records, photos, "--out", tmp_path / "f.npz"), "has no weights"),
        (("embed", run, photos, "--out", run / "metrics.csv"), "must name a .npz"),
        (("evaluate", run, "--data", photos / "val" / CLASSES[1]), "Probes need labels"),
        (("evaluate", run, "--out", run / "summary.json"), "must not replace"),
        (("evaluate", run, "--device", "gpu"), "device"),
        (("export", run, "--out", run), "must not replace config.json"),
    ]:
        assert run_cli(*arguments) == 1
        assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.slow
def test_plot_writes_three_figures(runs, name, tmp_path):
    assert run_cli("plot", runs / name, "--out", tmp_path, "--count", 3) == 0
    for plot_name in ("curves", "neighbours", "patches"):
        assert np.asarray(Image.open(tmp_path / f"{plot_name}.png")).std() > 5


def test_the_curves_are_the_recorded_metrics(run):
    rows = read_run(run).metrics
    for axes, column in zip(plot_curves(run).axes, PANEL_TITLES, strict=True):
        assert axes.lines[0].get_xydata().tolist() == [[r["epoch"], r[column]] for r in rows]


def test_the_curves_omit_epochs_that_were_not_scored(run, tmp_path):
    shutil.copy(run / "config.json", tmp_path)
    first, last = read_run(run).metrics
    write_metrics(tmp_path, [first | {"top1_online": None, "backbone_rank": None}, last])
    panels = dict(zip(PANEL_TITLES, plot_curves(tmp_path).axes, strict=True))
    for column in ("top1_online", "backbone_rank"):
        assert panels[column].lines[0].get_xydata().tolist() == [[2, last[column]]]
    write_metrics(tmp_path, [])
    assert {axes.texts[0].get_text() for axes in plot_curves(tmp_path).axes} == {"no epochs"}


def test_neighbours_are_the_nearest_and_never_the_query(run, photos):
    encoder = TrainedEncoder(run)
    dataset = encoder.dataset(photos / "train" / CLASSES[1])  # unlabelled: captions are file names
    row = plot_neighbours(encoder, dataset, count=1).axes
    query, *neighbours = (
        dataset.train.names.index(axes.texts[0].get_text().split()[0]) for axes in row
    )
    features = encoder.features(dataset.train)
    order = torch.cosine_similarity(features[query], features).argsort(descending=True)
    assert [query, *neighbours] == order[:8].tolist()
    assert np.allclose(
        255 * row[1].images[0].get_array(),
        dataset.train.read(neighbours)[0].transpose(1, 2, 0),
        atol=0.01,
    )


def test_patch_features_are_the_vits_tokens_in_raster_order(run):
    backbone, views = TrainedEncoder(run, device="cpu").model.backbone, torch.randn(2, 3, 16, 16)
    tokens = backbone.forward_features(views)[:, 1:]
    torch.testing.assert_close(extract_patch_features(backbone, views), tokens.reshape(2, 4, 4, -1))


def test_patch_colours_are_the_principal_components():
    maps = torch.randn(6, 5, 5, 8, generator=torch.Generator().manual_seed(0)) * torch.arange(8) + 9
    components = PCA(3).fit_transform(maps.reshape(-1, 8).double().numpy())
    low, high = np.percentile(components, [2, 98], axis=0)
    expected = ((components - low) / (high - low)).clip(0, 1)
    assert np.allclose(compute_pca_colours(maps).reshape(-1, 3), expected)
