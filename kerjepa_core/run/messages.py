"""The text that a run prints before and after training."""

from pathlib import Path
from typing import Any

from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.run.monitor import is_below_start
from kerjepa_core.run.state import TrainingRun
from kerjepa_core.storage import run_files
from kerjepa_core.training import hardware
from kerjepa_core.training.config import Config
from kerjepa_core.training.loss import Loss
from kerjepa_core.training.model import Encoder, select_training_precision


def format_memory_advice(config: Config) -> str:
    return (
        f"Memory grows with batch_size ({config.batch_size}) x views ({config.views}) x image_size "
        f"({config.image_size}) squared: lower one of them, or choose a smaller backbone or preset."
    )


def format_model(config: Config, encoder: Encoder, context: DistributedContext) -> str:
    """Describe the preset, device, model and loss."""
    parameter_count = sum(p.numel() for p in encoder.backbone.parameters())
    precision = select_training_precision(encoder.backbone, config, context.device)
    device = hardware.get_device_name(context.device)
    if context.size > 1:
        device = f"{context.size} x {device}"
    model = f"a reshaped {config.backbone}" if config.backbone_args else config.backbone
    if config.init not in (None, config.backbone):
        model += f", from {config.init}"
    return (
        f"Preset {config.preset} on {device} ({precision}).\n"
        f"Model: {model}, {parameter_count / 1e6:.2g} million weights, "
        f"{config.views} views of {config.image_size} px. Loss: {Loss(config).label}."
    )


def format_plan(run: TrainingRun) -> str:
    """Describe the run's length, the settings that have no effect, and where it resumes."""
    config, steps_per_epoch = run.config, run.sampler.steps_per_epoch
    forward = run.trainer.model.backbone_forward
    batches = f"on batches of {run.sampler.batch_size}, {steps_per_epoch:,} to an epoch"
    if config.minutes:
        lines = [f"Training for {config.minutes:.3g} min: as many steps as fit, {batches}."]
    else:
        lines = [f"Training for {config.total_steps(steps_per_epoch):,} steps {batches}."]
    lengths = [n for n in ("minutes", "steps", "epochs") if config.given.get(n) is not None]
    lines += [f"--{lengths[0]} replaces the given --{other}." for other in lengths[1:]]
    if config.token_share < 1 and not forward.is_plain_vit:
        lines.append(f"{config.backbone} is not a plain ViT, so it trains on whole views.")
    if config.compile and run.context.device.type == "cuda" and not forward.use_compile:
        lines.append("Compiling needs compute capability 8.0, so this GPU trains uncompiled.")
    epoch_count = len(run.state.rows)
    if run.state.step > epoch_count * steps_per_epoch:
        lines.append(f"Resuming after step {run.state.step:,}, in epoch {epoch_count + 1}.")
    elif epoch_count:
        lines.append(f"Resuming after epoch {epoch_count}.")
    return "\n".join(lines)


def format_outcome(run: TrainingRun, summary: dict[str, Any], out: Path) -> str:
    """Describe the scores, the health and where the run was saved."""
    lines = _format_scores(summary) if summary["top1_linear"] is not None else []
    if 0 < run.state.step <= run.config.head_start:
        lines.append(
            f"The run ended within its head_start of {run.config.head_start} steps, so the backbone"
            "\nhas not changed. Train for longer, or on a smaller image_size."
        )
    directory = run.directory if run_files.is_finished(run.directory) else out
    lines.append(f"Health: {summary['health']}. Saved in {directory}.")
    if directory != out:
        lines[-1] += f" The earlier run in {out} is kept."
    return "\n".join(lines)


def _format_scores(summary: dict[str, Any]) -> list[str]:
    lines = [
        "Top-1, %   start    end",
        "linear    {start_linear:6.1f} {top1_linear:6.1f}",
        "kNN       {start_knn:6.1f} {top1_knn:6.1f}",
    ]
    if summary["epochs"]:
        lines.append("online           {top1_online:6.1f}")
    if "majority_baseline" in summary:
        lines += [
            "The classes are imbalanced: the majority baseline is {majority_baseline:.1f}%.",
            "The linear probe's balanced accuracy is {start_balanced_linear:.1f}% at the start and "
            "{balanced_linear:.1f}% at the end.",
        ]
    lines = [line.format(**summary) for line in lines]
    if is_below_start(summary):
        drop = summary["start_linear"] - summary["top1_linear"]
        lines.append(f"By the linear probe, this run ended {drop:.1f} points below its start.")
    return lines
