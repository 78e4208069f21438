"""read_runs: which runs it finds, how it labels them, and which share a recipe."""

import json
import shutil

import pytest

import kerjepa_core as kj
from kerjepa_core import results
from kerjepa_core.storage import records


def test_an_empty_directory_has_the_columns_and_a_missing_one_is_rejected(runs):
    for per in ("run", "epoch", "point"):
        assert kj.read_runs(runs.root, per).query("sweep == 'a' and top1_online > 0").empty
    with pytest.raises(FileNotFoundError, match="no such directory"):
        kj.read_runs(runs.root / "typo")
    with pytest.raises(ValueError, match="Did you mean 'epoch'"):
        kj.read_runs(runs.root, "epochs")


@pytest.mark.slow
def test_a_real_run_is_read_by_run_epoch_and_point(tmp_path):
    config = kj.Config(
        preset="demo", epochs=2, curve_points=4, regularizer="lejepa", prior="student-t"
    )
    summary = kj.train(config, tmp_path / "sweep/a", progress=False)
    (run,) = kj.read_runs(tmp_path).itertuples()
    assert (run.run, run.sweep, run.regularizer) == ("sweep/a", "sweep", "lejepa+student-t")
    assert (run.top1_linear, run.slices, run.val_images) == (summary["top1_linear"], 1024, 450)
    assert 100 * run.right_online.mean() == pytest.approx(summary["top1_online"], abs=1e-3)
    epochs, points = kj.read_runs(tmp_path, "epoch"), kj.read_runs(tmp_path, "point")
    assert list(epochs.epoch) == [1, 2] and set(epochs.regularizer) == {run.regularizer}
    assert list(points.epoch) == [0.5, 1, 1.5, 2]
    assert list(points.top1_online[1::2]) == pytest.approx(list(epochs.top1_online), abs=0.01)
    assert list(kj.read_runs(tmp_path / "sweep/a").run) == ["a"]
    assert list(kj.read_runs(tmp_path / "sweep").sweep) == ["sweep"]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


