import re

import jupytext
import papermill
import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.paths import get_paper_directory
from kerjepa_core.run.request import TrainRequest
from kerjepa_core.storage.records import read_run
from kerjepa_core.training import hardware
from kerjepa_core.training.model import Encoder, check_input_sizes, select_training_precision
from kerjepa_core.training.optimizers import set_learning_rates
from kerjepa_core.training.presets import PRESETS
from kerjepa_core.training.schedule import get_lr_factor
from kerjepa_core.training.step import Trainer


def test_strings_parse_to_the_typed_values():
    text = {"lr": "5e-4", "compile": "false", "backbone_args": '{"depth": 2}', "overwrite": "false"}
    typed = {"lr": 0.0005, "compile": False, "backbone_args": {"depth": 2}, "overwrite": False}
    assert TrainRequest.from_parameters(text | {"data": "x"}) == TrainRequest.from_parameters(
        typed | {"data": "x"}
    )


def test_another_regularizer_keeps_its_own_weight():
    assert kj.Config(preset="fast", data="x").weight_scale == 0.5
    assert kj.Config(preset="fast", data="x", regularizer="ksd").weight_scale == 1


def test_stored_images_grow_with_the_views():
    assert kj.Config(preset="fast", data="x", image_size="224").stored_size == 280
    assert kj.Config(preset="cpu", data="x", image_size=64, stored_size=70).stored_size == 70


