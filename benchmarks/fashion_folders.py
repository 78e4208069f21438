"""Write Fashion-MNIST (Zalando, MIT licence) as class directories, to try a recipe on other images.

    apt-get install dataset-fashion-mnist
    python benchmarks/fashion_folders.py /usr/share/datasets/fashion-mnist data/fashion-mnist

It takes the first 10,000 training images, about Imagenette's count, and all 10,000 test images.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def main(source: Path, output_directory: Path) -> None:
    def read_idx(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((source / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    for split, prefix in ("train", "train"), ("val", "t10k"):
        images = read_idx(f"{prefix}-images-idx3", 16).reshape(-1, 28, 28)
        for index, label in enumerate(read_idx(f"{prefix}-labels-idx1", 8)[:10_000]):
            (directory := output_directory / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[index]).save(directory / f"{index:05}.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
