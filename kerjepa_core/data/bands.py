"""Read the raw samples of files that Pillow would truncate to 8 bits, misread or reject."""

import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

MAX_PIXELS = 178_956_970  # Pillow's limit
MAX_BYTES = 2**31
TOO_MANY_PIXELS = f"more than the limit of {MAX_PIXELS:,} pixels: shrink it or cut it into tiles"
FIRST_PAGE_ONLY = "Only the first page or frame is used"
_MAX_TRAILING_BANDS = 32
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = (1,), (2,)  # values of the ExtraSamples tag
# Just below the float32 maximum, which raster formats use for no-data and often print rounded.
_FLOAT_SENTINEL = 3.4e38

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it logs every unusual tag


@dataclass
class RawImage:
    """An image's samples as stored, with the metadata needed to display them."""

    samples: NDArray[Any]
    """``(height, width, bands)``, with one band for grey or up to three for colour."""
    alpha: NDArray[Any] | None = None
    """``(height, width)``."""
    no_data: NDArray[np.bool_] | None = None
    """True where a sample holds a no-data value; the shape of ``samples``."""
    bits: int = 16
    icc_profile: bytes | None = None
    orientation: int = 1
    zero_is_white: bool = False
    premultiplied: bool = False
    warnings: list[str] = field(default_factory=list)
    differs_from_legacy: bool = False
    """Whether `read_tiff` with ``legacy=True`` may give other pixels."""


def read_tiff(file: BinaryIO, *, legacy: bool = False) -> RawImage | None:
    """Read the first page of a TIFF that is deep, signed or multi-band.

    Args:
        file: An image file of any format, positioned at its start.
        legacy: Read as runs of formats 1 and 2 did: trust the alpha tag, and take only tifffile's
            no-data value of floats.

    Returns:
        The raw image, or None for a file that Pillow should decode.
    """
    if file.read(4) not in _TIFF_SIGNATURES:
        return None
    import tifffile

    with tifffile.TiffFile(file, offset=0) as tiff:
        if not tiff.pages:
            raise ValueError("a TIFF that is truncated or has no page")
        page = tiff.pages.first
        photometric = page.tags.valueof(
            "PhotometricInterpretation", tifffile.PHOTOMETRIC.MINISBLACK
        )
        if photometric > tifffile.PHOTOMETRIC.RGB:  # palette, CMYK, YCbCr ...
            return None
        colour_count = 3 if photometric == tifffile.PHOTOMETRIC.RGB else 1
        extra_samples = page.extrasamples or (_UNASSOCIATED_ALPHA if colour_count == 3 else ())
        has_alpha = page.samplesperpixel == colour_count + 1 and extra_samples in (
            _ASSOCIATED_ALPHA,
            _UNASSOCIATED_ALPHA,
        )
        may_be_band = (
            has_alpha and extra_samples == _UNASSOCIATED_ALPHA and _is_raster(page) and not legacy
        )
        is_int8 = page.dtype == np.int8 and not legacy
        is_plain = page.bitspersample <= 8 and page.samplesperpixel - has_alpha == colour_count
        row_count = 0 if legacy else _count_row_pages(tiff)
        if is_plain and not (may_be_band or is_int8 or row_count):
            return None

        stored = _read_samples(tiff, row_count)
        is_band = may_be_band and not _is_opacity_mask(stored[..., -1], page.bitspersample)
        has_alpha = has_alpha and not is_band
        band_count = stored.shape[2] - has_alpha
        image = RawImage(
            stored[..., : min(band_count, 3)],
            alpha=stored[..., -1] if has_alpha else None,
            bits=page.bitspersample,
            icc_profile=page.tags.valueof("InterColorProfile"),
            orientation=page.tags.valueof("Orientation", 1),
            zero_is_white=photometric == tifffile.PHOTOMETRIC.MINISWHITE,
            premultiplied=extra_samples == _ASSOCIATED_ALPHA,
        )
        legacy_no_data = np.zeros(image.samples.shape, bool)
        if "GDAL_NODATA" in page.tags and stored.dtype.kind == "f":
            legacy_no_data = image.samples == page.nodata
        image.no_data = legacy_no_data if legacy else _find_no_data(image.samples, page)
        image.differs_from_legacy = (
            is_band or is_int8 or row_count > 0 or not np.array_equal(image.no_data, legacy_no_data)
        )
        if band_count > 3:
            image.warnings.append(f"Only the first 3 of {band_count} bands are used")
        if (tiff.pages.is_multipage and not row_count) or page.imagedepth > 1:
            image.warnings.append(FIRST_PAGE_ONLY)
        return image


