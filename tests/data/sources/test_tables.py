import csv
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.data.sources.tables import table_splits
from lockstep.support.errors import UsageError

ROWS = [("a/one.jpg", "0"), ("b/two words.PNG", "2"), ("b/猫.jpg", "1")]


def read(path, text, encoding="utf-8", split="all", label_column=None):
    path.write_bytes(text.encode(encoding))
    samples = table_splits(path, None, None, label_column)[split]()
    labels = [samples.classes[label] if label >= 0 else None for label in samples.labels]
    return [(samples.store.relative_path(row), label) for row, label in zip(samples.rows, labels, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        "a/one.jpg 0\nb/two words.PNG 2\nb/猫.jpg 1",
        "\n  a\\one.jpg   0  \r\n\r\nb\\two words.PNG\t2\r\n# a remark\r\nb\\猫.jpg\u00a01\r\n",
        'a/one.jpg 0\r"b/two words.PNG" 2\rb/猫.jpg 1\r',
        "a/one.jpg 0.000000e+00\nb/two words.PNG 2E+00\nb/猫.jpg １",
        "path label\na/one.jpg 0\nb/two words.PNG 2\nb/猫.jpg 1\n",
        "Image Path, Label\na/one.jpg, 0\nb/two words.PNG, 02\nb/猫.jpg, 1.0\n",
        "My photos;;\n;;\nFILE_NAME;Class;\na/one.jpg;0,0;\nb/two words.PNG;2,0;\n;;\nb/猫.jpg;1,0;\n",
        "sep=;\nDatei;Klasse\na/one.jpg;0\nb/two words.PNG;2\nDatei;Klasse\nb/猫.jpg;1\n",
        '"label"\t"path"\n"0"\t"a/one.jpg"\n"2"\t"b/two words.PNG"\n"1"\t"b/猫.jpg"\n',
        ",path,width,label\n0,a/one.jpg,9,0\n1,b/two words.PNG,8,2\n2,b/猫.jpg,7,1\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_many_ways_to_save_one_table(tmp_path, text, encoding):
    assert read(tmp_path / "t.csv", text, encoding) == ROWS


WORD = st.text("abcXYZ019_-é猫я", min_size=1, max_size=6)
PATHS = st.builds(
    lambda first, joint, second, extension: f"{first}{joint}{second}.{extension}",
    WORD,
    st.sampled_from(["/", " ", ", ", ";", "'", " 7 "]),
    WORD,
    st.sampled_from(["jpg", "JPEG", "png"]),
)
LABELS = st.sampled_from([["0", "1", "17"], ["cat", "sea lion", "猫"]])


@given(st.data(), LABELS, st.sampled_from(" ,;\t"), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_what_is_written_is_read_back(tmp_path_factory, data, labels, separator, newline, header):
    rows = data.draw(st.lists(st.tuples(PATHS, st.sampled_from(labels)), min_size=1, max_size=8))
    written, text = [("path", "label")] * header + rows, io.StringIO()
    if separator == " ":
        text.write("".join(f"{path} {label}{newline}" for path, label in written))
    else:
        csv.writer(text, delimiter=separator, lineterminator=newline).writerows(written)
    assert read(tmp_path_factory.mktemp("t") / "t.txt", text.getvalue()) == rows


@given(st.binary(max_size=60) | st.text('a.jpg ,;\t"\n1#\\', max_size=60).map(str.encode))
def test_no_content_gives_a_traceback(tmp_path_factory, content):
    path = tmp_path_factory.mktemp("t") / "t.txt"
    path.write_bytes(b"a.jpg 1\n" + content)
    try:
        assert len(table_splits(path, None, None, None)) > 0
    except UsageError as error:
        assert "t.txt" in str(error)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a.jpg,1,2\nb.jpg,3,4", "--label-column"),
        ("a.jpg 1\nb.jpg 2 3", "line 2: the label '2 3'"),
        ("a.jpg,1\nb.jpg,0.5", "line 2: the label '0.5'"),
        ("a.jpg;1\nb.jpg;1,000", "line 2: the label '1,000'"),
        ("a.jpg,1\nb.jpg,N/A", "line 2: the label 'N/A'"),
        ("a.jpg,cat\nb.jpg,tabby, cat", "line 2 has 3 columns"),
        ("a.jpg,1\nb.jpg,1\nTotal,2", "line 3: 'Total'"),
        ("a.jpg,cat\nb.jpg,dog\nc.jpg,#REF!", "line 3: the label '#REF!'"),
        ("name,label\n", "no row with an image"),
        pytest.param("a.jpg 1\n" + "x" * 70_000, "line 2 is over the limit of 64 KB", id="long"),
    ],
)
def test_ambiguity_names_its_cause(tmp_path, text, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path / "t.csv", text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_unmarked_encoding_is_not_guessed(tmp_path, encoding):
    with pytest.raises(UsageError, match="UTF-8"):
        read(tmp_path / "t.csv", "café.jpg 1", encoding)


def test_split_and_named_columns(tmp_path):
    text = "path,genus,species,split\na.jpg,x,y,train\nb.jpg,z,w,Val\n"
    assert read(tmp_path / "t.csv", text, split="val", label_column="species") == [("b.jpg", "w")]


def test_paths_alone_are_unlabelled(tmp_path):
    assert read(tmp_path / "t.txt", "my photo.jpg\na,b.jpg\n") == [("my photo.jpg", None), ("a,b.jpg", None)]


def test_an_endless_row_is_never_held(tmp_path):
    (tmp_path / "t.txt").write_bytes(b"x" * 2**25)
    tracemalloc.start()
    with pytest.raises(UsageError, match="64 KB"):
        table_splits(tmp_path / "t.txt", None, None, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


def test_a_table_of_remarks_alone_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("#gone.jpg,cat\n")
    with pytest.raises(UsageError, match=r"t\.csv has only remarks"):
        table_splits(tmp_path / "t.csv", None, None, None)
