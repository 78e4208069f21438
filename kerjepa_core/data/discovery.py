"""Find the image files and tables under a directory."""

import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from kerjepa_core import spreadsheets

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}
    | {".avif", ".jp2", ".pbm", ".pgm", ".ppm", ".heic", ".heif"}
)
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_RUN_MARKERS = {"config.json", "metrics.csv"}


@dataclass
class FileListing:
    """The files under ``root``. An image's *name* is its POSIX path relative to ``root``."""

    root: Path
    signatures: dict[str, str] = field(default_factory=dict)
    """Each image's `os.stat` signature, which changes whenever the file does."""
    other_suffixes: Counter[str] = field(default_factory=Counter)
    """The number of visible files with each non-image suffix."""
    tables: list[str] = field(default_factory=list)
    """The relative paths of the CSV, TSV and text files."""

    @property
    def names(self) -> list[str]:
        """The image names, in the same order on every platform."""
        return sorted(self.signatures, key=normalize_unicode)


def normalize_unicode(name: str) -> str:
    """Convert to NFC: macOS stores an accented letter as two code points, other systems as one."""
    return unicodedata.normalize("NFC", name)


def escape_unprintable(text: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8, so that it can be printed."""
    return os.fsencode(text).decode(errors="backslashreplace")


def list_files(root: Path) -> FileListing:
    """List the files under ``root``, following symbolic links and skipping hidden entries."""
    listing = FileListing(root)
    _scan_directory(listing, os.fspath(root), "", frozenset())
    return listing


def _scan_directory(
    listing: FileListing, directory: str, prefix: str, ancestors: frozenset[str]
) -> None:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a symbolic link cycle
        return
    with os.scandir(directory) as iterator:
        entries = [e for e in iterator if e.name[0] != "." and e.name not in _SYSTEM_NAMES]
    if {entry.name for entry in entries} >= _RUN_MARKERS:  # a run's plots are not data
        entries = [entry for entry in entries if entry.name != "plots"]
    for entry in entries:
        suffix = "".join(entry.name.rpartition(".")[1:]).lower() if "." in entry.name else ""
        try:
            is_directory, stat = entry.is_dir(), entry.stat()
        except OSError as error:  # a dangling symbolic link
            if not suffix:
                raise OSError(f"Cannot follow {entry.path}: {error.strerror}.") from None
            is_directory, stat = False, entry.stat(follow_symlinks=False)
        if is_directory:
            _scan_directory(listing, entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})
        elif suffix in IMAGE_SUFFIXES and (entry.is_symlink() or entry.is_file()):
            # Copying tools can restore the modification time, but not the change time.
            listing.signatures[prefix + entry.name] = (
                f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
            )
        else:
            listing.other_suffixes[suffix or "no suffix"] += 1
            if suffix in spreadsheets.SUFFIXES and entry.is_file():
                listing.tables.append(prefix + entry.name)
