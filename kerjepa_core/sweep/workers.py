"""Long-lived worker processes, each bound to one device, that train a sweep's runs in order."""

import atexit
import math
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from joblib.externals import loky

from kerjepa_core.sweep.engines import Engine, TrainFunction
from kerjepa_core.sweep.plan import SweepJob

# After any other exception, such as a CUDA error, the worker's process is replaced.
RECOVERABLE_ERRORS = {"ValueError", "FileExistsError"}
# The time between SIGTERM and SIGKILL, in which a run saves its checkpoint.
SHUTDOWN_TIMEOUT_SECONDS = 10


class JobFailure(NamedTuple):
    """Why a run failed. If ``recoverable``, its worker can train the next run."""

    reason: str
    traceback: str = ""
    recoverable: bool = False


def run_jobs(
    jobs: Sequence[SweepJob], environments: Sequence[dict[str, str]], *, engine: Engine
) -> Generator[tuple[SweepJob, JobFailure | None]]:
    """Train ``jobs`` in parallel. Closing the generator stops the workers.

    Args:
        jobs: The runs, in the order in which they start.
        environments: For each worker, the environment variables to set in its process.
        engine: How a worker trains a run.

    Yields:
        Each job as it ends, with its failure or None.
    """
    queue = deque(jobs)
    running: dict[Future[JobFailure | None], tuple[_Worker, SweepJob]] = {}
    with (
        tempfile.TemporaryDirectory(prefix="kerjepa-") as temp_directory,
        ExitStack() as exit_stack,
    ):

        def submit_next(worker: _Worker) -> None:
            if queue:
                job = queue.popleft()
                running[worker.submit(engine, Path(temp_directory), job)] = worker, job

        workers = [_Worker(environment) for environment in environments]
        for worker in workers:
            exit_stack.callback(worker.shut_down)
        try:
            for worker in workers:
                submit_next(worker)
            while running:
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                worker, job = running.pop(future)
                failure = _get_failure(future)
                if failure and not failure.recoverable:
                    worker.shut_down()
                submit_next(worker)
                yield job, failure
        finally:
            signalled = [future for future, (worker, _) in running.items() if worker.terminate()]
            wait(signalled, timeout=SHUTDOWN_TIMEOUT_SECONDS)


class _Worker:
    """A pool of one process, so that a crash fails one run only. It starts on ``submit``."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.executor: loky.ProcessPoolExecutor | None = None

    def submit(
        self, engine: Engine, temp_directory: Path, job: SweepJob
    ) -> Future[JobFailure | None]:
        if self.executor is None:
            # loky sets `env` before the first import, which sizes the thread pools.
            self.executor = loky.ProcessPoolExecutor(
                1, initializer=_initialize_process, initargs=(os.getpid(),), env=self.environment
            )
            self.pid_future = self.executor.submit(os.getpid)
        self.job_future: Future[JobFailure | None] = self.executor.submit(
            _train_job, engine, temp_directory, job
        )
        return self.job_future

    def terminate(self) -> bool:
        """Send SIGTERM to the process if it is training. Return whether it was sent."""
        if self.job_future.done() or not self.pid_future.done():
            return False
        with suppress(ProcessLookupError):
            os.kill(self.pid_future.result(), signal.SIGTERM)
        return True

    def shut_down(self) -> None:
        """End the process. If it is still training, kill it and its children."""
        if self.executor is not None:
            self.executor.shutdown(kill_workers=not self.job_future.done())
            self.executor = None


def _get_failure(future: Future[JobFailure | None]) -> JobFailure | None:
    try:
        return future.result()
    except loky.BrokenProcessPool as error:  # its message has the exit code and the usual causes
        return JobFailure(" ".join(str(error).split()), traceback.format_exc())


def _initialize_process(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent turns Ctrl-C into SIGTERM
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    # loky treats memory growth as a leak and restarts the worker, which discards its caches.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Release the GPU if the sweep gets SIGKILL."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


@cache
def _start_engine(engine: Engine, temp_directory: Path) -> TrainFunction:
    exit_stack = ExitStack()
    atexit.register(exit_stack.close)
    return exit_stack.enter_context(engine(temp_directory))


def _train_job(engine: Engine, temp_directory: Path, job: SweepJob) -> JobFailure | None:
    try:
        _start_engine(engine, temp_directory)(job)
    except BaseException as error:
        # papermill wraps the notebook's exception, and keeps its type name and message.
        error_type = getattr(error, "ename", type(error).__name__)
        reason = f"{error_type}: {getattr(error, 'evalue', error)}"
        return JobFailure(reason, traceback.format_exc(), error_type in RECOVERABLE_ERRORS)
    return None
