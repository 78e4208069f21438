"""A stored run's settings, and whether a new request asks for the same run."""

from typing import Any

from kerjepa_core.data import PER_IMAGE, Dataset, load_dataset
from kerjepa_core.training.config import RUNTIME_SETTINGS, Config, build_configured_regularizer
from kerjepa_core.training.loss import Loss
from kerjepa_core.training.user_code import is_code_reference


def restore_config(record: dict[str, Any]) -> Config:
    """Return a config.json's settings. No preset is consulted, and no custom code is imported."""
    values = {name: record[name] for name in Config.model_fields}
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    return Config.model_construct(set(record["given"]) & values.keys(), **values)


def find_differences(
    record: dict[str, Any], config: Config, fingerprint: str | None = None
) -> list[str]:
    """Describe each way in which a request differs from a stored run.

    A setting is compared if it was given explicitly, then or now. So a preset or a default that
    has changed between releases is no difference.

    Args:
        record: The stored run's config.json.
        config: The requested settings.
        fingerprint: That of the requested dataset, or None to skip the comparison of the images.
    """
    compared = {*record["given"], *config.model_fields_set}
    if has_custom_loss := is_code_reference(record["regularizer"]):
        compared.add("regularizer")  # only the user's own request may import code
    requested = config.model_dump(mode="json")
    if config.init or "." in config.backbone:  # the initial weights brought their own arguments
        requested["backbone_args"] = record["backbone_args"] | config.given.get("backbone_args", {})
    differences = [
        f"{name} was {record[name]!r} and is now {value!r}"
        for name, value in requested.items()
        if name in compared and name not in RUNTIME_SETTINGS and record[name] != value
    ]
    if not differences and "epochs" in config.model_fields_set and record["steps"] != config.steps:
        differences.append(f"steps was {record['steps']} and is now {config.steps}")
    if not differences and has_custom_loss:
        digests = build_configured_regularizer(config).source_digests
        if record["loss"].get("code") != digests["code"]:
            differences.append(f"the file of {config.regularizer} has been edited")
        elif record["loss"].get("helper_code") not in (None, digests.get("helper_code")):
            differences.append(f"a module that {config.regularizer} imports has been edited")
    if fingerprint and fingerprint != record["dataset"]["fingerprint"]:
        differences.append(f"it had other images or labels than those of {config.data!r}")
    return differences


def get_resume_config(record: dict[str, Any], requested: Config) -> Config:
    """Return the stored settings, with the `RUNTIME_SETTINGS` of ``requested``."""
    update = {name: getattr(requested, name) for name in RUNTIME_SETTINGS}
    config = restore_config(record).model_copy(update=update)
    # A release may have retuned the regularizer. The run keeps its stored bandwidth and weight.
    for name in () if is_code_reference(config.regularizer) else ("gamma", "weight"):
        if current := Loss(config).settings(config.dim).get(name):
            scale = getattr(config, f"{name}_scale") * (record["loss"][name] / current)
            config = config.model_copy(update={f"{name}_scale": scale})
    return config


def load_run_dataset(config: Config, record: dict[str, Any] | None = None) -> Dataset:
    """Load a run's images. Given its ``record``, read them as they were read in its training."""
    stored = record["dataset"] if record else {}
    return load_dataset(
        config.data,
        size=config.stored_size,
        holdout=config.holdout,
        skip_broken=config.skip_broken,
        labels=config.labels,
        window=(stored.get("window") or PER_IMAGE) if record else None,
        fingerprint=stored.get("fingerprint"),
    )
