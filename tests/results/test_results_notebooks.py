"""The results notebooks rebuild figures/ from runs/, and from nothing else."""

import csv
import io
import itertools
import re
import runpy
import shutil
import warnings

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from scipy import stats

from kerjepa_core import paths, results
from kerjepa_core.results.contrasts import Contrast
from kerjepa_core.sweep.plan import read_sweeps
from tests.notebooks.stored_outputs import find_first_difference

pytestmark = pytest.mark.slow

NOTEBOOKS = ("10_table", "11_stability", "12_fast", "13_discussion", "17_open_questions")


@pytest.fixture
def regenerate(tmp_path, monkeypatch):
    """Delete the figures, run the notebooks' scripts on ``runs``, and return the tables by name."""

    def run(runs, notebooks=NOTEBOOKS):
        figures = tmp_path / "figures"
        shutil.rmtree(figures, ignore_errors=True)
        monkeypatch.setenv("KERJEPA_RUNS", str(runs))
        monkeypatch.setenv("KERJEPA_FIGURES", str(figures))
        for name in notebooks:
            with warnings.catch_warnings(), plt.rc_context():
                warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
                runpy.run_path(str(paths.get_paper_directory() / "notebooks" / f"{name}.py"))
            plt.close("all")
        return read_tables(figures)

    return run


def remove_padding(text):
    return re.sub(" +", " ", text)


def read_tables(directory):
    """Each table's text by file name. A figure's bytes vary between machines, so it gets None."""
    return {
        file.name: None
        if file.suffix in (".png", ".pdf")
        else remove_padding(file.read_text("utf-8"))
        for file in directory.iterdir()
        if file.is_file()
    }


def get_verdicts(tables, study):
    lines = csv.DictReader(io.StringIO(tables["verdicts.csv"]))
    return [
        (line["Verdict"], line["Seeds needed"]) for line in lines if f"({study})" in line["Study"]
    ]


def test_the_committed_figures_are_those_of_the_committed_runs(regenerate):
    fresh, committed = (
        regenerate(paths.get_paper_directory() / "runs"),
        read_tables(paths.get_paper_directory() / "figures"),
    )
    advice = "Run: kerjepa reproduce --only 10 11 12 13 17"
    assert set(fresh) == {name for name in committed if not name.startswith("idea")}, advice
    for name, text in fresh.items():
        assert not find_first_difference(committed[name] or "", text or "", 1e-4), (
            f"{name}. {advice}"
        )


def test_the_readme_quotes_rows_of_the_committed_table():
    table, readme = (
        remove_padding((paths.get_paper_directory() / name).read_text(encoding="utf-8"))
        for name in ("figures/table1.md", "README.md")
    )
    quoted = {
        line for line in readme.splitlines() if re.match(r"\| (lejepa|mmd|ksd)\S* \| \d", line)
    }
    assert quoted and quoted <= set(table.splitlines())


def test_no_committed_seed_mixes_precisions():
    runs = results.load_runs(paths.get_paper_directory() / "runs", second_stage=True)
    judged = runs[runs.sweep.str.endswith(("table", "stability"))]
    assert set(judged.groupby(["sweep", "seed"]).precision.nunique()) == {1}


@pytest.mark.parametrize("name", ["cpu-table-more", "cpu-vit-table-more", "cpu-stability-more"])
def test_the_second_stage_has_exactly_its_planned_runs(name):
    root = paths.get_paper_directory()
    planned = read_sweeps([root / "sweeps" / f"{name}.toml"], root / "runs", "digits")
    recorded = (root / "runs" / name).glob("*/summary.json")
    assert {file.parent for file in recorded} == {job.directory for job in planned}


def test_with_no_runs_each_table_gives_the_command(regenerate, runs):
    for name, text in regenerate(runs.root).items():
        if name.endswith(".md") and name not in ("table1-differences.md", "other-runs.md"):
            assert "**Not run:** `kerjepa sweep" in text, name


