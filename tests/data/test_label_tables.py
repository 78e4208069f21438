import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kerjepa_core.data import load_dataset, load_images

CLASSES = ["café", "None", "007"]
ROWS = [(f"{i}.png", CLASSES[i % 3]) for i in range(10)]


def load_small(root, **options):
    return load_dataset(root, size=8, **options)


def load_labels(root, **options):
    split, classes, _ = load_images(root, size=8, **options)
    pairs = zip(split.names, split.labels if classes else [], strict=False)
    return {name: classes[label] for name, label in pairs if label >= 0}


def make_table(header="file,label\n", row="{name},{label}\n"):
    return header + "".join(
        row.format(name=name, label=label, i=name[:-4], back=9 - int(name[:-4]))
        for name, label in ROWS
    )


@pytest.mark.parametrize(
    "content",
    [
        make_table().encode(),
        make_table().encode("utf-8-sig"),
        make_table().replace("\n", "\r\n").encode("cp1252"),
        make_table().replace(",", "\t").encode("utf-16"),
        make_table("File;Size;Class\n", "{name};1,5;{label}\n").encode(),
        make_table("My labels\n\nfile,label,,\n", '"{name}", {label} ,,\n,,,\n').encode(),
        make_table("", "{name} {label}\n").encode(),
        make_table("", "{name}\t{label}\t0\t15\n").encode(),
        make_table("species,id\n", "{label},{i}\n").encode(),
        make_table("photo,what\n").encode(),
        make_table(",file,label\n", "{back},{name},{label}\n").encode(),
        make_table(",id,label\n", "{back},{i},{label}\n").encode(),
        make_table("Unnamed: 0,photo_no,what\n", "{back},{i},{label}\n").encode(),
        make_table("id,image_id,label\n", "{back},{i},{label}\n").encode(),
        make_table(",Unnamed: 0,id,what\n", "{back},{back},{i},{label}\n").encode(),
        make_table(",age,label\n", "{i},3,{label}\n").encode(),
        make_table("id,label\n", "{i}.0,{label}\n").encode(),
        make_table(",label\n", "{i},{label}\n").encode(),
        make_table(",0,1\n", "{back},{name},{label}\n").encode(),
        make_table("0,1\n").encode(),
        make_table("", "{back},{name},{label}\n").encode(),
        make_table("gone.png,None,3\n", "{name},{label},{i}\n").encode(),
        make_table('"","id","label"\n', '"{back}",{i},"{label}"\n').encode(),
        make_table('"id" "label"\n', '"{back}" {i} "{label}"\n').encode(),
        make_table("label,size\n", "{name},{label},3\n").encode(),
        make_table("file,label_2,label\n", "{name},{i},{label}\n").encode(),
        make_table("file,what,fold\n", "{name},{label},{i}\n").encode(),
        make_table(row="train\\{name},{label}\n").encode(),
        make_table(row="/home/someone/old/train/{name},{label}\n").encode(),
        make_table().replace(".png", ".PNG").replace("é", "e\u0301").encode(),
    ],
)
def test_a_table_gives_the_same_labels_however_it_was_saved(write_tree, content):
    root = write_tree("train/")
    (root / "labels.csv").write_bytes(content)
    assert load_labels(root) == {f"train/{name}": label for name, label in ROWS}


@pytest.mark.parametrize("table", ["val.csv", "val/val_annotations.txt", "val/images/x.tsv"])
def test_a_table_labels_a_flat_validation_directory(write_tree, table):
    root = write_tree(*(f"train/{name}/images/" for name in CLASSES), "val/images/")
    (root / table).write_text(make_table())
    dataset = load_small(root)
    assert len(dataset.train) == 30
    assert [dataset.classes[i] for i in dataset.val.labels] == [label for _, label in ROWS]


