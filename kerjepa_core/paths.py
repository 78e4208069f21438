"""The directories of notebooks, run records, figures and caches, from any working directory."""

import os
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading ``~``, which a shell leaves unexpanded in ``--out=~/runs``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's fails on a name like ~draft)


def get_paper_directory() -> Path:
    """Return the parent of ``notebooks/`` and ``runs/``: the checkout, or the copy in a wheel."""
    bundled = _PACKAGE_DIRECTORY / "paper"
    return bundled if bundled.is_dir() else _PACKAGE_DIRECTORY.parent


def get_runs_directory() -> Path:
    """Return the directory of the runs that the notebooks read; ``KERJEPA_RUNS`` overrides it."""
    return expand_user_path(os.environ.get("KERJEPA_RUNS") or get_paper_directory() / "runs")


def get_figures_directory() -> Path:
    """Return where the notebooks write tables and figures; ``KERJEPA_FIGURES`` overrides it.

    Git ignores the default, so running a notebook changes no tracked file. ``kerjepa reproduce``
    writes to ``figures/``.
    """
    return expand_user_path(
        os.environ.get("KERJEPA_FIGURES") or get_paper_directory() / "out" / "figures"
    )


def get_cache_directory() -> Path:
    """Return the directory of downloads and decoded images; ``KERJEPA_CACHE`` overrides it."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return expand_user_path(os.environ.get("KERJEPA_CACHE") or cache_home / "kerjepa")
