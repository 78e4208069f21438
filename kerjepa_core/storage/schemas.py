"""The fields that readers require of a run's records. Any other field is accepted unchecked."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

OptionalPercent = Annotated[FiniteFloat, Field(ge=0, le=100)] | None


class _StrictSchema(BaseModel):
    model_config = ConfigDict(strict=True)


class _DatasetSchema(_StrictSchema):
    name: str
    fingerprint: str
    train: int
    val: int


class ConfigSchema(_StrictSchema):
    """``config.json``."""

    preset: str
    regularizer: str
    seed: int
    epochs: int
    world_size: int
    dataset: _DatasetSchema
    loss: dict[str, Any]
    label: str


class MetricSchema(_StrictSchema):
    """One row of ``metrics.csv``. The statistics of an exploded run may be NaN or infinite."""

    top1_online: OptionalPercent
    embedding_std: float
    effective_rank: float
    seconds: FiniteFloat


class SummarySchema(_StrictSchema):
    """``summary.json``."""

    epochs: int
    device: str
    precision: str
    health: str
    train_seconds: FiniteFloat
    compile_seconds: FiniteFloat
    load_seconds: FiniteFloat
    top1_online: OptionalPercent
    top1_linear: OptionalPercent
    top1_knn: OptionalPercent


def check_record(record: dict[str, Any], schema: type[BaseModel], path: Path) -> dict[str, Any]:
    """Return ``record`` unchanged, or raise a ValueError naming ``path`` and the invalid field."""
    try:
        schema.model_validate(record)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise ValueError(f"{path} is damaged ({field}: {first_error['msg']}).") from None
    return record
