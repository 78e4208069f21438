import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from kerjepa_core.data import FULL_RANGE, PER_IMAGE, load_dataset, load_images

SIZE = 32
Y, X = np.mgrid[:SIZE, :SIZE] / (SIZE - 1)
COLOUR = np.dstack([X, Y, 1 - X * Y])  # each band runs from 0 to 1
GREY = X[..., None]


@pytest.fixture
def write_arrays(tmp_path):
    """Write arrays as 0.tif, 1.tif ... or as PNGs."""

    def write(*arrays, name="set", png=False, **options):
        (root := tmp_path / name).mkdir(exist_ok=True)
        for i, values in enumerate(arrays):
            if png:
                (root / f"{i}.png").write_bytes(imagecodecs.png_encode(values.squeeze()))
            else:
                tifffile.imwrite(root / f"{i}.tif", values.squeeze(), **options)
        return root

    return write


def load_pixels(root, **options):
    dataset = load_dataset(root, size=SIZE, **options)
    return dataset, dataset.train.images.transpose(0, 2, 3, 1).astype(int)


@pytest.mark.parametrize("pattern", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    "black, white, dtype, png",
    [
        (0, 700, "u2", True),
        (0, 4095, "u2", False),
        (30_000, 31_000, ">u2", False),
        (-1000, 2000, "i2", False),
        (0, 3e9, "u4", False),
        (0, 255, "f4", False),
        (-3e-6, 2e-6, "f8", False),
        (0, 0.2, "f2", False),
    ],
)
def test_any_range_of_values_fills_the_grey_levels(write_arrays, pattern, black, white, dtype, png):
    values = (black + (white - black) * pattern).astype(dtype)
    photometric = "rgb" if pattern is COLOUR else "minisblack"
    dataset, images = load_pixels(write_arrays(values, png=png, photometric=photometric))
    assert np.abs(images[0] - 255 * pattern).max() <= 1
    assert dataset.window == pytest.approx((black, white), rel=1e-3)
    assert f"{dataset.window[1]:,.7g} is white" in dataset.describe()


def test_the_window_keeps_relative_brightness_and_ignores_outliers(write_arrays):
    bright, dim = (1000 * X).astype("u2"), (250 * X).astype("u2")
    bright[0, 0] = dim[0, 0] = 65535
    dataset, images = load_pixels(write_arrays(bright, dim, np.full_like(dim, 65535)))
    assert dataset.window == (0, 1000)
    assert images[:, 5, -1, 0].tolist() == [255, 64, 255]
    assert "Blank once decoded: 1 image (2.tif)" in dataset.describe()


@pytest.mark.parametrize("values", [(40_000 * X).astype("u2"), (0.6 * X).astype("f4")])
def test_files_that_fill_their_range_keep_their_scale(write_arrays, values):
    dataset, images = load_pixels(write_arrays(values))
    assert dataset.window == FULL_RANGE
    assert images.max() == (153 if values.dtype == "f4" else 156)


@pytest.mark.parametrize("png", [True, False])
@pytest.mark.parametrize("alpha", [True, False])
def test_the_full_range_of_deep_colour_is_pillows(write_arrays, png, alpha):
    values = np.random.default_rng(0).integers(65536, size=(SIZE, SIZE, 3 + alpha), dtype="u2")
    values[:24, :, 3:] = 65535  # mostly opaque, as an alpha band is
    root = write_arrays(values, png=png, photometric="rgb")
    (shallow := root.with_name("shallow")).mkdir()
    with Image.open(next(root.iterdir())) as image:
        image.save(shallow / "0.png")
    assert np.array_equal(load_pixels(root, window=FULL_RANGE)[1], load_pixels(shallow)[1])


def test_a_stored_window_is_applied_to_other_images_but_not_to_8_bit_ones(write_arrays):
    stored = json.loads(json.dumps(load_pixels(write_arrays((1000 * X).astype("u2")))[0].window))
    other = write_arrays((500 * X).astype("u2"), (200 * X).astype("u1"), name="other")
    for window, maximum in (stored, 128), (None, 255), (list(FULL_RANGE), 2), (stored, 128):
        split, _, notes = load_images(other, size=SIZE, window=window)
        assert split.images.max((1, 2, 3)).tolist() == [maximum, 200]
        assert "deeper than 8 bits" in notes[0]
    assert (
        load_pixels(write_arrays((200 * X).astype("u1"), name="shallow"), window=stored)[0].window
        is None
    )
    with pytest.raises(ValueError, match="black < white"):
        load_pixels(other, window=(5, 5))


def test_values_outside_a_stored_full_range_are_rejected(write_arrays):
    with pytest.raises(ValueError, match=r"from 0 to 255 .* rescale them to 0\.\.1"):
        load_pixels(write_arrays((255 * X).astype("f4")), window=FULL_RANGE)


