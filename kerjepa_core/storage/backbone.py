"""Exporting a backbone as a directory that plain timm loads."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from kerjepa_core.files import write_atomically
from kerjepa_core.storage.checkpoint import copy_contiguous_to_cpu
from kerjepa_core.storage.records import CONFIG, TIMM_WEIGHTS
from kerjepa_core.training.config import Config
from kerjepa_core.training.model import get_backbone_args


def export_backbone(backbone: nn.Module, config: Config, directory: Path) -> None:
    """Write the files that ``timm.create_model(f"local-dir:{directory}", pretrained=True)`` reads.

    timm's ``resolve_model_data_config`` then returns the preprocessing that the probes used.

    Args:
        backbone: The timm model.
        config: The settings of the run that trained it.
        directory: Receives ``config.json`` and ``model.safetensors``. It is created if missing.
    """
    pretrained_cfg: Any = backbone.pretrained_cfg
    inherited_keys = ("fixed_input_size", "first_conv", "classifier")
    timm_config = {
        "architecture": config.backbone.partition(".")[0],  # without the pretrained weights' tag
        "num_classes": 0,
        "model_args": get_backbone_args(config),
        "pretrained_cfg": {
            "input_size": [3, config.scored_size, config.scored_size],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "center",
            "mean": config.mean,
            "std": config.std,
            "num_classes": 0,
            **{key: pretrained_cfg.get(key) for key in inherited_keys},
        },
    }
    directory.mkdir(parents=True, exist_ok=True)
    # Both files are written before either is renamed. The weights are renamed last, so an export
    # that has them is complete.
    with (
        write_atomically(directory / TIMM_WEIGHTS) as weights_path,
        write_atomically(directory / CONFIG) as config_path,
    ):
        weights_path.write_bytes(
            safetensors.torch.save(copy_contiguous_to_cpu(backbone.state_dict()))
        )
        config_path.write_text(json.dumps(timm_config, indent=2) + "\n")
