"""Decode one image file to the sRGB pixels that a viewer shows, resized to a square."""

import contextlib
import functools
import io
import struct
from typing import BinaryIO, NamedTuple

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from kerjepa_core.data.bands import (
    FIRST_PAGE_ONLY,
    TOO_MANY_PIXELS,
    RawImage,
    read_deep_samples,
    read_tiff,
)
from kerjepa_core.data.window import (
    FULL_RANGE,
    IntensityRange,
    WindowSetting,
    apply_window,
    estimate_window,
    measure_intensity_range,
)

pi_heif.register_heif_opener(thumbnails=False)
# Editors write their history into a PNG, often past Pillow's default limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**27)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, 2**28)

# The content decides the format, but only among these: some other Pillow plugins run programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
# By EXIF orientation. Orientations from 5 on swap width and height.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class DecodedImage(NamedTuple):
    """The result of `decode_image`."""

    pixels: NDArray[np.uint8]
    """``(3, size, size)``."""
    aspect: float
    """Width over height of the upright original."""
    intensity_range: IntensityRange | None
    """None for an 8-bit file, which the window does not affect."""
    warnings: list[str]
    """What was lost in decoding."""
    differs_from_legacy: bool


def decode_image(
    file: BinaryIO, size: int, window: WindowSetting = FULL_RANGE, *, legacy: bool = False
) -> DecodedImage:
    """Decode the first frame of an image file.

    Args:
        file: The file's content, positioned at its start.
        size: The side of the square output, in pixels.
        window: How samples deeper than 8 bits are mapped to 8 bits.
        legacy: Decode TIFFs as runs of formats 1 and 2 did; see `read_tiff`.
    """
    if raw := read_tiff(file, legacy=legacy):
        image, intensity_range = _convert_raw_image(raw, window)
        if raw.orientation in _EXIF_TRANSPOSES:
            image = image.transpose(_EXIF_TRANSPOSES[raw.orientation])
        aspect, icc_profile, warnings = image.width / image.height, raw.icc_profile, raw.warnings
        draft, orientation = None, 1
    else:
        image = _open_image(file)
        aspect = image.width / image.height
        warnings = [FIRST_PAGE_ONLY] if _has_more_frames(image) else []
        draft = image.draft(None, (size, size))  # a large JPEG decodes at 1/2, 1/4 or 1/8 scale
        image.load()
        orientation, icc_profile = _get_orientation(image), image.info.get("icc_profile")
        if raw := read_deep_samples(image, file):
            image, intensity_range = _convert_raw_image(raw, window)
        else:
            image, intensity_range = _convert_to_resizable_mode(image), None

    if (
        "A" in image.mode
        and sum(image.getchannel("A").histogram()[1:230]) > image.width * image.height / 2
    ):
        warnings.append("Mostly translucent, so the alpha band blends them with white")
    image = image.resize((size, size), Image.Resampling.BICUBIC, draft[1] if draft else None)
    image = _convert_to_opaque_srgb(image, icc_profile)
    if orientation in _EXIF_TRANSPOSES:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
        aspect = 1 / aspect if orientation >= 5 else aspect
    planes = b"".join(image.tobytes("raw", band) for band in "RGB")
    pixels = np.frombuffer(planes, np.uint8).reshape(3, size, size)
    if all(np.ptp(plane) <= 3 for plane in pixels):
        warnings.append("Blank once decoded")
    differs_from_legacy = raw is not None and raw.differs_from_legacy
    return DecodedImage(pixels, aspect, intensity_range, warnings, differs_from_legacy)


def _open_image(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise ValueError(TOO_MANY_PIXELS) from None


def _has_more_frames(image: Image.Image) -> bool:
    with contextlib.suppress(OSError, IndexError, struct.error):  # a corrupt second frame
        # The further frames of a phone's JPEG (MPO) are previews and depth maps.
        return image.format != "MPO" and getattr(image, "is_animated", False)
    return True


def _get_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):  # viewers also ignore corrupt EXIF data
        return 1


def _convert_to_resizable_mode(image: Image.Image) -> Image.Image:
    """Convert an 8-bit image to a mode that Pillow interpolates: L, LA, RGB, RGBA or CMYK."""
    is_grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        return image.convert("LA" if is_grey else "RGBA")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if is_grey else "RGB")


def _convert_raw_image(
    raw: RawImage, window: WindowSetting
) -> tuple[Image.Image, IntensityRange | None]:
    """Window raw samples to an 8-bit Pillow image, in which no-data is black."""
    samples, intensity_range = raw.samples, None
    no_data = np.False_ if raw.no_data is None else raw.no_data
    if samples.dtype != np.uint8:
        intensity_range = measure_intensity_range(
            samples[np.isfinite(samples) & ~no_data], raw.bits
        )
        if isinstance(window, str):
            window = estimate_window([intensity_range])
        samples = apply_window(samples, intensity_range.type_max, window)
    samples = np.where(no_data, np.uint8(0), 255 - samples if raw.zero_is_white else samples)
    planes = list(np.moveaxis(samples, 2, 0))
    if len(planes) == 2:
        planes.append(np.zeros_like(planes[0]))  # red and green, as microscopes show two stains
    mode = "L" if len(planes) == 1 else "RGB"
    if (alpha := raw.alpha) is None:
        return Image.merge(mode, [Image.fromarray(plane) for plane in planes]), intensity_range
    alpha = alpha >> (raw.bits - 8) if alpha.dtype.kind in "ui" else alpha.clip(0, 1) * 255
    bands = [Image.fromarray(plane) for plane in (*planes, alpha.astype(np.uint8))]
    image = Image.merge(mode + ("a" if raw.premultiplied else "A"), bands)
    return image.convert(mode + "A"), intensity_range


def _convert_to_opaque_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Apply the ICC profile, then composite any alpha over white."""
    rgb = image.convert(image.mode.removesuffix("A")) if "A" in image.mode else image
    transform = _build_transform(icc_profile, rgb.mode) if isinstance(icc_profile, bytes) else None
    rgb = transform.apply(rgb) if transform else rgb.convert("RGB")
    if "A" in image.mode:
        return Image.composite(rgb, Image.new("RGB", image.size, "white"), image)
    return rgb


@functools.lru_cache(maxsize=64)
def _build_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from an ICC profile to sRGB, or return None if the profile is invalid."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers also ignore a profile that is corrupt or is for another mode
