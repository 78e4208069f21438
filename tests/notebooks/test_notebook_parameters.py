"""Notebook parameters: misspelt names, invalid values, and cells that are rerun out of order."""

import ast

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from kerjepa_core import checks, parameters, paths
from kerjepa_core.notebooks import find_scripts, read_script
from kerjepa_core.parameters import INJECTED_HEADER, PARAMETERS_HEADER, read_parameters
from tests.notebooks import ranges

parametrize_scripts = pytest.mark.parametrize(
    "script", find_scripts(), ids=lambda script: script.stem
)


def get_code_cells(script):
    return [cell for cell in read_script(script).cells if cell.cell_type == "code"]


@pytest.fixture(autouse=True)
def _clear_range_warnings():
    yield
    parameters.range_warnings.clear()


@pytest.mark.slow
@parametrize_scripts
def test_a_misspelt_parameter_stops_every_notebook(script):
    parameters_cell = get_code_cells(script)[0].source
    first_name = ast.parse(parameters_cell).body[0].targets[0].id
    history = {
        "In": [parameters_cell, f"{INJECTED_HEADER}{first_name}x = 1\n"],
        f"{first_name}x": 1,
    }
    with pytest.raises(
        ValueError, match=f"Unknown parameter '{first_name}x'. Did you mean '{first_name}'"
    ):
        ranges.execute_notebook(script, history, cell_count=2)
    ranges.execute_notebook(
        script, {"In": [parameters_cell]}, cell_count=2
    )  # the cell's own names are accepted


@parametrize_scripts
def test_no_later_cell_overwrites_a_parameter(script):
    parameters_cell, *later_cells = (ast.parse(cell.source) for cell in get_code_cells(script))
    names = {line.targets[0].id for line in parameters_cell.body}
    statements = [line for cell in later_cells for line in cell.body]
    for line in statements:
        if isinstance(line, ast.For | ast.With | ast.If):
            statements += line.body
        targets = line.targets if isinstance(line, ast.Assign) else [getattr(line, "target", None)]
        stored = (n for t in filter(None, targets) for n in ast.walk(t) if isinstance(n, ast.Name))
        assert not names & {n.id for n in stored if isinstance(n.ctx, ast.Store)}


def test_only_the_latest_run_of_the_parameters_cell_counts():
    history = [f"{PARAMETERS_HEADER}\nd = 1", f"{INJECTED_HEADER}lr = 2\n", "x = 3"]
    names = {"d": 4, "lr": 2, "x": 3, "In": history}
    assert read_parameters(names, ["lr"], d=int) == {"d": 4, "lr": 2}
    history.append(f"{PARAMETERS_HEADER}\nd = 4")
    assert read_parameters(names, ["lr"], d=int) == {"d": 4}
    history += ["not Python (", "lr = 2\nx = 3"]
    assert read_parameters(names, ["lr"], d=int) == {"d": 4, "lr": 2}


def test_a_reused_kernel_drops_the_previous_runs_injected_settings():
    cells = [f"{PARAMETERS_HEADER}\nd = 1", f"{INJECTED_HEADER}lr = 2\n"]
    cells += [f"{PARAMETERS_HEADER}\nd = 1", f"{INJECTED_HEADER}seed = 3\n", "optimizer = Adam()"]
    namespace = {"d": 1, "lr": 2, "seed": 3, "optimizer": object(), "In": cells}
    assert read_parameters(namespace, ["lr", "seed", "optimizer"], d=int) == {"d": 1, "seed": 3}


def test_a_directory_name_of_digits_becomes_a_string():
    namespace = {"figures": 20270108}
    assert read_parameters(namespace, figures=str | None) == namespace == {"figures": "20270108"}
    with pytest.raises(ValueError, match="figures must be of type"):
        read_parameters({"figures": 1.10}, figures=str | None)


@pytest.mark.parametrize("cell", [f"# mine\n{PARAMETERS_HEADER}\ndd = 1", "d = 4\ndd = 1"])
def test_an_edited_parameters_cell_is_still_recognised(cell):
    with pytest.raises(ValueError, match="Did you mean 'd'"):
        read_parameters({"d": 4, "dd": 1, "In": [cell]}, d=int)


