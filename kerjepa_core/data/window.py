"""Intensity windowing: the linear map from samples deeper than 8 bits to 0..255."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Window = tuple[float, float]
"""The sample values that map to black and white."""

FULL_RANGE: Window = (0, 65535)
"""Sentinel for the range of each file's own type: 0 to 4,095 at 12 bits, 0 to 1 for floats."""

PER_IMAGE: Final = "per-image"
"""Sentinel for a window estimated from each file alone, so no other file affects its pixels."""

WindowSetting = Window | Literal["per-image"]

# Conventional values of missing or saturated samples, which files often do not tag.
_FILL_VALUES = (-999, -9999, -99999, -32767, -32768, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1)
_MIN_FLOAT_FILL = 9.9e19  # CMIP uses 1e20 and netCDF 9.97e36


class IntensityRange(NamedTuple):
    """An image's 0.1% and 99.9% quantiles, and the value of white in its sample type."""

    low: float
    high: float
    type_max: float

    @property
    def fits_type_range(self) -> bool:
        """Whether both quantiles lie in ``0..type_max``, with 1% tolerance."""
        return self.low >= -0.01 * self.type_max and self.high <= 1.01 * self.type_max


def measure_intensity_range(samples: NDArray[Any], bits: int) -> IntensityRange:
    """Compute the range of an image's valid ``samples`` (flat), which have ``bits`` bits each."""
    type_max = 1 if samples.dtype.kind == "f" else 2 ** min(bits, 16) - 1
    if not samples.size:
        return IntensityRange(0, 0, type_max)
    tail_count = min(math.ceil(samples.size / 1000), (samples.size - 1) // 2)
    ranks = [tail_count, samples.size - 1 - tail_count]
    low, high = np.partition(samples, ranks)[ranks].tolist()
    if low < high and _is_fill(np.array([low, high])).any():
        return measure_intensity_range(samples[~_is_fill(samples)], bits)
    return IntensityRange(low, high, type_max)


def _is_fill(samples: NDArray[Any]) -> NDArray[np.bool_]:
    return np.isin(samples, _FILL_VALUES) | (np.abs(samples) >= np.float64(_MIN_FLOAT_FILL))


def estimate_window(ranges: Collection[IntensityRange]) -> Window:
    """Return the window that contains all but the most extreme 1% of the images' ``ranges``.

    If that covers at least half of the sample type's range, return `FULL_RANGE`.
    """
    non_constant = [r for r in ranges if r.low < r.high]
    rows = np.array(non_constant or list(ranges), float)
    # A few files that fill their type, among files that use an eighth of it, have another scale.
    extents = np.abs(rows[:, :2]).max(1) / rows[:, 2]
    if len(rows) > 2 and np.quantile(extents, 0.9, method="lower") <= 1 / 8:
        rows = rows[extents <= 1 / 2]
    lows, highs, type_maxes = rows.T

    def compute_bounds(unit: NDArray[np.float64] | int) -> Window:
        black = np.quantile(lows / unit, 0.01, method="lower")
        return float(black), float(np.quantile(highs / unit, 0.99, method="higher"))

    low, high = compute_bounds(type_maxes)
    if not 0 < high - low < 0.5 and all(r.fits_type_range for r in ranges):
        return FULL_RANGE
    black, white = compute_bounds(1)
    return black, white if white > black else black + max(1, abs(black))


def validate_window(window: Sequence[float] | Literal["per-image"]) -> WindowSetting:
    """Check a ``window`` argument, and convert a list from JSON to a tuple."""
    if isinstance(window, str):
        if window == PER_IMAGE:
            return PER_IMAGE
    elif len(window) == 2 and -math.inf < window[0] < window[1] < math.inf:
        return window[0], window[1]
    raise ValueError(
        f"window must be (black, white) with black < white, or {PER_IMAGE!r}; got {window!r}."
    )


def apply_window(samples: NDArray[Any], type_max: float, window: Window) -> NDArray[np.uint8]:
    """Map ``(height, width, bands)`` samples to uint8 of the same shape. NaN maps to 0."""
    if window == FULL_RANGE and samples.dtype == np.uint16 and samples.shape[2] > 1:
        return (samples // ((int(type_max) + 1) // 256)).astype(np.uint8)  # as Pillow does
    black, white = (0, type_max) if window == FULL_RANGE else window
    scaled = np.subtract(samples, black, dtype=np.result_type(samples, np.float32))
    scaled = np.multiply(scaled.clip(0, white - black), 255 / (white - black), dtype=np.float32)
    return np.nan_to_num(scaled, copy=False).round().astype(np.uint8)


def is_clipped(intensities: IntensityRange, window: WindowSetting) -> bool:
    """Return whether more than 10% of an image's intensity range lies outside ``window``."""
    if window == FULL_RANGE or isinstance(window, str):
        return False
    clipped = max(window[0] - intensities.low, 0) + max(intensities.high - window[1], 0)
    return clipped > 0.1 * (intensities.high - intensities.low)


def is_flattened(intensities: IntensityRange, window: WindowSetting) -> bool:
    """Return whether an image that is not constant spans under a tenth of ``window``."""
    if isinstance(window, str):
        return False
    width = intensities.type_max if window == FULL_RANGE else window[1] - window[0]
    return 0 < intensities.high - intensities.low < width / 10


def describe_window(window: WindowSetting) -> str:
    """Return the note that tells the user how deep files were scaled."""
    if isinstance(window, str):
        return "Files deeper than 8 bits are each scaled by a window of their own."
    if window == FULL_RANGE:
        return "Files deeper than 8 bits keep the full range of their type."
    return f"In files deeper than 8 bits, {window[0]:,.7g} is black and {window[1]:,.7g} is white."
