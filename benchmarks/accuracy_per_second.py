"""Accuracy against core-seconds of training: preset cpu beside lightly's SimCLR, in one run.

    python benchmarks/accuracy_per_second.py --data DIR --runs out/cpu-minutes     # an hour
    python benchmarks/accuracy_per_second.py --data DIR --overhead     # only the longest command

Give it an idle machine. Our points are `kerjepa train --preset cpu --minutes M`, timed as whole
commands with the images already decoded. The peer has the settings that accuracy_peer.py found.
Both use every core, and the same linear probe on the validation images.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import accuracy_peer
import lightly
import torch

from kerjepa_core.data import load_dataset
from kerjepa_core.storage import records
from kerjepa_core.training import hardware

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "benchmarks" / "results" / "accuracy_per_second.json"
KERJEPA_BUDGETS = (20, 120, 600)  # seconds, with three seeds each
PEER_BUDGETS = (20, 240)  # with one


def run_kerjepa(data: str, seconds: int, seed: int, runs: Path) -> dict[str, Any]:
    out = runs / f"seconds-{seconds}_seed-{seed}"
    command = [sys.executable, "-m", "kerjepa_core", "train", "--preset", "cpu", "--data", data]
    command += ["--minutes", str(seconds / 60), "--seed", str(seed), "--out", str(out)]
    started = time.perf_counter()
    subprocess.run([*command, "--device", "cpu"], check=True)
    command_seconds, summary = time.perf_counter() - started, records.read_run(out).summary
    measured = {"seconds": summary["train_seconds"], "command_seconds": round(command_seconds, 1)}
    return measured | {"linear": summary["top1_linear"], "start": summary["start_linear"]}


def measure_accuracies(data: str, runs: Path) -> None:
    load_dataset(data, size=96)
    recipe, rows = accuracy_peer.read_best_recipe(), []
    metadata = {
        "device": hardware.get_device_name(accuracy_peer.CPU),
        "cores": torch.get_num_threads(),
    }
    metadata |= {
        "lightly": lightly.__version__,
        "peer": recipe._asdict(),
        **records.get_provenance(),
    }
    points = [("ours", seconds, seed) for seconds in KERJEPA_BUDGETS for seed in range(3)]
    for method, seconds, seed in sorted(
        points + [("lightly", s, 0) for s in PEER_BUDGETS], key=lambda p: p[1]
    ):
        if method == "ours":
            result = run_kerjepa(data, seconds, seed, runs)
        else:
            result = accuracy_peer.train_simclr(
                recipe, data, seconds, holdout=False, clock=time.perf_counter
            )
        rows.append({"who": method, "budget": seconds, "seed": seed} | result)
        print(rows[-1], flush=True)
        records.write_json(RECORD, metadata | {"rows": rows})


def measure_overhead(data: str, runs: Path) -> None:
    """Time start-up, loading and scoring for the longest run, whose network is the largest."""
    load_dataset(data, size=96)
    metadata = {"device": hardware.get_device_name(accuracy_peer.CPU), **records.get_provenance()}
    records.write_json(
        RECORD.with_name("cpu_overhead.json"),
        metadata | run_kerjepa(data, KERJEPA_BUDGETS[-1], 3, runs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="imagenette")
    parser.add_argument("--runs", type=Path, default=Path("out/cpu-minutes"))
    parser.add_argument("--overhead", action="store_true")
    args = parser.parse_args()
    benchmark = measure_overhead if args.overhead else measure_accuracies
    benchmark(args.data, args.runs)


if __name__ == "__main__":
    main()
