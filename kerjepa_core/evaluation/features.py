"""A model's outputs on the centre crop of every image."""

from functools import partial

import torch
from torch import Tensor, nn

from kerjepa_core.data.batches import Batch, ImageLoader
from kerjepa_core.training.config import Config
from kerjepa_core.training.convnet import compute_convnet_features, has_neutral_head
from kerjepa_core.training.hardware import autocast
from kerjepa_core.training.views import center_views

PIXELS_PER_BATCH = {"cpu": 2**19, "cuda": 2**23}


def make_eval_views(batch: Batch, config: Config) -> Tensor:
    """Apply a run's evaluation transform: centre crop, resize and normalization.

    Args:
        batch: ``n`` stored images.
        config: The run's settings.

    Returns:
        ``(n, 3, size, size)`` views, where ``size`` is ``config.scored_size``.
    """
    return center_views(batch.images, batch.aspects, config.scored_size, config.mean, config.std)


@torch.no_grad()
def extract_features(
    model: nn.Module,
    images: ImageLoader,
    config: Config,
    precision: str,
    indices: Tensor | None = None,
) -> Tensor:
    """Run ``model`` on the evaluation view of each image. Leaves ``model`` in eval mode.

    Args:
        model: A backbone or an encoder, on the device of ``images``.
        images: The loader of one split.
        config: The run's settings, which define the evaluation transform.
        precision: "fp32" or "bf16".
        indices: ``(n,)`` indices of the images to encode; by default all.

    Returns:
        ``(n, width)`` float32 outputs.
    """
    image_size = max(config.scored_size, images.split.store.shape[-1])
    batch_size = max(1, PIXELS_PER_BATCH[images.device.type] // image_size**2)
    model.eval()
    forward = partial(compute_convnet_features, model) if has_neutral_head(model) else model
    outputs = []
    for batch in images.batches(
        torch.arange(len(images)) if indices is None else indices, batch_size
    ):
        with autocast(images.device, precision):
            views = make_eval_views(batch, config).contiguous(memory_format=torch.channels_last)
            outputs.append(forward(views).float())
    return torch.cat(outputs)
