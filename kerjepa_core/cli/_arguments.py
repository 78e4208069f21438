"""Arguments and path checks shared by the commands that read a run. Does not import torch."""

import argparse
import tempfile
from pathlib import Path

from kerjepa_core.paths import expand_user_path


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument RUN."""
    parser.add_argument(
        "run", type=expand_user_path, metavar="RUN", help="a run directory, finished or not"
    )


def add_encoder_arguments(parser: argparse.ArgumentParser) -> None:
    """Add RUN and the options for applying its encoder to images."""
    add_run_argument(parser)
    add = parser.add_argument
    add("--skip-broken", action="store_true", help="skip images that cannot be decoded")
    add("--labels", metavar="FILE[:COLUMN]", help="a table of file names and classes, or none")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("--precision", choices=("fp32", "bf16"), default="fp32", help="(default: fp32)")


def parse_positive_int(text: str) -> int:
    """Convert an argument to an integer of at least 1, as an argparse ``type``."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def check_run(run: Path, *, needs_weights: bool = True) -> None:
    """Raise ValueError unless ``run`` is a readable run, with weights if ``needs_weights``."""
    from kerjepa_core.storage import records, run_files

    records.read_config(run)
    if needs_weights:
        run_files.find_weights(run)


def prepare_output(path: Path, suffix: str, run: Path) -> None:
    """Validate an output file before the command does any work, and create its directory.

    Args:
        path: The file to be written. It must not be a file of any run, or of an exported model.
        suffix: Its required suffix, in lower case and with the dot.
        run: The run that the command reads, whose files may be symbolic links to ``path``.
    """
    from kerjepa_core.storage import records, run_files

    if path.suffix.lower() != suffix or path.is_dir():
        raise ValueError(f"--out must name a {suffix} file, got {path}.")
    run_files.check_not_run_file(path)
    protected = [run / name for name in records.RUN_FILES]
    if (path.parent / records.TIMM_WEIGHTS).exists():
        protected.append(path.parent / records.CONFIG)
    for file in protected:
        if file.exists() and path.exists() and file.samefile(path):
            raise ValueError(f"--out must not replace {file}. Choose another --out.")
    create_output_directory(path.parent)


def create_output_directory(directory: Path) -> None:
    """Create ``directory`` if it is missing, and raise OSError unless it is writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(
            f"Cannot use {directory} as a directory for --out: {error.strerror}."
        ) from None
