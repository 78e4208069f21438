"""The guide's index and the notebooks' links refer to files, headings and tests that exist."""

import re

import pytest

from kerjepa_core import paths
from kerjepa_core.notebooks import find_scripts, read_script

ROOT = paths.get_paper_directory()
PROSE = {
    script.stem: "\n".join(c.source for c in read_script(script).cells if c.cell_type == "markdown")
    for script in find_scripts()
}
GUIDE = PROSE["00_guide"]


def get_jupyter_anchors(path):
    """Return the anchors of a notebook or Markdown page as JupyterLab names them: with capitals."""
    text = PROSE[path.stem] if path.suffix == ".ipynb" else path.read_text("utf-8")
    return {heading.replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.M)}


def test_every_test_that_the_guide_names_exists():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    test_names = set(re.findall(r"`(test_\w+)`", GUIDE))
    assert test_names
    assert test_names <= set(re.findall(r"^def (test_\w+)", source, re.M))


def test_the_guide_lists_every_notebook():
    assert set(re.findall(r"\]\((\w+)\.ipynb", GUIDE)) == set(PROSE) - {"00_guide"}


@pytest.mark.parametrize("stem", list(PROSE)[1:])
def test_the_guide_lists_every_figure_in_order(stem):
    figure_cells = re.findall(rf"^\| \[.*\]\({stem}\.ipynb.*?\) \|.*?\|(.*?)\|", GUIDE, re.M)
    assert re.findall(r"[^, ]+", " ".join(figure_cells)) == re.findall(
        r"\*\*Figure (\d+\.\d)\.\*\*", PROSE[stem]
    )


def test_every_link_from_the_manual_to_a_notebook_section_resolves():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    links = re.findall(r"(\w+\.ipynb)#([^)\s]+)\)", manual)
    assert links
    for name, anchor in links:
        assert anchor in get_jupyter_anchors(ROOT / "notebooks" / name), name


@pytest.mark.parametrize("stem", PROSE)
def test_every_link_from_a_notebook_resolves_in_jupyterlab(stem):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", PROSE[stem]):
        name, _, anchor = target.partition("#")
        path = ROOT / "notebooks" / (name or f"{stem}.ipynb")
        assert path.is_file(), target
        assert not anchor or anchor in get_jupyter_anchors(path), target
