"""What a run holds in memory, and the part of it that a checkpoint stores beside the tensors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.run.sampler import EpochSampler
from kerjepa_core.training.config import Config
from kerjepa_core.training.step import Trainer


class Health(NamedTuple):
    state: str = "ok"
    cause: str = ""
    is_finite: bool = True


class FeatureStatistics(NamedTuple):
    """The encoder's outputs on ``image_count`` fixed images, as a health check sees them."""

    image_count: int
    rank: float
    """The effective rank of the backbone's features."""
    rms: float
    """Their root mean square."""
    relative_std: float
    """Their standard deviation over images, divided by ``rms``."""
    embedding_std: float
    weight_norms: Tensor
    """The norm of each of the backbone's weight matrices."""


@dataclass
class TrainingState:
    """How far a run has come. The field names are checkpoint keys."""

    progress: float = 0.0
    step: int = 0
    """The number of optimizer steps taken."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The rows of metrics.csv, one per finished epoch."""
    curve: list[dict[str, Any]] = field(default_factory=list)
    """The rows of curve.csv."""
    seconds: dict[str, float] = field(default_factory=lambda: {"load": 0, "compile": 0, "eval": 0})
    """The time spent outside training steps."""
    health: Health = field(default_factory=Health)
    unhealthy: list[float] = field(default_factory=list)
    """The progress at each of the latest consecutive health checks that failed."""
    evaluated_step: int = 0
    """The step of the latest health check."""
    epoch_start_progress: float = 0.0
    """The progress at which the current epoch started."""
    epoch_seconds: float = 0.0
    """The training time of the current epoch so far."""

    @classmethod
    def from_checkpoint(cls, fields: dict[str, Any], steps_per_epoch: int) -> "TrainingState":
        # Formats 1 and 2 were saved only at the end of an epoch, and have no step.
        step = len(fields["rows"]) * steps_per_epoch
        values: dict[str, Any] = {"step": step, "evaluated_step": step, **fields}
        values["health"] = Health(*fields.get("health", ()))
        return cls(**values)

    @property
    def train_seconds(self) -> float:
        return sum(row["seconds"] for row in self.rows) + self.epoch_seconds

    @contextmanager
    def measure_seconds(self, category: str) -> Iterator[None]:
        """Add the duration of the block to ``seconds[category]``."""
        started = time.perf_counter()
        yield
        self.seconds[category] += time.perf_counter() - started


@dataclass
class TrainingRun:
    """A run that is ready to train. ``config`` is final: stored or inherited settings are in it."""

    config: Config
    context: DistributedContext
    directory: Path
    trainer: Trainer
    sampler: EpochSampler
    val: ImageLoader | None
    data_fingerprint: str
    initial_backbone: nn.Module
    """A CPU copy of the backbone before its first step, the baseline for scores and health."""
    initial_statistics: FeatureStatistics
    state: TrainingState
    resumed_tensors: dict[str, Tensor]
    """The RNG states and step statistics of an epoch that a checkpoint interrupted."""