def test_tables_of_two_splits_may_use_the_same_names(write_tree):
    root = write_tree("train/", "val/", "test/")
    (root / "train.csv").write_text(make_table())
    (root / "val.csv").write_text(make_table(row="{back}.png,{label}\n"))
    (root / "sample_submission.csv").write_text(make_table(row="{name},None\n"))
    found = load_labels(root)
    assert (found["train/1.png"], found["val/8.png"], len(found)) == ("None", "None", 20)


def test_rows_without_an_image_are_named_and_images_without_a_row_are_trained_on(write_tree):
    root = write_tree("x/", "x/new.png", "x/unsure.png")
    (root / "labels.csv").write_text(make_table("file,label\ngone.png,None\nunsure.png,\n"))
    dataset = load_small(root)
    assert "1 row (gone.png)" in dataset.describe()
    assert dataset.train.take(dataset.train.labels == -1).names == ["x/new.png", "x/unsure.png"]
    assert dataset.val.labels.min() == 0


def test_a_named_table_overrides_the_directories_and_none_ignores_tables(
    write_tree, tmp_path, monkeypatch
):
    root = write_tree(*(f"{'ab'[i % 2]}/{name}" for i, (name, _) in enumerate(ROWS)))
    (root / "mine.csv").write_text(make_table())
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_small(root).classes == ["a", "b"]
    assert load_small(root, labels="~/photos/mine.csv").classes == sorted(CLASSES)
    flat = write_tree("x/", root="flat")
    (flat / "labels.csv").write_text(make_table())
    assert load_small(flat, labels="none").classes == []


@pytest.mark.parametrize(
    "content, cause",
    [
        (make_table() + "3.png,dog\n", "row 12 gives x/3.png a second label, 'dog'"),
        (
            make_table("file,width,height\n", "{name},12,8\n"),
            "--labels FILE:COLUMN, from: width, height",
        ),
        ("file\n0.png\n", "no column of labels"),
        (
            "file,dx,sex_M,sex_F\n0.png,a,0,1\n1.png,b,1,0\n2.png,a,1,0\n",
            "unclear.*from: dx, sex_M, sex_F",
        ),
        ("file,region\n0.png,EU\n1.png,NA\n2.png,AS\n", "'NA' may be a class or a missing label"),
        ("", "empty"),
        (make_table("id,frame,label\n", "{i},{back},{label}\n"), "'id', 'frame' all match"),
        (make_table(",file,label\n", "{i},other{name},{label}\n"), "only its row numbers match"),
        (make_table("file,tags\n", "{name},{label} water\n"), "is multi-label"),
        (make_table(row='{name},"cat,{label}"\n'), "is multi-label"),
        (make_table("", "{back},{i},{label}\n"), "columns 1, 2 all match the file names"),
        (make_table("file,a,b\n", "{name},1,1\n"), "columns are multi-label"),
        (make_table("", "{name},1,0,1\n"), "columns are multi-label"),
        (make_table("file,class_1,class_2\n", "{name},0.{i},{label}\n"), "column is unclear"),
        (make_table(row="{name},{label}|b\n"), "is multi-label"),
        (make_table(row='{name},"[1, 2]"\n'), "is multi-label"),
        ("file,label\n0.png,a\n1.png,b\n2.png,a b\n", "'a b' is multi-label"),
        ("".join(f"{i}.png {'AAB'[i % 3]} {i % 3}\n" for i in range(10)), "one class name or two"),
    ],
)
def test_an_unclear_table_stops_the_run_only_if_it_was_named(write_tree, content, cause):
    root = write_tree("x/")
    (root / "labels.csv").write_text(content)
    with pytest.raises(ValueError, match=cause):
        load_small(root, labels=root / "labels.csv")
    dataset = load_small(root)
    assert dataset.classes == [] and "No labels are read from labels.csv" in dataset.describe()