def test_numeric_data_is_a_directory_name():
    assert kj.Config(data=2024).data == "2024"


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"overwite": True}, "Did you mean 'overwrite'"),
        ({"preset": "papr"}, "Did you mean 'paper'"),
        ({"preset": "paper"}, "data is required. A directory"),
        ({"lr": "fast"}, "lr: .* got 'fast'"),
        ({"lr": "nan"}, "lr: .*finite"),
        ({"epochs": True}, "epochs: .* got True"),
        ({"regularizer": "ksd_imq"}, "Did you mean 'ksd-imq'"),
        ({"slices": 16}, "require a finite-sliced regularizer"),
        ({"views": 1}, "views: "),
        ({"backbone_args": "depth=2"}, "backbone_args: expected JSON"),
    ],
)
def test_invalid_setting_is_named_in_the_error(settings, message):
    with pytest.raises(ValueError, match=message):
        TrainRequest.from_parameters({"preset": "demo"} | settings)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--regularizer ksd_imq", "ksd-imq"),
        ("--backbone resnet81", "resnet18"),
        ("--device cuda:99", "GPUs"),
    ],
)
def test_unknown_name_is_rejected_before_images_are_read(arguments, message, tmp_path, capsys):
    assert (
        main(["train", "--data", "nowhere", "--out", str(tmp_path / "run"), *arguments.split()])
        == 1
    )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_misspelt_flag_suggests_the_right_one(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--epoch", "3"])
    assert "Did you mean '--epochs'" in capsys.readouterr().err


def test_the_paper_preset_is_the_papers_model():
    encoder = Encoder(kj.Config(preset="paper", data="x"))
    vit = encoder.backbone
    assert (vit.patch_embed.num_patches, vit.embed_dim, len(vit.blocks)) == (256, 384, 12)
    assert vit.blocks[-1].drop_path1.drop_prob == pytest.approx(0.1)
    widths = [layer.out_features for layer in encoder.projector if hasattr(layer, "out_features")]
    assert widths == [512, 2048, 2048, 128]


def test_the_paper_preset_follows_lejepa_where_the_paper_is_silent():
    config = kj.Config(preset="paper", data="x", epochs=100, backbone_args={"depth": 1})
    assert config.solarize == 0.1
    assert config.stored_size * 3 / 4 >= 160  # the central square of a 4:3 photo
    trainer = Trainer(config, Encoder(config), 10, DistributedContext(torch.device("cpu")))
    set_learning_rates(trainer.optimizers, config, lr_factor=0.1, step=100)
    settings = {
        p: (g["lr"], g["weight_decay"])
        for g in trainer.optimizers[0].param_groups
        for p in g["params"]
    }
    assert {settings[p][1] for p in trainer.model.encoder.parameters()} == {0.05}
    assert {settings[p] for p in trainer.model.probe.parameters()} == {(1e-3, 0)}


def test_a_longer_budget_gets_a_larger_network():
    configs = [kj.Config(preset="cpu", data="x", minutes=minutes) for minutes in ("0.33", 2, 10)]
    sizes = [sum(p.numel() for p in Encoder(c).backbone.blocks.parameters()) for c in configs]
    assert sizes[0] < sizes[1] < sizes[2]


@pytest.mark.parametrize("name, size", [("image_size", 30), ("early_size", 2), ("local_size", 9)])
def test_view_size_must_be_a_multiple_of_the_patch_size(name, size):
    with pytest.raises(ValueError, match=f"{name} {size} is not a multiple"):
        config = kj.Config(preset="demo", local_views=1, **{name: size})
        check_input_sizes(Encoder(config).backbone, config)


def test_help_lists_every_setting_once_in_a_group(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    _, *groups = re.split(r"\n\n(?=[a-z ]+:\n)", capsys.readouterr().out)
    flags = {group.partition(":")[0]: re.findall(r"^  --([\w-]+)", group, re.M) for group in groups}
    listed = [flag.replace("-", "_") for group in flags.values() for flag in group]
    assert sorted(listed) == sorted([*kj.Config.model_fields, "out", "overwrite"])
    assert "lr" in flags["optimizer"] and "flip" in flags["views"] and "kernel" in flags["loss"]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("base", [{}, {"minutes": 10}, {"image_size": 64}, {"crop_scale": 0.3}])
@pytest.mark.slow
def test_restating_a_value_changes_no_other_setting(preset, base):
    base = {"preset": preset, "data": "x"} | base
    expected = kj.Config(**base).model_dump()
    for name in expected.keys() - {"epochs"}:  # which sets the unit of the run's length
        as_text = isinstance(expected[name], int | float)
        value = str(expected[name]) if as_text else expected[name]
        assert kj.Config(**base | {name: value}).model_dump() == expected, name


@pytest.mark.parametrize("crop_scale, crop_limit", [(0.1, 0.4), (0.4, 1), (0.7, 1)])
def test_crop_limit_is_lifted_only_when_crop_scale_reaches_it(crop_scale, crop_limit):
    assert kj.Config(preset="cpu", data="x", crop_scale=crop_scale).crop_limit == crop_limit


@pytest.mark.parametrize("length", [{"epochs": 100}, {"steps": 3600}])
def test_paper_preset_warms_up_for_one_epoch_in_either_unit(length):
    config = kj.Config(preset="paper", data="x", **length)
    factors = [get_lr_factor(step / 3600, config, steps_per_epoch=36) for step in (18, 36, 1818)]
    assert factors == pytest.approx([0.5, 1, 0.5])


def test_numeric_out_from_papermill_is_a_directory_name():
    request = TrainRequest.from_parameters({"preset": "demo", "out": 20270108})
    assert str(request.output_directory) == "20270108"
    with pytest.raises(ValueError, match=r"out: .* -r "):  # 1.10 and 1.1 are the same float
        TrainRequest.from_parameters({"preset": "demo", "out": 1.10})


@pytest.mark.parametrize(
    "gpus, device, preset", [(0, "auto", "cpu"), (1, "auto", "fast"), (1, "cpu", "cpu")]
)
def test_the_hardware_chooses_the_preset(gpus, device, preset, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert kj.Config(data="x", device=device).preset == preset


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"backbone": "test_resnet", "backbone_args": {"in_chans": 1}}, "in_chans must be 3"),
        ({"backbone": "vgg11", "image_size": 8}, "vgg11 cannot take image_size 8"),
        ({"backbone": "resnet18.a9_in1k"}, "Did you mean 'resnet18.a"),
        ({"backbone": "zzzz"}, r"^Unknown timm backbone 'zzzz'\.$"),
    ],
)
@pytest.mark.slow
def test_unusable_backbone_is_rejected_with_its_cause(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kj.train(kj.Config(preset="demo", **settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_output_starts_with_the_preset_model_and_length(tmp_path, capsys):
    main(f"train --preset demo --epochs 9 --minutes 0.002 --out {tmp_path / 'a'}".split())
    assert "--minutes replaces the given --epochs" in capsys.readouterr().out
    main(f"train --preset demo --steps 13 --device cpu --out {tmp_path / 'b'}".split())
    assert re.match(
        r"Preset demo on .*CPU.*\nModel: a reshaped vit_small.*13 steps",
        capsys.readouterr().out,
        re.S,
    )
    assert len(read_run(tmp_path / "b").metrics) == 2


def test_ctrl_c_during_start_up_gives_one_line(monkeypatch, capsys):
    def interrupted(name):
        raise KeyboardInterrupt

    monkeypatch.setattr("importlib.import_module", interrupted)
    assert main(["train"]) == 130
    assert capsys.readouterr().err == "kerjepa: interrupted.\n"


def execute_notebook(directory, **parameters):
    source = directory / "train.ipynb"
    jupytext.write(jupytext.read(get_paper_directory() / "notebooks" / "09_train.py"), source)
    papermill.execute_notebook(
        source,
        directory / "done.ipynb",
        parameters,
        kernel_name="python3",
        language="python",
        progress_bar=False,
    )


@pytest.mark.slow
def test_the_notebook_and_the_command_train_the_same_run(tmp_path):
    execute_notebook(tmp_path, out=str(tmp_path / "a"), epochs=1, lr="5e-4", holdout="false")
    main(f"train --preset demo --out {tmp_path / 'b'} --epochs 1 --lr 0.0005 --holdout 0".split())
    notebook, command = read_run(tmp_path / "a"), read_run(tmp_path / "b")
    assert notebook.config | {"commit": ""} == command.config | {"commit": ""}
    assert notebook.metrics[0]["alignment"] == pytest.approx(command.metrics[0]["alignment"], 1e-3)


@pytest.mark.slow
def test_papermill_rejects_a_misspelt_parameter(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'weight_decay'"):
        execute_notebook(tmp_path, weigth_decay=0.1)


@pytest.mark.parametrize(
    "backbone, size, precision",
    [("resnet10t", 16, "fp32"), ("resnet10t", 32, "bf16"), ("test_convnext", 32, "fp32")],
)
def test_a_cpu_avoids_bf16_where_its_gradients_are_wrong(backbone, size, precision, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    config, cpu = (
        kj.Config(preset="cpu", data="x", backbone=backbone, image_size=size),
        torch.device("cpu"),
    )
    model = Encoder(config).backbone
    assert select_training_precision(model, config, cpu) == precision
    if precision == "fp32":
        with pytest.raises(ValueError, match="wrongly on a CPU"):
            select_training_precision(model, config.model_copy(update={"precision": "bf16"}), cpu)
