import shutil
from collections import Counter

import numpy as np
import pytest

from kerjepa_core.data import load_dataset
from kerjepa_core.data.holdout import split_stratified


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_a_stratified_partition_independent_of_order(seed):
    rng = np.random.default_rng(seed)
    labels = {f"{i}.png": str(label) for i, label in enumerate(rng.geometric(0.3, 500))}
    train, val = split_stratified(labels)
    assert train | val == labels and not train.keys() & val.keys()
    val_counts = Counter(val.values())
    for label, n in Counter(labels.values()).items():
        assert abs(val_counts[label] - n / 10) < 1 and min(1, n - 1) <= val_counts[label] < n
    assert split_stratified(dict(reversed(labels.items())))[1] == val


@pytest.mark.parametrize("seed", range(10))
def test_overlapping_groups_are_never_split_and_no_class_is_emptied(seed):
    rng = np.random.default_rng(seed)
    labels = {f"{i}.png": str(label) for i, label in enumerate(rng.geometric(0.4, 300))}
    groupings = [{name: str(rng.integers(count)) for name in labels} for count in (200, 3000)]
    train, val = split_stratified(labels, groupings)
    for keys in groupings:
        assert not {keys[name] for name in train} & {keys[name] for name in val}
    assert set(train.values()) == set(labels.values())
    assert 0.05 < len(val) / len(labels) < 0.25


@pytest.mark.parametrize("names", [("train/a/", "train/b/", "val/a/"), ("a/", "b/")])
def test_holdout_leaves_the_validation_images_unseen(write_tree, get_colour, names):
    root = write_tree(*names)
    full, tuning = (load_dataset(root, size=8, holdout=holdout) for holdout in (False, True))
    assert sorted(tuning.train.names + tuning.val.names) == full.train.names
    actual_colours = [tuple(image[:, 0, 0]) for image in tuning.val.images]
    assert actual_colours == list(map(get_colour, tuning.val.names))
    assert tuning.fingerprint != full.fingerprint


@pytest.mark.parametrize("holdout", [False, True])
@pytest.mark.parametrize("destination", ["a", "b", "unlabeled"])
def test_duplicate_files_stay_in_one_split(write_tree, destination, holdout):
    root = write_tree("a/", "b/", "unlabeled/")
    for i in range(10):
        shutil.copy(root / f"a/{i}.png", root / destination / f"copy{i}.png")
    dataset = load_dataset(root, size=8, holdout=holdout)
    train, val = ({x.tobytes() for x in split.images} for split in (dataset.train, dataset.val))
    assert not train & val and set(dataset.val.labels) == {0, 1}


@pytest.mark.parametrize("holdout", [False, True])
@pytest.mark.parametrize(
    "pattern",
    [
        "{label}/{label}_subject{subject}/{i}.png",
        "{label}/subject{subject}/{i}.png",
        "train/{label}/scans/subject{subject}/visit{i}/0.png",
        "{label}/hospital{hospital}/subject{subject}/{i}.png",
        "set/{label}/batch_{i}/subject{subject}/0.png",
    ],
)
def test_subject_directories_stay_in_one_split(write_tree, pattern, holdout):
    subjects = {}
    for label, subject, i in np.ndindex(2, 5, 3):
        name = pattern.format(label="ab"[label], subject=subject, i=i, hospital=subject % 2)
        subjects[name] = next(part for part in name.split("/") if "subject" in part)
    dataset = load_dataset(write_tree(*subjects), size=8, holdout=holdout)
    train, val = ({subjects[n] for n in split.names} for split in (dataset.train, dataset.val))
    assert not train & val and np.bincount(dataset.val.labels).tolist() == [3, 3]
    assert "Held out whole" in dataset.describe()


@pytest.mark.parametrize(
    "directories",
    [["a/photos/", "b/scans/"], ["a/a/", "b/"], ["a/batch_1/", "a/batch_2/", "b/images/"]],
)
def test_wrapper_and_storage_directories_are_not_subjects(write_tree, directories):
    dataset = load_dataset(write_tree(*directories), size=8)
    assert len(dataset.val) == len(directories)


@pytest.mark.parametrize("source", ["column", "directory"])
def test_the_subjects_of_a_table_stay_in_one_split(write_tree, source):
    separator = "_" if source == "column" else "/"
    subjects = {f"p{s}{separator}{i}.png": s for s in range(6) for i in range(4)}
    root = write_tree(*subjects)
    heading = "patient_id" if source == "column" else "other"
    rows = "".join(f"{name},{'ab'[s % 2]},{s}\n" for name, s in subjects.items())
    (root / "labels.csv").write_text(f"file,label,{heading}\n{rows}")
    dataset = load_dataset(root, size=8, labels=root / "labels.csv")
    train, val = ({subjects[n] for n in split.names} for split in (dataset.train, dataset.val))
    assert not train & val and len(dataset.val) == 8


@pytest.mark.parametrize(
    "directories, expected_count, note",
    [
        ("a/40X/ a/100X/ b/40X/ b/100X/", 4, "in both splits: 2 directory names (100X, 40X)"),
        ("a/Set_1/ a/Set_2/ b/Set_3/ b/Set_4/", 4, "in both splits: 4 directory names"),
        ("a/p1/ a/p2/ b/p1/ b/p2/", 20, "20 of 40 labelled images (50%)"),
        ("a/ann/ a/bob/ b/cy/ b/di/", 20, "The groups are large"),
        ("a/IMG_1/ a/IMG_2/ a/IMG_3/ b/IMG_4/ b/IMG_5/ b/IMG_6/", 20, "Held out whole: 2 groups"),
    ],
)
def test_the_size_of_the_holdout_is_explained(write_tree, directories, expected_count, note):
    dataset = load_dataset(write_tree(*directories.split()), size=8)
    assert len(dataset.val) == expected_count and note in dataset.describe()


@pytest.mark.parametrize("source", ["discovered", "named", "directories"])
@pytest.mark.parametrize(
    "header, row",
    [
        *(
            (heading, "P{s}")
            for heading in ("Patient Number", "case_id", "pid", "StudyInstanceUID")
        ),
        ("lesion_id,patient_name", "L{s}_{i},P{s}"),
        ("group,slide_id", "{arm},P{s}"),
        ("case,subject_code", "{label},P{s}"),
    ],
)
def test_subject_columns_of_any_table_stay_in_one_split(write_tree, source, header, row):
    prefix = "train/{}/" if source == "directories" else ""
    subjects = {prefix.format("ab"[s % 2]) + f"{s}_{i}.png": s for s, i in np.ndindex(10, 3)}
    root = write_tree(*subjects, *(["val/a/0.png"] if prefix else []))
    labels, metadata = ["file,label"], [f"file,{header}"]
    for name, s in subjects.items():
        labels.append(f"{name},{'ab'[s % 2]}")
        metadata.append(f"{name}," + row.format(s=s, i=name[-5], arm=s % 3, label="ab"[s % 2]))
    (root / "labels.csv").write_text("\n".join(labels))
    (root / "metadata.csv").write_text("\n".join(metadata))
    table = root / "labels.csv" if source == "named" else None
    dataset = load_dataset(root, size=8, labels=table, holdout=bool(prefix))
    train, val = ({subjects[n] for n in split.names} for split in (dataset.train, dataset.val))
    assert not train & val and np.bincount(dataset.val.labels).tolist() == [3, 3]
