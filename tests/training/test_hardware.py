"""Activation checkpointing under memory limits, and errors for unusable GPUs."""

import shutil
import sysconfig

import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.training import activation_memory, hardware
from kerjepa_core.training.backbone_forward import BackboneForward
from kerjepa_core.training.model import Encoder
from kerjepa_core.training.schedule import get_phase
from kerjepa_core.training.step import Trainer, TrainingModel
from kerjepa_core.training.views import NOISE_WIDTH

CPU = DistributedContext(torch.device("cpu"))
MODELS = {
    "vit": {"preset": "demo", "image_size": 16, "drop_path": 0.3, "token_share": 0.5},
    "resnet": {"preset": "demo", "image_size": 16, "drop_path": 0.3, "backbone": "test_resnet"},
    "convnet": {"preset": "cpu", "data": "x", "precision": "fp32"},
}


def run_one_step(config, images=10):
    torch.manual_seed(0)
    batch = (
        torch.randint(256, (images, 3, 16, 16)).byte(),
        torch.ones(images),
        torch.zeros(images).long(),
    )
    noise = torch.rand(config.views, images, NOISE_WIDTH)
    trainer = Trainer(config, Encoder(config), 2, CPU)
    trainer.prepare(get_phase(config, 0), batch, noise)
    trainer.step(batch, noise, 0.5, step=0)
    model = trainer.model
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return model, grads | dict(model.named_buffers())


@pytest.mark.parametrize("architecture", MODELS)
def test_a_step_that_does_not_fit_recomputes_with_the_same_gradients(architecture, monkeypatch):
    config = kj.Config(**MODELS[architecture])
    plain, expected = run_one_step(config)
    assert not plain.backbone_forward.recompute
    required_bytes = activation_memory.estimate_activation_bytes(
        plain.backbone_forward, get_phase(config, 0), 10, recompute=False
    )
    monkeypatch.setattr(activation_memory, "get_free_bytes", lambda device: required_bytes)
    recomputing, actual = run_one_step(config)
    assert recomputing.backbone_forward.recompute
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-3)


def test_the_estimate_is_what_a_whole_batch_allocates():
    config = kj.Config(preset="demo", image_size=32)
    model = TrainingModel(config, Encoder(config), 2, CPU)
    for recompute in (False, True):
        estimate = activation_memory.estimate_activation_bytes(
            model.backbone_forward, get_phase(config, 0), 64, recompute=recompute
        )
        with torch.profiler.profile(profile_memory=True) as profile:
            features = model.backbone_forward(torch.zeros(4 * 64, 3, 32, 32), 1.0)
        allocated_bytes = sum(event.self_cpu_memory_usage for event in profile.events())
        assert features.requires_grad and estimate == pytest.approx(allocated_bytes, rel=0.25)
        del features


@pytest.mark.slow
def test_the_papers_step_keeps_under_6_gb_when_it_recomputes():
    config = kj.Config(preset="paper", data="x", precision="fp32")
    model = TrainingModel(config, Encoder(config), 2, CPU)
    plain, recomputing = (
        activation_memory.estimate_activation_bytes(
            model.backbone_forward, get_phase(config, 0), 256, recompute=r
        )
        for r in (False, True)
    )
    assert recomputing < 6e9 and plain > 40e9


def test_step_that_cannot_fit_raises_a_one_line_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(activation_memory, "get_free_bytes", lambda device: 1000)
    assert main(["train", "--preset", "demo", "--out", str(tmp_path)]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("kerjepa train: A step needs over") and "batch_size (128)" in last


def test_unusable_gpu_reports_the_driver_error(tmp_path, monkeypatch, capsys):
    def raise_driver_error(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", raise_driver_error)
    command = ["train", "--preset", "demo", "--epochs", "0", "--out", str(tmp_path)]
    assert main(command) == 1
    output = capsys.readouterr().err
    assert "driver on your system is too old" in output and "--device cpu" in output
    assert main([*command, "--device", "cpu"]) == 0


@pytest.mark.parametrize("missing", ["a C compiler", "Python.h"])
def test_missing_compiler_is_named(missing, tmp_path, monkeypatch):
    if missing == "Python.h":
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    else:
        monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(ValueError, match=f"needs .*{missing}.*--compile false"):
        hardware.check_compiler()


@pytest.mark.parametrize("capability, expected", [((7, 5), False), ((8, 0), True)])
def test_only_gpus_that_triton_supports_compile(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    config = kj.Config(preset="demo", compile=True)
    forward = BackboneForward(Encoder(config).backbone, config, torch.device("cuda"))
    assert forward.use_compile is expected


@pytest.mark.parametrize(
    "membership, files",
    [
        (
            "0::/slurm/job/step",
            {
                "slurm/job/step/memory.max": "max",
                "slurm/job/step/memory.current": "1",
                "slurm/job/memory.max": "9000",
                "slurm/job/memory.current": "7000",
                "slurm/job/memory.stat": "anon 4000\nfile 3000",
            },
        ),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",  # mounted as the root in a container
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.usage_in_bytes": "7000",
                "memory/memory.stat": "total_rss 4000\ntotal_cache 3000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_respects_a_cgroup_limit(membership, files, tmp_path, monkeypatch):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(activation_memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(activation_memory, "CGROUP_ROOT", tmp_path)
    assert activation_memory.get_free_bytes(CPU.device) == 5000
