"""Plots of an encoder's features: nearest neighbours, and a PCA of patch features."""

import math

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from kerjepa_core.data import Dataset, Split
from kerjepa_core.data.batches import Batch, ImageLoader
from kerjepa_core.data.discovery import escape_unprintable
from kerjepa_core.evaluation.features import make_eval_views
from kerjepa_core.evaluation.probes import find_nearest_neighbours
from kerjepa_core.evaluation.trained import TrainedEncoder
from kerjepa_core.training.views import center_views

NEIGHBOUR_COUNT = 7
MAX_BANK_SIZE = 20_000  # training images that are searched for neighbours
PCA_IMAGE_COUNT = 64


def plot_neighbours(
    encoder: TrainedEncoder, dataset: Dataset, *, count: int = 8, seed: int = 0
) -> Figure:
    """Plot random validation images beside their nearest training images by cosine similarity.

    Args:
        encoder: Computes the features.
        dataset: Without a validation split, the queries are training images and exclude themselves.
        count: The number of queries.
        seed: Selects the queries, and the searched images if there are over `MAX_BANK_SIZE`.

    Returns:
        A figure with one row for each query.
    """
    queries = _sample_images(dataset.val or dataset.train, count, seed)
    bank = _sample_images(dataset.train, MAX_BANK_SIZE, seed)
    self_match_count = int(dataset.val is None)
    ((similarities, indices),) = find_nearest_neighbours(
        encoder.features(queries), encoder.features(bank), NEIGHBOUR_COUNT + self_match_count
    )

    title = f"Each query, then the nearest of {len(bank):,} training images, with cosines"
    figure, grid = _create_grid(len(queries), 1 + indices.shape[1] - self_match_count, title)
    for i, row in enumerate(grid):
        _draw_image(row[0], _load_center_crop(queries, i), _get_caption(dataset, queries, i))
        query_class = _get_class_name(dataset, queries, i)
        neighbours = [
            (similarity, j)
            for similarity, j in zip(similarities[i].tolist(), indices[i].tolist(), strict=True)
            if bank.names[j] != queries.names[i]
        ]
        for axes, (similarity, j) in zip(row[1:], neighbours, strict=False):
            caption, colour = f"{_get_caption(dataset, bank, j)}\n{similarity:.2f}", "black"
            if query_class and _get_class_name(dataset, bank, j) not in ("", query_class):
                caption, colour = f"≠ {caption}", "firebrick"
            _draw_image(axes, _load_center_crop(bank, j), caption, colour)
    return figure


def plot_patches(
    encoder: TrainedEncoder, dataset: Dataset, *, count: int = 8, seed: int = 0
) -> Figure:
    """Plot random images above the first three principal components of their patch features.

    All images share one PCA, so patches of the same colour have similar features.

    Args:
        encoder: Computes the features.
        dataset: The images come from its validation split if it has one.
        count: The number of images to show.
        seed: Selects the images.

    Returns:
        A figure with up to 8 columns, in which rows of images and of components alternate.
    """
    images = _sample_images(dataset.val or dataset.train, max(count, PCA_IMAGE_COUNT), seed)
    feature_maps = []
    for start in range(0, len(images), 8):
        views = make_eval_views(_load_batch(images, slice(start, start + 8)), encoder.config)
        backbone = encoder.model.backbone
        feature_maps.append(extract_patch_features(backbone, views.to(encoder.device)).cpu())
    colours = compute_pca_colours(torch.cat(feature_maps))

    count, (height, width) = min(count, len(images)), colours.shape[1:3]
    column_count = min(count, 8)
    title = f"PCA of {height} x {width} patch features"
    figure, grid = _create_grid(2 * math.ceil(count / column_count), column_count, title)
    for i in range(count):
        row, column = divmod(i, column_count)
        caption = _get_caption(dataset, images, i)
        _draw_image(grid[2 * row, column], _load_center_crop(images, i), caption)
        _draw_image(grid[2 * row + 1, column], colours[i], "")
    return figure


