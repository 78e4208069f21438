import zlib

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KERJEPA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def get_colour():
    """Return the colour of the image that `write_tree` writes for a name."""
    return lambda name: tuple(zlib.crc32(ascii(name).encode()).to_bytes(4)[:3])


@pytest.fixture
def write_tree(tmp_path, get_colour):
    """Write a solid 12 x 8 image per name; a name ending in a slash gets 0.png to 9.png."""

    def write_images(*names, root="photos"):
        root = tmp_path / root
        for name in names:
            for file in [f"{name}{i}.png" for i in range(10)] if name.endswith("/") else [name]:
                (root / file).parent.mkdir(parents=True, exist_ok=True)
                pixels = np.full((8, 12, 3), get_colour(file), np.uint8)
                Image.fromarray(pixels).save(root / file, "PNG")
        return root

    return write_images
