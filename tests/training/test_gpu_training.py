from functools import partial

import pytest
import timm
import torch

import kerjepa_core as kj
from kerjepa_core.data import batches, load_dataset
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.run.sampler import EpochSampler
from kerjepa_core.training import views
from kerjepa_core.training.hardware import autocast
from kerjepa_core.training.model import Encoder
from kerjepa_core.training.schedule import get_phase
from kerjepa_core.training.step import Trainer
from kerjepa_core.training.vit import compute_vit_features

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def prepare_trainer(**settings):
    config, context = kj.Config(preset="demo", **settings), DistributedContext(GPU)
    sampler = EpochSampler(
        config, batches.ImageLoader(load_dataset("digits", size=16).train, GPU), context
    )
    trainer = Trainer(config, Encoder(config), 10, context)
    trainer.prepare(get_phase(config, 0), *next(sampler.start_epoch(0)))
    return trainer, sampler


def test_compiled_views_match_the_cpus():
    torch.manual_seed(0)
    inputs = (
        torch.randint(256, (16, 3, 20, 20)).byte(),
        torch.rand(16) + 0.5,
        torch.rand(2, 16, views.NOISE_WIDTH),
    )
    spec = views.Augmentation(16, (0.08, 1), 0.5, 0.8, 0.2, 0.5, 0.2)
    actual = torch.compile(views.random_views)(*(x.cuda() for x in inputs), spec)
    assert (actual.cpu() - views.random_views(*inputs, spec)).abs().max() < 0.03  # 2 grey levels


def test_replayed_steps_match_eager_steps_and_never_wait_for_the_gpu():
    traces = []
    for compile in (False, True):
        trainer, sampler = prepare_trainer(compile=compile, optimizer="adamw", lr=1e-3)
        stream = sampler.start_epoch(1)
        steps = [trainer.step(*next(stream), 0.5, step=0)[0]]
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps += [trainer.step(batch, noise, 0.5, step=0)[0] for batch, noise in stream]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        traces.append(torch.stack(steps))
    torch.testing.assert_close(*traces, rtol=0.03, atol=0)


def test_the_compiled_vit_has_timms_gradients_in_bf16():
    torch.manual_seed(0)
    vit = timm.create_model("vit_small_patch8_224", img_size=128, num_classes=0, depth=4).cuda()
    digits = torch.from_numpy(load_dataset("digits", size=16).train.read(slice(256))).cuda()
    images = views.center_views(digits, torch.ones(256, device=GPU), 128)
    upstream, gradients = torch.randn(256, 384, device=GPU), []
    for forward in (vit, partial(compute_vit_features, vit, token_share=1.0, compile=True)):
        with autocast(GPU, "bf16"):
            loss = (forward(images) * upstream).sum()
        gradients.append(torch.autograd.grad(loss, [*vit.parameters()]))
    for expected, actual in zip(*gradients, strict=True):
        assert (actual - expected).norm() < 0.04 * expected.norm()  # bf16 alone gives about 0.01


def test_streamed_batches_equal_resident_ones(monkeypatch):
    split, rows = load_dataset("digits", size=16).train, torch.randperm(100)
    resident = list(batches.ImageLoader(split, GPU).batches(rows, 32))
    monkeypatch.setattr(batches, "RESIDENT_MEMORY_FRACTION", 0)
    torch.testing.assert_close(list(batches.ImageLoader(split, GPU).batches(rows, 32)), resident)


def test_a_compiled_resnet_trains(tmp_path):
    backbone = {"backbone": "test_resnet", "image_size": 16, "precision": "bf16", "compile": True}
    summary = kj.train(kj.Config(preset="demo", epochs=5, **backbone), tmp_path, progress=False)
    assert summary["top1_linear"] > summary["start_linear"] + 3
