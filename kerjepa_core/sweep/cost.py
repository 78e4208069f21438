"""A sweep's training time, estimated from finished runs of the same model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from kerjepa_core.storage.collection import FinishedRun
from kerjepa_core.sweep.plan import SweepJob

# The settings that determine an epoch's time; the regularizer is a small part of it.
MODEL_SETTINGS = ("preset", "backbone", "backbone_args", "image_size", "views", "token_share")


class TimeEstimate(NamedTuple):
    """A run's training time, or None if unknown, and the measurement that it is based on."""

    seconds: float | None
    basis: str


def estimate_training_times(
    jobs: Sequence[SweepJob], finished_runs: Sequence[FinishedRun]
) -> list[TimeEstimate]:
    """Scale the median epoch time of the same model to each job's number of epochs.

    Args:
        jobs: The runs to estimate.
        finished_runs: The measurements. The device and dataset with the most runs are used.

    Returns:
        One estimate for each job.
    """
    # model key -> (device, number of training images) -> seconds per epoch of each run
    epoch_seconds: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(dict)
    for run in finished_runs:
        if epochs := run.summary["epochs"]:
            setup = run.summary["device"], run.config["dataset"]["train"]
            measurements = epoch_seconds[_get_model_key(run.config)].setdefault(setup, [])
            measurements.append(run.summary["train_seconds"] / epochs)

    def estimate_job(job: SweepJob) -> TimeEstimate:
        config = job.config
        if config.minutes:
            return TimeEstimate(60 * config.minutes, "the time budget")
        if not (setups := epoch_seconds.get(_get_model_key(config.model_dump(mode="json")))):
            return TimeEstimate(None, f"no finished run of this model on preset {config.preset}")
        device, image_count = max(setups, key=lambda setup: len(setups[setup]))
        seconds = median(setups[device, image_count])
        steps_per_epoch = max(1, image_count // config.batch_size)
        return TimeEstimate(
            seconds * config.total_steps(steps_per_epoch) / steps_per_epoch,
            f"{seconds:.2f} s an epoch, measured on {device} with {image_count:,} images",
        )

    return [estimate_job(job) for job in jobs]


def format_duration(seconds: float) -> str:
    """Format ``seconds`` as "45 s", "12 min" or "3.5 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _get_model_key(config: Mapping[str, Any]) -> str:
    values = [config.get(name) for name in MODEL_SETTINGS]
    return repr([sorted(value.items()) if isinstance(value, dict) else value for value in values])
