"""Method labels and table output: distinct losses stay distinct, and names stay text."""

import html
import re

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import kerjepa_core as kj
from kerjepa_core import results
from kerjepa_core.results import tables

NAMES = ["a|b", "<b>x</b>", "*a* _b_ `c`", "[a](b)", "$x^2$ &amp; 5%", "a\\", "1e3", "007", "~~a~~"]


def test_published_table_lists_the_built_in_regularizers():
    assert tuple(results.PAPER.index) == kj.REGULARIZERS


@pytest.mark.parametrize(
    "reference", ["mine.py:lejepa", "x.py:SimCLR", "baselines.py:SimCLR", "sweeps/baselines.py:mmd"]
)
def test_custom_loss_keeps_its_full_reference(runs, reference):
    runs.add("a/custom", record={"label": reference})
    runs.add("a/ours", record={"label": "sweeps/baselines.py:SimCLR"})
    loaded = results.load_runs(runs.root)
    assert list(loaded.method) == [reference, "SimCLR"]
    assert loaded.family.isna().all()


def test_each_recipe_of_a_custom_loss_has_a_distinct_label(runs):
    versions = [("v1/loss.py:make", "1"), ("v2/loss.py:make", "1"), ("v2/loss.py:make", "2")]
    for index, (label, code) in enumerate(versions):
        for seed in (0, 1):
            runs.add(
                f"a/{index}-{seed}", seed=seed, record={"label": label, "loss": {"code": code}}
            )
    labelled = results.label_recipes(results.load_runs(runs.root))
    assert list(labelled.groupby("label").seed.agg(list)) == [[0, 1]] * 3


def test_zero_weight_control_is_labelled_no_regularizer(runs):
    runs.add("a/control", weight_scale=0)
    runs.add("a/default")
    labelled = results.label_recipes(results.load_runs(runs.root))
    assert list(labelled.label) == ["ksd-imq", "no regularizer"]


def test_integer_settings_are_formatted_without_a_decimal_point(runs):
    runs.add("mine/a", regularizer="lejepa", slices=16)
    runs.add("mine/b", regularizer="mmd")
    loaded = results.load_runs(runs.root).assign(backbone=["net-1.0", "net-1"])
    assert {"slices 16", "backbone net-1.0"} <= set(
        results.describe_varying_settings(loaded)[0].split(", ")
    )


@pytest.mark.parametrize("name", NAMES)
def test_markdown_cell_and_header_render_literally(name):
    text = tables.format_markdown(pd.DataFrame({name: [name], "next": ["two\nlines"]}))
    rendered = MarkdownIt("js-default", {"html": True}).render(text)
    cells = re.findall(r"<t[hd]>([^<]*)</t[hd]>", rendered)
    assert list(map(html.unescape, cells)) == [name, "next", name, "two lines"]


def test_markdown_rows_are_not_padded():
    text = tables.format_markdown(pd.DataFrame({"name": ["a", "longer"], "score": ["", "1.0"]}))
    assert text.splitlines()[2:] == ["| a |  |", "| longer | 1.0 |"]


def test_latex_special_characters_are_escaped():
    text = tables.format_latex(pd.DataFrame({"a_b": ["[x]", "*", r"\input{f} & 5% #|$", "1 ± 2"]}))
    rows = [line.removesuffix(r"\\").strip() for line in text.splitlines() if line.endswith(r"\\")]
    escaped_command = r"\textbackslash{}input\{f\} \& 5\% \#\textbar{}\$"
    assert rows == [r"a\_b", "{[}x]", "{*}", escaped_command, r"1 $\pm$ 2"]


def test_csv_cell_is_not_a_spreadsheet_formula(tmp_path):
    tables.save_csv(tmp_path / "t.csv", pd.DataFrame({"run": ["=1+1", "a"], "gain": [-1.0, 2.0]}))
    assert (tmp_path / "t.csv").read_text() == "run,gain\n'=1+1,-1\na,2\n"
