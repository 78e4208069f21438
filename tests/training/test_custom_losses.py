"""Training with a modified regularizer or a custom loss."""

import json
import shutil

import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.paths import get_paper_directory
from kerjepa_core.run import loop
from kerjepa_core.storage import checkpoint, records
from kerjepa_core.storage.collection import find_runs
from kerjepa_core.storage.settings import find_differences
from kerjepa_core.training.loss import Loss

SINGLE_RANK = DistributedContext(torch.device("cpu"))
CODE = """
import pathlib, torch
import kerjepa_core as kj

pathlib.Path(__file__).with_name("imported").touch()

def composed():
    return kj.Regularizer(kj.SlicedMMD(kernel=kj.IMQKernel(), prior=kj.StudentTPrior(nu=5)))

def power(p=2):
    return lambda z: z.abs().pow(p).mean()

class Learned(torch.nn.Module):
    whole_objective = True
    def __init__(self):
        super().__init__()
        self.target = torch.nn.Parameter(torch.ones(()))
    def forward(self, z):
        return (z.std(1) - self.target).square().mean()

class Alike(torch.nn.Module):
    whole_objective = True
    def forward(self, z):
        return z.diff().square().mean() + (z.std(1) - 1).square().mean()  # all on one line

def per_view(): return lambda z: z.mean((1, 2))
def detached(): return lambda z: z.detach().mean()
def number(): return 3
"""


@pytest.fixture
def loss_file(tmp_path):
    (tmp_path / "my losses.py").write_text(CODE)
    return tmp_path / "my losses.py"


def make_config(**settings):
    return kj.Config(**{"preset": "demo", "epochs": 1, "views": 2} | settings)


def test_a_loss_is_added_to_alignment_unless_it_is_the_whole_objective(loss_file, monkeypatch):
    z = torch.randn(2, 5, 3)
    shutil.copy(loss_file, loss_file.with_name("some_module.py"))
    monkeypatch.syspath_prepend(loss_file.parent)
    for where in (loss_file, "some_module"):
        config = make_config(
            regularizer=f"{where}:power", regularizer_args='{"p": 3}', weight_scale=2
        )
        expected = (z[0] - z[1]).square().mean() / 4, 2 * (z.abs() ** 3).mean()
        torch.testing.assert_close(Loss(config)(z, SINGLE_RANK), expected)
    assert Loss(make_config(regularizer=f"{loss_file}:Learned"))(z, SINGLE_RANK)[0] == 0


def test_local_views_are_pulled_toward_the_global_ones():
    z = torch.randn(5, 4, 3)
    aligned = Loss(make_config(local_views=3))(z, SINGLE_RANK)[0]
    torch.testing.assert_close(aligned, (z - z[:2].mean(0)).square().mean())


@pytest.mark.slow
def test_a_run_is_labelled_as_what_it_trained_with(loss_file, tmp_path):
    changed = {"regularizer": "mmd-analytic", "kernel": "imq", "prior": "student-t"}
    for name, settings in {
        "changed": changed,
        "own": {"regularizer": f"{loss_file}:composed"},
    }.items():
        kj.train(make_config(**settings), tmp_path / "runs" / name, progress=False)
    changed, own = find_runs(tmp_path / "runs")[0]
    assert changed.summary["regularizer"] == changed.config["regularizer"]
    assert changed.config["regularizer"] == "mmd-analytic+imq+student-t"
    assert own.config["regularizer"].endswith(":composed")
    assert changed.config["loss"].items() <= own.config["loss"].items()
    assert [row["regularizer"] for row in changed.metrics] == [
        r["regularizer"] for r in own.metrics
    ]


@pytest.mark.slow
def test_a_stored_run_never_imports_the_code_that_it_names(loss_file, tmp_path, capsys):
    run = tmp_path / "runs" / "a"
    kj.train(make_config(regularizer=f"{loss_file}:composed"), run, progress=False)
    (tmp_path / "imported").unlink()
    for command in [
        f"evaluate {run} --untrained --shots 1 --draws 1",
        f"embed {run} digits --out {tmp_path}/f.npz",
        f"export {run} --out {tmp_path}/model",
        f"plot {run} --only curves",
    ]:
        assert main(command.split()) == 0
    assert len(find_runs(tmp_path / "runs")[0]) == 1
    assert main(f"train --data digits --init {run} --out {tmp_path}/b".split()) == 1
    assert "--regularizer" in capsys.readouterr().err

    record = json.loads((run / "config.json").read_bytes())
    (run / "config.json").write_text(json.dumps(record | {"given": []}))
    (run / "summary.json").unlink()
    with pytest.raises(ValueError, match="regularizer was"):
        kj.train(make_config(), run, progress=False)
    assert not (tmp_path / "imported").exists()


