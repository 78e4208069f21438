"""A run's initial weights: random, a pretrained timm model, or the encoder of an earlier run."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import timm
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from kerjepa_core.evaluation.trained import TrainedEncoder
from kerjepa_core.paths import expand_user_path
from kerjepa_core.storage.run_files import is_unhealthy
from kerjepa_core.training.config import RUNTIME_SETTINGS, Config
from kerjepa_core.training.model import (
    LOADING_ARGS,
    PRETRAINED_BN_EPS,
    Encoder,
    check_backbone,
    create_backbone,
    get_backbone_args,
    get_patch_size,
)
from kerjepa_core.training.presets import FINETUNE_OVERRIDES, Settings
from kerjepa_core.training.user_code import is_code_reference

MAX_NATIVE_SIZE = 256  # a model made for larger images gets 224 px, unless image_size is given
CONTINUED_LR_FACTOR = 0.3  # multiplies the lr of a run that was trained from scratch

_ARGS_FROM_SETTINGS = ("num_classes", "img_size", "dynamic_img_size", "drop_path_rate")
_PROJECTOR_SETTINGS = ("head_dim", "projector_dim", "projector_layers", "dim")
_ARCHITECTURE_SETTINGS = ("backbone", "backbone_args", "mean", "std", *_PROJECTOR_SETTINGS)
_NOT_INHERITED = {
    *RUNTIME_SETTINGS,
    *("init", "seed", "holdout", "skip_broken", "minutes", "head_start"),
}


def is_pretrained(config: Config) -> bool:
    """Return whether the initial weights are loaded, and so not determined by the seed."""
    return bool(config.init or "." in config.backbone or _get_loading_args(config))


def build_initial_encoder(config: Config) -> tuple[Config, Encoder]:
    """Return ``config`` with the settings inherited from the initial weights, and the encoder."""
    if not is_pretrained(config):
        return config, Encoder(config)
    source, loading_args = config.init or config.backbone, _get_loading_args(config)
    if config.init and (expand_user_path(source) / "model.safetensors").exists():
        source = f"local-dir:{source}"
    elif config.init and expand_user_path(source).is_dir():
        return _continue_run(config, source)
    if source.startswith("local-dir:"):
        source = f"local-dir:{expand_user_path(source.partition(':')[2])}"
    elif config.init and ":" not in source and ("/" in source or not source.strip(".")):
        raise ValueError(f"There is no run directory {source}. For a model hub, write hf-hub:ID.")
    try:
        config = _inherit_settings(config, FINETUNE_OVERRIDES | _read_timm_settings(source, config))
        return config, _load_encoder(config, source, loading_args or {"pretrained": True})
    except (OSError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"Cannot load {source} as a timm model: {cause}") from error


def _get_loading_args(config: Config) -> dict[str, Any]:
    return {k: v for k, v in config.backbone_args.items() if k in LOADING_ARGS and v}


def _read_timm_settings(source: str, config: Config) -> Settings:
    """Return a timm model's architecture, normalization and image size as settings."""
    scheme, _, location = source.partition(":")
    if scheme == "local-dir":
        stored = json.loads((expand_user_path(location) / "config.json").read_bytes())
        pretrained_cfg, name = stored.get("pretrained_cfg", stored), stored["architecture"]
        args = stored.get("model_args") or {}
    elif location:
        pretrained_cfg, name, args = timm.models.load_model_config_from_hf(location)
    else:
        check_backbone(source)
        pretrained_cfg, name, args = vars(timm.get_pretrained_cfg(source)), source, {}
    check_backbone(name)
    if eps := PRETRAINED_BN_EPS.get(name.partition(".")[0]):
        args = {"bn_eps": eps} | args
    ignored = (*_ARGS_FROM_SETTINGS, *LOADING_ARGS)
    settings = {
        "backbone": name,
        "backbone_args": {k: v for k, v in args.items() if k not in ignored},
        "mean": tuple(pretrained_cfg["mean"]),
        "std": tuple(pretrained_cfg["std"]),
    }
    if config.preset == "finetune":
        size = pretrained_cfg["input_size"][-1]
        if size > MAX_NATIVE_SIZE:
            size = 224 - 224 % get_patch_size(create_backbone(name, args))
        settings |= {"image_size": size, "stored_size": size * 5 // 4}
    return settings


def _continue_run(config: Config, run: str) -> tuple[Config, Encoder]:
    """Start from ``run``. Inherit its recipe at a lower lr, unless another preset is given."""
    if is_unhealthy(expand_user_path(run)):
        raise ValueError(
            f"{run} ended unhealthy, so it cannot be an init. Its summary.json has the cause."
        )
    trained = TrainedEncoder(run, device="cpu")
    inherited = trained.config.model_dump(exclude=_NOT_INHERITED)
    inherited["backbone"] = inherited["backbone"].partition(".")[0]
    inherited["backbone_args"] = {
        k: v for k, v in inherited["backbone_args"].items() if k not in LOADING_ARGS
    }
    if config.given.get("preset", inherited["preset"]) != inherited["preset"]:
        inherited = {name: inherited[name] for name in _ARCHITECTURE_SETTINGS}
    elif is_code_reference(inherited["regularizer"]) and "regularizer" not in config.given:
        raise ValueError(
            f"{run} trained with the loss {inherited['regularizer']}, and code that a stored run "
            "names is never imported implicitly. Name the loss to continue with, by --regularizer."
        )
    elif trained.start_name is None:
        inherited["lr"] *= CONTINUED_LR_FACTOR

    resolved = _inherit_settings(config, inherited)
    keeps_projector = all(
        getattr(resolved, name) == inherited[name] for name in _PROJECTOR_SETTINGS
    )
    if not keeps_projector:  # the gradients of a random projector would damage the backbone
        head_start = {"head_start": FINETUNE_OVERRIDES["head_start"]}
        resolved = _inherit_settings(config, inherited | head_start)
    with tempfile.TemporaryDirectory() as directory:  # timm can resize a ViT while it loads
        trained.export(directory)
        encoder = _load_encoder(resolved, f"local-dir:{directory}", {"pretrained": True})
    if keeps_projector:
        encoder.projector.load_state_dict(trained.model.projector.state_dict())
    return resolved, encoder


def _inherit_settings(config: Config, inherited: Settings) -> Config:
    """Resolve the explicit settings of ``config`` again, over ``inherited``."""
    explicit, actual = config.given, inherited["backbone"]
    requested = explicit.get("backbone") or actual
    if requested.partition(".")[0] != actual.partition(".")[0]:
        raise ValueError(
            f"{config.init} is a {actual}, and backbone asks for {requested}. Leave it out."
        )
    if "backbone_args" in explicit:
        explicit["backbone_args"] = inherited["backbone_args"] | explicit["backbone_args"]
    # The same architecture under another tag still needs the inherited backbone_args.
    return Config({"preset": config.preset} | inherited | {"backbone": requested}, **explicit)


def _load_encoder(config: Config, source: str, loading_args: dict[str, Any]) -> Encoder:
    """Build the encoder, and load every tensor of its backbone from the timm model ``source``."""
    encoder = Encoder(config)
    with _record_load_results() as results:
        pretrained = create_backbone(source, get_backbone_args(config) | loading_args)
    # timm loads non-strictly whenever it drops a classifier.
    if results and (missing := results[-1].missing_keys):
        unexpected = results[-1].unexpected_keys
        hint = f" It has other keys, such as {unexpected[0]!r}." if unexpected else ""
        raise ValueError(
            f"The checkpoint of {source} lacks {len(missing)} of the backbone's tensors, such as "
            f"{missing[0]!r}.{hint}"
        )
    encoder.backbone.load_state_dict(pretrained.state_dict())
    return encoder


@contextmanager
def _record_load_results() -> Iterator[list[Any]]:
    """Collect the missing and unexpected keys of ``load_state_dict`` on modules built inside."""
    results: list[Any] = []

    def add_load_hook(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        parent.register_load_state_dict_post_hook(lambda _, result: results.append(result))

    with register_module_module_registration_hook(add_load_hook):
        yield results