def test_an_explicit_table_must_exist_and_name_images_uniquely(write_tree):
    root = write_tree("a/", "b/")
    for content, cause in [
        (None, "No such file"),
        (make_table(), "0.png in row 2 may be a/0.png, b/0.png"),
        (make_table(row="other{name},{label}\n"), "no column names an image"),
    ]:
        if content:
            (root / "labels.csv").write_text(content)
        with pytest.raises(ValueError, match=cause):
            load_small(root, labels=root / "labels.csv")


def test_captions_and_conflicting_tables_are_not_used_as_classes(write_tree):
    root = write_tree("x/")
    (root / "a.csv").write_text(make_table("image,caption\n", "{name},photo number {i}\n"))
    assert "a.csv, whose values are not the classes" in load_small(root).describe()
    (root / "a.csv").write_text(make_table())
    (root / "b.csv").write_text(make_table(row="{back}.png,{label}\n").replace("None", "007"))
    assert load_small(root).classes == [] and "choose with --labels" in load_small(root).describe()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name_format", ["{}.png", "{:05}.png"])
@pytest.mark.parametrize("heading", ["id", "sample"])
def test_a_pandas_index_is_not_the_file_name(write_tree, seed, name_format, heading):
    rng = np.random.default_rng(seed)
    ids, labels = rng.permutation(12) + seed, rng.choice(["cat", "dog"], 12)
    expected = {name_format.format(i): label for i, label in zip(ids, labels, strict=True)}
    root = write_tree(*expected)
    pd.DataFrame({heading: ids, "label": labels}).to_csv(root / "labels.csv")
    assert load_labels(root) == expected


def test_a_repeated_file_name_is_resolved_by_the_rows_label(write_tree):
    root = write_tree("a/", "b/")
    rows = [f"{i}.png,{c},{'val' if i < 2 else 'train'}\n" for c in "ab" for i in range(10)]
    (root / "labels.csv").write_text("file,label,split\n" + "".join(rows))
    assert load_small(root).val.names == ["a/0.png", "a/1.png", "b/0.png", "b/1.png"]


def test_file_names_keep_their_spaces(write_tree):
    expected = {f"my photo {i}.png" if i % 3 else f"{i}.png": f"grade {i % 2}" for i in range(9)}
    root = write_tree(*expected)
    (root / "labels.txt").write_text("".join(f"{n} {label}\n" for n, label in expected.items()))
    assert load_labels(root) == expected


@pytest.mark.parametrize("classes", [["α", "β"], ["<5", "≥5"], ["猫", "犬"]])  # noqa: RUF001
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_class_names_are_preserved(write_tree, classes, encoding):
    root = write_tree("x/")
    rows = "".join(f"{i}.png,{classes[i % 2]}\n" for i in range(10))
    (root / "labels.csv").write_bytes(rows.encode(encoding))
    assert load_small(root).classes == sorted(classes)


@pytest.mark.parametrize("classes", [["class_1", "class_2", "class_3"], ["car", "target", "train"]])
@pytest.mark.parametrize(
    "dtype, extra",
    [(int, {}), (float, {"age": range(30, 40)}), (bool, {"is_valid": [0] * 7 + [1] * 3})],
)
def test_one_hot_columns_are_classes(write_tree, dtype, classes, extra):
    root = write_tree("x/")
    expected = {f"x/{i}.png": classes[i % 3] for i in range(10)}
    table = pd.get_dummies(pd.Series(expected), dtype=dtype).assign(**extra)
    table.to_csv(root / "labels.csv")
    assert load_labels(root) == expected
    assert len(load_small(root).val) == 3


def test_rows_without_an_image_do_not_affect_the_column_types(write_tree):
    root = write_tree("x/")
    rows = "".join(f"{i}.png,{1 - i % 2},{i % 2}\n" for i in range(10))
    (root / "labels.csv").write_text(f"file,even,odd\nname,flag,flag\n{rows}Total,5,5\n")
    assert load_labels(root) == {f"x/{i}.png": ["even", "odd"][i % 2] for i in range(10)}


