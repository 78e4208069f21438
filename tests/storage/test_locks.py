"""Only one process writes a run, with or without flock."""

import errno
import fcntl
import subprocess
import sys

import pytest

import kerjepa_core as kj
from kerjepa_core import files
from kerjepa_core.storage.run_files import lock_run_directory

HOLD_LOCK_WITHOUT_FLOCK = """
import errno, fcntl, pathlib, socket, sys, time
from kerjepa_core import files
from kerjepa_core.storage.run_files import lock_run_directory
def raise_unsupported(*_): raise OSError(errno.ENOSYS, "")
fcntl.flock, socket.gethostname, files.LEASE_SECONDS = raise_unsupported, lambda: "other-node", 2.0
with lock_run_directory(pathlib.Path(sys.argv[1])):
    print("locked", flush=True)
    time.sleep(60)
"""


def test_two_writers_cannot_share_a_run(tmp_path):
    with lock_run_directory(tmp_path), pytest.raises(OSError, match="Another process"):
        kj.train(kj.Config(preset="demo", epochs=0), tmp_path, progress=False)


@pytest.mark.slow
def test_without_flock_the_lock_is_held_by_a_live_process_and_not_a_dead_one(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(files, "LEASE_SECONDS", 2.0)
    command = [sys.executable, "-c", HOLD_LOCK_WITHOUT_FLOCK, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "locked\n"
            with pytest.raises(OSError, match="Another process"), lock_run_directory(tmp_path):
                pass
        finally:
            process.kill()
    with lock_run_directory(tmp_path):
        assert b"other-node" not in (tmp_path / "run.lease.lock").read_bytes()