def read_deep_samples(image: Image.Image, file: BinaryIO) -> RawImage | None:
    """Return the raw samples of ``image``, loaded from ``file``, or None if it has 8 bits."""
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(image)
        transparent_value = image.info.get("transparency")
        alpha = None if transparent_value is None else samples != transparent_value
        return RawImage(samples[..., None], alpha)
    file.seek(24)  # the offset of a PNG's bit depth
    if image.format != "PNG" or file.read(1) != b"\x10":
        return None
    import imagecodecs

    file.seek(0)
    samples = imagecodecs.png_decode(file.read())
    if samples.shape[2] == 2:  # grey with alpha, which Pillow opens as colour
        samples = samples[..., [0, 0, 0, 1]]
    return RawImage(samples[..., :3], samples[..., 3] if samples.shape[2] == 4 else None)


def _count_row_pages(tiff: "TiffFile") -> int:
    """Return the height of a ``(height, width, bands)`` array saved as a page per row, else 0."""
    page = tiff.pages.first
    if page.samplesperpixel > 1 or page.imagewidth > _MAX_TRAILING_BANDS or not tiff.is_shaped:
        return 0
    shape = [length for length in tiff.series[0].shape if length > 1]
    return shape[0] if len(shape) == 3 and shape[2] < min(shape[:2]) else 0


def _read_samples(tiff: "TiffFile", row_count: int) -> NDArray[Any]:
    """Return the first image as ``(height, width, bands)``, after checking its type and size."""
    page = tiff.pages.first
    if page.dtype is None or page.dtype.kind not in "uif":
        raise ValueError(f"samples of type {page.dtype} are not intensities: save real values")
    if (row_count or page.imagewidth) * page.imagelength > MAX_PIXELS:
        raise ValueError(TOO_MANY_PIXELS)
    if (row_count or 1) * page.nbytes > MAX_BYTES:
        raise ValueError("its bands exceed 2 GiB: cut it into tiles")
    if row_count:
        return np.squeeze(tiff.asarray(maxworkers=1))
    # The axes are (separate bands, depth, height, width, interleaved bands).
    samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return np.moveaxis(samples, 0, -1).reshape(*samples.shape[1:3], -1)


def _is_raster(page: "TiffPage") -> bool:
    """Return whether a page is scientific data, whose writers tag any fourth band as alpha."""
    is_from_gdal = page.is_geotiff or any(
        tag in page.tags for tag in ("ModelPixelScaleTag", "GDAL_METADATA", "GDAL_NODATA")
    )
    return page.bitspersample > 8 or is_from_gdal or page.software == "tifffile.py"


def _is_opacity_mask(band: NDArray[Any], bits: int) -> bool:
    """Return whether some of a band is fully opaque, and most is that or fully transparent."""
    opaque = band.max()
    if opaque != (1 if band.dtype.kind == "f" else 2**bits - 1):
        return False
    return bool(np.mean((band == 0) | (band == opaque)) > 0.5)


def _find_no_data(samples: NDArray[Any], page: "TiffPage") -> NDArray[np.bool_]:
    """Return the mask of samples equal to the GDAL_NODATA tag or to a float type's extreme."""
    if samples.dtype == np.uint8:  # 8-bit files are not windowed
        return np.zeros(samples.shape, bool)
    # `page.nodata` is unusable: tifffile resets it to 0 if the text does not fit the sample type.
    try:
        value = float(page.tags.valueof("GDAL_NODATA", "nan").replace(",", "."))
    except ValueError:  # such as "None"
        value = np.nan
    if samples.dtype.kind != "f":
        return np.asarray(samples == value)
    with np.errstate(over="ignore"):
        is_sentinel = np.isfinite(samples) & (np.abs(samples) >= _FLOAT_SENTINEL)
        return np.asarray(is_sentinel | (samples == samples.dtype.type(value)))
