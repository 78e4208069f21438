"""Writing a finished run: its weights, then its records."""

from typing import Any

from kerjepa_core.run.embeddings import EMBEDDING_MEASURES
from kerjepa_core.run.state import TrainingRun
from kerjepa_core.storage import checkpoint, records
from kerjepa_core.storage.backbone import export_backbone
from kerjepa_core.training import hardware


def save_weights(run: TrainingRun) -> None:
    """Write the encoder, and the backbone in timm's format."""
    encoder = run.trainer.model.encoder
    checkpoint.save_weights(run.directory / records.ENCODER, encoder)
    export_backbone(encoder.backbone, run.config, run.directory / records.BACKBONE)


def save_records(run: TrainingRun, results: dict[str, Any]) -> dict[str, Any]:
    """Write the metrics, the curve and the summary, which marks the run as finished.

    Args:
        run: A run whose training has ended.
        results: Its scores and embedding measures; empty if its weights are not finite.

    Returns:
        The summary.
    """
    config, state, model = run.config, run.state, run.trainer.model
    summary = {
        "preset": config.preset,
        "regularizer": model.loss.label,
        "seed": config.seed,
        "epochs": len(state.rows),
        "device": hardware.get_device_name(run.context.device),
        "precision": model.precision,
        "recomputed": model.backbone_forward.recompute,
        "train_seconds": round(state.train_seconds, 2),
        **{f"{name}_seconds": round(value, 2) for name, value in state.seconds.items()},
        **dict.fromkeys([*records.SCORES, *records.START_SCORES, *EMBEDDING_MEASURES]),
        **results,
        "health": state.health.state,
        "cause": state.health.cause or None,
        "collapsed": state.health.state == "collapsed",
        "stopped_early": state.health.state != "ok" and state.progress < 1,
        **hardware.get_peak_memory(run.context.device),
    }
    records.write_metrics(run.directory, state.rows)
    if state.curve:
        records.write_csv(run.directory / records.CURVE, records.CURVE_COLUMNS, state.curve)
    records.write_json(run.directory / records.SUMMARY, summary)
    if state.health.is_finite:  # otherwise the last checkpoint holds the only finite weights
        (run.directory / records.CHECKPOINT).unlink(missing_ok=True)
    return summary
