"""A run's encoder, ready to be applied to images."""

import copy
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from kerjepa_core.data import Dataset, Split, load_images
from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.data.builtin import BUILTIN_DATASETS
from kerjepa_core.data.discovery import escape_unprintable
from kerjepa_core.evaluation import imbalance, probes
from kerjepa_core.evaluation.features import extract_features
from kerjepa_core.paths import expand_user_path
from kerjepa_core.storage import checkpoint, records, run_files
from kerjepa_core.storage.backbone import export_backbone
from kerjepa_core.storage.settings import load_run_dataset, restore_config
from kerjepa_core.training import hardware
from kerjepa_core.training.config import Config
from kerjepa_core.training.model import Encoder


class TrainedEncoder:
    """The encoder of a run: its final weights or, if it is unfinished, its last checkpoint.

    Features are computed on each image's centre crop.

    Args:
        run: The run directory.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32" or "bf16".
    """

    def __init__(
        self, run: str | os.PathLike[str], *, device: str = "auto", precision: str = "fp32"
    ) -> None:
        self.run = expand_user_path(run)
        self._record = records.read_config(self.run)
        Config(preset="demo", device=device, precision=precision)  # validates both values
        self.config = restore_config(self._record)
        self.device = hardware.select_device(device)
        self.precision = hardware.select_precision(precision, self.device)
        self.notes: list[str] = []
        """Warnings for the user about these weights and the images that were read."""
        if run_files.is_unhealthy(self.run):
            health = records.read_summary(self.run)["health"]
            self.notes.append(f"The run ended unhealthy ({health}), so its features are poor.")
        state_dict = self._load_state_dict()
        self.model = self._build_model()
        try:
            self.model.load_state_dict(state_dict)
        except RuntimeError as error:
            raise ValueError(
                f"The weights in {self.run} do not fit its config.json: {error}"
            ) from None

    @property
    def start_name(self) -> str | None:
        """The source of the run's initial weights, or None if they were random."""
        pretrained = (self.run / records.START).exists()
        return (self.config.init or self.config.backbone) if pretrained else None

    def untrained(self) -> "TrainedEncoder":
        """Return a copy with the same architecture and the random weights of the run's seed."""
        encoder = copy.copy(self)
        encoder.model = self._build_model()
        return encoder

    def start(self) -> "TrainedEncoder":
        """Return a copy with the run's initial weights, random or pretrained, as a baseline."""
        encoder = self.untrained()
        if self.start_name:
            initial = checkpoint.load_checkpoint(self.run / records.START)
            encoder.model.load_state_dict(initial.tensors)
        return encoder

    def features(self, split: Split) -> Tensor:
        """Compute the backbone's outputs, with a progress bar.

        Args:
            split: ``n`` images, such as ``dataset().train``.

        Returns:
            ``(n, width)`` float32 features, on the encoder's device.
        """
        backbone, images = self.model.backbone, ImageLoader(split, self.device)
        bar = tqdm(desc="Encoding", total=len(split), leave=False, disable=None, unit="image")

        def update_bar(module: object, inputs: object, outputs: Tensor) -> None:
            bar.update(len(outputs))

        with bar, backbone.register_forward_hook(update_bar):
            return extract_features(backbone, images, self.config, self.precision)

    def dataset(
        self,
        source: str | os.PathLike[str] | None = None,
        *,
        holdout: bool = False,
        skip_broken: bool = False,
        labels: str | os.PathLike[str] | None = None,
    ) -> Dataset:
        """Load a dataset with the run's preprocessing.

        Args:
            source: A directory of images or a built-in dataset. By default the run's own data and
                split; it is an error if those images have changed.
            holdout: Use a tenth of the training images as the validation split.
            skip_broken: Skip images that cannot be decoded, instead of raising.
            labels: A table of file names and classes, or "none".

        Returns:
            The training and validation splits, at the run's ``stored_size``.
        """
        options = {"holdout": holdout, "skip_broken": skip_broken, "labels": labels}
        if source is not None:
            config = self.config.model_copy(update=options | {"data": source})
            return load_run_dataset(config, self._record)
        data = self.config.data
        if data not in BUILTIN_DATASETS and not expand_user_path(data).is_dir():
            raise ValueError(
                f"The run was trained on {data}, which is not a directory relative to the current "
                "one. Give its path with --data."
            )
        overrides = {name: value for name, value in options.items() if value}
        config = self.config.model_copy(update=overrides)
        dataset = load_run_dataset(config, self._record)
        same_split = (config.holdout, config.labels) == (self.config.holdout, self.config.labels)
        if same_split and dataset.fingerprint != self._record["dataset"]["fingerprint"]:
            raise ValueError(
                f"{data} holds other images than the run was trained on. "
                "Name the images to use with --data."
            )
        return dataset

    @torch.no_grad()
    def embed(
        self,
        source: str | os.PathLike[str],
        *,
        skip_broken: bool = False,
        labels: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """Encode every image of ``source``, whatever its split.

        Args:
            source: A directory of ``n`` images, or a built-in dataset.
            skip_broken: Skip images that cannot be decoded, instead of raising.
            labels: A table of file names and classes, or "none".

        Returns:
            NumPy arrays: ``names`` ``(n,)``, the backbone's ``features`` ``(n, width)`` and the
            projector's ``projections`` ``(n, dim)``. With labels, also ``classes`` and ``labels``
            ``(n,)``, which index ``classes`` or are -1.
        """
        images, classes, notes = load_images(
            source,
            size=self.config.stored_size,
            skip_broken=skip_broken,
            labels=labels,
            window=self._record["dataset"]["window"],
        )
        self.notes += map(escape_unprintable, notes)
        features = self.features(images)
        projections = torch.cat([self.model.projector(block) for block in features.split(4096)])
        arrays = {
            "names": np.array(images.names),
            "features": features.cpu().numpy(),
            "projections": projections.cpu().numpy(),
        }
        if images.labels is not None:
            arrays |= {"labels": images.labels, "classes": np.array(classes)}
        return arrays

    def evaluate(
        self, dataset: Dataset, *, shots: tuple[int, ...] = (1, 5, 10), draws: int = 10
    ) -> dict[str, Any]:
        """Fit the probes on the training split's features, and score the validation split.

        Args:
            dataset: A labelled dataset, as `dataset` returns it.
            shots: Labels per class in each few-label probe. A value above the size of the largest
                class is omitted from the result.
            draws: The number of random label subsets for each of ``shots``.

        Returns:
            Accuracies in percent: ``top1_linear``, ``top1_knn``, and ``top1_few_label``, which maps
            each of ``shots`` to a list of ``draws`` values. If the validation classes are
            imbalanced, also ``balanced_linear`` (the mean recall) and ``majority_baseline``.
        """
        if dataset.val is None:
            raise ValueError(
                f"Probes need labels, and the training images of {dataset.name} have none. Give a "
                "directory of class directories with --data, or a table with --labels. For the "
                "features alone, use `kerjepa embed`."
            )
        all_labels = torch.tensor(dataset.train.labels)
        labelled = (all_labels >= 0).nonzero()[:, 0]
        train_labels, val_labels = all_labels[labelled], torch.tensor(dataset.val.labels)
        train = self.features(dataset.train.take(labelled.numpy()))
        inputs = train, train_labels, self.features(dataset.val), val_labels

        correct = probes.compute_linear_correctness(*inputs)
        largest_class_size = int(train_labels.bincount().max())
        scores: dict[str, Any] = {
            "top1_linear": probes.compute_accuracy(correct),
            "top1_knn": probes.knn_probe(*inputs),
            "top1_few_label": {
                shot_count: probes.few_label_probe(*inputs, shots=shot_count, draws=draws)
                for shot_count in shots
                if shot_count <= largest_class_size
            },
        }
        if imbalance.is_imbalanced(val_labels):
            scores["balanced_linear"] = imbalance.compute_balanced_accuracy(correct, val_labels)
            scores["majority_baseline"] = imbalance.compute_majority_baseline(val_labels)
        return scores

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the backbone for ``timm.create_model(f"local-dir:{folder}", pretrained=True)``.

        Args:
            folder: The output directory. An earlier export there is replaced, but it is an error
                to replace a file of any run.
        """
        directory = expand_user_path(folder)
        run_files.check_export_output(directory, self.run)
        export_backbone(self.model.backbone, self.config, directory)

    def _build_model(self) -> Encoder:
        return Encoder(self.config).to(self.device).eval()

    def _load_state_dict(self) -> dict[str, Tensor]:
        """Return the encoder's weights, and add a note if they come from a checkpoint."""
        path = run_files.find_weights(self.run)
        tensors, state = checkpoint.load_checkpoint(path)
        if path.name != records.CHECKPOINT:
            return tensors
        position = f"step {state['step']}" if "step" in state else f"epoch {len(state['rows'])}"
        self.notes.append(f"The run is unfinished: using {position}.")
        prefix = "model/encoder."
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
