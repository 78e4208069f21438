"""A table yields the array that was saved in it, or an error that names the resolving option."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kerjepa_core.diagnosis.embedding_files import load_embeddings
from kerjepa_core.diagnosis.embedding_tables import TableOptions

N, D = 12, 4
Z = np.random.default_rng(0).normal(size=(N, D))
LABELS = np.arange(N) % 3
CODES = (20 * Z).astype(int)
HEADERS = {
    "from 0": range(D),
    "from 1": range(1, D + 1),
    "R": [f"V{k + 1}" for k in range(D)],
    "letters": list("abcd"),
}
METADATA = {
    "label": LABELS,
    "Class ID": LABELS.astype(float),
    "target": np.where(LABELS, LABELS, np.nan),
    "digit": LABELS,
    "id": 1000 + 7 * np.arange(N),
    "frame": np.arange(1, N + 1),
    "file": [f"{k}_2, é.png" for k in range(N)],
    "species": ["7", "cat", "cat", "NA"] * 3,
}
DIALECTS = [
    {},
    {"sep": "\t", "encoding": "utf-16"},
    {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"},
    {"sep": "|", "lineterminator": "\r\r\n", "na_rep": "NA"},
    {"sep": " ", "na_rep": "NA"},
    {"sep": " ", "decimal": ",", "na_rep": "NaN"},
    {"decimal": ","},
    {"quoting": 1, "encoding": "cp1252"},
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "z.csv"


def load_text(path, text, **options):
    path.write_text(text)
    return load_embeddings(path, table_options=TableOptions(**options))


def format_rows(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    header=st.sampled_from(list(HEADERS)),
    metadata=st.dictionaries(st.sampled_from(list(METADATA)), st.integers(0, D), max_size=3),
    index=st.sampled_from([None, range(N), 5 * np.arange(N)[::-1], list("abcdefghijkl")]),
    dialect=st.sampled_from(DIALECTS),
)
def test_pandas_table_yields_its_coordinates(path, header, metadata, index, dialect):
    frame = pd.DataFrame(Z, index=index, columns=HEADERS[header])
    for name, position in metadata.items():
        frame.insert(position, name, METADATA[name])
    frame.to_csv(path, index=index is not None, **dialect)
    array, _, dropped_columns = load_embeddings(path)
    np.testing.assert_array_equal(array, Z)
    assert set(dropped_columns) - {"column 1"} == set(metadata)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("index", [False, True])
def test_headerless_table_keeps_its_first_row_and_dead_coordinates(path, dialect, index):
    expected = Z * [1, 1, 1, 0] + 0.0
    expected[0] = 0
    pd.DataFrame(expected).assign(y=LABELS).to_csv(path, header=False, index=index, **dialect)
    np.testing.assert_array_equal(load_embeddings(path).array, expected)


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ", "])
@pytest.mark.parametrize("comments", ["# ", ""])
@pytest.mark.parametrize("header", ["", "embeddings", "{}", "run 3, epoch 20\n{}"])
def test_savetxt_header_is_not_a_sample(path, header, comments, delimiter):
    for names in HEADERS.values():
        text = header.format(delimiter.join(map(str, names)))
        np.savetxt(path, Z, delimiter=delimiter, header=text, comments=comments)
        np.testing.assert_array_equal(load_embeddings(path).array, Z)


@pytest.mark.parametrize("header", ["a b c d label", "a,b,c,d,label"])
def test_savetxt_comment_names_the_label_column(path, header):
    np.savetxt(path, np.c_[Z, LABELS], header=header, footer="end")
    array, _, dropped_columns = load_embeddings(path)
    assert np.array_equal(array, Z) and dropped_columns == ("label",)


R_ROWS = [[f'"{k + 1}"', *row] for k, row in enumerate(Z)]


@pytest.mark.parametrize(
    "text, expected",
    [
        ('"","V1","V2","V3","V4"\n' + format_rows(R_ROWS), Z),
        ('"V1" "V2" "V3" "V4"\n' + format_rows(R_ROWS, " "), Z),
        ("Unnamed: 0,0,1,2,3\n" + format_rows([3 * k, *row] for k, row in enumerate(Z)), Z),
        ("Report,,,\n,,,\na,b,c,d\nm,m,m,m\n" + format_rows(Z) + ",,,\n", Z),
        ("z,z,z,z\n0,1,2,3\n" + format_rows(Z), Z),
        ("sep=;\n" + format_rows((["", *row, ""] for row in Z), ";"), Z),
        (format_rows(Z[:5]) + "\n" + format_rows(Z[5:]), Z),
        (format_rows(CODES), CODES),
        (",0,1,2,3,label\n" + format_rows(np.c_[np.arange(N), CODES, LABELS]), CODES),
        ("0,1,2,3\n" + format_rows(np.sign(Z)), np.sign(Z)),
        ("#V1,V2,V3,V4\n" + format_rows(Z), Z),
        ("x\n" + format_rows(Z[:, :1]), Z[:, :1]),
    ],
)
def test_other_layouts_yield_their_coordinates(path, text, expected):
    np.testing.assert_array_equal(load_text(path, text).array, expected)


@pytest.mark.parametrize("marker", ["", "NA", "NaN", "null", "#N/A"])
@pytest.mark.parametrize("header", [False, True, list("abcd")])
@pytest.mark.parametrize("cells", [np.s_[0, 2], np.s_[0, 1:], np.s_[1:, 1], np.s_[:, 2], np.s_[5]])
def test_missing_values_are_reported_with_their_line(path, cells, header, marker):
    z = Z.copy()
    z[cells] = np.nan
    pd.DataFrame(z).to_csv(path, index=False, header=header, na_rep=marker)
    line_number = np.isnan(z).any(1).argmax() + 1 + bool(header)
    with pytest.raises(ValueError, match=f"line {line_number} has '{marker}' .* missing value"):
        load_embeddings(path)


@pytest.mark.parametrize(
    "text",
    [
        format_rows(np.c_[Z, LABELS]),
        "V1,V2,V3,V4,V5\n" + format_rows([*row, k % 3] for k, row in enumerate(Z)),
        "0,1,2,3,mean loss\n" + format_rows(np.c_[Z, Z[:, 0] ** 2]),
        ",a,b,c,d\n" + format_rows(np.c_[Z[:, 0] ** 2, Z]),
        format_rows([*row, (-1) ** k] for k, row in enumerate(Z)),
    ],
)
def test_ambiguous_column_is_resolved_by_the_option_in_the_error(path, text):
    with pytest.raises(ValueError, match="coordinates or labels") as error:
        load_text(path, text)
    columns = shlex.split(re.search("--drop-columns (.*) or --keep", str(error.value))[1])
    np.testing.assert_array_equal(load_text(path, text, drop_columns=columns).array, Z)
    assert load_text(path, text, keep_columns=columns).array.shape == (N, D + 1)


@pytest.mark.parametrize("prefix", ["emb_", ""])
def test_second_numbered_series_is_ambiguous(path, prefix):
    header = [f"{prefix}{k}" for k in range(D)]
    text = format_rows([[*header, "umap_1", "umap_2"], *np.c_[Z, 9 * Z[:, :2]]])
    with pytest.raises(ValueError, match="--drop-columns umap_1 umap_2 or"):
        load_text(path, text)
    np.testing.assert_array_equal(load_text(path, text, drop_columns=["umap_1", "umap_2"]).array, Z)
    np.testing.assert_array_equal(load_text(path, text, drop_columns=header).array, 9 * Z[:, :2])


@pytest.mark.parametrize("first_row, z", [([0, 1, 2, 3], CODES), ([3, 7, 12, 40], Z)])
def test_ambiguous_first_row_is_resolved_by_the_header_option(path, first_row, z):
    text = format_rows([first_row, *z])
    with pytest.raises(ValueError, match="--header or --no-header"):
        load_text(path, text)
    np.testing.assert_array_equal(load_text(path, text, has_header=True).array, z)
    np.testing.assert_array_equal(load_text(path, text, has_header=False).array, [first_row, *z])


def test_ambiguous_comma_is_resolved_by_the_delimiter_option(path):
    text = "0,5\n-1,25\n3,75\n"
    with pytest.raises(ValueError, match="--delimiter"):
        load_text(path, text)
    assert load_text(path, text, delimiter=";").array.tolist() == [[0.5], [-1.25], [3.75]]
    assert load_text(path, text, delimiter=",").array.tolist() == [[0, 5], [-1, 25], [3, 75]]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "no data rows"),
        ("a,b\nc,d\n", "no column holds mostly numbers"),
        (format_rows([*Z, Z.sum(0)]), "line 13 holds the totals"),
        (format_rows([*Z[:3], Z[3, 1:], *Z[4:]]), "line 4 has 3 cells, expected 4"),
        (format_rows([["oops", 0.1, 0.2, 0.3], *Z]), "line 1 has 'oops' .* not a finite number"),
        (format_rows([*Z, [np.inf] * D]), "line 13 has 'inf'"),
        (format_rows([*Z, ["1,234", 0.1, 0.2, 0.3]], ";"), "thousands separator"),
        ("z,y\n" + format_rows([f'"{row.tolist()}"', k % 3] for k, row in enumerate(Z)), "'z'"),
    ],
)
def test_invalid_table_raises_with_its_cause(path, text, message):
    with pytest.raises(ValueError, match=message):
        load_text(path, text)
