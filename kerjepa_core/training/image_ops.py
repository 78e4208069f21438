"""Image operations, mostly torchvision's, for a batch in which each image has its own parameters.

Images are ``(n, 3, H, W)`` floats in [0, 1]; parameters have a leading axis of n. Nothing here
branches on a value, so the operations compile to a few kernels and never wait for the device.
"""

import math

import torch
from torch import Tensor

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
BLUR_RADIUS = 3


def resized_crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Antialiased bilinear crops; a box is (top, left, height, width) in fractions of the image."""
    top, left, height, width = boxes.unbind(-1)
    rows = _make_resampling_matrices(top, height, images.shape[-2], size)
    columns = _make_resampling_matrices(left, width, images.shape[-1], size)
    return _apply_separable(images, rows, columns)


def crop_nearest(images: Tensor, boxes: Tensor, size: int, *, mirrored: Tensor) -> Tensor:
    """Crop n uint8 images with nearest-neighbour sampling; box i applies to image i mod n."""
    n, channels, height, width = images.shape
    top, left, box_height, box_width = boxes[..., None].unbind(1)
    centres = (torch.arange(size, device=boxes.device) + 0.5) / size
    rows = (height * (top + box_height * centres)).long().clamp_max(height - 1)
    centres = torch.where(mirrored[:, None], 1 - centres, centres)
    columns = (width * (left + box_width * centres)).long().clamp_max(width - 1)
    pixels = (width * rows[:, :, None] + columns[:, None, :]).view(-1, n, 1, size * size)
    source = images.flatten(2).expand(len(pixels), -1, -1, -1)
    crops = source.gather(3, pixels.expand(-1, -1, channels, -1))
    return crops.view(-1, channels, size, size).float().div_(255)


def apply_affine_jitter(images: Tensor, amounts: Tensor, *, grey: Tensor) -> Tensor:
    """Apply colour jitter, then greyscale where ``grey``, as one affine map per image.

    Values are clamped only at the end, and hue rotates about the grey axis, preserving the luma.
    """
    brightness, contrast, saturation, hue = amounts[..., None, None].unbind(1)
    eye = torch.eye(3, device=images.device)
    luma = to_greyscale(eye[None, :, None]).view(1, 3)  # luma @ colour is the colour's grey value
    quarter_turn = (eye.roll(1, 0) - eye.roll(-1, 0)) / math.sqrt(3)
    turn = (2 * math.pi * hue).cos() * eye + (2 * math.pi * hue).sin() * quarter_turn
    matrix = luma + saturation * ~grey[:, None, None] * (eye - luma) @ turn
    colours = images.flatten(2)
    offset = brightness * (1 - contrast) * (luma @ colours.mean(2, keepdim=True))
    colours = torch.baddbmm(offset, brightness * contrast * matrix, colours)
    return colours.clamp_(0, 1).view_as(images)


def apply_dihedral(images: Tensor, mirrors: Tensor) -> Tensor:
    """Transpose, flip vertically and flip horizontally where the rows of ``mirrors`` (3, n) say."""
    diagonal, vertical, horizontal = map(expand_to_images, mirrors)
    images = torch.where(diagonal, images.mT, images)
    images = torch.where(vertical, images.flip(-2), images)
    return torch.where(horizontal, images.flip(-1), images)


def to_greyscale(images: Tensor) -> Tensor:
    """Return the luma, ``(n, 1, H, W)``."""
    red, green, blue = images.split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def apply_colour_jitter(images: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Apply the four colour changes by ``amounts`` (n, 4), in each image's ``order`` (n, 4).

    The hue rotation is the most expensive, so it runs once, between the blends that precede it
    and those that follow it. An inactive blend has factor 1, which is the identity.
    """
    factors = amounts.gather(1, order)
    hue_slot = (order == HUE).int().argmax(1)
    for slot in (0, 1, 2):
        images = _blend(images, order[:, slot], factors[:, slot].where(slot < hue_slot, 1))
    images = _rotate_hue(images, amounts[:, HUE])
    for slot in (1, 2, 3):
        images = _blend(images, order[:, slot], factors[:, slot].where(slot > hue_slot, 1))
    return images


def gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A 7-tap blur of square images, reflected at the border; a tiny sigma changes nothing."""
    last = images.shape[-1] - 1
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=images.device)
    taps = torch.softmax(-0.5 * (offsets / sigma[:, None]) ** 2, dim=1)  # (n, 7)
    pixels = torch.arange(last + 1, device=images.device)
    sources = last - (last - (pixels + offsets[:, None]).abs()).abs()  # (7, size)
    matrix = torch.tensordot(taps, (sources[..., None] == pixels).to(taps.dtype), dims=1)
    return _apply_separable(images, matrix, matrix)


def expand_to_images(values: Tensor) -> Tensor:
    """Reshape ``(n,)`` to broadcast against ``(n, 3, H, W)``."""
    return values[:, None, None, None]


def _blend(images: Tensor, kind: Tensor, factor: Tensor) -> Tensor:
    """Interpolate from black (brightness), the mean luma (contrast) or the luma (saturation)."""
    kind, factor, grey = expand_to_images(kind), expand_to_images(factor), to_greyscale(images)
    mean_luma = grey.mean((2, 3), keepdim=True) * (kind == CONTRAST)
    return torch.lerp(torch.addcmul(mean_luma, grey, kind == SATURATION), images, factor).clamp(
        0, 1
    )


def _rotate_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Add ``turns`` (n,), in fractions of the colour circle, to the HSV hue."""
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    # The hue in sixths of a turn is 0, 2 or 4 for the largest channel, plus an offset in [-1, 1].
    green_or_blue_hue = torch.where(
        green == value, blue - red + 2 * chroma, red - green + 4 * chroma
    )
    sixths = torch.where(red == value, green - blue, green_or_blue_hue) / chroma.clamp_min(1e-8)
    primaries = 2 * torch.arange(3, device=images.device)[:, None, None]
    hue_distance = sixths + 6 * expand_to_images(turns) - primaries
    hue_distance = (hue_distance - 6 * (hue_distance / 6).round()).abs()
    return value - chroma * (hue_distance - 1).clamp(0, 1)


def _make_resampling_matrices(start: Tensor, length: Tensor, source: int, size: int) -> Tensor:
    """Return ``(n, size, source)`` matrices that resample an interval to ``size`` pixels."""
    start, length = source * start[:, None, None], source * length[:, None, None]
    step = length / size
    centres = start + step * (torch.arange(size, device=start.device)[:, None] + 0.5)
    pixels = torch.arange(source, device=start.device) + 0.5
    inside = (pixels - start - length / 2).abs() < length / 2 + 0.49
    weights = (1 - (pixels - centres).abs() / step.clamp_min(1)).clamp_min(0) * inside
    return weights / weights.sum(-1, keepdim=True)


def _apply_separable(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Compute ``rows @ image @ columns.T`` for each channel."""
    # On a GPU half precision uses the tensor cores, and is still finer than 8-bit pixels.
    dtype = torch.float16 if images.is_cuda else images.dtype
    narrowed = images.flatten(1, 2).to(dtype) @ columns.mT.to(dtype)
    return (rows[:, None].to(dtype) @ narrowed.unflatten(1, (3, -1))).to(images.dtype)
