"""Atomic file writes and inter-process file locks."""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

LEASE_SECONDS = 30.0


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to ``path`` if the block succeeds."""
    temporary = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def find_partial_files(path: Path) -> list[Path]:
    """Return the temporary files that `write_atomically` left for ``path`` in killed processes."""
    return list(path.parent.glob(f".{glob.escape(path.stem)}.[0-9]*.partial{path.suffix}"))


@contextmanager
def acquire_lock(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold an exclusive lock, which is also released if this process dies.

    On a file system without ``flock``, the lock is a lease that this process keeps renewing.
    Another process can acquire it after `LEASE_SECONDS` without a renewal.

    Args:
        path: The lock file. It is created if missing, and never deleted.
        wait: Whether to block while another process holds the lock, or raise BlockingIOError.
    """
    # filelock.FileLock (tested with 4.7) cannot replace this. Without flock, the lock of a job that
    # was killed on another node never expires, so the run cannot resume; and it raises on ENOLCK.
    with path.open("a") as file, ExitStack() as exit_stack:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            from filelock import SoftFileLease, Timeout

            lease = SoftFileLease(path.with_suffix(".lease.lock"), lease_duration=LEASE_SECONDS)
            try:
                exit_stack.enter_context(lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS))
            except Timeout:
                raise BlockingIOError(f"Another process holds the lock {path}.") from None
        yield
