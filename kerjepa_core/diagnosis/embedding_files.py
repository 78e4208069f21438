"""Load embeddings from array files and tables, without unpickling anything."""

import csv
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from safetensors import SafetensorError, safe_open

from kerjepa_core import spreadsheets
from kerjepa_core.diagnosis.embedding_tables import TableOptions, read_embedding_table

# In order of preference. `kerjepa embed` writes the first two; only the first is regularized.
DEFAULT_KEYS = ("projections", "features", "embeddings")


class LoadedEmbeddings(NamedTuple):
    """An array or tensor, with its key in an archive or the columns dropped from a table."""

    array: Any
    key: str | None = None
    dropped_columns: tuple[str, ...] = ()


def load_embeddings(
    path: Path, key: str | None = None, table_options: TableOptions | None = None
) -> LoadedEmbeddings:
    """Load the embeddings in a file.

    Args:
        path: A .npy, .npz, .safetensors, .csv, .tsv or .txt file.
        key: The array to read from an archive. By default the first of `DEFAULT_KEYS` that is
            present, or else the only matrix.
        table_options: Overrides of a table's inferred delimiter, header and columns.

    Returns:
        The embeddings, whose shape is not validated here. A .npy file is memory-mapped.
    """
    table_options = table_options or TableOptions()
    validate_file(path, key, table_options)
    suffix = path.suffix.lower()
    try:
        if suffix in spreadsheets.SUFFIXES:
            array, dropped_columns = read_embedding_table(path, table_options)
            return LoadedEmbeddings(array, dropped_columns=dropped_columns)
        if suffix == ".npy":
            return LoadedEmbeddings(np.lib.format.open_memmap(path, mode="r"))
        if suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                key = _select_key(archive.files, lambda name: _get_npz_ndim(archive, name), key)
                return LoadedEmbeddings(archive[key], key)
        with safe_open(path, framework="pt") as tensors:
            names = list(tensors.keys())
            key = _select_key(names, lambda name: len(tensors.get_slice(name).get_shape()), key)
            return LoadedEmbeddings(tensors.get_tensor(key), key)
    except (ValueError, EOFError, BadZipFile, csv.Error, zlib.error, SafetensorError) as error:
        raise ValueError(f"Cannot read embeddings from {path}: {error}") from error


def validate_file(path: Path, key: str | None, table_options: TableOptions) -> None:
    """Raise if ``path`` is missing or unsupported, or an option does not apply to its type."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Pass the file that `kerjepa embed` writes.")
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".safetensors", *spreadsheets.SUFFIXES):
        message = f"Expected a .npy, .npz, .safetensors, .csv or .tsv file, got {path.name}."
        if suffix in (".pt", ".pth", ".pkl", ".pickle"):
            message += (
                " Pickles can run code, so they are not read: save the array with numpy.save."
            )
        raise ValueError(message)
    if key is not None and suffix not in (".npz", ".safetensors"):
        raise ValueError(f"--key requires a .npz or .safetensors file, got {path.name}.")
    if table_options != TableOptions() and suffix not in spreadsheets.SUFFIXES:
        raise ValueError(
            "--delimiter, --header, --drop-columns and --keep-columns require a .csv, .tsv or "
            f".txt file, got {path.name}."
        )
    path.stat()  # raises FileNotFoundError


def _select_key(names: list[str], get_ndim: Callable[[str], int], key: str | None) -> str:
    """Return ``key``, or else the first default key in ``names``, or else the only matrix's."""
    if key is not None:
        candidates = [name for name in names if name == key]
    else:
        default = [name for name in DEFAULT_KEYS if name in names][:1]
        candidates = default or [name for name in names if len(names) == 1 or get_ndim(name) == 2]
    if len(candidates) != 1:
        problem = "the array to use is ambiguous" if key is None else f"there is no {key!r}"
        raise ValueError(f"{problem}. Choose one of {names} with --key.")
    return candidates[0]


def _get_npz_ndim(archive: np.lib.npyio.NpzFile, name: str) -> int:
    try:
        return np.ndim(archive[name])
    except ValueError:  # pickled objects, such as file names saved with the embeddings
        return 0
