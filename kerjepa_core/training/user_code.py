"""Importing the user's code from a reference of the form FILE.py:NAME or MODULE:NAME."""

import hashlib
import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from kerjepa_core.choices import check_choice
from kerjepa_core.paths import expand_user_path

_INSTALL_PREFIXES = {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}


def is_code_reference(name: str) -> bool:
    """Return whether ``name`` has the form FILE.py:NAME or MODULE:NAME."""
    return ":" in name


def call_reference(reference: str, kwargs: dict[str, Any]) -> tuple[Any, dict[str, str | None]]:
    """Import ``reference`` and call its NAME with ``kwargs``.

    Returns:
        The call's result, and digests of the source: ``code`` for the file that defines NAME, and
        ``helper_code`` for the modules that a FILE.py imported from its own directory, if any.
    """
    source, _, name = reference.rpartition(":")

    def call(module: ModuleType) -> Any:
        check_choice("name", name, [n for n in dir(module) if n == name or n[0] != "_"])
        return getattr(module, name)(**kwargs)

    if not source.endswith(".py"):
        module = importlib.import_module(source)
        file = getattr(module, "__file__", None)
        return call(module), {"code": file and _hash_files([Path(file)])}
    path = expand_user_path(source).resolve()
    with _import_from_directory(path.parent) as helper_files:
        result = call(_execute_file(path))
    digests: dict[str, str | None] = {"code": _hash_files([path])}
    if helper_files:
        digests["helper_code"] = _hash_files(helper_files)
    return result, digests


def _execute_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"kerjepa_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _import_from_directory(directory: Path) -> Iterator[list[Path]]:
    """Make the modules in ``directory`` importable, as for a script, and import them afresh.

    ``sys.modules`` may hold an outdated version of such a module, or another directory's module of
    the same name. On exit, the yielded list holds the files that were imported from ``directory``.
    """
    importlib.invalidate_caches()
    names = {module.name for module in pkgutil.iter_modules([str(directory)])}
    names |= {path.name for path in directory.iterdir() if path.is_dir()}  # namespace packages
    names -= {"kerjepa_core", "__main__"}

    def find_user_modules() -> dict[str, Path]:
        modules = [(n, m) for n, m in list(sys.modules.items()) if n.partition(".")[0] in names]
        return {name: path for name, module in modules if (path := _get_user_path(module))}

    evicted = {name: (sys.modules.pop(name), path) for name, path in find_user_modules().items()}
    imported_files: list[Path] = []
    dont_write_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # a .pyc hides an edit made within the same second
    sys.path.insert(0, str(directory))
    try:
        yield imported_files
        imported_files += [
            path for _, path in sorted(find_user_modules().items()) if path.is_file()
        ]
    finally:
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = dont_write_bytecode
        for name, (module, path) in evicted.items():
            if path.is_relative_to(directory):
                sys.modules.setdefault(name, module)


def _get_user_path(module: ModuleType) -> Path | None:
    """Return a module's file or a namespace package's directory; None if it is installed."""
    location = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    path = Path(location).resolve()
    is_installed = "site-packages" in path.parts or any(
        path.is_relative_to(prefix / sys.platlibdir) for prefix in _INSTALL_PREFIXES
    )
    return None if is_installed or not location else path


def _hash_files(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
