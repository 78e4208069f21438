"""Random views for training and central views for evaluation, from stored square images.

All randomness enters as one tensor of uniform samples. Ranks that shard the same tensor therefore
get exactly the views of one process on the global batch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kerjepa_core.training import image_ops
from kerjepa_core.training.image_ops import expand_to_images

Colour = tuple[float, float, float]

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP_ATTEMPTS = 10
# The uniform samples of one view: crop box, jitter amounts, jitter order, blur sigma, and one for
# each of flip, jitter, greyscale, blur and solarization to compare with its probability.
NOISE_COLUMNS = (2 * CROP_ATTEMPTS + 2, 4, 4, 1, 5)
NOISE_WIDTH = sum(NOISE_COLUMNS)


class Augmentation(NamedTuple):
    """The distribution of a view: its crop, then the probability of each transform."""

    size: int
    scale: tuple[float, float]
    """The minimum and maximum fraction of the image's area in the crop."""
    flip: float
    jitter: float
    grey: float
    blur: float
    solarize: float
    turn: float = 0.0
    """The probability of a uniformly sampled dihedral transform."""
    jitter_strength: float = 0.8
    """Brightness, contrast and saturation are scaled by 1 +- this; hue moves by a quarter of it."""
    cheap: bool = False
    """Use nearest-neighbour crops and an affine colour transform, which are faster on a CPU."""
    mean: Colour = MEAN
    std: Colour = STD


def random_views(images: Tensor, aspects: Tensor, noise: Tensor, spec: Augmentation) -> Tensor:
    """Augment and normalize each image once per view.

    Args:
        images: uint8 ``(n, 3, side, side)``, each resized to a square.
        aspects: ``(n,)`` width over height of the original images.
        noise: ``(views, n, NOISE_WIDTH)`` uniform samples in [0, 1).
        spec: The augmentation.

    Returns:
        ``(views * n, 3, spec.size, spec.size)``, ordered by view and then by image.
    """
    view_count = len(noise)
    box, amounts, order, sigma, uniforms = noise.flatten(0, 1).split(NOISE_COLUMNS, dim=1)
    flip, jitter, grey, blur, solarize = uniforms.unbind(1)

    boxes = sample_crop_boxes(aspects.repeat(view_count), box, spec.scale)
    amounts = spec.jitter_strength * (2 * amounts - 1) * (jitter < spec.jitter)[:, None]
    amounts = torch.cat([1 + amounts[:, :3], amounts[:, 3:] / 4], dim=1)
    if spec.cheap:
        x = image_ops.crop_nearest(images, boxes, spec.size, mirrored=flip < spec.flip)
        if spec.jitter or spec.grey:
            x = image_ops.apply_affine_jitter(x, amounts, grey=grey < spec.grey)
    else:
        x = image_ops.resized_crop(images.repeat(view_count, 1, 1, 1) / 255, boxes, spec.size)
        if spec.jitter:
            x = image_ops.apply_colour_jitter(x, amounts, order.argsort(1))
        if spec.grey:
            x = torch.where(expand_to_images(grey < spec.grey), image_ops.to_greyscale(x), x)
    if spec.blur:
        x = image_ops.gaussian_blur(x, (0.1 + 1.9 * sigma[:, 0]).where(blur < spec.blur, 1e-3))
    if spec.solarize:
        x = torch.where(expand_to_images(solarize < spec.solarize) & (x >= 0.5), 1 - x, x)
    if spec.flip and not spec.cheap:
        x = torch.where(expand_to_images(flip < spec.flip), x.flip(-1), x)
    if spec.turn:
        # Reuse the low-order bits of the uniform samples to select the dihedral transform.
        turn, *mirrors = (uniforms[:, :4] * 2**10).frac().unbind(1)
        x = image_ops.apply_dihedral(x, (turn < spec.turn) & (torch.stack(mirrors) < 0.5))
    return _normalize(x, spec.mean, spec.std)


def center_views(
    images: Tensor, aspects: Tensor, size: int, mean: Colour = MEAN, std: Colour = STD
) -> Tensor:
    """Resize each uint8 image's largest central square to ``(n, 3, size, size)``; normalize."""
    height, width = aspects.clamp_max(1), (1 / aspects).clamp_max(1)
    boxes = torch.stack([(1 - height) / 2, (1 - width) / 2, height, width], dim=1)
    return _normalize(image_ops.resized_crop(images / 255, boxes, size), mean, std)


def sample_crop_boxes(aspects: Tensor, noise: Tensor, scale: tuple[float, float]) -> Tensor:
    """Sample the boxes of ``RandomResizedCrop`` for images with these aspect ratios.

    If no attempt fits, as in a very wide image, torchvision returns a fixed central box, which
    would make all views equal. Here ``scale`` then applies to the largest box of an allowed shape,
    and the position stays random.

    Returns:
        ``(n, 4)``: top, left, height and width, as fractions of the image.
    """
    area, shape, position = noise.split((CROP_ATTEMPTS, CROP_ATTEMPTS, 2), dim=1)
    aspects = aspects[:, None]
    area = scale[0] + (scale[1] - scale[0]) * area
    stretch = torch.exp(math.log(4 / 3) * (2 * shape - 1)) / aspects
    attempts = torch.stack([area / stretch, area * stretch], dim=2).sqrt()  # (n, attempts, 2)
    fits = (attempts <= 1).all(2)
    is_first_fit = fits & (fits.cumsum(1) == 1)
    stretch = aspects.clamp(3 / 4, 4 / 3) / aspects
    fallback = torch.cat([1 / stretch, stretch], dim=1).clamp_max(1) * area[:, :1].sqrt()
    sides = (attempts * is_first_fit[..., None]).sum(1).where(fits.any(1, keepdim=True), fallback)
    return torch.cat([(1 - sides) * position, sides], dim=1)


def _normalize(x: Tensor, mean: Colour, std: Colour) -> Tensor:
    # Python scalars avoid a host-to-device copy, which a CUDA graph cannot capture.
    for channel, shift, scale in zip(x.unbind(1), mean, std, strict=True):
        channel.sub_(shift).div_(scale)
    return x