def test_integer_labels_written_as_floats_match_class_directories(write_tree):
    root = write_tree("train/0/", "train/1/", "val/")
    (root / "val.csv").write_text("file,label\n0.png,1.0\n1.png,\n2.png,0.0\n")
    assert load_small(root).val.labels.tolist() == [1, 0]


def test_one_hot_columns_without_a_header_are_numbered(write_tree):
    root = write_tree("x/")
    rows = [f"{i}.png,{i % 3 == 0:d},{i % 3 == 1:d},{i % 3 == 2:d}\n" for i in range(10)]
    (root / "labels.csv").write_text("".join(rows))
    assert load_labels(root) == {f"x/{i}.png": str(i % 3) for i in range(10)}


@pytest.mark.parametrize("column", ["odd", "3"])
def test_labels_can_name_one_column_of_a_multi_label_table(write_tree, column):
    root = write_tree("x/")
    rows = "".join(f"{i}.png,{i < 5:d},{i % 2}\n" for i in range(10))
    (root / "t.csv").write_text("file,low,odd\n" + rows)
    expected = {f"x/{i}.png": str(i % 2) for i in range(10)}
    assert load_labels(root, labels=f"{root}/t.csv:{column}") == expected
    with pytest.raises(ValueError, match=r"no column 'even'.*low, odd"):
        load_small(root, labels=f"{root}/t.csv:even")


@pytest.mark.parametrize(
    "classes",
    [["golden retriever", "golden eagle"], ["cat", "great white shark"], ["A320", "Boeing 707"]],
)
@pytest.mark.parametrize(
    "header, row",
    [
        ("", "{name} {label}"),
        ("", "{label} {name}"),
        ("", '{name} "{label}"'),
        ("", "{name} {label} train"),
        ("", "{name} {label} 0 0 12 8"),
        ("file label\n", "{name} {label}"),
        ("file class name\n", "{name} {label}"),
        ("file label site\n", "{name} {label} north"),
    ],
)
def test_class_names_keep_their_spaces(write_tree, classes, header, row):
    root = write_tree("x/")
    expected = {f"x/{i}.png": classes[i % 2] for i in range(10)}
    rows = [row.format(name=name, label=label) for name, label in expected.items()]
    (root / "labels.txt").write_text(header + "\n".join(rows))
    assert load_labels(root) == expected


def write_split_table(root, heading, values):
    """Write the first value for images 0 to 5, the second for 6 and 7, and the last for 8 and 9."""
    cells = [values[0]] * 6 + [values[1]] * 2 + [values[-1]] * 2
    rows = [f"{i}.png,{'ab'[i % 2]},{cell}\n" for i, cell in enumerate(cells)]
    (root / "metadata.csv").write_text(f"file,label,{heading}\n" + "".join(rows))


def get_numbers(split):
    return sorted(int(name[-5]) for name in split.names)


@pytest.mark.parametrize(
    "heading, values, expected_val",
    [
        ("split", ["train", "test"], [6, 7, 8, 9]),
        ("Subset", ["Training", "validation", "testing"], [6, 7]),
        ("set", ["TRAIN", "test", "dev"], [8, 9]),
        ("set", ["tr", "te", "va"], [8, 9]),
        ("fold", ["train", "valid"], [6, 7, 8, 9]),
        ("Usage", ["Training", "PublicTest", "PrivateTest"], [6, 7, 8, 9]),
        ("anything", ["", "val"], [6, 7, 8, 9]),
        ("is_valid", ["False", "True"], [6, 7, 8, 9]),
        ("in_test_set", ["0", "1"], [6, 7, 8, 9]),
        ("is_training_img", ["1", "0"], [6, 7, 8, 9]),
        ("train,val,test", ["1,0,0", "0,1,0", "0,0,1"], [6, 7]),
        ("is_valid,is_test", ["no,no", "no,yes", "yes,no"], [8, 9]),
    ],
)
def test_a_split_column_assigns_the_splits(write_tree, heading, values, expected_val):
    root = write_tree("x/")
    write_split_table(root, heading, values)
    dataset = load_small(root)
    assert (get_numbers(dataset.train), get_numbers(dataset.val)) == (list(range(6)), expected_val)
    assert dataset.val.labels.tolist() == [int(name[-5]) % 2 for name in dataset.val.names]


