"""``init``: pretrained timm models and our own runs. No test here needs a network."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.run import loop
from kerjepa_core.storage import records

MEAN, STD = [0.1, 0.5, 0.9], [0.5, 0.25, 2.0]
MODELS = {"test_resnet": {}, "test_vit": {"depth": 1, "img_size": 32}}


@pytest.fixture(params=MODELS)
def pretrained_model(request, tmp_path):
    """A model directory in timm's layout, with a classifier and a normalisation of its own."""
    torch.manual_seed(1)
    name, directory = request.param, tmp_path / "published"
    model = timm.create_model(name, num_classes=7, **MODELS[name])
    model(torch.rand(8, 3, 32, 32))  # moves the batch norms' statistics
    own = model.pretrained_cfg | {"mean": MEAN, "std": STD, "input_size": [3, 32, 32]}
    directory.mkdir()
    save_file(model.state_dict(), directory / "model.safetensors")
    stored = {"architecture": name, "model_args": MODELS[name], "pretrained_cfg": own}
    (directory / "config.json").write_text(json.dumps(stored | {"num_classes": 7}))
    model.reset_classifier(0)
    return directory, model.eval()


def make_config(**settings):
    return kj.Config(**{"data": "digits", "device": "cpu", "precision": "fp32"} | settings)


@pytest.mark.slow
def test_a_model_is_scored_and_exported_with_its_own_normalisation(pretrained_model, tmp_path):
    directory, model = pretrained_model
    summary = kj.train(
        make_config(init=f"local-dir:{directory}", epochs=0, stored_size=32), tmp_path / "a"
    )
    shutil.rmtree(directory)
    encoder = kj.TrainedEncoder(tmp_path / "a")
    images = encoder.dataset().val
    pixels = torch.tensor(images.images) / 255
    expected = model(
        (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    )
    torch.testing.assert_close(encoder.features(images), expected, atol=1e-4, rtol=1e-3)
    assert summary["preset"] == "finetune"
    exported = timm.create_model(f"local-dir:{tmp_path}/a/backbone", pretrained=True)
    actual = timm.data.resolve_model_data_config(exported)
    assert (list(actual["mean"]), list(actual["std"]), actual["input_size"][1]) == (MEAN, STD, 32)


@pytest.mark.slow
def test_run_resumes_and_keeps_initial_weights_after_the_source_is_deleted(
    pretrained_model, tmp_path, capsys
):
    directory, model = pretrained_model
    config = make_config(
        init=f"local-dir:{directory}", steps=3, batch_size=500, head_start=1, checkpoint_seconds=0
    )
    uninterrupted = kj.train(config, tmp_path / "unbroken", progress=False)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "save_weights", lambda run: 1 / 0)
        kj.train(config, tmp_path / "run", progress=False)
    shutil.rmtree(directory)
    resumed = kj.train(config, tmp_path / "run", progress=False)
    assert all(resumed[key] == uninterrupted[key] for key in ("start_linear", "top1_linear"))

    encoder = kj.TrainedEncoder(tmp_path / "run")
    torch.testing.assert_close(encoder.start().model.backbone.state_dict(), model.state_dict())
    trained, random = encoder.model.backbone, encoder.untrained().model.backbone
    torch.testing.assert_close(list(trained.buffers()), list(model.buffers()))
    flat = [parameters_to_vector(each.parameters()) for each in (model, trained, random)]
    assert 0 < (flat[1] - flat[0]).norm() < 0.2 * (flat[2] - flat[0]).norm()
    assert main(f"evaluate {tmp_path}/run --untrained --shots 1 --draws 1".split()) == 0
    assert f"'start' is local-dir:{directory}" in capsys.readouterr().out


@pytest.mark.slow
def test_only_the_projector_learns_during_the_head_start(pretrained_model, tmp_path, capsys):
    config = make_config(init=pretrained_model[0], steps=3, head_start=3, labels="none")
    kj.train(config, tmp_path / "run")
    assert "ended within its head_start" in capsys.readouterr().out
    start, end = (load_file(tmp_path / "run" / f"{n}.safetensors") for n in ("start", "encoder"))
    changed = {name.partition(".")[0] for name in start if not torch.equal(start[name], end[name])}
    assert changed == {"projector"}