def test_any_runs_are_tabulated_and_their_names_stay_text(regenerate, runs):
    for seed, top1 in enumerate([48, 50, 52]):
        runs.add(f"my-table/a{seed}", top1, regularizer="mmd", seed=seed)
    runs.add("my-table/b", 60, regularizer="ksd")
    runs.add("my-table/c", 15, regularizer="ksd", lr=0.5)
    runs.add("my-table/d", 70, record={"label": "a.py:<b>$x^$|"})
    for name, top1 in {"mmd": 41, "ksd": 42, "lejepa": 43}.items():
        runs.add(f"three losses/{name}", top1, regularizer=name, dim=8 if name == "ksd" else 128)
    runs.add("my-table/e", 65, record={"label": "mine.py:lejepa"})
    runs.add("alone", 44)
    tables = regenerate(runs.root, ["10_table"])
    for line in ("| mmd | 50.0 ± 2.0 | 45.0 ± 2.0 | 91.29 ± 0.45 |", "| ksd, lr 0.001 | 60.0 |"):
        assert line in tables["table1.md"]
    assert "| ksd, lr 0.5 | 15.0 (1 unhealthy) |" in tables["table1.md"]
    assert r"| a.py:\<b\>\$x^\$\| | 70.0 |" in tables["table1.md"]
    assert r"\$x\^{}\$\textbar{} & 70.0" in tables["table1.tex"]
    assert "| mine.py:lejepa | 65.0 |" in tables["table1.md"]
    assert "| lejepa | | | 91.13 ± 0.45 |" in tables["table1.md"]
    for line in (
        "| ksd | 42.0 | 40.0 | 30.0 | 1 | dim 8 |",
        "| lejepa | 43.0 |",
        "| ksd-imq | 44.0 |",
    ):
        assert line in tables["other-runs.md"]


def test_verdicts_follow_the_runs(regenerate, runs):
    runs.add_table("agrees-table", {"ksd-imq": 50.8}, seeds=12)
    laplace = ("mmd-finite-laplace", "ksd-laplace", "ksd-imq-laplace", "ksd-finite-laplace")
    runs.add_table(
        "differs-table", {"lejepa": 53, "mmd": 44, **dict.fromkeys(laplace, 44)}, seeds=6
    )
    runs.add_table("close-table", {"ksd-imq": 50.15})
    runs.add_table("two-table", {"ksd-imq": 60}, seeds=2)
    runs.add_grid(
        "agrees-stability",
        lambda d, r, epochs: (2 + d / 256 + 4 / epochs) * (16 / r) ** 0.25,
        seeds=5,
    )
    runs.add_grid("differs-stability", lambda d, r, epochs: -2 - d / 256 - 4 / epochs, seeds=4)
    tables = regenerate(runs.root, ["13_discussion"])
    yes, no = ("supported", ""), ("not supported", "")
    assert get_verdicts(tables, "agrees-table")[:5] == [yes] * 5
    assert get_verdicts(tables, "differs-table") == [no] * 6
    verdict, seeds = get_verdicts(tables, "close-table")[0]
    assert verdict == "undecided" and seeds.startswith(("about ", "over "))
    assert get_verdicts(tables, "two-table") == [("needs three seeds", "")] * 6
    assert get_verdicts(tables, "agrees-stability") == [yes] * 8
    assert get_verdicts(tables, "differs-stability") == [no] * 7 + [yes]


