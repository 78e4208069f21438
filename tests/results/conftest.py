"""Synthetic run records with known results, in temporary directories."""

import functools
import itertools
import json

import matplotlib
import numpy as np
import pytest

from kerjepa_core.results import PAPER
from kerjepa_core.storage import records
from kerjepa_core.training.config import Config
from kerjepa_core.training.loss import Loss

matplotlib.use("Agg")


@functools.cache
def _create_recipe(settings):
    config = Config(**{"preset": "small", "data": "imagenette", "epochs": 3} | dict(settings))
    loss = Loss(config)
    return config, loss.label, loss.settings(config.dim)


class SyntheticRuns:
    """A directory of records in the trainer's format."""

    def __init__(self, root):
        self.root, self.rng = root, np.random.default_rng(0)
        root.mkdir()

    def add(self, name, top1=50.0, *, seed=0, curve=None, record=None, summary=None, **settings):
        config, label, loss = _create_recipe(tuple(settings.items()))
        directory = self.root / name
        directory.mkdir(parents=True)
        sizes = {"train": 8522, "val": 947} if config.holdout else {"train": 9469, "val": 3925}
        extra = {"format_version": 2, "given": sorted(config.given), "label": label, "seed": seed}
        extra |= {"loss": loss, "commit": None, "versions": {}, "world_size": 1}
        extra["dataset"] = {"name": "made-up", "fingerprint": "abc", "classes": 10} | sizes
        content = config.model_dump(mode="json") | extra | (record or {})
        (directory / "config.json").write_text(json.dumps(content))

        epochs, seconds = config.epochs, 20 * (config.minutes or 0.1)
        row = dict.fromkeys(records.METRIC_COLUMNS, 1) | {"seconds": seconds}
        online = [top1 - 20 / (epoch + 1) for epoch in range(epochs)]
        rows = [row | {"epoch": i + 1, "top1_online": max(a, 0)} for i, a in enumerate(online)]
        records.write_metrics(directory, rows)
        if curve is not None:
            points = [(i, i / len(curve), a) for i, a in enumerate(curve, start=1)]
            points = [dict(zip(records.CURVE_COLUMNS, point, strict=True)) for point in points]
            records.write_csv(directory / records.CURVE, records.CURVE_COLUMNS, points)

        # Later images are harder, for every run.
        difficulty = np.linspace(0, 1, sizes["val"]) + 0.05 * self.rng.standard_normal(sizes["val"])
        correct = difficulty.argsort().argsort() < round(top1 / 100 * sizes["val"])
        records.write_answers(directory, {"linear": correct})
        results = {"preset": config.preset, "regularizer": label, "seed": seed, "epochs": epochs}
        results |= {"device": "Made-up GPU", "precision": "bf16", "train_seconds": seconds * epochs}
        results |= {"compile_seconds": 9.0, "load_seconds": 1.0, "eval_seconds": 1.0}
        results |= {
            "top1_online": top1 - 5,
            "top1_linear": 100 * correct.mean(),
            "top1_knn": top1 - 2,
        }
        results |= {"start_linear": 30.0 + seed, "health": "collapsed" if top1 < 20 else "ok"}
        results |= {"prior_distance": 1 / top1, "shape_distance": top1, "final_rank": top1}
        results |= {"top1_1_shot": 100 - top1, "top1_5_shot": top1 / 2, "top1_10_shot": top1 - 9}
        (directory / "summary.json").write_text(json.dumps(results | (summary or {})))
        return directory

    def sample_noise(self, std=0.15):
        return self.rng.normal(0, std)

    def add_table(self, sweep="small-table", means=None, seeds=3, **settings):
        """Add the eleven regularizers at 50%, except for ``means``."""
        for name, seed in itertools.product(PAPER.index, range(seeds)):
            top1 = (means or {}).get(name, 50) + self.sample_noise()
            self.add(f"{sweep}/{name}_{seed}", top1, regularizer=name, seed=seed, **settings)

    def add_grid(
        self, sweep, penalty, seeds=3, dims=(16, 1024), horizons=(1, 8), slices=(16, 1024)
    ):
        """Add a stability grid. Finite slicing loses ``penalty(dim, slices, epochs)`` points."""
        losses = [(name, r) for name in ("lejepa", "ksd-finite") for r in slices]
        losses += [("mmd-analytic", None), ("ksd-analytic", None)]
        for (name, r), dim, epochs, seed in itertools.product(losses, dims, horizons, range(seeds)):
            deficit = penalty(dim, r, epochs) if r else 0
            curve = [
                40 - deficit + (-1) ** t * (20 + deficit) / 8 + self.sample_noise()
                for t in range(12)
            ]
            settings = {"regularizer": name, "dim": dim, "slices": r, "epochs": epochs}
            run_name = f"{sweep}/{name}-{dim}-{r}-{epochs}-{seed}"
            self.add(
                run_name, 60 - deficit + self.sample_noise(), curve=curve, seed=seed, **settings
            )


@pytest.fixture
def runs(tmp_path):
    return SyntheticRuns(tmp_path / "runs")
