"""SimCLR as a careful user of lightly would train it on a CPU, and the search for its settings.

    python benchmarks/accuracy_peer.py --data DIR     # the search, on held-out training images

It has lightly's views, head and loss. It also gets what helps us and needs no code of ours: images
decoded once, bf16, channels-last, fused AdamW, a schedule fitted to the time, and scoring on whole
images at twice the side of a view. The probe is ours.
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import lightly
import torch
import torchvision
from lightly.loss import NTXentLoss
from lightly.models import ResNetGenerator
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import nn

import kerjepa_core as kj
from kerjepa_core.data import load_dataset
from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.evaluation.features import extract_features
from kerjepa_core.evaluation.probes import linear_probe
from kerjepa_core.storage import records
from kerjepa_core.training import hardware

CPU = torch.device("cpu")
SEARCH = Path(__file__).parent / "results" / "accuracy_peer_search.json"
SEARCH_SECONDS = 100


class SimCLRRecipe(NamedTuple):
    network: str = "resnet18"
    size: int = 32
    batch: int = 128
    lr: float = 2e-3
    temperature: float = 0.2
    colour: float = 0.5


# Tried in this order, each on top of the best so far.
CHANGES = [
    {},
    {"network": "resnet-9"},
    {"size": 48},
    {"lr": 6e-3},
    {"batch": 64},
    {"temperature": 0.1, "colour": 0.4},
]


def build_backbone(name: str) -> tuple[nn.Module, int]:
    """Return the backbone and the width of its features."""
    if name == "resnet18":
        model = torchvision.models.resnet18()
        model.fc = nn.Identity()
        return model, 512
    *layers, head = ResNetGenerator(name, width=0.5).children()  # lightly's own, for small images
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pool), head.in_features


def train_simclr(
    recipe: SimCLRRecipe, data: str, seconds: float, *, holdout: bool, clock: Callable[[], float]
) -> dict[str, float]:
    """Train until ``clock`` has advanced by ``seconds``, then score."""
    torch.manual_seed(0)
    dataset = load_dataset(data, size=96, holdout=holdout)
    pil_images = [Image.fromarray(image.transpose(1, 2, 0)) for image in dataset.train.images]
    transform = SimCLRTransform(recipe.size, cj_strength=recipe.colour, gaussian_blur=0)
    features, width = build_backbone(recipe.network)
    model = nn.Sequential(features, SimCLRProjectionHead(width, 512, 128))
    model.to(memory_format=torch.channels_last)
    loss, precision = NTXentLoss(recipe.temperature), hardware.select_precision("auto", CPU)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    usable = len(pil_images) // recipe.batch * recipe.batch
    batches = itertools.chain.from_iterable(
        torch.randperm(len(pil_images))[:usable].split(recipe.batch) for _ in itertools.count()
    )
    started, steps = clock(), 0
    while (progress := (clock() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = recipe.lr * min(progress / 0.05, (1 - progress) / 0.95)
        pairs = [transform(pil_images[i]) for i in next(batches)]
        views = torch.stack([pair[k] for k in (0, 1) for pair in pairs])
        with hardware.autocast(CPU, precision):
            z = model(views.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        loss(*z.float().chunk(2)).backward()
        optimizer.step()
        steps += 1
    elapsed = clock() - started

    scoring = kj.Config(preset="cpu", data=data, eval_size=2 * recipe.size)
    sets = []
    for images in (ImageLoader(split, CPU) for split in (dataset.train, dataset.val)):
        sets += extract_features(features, images, scoring, precision), images.labels
    return {"seconds": round(elapsed, 1), "steps": steps, "linear": round(linear_probe(*sets), 2)}


def read_best_recipe() -> SimCLRRecipe:
    """Return the settings with the best linear probe in the search's record."""
    rows = json.loads(SEARCH.read_bytes())["rows"]
    best = max(rows, key=lambda row: row["linear"])
    return SimCLRRecipe(*(best[name] for name in SimCLRRecipe._fields))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    data, rows, best = parser.parse_args().data, [], SimCLRRecipe()
    torch.set_num_threads(1)
    protocol = f"{SEARCH_SECONDS} s of CPU time each; linear probe on held-out training images."
    for change in CHANGES:
        recipe = best._replace(**change)
        result = train_simclr(recipe, data, SEARCH_SECONDS, holdout=True, clock=time.process_time)
        rows.append(recipe._asdict() | result)
        print(rows[-1], flush=True)
        metadata = {"protocol": protocol, "device": hardware.get_device_name(CPU)}
        records.write_json(SEARCH, metadata | {"lightly": lightly.__version__, "rows": rows})
        best = read_best_recipe()


if __name__ == "__main__":
    main()