def test_second_stage_claims_use_only_fresh_seeds_and_tables_only_the_first(regenerate, runs):
    runs.add_table("a-table")
    scores = {}
    for seed, name in itertools.product(range(2, 9), ("ksd-imq", "lejepa")):  # seed 2 is not fresh
        top1 = scores[name, seed] = 50 + 3 * (name == "ksd-imq") + runs.sample_noise()
        summary = {"precision": "fp32" if seed % 2 else "bf16"}
        runs.add(f"a-table-more/{name}{seed}", top1, regularizer=name, seed=seed, summary=summary)
    runs.add_grid("a-stability", lambda d, r, epochs: 2, horizons=(1, 3, 8))
    runs.add_grid("a-stability-more", lambda d, r, epochs: 2, seeds=7, slices=(16,))
    tables = regenerate(runs.root, ["10_table", "13_discussion"])
    rows = list(csv.DictReader(io.StringIO(tables["verdicts.csv"])))
    assert [row["Seeds"] for row in rows if "a-stability" in row["Study"]] == list("33333433")
    assert [row["Seeds"] for row in rows[:6]] == list("633333")
    assert [row["Stage"] for row in rows[:6]] == list("211111")
    expected = sum(scores["ksd-imq", seed] - scores["lejepa", seed] for seed in range(3, 9)) / 6
    # A stored score is a whole number of 3,925 images.
    assert float(rows[0]["Evidence"].split()[3]) == pytest.approx(expected, abs=0.03)
    assert "-more" not in tables["table1.csv"] + tables["other-runs.md"]


def test_the_verdicts_show_the_other_probe_and_name_what_they_leave_out(regenerate, runs):
    for seed, (name, lead) in itertools.product(range(5), {"ksd-imq": 2, "lejepa": 0}.items()):
        online = {"top1_online": 40 - 2 * lead + runs.sample_noise()}
        top1 = 50 + lead + runs.sample_noise()
        runs.add(f"a-table/{name}{seed}", top1, regularizer=name, seed=seed, summary=online)
    runs.add("mine/a", 50)
    tables = regenerate(runs.root, ["13_discussion"])
    first, second, *_ = csv.DictReader(io.StringIO(tables["verdicts.csv"]))
    assert first["Verdict"] == "supported"
    assert float(first["Online probe"].lstrip("'").split()[0]) == pytest.approx(-4, abs=0.4)
    assert (second["Verdict"], second["Evidence"], second["Seeds"]) == ("not run", "", "")
    assert re.search("speaks against.*IMQ kernel beats LeJEPA", tables["verdicts.md"])
    assert "**Not judged:** mine." in tables["verdicts.md"]


