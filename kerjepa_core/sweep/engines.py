"""The two ways in which a worker trains a run: through the training notebook, or directly.

Both keep one interpreter for all of a worker's runs, and with it decoded data and compiled code.
"""

import logging
import os
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

from kerjepa_core.choices import check_choice
from kerjepa_core.paths import get_paper_directory
from kerjepa_core.storage.run_files import get_latest_run
from kerjepa_core.sweep.plan import SweepJob

TrainFunction = Callable[[SweepJob], None]
Engine = Callable[[Path], AbstractContextManager[TrainFunction]]  # takes a temporary directory


def select_engine(name: str | None) -> Engine:
    """Look up an engine.

    Args:
        name: "papermill", "direct", or None for papermill if it is installed.

    Returns:
        A context manager that yields a function to train one job.
    """
    has_jupyter = all(map(find_spec, ["papermill", "jupytext", "ipykernel"]))
    name = name or ("papermill" if has_jupyter else "direct")
    check_choice("engine", name, ["papermill", "direct"])
    if name == "papermill" and not has_jupyter:
        raise ValueError("--engine papermill needs papermill, jupytext and ipykernel installed.")
    return _start_papermill_engine if name == "papermill" else _start_direct_engine


@contextmanager
def _start_direct_engine(temp_directory: Path) -> Iterator[TrainFunction]:
    """Call the training loop in this process, without importing Jupyter."""
    from kerjepa_core.run.health import UnhealthyRun
    from kerjepa_core.run.loop import train

    warnings.simplefilter("ignore", UnhealthyRun)  # the sweep lists unhealthy runs itself
    tqdm.set_lock(threading.RLock())  # the default is a named semaphore, which SIGTERM would leak

    def train_job(job: SweepJob) -> None:
        train(job.config, job.directory, overwrite=job.overwrite, progress=False)

    yield train_job


@contextmanager
def _start_papermill_engine(temp_directory: Path) -> Iterator[TrainFunction]:
    """Execute the training notebook for each run, and save it in the run as ``train.ipynb``."""
    import jupytext
    from jupyter_core.utils import run_sync
    from papermill import PapermillExecutionError, execute_notebook

    from kerjepa_core.notebooks import IsolatedKernelManager

    # papermill warns of each setting that the parameters cell does not list. Failures are raised.
    logging.disable(logging.ERROR)
    prefix = temp_directory / str(os.getpid())
    input_path, output_path = Path(f"{prefix}-in.ipynb"), Path(f"{prefix}-out.ipynb")
    jupytext.write(jupytext.read(get_paper_directory() / "notebooks" / "09_train.py"), input_path)
    # Unix sockets, since workers that start together can race for a TCP port.
    kernel = IsolatedKernelManager(prefix, ipc=sys.platform != "win32")

    def forward_signal(signal_number: int, _: object) -> None:
        """The kernel does the training, so it is the process that saves a checkpoint."""
        if pid := getattr(kernel.provisioner, "pid", None):
            os.kill(pid, signal_number)
        else:
            sys.exit(128 + signal_number)

    def train_job(job: SweepJob) -> None:
        output_options = {"out": str(job.directory.resolve()), "overwrite": job.overwrite}
        try:
            execute_notebook(
                input_path,
                output_path,
                parameters={"preset": None} | job.config.given | output_options,
                kernel_name="python3",
                language="python",
                km=kernel,
                progress_bar=False,
                request_save_on_cell_execute=False,
            )
        except PapermillExecutionError as error:
            if error.ename != "UnhealthyRun":  # an unhealthy run is a result
                raise
        finally:
            kernel.close_clients()
        shutil.move(output_path, get_latest_run(job.directory) / "train.ipynb")

    signal.signal(signal.SIGTERM, forward_signal)
    try:
        yield train_job
    finally:
        if kernel.has_kernel:
            run_sync(kernel.shutdown_kernel)(now=True)
