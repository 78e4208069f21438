"""Time and peak memory of decoding and streaming, up to ten times Imagenette's image count.

    python benchmarks/data_scale.py

Rewrites benchmarks/results/data_scale.json. Needs Linux and 11 GB of temporary disk space.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from data_common import RESULTS_DIRECTORY, describe_machine, write_photos

from kerjepa_core.data import load_dataset

IMAGENETTE_COUNT, SIZE, BATCH_SIZE = 13_394, 160, 256


def measure_seconds(name: str, work: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return {
        f"{name}_seconds": round(time.perf_counter() - wall, 2),
        f"{name}_cpu_seconds": round(time.process_time() - cpu, 2),
    }


def measure_loading(directory: Path) -> dict[str, float]:
    """Time two loads and one shuffled pass from disk."""
    record = measure_seconds("first_load", lambda: load_dataset(directory, size=SIZE))
    record |= measure_seconds("second_load", lambda: load_dataset(directory, size=SIZE))
    split = load_dataset(directory, size=SIZE).train

    (cache,) = Path(os.environ["KERJEPA_CACHE"]).rglob("*.npy")
    with cache.open("rb") as file:  # evict it from the page cache
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    order = np.random.default_rng(0).permutation(len(split))
    batches = np.array_split(order, len(order) // BATCH_SIZE)
    record |= measure_seconds(
        "shuffled_epoch", lambda: sum(len(split.read(batch)) for batch in batches)
    )

    return record | {
        "cache_mb": cache.stat().st_size // 10**6,
        "peak_memory_mb": get_peak_memory_mb(),
    }


def measure_training(directory: Path) -> dict[str, float]:
    """Time one epoch of a one-block ViT, with its probes."""
    from kerjepa_core.run.loop import train
    from kerjepa_core.training.config import Config

    vit = {"embed_dim": 48, "depth": 1, "num_heads": 2, "patch_size": 16}
    settings = {"backbone_args": vit, "image_size": 32, "views": 2, "epochs": 1, "device": "cpu"}
    config = Config(preset="demo", data=directory, stored_size=SIZE, **settings)
    record = measure_seconds(
        "train", lambda: train(config, directory.parent / "run", progress=False)
    )
    return record | {"train_peak_memory_mb": get_peak_memory_mb()}


def get_peak_memory_mb() -> int:
    kilobytes = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return round(kilobytes * 1024 / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--multiples", type=int, nargs="+", default=[1, 3, 10])
    records: list[dict[str, float]] = []
    for multiple in parser.parse_args().multiples:
        with tempfile.TemporaryDirectory() as scratch:
            directory = write_photos(
                Path(scratch) / "photos", multiple * IMAGENETTE_COUNT, (213, 160)
            )
            os.environ["KERJEPA_CACHE"] = f"{scratch}/cache"
            records.append({"images": multiple * IMAGENETTE_COUNT})
            for work in (measure_loading, measure_training):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                    records[-1] |= executor.submit(work, directory).result()
        print(records[-1], flush=True)
    protocol = (
        "Synthetic 213 x 160 JPEGs (hard links to 200 files, each link decoded) in 10 class "
        f"directories, stored at {SIZE} px. One process per size loads twice, then reads the "
        f"training split in shuffled batches of {BATCH_SIZE} after evicting the page cache. "
        "Another trains a one-block ViT for an epoch of two 32 px views on the CPU and probes it. "
        "Peak resident memory and CPU time are of that process (past two cores, workers decode)."
    )
    record = {"protocol": protocol, **describe_machine("numpy", "pillow"), "rows": records}
    (RESULTS_DIRECTORY / "data_scale.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
