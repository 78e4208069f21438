"""Executing the paper's notebooks from their scripts, with the same bytes on every rerun."""

import base64
import hashlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import jupytext
import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from PIL import Image

from kerjepa_core import paths
from kerjepa_core.files import write_atomically

# No version numbers: they would change the file from one environment to the next.
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}


@dataclass(frozen=True)
class ExecutionResult:
    """The result of executing one notebook."""

    name: str
    seconds: float
    error: str | None  # the failing cell and its traceback


class IsolatedKernelManager(AsyncKernelManager):
    """Starts a kernel in this interpreter, whatever kernels the user has registered.

    Args:
        prefix: The path, without a suffix, of the connection file and any Unix sockets.
        ipc: Use Unix sockets, whose paths are limited to about 100 bytes, and not encrypted TCP.
    """

    def __init__(self, prefix: Path, *, ipc: bool = False) -> None:
        transport = {"transport": "ipc", "ip": str(prefix)}
        super().__init__(
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=f"{prefix}.json",
            **(transport if ipc else {"transport_encryption": "auto"}),
        )
        self._clients: list[Any] = []

    def client(self, **kwargs: Any) -> Any:
        self._clients.append(super().client(**kwargs))
        return self._clients[-1]

    def close_clients(self) -> None:
        """Close the sockets that papermill leaves open on a kernel that it did not start."""
        while self._clients:
            self._clients.pop().stop_channels()


def find_scripts(only: Sequence[str] = ()) -> list[Path]:
    """List the notebooks' ``.py`` scripts.

    Args:
        only: Numbers, names or paths of the notebooks to select. The default is all.

    Returns:
        The scripts in reading order.
    """
    scripts = sorted((paths.get_paper_directory() / "notebooks").glob("[0-9][0-9]_*.py"))
    by_key = {key: path for path in scripts for key in (path.stem[:2], path.stem[3:], path.stem)}
    selected = set()
    for query in only:
        key = Path(query).stem.zfill(2)
        if key not in by_key:
            names = ", ".join(script.stem for script in scripts)
            raise ValueError(f"There is no notebook {query!r}. Choose from {names}.")
        selected.add(by_key[key])
    return sorted(selected) or scripts


def read_script(script: Path) -> nbformat.NotebookNode:
    """Parse a ``.py`` script.

    Args:
        script: A notebook in jupytext's percent format.

    Returns:
        The unexecuted notebook. A cell's id hashes its source, so an edit changes no other id.
    """
    notebook = jupytext.reads(script.read_text(encoding="utf-8-sig"), fmt="py:percent")
    notebook.metadata = nbformat.from_dict(METADATA)
    occurrences: Counter[str] = Counter()
    for cell in notebook.cells:
        occurrences[cell.source] += 1
        cell.id = hashlib.sha256(f"{occurrences[cell.source]}{cell.source}".encode()).hexdigest()[
            :8
        ]
        cell.metadata = {key: value for key, value in cell.metadata.items() if key == "tags"}
    return notebook


def execute_script(
    script: Path,
    output_directory: Path,
    temp_directory: Path,
    environment: dict[str, str],
    stop: Event,
) -> ExecutionResult:
    """Execute one script in a new kernel.

    Args:
        script: The notebook's ``.py`` script.
        output_directory: Its ``.ipynb`` is written here, and only on success.
        temp_directory: The kernel's working directory.
        environment: The kernel's environment variables.
        stop: Once set, execution is cancelled before the next cell.

    Returns:
        The wall time, and the error of a failing cell.
    """

    def raise_if_stopped(**_: object) -> None:
        if stop.is_set():
            raise CancelledError

    start = time.monotonic()
    notebook = read_script(script)
    kernel = IsolatedKernelManager(temp_directory / script.stem)
    client = NotebookClient(notebook, km=kernel, record_timing=False, coalesce_streams=True)
    client.on_cell_start = raise_if_stopped
    try:
        client.execute(cwd=temp_directory, env=environment, cleanup_kc=True)
    except (CellExecutionError, DeadKernelError) as error:
        message = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
        return ExecutionResult(script.stem, time.monotonic() - start, message)
    notebook.metadata = nbformat.from_dict(METADATA)
    _clean_outputs(notebook.cells)
    with write_atomically(output_directory / f"{script.stem}.ipynb") as temporary:
        nbformat.write(notebook, temporary)
    return ExecutionResult(script.stem, time.monotonic() - start, None)


