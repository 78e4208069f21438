"""A sweep's overhead per run, compared with a shell loop over papermill.

python benchmarks/sweep_overhead.py    # rewrites benchmarks/results/sweep_overhead.json
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import jupytext
from data_common import RESULTS_DIRECTORY, describe_machine

from kerjepa_core.paths import get_paper_directory

RUNS = 5
PROTOCOL = (
    f"{RUNS} seeds of preset demo for one epoch, on one CPU thread. Overhead is wall time less the "
    "run's own training and scoring. first_run includes start-up; later_runs is the median."
)


def measure_overheads(commands: list[list[str]], out: Path) -> dict[str, float]:
    """Run ``commands``. A run ends when its summary is written, and starts at the previous end."""
    end_time, overheads = time.time(), []
    for command in commands:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(
            [sys.executable, "-m", *command], env=environment, check=True, capture_output=True
        )
    for path in sorted(out.rglob("summary.json")):
        summary, start_time, end_time = (
            json.loads(path.read_bytes()),
            end_time,
            path.stat().st_mtime,
        )
        overheads.append(end_time - start_time - summary["train_seconds"] - summary["eval_seconds"])
    return {"first_run": round(overheads[0], 2), "later_runs": round(median(overheads[1:]), 2)}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch, seconds = Path(name), {}
        sweep, notebook = scratch / "s.toml", scratch / "train.ipynb"
        sweep.write_text(f'preset = "demo"\nepochs = 1\nseed = {list(range(RUNS))}')
        jupytext.write(jupytext.read(get_paper_directory() / "notebooks" / "09_train.py"), notebook)
        for engine in ("direct", "papermill"):
            command = ["kerjepa_core", "sweep", str(sweep), "--engine", engine]
            out = scratch / engine
            seconds[f"sweep --engine {engine}"] = measure_overheads(
                [[*command, "--out", str(out)]], out
            )
        out = scratch / "loop"
        command = ["papermill", str(notebook), str(scratch / "done.ipynb"), "-k", "python3"]
        command += ["-l", "python", "-p", "preset", "demo", "-p", "epochs", "1"]
        loop = [[*command, "-p", "seed", f"{i}", "-p", "out", f"{out}/{i}"] for i in range(RUNS)]
        seconds["papermill, once for each run"] = measure_overheads(loop, out)
    record = {"protocol": PROTOCOL, **describe_machine("torch", "papermill"), "seconds": seconds}
    text = json.dumps(record, indent=2)
    (RESULTS_DIRECTORY / "sweep_overhead.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