@pytest.mark.parametrize(
    "value, constraint",
    [(2.5, (1, 9)), ("5e-4", (0.1, 1.0)), (-1, (1, 9)), (0, (1, 9)), (True, (1, 9)), (1.0, int)]
    + [(float(word), (0.1, 1.0)) for word in ("nan", "inf")]
    + [("kds", ("ksd", "mmd")), (["kds"], {"ksd"}), ("ksd", {"ksd"})],
)
def test_an_invalid_value_raises_with_the_parameter_name(value, constraint):
    with pytest.raises(ValueError, match="gamma"):
        read_parameters({"gamma": value}, gamma=constraint)


def test_a_check_that_fails_out_of_range_names_the_parameter(capsys):
    read_parameters({"d": 999}, d=(2, 128))
    assert "d = 999 is outside 2 to 128" in capsys.readouterr().out
    with pytest.raises(checks.CheckFailed, match="d = 999 is outside 2 to 128"):
        checks.holds("a claim", False)
    read_parameters({"d": 8}, d=(2, 128))
    with pytest.raises(checks.CheckFailed, match=r"cases\.$"):
        checks.holds("a claim", False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "notebook, overrides", [("02", {"d": 128}), ("03", {"d": 128}), ("05", {"gamma": 2, "d": 128})]
)
def test_checks_pass_at_the_papers_dimension(notebook, overrides):
    ranges.execute_notebook(*find_scripts([notebook]), overrides)
    assert not parameters.range_warnings


def test_the_default_figures_directory_is_ignored_by_git(monkeypatch):
    monkeypatch.delenv("KERJEPA_FIGURES", raising=False)
    root = paths.get_paper_directory()
    assert paths.get_figures_directory().parent == root / "out"
    assert "out/" in (root / ".gitignore").read_text().splitlines()


@pytest.mark.slow
def test_the_training_notebook_supports_rerunning_its_cells(tmp_path):
    cells = get_code_cells(*find_scripts(["09"]))
    parameters_cell, set_up_cell = (cell.source for cell in cells[:2])
    training_index = next(i for i, cell in enumerate(cells) if "train_once(request)" in cell.source)
    manager = KernelManager(
        kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
    )
    client = NotebookClient(nbformat.v4.new_notebook(), km=manager)

    def execute_cells(*sources):
        for source in sources:
            client.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
            client.execute_cell(cell, len(client.nb.cells) - 1)
        return str(cell.outputs)

    def train_with_edits(edits):
        return execute_cells(
            f"{parameters_cell}\nepochs = 1\n{edits}", cells[training_index].source
        )

    with client.setup_kernel(cwd=tmp_path, cleanup_kc=True):
        execute_cells(parameters_cell, set_up_cell, set_up_cell)
        assert "Loss: ksd-imq" in train_with_edits("")
        assert "Loss: mmd" in train_with_edits("regularizer = 'mmd'")
        assert "Loss: mmd" in execute_cells(set_up_cell, cells[training_index].source)
        assert "with mmd" in execute_cells(*(cell.source for cell in cells[training_index + 1 :]))
        assert not list(tmp_path.iterdir())

        small_run = "preset = 'cpu'\ndata = 'digits'\nimage_size = 16\nsteps = 2\n"
        assert "Saved in out/cpu-ksd-imq-seed0." in train_with_edits(small_run)
        assert "finished already" in execute_cells(cells[training_index].source)
        assert "Saved in out/cpu-ksd-imq-seed0-2." in train_with_edits(small_run + "lr = 0.001")
        assert "finished already, in out/cpu-ksd-imq-seed0." in train_with_edits(small_run)

        assert "Saved in mine" in train_with_edits("out = 'mine'")
        assert "finished already" in train_with_edits("out = 'mine'")
        with pytest.raises(CellExecutionError, match="mine holds a finished run"):
            train_with_edits("out = 'mine'\nseed = 1")
        with pytest.raises(CellExecutionError, match="Did you mean 'seed'"):
            train_with_edits("sead = 1")
