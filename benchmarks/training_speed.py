"""Time an epoch of a preset beside the usual recipe, in one run on one device.

    python benchmarks/training_speed.py --data DIR [--preset paper] [--out FILE.json]

The usual recipe is eager timm under autocast, with torchvision v2 views of the image files made
in loader workers. Both train the same encoder on the same loss. Each one's first epoch warms up
and is left out; neither time includes evaluation.
"""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import kerjepa_core as kj
from kerjepa_core.data import builtin
from kerjepa_core.storage import records
from kerjepa_core.training import hardware, views
from kerjepa_core.training.model import Encoder


def stack_views(transform: v2.Transform, count: int, image: Any) -> Tensor:
    return torch.stack([transform(image) for _ in range(count)])


def time_baseline_epochs(config: kj.Config, epochs: int, workers: int) -> list[float]:
    """Train with eager timm and a torchvision DataLoader; return the seconds of each epoch."""
    device = hardware.select_device(config.device)
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(config.image_size, scale=(config.crop_scale, 1)),
            v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], config.jitter),
            v2.RandomGrayscale(config.grey),
            v2.RandomApply([v2.GaussianBlur(7, (0.1, 2))], config.blur),
            v2.RandomSolarize(128, config.solarize),
            v2.RandomHorizontalFlip(config.flip),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(views.MEAN, views.STD),
        ]
    )
    images = ImageFolder(Path(config.data, "train"), partial(stack_views, transform, config.views))
    loader = DataLoader(
        images,
        config.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=True,
        pin_memory=device.type == "cuda",
    )
    encoder, regularizer = Encoder(config).to(device), kj.regularizer(config.regularizer)
    probe = torch.nn.Linear(encoder.width, len(images.classes), device=device)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *probe.parameters()], config.lr)
    seconds = []
    for _ in range(epochs):
        started = time.perf_counter()
        for batch, labels in loader:
            batch, labels = (
                batch.to(device, non_blocking=True),
                labels.to(device, non_blocking=True),
            )
            with hardware.autocast(device, hardware.select_precision(config.precision, device)):
                features = encoder.backbone(batch.flatten(0, 1))
                z = encoder.projector(features).unflatten(0, batch.shape[:2]).transpose(0, 1)
                loss = F.cross_entropy(
                    probe(features.detach()), labels.repeat_interleave(config.views)
                )
            optimizer.zero_grad()
            (loss + kj.alignment(z) + regularizer(z)).backward()
            optimizer.step()
        hardware.synchronize(device)
        seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", required=True, help="imagenette, or a directory with train/, val/."
    )
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--epochs", type=int, default=3, help="Of each, the warm-up included.")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    data = builtin.download_imagenette() if args.data == "imagenette" else args.data
    config = kj.Config(preset=args.preset, data=data, epochs=args.epochs)
    with tempfile.TemporaryDirectory() as directory:
        summary = kj.train(config, directory, progress=False)
        kerjepa_seconds = [row["seconds"] for row in records.read_run(Path(directory)).metrics]
    baseline_seconds = time_baseline_epochs(config, args.epochs, args.workers)
    result = {
        "preset": args.preset,
        "loader_workers": args.workers,
        "epoch_seconds": {
            "ours": kerjepa_seconds,
            "usual": [round(value, 3) for value in baseline_seconds],
        },
        "speedup": round(
            statistics.median(baseline_seconds[1:]) / statistics.median(kerjepa_seconds[1:]), 2
        ),
        **{k: summary.get(k) for k in ("device", "precision", "compile_seconds", "peak_memory_gb")},
        **records.get_provenance(),
    }
    print(result)
    out = args.out or Path(__file__).parent / "results" / f"training_speed_{args.preset}.json"
    records.write_json(out, result)


if __name__ == "__main__":
    main()
