"""Idempotent training, for a notebook cell that may run again with the same or other settings."""

import itertools
from pathlib import Path

from kerjepa_core.run.loop import train
from kerjepa_core.run.request import TrainRequest
from kerjepa_core.run.setup import find_request_differences
from kerjepa_core.storage import records, run_files


def train_once(request: TrainRequest) -> Path:
    """Train the requested run unless it is finished already, and return its directory.

    If ``request.out`` is None and the default directory holds another run, a number is appended.
    """
    out = request.output_directory
    if not request.overwrite:
        suffixes = itertools.count(2)
        while (is_taken := _holds_other_run(out, request)) and request.out is None:
            out = Path(f"{request.output_directory}-{next(suffixes)}")
        if run_files.is_finished(out) and not is_taken:
            print(f"This run is finished already, in {out}. With overwrite, it trains again.")
            return out
    train(request.config, out, overwrite=request.overwrite)
    return run_files.get_latest_run(out) if request.overwrite else out


def _holds_other_run(out: Path, request: TrainRequest) -> bool:
    is_started = run_files.is_finished(out) or run_files.is_unfinished(out)
    return is_started and bool(find_request_differences(records.read_config(out), request.config))
