"""Commands validate RUN and --out before they import torch, and replace no file of any run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.cli._arguments import prepare_output

STORED_RUNS = Path(__file__).parents[1] / "training" / "format1"

INVALID_COMMANDS = {
    "evaluate missing": "no such directory",
    "embed missing digits --out new/f.npz": "no such directory",
    "export missing --out new": "no such directory",
    "plot missing": "no such directory",
    "plot missing --only curves": "no such directory",
    "evaluate .": "has no config.json",
    "evaluate run/backbone": "not written by kerjepa",
    "evaluate incomplete": "is damaged",
    "evaluate weightless": "has no weights",
    "plot weightless": "has no weights",
    "evaluate run --out scores.txt": "must name a .json",
    "evaluate run --out notes.txt/scores.json": "Cannot use notes.txt",
    "export run --out notes.txt": "Cannot use notes.txt",
    "plot run --out notes.txt": "Cannot use notes.txt",
    "evaluate run --out run/answers.json": "must not replace",
    "evaluate run --out run/Config.JSON": "must not replace",
    "evaluate run --out run/backbone/config.json": "must not replace",
    "evaluate run --out run/replacement/summary.json": "must not replace",
    "evaluate run --out unfinished/summary.json": "must not replace",
    "evaluate run --out new/../unfinished/answers.json": "must not replace",
    "evaluate run --out directory-link/summary.json": "must not replace",
    "evaluate run --out file-link.json": "must not replace",
    "evaluate run --out model/config.json": "must not replace",
    "embed run digits --out unfinished/summary.json/f.npz": "must not replace",
    "plot run --out unfinished/encoder.safetensors": "must not replace",
    "export run --out run": "must not replace",
    "export run --out run/backbone": "must not replace",
    "export run --out run/replacement": "must not replace",
    "export run --out directory-link": "must not replace",
    "export run --out unfinished/backbone": "must not replace",
    "export run --out model": "already holds model.safetensors",
    "export run --out incomplete": "must not replace",
    "export run --out project": "already holds config.json",
}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current directory, with runs, an exported model and links to them."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED_RUNS / "finished", "run")
    shutil.copytree(STORED_RUNS / "unfinished", "unfinished")
    shutil.copytree("run", "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    for name, text in {
        "notes.txt": "",
        "incomplete/config.json": '{"format_version": 2}',
        "project/config.json": '{"theme": "dark"}',
        "model/config.json": "{}",
        "model/model.safetensors": "",
        "run/backbone/config.json": "{}",
        "run/backbone/model.safetensors": "",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("directory-link").symlink_to("unfinished")
    Path("file-link.json").symlink_to("unfinished/config.json")
    return tmp_path


def read_tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("command, message", INVALID_COMMANDS.items())
def test_an_invalid_path_is_reported_and_nothing_is_written(workspace, command, message, capsys):
    before = read_tree(workspace)
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert read_tree(workspace) == before


@pytest.mark.slow
def test_invalid_paths_are_reported_without_importing_torch(workspace):
    script = """
import json, sys
from kerjepa_core.cli import main
for command in json.loads(sys.argv[1]):
    assert main(command.split()) == 1 and "torch" not in sys.modules, command
"""
    command = [sys.executable, "-c", script, json.dumps(list(INVALID_COMMANDS))]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("out", ["run/backbone", "unfinished/summary.json", "notes.txt/run"])
def test_train_rejects_an_output_that_is_reserved_or_below_a_file(workspace, out):
    before = read_tree(workspace)
    with pytest.raises((ValueError, NotADirectoryError), match=r"must not replace|is a file"):
        kj.train(kj.Config(preset="demo", epochs=0), out, overwrite=True, progress=False)
    assert read_tree(workspace) == before


def test_the_target_of_a_runs_symbolic_link_is_protected(workspace):
    Path("run/summary.json").rename("archived.json")
    Path("run/summary.json").symlink_to(workspace / "archived.json")
    with pytest.raises(ValueError, match="must not replace"):
        prepare_output(Path("archived.json"), ".json", Path("run"))


@pytest.mark.parametrize("out", ["run/scores.json", "run/more/summary.json", "new/summary.json"])
def test_other_names_may_be_written_repeatedly(workspace, out):
    for text in ("first", "second"):
        prepare_output(Path(out), ".json", Path("run"))
        Path(out).write_text(text)
    assert Path(out).read_text() == "second"


@pytest.mark.slow
def test_a_tilde_means_home_in_every_path(tmp_path, monkeypatch):
    home, working_directory = tmp_path / "home", tmp_path / "cwd"
    home.mkdir(), working_directory.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("KERJEPA_CACHE", "~/cache")
    monkeypatch.chdir(working_directory)
    (home / "s.toml").write_text('preset = "demo"\nepochs = 0')
    kj.train(kj.Config(preset="demo", epochs=0), "~/python", progress=False)
    kj.TrainedEncoder("~/python").export("~/exported")
    for command in [
        "train --preset demo --epochs 0 --init=~/python --out=~/run",
        "evaluate ~/run --shots 1 --draws 1 --out=~/scores.json",
        "embed ~/run digits --out=~/f.npz",
        "export ~/run --out=~/model",
        "plot ~/run --only curves --out=~/plots",
        "sweep ~/s.toml --engine direct --out=~/swept",
    ]:
        assert main(command.split()) == 0
    assert not list(working_directory.iterdir())
    expected = {"python", "exported", "run", "scores.json", "f.npz", "model", "plots", "swept"}
    assert expected <= {path.name for path in home.iterdir()}