@pytest.mark.parametrize("pattern", ["{i}.png", "train/{i}.png", "{c}/{i}.png"])
def test_a_split_column_applies_to_any_layout_and_labels_setting(write_tree, pattern):
    root = write_tree(*(pattern.format(i=i, c="ab"[i % 2]) for i in range(10)))
    write_split_table(root, "split", ["train", "val", "test"])
    for labels in None, root / "metadata.csv":
        dataset = load_small(root, labels=labels)
        assert (get_numbers(dataset.train), get_numbers(dataset.val)) == (list(range(6)), [6, 7])
    assert get_numbers(load_small(root, labels="none").train) == list(range(6))
    assert len(load_labels(root)) == 10


@pytest.mark.parametrize(
    "heading, values", [("partition", ["0", "1", "2"]), ("set", ["train", "query", "gallery"])]
)
def test_unknown_split_values_stop_training_but_not_embedding(write_tree, heading, values):
    root = write_tree("x/")
    write_split_table(root, heading, values)
    with pytest.raises(ValueError, match=rf"column '{heading}' has the values .*--labels none"):
        load_small(root)
    assert len(load_small(root, labels="none").train) == len(load_labels(root)) == 10


def test_flags_that_only_resemble_splits_remove_no_images(write_tree):
    root = write_tree("x/")
    write_split_table(root, "labeled,car,train", ["1,1,1", "0,1,0"])
    assert len(load_small(root).train) == 8
    write_split_table(root, "valid", ["1", "0"])
    with pytest.raises(ValueError, match="column 'valid' puts most rows in val"):
        load_small(root)


def test_numbered_folds_are_reported_and_not_used(write_tree):
    root = write_tree("x/")
    write_split_table(root, "fold", ["0", "1", "2"])
    dataset = load_small(root)
    assert len(dataset.train) == 8 and "column 'fold' is ignored" in dataset.describe()


def test_tables_named_for_splits_divide_one_directory(write_tree):
    root = write_tree("images/")
    rows = [f"{i}.png,{'ab'[i % 2]}\n" for i in range(10)]
    (root / "val.csv").write_text("".join(rows[6:8]))
    (root / "train.csv").write_text("".join(rows[:6]))
    (root / "test.txt").write_text("8.png\n9.png\n")
    dataset = load_small(root)
    assert (get_numbers(dataset.train), get_numbers(dataset.val)) == (list(range(6)), [6, 7])


def test_number_that_matches_two_zero_padded_names_is_rejected(tmp_path):
    for index, name in enumerate(["01", "001", "02", "03"]):
        Image.new("L", (8, 8), index).save(tmp_path / f"{name}.png")
    (tmp_path / "table.csv").write_text("file,label\n1,a\n2,b\n3,a\n")
    with pytest.raises(ValueError, match=r"1 in row 2 may be .*01\.png.*01\.png"):
        load_small(tmp_path, labels=tmp_path / "table.csv")


