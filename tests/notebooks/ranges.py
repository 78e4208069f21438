"""Run notebooks at corners of their parameters' ranges: `python tests/notebooks/ranges.py [NN]`.

Each notebook runs with every parameter at its minimum, at its maximum, and at four random corners,
each with a different seed. This takes minutes, so pytest runs only a few such points.
"""

import contextlib
import io
import random
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import matplotlib
import matplotlib.pyplot as plt
import torch

from kerjepa_core import parameters
from kerjepa_core.notebooks import find_scripts, read_script


def execute_notebook(script, overrides, cell_count=None):
    """Execute the first `cell_count` code cells in this process, with papermill's semantics."""
    matplotlib.use("Agg")
    namespace = {}
    with (
        tempfile.TemporaryDirectory() as figures_directory,
        mock.patch.dict("os.environ", KERJEPA_FIGURES=figures_directory),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        plt.rc_context(),
    ):
        try:
            cells = [cell for cell in read_script(script).cells if cell.cell_type == "code"]
            for cell in cells[:cell_count]:
                exec(cell.source, namespace)
                if "parameters" in cell.metadata.get("tags", []):
                    namespace |= overrides
        finally:
            torch.set_default_dtype(torch.float32)
            plt.close("all")


def get_constraints(script):
    """Return the constraints that the notebook's set-up cell passes to read_parameters."""
    with mock.patch.object(parameters, "read_parameters") as spy:
        execute_notebook(script, {}, cell_count=2)
    return spy.call_args.kwargs if spy.called else {}


def generate_corners(constraints):
    ranges = {name: bounds for name, bounds in constraints.items() if isinstance(bounds, tuple)}
    rng = random.Random(0)
    selectors = [min, max, *[rng.choice] * 4] if ranges else []
    for seed, select in enumerate(selectors, start=1):
        yield {name: select(bounds) for name, bounds in ranges.items()} | {"seed": seed}


def main():
    failure_count = 0
    for script in find_scripts(sys.argv[1:]):
        for overrides in generate_corners(get_constraints(script)):
            try:
                execute_notebook(script, overrides)
            except Exception as error:
                failure_count += 1
                reason = "".join(traceback.format_exception_only(error))[:400]
                print(f"FAILED {script.stem} {overrides}\n{reason}", flush=True)
            else:
                print(f"ok {script.stem} {overrides}", flush=True)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
