import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest

from kerjepa_core.data import load_dataset, load_images


def load_small(root, **options):
    return load_dataset(root, size=8, **options)


def get_class_names(dataset, split):
    return [dataset.classes[label] for label in split.labels]


def test_pixels_names_and_labels_stay_together(write_tree, get_colour):
    dataset = load_small(write_tree("train/b/", "train/a/", "train/a/deeper/", "val/a/", "val/b/"))
    assert (dataset.name, dataset.classes) == ("photos", ["a", "b"])
    assert "30 training images and 20 for validation, in 2 classes (a, b)" in dataset.describe()
    for split in (dataset.train, dataset.val):
        assert get_class_names(dataset, split) == [name.split("/")[1] for name in split.names]
        assert [tuple(image[:, 3, 3]) for image in split.images] == list(
            map(get_colour, split.names)
        )
        assert np.array_equal(split.read([7, 2, 7]), split.images[[7, 2, 7]])
        assert np.array_equal(split.read(slice(5, 99)), split.images[5:])
        assert split.nbytes == split.images.nbytes
        assert (split.aspects == 1.5).all()


def test_a_class_missing_from_val_does_not_shift_the_labels(write_tree):
    dataset = load_small(write_tree("train/a/", "train/b/", "train/c/", "val/c/"))
    assert set(dataset.val.labels) == {2}
    assert "No validation image of: a, b" in dataset.describe()


def test_unknown_validation_classes_disable_the_probe_without_an_error(write_tree):
    dataset = load_small(write_tree("train/cat/", "train/dog/", "val/cats/", "val/dog/"))
    assert (len(dataset.train), dataset.val, dataset.train.labels) == (20, None, None)
    assert "training lacks: cats. Did you mean 'cat'?" in dataset.describe()


def test_take_keeps_pixels_names_and_labels_together(write_tree, get_colour):
    train = load_small(write_tree("train/a/", "train/b/", "val/a/", "unlabeled/")).train
    assert train.labels.tolist() == [0] * 10 + [1] * 10 + [-1] * 10
    for indices, expected in [
        ([25, 3, 11], [25, 3, 11]),
        (train.labels >= 0, range(20)),
        (slice(8, 12), range(8, 12)),
        ([], []),
    ]:
        part = train.take(indices)
        assert part.names == [train.names[i] for i in expected]
        assert part.labels.tolist() == [train.labels[i] for i in expected]
        assert [tuple(image[:, 0, 0]) for image in part.images] == list(map(get_colour, part.names))
        assert len(part.aspects) == len(part)


def test_labels_none_keeps_the_splits_and_drops_the_classes(write_tree):
    split = load_small(write_tree("train/a/", "train/b/", "val/a/"), labels="none")
    assert (len(split.train), split.val, split.classes) == (20, None, [])
    whole = load_small(write_tree("monday/", "tuesday/", "1.png", root="days"), labels="none")
    assert (len(whole.train), whole.train.labels) == (21, None)


def test_the_home_directory_is_expanded_and_a_typo_gets_a_suggestion(
    write_tree, tmp_path, monkeypatch
):
    write_tree("a/", "b/")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_small("~/photos").classes == ["a", "b"]
    for typo, expected in ("~/fotos", "photos"), ("imagenete", "imagenette"):
        with pytest.raises(ValueError, match=f"Did you mean '{expected}'"):
            load_small(typo)


