"""Replacing or resuming a run loses no file of the run or of the user."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch

import kerjepa_core as kj
from kerjepa_core.cli import main
from kerjepa_core.storage import records, run_files
from kerjepa_core.training import presets, regularizer_factory


def make_config(**settings):
    base = {"preset": "demo", "epochs": 1, "views": 2, "checkpoint_seconds": 0}
    return kj.Config(**base | settings)


def read_files(run):
    return {
        p.relative_to(run): p.read_bytes()
        for p in run.rglob("*.*")
        if p.is_file() and p.suffix != ".lock"
    }


def train_until_first_checkpoint(config, out, **options):
    """Stop training as soon as it has written a checkpoint and its metrics."""
    replace = Path.replace

    def replace_then_interrupt(path, target):
        replace(path, target)
        names = ("checkpoint.safetensors", "metrics.csv")
        if all(Path(target).with_name(name).exists() for name in names):
            raise InterruptedTraining

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedTraining):
        patch.setattr(Path, "replace", replace_then_interrupt)
        kj.train(config, out, progress=False, **options)


class InterruptedTraining(BaseException):
    pass


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    kj.train(make_config(epochs=0), directory, progress=False)
    return directory


@pytest.mark.slow
def test_a_finished_run_is_replaced_only_on_request(tmp_path):
    kj.train(make_config(epochs=0), tmp_path, progress=False)
    with pytest.raises(FileExistsError, match="finished run"):
        kj.train(make_config(), tmp_path, progress=False)
    with pytest.raises((ValueError, OSError), match="nowhere"):
        kj.train(make_config(data="nowhere"), tmp_path, overwrite=True, progress=False)
    assert records.read_run(tmp_path).summary["epochs"] == 0
    assert kj.train(make_config(), tmp_path, overwrite=True, progress=False)["epochs"] == 1


@pytest.mark.parametrize("name", ["config.json", "metrics.csv", "backbone/config.json"])
def test_foreign_files_are_never_replaced(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=name):
        kj.train(make_config(), tmp_path, overwrite=True, progress=False)
    assert (tmp_path / name).read_text() == "{}"


USER_FILES = [
    "notes.txt",
    ".notes.partial.txt",
    "backbone/README.md",
    "backbone/finetuned.safetensors",
    "backbone/checkpoints/model.safetensors",
    "tensorboard/events.out.tfevents.1.finetuning",
    "replacement/notes.txt",
    "replacement/backbone/README.md",
    "replacement/tensorboard/notes.txt",
]


@pytest.mark.slow
def test_overwrite_deletes_the_old_runs_files_and_none_of_the_users(tmp_path):
    kj.train(make_config(tensorboard=True, curve_points=2), tmp_path, progress=False)
    (old_events,) = (tmp_path / "tensorboard").iterdir()
    partial = tmp_path / "backbone" / ".model.123.partial.safetensors"
    partial.touch()
    for name in USER_FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    kj.train(make_config(tensorboard=True, seed=1), tmp_path, overwrite=True, progress=False)
    assert [(tmp_path / name).read_text() for name in USER_FILES] == USER_FILES
    assert not any(path.exists() for path in (old_events, partial, tmp_path / "curve.csv"))
    assert len(list((tmp_path / "tensorboard").iterdir())) == 2  # the user's and the new run's
    assert len(read_files(tmp_path / "replacement")) == 3
    assert records.read_run(tmp_path).summary["seed"] == 1


@pytest.mark.parametrize("name", ["backbone", "tensorboard", "replacement"])
def test_overwrite_never_follows_a_symbolic_link_into_another_run(name, finished_run, tmp_path):
    run, other = (shutil.copytree(finished_run, tmp_path / each) for each in ("run", "other"))
    shutil.rmtree(run / name, ignore_errors=True)
    (run / name).symlink_to(other if name == "replacement" else other / name)
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="symbolic link"):
        kj.train(make_config(), run, overwrite=True, progress=False)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("config", ["{}", '{"format_version": 1}'])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_foreign_replacement_directory_is_not_promoted(config, overwrite, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "replacement").mkdir()
    for name in ("config.json", "summary.json"):
        (run / "replacement" / name).write_text(config)
    before = read_files(run)
    with pytest.raises(FileExistsError):
        kj.train(make_config(), run, overwrite=overwrite, progress=False)
    assert read_files(run) == before


@pytest.mark.parametrize("before", ["finished", "unfinished", "nothing"])
@pytest.mark.slow
def test_an_interrupted_overwrite_keeps_the_old_run_and_resumes(before, tmp_path, capsys):
    if before == "finished":
        kj.train(make_config(tensorboard=True), tmp_path, progress=False)
    elif before == "unfinished":
        train_until_first_checkpoint(make_config(epochs=3), tmp_path)
    old = read_files(tmp_path)
    train_until_first_checkpoint(make_config(epochs=2, seed=1), tmp_path, overwrite=True)
    assert old.items() <= read_files(tmp_path).items()
    kj.train(make_config(epochs=2, seed=1), tmp_path, overwrite=True)
    assert "Resuming" in capsys.readouterr().out
    assert (
        records.read_run(tmp_path).summary["seed"] == kj.TrainedEncoder(tmp_path).config.seed == 1
    )
    assert {p.name for p in tmp_path.iterdir() if p.is_dir()} == {"backbone"}


@pytest.mark.parametrize("lr", [30, 1e12])
@pytest.mark.slow
def test_an_unhealthy_run_never_replaces_a_healthy_one(lr, tmp_path, capsys):
    kj.train(make_config(), tmp_path, progress=False)
    old = read_files(tmp_path)
    assert (
        main(f"train --preset demo --epochs 2 --lr {lr} --overwrite --out {tmp_path}".split()) == 3
    )
    assert old.items() <= read_files(tmp_path).items()
    assert "is kept" in capsys.readouterr().out
    assert records.read_run(tmp_path / "replacement").summary["health"] == "exploded"


def test_a_crash_at_any_point_of_the_promotion_loses_nothing(finished_run, tmp_path, monkeypatch):
    template = shutil.copytree(finished_run, tmp_path / "template")
    for path in shutil.copytree(finished_run, template / "replacement").rglob("*.*"):
        path.write_bytes(path.read_bytes() + b" ")  # still valid JSON, and unlike the old file
    expected = read_files(template / "replacement")
    for crash_index in range(2 * len(expected)):  # each file is deleted, then moved
        out, counter = shutil.copytree(template, tmp_path / str(crash_index)), itertools.count()

        def inject_crash(method, counter=counter, crash_index=crash_index):
            def call(*args, **kwargs):
                if next(counter) == crash_index:
                    raise KeyboardInterrupt
                return method(*args, **kwargs)

            return call

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for name in ("rename", "unlink"):
                patch.setattr(Path, name, inject_crash(getattr(Path, name)))
            run_files.promote_replacement(out)
        with pytest.raises(FileExistsError, match="finished run"):
            kj.train(make_config(), out, progress=False)
        assert read_files(out) == expected


@pytest.mark.slow
def test_a_run_resumes_as_stored_after_a_release_changes_its_defaults(tmp_path, monkeypatch):
    kj.train(make_config(epochs=2), tmp_path / "uninterrupted", progress=False)
    train_until_first_checkpoint(make_config(epochs=2), tmp_path / "run")
    path = tmp_path / "run" / "config.json"
    record = json.loads(path.read_bytes())
    del record["local_size"]  # as if the setting were newer than the run
    path.write_text(json.dumps(record))
    monkeypatch.setitem(presets.PRESETS, "demo", presets.PRESETS["demo"] | {"lr": 1, "dim": 7})
    original = kj.regularizer

    def retuned_regularizer(name, *, gamma_scale=1, weight_scale=1, **options):
        return original(name, gamma_scale=2 * gamma_scale, weight_scale=4 * weight_scale, **options)

    monkeypatch.setattr(regularizer_factory, "regularizer", retuned_regularizer)
    kj.train(make_config(epochs=2), tmp_path / "run", progress=False)
    resumed, uninterrupted = (
        tmp_path / run / "encoder.safetensors" for run in ("run", "uninterrupted")
    )
    assert resumed.read_bytes() == uninterrupted.read_bytes()


def test_omitting_an_explicit_setting_prevents_resuming(tmp_path):
    train_until_first_checkpoint(make_config(epochs=2, lr=0.001), tmp_path)
    with pytest.raises(ValueError, match=r"lr was 0.001 and is now 0.005"):
        kj.train(make_config(epochs=2), tmp_path, progress=False)


@pytest.mark.slow
def test_a_backbone_with_shared_weights_is_saved_and_resumed(tmp_path):
    shape = {"embed_dims": [8] * 4, "serial_depths": [1] * 4, "num_heads": 8}
    config = make_config(
        backbone="coat_lite_tiny", backbone_args=shape, image_size=32, batch_size=600
    )
    config = config.model_copy(update={"epochs": 2})
    train_until_first_checkpoint(config, tmp_path)
    kj.train(config, tmp_path, progress=False)
    assert kj.TrainedEncoder(tmp_path).model(torch.ones(2, 3, 32, 32)).isfinite().all()


def test_overwrite_rejects_a_curve_file_that_the_run_did_not_write(tmp_path):
    config = kj.Config(preset="demo", epochs=0, labels="none")
    kj.train(config, tmp_path, progress=False)
    (tmp_path / "curve.csv").write_text("the user's")
    with pytest.raises(FileExistsError, match=r"did not write .*curve\.csv"):
        kj.train(config, tmp_path, overwrite=True, progress=False)
    assert (tmp_path / "curve.csv").read_text() == "the user's"