def test_patient_written_as_integer_and_float_is_one_group(tmp_path):
    rows = ["file,patient,label"]
    for index in range(40):
        Image.new("L", (8, 8), index).save(tmp_path / f"{index}.png")
        rows.append(f"{index}.png,{index // 4}{'.0' if index % 2 else ''},{'ab'[index // 20]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    dataset = load_small(tmp_path)
    train, val = ({int(n[:-4]) // 4 for n in s.names} for s in (dataset.train, dataset.val))
    assert val and not train & val


def test_labels_can_name_one_hot_columns(write_tree):
    root = write_tree("x/")
    rows = "".join(f"{i}.png,{i % 3},{1 - i % 2},{i % 2}\n" for i in range(10))
    (root / "t.csv").write_text("file,grade,even,odd\n" + rows)
    expected = {f"x/{i}.png": ["even", "odd"][i % 2] for i in range(10)}
    assert load_labels(root) == {}
    assert load_labels(root, labels=f"{root}/t.csv:even,odd") == expected


@pytest.mark.parametrize("marker", ["NA", "NaN", "#N/A", "NULL", "<NA>", "#VALUE!", "?"])
def test_a_missing_value_marker_is_no_class(write_tree, marker):
    root = write_tree("x/")
    (root / "labels.csv").write_text(make_table().replace("None", marker))
    assert load_labels(root) == {f"x/{name}": label for name, label in ROWS if label != "None"}
    assert f"no label in labels.csv: 1 value ({marker})" in load_small(root).describe()


def test_na_is_a_class_if_a_directory_has_that_name(write_tree):
    root = write_tree("train/EU/", "train/NA/", "val/")
    (root / "val/labels.csv").write_text("file,label\n0.png,NA\n1.png,EU\n")
    assert load_small(root).val.labels.tolist() == [1, 0]


@pytest.mark.parametrize("directory", [".", "meta", ".."])
@pytest.mark.parametrize("suffix", ["", "_fold1"])
def test_a_named_training_table_brings_the_other_splits_tables(write_tree, directory, suffix):
    root = write_tree("images/")
    (tables := root / directory).mkdir(exist_ok=True)
    rows = [f"{i}.png,{'mf'[i < 5]},{'ab'[i % 2]}\n" for i in range(10)]
    for name, selected in ("train", rows[:6]), ("test", rows[6:]):
        (tables / f"{name}{suffix}.csv").write_text("file,sex,dx\n" + "".join(selected))
    if suffix:
        (tables / "test_fold2.csv").write_text("file,sex,dx\n" + "".join(rows[:4]))
    labels = f"{tables}/train{suffix}.csv:dx"
    dataset = load_small(root, labels=labels)
    assert (get_numbers(dataset.train), get_numbers(dataset.val)) == (list(range(6)), [6, 7, 8, 9])
    assert load_labels(root, labels=labels) == {f"images/{i}.png": "ab"[i % 2] for i in range(10)}


def test_a_test_table_does_not_describe_a_training_directory(write_tree, tmp_path):
    root = write_tree("./", root="train")
    (tmp_path / "train.csv").write_text(make_table())
    (tmp_path / "test.csv").write_text("file\n0.png\n1.png\n")
    dataset = load_small(root, labels=tmp_path / "train.csv")
    assert len(dataset.train) + len(dataset.val) == 10


def test_other_tables_supply_the_splits_that_a_named_table_lacks(write_tree, tmp_path):
    root = write_tree("x/")
    write_split_table(root, "split", ["train", "test"])
    (path := tmp_path / "mine.csv").write_text(make_table())
    dataset = load_small(root, labels=path)
    assert (dataset.classes, get_numbers(dataset.val)) == (sorted(CLASSES), [6, 7, 8, 9])
    rows = [f"{name},{label},{'val' if name < '3' else 'train'}\n" for name, label in ROWS]
    path.write_text("file,label,split\n" + "".join(rows))
    dataset = load_small(root, labels=path)
    assert (len(dataset.train), get_numbers(dataset.val)) == (7, [0, 1, 2])


def test_split_lists_in_a_directory_without_images_apply_to_its_parent(write_tree):
    root = write_tree("images/a/", "images/b/")
    (root / "meta").mkdir()
    for split, numbers in ("train", range(8)), ("test", [8, 9]):
        (root / f"meta/{split}.txt").write_text("".join(f"a/{i}\nb/{i}\n" for i in numbers))
    dataset = load_small(root)
    assert (len(dataset.train), get_numbers(dataset.val)) == (16, [8, 8, 9, 9])
    assert "Ignored" not in dataset.describe()
