"""Named recipes as plain data: each lists its overrides of the defaults of `Config`."""

import math
from typing import Any

Settings = dict[str, Any]

DEFAULT_BACKBONE = "vit_small_patch8_224"
NO_REGULARIZER = "no regularizer"  # the label of a run with weight_scale=0


def _make_vit_args(width: int, depth: int, heads: int, patch_size: int = 8) -> Settings:
    return {"embed_dim": width, "depth": depth, "num_heads": heads, "patch_size": patch_size}


def _make_convnet_args(stem: int, *stages: list[int], features: int, act: str) -> Settings:
    """Describe 3 x 3 convolutions of these widths, with stride 2 per stage, and a final 1 x 1."""

    def describe_layer(width: int, kernel_size: int, stride: int, act: str) -> Settings:
        shape = {"out_chs": width, "kernel_size": kernel_size, "stride": stride}
        return {"block_type": "cn", **shape, "act_layer": act}

    blocks = [
        [describe_layer(width, 3, 1 if index else 2, act) for index, width in enumerate(stage)]
        for stage in stages
    ]
    blocks[-1].append(describe_layer(features, 1, 1, "relu"))
    return {
        "block_args": blocks,
        "stem_size": stem,
        "num_features": features,
        "stem_bias": False,
        "norm_layer": "batchnorm",
        "act_layer": "relu",
        "use_msfa": False,
    }


# Many small, cheap crops. Whole images are evaluated at the magnification of those crops.
_SMALL_CROPS: Settings = {
    "drop_path": 0.0,
    "head_dim": 0,
    "projector_layers": 1,
    "projector_dim": 512,
    "image_size": 32,
    "eval_size": 96,
    "stored_size": 96,
    "crop_scale": 0.05,
    "crop_limit": 0.4,
    "cheap_views": True,
    "jitter": 1.0,
    "jitter_strength": 0.4,
    "blur": 0.0,
    "solarize": 0.0,
    "optimizer": "muon",
    "muon_momentum": 0.9,
    "muon_iterations": 4,
    "muon_lr_scale": 5.0,
    "lr": 5e-3,
    "weight_decay": 0.1,
    "warmup": 0.05,
    "schedule": "linear",
    "weight_scale": 0.5,
    "batch_size": 64,
    "steps": 4000,
    "curve_images": 128,
}

# These replace the settings of any preset when a run starts from a pretrained timm model.
FINETUNE_OVERRIDES: Settings = {
    "optimizer": "adamw",
    "lr": 2e-4,
    "drop_path": 0.0,
    "token_share": 1.0,
    "head_start": 20,
    "frozen_statistics": True,
}

PRESETS: dict[str, Settings] = {
    "paper": {
        "solarize": 0.1,
        "stored_size": 214,  # a 4:3 photo keeps the 160 px of its short side
        "decay_all": True,
        "probe_lr": 1e-3,
        "warmup": None,  # one epoch
    },
    "fast": {
        "optimizer": "muon",
        "lr": 3e-3,
        "weight_decay": 0.2,
        "token_share": 0.25,
        "regularizer": "mmd-analytic",
        "weight_scale": 0.5,
        "steps": 3600,
    },
    "small": {
        "backbone_args": _make_vit_args(192, 6, 3),
        "image_size": 64,
        "stored_size": 96,
        "lr": 1e-3,
        "epochs": 30,
    },
    "fast-resnet": {
        **_SMALL_CROPS,
        "backbone": "resnet18",
        "image_size": 64,
        "eval_size": 160,
        "stored_size": 160,
        "crop_limit": 0.5,
        "batch_size": 256,
        "lr": 3e-3,
        "curve_images": 1000,
    },
    "cpu": {
        **_SMALL_CROPS,
        "backbone": "mobilenetv5_base",
        "backbone_args": _make_convnet_args(16, [64], [128, 128], features=512, act="silu"),
    },
    "cpu-vit": {
        **_SMALL_CROPS,
        "backbone": "vit_tiny_r_s16_p8_224",
        "backbone_args": {
            **_make_vit_args(96, 2, 4, patch_size=2),
            "global_pool": "avg",
            "class_token": False,
            "pos_embed": "none",  # so that a ViT trained on crops can take a whole image
            "mlp_ratio": 2,
        },
        "views": 2,
        "dim": 64,
        "lr": 3e-3,
        "muon_lr_scale": 2.0,
    },
    "finetune": {
        **FINETUNE_OVERRIDES,
        "views": 2,
        "batch_size": 32,
        "crop_scale": 0.5,
        **dict.fromkeys(("jitter", "grey", "blur", "solarize"), 0.0),
        "projector_dim": 512,
        "dim": 64,
        "steps": 500,
        "curve_images": 64,
    },
    "demo": {
        "data": "digits",
        "backbone_args": _make_vit_args(48, 2, 2, patch_size=4),
        "drop_path": 0.0,
        "head_dim": 64,
        "projector_dim": 256,
        "dim": 16,
        "image_size": 8,
        "stored_size": 16,
        "crop_scale": 0.6,
        **dict.fromkeys(("flip", "jitter", "grey", "blur", "solarize"), 0.0),
        "batch_size": 128,
        "optimizer": "muon",
        "lr": 5e-3,
        "epochs": 20,
        "precision": "fp32",
        "compile": False,
    },
}

# (preset, min minutes, max minutes): overrides for a time budget in that half-open interval.
BUDGET_OVERRIDES: dict[tuple[str, float, float], Settings] = {
    ("cpu", 0, 0.75): {
        "backbone_args": _make_convnet_args(16, [32], [64, 64], features=512, act="relu"),
        "dim": 64,
        "lr": 0.01,
        "muon_lr_scale": 3.0,
        "weight_decay": 0.05,
    },
    ("cpu", 5, math.inf): {
        "backbone_args": _make_convnet_args(
            32, [64, 64], [128, 128, 128], features=768, act="silu"
        ),
        "lr": 3e-3,
    },
    # The number of epochs in a time budget is not known in advance.
    ("paper", 0, math.inf): {"warmup": 0.03},
}
