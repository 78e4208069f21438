"""The built-in datasets, ``imagenette`` and ``digits``."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kerjepa_core.data.cache import CacheEntry
from kerjepa_core.data.holdout import split_stratified
from kerjepa_core.data.layout import Layout
from kerjepa_core.files import acquire_lock
from kerjepa_core.paths import get_cache_directory

BUILTIN_DATASETS = ("imagenette", "digits")


def download_imagenette() -> Path:
    """Download fast.ai's 160 px Imagenette unless it is cached, and return its directory."""
    directory = get_cache_directory() / "imagenette2-160"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with acquire_lock(directory.with_suffix(".lock"), wait=True):
        if not directory.is_dir():
            from torchvision import datasets

            # torchvision would accept a partially extracted directory as complete.
            staging = directory.with_suffix(".partial")
            shutil.rmtree(staging, ignore_errors=True)
            try:
                datasets.Imagenette(staging, size="160px", download=True)
                (staging / directory.name).rename(directory)
            except (OSError, RuntimeError) as error:
                raise OSError(
                    f"Could not download Imagenette ({error}). Without a network, extract "
                    "imagenette2-160.tgz from github.com/fastai/imagenette and pass its directory."
                ) from error
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return directory


def load_digits(size: int) -> tuple[NDArray[np.uint8], dict[str, CacheEntry], Layout]:
    """Load scikit-learn's 1,797 handwritten digits (UCI), resized to ``size`` pixels square.

    Returns:
        The images ``(1797, 3, size, size)``, their entries by name, and a layout that holds out
        a quarter of each class.
    """
    from sklearn import datasets

    digits = datasets.load_digits()
    originals = (digits.images * (255 / 16)).round().astype(np.uint8)
    resized = [Image.fromarray(x).resize((size, size), Image.Resampling.BICUBIC) for x in originals]
    images = np.stack([np.asarray(image) for image in resized])[:, None].repeat(3, axis=1)
    labels = {f"{digit}/{index:04}": str(digit) for index, digit in enumerate(digits.target)}
    entries = {
        name: CacheEntry(index, "", hashlib.sha256(originals[index].tobytes()).hexdigest())
        for index, name in enumerate(labels)
    }
    return images, entries, Layout(*split_stratified(labels, fraction=0.25))
