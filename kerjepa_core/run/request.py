"""The parameters of ``kerjepa train`` and the training notebook: a config and its destination."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, InstanceOf

from kerjepa_core.choices import check_choice
from kerjepa_core.paths import expand_user_path
from kerjepa_core.training.config import (
    Config,
    build_configured_regularizer,
    translate_validation_error,
)

PARAMETERS = (*Config.model_fields, "out", "overwrite")
UNHEALTHY_EXIT_STATUS = 3


def _convert_numeric_name(value: object) -> object:
    """Undo papermill's parsing of a name such as 20270108. A float has lost its spelling."""
    if isinstance(value, float):
        raise ValueError("expected a path: pass it to papermill with -r in place of -p")
    return str(value) if type(value) is int else value


class TrainRequest(BaseModel):
    config: InstanceOf[Config]
    out: Annotated[Path | None, BeforeValidator(_convert_numeric_name)] = None
    overwrite: bool = False

    @classmethod
    def from_parameters(cls, parameters: dict[str, Any]) -> Self:
        """Validate ``parameters``, whose names are in `PARAMETERS`. None means not given."""
        for name in parameters:
            check_choice("parameter", name, PARAMETERS)
        settings = {name: value for name, value in parameters.items() if value is not None}
        output = {name: settings.pop(name) for name in ("out", "overwrite") if name in settings}
        with translate_validation_error():
            return cls(config=Config(**settings), **output)

    @property
    def output_directory(self) -> Path:
        """``out``, or by default out/PRESET-REGULARIZER-seedN."""
        if self.out:
            return expand_user_path(self.out)
        label = build_configured_regularizer(self.config).label
        regularizer = re.sub(r"[^\w+-]+", "-", label.rpartition(":")[2])
        return Path("out", f"{self.config.preset}-{regularizer}-seed{self.config.seed}")