@pytest.mark.parametrize(
    "dtype, no_data, tag",
    [
        ("f4", np.nan, "nan"),
        ("f4", -9999, "-9999"),
        ("f4", -9999.9, "-9999,9"),
        ("f4", np.finfo("f4").min, "-3.4028235e38"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", np.finfo("f4").max, "None"),
        ("f8", np.finfo("f8").min, "-1.79769313486231e+308"),
        ("i1", -128, "-128"),
        ("i2", -32768, "-32768"),
        ("i2", -9999, "-9999.0"),
        ("u2", 65535, "65535"),
        ("u2", 0, "0"),
        ("i4", -(2**31), "-2147483648"),
        ("u4", 2**32 - 1, "4294967295"),
        ("i8", -(2**63), str(-(2**63))),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_no_data_is_black_and_does_not_affect_the_window(write_arrays, dtype, no_data, tag):
    values = (60 + 62 * X).round().astype(dtype)
    values[:8] = no_data
    root = write_arrays(values, np.full_like(values, no_data), extratags=[(42113, "s", 0, tag)])
    dataset, images = load_pixels(root)
    assert dataset.window == (60, 122)
    assert not images[0, :8].any() and not images[1].any()
    assert np.abs(images[0, 8:] - 255 * GREY[8:]).max() <= 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of tifffile, about its default tags
@pytest.mark.parametrize("dtype, white", [("u1", 255), ("u2", 4000), ("u2", 65535), ("f4", 1)])
def test_a_fourth_band_that_is_tagged_as_alpha_by_default_is_dropped(write_arrays, dtype, white):
    dataset, images = load_pixels(write_arrays((white * np.dstack([COLOUR, Y])).astype(dtype)))
    assert np.abs(images[0] - 255 * COLOUR).max() <= 1
    assert "first 3 of 4 bands" in dataset.describe()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of tifffile, about its default tags
@pytest.mark.parametrize("dtype, white", [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_a_fourth_band_that_is_a_mask_is_transparency(write_arrays, dtype, white):
    is_opaque = Y[..., None] < 0.3
    _, images = load_pixels(write_arrays((white * np.dstack([COLOUR, is_opaque])).astype(dtype)))
    assert np.abs(images[0] - 255 * np.where(is_opaque, COLOUR, 1)).max() <= 1


def test_mostly_translucent_images_are_reported(write_arrays):
    root = write_arrays((255 * np.dstack([COLOUR, Y])).astype("u1"), png=True)
    assert "Mostly translucent" in load_pixels(root)[0].describe()


def test_without_a_stored_window_an_image_does_not_depend_on_its_directory(write_arrays):
    shared = (100 + 900 * X).astype("u2")
    for name, maximum in ("gallery", 4000), ("query", 500):
        root = write_arrays(shared, (maximum * Y).astype("u2"), name=name)
        load_dataset(root, size=SIZE)  # caches the pixels of the dataset's window
        for split in load_images(root, size=SIZE)[0], load_pixels(root, window=PER_IMAGE)[0].train:
            assert np.abs(split.images[0] - 255 * X).max() <= 1


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
@pytest.mark.parametrize("planar", ["separate", "contig"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("band_count", [2, 3, 4, 13])
def test_bands_are_read_however_they_are_stored(
    write_arrays, band_count, dtype, planar, compression
):
    pattern = np.dstack([COLOUR] * 5)[..., :band_count]
    values = (pattern * np.iinfo(dtype).max).round().astype(dtype)
    root = write_arrays(
        np.moveaxis(values, 2, 0) if planar == "separate" else values,
        photometric="rgb" if band_count == 3 else "minisblack",
        planarconfig=planar,
        compression=compression,
    )
    dataset, images = load_pixels(root)
    assert np.abs(images[0] - 255 * COLOUR * [1, 1, band_count > 2]).max() <= 1
    assert (f"first 3 of {band_count} bands" in dataset.describe()) == (band_count > 3)


def test_a_deep_stack_says_that_pages_are_dropped_and_is_upright(write_arrays):
    stack = (np.stack([X, Y]) * 65535).astype("u2")
    dataset, images = load_pixels(
        write_arrays(stack, photometric="minisblack", extratags=[(274, "H", 1, 6)])
    )
    assert np.abs(images[0, ..., 0] - 255 * np.rot90(X, -1)).max() <= 1
    assert "first page or frame is used: 1 image (0.tif)" in dataset.describe()


def test_complex_samples_are_rejected_by_name(write_arrays):
    with pytest.raises(ValueError, match="samples of type complex64"):
        load_pixels(write_arrays(X.astype("c8")))


@pytest.mark.parametrize("maximum, clipped", [(500, False), (1050, False), (5000, True)])
def test_images_that_a_stored_window_clips_are_reported(write_arrays, maximum, clipped):
    notes = load_images(write_arrays((maximum * X).astype("u2")), size=SIZE, window=(0, 1000))[2]
    assert any("Outside the run's window" in note for note in notes) == clipped


@pytest.mark.parametrize(
    "dtype, fill", [("i2", -9999), ("i2", -32768), ("u2", 65535), ("f4", -9999), ("f4", 9.97e36)]
)
def test_an_untagged_fill_value_does_not_affect_the_window(write_arrays, dtype, fill):
    values = (60 + 62 * X).round().astype(dtype)
    values[:8] = fill
    dataset, images = load_pixels(write_arrays(values))
    assert dataset.window == (60, 122)
    assert np.abs(images[0, 8:] - 255 * GREY[8:]).max() <= 1


@pytest.mark.parametrize(
    "maxima, window, note",
    [
        ([65000, 4000, 4000, 4000], (0, 4000), "black or white: 1 image (0.tif)"),
        ([65000, 65000, 4000, 4000], FULL_RANGE, "on one scale): 2 images (2.tif, 3.tif)"),
    ],
)
def test_files_on_another_scale_are_reported(write_arrays, maxima, window, note):
    dataset, _ = load_pixels(write_arrays(*((maximum * X).astype("u2") for maximum in maxima)))
    assert dataset.window == window and note in dataset.describe()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("band_count", [2, 6, 13])
def test_trailing_bands_saved_with_default_arguments_are_bands(write_arrays, band_count, dtype):
    pattern = np.dstack([COLOUR] * 5)[..., :band_count]
    dataset, images = load_pixels(write_arrays((pattern * np.iinfo(dtype).max).astype(dtype)))
    assert np.abs(images[0] - 255 * COLOUR * [1, 1, band_count > 2]).max() <= 1
    assert "first page" not in dataset.describe()
