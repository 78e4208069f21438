import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from kerjepa_core.data.decoding import decode_image

SIZE = 24
Y, X = np.mgrid[:SIZE, :SIZE]
RGB = np.stack([10 * X, 10 * Y, 240 - 5 * (X + Y)], -1).astype(np.uint8)  # no symmetry
GREY = (3 * X + 7 * Y).astype(np.uint8)


def encode_image(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    file.seek(0)
    return file


def round_trip(image, format, **options):
    return (
        decode_image(encode_image(image, format, **options), SIZE)[0].transpose(1, 2, 0).astype(int)
    )


def make_png(width, height, depth, colour_type, rows):
    def make_chunk(kind, body):
        checked = kind + body
        return struct.pack(">I", len(body)) + checked + struct.pack(">I", zlib.crc32(checked))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    body = make_chunk(b"IHDR", header) + make_chunk(b"IDAT", pixels) + make_chunk(b"IEND", b"")
    return io.BytesIO(b"\x89PNG\r\n\x1a\n" + body)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "WEBP", "PPM"])
def test_lossless_formats_give_their_exact_pixels(format):
    assert np.array_equal(round_trip(Image.fromarray(RGB), format, lossless=True), RGB)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_colour_survives_in_rgb_and_cmyk(mode, format):
    options = {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
    assert (
        np.abs(round_trip(Image.fromarray(RGB).convert(mode), format, **options) - RGB).max() <= 4
    )


@pytest.mark.parametrize(
    "values, format",
    [
        (GREY, "PNG"),
        (GREY.astype("<u2") * 257, "PNG"),
        (GREY.astype("<u2") * 257, "TIFF"),
        ((GREY.astype("<u2") * 256 + 128).astype(">u2"), "TIFF"),
        (GREY.astype("<u2") * 257, "PPM"),
        (GREY.astype("f4") / 255, "TIFF"),
    ],
)
def test_grey_of_any_depth_looks_the_same(values, format):
    assert np.array_equal(round_trip(Image.fromarray(values), format), np.dstack([GREY] * 3))


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
def test_a_tiff_whose_zero_is_white_is_not_a_negative(depth):
    values = GREY.astype(depth) * (np.iinfo(depth).max // 255)
    content = encode_image(Image.fromarray(values), "TIFF").read()
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, v) for v in (1, 0))
    pixels, *_ = decode_image(io.BytesIO(content.replace(black_is_zero, white_is_zero)), SIZE)
    assert np.array_equal(pixels[0], 255 - GREY)


def test_sixteen_bit_colour_is_scaled():
    rows = [row.tobytes() for row in (RGB.astype("u2") * 257).astype(">u2")]
    assert np.array_equal(
        decode_image(make_png(SIZE, SIZE, 16, 2, rows), SIZE)[0], RGB.transpose(2, 0, 1)
    )


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP"])
def test_a_palette_is_looked_up_before_resizing(format):
    board = Image.fromarray(((np.indices((96, 96)).sum(0)) % 2).astype(np.uint8))
    board.putpalette([200, 0, 0, 0, 0, 100])
    assert np.abs(round_trip(board, format) - [100, 0, 50]).max() <= 2


@pytest.mark.parametrize("colours, format", [(RGB, "PNG"), (RGB, "TIFF"), (GREY[..., None], "PNG")])
def test_transparency_is_composited_over_white(colours, format):
    alpha = (11 * X).astype(np.uint8)[..., None]
    expected = colours * (alpha / 255) + 255 - alpha
    assert (
        np.abs(round_trip(Image.fromarray(np.dstack([colours, alpha])), format) - expected).max()
        <= 1
    )


@pytest.mark.parametrize("mode, key", [("P", 0), ("L", 0), ("I;16", 0), ("RGB", (0, 0, 0))])
def test_a_transparent_colour_is_white(mode, key):
    assert (round_trip(Image.new(mode, (9, 9), key), "PNG", transparency=key) == 255).all()


def test_colour_hidden_under_transparency_does_not_bleed():
    stripes = np.zeros((96, 96, 4), np.uint8)
    stripes[::2], stripes[1::2] = (255, 255, 255, 255), (255, 0, 0, 0)
    assert round_trip(Image.fromarray(stripes), "PNG").min() >= 254


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_rotates_the_pixels_and_the_aspect(format, orientation):
    image = Image.fromarray(RGB).resize((48, 24))
    image.getexif()[274] = orientation
    upright = ImageOps.exif_transpose(image)
    pixels, aspect, *_ = decode_image(
        encode_image(image, format, exif=image.getexif(), lossless=True), SIZE
    )
    assert aspect == upright.width / upright.height
    expected = np.asarray(upright.resize((SIZE, SIZE)), int).transpose(2, 0, 1)
    assert np.abs(pixels - expected).mean() < 4  # JPEG's loss; a wrong rotation gives over 50


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_is_ignored(format):
    pixels = round_trip(Image.fromarray(RGB), format, exif=b"Exif\0\0rubbish!", lossless=True)
    assert np.abs(pixels - RGB).mean() < 4


def test_a_heic_photo_is_upright():
    # The fixture is RGB resized to 128 x 64, with EXIF orientation 6.
    upright = Image.fromarray(RGB).resize((128, 64)).rotate(-90, expand=True)
    with Path(__file__).with_name("gradient_rotated.heic").open("rb") as file:
        pixels, aspect, *_ = decode_image(file, SIZE)
    assert aspect == upright.width / upright.height
    expected = np.asarray(upright.resize((SIZE, SIZE)), int).transpose(2, 0, 1)
    assert np.abs(pixels - expected).mean() < 4


def test_a_png_with_a_large_text_chunk_decodes():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<step/>" * 1_000_000, zip=True)
    assert np.array_equal(round_trip(Image.fromarray(RGB), "PNG", pnginfo=history), RGB)


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP", "MPO"])
def test_dropped_pages_are_reported_except_mpo_previews(format):
    first, second = Image.fromarray(RGB), Image.fromarray(255 - RGB)
    several = decode_image(encode_image(first, format, save_all=True, append_images=[second]), SIZE)
    assert np.abs(several.pixels.transpose(1, 2, 0) - RGB.astype(int)).mean() < 9
    assert len(several.warnings) == (format != "MPO")
    assert not decode_image(encode_image(first, format), SIZE).warnings


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    image = Image.fromarray(RGB)
    assert np.abs(round_trip(image, "PNG", icc_profile=swapped) - RGB[..., ::-1]).max() <= 1
    assert np.array_equal(round_trip(image, "PNG", icc_profile=b"damaged"), RGB)


def test_a_large_jpeg_decoded_at_reduced_scale_matches_a_full_decode():
    file = encode_image(Image.fromarray(RGB).resize((1001, 333)), "JPEG", quality=95)
    pixels, aspect, *_ = decode_image(file, SIZE)
    expected = np.asarray(Image.open(file).resize((SIZE, SIZE)), int).transpose(2, 0, 1)
    assert aspect == 1001 / 333
    assert np.abs(pixels - expected).max() <= 3


@pytest.mark.parametrize("shape", [(1, 1), (5000, 1), (1, 5000)])
def test_extreme_shapes_keep_their_colour(shape):
    assert (round_trip(Image.new("RGB", shape, (9, 99, 199)), "PNG") == [9, 99, 199]).all()


def test_too_many_pixels_are_rejected_from_the_header():
    with pytest.raises(ValueError, match=r"^more than the limit of 178,956,970 pixels: shrink"):
        decode_image(make_png(20_000, 20_000, 8, 2, [b""]), SIZE)
