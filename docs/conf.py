"""Sphinx settings for the book. Its source directory is the repository; see book.mk."""

import re
import sys
import tomllib
from pathlib import Path
from typing import Any

from docutils import nodes

import kerjepa_core

# The reference documents each name as users write it, so that a search for kj.NAME finds it.
sys.modules |= {"kj": kerjepa_core, "kj.normality": kerjepa_core.normality}
FORMULAS = tomllib.loads(Path(__file__).with_name("book").joinpath("formulas.toml").read_text())

project = html_title = "KerJEPA"
author = "The KerJEPA repository's contributors"
extensions = [
    "myst_nb",
    "sphinx.ext.mathjax",
    "sphinx-mathjax-offline",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
]

root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "docs/book/api.rst",
    "notebooks/*.ipynb",
]
exclude_patterns = [".*", "_build", "data", "out"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # `kerjepa reproduce` has executed them
nb_render_markdown_format = "myst"
nb_code_prompt_show = "Show the code"
nb_code_prompt_hide = "Hide the code"

autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
default_role = "literal"

html_theme = "sphinx_book_theme"
html_theme_options = {
    "use_download_button": False,
    "navbar_persistent": [],  # the sidebar has the search box
    "footer_content_items": [],
}
html_static_path = ["book/static"]
html_css_files = ["book.css"]
html_js_files = [("book.js", {"defer": "defer"})]
html_extra_path = ["book/index.html"]
html_copy_source = False


def lowercase_anchors(app: Any, name: str, source: list[str]) -> None:
    """Convert JupyterLab's heading anchors, which keep capitals, to MyST's lower-case ones."""
    source[0] = re.sub(r"\.(ipynb|md)#[\w-]+", lambda link: link[0].lower(), source[0])


def set_figure_alt_text(app: Any, page: nodes.document) -> None:
    """Use each notebook figure's caption, the next paragraph, as its alternative text."""
    for image in page.findall(nodes.image):
        following_paragraphs = image.findall(
            nodes.paragraph, descend=True, siblings=True, ascend=True
        )
        text = next((paragraph.astext() for paragraph in following_paragraphs), "")
        if text.startswith("Figure"):
            image["alt"] = " ".join(text.split())


def format_docstring(
    app: Any, kind: str, name: str, member: Any, options: Any, lines: list[str]
) -> None:
    """Keep |x| from being read as a substitution, and add the typeset formula after the summary."""
    lines[:] = [line.replace("|", "\N{DIVIDES}") for line in lines]
    if formula := FORMULAS.get(name):
        index = [*lines, ""].index("")
        lines[index:index] = ["", ".. math::", "", *(f"   {x}" for x in formula.splitlines()), ""]


def setup(app: Any) -> None:
    app.connect("autodoc-process-docstring", format_docstring)
    app.connect("source-read", lowercase_anchors)
    app.connect("doctree-read", set_figure_alt_text)