def test_custom_loss_parameters_train_and_an_edit_blocks_resuming(loss_file, tmp_path, monkeypatch):
    config = make_config(regularizer=f"{loss_file}:Learned", checkpoint_seconds=0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "save_weights", lambda run: 1 / 0)
        kj.train(config, tmp_path / "run", progress=False)
    saved = checkpoint.load_checkpoint(tmp_path / "run" / "checkpoint.safetensors")
    assert saved.tensors["model/loss.term.target"] < 0.999
    loss_file.write_text(CODE + "# edited")
    with pytest.raises(ValueError, match="has been edited"):
        kj.train(config, tmp_path / "run", progress=False)


@pytest.mark.parametrize(
    "name, settings, message",
    [
        ("composde", {}, "Did you mean 'composed'"),
        ("number", {}, "must return a loss"),
        ("power", {"regularizer_args": {"q": 1}}, "TypeError.*'q'"),
        ("power", {"kernel": "imq"}, "kernel requires a built-in"),
        ("per_view", {}, r"one number, got shape \(2,\)"),
        ("detached", {}, "no gradient"),
    ],
)
def test_invalid_custom_loss_is_rejected_with_its_cause(
    name, settings, message, loss_file, tmp_path
):
    with pytest.raises(ValueError, match=message):
        kj.train(
            make_config(regularizer=f"{loss_file}:{name}", **settings),
            tmp_path / "run",
            progress=False,
        )


@pytest.mark.parametrize(
    "name",
    ["mmd-sphere", "ksd-spectral", *(f"baselines.py:{n}" for n in ("VICReg", "SimCLR", "VISReg"))],
)
@pytest.mark.slow
def test_losses_beyond_the_table_learn(name, tmp_path, monkeypatch):
    monkeypatch.chdir(get_paper_directory() / "sweeps")
    options = {"num_slices": 64} if "VIS" in name else {}
    noisiest = {"kernel": "imq", "prior": "laplace"} if name == "ksd-spectral" else {}
    config = kj.Config(preset="demo", regularizer=name, regularizer_args=options, **noisiest)
    summary = kj.train(config, tmp_path, progress=False)
    assert summary["health"] == "ok"
    assert summary["top1_linear"] > summary["start_linear"] + 2
    assert records.read_config(tmp_path)["label"].startswith(name)


@pytest.mark.parametrize(
    "name, advice", [("power", "Raise weight_scale (1)."), ("Alike", "keeps images apart.")]
)
@pytest.mark.slow
def test_collapse_advice_applies_to_the_custom_loss(name, advice, tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    loss = f"{tmp_path}/mine.py:{name}"
    config = kj.Config(preset="demo", regularizer=loss, epochs=5, lr=0.02)
    with pytest.warns(RuntimeWarning, match="collapsed"):
        assert kj.train(config, tmp_path / "run", progress=False)["cause"].endswith(advice)


def test_zero_weight_is_labelled_as_no_regularizer(tmp_path):
    summary = kj.train(make_config(weight_scale=0, epochs=0), tmp_path, progress=False)
    assert summary["regularizer"] == records.read_config(tmp_path)["label"] == "no regularizer"


def write_loss_with_helper(directory, helper, weight):
    path = directory / f"{helper.replace('.', '/')}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"WEIGHT = {weight}\n")
    code = (
        f"def make():\n    from {helper} import WEIGHT\n    return lambda z: WEIGHT + 0 * z.sum()"
    )
    (directory / "loss.py").write_text(code)
    return make_config(regularizer=f"{directory}/loss.py:make", epochs=0)


@pytest.mark.parametrize("helper", ["loss_helper", "loss_package.constants"])
def test_each_loss_file_imports_the_current_helper_from_its_own_directory(helper, tmp_path):
    for name, weight in [("a", 1), ("b", 2), ("a", 3), ("a", 4)]:
        config = write_loss_with_helper(tmp_path / name, helper, weight)
        assert Loss(config)(torch.ones(2, 3, 4), SINGLE_RANK)[1] == weight


def test_edited_helper_module_makes_a_different_run(tmp_path):
    config = write_loss_with_helper(tmp_path, "loss_helper", 1)
    kj.train(config, tmp_path / "run", progress=False)
    record = records.read_config(tmp_path / "run")
    assert find_differences(record, config) == []
    (difference,) = find_differences(record, write_loss_with_helper(tmp_path, "loss_helper", 2))
    assert "imports has been edited" in difference


@pytest.mark.slow
def test_block_size_reaches_the_regularizer_and_the_record(tmp_path):
    summaries = [
        kj.train(make_config(block_size=size), tmp_path / str(size), progress=False)
        for size in (None, 128, 16)
    ]
    exact, one_block, blocks = (records.read_run(tmp_path / n) for n in ("None", "128", "16"))
    values = [run.metrics[0]["regularizer"] for run in (exact, one_block, blocks)]
    assert values[0] == values[1] != values[2]
    assert blocks.config["loss"]["block_size"] == 16
    assert summaries[2]["regularizer"] != summaries[0]["regularizer"]
