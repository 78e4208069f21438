"""Time image loading and the probes against torchvision's loader and scikit-learn's classifiers.

    python benchmarks/data_peers.py

Rewrites benchmarks/results/data_peers.json.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from data_common import RESULTS_DIRECTORY, describe_machine, write_photos
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from kerjepa_core.data import load_images
from kerjepa_core.evaluation.probes import knn_probe, linear_probe

IMAGE_SIZE, REPEAT_COUNT, VAL_COUNT = 160, 3, 3925


def time_implementations(task: str, functions: dict[str, Callable[[], float]]) -> dict[str, Any]:
    """Return each function's best time over interleaved repeats, and its result for comparison."""
    timings = {name: {"seconds": np.inf} for name in functions}
    for _ in range(REPEAT_COUNT):
        for name, function in functions.items():
            start = time.perf_counter()
            timings[name]["result"] = round(function(), 2)
            seconds = round(time.perf_counter() - start, 3)
            timings[name]["seconds"] = min(timings[name]["seconds"], seconds)
    print(task, timings, flush=True)
    return {"task": task} | timings


def benchmark_loading(image_count: int, shape: tuple[int, int], scratch: Path) -> dict[str, Any]:
    """Time one pass over synthetic JPEGs of ``shape`` (width, height), written to ``scratch``."""
    directory = write_photos(scratch / "photos", image_count, shape, 20)

    def load_with_kerjepa(empty_cache: bool) -> float:
        if empty_cache:
            os.environ["KERJEPA_CACHE"] = tempfile.mkdtemp(dir=scratch)
        split, *_ = load_images(directory, size=IMAGE_SIZE)
        return sum(len(split.read(slice(i, i + 64))) for i in range(0, image_count, 64))

    def load_with_torchvision(**options: Any) -> float:
        resize = v2.Resize((IMAGE_SIZE, IMAGE_SIZE), v2.InterpolationMode.BICUBIC)
        images = ImageFolder(directory, v2.Compose([resize, v2.PILToTensor()]), **options)
        return sum(len(x) for x, _ in DataLoader(images, 20, num_workers=joblib.cpu_count()))

    return time_implementations(
        f"one pass over {image_count} JPEGs of {shape[0]} x {shape[1]}",
        {
            "kerjepa, first": lambda: load_with_kerjepa(empty_cache=True),
            "kerjepa, later": lambda: load_with_kerjepa(empty_cache=False),
            "ImageFolder, Pillow": load_with_torchvision,
            "ImageFolder, decode_image": lambda: load_with_torchvision(
                loader=lambda path: decode_image(path, "RGB")
            ),
        },
    )


def benchmark_probes(
    n: int, d: int, class_count: int, *, correlated: bool = True
) -> list[dict[str, Any]]:
    """Time the linear and kNN probes on ``(n, d)`` features from Gaussian classes.

    Uncorrelated features are the best case for scikit-learn, whose L-BFGS has no preconditioner.
    """
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=n + VAL_COUNT)
    means = 0.5 * rng.normal(size=(class_count, d))
    mixing = rng.normal(size=(d, d)) / np.arange(1, d + 1)[:, None]
    noise = rng.normal(size=(len(labels), d))
    if correlated:
        x = ((means * (np.arange(d) < 40))[labels] + noise) @ mixing
    else:
        x = 0.5 * means[labels] + noise
    x = x.astype(np.float32)
    arrays = x[:n], labels[:n], x[n:], labels[n:]
    tensors = [torch.tensor(array) for array in arrays]
    linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    knn = KNeighborsClassifier(
        20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07)
    )

    def compare_probe(name: str, probe: Callable[..., float], classifier: Any) -> dict[str, Any]:
        task = f"{name} probe, {n} x {d}, {class_count} classes"
        return time_implementations(
            task if correlated else f"{task}, uncorrelated",
            {
                "kerjepa": lambda: probe(*tensors),
                "scikit-learn": lambda: 100 * classifier.fit(*arrays[:2]).score(*arrays[2:]),
            },
        )

    return [compare_probe("linear", linear_probe, linear), compare_probe("kNN", knn_probe, knn)]


def main() -> None:
    rows = benchmark_probes(9469, 384, 10) + benchmark_probes(30_000, 768, 100)
    rows += benchmark_probes(10_000, 384, 500) + benchmark_probes(
        10_000, 384, 500, correlated=False
    )
    for image_count, shape in ((3000, (213, 160)), (2000, (500, 375)), (80, (4000, 3000))):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(benchmark_loading(image_count, shape, Path(scratch)))
    protocol = (
        f"Best of {REPEAT_COUNT} interleaved repeats, wall time. Loading: synthetic photos to "
        f"uint8 batches at {IMAGE_SIZE} px on all cores; the result is the image count. Probes: "
        f"synthetic features, correlated unless stated, {VAL_COUNT} validation samples, "
        f"{torch.get_num_threads()} threads; the result is top-1."
    )
    environment = describe_machine("torch", "torchvision", "pillow", "scikit-learn")
    record = {"protocol": protocol, **environment, "rows": rows}
    (RESULTS_DIRECTORY / "data_peers.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