def test_the_seeds_needed_are_those_of_a_plain_t_test(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("KERJEPA_RUNS", str(runs.root))
    monkeypatch.setenv("KERJEPA_FIGURES", str(tmp_path))
    with warnings.catch_warnings(action="ignore"), plt.rc_context():
        namespace = runpy.run_path(str(paths.get_paper_directory() / "notebooks/13_discussion.py"))
    plt.close("all")
    for effect_size in (0.2, 0.5, 1.0):  # in standard deviations of one seed's difference
        expected = next(
            n for n in range(4, 1000) if stats.t.sf(effect_size * n**0.5, n - 1) <= 0.01
        )
        claim = namespace["Claim"]("", {"": Contrast(effect_size, 3, 1 / 3, 0)})
        assert claim.estimate_required_seeds(0.01) == f'about {expected}, for "supported"'


def test_a_setting_is_chosen_only_if_it_wins_on_fresh_seeds(regenerate, runs):
    for name, confirmed in {"ksd": 3, "mmd": 0, "lejepa": None}.items():
        for gamma, weight in [(g, w) for g in (0.25, 1, 4) for w in (0.25, 1, 4)]:
            scales = {"regularizer": name, "gamma_scale": gamma, "weight_scale": weight}
            best = gamma == weight == 4
            lead = 1 if confirmed is None else 3
            runs.add(f"a-search/{name}-{gamma}-{weight}", 50 + lead * best, holdout=True, **scales)
            for seed in (1, 2, 3) if confirmed is not None and gamma == weight >= 1 else ():
                top1 = 50 + confirmed * best + runs.sample_noise()
                runs.add(
                    f"a-search/{name}-{gamma}-{seed}s", top1, seed=seed, holdout=True, **scales
                )
    text = regenerate(runs.root, ["10_table"])["sensitivity.md"]
    rows = {line.split()[1]: line for line in text.splitlines() if line.startswith("| ")}
    assert "weight \u00d7 4, \u03b3 \u00d7 4" in rows["ksd"]
    assert [rows[name].split()[-2] for name in ("ksd", "mmd", "lejepa")] == [
        "best",
        "start",
        "start",
    ]


def test_the_other_chapters_recover_the_simulated_effects(regenerate, runs):
    runs.add_table(
        means={name: 50 + 2 * i for i, name in enumerate(["mmd", "ksd", "lejepa"], start=1)}
    )
    runs.add_grid("a-stability", lambda d, r, epochs: epochs if r == 16 else 0, seeds=2, dims=(16,))
    runs.add("a-levers/baseline", 70, minutes=1, holdout=True)
    runs.add("a-levers/hot", 60, minutes=1, holdout=True, lr=0.1)
    runs.add("timed/1", 80, preset="fast", minutes=1)
    runs.add("timed/held-out", 99, preset="fast", minutes=1, holdout=True)
    for size, seed in [(16, 0), (16, 1), (256, 0), (256, 1)]:
        common = {"batch_size": size, "seed": seed}
        runs.add(f"a-batch/a{size}{seed}", 60, regularizer="mmd-analytic", **common)
        runs.add(f"a-batch/b{size}{seed}", 60 - size / 8, regularizer="lejepa", slices=16, **common)
    tables = regenerate(runs.root, ["11_stability", "12_fast", "17_open_questions"])
    assert re.search(
        r"leads 16 slices by \+(0.9|1.0)\d ± \S+ at 1, .*\+(7.9|8.0)\d ± \S+ at 8 epochs",
        tables["stability.md"],
    )
    assert re.search(r"\| -(9.9|10.0)\d \| 60.0 \| hot \|", tables["levers.md"])
    assert "Our best is 80.0%, after 60 seconds" in tables["time-to-accuracy.md"]
    assert "| -1.00 | -1.00 | -1.00 | +1.00 | +1.00 |" in tables["prior-distance.md"]
    assert "-1.00 with that at 1, +1.00 with that at 5" in tables["few-labels.md"]
    assert re.search(
        r"is \+(1.99|2.0\d) .* at batch 16, and \+(31.99|32.0\d)", tables["batch-size.md"]
    )
    assert "keeps a clear lead" in tables["batch-size.md"]


def test_incomplete_sweeps_are_reported(regenerate, runs):
    runs.add("a-table/mmd", regularizer="mmd")
    runs.add("a-stability/a", 30, regularizer="mmd-analytic")
    runs.add("a-search/a", holdout=True, gamma_scale=2)
    runs.add("a-search/b", holdout=True, weight_scale=2)
    runs.add("a-levers/other", holdout=True, lr=0.1)
    runs.add("a-batch/a", regularizer="lejepa")
    unscored = dict.fromkeys(["top1_online", "top1_linear", "top1_knn"])
    dataset = {"name": "mine", "fingerprint": "0", "train": 9, "val": 0, "classes": 0}
    runs.add("mine/unlabelled", epochs=0, summary=unscored, record={"dataset": dataset})
    runs.add("a-table/exploded", regularizer="ksd", summary=unscored | {"health": "exploded"})
    tables = regenerate(runs.root)
    assert "| ksd | no score (1 unhealthy) |" in tables["table1.md"]
    assert get_verdicts(tables, "a-table") == [("not run", "")] * 6
    assert {"a-stability-mmd.pdf", "sensitivity-a-search.png", "a-batch.png"} <= set(tables)


def test_degraded_runs_and_unscored_epochs_are_tabulated(regenerate, runs):
    runs.add("a-table/mmd", 28, regularizer="mmd", summary={"health": "degraded"})
    path = runs.add("a-stability/a", regularizer="mmd-analytic", epochs=6) / "metrics.csv"
    online = [None, 40, None, 36, None, 50]
    pd.read_csv(path).assign(top1_online=online).to_csv(path, index=False)
    tables = regenerate(runs.root, ["10_table", "11_stability"])
    assert "| mmd | 28.0 (1 unhealthy) |" in tables["table1.md"]
    (row,) = csv.DictReader(io.StringIO(tables["a-stability.csv"]))
    assert (float(row["early"]), float(row["instability"])) == (40, 2)
