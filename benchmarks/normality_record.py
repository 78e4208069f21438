"""Write the JSON record of a normality benchmark."""

import json
from typing import Any

from data_common import RESULTS_DIRECTORY, describe_machine


def write_record(name: str, protocol: str, packages: list[str], **results: Any) -> None:
    """Write results/NAME.json, with the machine and the versions of ``packages``, and print it."""
    record = {"protocol": protocol, **describe_machine("torch", "numpy", *packages), **results}
    text = json.dumps(record, indent=2)
    (RESULTS_DIRECTORY / f"{name}.json").write_text(text + "\n")
    print(text)
