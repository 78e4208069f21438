"""The nbval plug-in that compares stored notebook outputs with new ones."""

import os
import subprocess
import sys

import nbformat
import pytest

from kerjepa_core import paths
from tests.notebooks.stored_outputs import find_first_difference


@pytest.mark.parametrize(
    "stored, actual, is_stale",
    [
        ("ok  a: 0.123456 (to 1e-09)", "ok a: 0.123461 (to 1e-09)", False),
        ("rate 0.05, -0.0", "rate 0.06, 0.0", False),
        ("rate 0.05", "rate 0.07", True),
        ("12 values", "13 values", True),
        ("3e-07", "3e-05", True),
        ("1.5", "-1.5", True),
        ("low rank 2", "clustered 2", True),
        ("a 1", "a 1\nb 2", True),
    ],
)
def test_stored_text_may_differ_only_by_rounding(stored, actual, is_stale):
    assert bool(find_first_difference(stored, actual, 0.01)) == is_stale


@pytest.mark.slow
def test_a_wrong_stored_number_fails_under_nbval(tmp_path):
    cells = [nbformat.v4.new_code_cell("print(1 / 3)", execution_count=1) for _ in range(2)]
    for cell, text in zip(cells, ["0.33333", "0.45"], strict=True):
        cell.outputs = [nbformat.v4.new_output("stream", name="stdout", text=text)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    command = [sys.executable, "-m", "pytest", "-q", "-c", "pyproject.toml", "--nbval-lax"]
    command += ["--nbval-current-env", "--rootdir", tmp_path, tmp_path / "a.ipynb"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    process = subprocess.run(
        command, cwd=paths.get_paper_directory(), env=environment, capture_output=True, text=True
    )
    assert "1 failed, 1 passed" in process.stdout and "stored '0.45', now '0.333" in process.stdout
