"""Resolving a run's settings. Each layer overrides the last: defaults, preset, inherited, explicit.

All values here have passed the validation of their own field.
"""

from kerjepa_core.choices import check_choice
from kerjepa_core.training.presets import BUDGET_OVERRIDES, PRESETS, Settings

REGULARIZER_OPTIONS = (
    "kernel",
    "prior",
    "estimator",
    "gamma_scale",
    "slices",
    "knots",
    "block_size",
)
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 8, 1024

# Maps a setting to the settings that reset to their defaults when it changes.
DEPENDENT_SETTINGS = {
    "backbone": ("backbone_args",),
    "regularizer": ("weight_scale", "regularizer_args", *REGULARIZER_OPTIONS),
}
# Maps a setting to the settings that keep their ratio to it.
PROPORTIONAL_SETTINGS = {"image_size": ("eval_size", "stored_size")}


def resolve_settings(defaults: Settings, inherited: Settings, explicit: Settings) -> Settings:
    """Merge the layers, and update the settings that depend on an explicitly changed one.

    Args:
        defaults: The default of each setting that has one.
        inherited: Settings inherited from ``init``.
        explicit: Settings that the user passed. Restating a value changes no other setting,
            except that ``epochs`` also sets the unit of the length.
    """
    preset = explicit.get("preset") or inherited.get("preset") or _select_default_preset(explicit)
    check_choice("preset", preset, PRESETS)
    base = defaults | PRESETS[preset] | _get_budget_overrides(preset, explicit) | inherited
    changed = {name: value for name, value in explicit.items() if value != base.get(name)}

    implied: Settings = {}
    for name, value in changed.items():
        for dependent in DEPENDENT_SETTINGS.get(name, ()):
            implied[dependent] = defaults[dependent]
        for dependent in PROPORTIONAL_SETTINGS.get(name, ()):
            implied[dependent] = min(base[dependent] * value // base[name], MAX_IMAGE_SIZE)
    if changed.get("crop_scale", 0) >= base["crop_limit"]:
        implied["crop_limit"] = defaults["crop_limit"]
    if {"image_size", "eval_size"} & changed.keys():
        stored_size = (base | implied)["stored_size"]
        implied["stored_size"] = max(stored_size, explicit.get("eval_size", 0), MIN_IMAGE_SIZE)
    if {"epochs", "minutes"} & explicit.keys():
        implied["steps"] = None
    return base | implied | explicit | {"preset": preset}


def _select_default_preset(explicit: Settings) -> str:
    from kerjepa_core.training.hardware import uses_gpu  # imports torch, which --help must not

    if "init" in explicit or "." in explicit.get("backbone", ""):
        return "finetune"
    return "fast" if uses_gpu(explicit.get("device", "auto")) else "cpu"


def _get_budget_overrides(preset: str, explicit: Settings) -> Settings:
    for (name, min_minutes, max_minutes), overrides in BUDGET_OVERRIDES.items():
        if name == preset and min_minutes <= explicit.get("minutes", -1) < max_minutes:
            return overrides
    return {}
