"""The layers in CONTRIBUTING.md: imports go downward, without cycles, and names are unique."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "kerjepa_core"
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted(PACKAGE.rglob("*.py"))
}
SYNTAX_TREES = {name: ast.parse(file.read_text()) for name, file in MODULES.items()}
SUBPACKAGES = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}

# What each subpackage may import, beside itself and the modules at the top of the package.
DEPENDENCIES = {"engine": set(), "data": set()}
DEPENDENCIES["losses"] = {"engine"}
DEPENDENCIES["training"] = DEPENDENCIES["normality"] = {"losses", "engine"}
DEPENDENCIES["diagnosis"] = DEPENDENCIES["normality"] | {"normality"}
DEPENDENCIES["storage"] = DEPENDENCIES["diagnosis"] | {"diagnosis", "training", "data"}
DEPENDENCIES["evaluation"] = DEPENDENCIES["results"] = DEPENDENCIES["storage"] | {"storage"}
DEPENDENCIES["run"] = DEPENDENCIES["evaluation"] | {"evaluation"}
DEPENDENCIES["sweep"] = DEPENDENCIES["run"] | {"run"}
DEPENDENCIES["cli"] = DEPENDENCIES["sweep"] | {"sweep"}


def find_imports(module):
    """Yield the package's modules that ``module`` imports, also in functions or for typing."""
    for node in ast.walk(SYNTAX_TREES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            for alias in node.names:
                name = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                if name.startswith("kerjepa_core"):
                    yield name if name in MODULES else name.rpartition(".")[0]


def get_layer(module):
    return [*module.split("."), "the whole package"][1]


@pytest.mark.parametrize("subpackage", sorted(SUBPACKAGES))
def test_imports_go_downward(subpackage):
    allowed = {subpackage, *DEPENDENCIES[subpackage], *(p.stem for p in PACKAGE.glob("*.py"))}
    for module in MODULES:
        if get_layer(module) == subpackage:
            assert set(map(get_layer, find_imports(module))) <= allowed, module


def test_top_level_modules_import_no_subpackage():
    for file in PACKAGE.glob("[a-z]*.py"):
        assert not set(map(get_layer, find_imports(f"kerjepa_core.{file.stem}"))) & SUBPACKAGES


def test_imports_have_no_cycle():
    graph = {module: set(find_imports(module)) - {module} for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)  # raises CycleError


def test_module_names_are_unique():
    """A command is named for its user, so it may share the name of what it calls."""
    files = [f for f in MODULES.values() if f.name != "__init__.py" and f.parent.name != "cli"]
    assert [name for name, count in Counter(f.name for f in files).items() if count > 1] == []


def test_class_names_are_unique():
    nodes = (node for tree in SYNTAX_TREES.values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