CORRUPTIONS = {
    "unfinished": lambda run: (run / "summary.json").unlink(),
    "truncated summary": lambda run: (run / "summary.json").write_text('{"top1_on'),
    "no metrics": lambda run: (run / "metrics.csv").unlink(),
    "empty metrics": lambda run: (run / "metrics.csv").write_text(""),
    "another tool's": lambda run: (run / "config.json").write_text('{"model": "bert"}'),
    "a list": lambda run: (run / "summary.json").write_text("[1]"),
    "newer format": lambda run: edit_json(run / "config.json", format_version=99),
    "no dataset": lambda run: edit_json(run / "config.json", dataset=None),
    "not a number": lambda run: edit_json(run / "summary.json", top1_online=float("nan")),
    "text": lambda run: edit_json(run / "summary.json", top1_online="high"),
    "unscored": lambda run: edit_json(run / "summary.json", top1_linear=None),
    "over 100": lambda run: edit_json(run / "summary.json", top1_online=512.0),
    "missing epochs": lambda run: edit_json(run / "summary.json", epochs=31),
    "truncated answers": lambda run: edit_json(run / "answers.json", linear="AAAA"),
    "truncated curve": lambda run: (run / "curve.csv").write_text("step,progress\n1,0.5\n"),
    "emptied": lambda run: [file.unlink() for file in run.iterdir()],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_damaged_run_is_skipped_with_a_warning(runs, corruption):
    runs.add("a/good", 50)
    CORRUPTIONS[corruption](runs.add("a/bad", 10, seed=1))
    with pytest.warns(UserWarning, match="Left out a/bad") as warned:
        assert list(kj.read_runs(runs.root).run) == ["a/good"]
    assert len(warned) == 1 and str(runs.root) not in str(warned[0].message)


def test_stray_files_and_links_hide_no_runs(runs):
    (runs.add("a/good") / "backbone").mkdir()
    (runs.root / "a/good/backbone/config.json").write_text("{}")
    (runs.root / "a/config.json").write_text("{}")
    (runs.root / "a/loop").symlink_to(runs.root)
    with pytest.warns(UserWarning, match="Left out a:"):
        assert list(kj.read_runs(runs.root).run) == ["a/good"]


def test_a_control_with_zero_weight_is_not_labelled_as_its_regularizer(runs):
    runs.add("a/control", 40, regularizer="ksd-imq", weight_scale=0, record={"label": "ksd-imq"})
    runs.add("a/regularized", 75, regularizer="ksd-imq")
    means = kj.read_runs(runs.root).groupby("regularizer").top1_linear.mean().round()
    assert means.to_dict() == {"no regularizer": 40, "ksd-imq": 75}


def test_health_is_shown_as_stored(runs):
    runs.add("a/run", summary={"health": "degraded"})
    assert list(kj.read_runs(runs.root).health) == ["degraded"]


def test_epochs_that_were_not_scored_are_missing_values_and_not_points(runs):
    directory = runs.add("a/run")
    first, second, third = records.read_metrics(directory)
    unscored = {"top1_online": None, "backbone_rank": None}
    records.write_metrics(directory, [first | unscored, second, third | unscored])
    epochs, points = kj.read_runs(runs.root, "epoch"), kj.read_runs(runs.root, "point")
    for column in unscored:
        assert list(epochs[column].isna()) == [True, False, True]
    assert list(zip(points.epoch, points.top1_online, strict=True)) == [(2, second["top1_online"])]


def test_an_exploded_run_with_non_finite_metrics_is_read(runs):
    directory = runs.add("a/run", summary={"health": "exploded"} | dict.fromkeys(records.SCORES))
    *rows, last = records.read_metrics(directory)
    records.write_metrics(directory, [*rows, last | {"embedding_std": float("nan")}])
    assert list(kj.read_runs(runs.root).health) == ["exploded"]


OTHER_IMAGES = {"name": "made-up", "fingerprint": "xyz", "train": 9469, "val": 3925, "classes": 10}


@pytest.mark.parametrize(
    "change",
    [
        {"epochs": 29},
        {"lr": 0.01},
        {"dim": 16},
        {"holdout": True},
        {"weight_scale": 2},
        {"preset": "cpu"},
        {"record": {"dataset": OTHER_IMAGES}},
        {"record": {"loss": {"gamma": 9, "weight": 9}}},
        {"record": {"world_size": 2}},
        {"summary": {"precision": "fp32"}},
    ],
    ids=str,
)
def test_another_protocol_is_another_recipe_and_the_difference_is_named(runs, change):
    runs.add("a/0")
    runs.add("a/1", seed=1, compile=False, curve_points=9, summary={"device": "Another GPU"})
    runs.add("a/other", seed=2, **change)
    frame = kj.read_runs(runs.root)
    assert list(frame.recipe == frame.recipe[0]) == [True, True, False]
    differences = results.describe_varying_settings(frame)
    assert differences[0] == differences[1] != differences[2]


def test_timed_runs_on_other_hardware_are_other_recipes(runs):
    runs.add("a/0", minutes=1)
    runs.add("a/1", minutes=1, seed=1, summary={"device": "Another GPU"})
    assert kj.read_runs(runs.root).recipe.nunique() == 2


def test_a_collapse_that_only_the_training_of_a_format_1_run_shows_is_reported(runs):
    path = runs.add("a/run", record={"format_version": 1}) / "metrics.csv"
    path.write_text(path.read_text().replace(",1,1,1,1,2.0", ",0.007,1,1,1,2.0"))
    assert list(kj.read_runs(runs.root).health) == ["collapsed"]


def test_a_copied_run_counts_once_and_is_named(runs, capsys):
    shutil.copytree(runs.add("a/run"), runs.root / "a/the copy")
    assert list(results.load_runs(runs.root).run) == ["a/run"]
    assert "a/the copy" in capsys.readouterr().out


def test_a_record_older_than_a_setting_joins_its_recipe(runs):
    runs.add("a/new")
    path = runs.add("a/old", seed=1) / "config.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "grey"})
    )
    assert kj.read_runs(runs.root).recipe.nunique() == 1