def _clean_outputs(cells: Sequence[nbformat.NotebookNode]) -> None:
    """Drop progress bars, compress figures, and set each figure's caption as its alt text."""
    for cell, next_cell in zip(cells, [*cells[1:], None], strict=True):
        if "remove-output" in cell.metadata.get("tags", []):
            cell.outputs = []
        for output in cell.get("outputs", []):
            if "image/png" in output.get("data", {}):
                output.data["image/png"] = _compress_png(output.data["image/png"])
                if next_cell and next_cell.source.startswith("**Figure"):
                    output.metadata["alt"] = _strip_markdown(next_cell.source.partition("\n\n")[0])


def _strip_markdown(markdown: str) -> str:
    unlinked = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", markdown)
    return " ".join(re.sub(r"[*`$\\]", "", unlinked).split())


def _compress_png(encoded: str) -> str:
    """Re-encode a base64 PNG with a 256-colour palette, in about a third of the bytes."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    file = io.BytesIO()
    image.quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def _get_kernel_environment(figures: Path, temp_directory: Path) -> dict[str, str]:
    """Confine a kernel's writes to these two directories, and ignore user configuration."""
    return os.environ | {
        "KERJEPA_FIGURES": str(figures),
        "KERJEPA_RUNS": str(paths.get_runs_directory().resolve()),
        "KERJEPA_CACHE": str(temp_directory / "cache"),
        "IPYTHONDIR": str(temp_directory / "ipython"),
        "MPLCONFIGDIR": str(temp_directory / "matplotlib"),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        # One thread on the CPU fixes the order of every sum, on any machine's core count.
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }


def reproduce(
    scripts: Sequence[Path], out: Path | None = None, jobs: int = 1
) -> Iterator[ExecutionResult]:
    """Execute notebooks concurrently, and regenerate their tables and figures.

    Args:
        scripts: The notebooks' ``.py`` scripts.
        out: Write to ``out/notebooks`` and ``out/figures``. The default is the checkout.
        jobs: The number of concurrent kernels.

    Yields:
        Each notebook's outcome, in order of completion.
    """
    if out is None and paths.get_paper_directory().is_relative_to(Path(__file__).parent):
        raise ValueError("This is an installed copy, not a checkout. Pass --out DIR.")
    if os.environ.get("KERJEPA_RUNS") and not paths.get_runs_directory().is_dir():
        raise FileNotFoundError(
            f"KERJEPA_RUNS names {paths.get_runs_directory()}, which is not a directory."
        )
    root = paths.expand_user_path(out or paths.get_paper_directory()).resolve()
    has_figures_override = not out and os.environ.get("KERJEPA_FIGURES")
    figures = paths.get_figures_directory().resolve() if has_figures_override else root / "figures"
    (root / "notebooks").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".scratch-", dir=root if out else None
    ) as temp_directory:
        # Matplotlib announces a slow first scan of the fonts; keep that out of the outputs.
        environment = _get_kernel_environment(figures, Path(temp_directory))
        subprocess.run([sys.executable, "-c", "import matplotlib.font_manager"], env=environment)
        pool, stop = ThreadPoolExecutor(jobs), Event()
        arguments = root / "notebooks", Path(temp_directory), environment, stop
        try:
            futures = [pool.submit(execute_script, script, *arguments) for script in scripts]
            for future in as_completed(futures):
                yield future.result()
        finally:  # kernels do not get Ctrl-C, so end each after its current cell
            stop.set()
            pool.shutdown(cancel_futures=True)