def test_accents_match_across_unicode_spellings(write_tree):
    root = write_tree("train/caf\u00e9 noir/", "train/tea/", "val/cafe\u0301 noir/\u00e0 1.JPG")
    dataset = load_small(root)
    assert get_class_names(dataset, dataset.val) == ["caf\u00e9 noir"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_a_name_that_is_not_utf8_loads_and_prints(write_tree):
    dataset = load_small(write_tree(os.fsdecode(b"caf\xe9/"), "tea/"))
    assert len(dataset.train) == 18
    assert b"caf" in dataset.describe().encode()


@pytest.mark.parametrize(
    "names, classes, sizes, note",
    [
        (["a/", "b/"], "a b", (18, 2), "2 of 20 labelled images (10%)"),
        (["train/a/", "train/b/"], "a b", (18, 2), "2 of 20 labelled images (10%)"),
        (["a/train/", "a/test/", "b/train/", "b/test/"], "a b", (20, 20), "test split serves"),
        (["car/", "train/"], "car train", (18, 2), "2 of 20 labelled images (10%)"),
        (
            ["old_train/", "test_tube/"],
            "old_train test_tube",
            (18, 2),
            "2 of 20 labelled images (10%)",
        ),
        (["x_train/x_train/a/", "x_train/x_train/b/", "x_test/x_test/a/"], "a b", (20, 10), ""),
        (["train2017/", "val2017/"], "", (10, 0), "Not used: val2017/"),
        (["unzipped/images/a/", "unzipped/images/b/"], "a b", (18, 2), ""),
        (["set/Train/a/", "set/Train/b/", "set/Valid/a/"], "a b", (20, 10), ""),
        (["train/images/a/", "train/images/b/", "val/images/b/"], "a b", (20, 10), ""),
        (["train/a/", "train/b/", "val/b/2020/"], "a b", (20, 10), ""),
        (["train/a/", "train/b/", "test/a/"], "a b", (20, 10), "test/ serves for validation"),
        (["train/a/", "train/b/", "val/a/", "test/a/"], "a b", (20, 10), "Not used: test/ (10"),
        (["train/a/", "train/b/", "test/"], "a b", (18, 2), "Not used: test/ (10"),
        (["train/a/", "train/b/", "val/images/"], "a b", (18, 2), "Not used: val/ (10"),
        (["a/", "b/", "cover.png"], "a b", (18, 2), "outside the class directories (cover.png)"),
        (
            ["x/a/", "x/b/", "cover.png"],
            "a b",
            (18, 2),
            "outside the class directories (cover.png)",
        ),
        (["1.png"], "", (1, 0), "1 training image without labels, so there is no probe"),
        (["images/"], "", (10, 0), "no probe"),
        (["train/", "val/"], "", (10, 0), "Not used: val/ (10"),
        (["a/", "b/", *(f"{i}.png" for i in range(5))], "", (25, 0), "not used as classes"),
        (["a/1.png", "b/1.png"], "", (2, 0), "No class has two distinct images"),
        # Every training image is used, with or without a label.
        (["train/a/", "train/b/", "test/a/", "unlabeled/"], "a b", (30, 10), "(10 without a"),
        (["train/a/", "train/b/", "train/Unlabelled/x/", "val/a/"], "a b", (30, 10), ""),
        (["labeled/a/", "labeled/b/", "unlabeled_images/"], "a b", (28, 2), ""),
        (["a/", "b/", "unlabeled/"], "a b", (28, 2), "Training on ./, unlabeled/"),
        (["train/a/", "train/b/", "val/a/", "val/unlabeled/"], "a b", (20, 10), ""),
        (["train/", "unlabeled/"], "", (20, 0), ""),
        (["unlabeled/"], "", (10, 0), ""),
        (["train2007/", "train2012/", "val2007/"], "", (20, 0), "on train2007/, train2012/"),
        (["train2007/", "train2012/"], "", (20, 0), ""),
        (["train/a/", "train/b/", "train_extra/b/", "val/b/"], "a b", (30, 10), ""),
        (["train.X1/a/", "train.X1/b/", "train.X2/a/", "val.X/b/"], "a b", (30, 10), ""),
        (["train/a/", "train/b/", "trainval/a/", "val/a/"], "a b", (20, 10), "used: trainval/"),
        # Splits, cities and storage directories are not classes.
        (["TrainingSet/a/", "TrainingSet/b/", "Validation/a/"], "a b", (20, 10), ""),
        (["train_images/", "test/"], "", (10, 0), "Not used: test/"),
        (["train/", "test1/"], "", (10, 0), "Not used: test1/"),
        (["train/ulm/", "train/jena/", "val/lindau/", "val/bonn/"], "", (20, 0), "lacks: bonn"),
        (["train/a/", "train/b/", "val/a/", "val/misc/1.png"], "a b", (20, 10), "val/misc/1.png"),
        (["fold1/", "fold2/"], "", (20, 0), "because of their names"),
        (["images/", "depth/"], "", (20, 0), "because of their names"),
        (["val/", "test/"], "", (20, 0), "because of their names"),
        # Masks are not trained on.
        (["train/images/", "train/masks/", "val/images/", "val/masks/"], "", (10, 0), "as masks"),
        (["train/", "train_masks/"], "", (10, 0), "masks: train_masks/"),
        (["train/", "trainannot/", "val/", "valannot/"], "", (10, 0), "as masks"),
        (["JPEGImages/", "SegmentationClass/"], "", (10, 0), "masks: Segment"),
        (["leftImg8bit/train/ulm/", "gtFine/train/ulm/"], "", (10, 0), "masks: gtFine/"),
        (["a/images/", "a/masks/", "b/images/", "b/masks/"], "a b", (18, 2), "a/masks/, b/"),
        # These only resemble the above.
        (["with_mask/", "without_mask/"], "with_mask without_mask", (18, 2), "--labels none"),
        (["mask/", "pilgrimage/", "train/"], "mask pilgrimage train", (27, 3), ""),
        (["image/", "table/", "text/"], "image table text", (27, 3), ""),
        (["face/", "face_mask/"], "face face_mask", (18, 2), "face_mask: used as a class"),
        (["wine/", "wine_label/", "cork/"], "cork wine wine_label", (27, 3), ""),
        (["train/face/", "train/face_masks/", "val/face_masks/"], "face face_masks", (20, 10), ""),
        (["0/", "1/", "mask/"], "0 1 mask", (27, 3), ""),
        (["oval/", "protest/", "train/"], "oval protest train", (27, 3), ""),
    ],
)
def test_layouts(write_tree, names, classes, sizes, note):
    dataset = load_small(write_tree(*names))
    assert dataset.classes == classes.split()
    assert (len(dataset.train), len(dataset.val or [])) == sizes
    assert (dataset.train.labels is None) == (dataset.val is None) == (not classes)
    assert note in dataset.describe()


def test_validation_images_that_are_copies_of_training_images_are_named(write_tree):
    root = write_tree("train/a/", "train/b/", "val/a/")
    assert "Also among" not in load_small(root).describe()
    shutil.copy(root / "train/a/3.png", root / "val/a/copy.png")
    assert "training files: 1 validation image (val/a/copy.png)" in load_small(root).describe()


def test_hidden_and_non_image_files_do_not_change_the_dataset(write_tree):
    clean = load_small(write_tree("a/", "b/", root="clean"))
    root = write_tree(
        "a/", "b/", "a/.ipynb_checkpoints/", "__MACOSX/a/", ".git/", "run/plots/1.png"
    )
    for name in ("a/._0.png", ".DS_Store", "a/Thumbs.db", "labels.csv", "README"):
        (root / name).write_text("x")
    for name in ("run/config.json", "run/metrics.csv"):
        (root / name).touch()
    (root / "empty").mkdir()
    (root / "a/loop").symlink_to(root)
    os.mkfifo(root / "a/pipe.png")
    dataset = load_small(root)
    assert dataset.fingerprint == clean.fingerprint
    assert "Ignored 6 other files" in dataset.describe()


def test_links_to_files_and_directories_are_followed(write_tree, tmp_path):
    original, root = write_tree("a/", "b/"), tmp_path / "links"
    (root / "b").mkdir(parents=True)
    (root / "a").symlink_to(original / "a")
    for file in (original / "b").iterdir():
        (root / "b" / file.name).symlink_to(file)
    assert load_small(root).fingerprint == load_small(original).fingerprint
    (root / "c").symlink_to(tmp_path / "unmounted")
    with pytest.raises(OSError, match=r"Cannot follow .*links/c"):
        load_small(root)


@pytest.mark.parametrize("layout", [("train/a/", "train/b/", "val/a/"), ("a/", "b/")])
def test_all_broken_files_are_named_and_skipping_equals_removing(write_tree, layout):
    root = write_tree(*layout)
    clean, first, last = load_small(root), layout[0], layout[-1]
    (root / first / "cut.png").write_bytes((root / first / "0.png").read_bytes()[:45])
    (root / first / "empty.jpg").touch()
    (root / last / "page.jpg").write_text("<html>404</html>")
    (root / last / "gone.png").symlink_to("nowhere.png")
    for _ in ("decoded", "cached"):
        with pytest.raises(ValueError, match=r"(?s)4 files.*--skip-broken") as error:
            load_small(root)
        skipped = load_small(root, skip_broken=True)
        for name in ("cut.png", "empty.jpg: an empty", "page.jpg: not an image", "gone.png"):
            assert name in str(error.value) and name in skipped.describe()
        assert skipped.fingerprint == clean.fingerprint
        assert np.array_equal(skipped.train.images, clean.train.images)


def test_a_source_without_images_raises_with_the_cause(tmp_path):
    directory = tmp_path / "x"
    with pytest.raises(ValueError, match="does not exist"):
        load_small(directory)
    directory.mkdir()
    (directory / "set.zip").touch()
    with pytest.raises(ValueError, match=r"No images .* 1 other file \(.zip\)"):
        load_small(directory)
    with pytest.raises(ValueError, match="is a file"):
        load_small(directory / "set.zip")
    (directory / "a.png").touch()
    with pytest.raises(ValueError, match="leaves no images"):
        load_small(directory, skip_broken=True)


def test_the_fingerprint_depends_on_content_but_not_size_location_or_mtime(write_tree, tmp_path):
    root = write_tree("a/", "b/")
    before = load_small(root).fingerprint
    copy = shutil.copytree(root, tmp_path / "elsewhere", copy_function=shutil.copy)
    assert load_dataset(copy, size=16).fingerprint == before
    shutil.copy(copy / "a/0.png", copy / "a/1.png")
    assert load_small(copy).fingerprint != before


def test_load_images_returns_every_image(write_tree, get_colour):
    split, classes, _ = load_images(write_tree("train/a/", "train/b/", "val/b/", "extra/"), size=8)
    assert classes == ["a", "b"]
    assert split.labels.tolist() == [-1] * 10 + [0] * 10 + [1] * 20
    assert [tuple(image[:, 0, 0]) for image in split.images] == list(map(get_colour, split.names))


@pytest.mark.slow
def test_digits_match_scikit_learn():
    from sklearn.datasets import load_digits

    source, dataset = load_digits(), load_small("digits")
    assert (len(dataset.train), len(dataset.val)) == (1347, 450)
    indices = [int(name.split("/")[1]) for name in dataset.val.names]
    assert np.array_equal(dataset.val.labels, source.target[indices])
    assert np.abs(dataset.val.images - source.images[indices, None] * 255 / 16).max() <= 0.5
    assert load_dataset("digits", size=16).fingerprint == dataset.fingerprint
    assert load_images("digits", size=8, labels="none")[1] == []


@pytest.mark.parametrize(
    "directories",
    [
        "train/a train/b val/a test/a test/b",
        "train/a train/b val/a test/b trainval/a",
        "set/train/a set/train/b set/valid/b set/test/images/a set/test/images/c",
        "val/a val/b test/a",
    ],
)
def test_load_images_labels_every_split(write_tree, directories):
    root = write_tree(*(f"{directory}/" for directory in directories.split()))
    split, classes, _ = load_images(root, size=8)
    assert split.labels.min() == 0
    assert [classes[i] for i in split.labels] == [name.split("/")[-2] for name in split.names]


def test_a_directory_shadows_a_builtin_dataset(write_tree, tmp_path, monkeypatch):
    write_tree("a/", "b/", root="digits")
    monkeypatch.chdir(tmp_path)
    assert load_small("digits").classes == ["a", "b"]


@pytest.mark.slow
def test_imagenette_downloads_once_and_a_failure_leaves_nothing(
    write_tree, cache_directory, monkeypatch
):
    from torchvision.datasets import imagenette

    source = write_tree("train/n01440764/1.JPEG", "train/n02102040/2.JPEG", "val/n01440764/3.JPEG")
    requests = []

    def download(url, root, **options):
        requests.append(url)
        shutil.copytree(source, Path(root) / "imagenette2-160")
        if len(requests) == 1:
            raise URLError("connection lost")

    monkeypatch.setattr(imagenette, "download_and_extract_archive", download)
    with pytest.raises(OSError, match=r"Could not download Imagenette .*connection lost"):
        load_small("imagenette")
    assert not list(cache_directory.rglob("*.JPEG"))
    for _ in range(2):
        dataset = load_small("imagenette")
        assert (dataset.name, len(dataset.train), len(dataset.val)) == ("imagenette", 2, 1)
    assert [url.rpartition("/")[2] for url in requests] == ["imagenette2-160.tgz"] * 2


@pytest.mark.slow
def test_loading_does_not_import_torch():
    code = "import sys, kerjepa_core.data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
