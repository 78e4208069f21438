"""Reading the records of earlier formats as today's.

A new setting needs an entry only if its default is not what runs did before it.
"""

from typing import Any

from kerjepa_core.data import FULL_RANGE
from kerjepa_core.training.config import Config

# Format 1 does not record which settings were given. They are those that differ from its presets.
_DEFAULTS_1 = {
    **{"holdout": False, "skip_broken": False, "seed": 0, "epochs": 800, "minutes": None},
    **{"regularizer": "ksd-imq", "gamma_scale": 1, "slices": None, "precision": "auto"},
    **{"backbone": "vit_small_patch8_224", "drop_path": 0.1, "image_size": 128, "views": 4},
    **{"head_dim": 512, "projector_dim": 2048, "dim": 128, "crop_scale": 0.08, "flip": 0.5},
    **{"jitter": 0.8, "grey": 0.2, "blur": 0.5, "solarize": 0.2, "token_share": 1},
    **{"early_size": 0, "closing": 0, "local_views": 0, "local_size": 48, "batch_size": 256},
    **{"optimizer": "adamw", "lr": 5e-4, "weight_decay": 0.05, "warmup": 0.03, "weight_scale": 1},
}
_MUON_1 = {"optimizer": "muon", "lr": 3e-3}
_PRESETS_1: dict[str, dict[str, Any]] = {
    "fast": _MUON_1
    | {"weight_decay": 0.2, "token_share": 0.25, "regularizer": "mmd-analytic", "epochs": 100}
    | {"weight_scale": 0.5},
    "small": {"image_size": 64, "lr": 1e-3, "epochs": 30},
    "cpu": _MUON_1 | {"drop_path": 0, "image_size": 32, "crop_scale": 0.2, "epochs": 10},
    "demo": _MUON_1
    | {"drop_path": 0, "head_dim": 64, "projector_dim": 256, "dim": 16, "image_size": 8}
    | dict.fromkeys(("flip", "jitter", "grey", "blur", "solarize"), 0)
    | {"crop_scale": 0.6, "batch_size": 128, "lr": 5e-3, "epochs": 20, "precision": "fp32"},
}
NEWER_METRICS = {"backbone_rank": ""}


def upgrade_config(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json of any format with all of today's keys."""
    if record["format_version"] == 1:
        preset = _DEFAULTS_1 | _PRESETS_1.get(str(record.get("preset")), {})
        given = [name for name, value in preset.items() if record.get(name, value) != value]
        if record.get("preset") != "fast":
            given.append("preset")
        changed: dict[str, Any] = {"align_to": "all"} if record.get("local_views") else {}
        if record.get("backbone") != _DEFAULTS_1["backbone"]:
            changed["muon_convolutions"] = False
        record = {"given": given, "label": record.get("regularizer")} | record | changed
        if isinstance(record.get("dataset"), dict):  # 16-bit images were scaled by their full range
            record["dataset"] = {"window": list(FULL_RANGE)} | record["dataset"]
    defaults = Config.model_construct().model_dump(mode="json")
    return defaults | record


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a summary.json of any format with its health and start scores."""
    health = "collapsed" if summary.get("collapsed") else "ok"
    return {"health": health, "start_linear": None, "start_knn": None} | summary
