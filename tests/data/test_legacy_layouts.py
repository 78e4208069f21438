"""Stored runs keep their data. Earlier releases computed the fingerprints in this file."""

import hashlib
import zlib

import numpy as np
import pytest
import tifffile

from kerjepa_core.data import load_dataset


def write_directories(root, directories):
    for name in (f"{directory}/{i}.ppm" for directory in directories.split() for i in range(5)):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"P6 1 1 255 " + zlib.crc32(name.encode()).to_bytes(4)[:3])
    if (root / "val").is_dir():
        (root / "val.csv").write_text("".join(f"val/{i}.ppm,{'ab'[i % 2]}\n" for i in range(5)))
    return root


@pytest.mark.parametrize(
    "directories, fingerprint, sizes, is_unchanged",
    [
        # Format 1
        ("train/a train/b val/a val/b", "18da9e35a2ce", (10, 10), True),
        ("a b", "1237b0c25a52", (8, 2), True),
        ("flat", "ff6111d297f4", (5, 0), True),
        ("train/a train/b test/a unlabeled", "c51ea00fd7e4", (10, 5), False),
        ("train2007 train2012 val2007", "dc5c4f580cf9", (5, 0), False),
        ("train/images train/masks val/images val/masks", "a9fc4ccebaaf", (10, 10), False),
        ("train unlabeled", "42f802ef191d", (8, 2), False),
        ("train/a train/b val", "34c120988423", (8, 2), False),
        ("TrainingSet/a TrainingSet/b Validation/a", "fcab3d16ae75", (13, 2), False),
        # Format 2
        ("cat face face_mask", "dc68bbcbf09d", (8, 2), False),
        ("a/p1 a/p2 b/p3 b/p4 unlabeled", "c2aaf8445e79", (23, 2), False),
    ],
)
def test_a_fingerprint_selects_its_layout(tmp_path, directories, fingerprint, sizes, is_unchanged):
    root = write_directories(tmp_path / "set", directories)
    assert (load_dataset(root, size=4).fingerprint == fingerprint) == is_unchanged
    stored = load_dataset(root, size=4, fingerprint=fingerprint)
    assert (stored.fingerprint, (len(stored.train), len(stored.val or []))) == (fingerprint, sizes)


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(
    "table, fingerprint, classes",
    [
        (",id,label\n0,4,a\n1,3,a\n2,2,b\n3,1,b\n4,0,b", "49315845e350", ["a", "b"]),
        ("0.ppm,1,0,0\n1.ppm,1,0,0\n2.ppm,0,1,0\n3.ppm,0,0,1", "9542ccd33bf2", ["0", "1"]),
        ("0.ppm red fox\n1.ppm red deer\n2.ppm cat\n3.ppm cat", "7bd08473a575", ["cat", "red"]),
        ("id,label,split\n0,a,0\n1,a,1\n2,b,0\n3,b,1", "9e0df8eccb5a", ["a", "b"]),
        ("id,label,split\n0,a,train\n1,a,test\n2,b,train\n3,b,train", "9e0df8eccb5a", ["a", "b"]),
        ("file,label\n0.ppm,<5\n1.ppm,<5\n2.ppm,≥5\n3.ppm,≥5\n", "6d070b9eb334", ["<5", "â‰¥5"]),
    ],
)
def test_a_format2_run_keeps_its_labels(tmp_path, table, fingerprint, classes, is_explicit):
    root = write_directories(tmp_path / "set", "x")
    (root / "labels.csv").write_bytes(table.encode())
    labels = root / "labels.csv" if is_explicit else None
    stored = load_dataset(root, size=4, labels=labels, fingerprint=fingerprint)
    assert (stored.fingerprint, stored.classes) == (fingerprint, classes)


def test_a_format2_run_keeps_its_fourth_band_as_alpha(tmp_path):
    (root := tmp_path / "set").mkdir()
    tifffile.imwrite(root / "0.tif", np.full((4, 4, 4), [0, 0, 0, 51], "u1"))
    digest = hashlib.sha256((root / "0.tif").read_bytes()).hexdigest()[:16]
    fingerprint = hashlib.sha256(f"split('0.tif', '', '{digest}')split".encode()).hexdigest()[:12]
    current = load_dataset(root, size=4)
    assert (load_dataset(root, size=4, fingerprint=fingerprint).train.images == 255 - 51).all()
    assert not load_dataset(root, size=4, fingerprint=current.fingerprint).train.images.any()


@pytest.mark.slow
def test_digits_keep_their_fingerprints():
    assert load_dataset("digits", size=8).fingerprint == "27928a8f6ba5"
    assert load_dataset("digits", size=8, holdout=True).fingerprint == "1e5be6b586ae"


def test_an_unknown_fingerprint_gives_the_current_layout(tmp_path):
    root = write_directories(tmp_path / "set", "train/a train/b test/a unlabeled")
    expected = load_dataset(root, size=4).fingerprint
    assert load_dataset(root, size=4, fingerprint="0" * 12).fingerprint == expected


def test_a_broken_file_that_the_run_did_not_use_is_no_error(tmp_path):
    root = write_directories(tmp_path / "set", "train/a train/b test/a unlabeled")
    (root / "unlabeled/broken.png").touch()
    assert len(load_dataset(root, size=4, fingerprint="c51ea00fd7e4").train) == 10
