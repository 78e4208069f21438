import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import kerjepa_core as kj
from kerjepa_core.cli import main


@pytest.fixture
def saved_array(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    z = 3 * torch.randn(50, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    array, labels = z.float().numpy(), np.arange(50)
    np.save("plain.npy", array)
    np.savez("embed.npz", features=array, names=labels.astype(str), labels=labels)
    np.savez_compressed("mixed.npz", z=array, paths=labels.astype(object))
    np.savez("both.npz", features=array[:, :2], projections=array)
    np.savez("two.npz", a=array, b=array / 3)
    save_file({"z": z, "labels": torch.arange(50)}, "half.safetensors")
    return array


@pytest.mark.parametrize(
    "file, key",
    [
        ("plain.npy", None),
        ("embed.npz", "features"),
        ("both.npz", "projections"),
        ("mixed.npz", "z"),
        ("half.safetensors", "z"),
        ("two.npz --key a", "a"),
    ],
)
def test_command_matches_the_function_for_each_format(saved_array, file, key, capsys):
    assert main(["diagnose", *file.split(), "--json", "--draws", "19"]) == 0
    expected = kj.diagnose(saved_array, draws=19).to_dict() | {"key": key, "columns_left_out": []}
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.slow
def test_command_accepts_a_prior_and_saves_the_plot(saved_array, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["diagnose", "~/plain.npy", "--sigma", "3", "--plot=~/new/out.png"]) == 0
    assert capsys.readouterr().out.startswith("Verdict: consistent with the prior")
    assert plt.imread(tmp_path / "new/out.png").std() > 0


def test_command_gives_a_table_the_result_of_its_array(saved_array, capsys):
    frame = pd.DataFrame(saved_array, columns=range(1, 5), dtype=float)
    frame.assign(file="1_2", label=np.arange(50.0) % 3).to_csv("z.tsv", sep="\t", index=False)
    assert main(["diagnose", "z.tsv", "--json", "--draws", "19"]) == 0
    source = {"key": None, "columns_left_out": ["file", "label"]}
    assert (
        json.loads(capsys.readouterr().out) == kj.diagnose(saved_array, draws=19).to_dict() | source
    )


def test_command_options_resolve_an_ambiguous_table(saved_array, capsys):
    np.savetxt("z.txt", np.c_[saved_array, np.arange(50) % 3], header="9 7 5 3 1", comments="")
    command = ["diagnose", "z.txt", "--draws", "19", "--delimiter", "space"]
    for options, message in ([], "--header"), (["--header"], "--drop-columns 1 "):
        assert main([*command, *options]) == 1
        assert message in capsys.readouterr().err
    assert main([*command, "--header", "--drop-columns", "1"]) == 0
    assert capsys.readouterr().out.startswith(str(kj.diagnose(saved_array, draws=19)))


@pytest.mark.slow
def test_default_run_gets_no_advice_to_change_its_settings(tmp_path, capsys):
    run_directory, file = str(tmp_path / "run"), str(tmp_path / "z.npz")
    kj.train(kj.Config(preset="demo"), run_directory, progress=False)
    assert main(["embed", run_directory, "digits", "--out", file]) == 0
    for key in "projections", "features":
        capsys.readouterr()
        assert main(["diagnose", file, "--key", key, "--draws", "19"]) == 0
        flags = re.findall(r"--([\w-]+)", capsys.readouterr().out)
        assert set(flags) <= {"key", "sigma"}


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("two.npz", "['a', 'b'] with --key"),
        ("embed.npz --key feature", "no 'feature'"),
        ("embed.npz --key names", "(n, d)"),
        ("pickled.npy", "Python objects"),
        ("pickled.npz", "Object arrays"),
        ("model.pt", "Pickles"),
        ("missing.npy", "No such file"),
        ("truncated-plain.npy --alpha 1e-9", "alpha"),
        ("plain.npy --prior laplas", "Did you mean 'laplace'?"),
        ("book.xlsx", ".csv"),
        ("plain.npy --plot plain.npy", ".png"),
        ("plain.npy --header", "require a .csv"),
        ("plain.npy --nu 3", "student-t"),
        *(
            (f"truncated-{name}", "Cannot read")
            for name in ("plain.npy", "embed.npz", "half.safetensors")
        ),
    ],
)
def test_command_rejects_invalid_input_with_its_cause(
    saved_array, tmp_path, arguments, cause, capsys
):
    for path in list(tmp_path.iterdir()):
        path.with_name(f"truncated-{path.name}").write_bytes(path.read_bytes()[:200])
    np.save("pickled.npy", np.array([[FailOnUnpickle()]]))
    np.savez("pickled.npz", features=np.array([[FailOnUnpickle()]]))
    assert main(["diagnose", *arguments.split()]) == 1
    assert cause in capsys.readouterr().err
