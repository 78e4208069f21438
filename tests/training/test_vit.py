import pytest
import timm
import torch

from kerjepa_core.training.config import Config
from kerjepa_core.training.model import Encoder, get_backbone_args
from kerjepa_core.training.vit import compute_vit_features, is_plain_vit


def make_vit(**args):
    torch.manual_seed(0)
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 3, "num_heads": 2}
    vit = timm.create_model("vit_small_patch8_224", num_classes=0, **shape | args).double()
    for parameter in vit.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return vit


@pytest.mark.parametrize(
    "args, side",
    [
        ({}, 16),
        ({"dynamic_img_size": True}, 8),
        ({"qk_norm": True, "init_values": 0.5, "reg_tokens": 2, "pre_norm": True}, 16),
    ],
)
def test_features_and_gradients_are_timms(args, side):
    vit, images = make_vit(**args), torch.randn(3, 3, side, side, dtype=torch.float64)
    assert is_plain_vit(vit)
    results = []
    for features in (
        vit(images),
        compute_vit_features(vit, images, token_fraction=1, compile=False),
    ):
        results.append([features, *torch.autograd.grad(features.sin().sum(), [*vit.parameters()])])
    torch.testing.assert_close(*results)


def test_stochastic_depth_matches_timm_in_distribution():
    vit = make_vit(drop_path_rate=0.4)
    images = torch.randn(1, 3, 16, 16, dtype=torch.float64).expand(2000, -1, -1, -1)
    with torch.no_grad():
        reference, actual = (
            vit(images),
            compute_vit_features(vit, images, token_fraction=1, compile=False),
        )
    error = reference.std(0) * (2 / len(images)) ** 0.5
    assert ((actual.mean(0) - reference.mean(0)).abs() < 4 * error).all()
    torch.testing.assert_close(actual.std(0), reference.std(0), rtol=0.15, atol=0)


def test_dropping_tokens_is_timms_patch_dropout():
    images = torch.randn(3, 3, 16, 16, dtype=torch.float64)
    expected = make_vit(patch_drop_rate=0.75)(images)
    torch.testing.assert_close(
        compute_vit_features(make_vit(), images, token_fraction=0.25, compile=False), expected
    )


def test_average_pooled_vit_uses_timms_forward():
    assert not is_plain_vit(make_vit(global_pool="avg"))


def test_a_stems_group_norm_stays_in_float32_and_gives_timms_features():
    config = Config(preset="cpu-vit", data="digits")
    actual = Encoder(config).backbone.eval()
    reference = timm.create_model(config.backbone, **get_backbone_args(config)).eval()
    reference.load_state_dict(actual.state_dict())
    images, seen = torch.randn(4, 3, 32, 32, generator=torch.manual_seed(0)), []
    actual.patch_embed.backbone.norm.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        features = actual(images)
    torch.testing.assert_close(features.float(), reference(images), atol=0.05, rtol=0)
    actual.bfloat16()(images.bfloat16())
    assert seen == [torch.float32, torch.bfloat16]