@torch.no_grad()
def extract_patch_features(backbone: nn.Module, views: Tensor) -> Tensor:
    """Return the deepest feature map that is at least 4 x 4, or else the largest.

    Args:
        backbone: A timm model with ``forward_intermediates``.
        views: ``(n, 3, size, size)`` normalized images.

    Returns:
        ``(n, height, width, channels)`` features.
    """
    forward_intermediates = getattr(backbone, "forward_intermediates", None)
    if forward_intermediates is None:
        raise ValueError(
            f"timm gives no feature maps for {type(backbone).__name__}. "
            "Pass --only curves neighbours."
        )
    maps = forward_intermediates(views, norm=True, output_fmt="NCHW", intermediates_only=True)
    return max(reversed(maps), key=lambda m: min(*m.shape[2:], 4)).permute(0, 2, 3, 1)


def compute_pca_colours(features: Tensor) -> Tensor:
    """Map features to RGB by their first three principal components.

    Args:
        features: ``(..., channels)``.

    Returns:
        ``(..., 3)`` values in [0, 1]. Each component is clipped at its percentiles 2 and 98.
    """
    samples = features.flatten(0, -2).double()
    samples = samples - samples.mean(0)
    basis = torch.linalg.eigh(samples.T @ samples).eigenvectors[:, -3:].flip(1)
    # An eigenvector's sign is arbitrary: make its largest entry positive.
    basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
    components = samples @ basis
    low, high = components.quantile(components.new_tensor([0.02, 0.98]), dim=0)
    colours = ((components - low) / (high - low)).nan_to_num(0.5).clamp(0, 1)
    return colours.reshape(*features.shape[:-1], 3)


def _sample_images(split: Split, count: int, seed: int) -> Split:
    indices = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))
    return split.take(indices[:count].numpy())


def _load_batch(split: Split, index_range: slice) -> Batch:
    indices = torch.arange(len(split))[index_range]
    return next(ImageLoader(split, torch.device("cpu")).batches(indices, len(indices)))


def _load_center_crop(split: Split, index: int) -> Tensor:
    """Return the encoder's crop of one image at the stored size, as ``(size, size, 3)`` RGB."""
    batch, size = _load_batch(split, slice(index, index + 1)), split.store.shape[-1]
    view = center_views(batch.images, batch.aspects, size, (0, 0, 0), (1, 1, 1))
    return view[0].permute(1, 2, 0).clamp(0, 1)


def _get_class_name(dataset: Dataset, split: Split, index: int) -> str:
    """Return the class of one image, or an empty string if it is unlabelled."""
    label = -1 if split.labels is None else split.labels[index]
    return dataset.classes[label] if label >= 0 else ""


def _get_caption(dataset: Dataset, split: Split, index: int) -> str:
    """Return the class of one image, or else its file name, shortened to 17 characters."""
    filename = split.names[index].rpartition("/")[2]
    text = escape_unprintable(_get_class_name(dataset, split, index) or filename)
    return text if len(text) <= 17 else f"{text[:8]}…{text[-8:]}"


def _create_grid(row_count: int, column_count: int, title: str) -> tuple[Figure, np.ndarray]:
    # Fixed margins: with this many axes, a layout engine would dominate the running time.
    height = 1.35 * row_count + 0.4
    figure = Figure(figsize=(max(1.1 * column_count, 6), height))
    figure.set_layout_engine("none")
    figure.suptitle(title, y=1 - 0.1 / height)
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.33 / height, "top": 1 - 0.4 / height}
    spacing = {"wspace": 0.06, "hspace": 0.33}
    grid = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=margins | spacing)
    for axes in grid.flat:
        axes.set_axis_off()
    return figure, grid


def _draw_image(axes: Axes, image: Tensor, caption: str, colour: str = "black") -> None:
    axes.imshow(image.numpy(), interpolation="nearest" if len(image) < 64 else "auto")
    alignment = {"ha": "center", "va": "top", "transform": axes.transAxes}
    axes.text(0.5, -0.03, caption, alignment, size=7, color=colour, parse_math=False)