@pytest.mark.parametrize("setting", ["backbone", "init"])
def test_tagged_name_loads_pretrained_weights(setting, tmp_path, monkeypatch):
    weights = timm.create_model("test_resnet").state_dict()
    monkeypatch.setattr(
        "timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(weights)
    )
    config = kj.Config(preset="demo", epochs=0, labels="none", **{setting: "test_resnet.r160_in1k"})
    kj.train(config, tmp_path, progress=False)
    encoder = kj.TrainedEncoder(tmp_path)
    assert torch.equal(encoder.model.backbone.conv1[0].weight, weights["conv1.0.weight"])
    assert (encoder.config.mean, encoder.config.optimizer) == ((0.5, 0.5, 0.5), "adamw")


@pytest.mark.slow
def test_a_finished_run_is_continued_with_its_projector_and_recipe(tmp_path):
    first = kj.train(kj.Config(preset="demo", epochs=4, regularizer="mmd"), tmp_path / "a")
    second = kj.train(kj.Config(data="digits", init=tmp_path / "a", epochs=8), tmp_path / "b")
    assert second["start_linear"] == first["top1_linear"] < second["top1_linear"]
    assert (second["preset"], second["regularizer"]) == ("demo", "mmd")
    start, end = tmp_path / "b" / "start.safetensors", tmp_path / "a" / "encoder.safetensors"
    torch.testing.assert_close(load_file(start), load_file(end))

    wider = kj.Config(data="digits", init=tmp_path / "b", dim=5, image_size=12, steps=2)
    kj.train(wider, tmp_path / "b", overwrite=True, progress=False)
    record = records.read_config(tmp_path / "b")
    assert (record["lr"], record["head_start"]) == (pytest.approx(0.3 * 5e-3), 20)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"init": "resnet18.a1_in1kk"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"init": "resnte18.a1_in1k"}, "Did you mean 'resnet18'"),
        ({"init": "out/gone"}, "no run directory out/gone"),
        ({"init": "local-dir:gone"}, "Cannot load local-dir:gone"),
        ({"init": "resnet18.a1_in1k", "backbone": "resnet50"}, "Leave it out"),
    ],
)
def test_invalid_init_raises_a_short_error(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message) as raised:
        kj.train(make_config(**settings), tmp_path / "run")
    assert len(str(raised.value)) < 300 and not (tmp_path / "run").exists()


@pytest.mark.parametrize("damage", ["prefixed keys", "missing weight", "missing last tensor"])
def test_checkpoint_that_lacks_a_backbone_tensor_is_rejected(damage, pretrained_model, tmp_path):
    directory, model = pretrained_model
    tensors = load_file(directory / "model.safetensors")
    names = [name for name in model.state_dict() if "num_batches" not in name]
    if damage == "prefixed keys":
        tensors = {f"student.{name}": tensor for name, tensor in tensors.items()}
    else:
        del tensors[names[0 if damage == "missing weight" else -1]]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks \d+ of the backbone's tensors"):
        kj.train(make_config(init=directory, epochs=0), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("backbone, eps", [("fbnetc_100.rmsp_in1k", 1e-3), ("fbnetc_100", 1e-5)])
def test_fbnetc_keeps_its_batch_norm_epsilon_through_export(backbone, eps, tmp_path, monkeypatch):
    weights = timm.create_model("fbnetc_100").state_dict()
    monkeypatch.setattr(
        "timm.models._builder.load_state_dict_from_hf", lambda *_, **__: dict(weights)
    )
    config = kj.Config(preset="demo", backbone=backbone, image_size=32, epochs=0, labels="none")
    kj.train(config, tmp_path, progress=False)
    exported = timm.create_model(f"local-dir:{tmp_path}/backbone", pretrained=True)
    assert kj.TrainedEncoder(tmp_path).model.backbone.bn1.eps == exported.bn1.eps == eps
