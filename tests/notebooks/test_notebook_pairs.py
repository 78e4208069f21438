"""Each committed .ipynb matches its script, which nbval and `jupytext --diff` do not verify."""

import ast
import re

import nbformat
import pytest

from kerjepa_core import paths
from kerjepa_core.notebooks import find_scripts, read_script

parametrize_scripts = pytest.mark.parametrize(
    "script", find_scripts(), ids=lambda script: script.stem
)


def get_cell_contents(notebook):
    return [(c.cell_type, c.source, c.metadata.get("tags", [])) for c in notebook.cells]


def read_executed_notebook(script):
    return nbformat.read(script.with_suffix(".ipynb"), as_version=4)


def format_rebuild_hint(script):
    return f"Run `kerjepa reproduce --only {script.stem[:2]}`."


def test_every_notebook_has_a_script():
    notebooks = (paths.get_paper_directory() / "notebooks").glob("*.ipynb")
    assert sorted(path.stem for path in notebooks) == [script.stem for script in find_scripts()]


@parametrize_scripts
def test_notebook_cells_equal_script_cells(script):
    assert get_cell_contents(read_executed_notebook(script)) == get_cell_contents(
        read_script(script)
    ), format_rebuild_hint(script)


@pytest.mark.parametrize(
    "old, new",
    [
        ("gamma = 0.7", "gamma = 0.8"),
        ("Three forms", "Four forms"),
        ('"hide-input"', '"other"'),
    ],
    ids=["code", "prose", "tag"],
)
def test_comparison_detects_edits_to_code_prose_and_tags(old, new, tmp_path):
    (script,) = find_scripts(["02"])
    edited = tmp_path / script.name
    edited.write_text(script.read_text("utf-8").replace(old, new, 1), "utf-8")
    assert get_cell_contents(read_script(edited)) != get_cell_contents(read_script(script))


@parametrize_scripts
def test_the_notebook_was_run_once_from_top_to_bottom(script):
    cells = [cell for cell in read_executed_notebook(script).cells if cell.cell_type == "code"]
    assert [c.execution_count for c in cells] == list(range(1, len(cells) + 1)), (
        format_rebuild_hint(script)
    )
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text


@parametrize_scripts
def test_the_notebook_is_small_and_names_no_local_path(script):
    text = script.with_suffix(".ipynb").read_text("utf-8")
    assert len(text) < 500_000
    assert str(paths.get_paper_directory()) + "/" not in re.sub(r'"image/png": ".*"', "", text)


@parametrize_scripts
def test_one_cell_holds_the_parameters_and_none_derives_from_another(script):
    """papermill sets parameters after this cell, so a value derived inside it would go stale."""
    (cell,) = [c for c in read_script(script).cells if "parameters" in c.metadata.get("tags", [])]
    tree = ast.parse(cell.source)
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    assert not assigned & {name.id for name in names if isinstance(name.ctx, ast.Load)}


@parametrize_scripts
def test_every_figure_has_its_caption_as_alt_text(script):
    outputs = (
        output
        for cell in read_executed_notebook(script).cells
        for output in cell.get("outputs", [])
    )
    for figure in (output for output in outputs if "image/png" in output.get("data", {})):
        assert re.match(r"Figure \d+\.\d\. \w", figure.metadata.get("alt", ""))
