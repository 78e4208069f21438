"""The compiled bf16 step, through Inductor on a CPU, against eager timm in float32."""

import copy

import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.data import load_dataset
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.training.model import Encoder
from kerjepa_core.training.schedule import get_phase
from kerjepa_core.training.step import TrainingModel
from kerjepa_core.training.views import NOISE_WIDTH, random_views

MODELS = {
    "vit": {
        "preset": "paper",
        "backbone_args": {"embed_dim": 64, "num_heads": 2},
        "image_size": 32,
    },
    "convnet": {"preset": "cpu"},
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.slow
def test_the_compiled_step_has_timms_gradient(model):
    settings = {"data": "x", "drop_path": 0, "precision": "bf16", "views": 2}
    config = kj.Config(**MODELS[model] | settings)
    encoder = Encoder(config)
    if model == "vit":
        assert len(encoder.backbone.blocks) == 12
        for block in encoder.backbone.blocks:  # as after long training, attention is sharp
            block.attn.qkv.weight.data[:128] *= 10
    reference = copy.deepcopy(encoder).train()
    if model == "convnet":
        reference.backbone.norm_head.eval()  # the neutral layer, which training leaves out
    training_model = TrainingModel(
        config, encoder, 1, DistributedContext(torch.device("cpu"))
    ).train()
    training_model.backbone_forward.use_compile = True

    torch.manual_seed(0)
    images = torch.from_numpy(load_dataset("digits", size=32).train.read(slice(0, None, 42)))
    noise = torch.rand(2, len(images), NOISE_WIDTH)
    views = random_views(
        images, torch.ones(len(images)), noise, get_phase(config, 0)[0].augmentation
    )

    # Both code paths get the loss's gradient at the same point, so that only the backbones differ.
    features = reference.backbone(views)
    z = reference.projector(features).unflatten(0, (2, -1))
    (upstream,) = torch.autograd.grad(sum(training_model.loss(z, training_model.context)), features)

    def compute_gradient(features, backbone):
        features.float().backward(upstream)
        blocks = backbone.blocks.parameters()
        return torch.cat([p.grad.flatten() for p in blocks if p.grad is not None])

    exact = compute_gradient(features, reference.backbone)
    reference.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        features = reference.backbone(views)
    rounding = (compute_gradient(features, reference.backbone) - exact).norm() / exact.norm()
    error = (
        compute_gradient(training_model.backbone_forward(views, 1.0), encoder.backbone) - exact
    ).norm() / exact.norm()
    assert error < 2 * rounding < 0.4
