"""`kerjepa reproduce` on four small notebooks, with real kernels."""

import json
import sys
from pathlib import Path

import nbformat
import pytest

from kerjepa_core import paths
from kerjepa_core.cli import main
from kerjepa_core.notebooks import find_scripts, read_script, reproduce

PLOT = """\
# %% [markdown]
# # Größe

# %% tags=["parameters"]
slope = 2

# %%
import os, pathlib, sys, time
import matplotlib.pyplot as plt

print(sys.prefix, flush=True)
time.sleep(0.25)
print("in two pieces")
figures = pathlib.Path(os.environ["KERJEPA_FIGURES"])
figures.mkdir(exist_ok=True)
(figures / "table.md").write_text("a table")
pathlib.Path("stray.txt").write_text("in the working directory")
plt.plot([0, slope])
plt.show()
"""


@pytest.fixture
def paper(tmp_path, monkeypatch):
    directory = tmp_path / "paper" / "notebooks"
    directory.mkdir(parents=True)
    (directory / "01_plot.py").write_text(PLOT, encoding="utf-8")
    (directory / "02_false.py").write_text("# %%\nassert 1 == 2, 'a false claim'\n")
    (directory / "03_crash.py").write_text("# %%\nimport os\nos._exit(1)\n")
    (directory / "04_true.py").write_text("# %%\nprint('fine')\n")
    monkeypatch.setattr(paths, "get_paper_directory", lambda: directory.parent)
    monkeypatch.delenv("KERJEPA_FIGURES", raising=False)
    return directory.parent


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.mark.slow
def test_reruns_give_the_same_bytes_and_out_is_all_that_is_written(paper, tmp_path, monkeypatch):
    # A user whose own "python3" kernel and plotting backend would both break the run.
    home = tmp_path / "home"
    kernel = home / "jupyter" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    spec = {"argv": ["no-such-python"], "display_name": "other", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("JUPYTER_PATH", str(home / "jupyter"))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.chdir(tmp_path)
    before = read_files(tmp_path)

    assert main(["reproduce", "--only", "01", "--out", "a new directory"]) == 0
    written = read_files(tmp_path / "a new directory")
    assert set(written) == {"notebooks/01_plot.ipynb", "figures/table.md"}
    assert read_files(tmp_path) == before | {f"a new directory/{k}": v for k, v in written.items()}

    assert main(["reproduce", "--only", "01"]) == 0
    assert written.items() <= read_files(paper).items()
    text, figure = nbformat.read(paper / "notebooks/01_plot.ipynb", 4).cells[-1].outputs
    assert text.text == f"{sys.prefix}\nin two pieces\n"
    assert "image/png" in figure.data


@pytest.mark.slow
def test_a_failure_is_reported_keeps_the_old_notebook_and_stops_no_other(paper, capsys):
    old = paper / "notebooks/02_false.ipynb"
    old.write_text("the last good run")
    assert main(["reproduce", "--only", "02", "03", "04", "--jobs", "2"]) == 1
    error = capsys.readouterr().err
    assert "AssertionError: a false claim" in error
    assert "02_false, 03_crash failed" in error
    assert old.read_text() == "the last good run"
    assert nbformat.read(paper / "notebooks/04_true.ipynb", 4).cells[0].outputs[0].text == "fine\n"


@pytest.mark.slow
def test_an_interruption_ends_a_running_notebook_and_writes_nothing_of_it(paper, tmp_path):
    (paper / "notebooks/05_slow.py").write_text("# %%\nimport time; time.sleep(0.2)\n\n" * 300)
    outcomes = reproduce(find_scripts(["04", "05"]), tmp_path / "out", jobs=2)
    assert next(outcomes).name == "04_true"
    with pytest.raises(KeyboardInterrupt):
        outcomes.throw(KeyboardInterrupt)
    assert set(read_files(tmp_path / "out")) == {"notebooks/04_true.ipynb"}


@pytest.mark.parametrize("query", ["1", "01", "plot", "01_plot", "notebooks/01_plot.ipynb"])
def test_a_notebook_is_chosen_by_number_name_or_path(paper, query):
    assert find_scripts([query, "01"]) == [paper / "notebooks/01_plot.py"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--only", "01", "77"], "no notebook '77'. Choose from 01_plot,"),
        (["--jobs", "0"], "--jobs"),
    ],
)
def test_an_invalid_argument_is_rejected_before_execution(paper, capsys, arguments, message):
    before = read_files(paper)
    assert main(["reproduce", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert read_files(paper) == before


def test_a_missing_runs_directory_is_reported_before_execution(paper, monkeypatch, capsys):
    monkeypatch.setenv("KERJEPA_RUNS", str(paper / "rnus"))
    before = read_files(paper)
    assert main(["reproduce", "--only", "04"]) == 1
    assert "rnus, which is not a directory" in capsys.readouterr().err
    assert read_files(paper) == before


def test_an_installed_copy_requires_out(monkeypatch, capsys):
    monkeypatch.setattr(paths, "get_paper_directory", lambda: Path(paths.__file__).parent / "paper")
    assert main(["reproduce"]) == 1
    assert "Pass --out DIR" in capsys.readouterr().err


def test_a_script_saved_on_windows_gives_the_same_notebook(paper, tmp_path):
    saved = tmp_path / "01_plot.py"
    saved.write_bytes(PLOT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_script(saved) == read_script(paper / "notebooks/01_plot.py")


def test_cell_ids_are_distinct_and_survive_an_insertion(tmp_path):
    script = tmp_path / "01_a.py"
    script.write_text("# %%\nx = 1\n\n# %%\nx = 1\n")
    ids = [cell.id for cell in read_script(script).cells]
    script.write_text("# %%\ny = 0\n\n" + script.read_text())
    assert len(set(ids)) == 2
    assert [cell.id for cell in read_script(script).cells][1:] == ids
