"""Load a directory of images as decoded, labelled splits. Only `batches` imports torch."""

from kerjepa_core.data.dataset import Dataset, Split
from kerjepa_core.data.loading import load_dataset, load_images
from kerjepa_core.data.window import FULL_RANGE, PER_IMAGE

__all__ = ["FULL_RANGE", "PER_IMAGE", "Dataset", "Split", "load_dataset", "load_images"]
