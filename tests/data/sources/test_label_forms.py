"""Tags and numbers, in every form that we read, and as people save or type them."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from patches import write_csv
from pets import write_pets
from PIL import Image
from pyarrow import parquet
from torchvision.datasets import ImageFolder

from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.data.classes import match_class_splits, match_tag_splits, match_tags, match_targets
from lockstep.data.labels import CLASS_LABELS
from lockstep.data.numbers import NUMBER_LABELS
from lockstep.data.samples import settle_reading
from lockstep.data.sources.objects import object_splits
from lockstep.data.sources.opening import open_source
from lockstep.data.sources.splits import require_labels
from lockstep.data.tags import TAG_LABELS
from lockstep.support.errors import UsageError
from lockstep.tasks.registry import load_objective

NAMES = ["desert", "sea", "sunset", "trees"]
MOST = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    for index in range(MOST):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(folder / f"p{index}.png")
    return folder


def opened(source, kind, **options):
    options = SourceSettings(**options)
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        return require_labels(open_source(str(source), options, kind)["all"]())
    return require_labels(object_splits(source, "data", options=options, kind=kind)["all"]())


def table(folder, header, cells, **options):
    rows = [[f"p{index}.png", *(row if isinstance(row, list) else [row])] for index, row in enumerate(cells)]
    return write_csv(folder / "t.csv", [["image", *header], *rows] if header else rows, **options)


def tag_forms(folder, matrix):
    """Yields each form's name, its source, and its flags."""
    import datasets

    files = [f"p{index}.png" for index in range(len(matrix))]
    indices = [np.flatnonzero(row).tolist() for row in matrix]
    names = [[NAMES[place] for place in row] for row in indices]
    vectors = matrix.tolist()
    for separator in (" ", ",", ", ", ";", "|", " | "):
        for delimiter in ",;\t":
            cells = [separator.join(reversed(row)) for row in names]
            yield f"{separator!r} in {delimiter!r}", table(folder, ["tags"], cells, delimiter=delimiter), {}
    yield "no quotes", table(folder, ["tags"], names), {}
    yield "no quotes, semicolons", table(folder, ["tags"], names, delimiter=";"), {}
    yield "no quotes and no header", table(folder, [], names), {}
    yield "Python sets", table(folder, ["labels"], [str(set(row)) for row in names]), {}
    yield "a flag", table(folder, ["what"], ["+".join(row) for row in names]), {"label_separator": "+"}
    yield "Python lists", table(folder, ["labels"], map(str, names)), {}
    yield "Python tuples", table(folder, ["labels"], [str(tuple(row)) for row in names]), {}
    yield "NumPy names", table(folder, ["labels"], [str(np.array(row)) for row in names]), {}
    yield "NumPy vectors", table(folder, ["labels"], [str(row.astype(float)) for row in matrix]), {}
    yield "vectors in a cell", table(folder, ["labels"], [" ".join(map(str, row)) for row in vectors]), {}
    yield "columns", table(folder, NAMES, vectors), {}
    yield "columns in another order", table(folder, NAMES[::-1], [row[::-1] for row in vectors]), {}
    yield "timm's keys", table(folder, [*NAMES, "x"], [[*row, 7] for row in vectors]), {"label_column": ",".join(NAMES)}
    for no, yes in (("", "1"), ("FALSE", "TRUE"), ("0.0", "1.0"), ("-1", "1"), ("N", "Y"), ("", "x")):
        yield f"{no}/{yes}", table(folder, NAMES, [[yes if cell else no for cell in row] for row in vectors]), {}
    yield "columns with no header", table(folder, [], vectors), {}
    slots = [(row + [""] * 4)[:4] for row in names]
    yield "a column a slot", table(folder, list("abcd"), slots), {"label_column": "a,b,c,d"}
    pairs = [(file, name) for file, row in zip(files, names, strict=True) for name in row or [""]]
    yield "a row a label", write_csv(folder / "t.csv", [("image", "label"), *pairs]), {}
    for form, rows in (("names", names), ("indices", indices), ("vectors", vectors)):
        lines = [" ".join(map(str, [file, *row])) for file, row in zip(files, rows, strict=True)]
        (folder / "t.txt").write_text("\n".join(lines))
        yield f"a list of {form}", folder / "t.txt", {}
        lines = [json.dumps({"file_name": file, "labels": row}) for file, row in zip(files, rows, strict=True)]
        (folder / "t.jsonl").write_text("\n".join(lines))
        yield f"JSONL of {form}", folder / "t.jsonl", {}
        parquet.write_table(pa.table({"image": files, "labels": rows}), folder / f"{form}.parquet")
        yield f"Parquet of {form}", folder / f"{form}.parquet", {}
        yield f"a DataFrame of {form}", pd.DataFrame({"path": files, "tags": rows}), {"image_root": str(folder)}
    features = datasets.Features(image=datasets.Value("string"), found=datasets.List(datasets.ClassLabel(names=NAMES)))
    yield "ClassLabels", datasets.Dataset.from_dict({"image": files, "found": indices}, features), {}
    yield (
        "a Dataset",
        [(folder / file, torch.tensor(row).float()) for file, row in zip(files, vectors, strict=True)],
        {},
    )


@settings(max_examples=4)
@example(2517963)  # the first image has no label
@given(st.integers(0, 2**32 - 1))
def test_every_form_of_tags_gives_the_same_labels(folder, seed):
    drawn = np.random.default_rng(seed).random((MOST - 6, 4)) < 0.4
    matrix = np.concatenate([drawn, np.eye(4), np.zeros((1, 4)), np.ones((1, 4))]).astype(int)
    count = 0
    for form, source, flags in tag_forms(folder, matrix):
        samples = opened(source, TAG_LABELS, **flags)
        assert samples.classes == (list("0123") if samples.numbered else NAMES), form
        assert match_tags(samples, NAMES, "the model").labels.tolist() == matrix.tolist(), form
        count += 1
    assert count == 54


def tags_of(samples):
    return [samples.kind.spelled(label, samples.classes) for label in samples.labels]


def test_names_keep_their_spaces_beside_another_separator_or_a_flag(folder):
    assert tags_of(opened(table(folder, ["tags"], ["sea lion, rock", "ice"]), TAG_LABELS)) == ["rock|sea lion", "ice"]
    alone = table(folder, ["tags"], ["sea lion", "ice"])
    assert tags_of(opened(alone, TAG_LABELS, label_separator="none")) == ["sea lion", "ice"]
    assert tags_of(opened(alone, TAG_LABELS.knowing(["ice", "rock", "sea lion"]))) == ["sea lion", "ice"]
    assert tags_of(opened(alone, TAG_LABELS, label_separator="space")) == ["lion|sea", "ice"]
    with settle_reading():
        assert tags_of(opened(alone, TAG_LABELS)) == ["lion|sea", "ice"]


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["ice", "polar bear", "ice polar bear"], "'polar bear'"),
        (["ice", "polar bear", "brown bear"], "'brown bear', 'polar bear'"),
        (["ice", "sea lion", "sea otter"], "'sea lion', 'sea otter'"),
    ],
)
def test_words_that_may_be_one_name_stop(folder, cells, names):
    for flags in ({}, {"literal_labels": True}):
        with pytest.raises(UsageError, match=rf"line \d: .*or two: {names}\..*separator space.*separator none"):
            opened(table(folder, ["tags"], cells), TAG_LABELS, **flags)


@pytest.mark.parametrize("cells", [["sea", "sea sunset"], ["polar_bear", "ice seal"], ["3 7", "1"]])
def test_words_that_are_labels_do_not(folder, cells):
    assert set(opened(table(folder, ["tags"], cells), TAG_LABELS).classes) == set(" ".join(cells).split())


def test_one_column_of_yes_and_no_is_one_label(folder):
    samples = opened(table(folder, ["has_crack"], [0, 1, 0]), TAG_LABELS)
    assert tags_of(match_tag_splits(samples, samples, None, None)[0]) == ["", "has_crack", ""]


def test_class_folders_give_one_tag_or_one_number(tmp_path):
    write_pets(tmp_path, 1)
    (tmp_path / "cat").rename(tmp_path / "big cat")
    assert tags_of(opened(tmp_path, TAG_LABELS)) == ["big cat", "dog", "fox"]
    with pytest.raises(UsageError, match="'big cat', which is not a number"):
        opened(tmp_path, NUMBER_LABELS)
    for name, number in (("big cat", "1.5"), ("dog", "20"), ("fox", "3")):
        (tmp_path / name).rename(tmp_path / number)
    assert opened(tmp_path, NUMBER_LABELS).labels.tolist() == [[1.5], [3], [20]]


@pytest.mark.parametrize(
    ("header", "cells", "words"),
    [
        (["tags"], ["a,b", "a;c"], "line 3.*--label-separator"),
        (["tags"], ["sea,sun", "sea sun"], "line 3.*one label, or several"),
        (["tags"], ["sea sun", "nan"], "line 3.*missing value"),
        (["tags"], ["0.25", "0.5"], "line 2.*--task regression"),
        (["tags"], ["sea", "sun", "sea/sun"], "line 4.*one label, or several"),
        (["tags"], ["sea", "sea sun", "sun, ice"], "line 3.*--label-separator space"),
        (["tags"], ["", ""], "has no labels"),
        (["a", "b"], [[0, 1], [1, 0], [1, 1], [0, 0], [1, "maybe"]], "line 6: the column b holds 'maybe'"),
        (["a", "b", "c"], [[0, 1, 0], [1, 1, 0.5], [1, 0, 1]], "line 3: the column c holds '0.5'"),
        (["a", "b"], [[0, 1], [1, -1]], "line 3: the column b holds '-1'"),
        (["a", "b", "note"], [[0, 1, "blurred"], [1, 1, "sharp"]], "--label-column one-hot"),
    ],
)
def test_unclear_tags_are_named_by_their_line(folder, header, cells, words):
    with pytest.raises(UsageError, match=words):
        opened(table(folder, header, cells), TAG_LABELS)


def test_a_label_that_only_validation_has_is_refused_until_a_class_map_lists_it(folder, tmp_path):
    train = opened(table(folder, ["tags"], ["a b", "b"]), TAG_LABELS)
    val = opened(table(folder, ["tags"], ["b c", "a"]), TAG_LABELS)
    with pytest.raises(UsageError, match=r"lacks: 'c'.*--class-map"):
        match_tag_splits(train, val, None, None)
    (tmp_path / "names.txt").write_text("c\nb\na\n")
    train, val = match_tag_splits(train, val, str(tmp_path / "names.txt"), None)
    assert (train.labels.tolist(), val.labels.tolist()) == ([[0, 1, 1], [0, 1, 0]], [[1, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["0,5", "1,250", "2"], ";", [0.5, 1.25, 2]),
        (["1,250", "3,500"], ";", [1.25, 3.5]),
        (["1.234,5", "7,25", "1.000"], ";", [1234.5, 7.25, 1000]),
        (["1.250", "3.5"], ";", [1.25, 3.5]),
        (["0,333", "1,000"], ",", [0.333, 1]),
        (["1,234.5", "1,000"], ",", [1234.5, 1000]),
        (["1.250", "2.500"], ",", [1.25, 2.5]),
        (["\u22121e-3", "+.5", "'7", "1 000", "-1"], "\t", [-0.001, 0.5, 7, 1000, -1]),
    ],
)
def test_numbers_as_people_write_them(folder, cells, delimiter, expected):
    samples = opened(table(folder, ["weight"], cells, delimiter=delimiter), NUMBER_LABELS)
    assert (samples.classes, samples.labels[:, 0].tolist()) == (["weight"], expected)


def test_a_decimal_comma_before_the_path_is_not_the_separator(folder):
    (folder / "t.csv").write_text("weight;image\n0,5;p0.png\n1,5;p1.png\n")
    assert opened(folder / "t.csv", NUMBER_LABELS).labels.tolist() == [[0.5], [1.5]]


@pytest.mark.parametrize("cell", ["n/a", "NaN", "inf", "12%", "1e999", "3 kg", "1,250"])
def test_a_cell_that_is_no_clear_number_is_named_by_its_line(folder, cell):
    with pytest.raises(UsageError, match="line 4"):
        opened(table(folder, ["weight"], ["1", "2", cell, "4"]), NUMBER_LABELS)


def test_every_form_of_several_numbers_gives_the_same_labels(folder):
    values = [[0.1, 1700000000.25], [-3.0, 1700000001.5]]
    files = ["p0.png", "p1.png"]
    columns = {"image": files, "b": [row[1] for row in values], "a": [row[0] for row in values]}
    parquet.write_table(pa.table(columns), folder / "n.parquet")
    (folder / "n.jsonl").write_text(
        "\n".join(json.dumps({"image": f, "y": v}) for f, v in zip(files, values, strict=True))
    )
    with pytest.raises(UsageError, match=r"several columns of numbers \(a, b\)"):
        opened(table(folder, ["a", "b"], values), NUMBER_LABELS)
    for source, kind, flags in [
        (folder / "t.csv", NUMBER_LABELS, {"label_column": "a,b"}),
        (folder / "t.csv", NUMBER_LABELS, {"label_column": "3,A"}),
        (folder / "n.parquet", NUMBER_LABELS.knowing(["a", "b"]), {}),
        (pd.DataFrame(columns), NUMBER_LABELS, {"label_column": "b,a", "image_root": str(folder)}),
        ([(folder / file, np.array(row)) for file, row in zip(files, values, strict=True)], NUMBER_LABELS, {}),
    ]:
        assert match_targets(opened(source, kind, **flags), ["a", "b"], "the model").labels.tolist() == values
    listed = opened(folder / "n.jsonl", NUMBER_LABELS)
    assert (listed.classes, listed.labels.tolist()) == (["y_1", "y_2"], values)
    with pytest.raises(UsageError, match="gives y_1, y_2, and the model has a, b"):
        match_targets(listed, ["a", "b"], "the model")


@pytest.mark.parametrize("kind", [NUMBER_LABELS, TAG_LABELS])
def test_an_empty_column_beside_a_full_one_is_named(folder, kind):
    columns = {"image": ["p0.png", "p1.png"], "width": [0, 1], "height": [None, None]}
    parquet.write_table(pa.table(columns | {"height": pa.array([None, None], pa.int8())}), folder / "gap.parquet")
    flags = {"label_column": "width,height", "image_root": str(folder)}
    for source in (
        table(folder, ["width", "height"], [[0, ""], [1, ""]]),
        folder / "gap.parquet",
        pd.DataFrame(columns),
    ):
        samples = opened(source, kind, **flags)
        with pytest.raises(UsageError, match=r"(column height of .* is empty|lacks its height).*--label-column"):
            load_objective("regression" if kind is NUMBER_LABELS else "multilabel").for_training(
                samples, samples, TrainSettings()
            )
        assert opened(source, kind, **flags | {"label_column": "width"}).labels.tolist() == [[0], [1]]


@pytest.mark.parametrize("kind", [NUMBER_LABELS, TAG_LABELS])
def test_a_split_is_unlabelled_only_if_all_its_columns_are_empty(folder, kind):
    rows = [[0, 1, "train"], [1, 0, "train"], ["", 1, "val"], ["", "", "test"]]
    splits = open_source(str(table(folder, ["a", "b", "split"], rows)), SourceSettings(label_column="a,b"), kind)
    assert splits["test"]().lacks_label.tolist() == [True]
    assert splits["val"]().lacks_label.tolist() == [False] and splits["val"]().unknown_cells == 1


@pytest.mark.parametrize("header", ["area", "value_usd"])
def test_a_column_of_another_name_is_not_taken_for_the_target(folder, header):
    path = table(folder, [header], [1.5, 2.5])
    kind = NUMBER_LABELS.knowing(["defect"])
    with pytest.raises(UsageError, match=f"gives {header}, and the model has defect.*--label-column {header}"):
        match_targets(opened(path, kind), ["defect"], "the model")
    assert match_targets(opened(path, kind, label_column=header), ["defect"], "the model").labels.tolist() == [
        [1.5],
        [2.5],
    ]
    with pytest.raises(UsageError, match="rename it to defect"):
        match_targets(opened(path, kind), ["defect"], "the training data")
    assert match_targets(opened(table(folder, [], [1.5, 2.5]), kind), ["defect"], "the model").classes == ["defect"]


@pytest.mark.parametrize(
    ("header", "cells", "task"),
    [
        (["labels"], ["sea", "sunset", "sea,sunset"], "multilabel"),
        (["labels"], ["sea", "sunset", "sea sunset"], "multilabel"),
        (["labels"], ["0 3", "1", "2 3"], "multilabel"),
        (["labels"], ["['a']", "['a', 'b']"], "multilabel"),
        (["a", "b", "c"], [[1, 1, 0], [0, 0, 1], [0, 1, 0]], "multilabel"),
        (["defect"], ["0.0", "0.333", "1.0"], "regression"),
        (["age"], [23, 61, 47], "regression"),
    ],
)
def test_the_task_is_never_guessed_and_the_advice_works(folder, header, cells, task):
    path = table(folder, header, cells)
    with pytest.raises(UsageError, match="--task classification") as stop:
        opened(path, CLASS_LABELS)
    assert re.findall(r"--task (\w+)", str(stop.value))[0] == task
    assert opened(path, TAG_LABELS if task == "multilabel" else NUMBER_LABELS).labels.ndim == 2
    assert len(opened(path, CLASS_LABELS.insist()).classes) == len(cells)


def test_insisting_on_classes_leaves_indices_and_missing_marks_as_they_are(folder):
    assert opened(table(folder, ["label"], [0, 2]), CLASS_LABELS.insist()).numbered
    with pytest.raises(UsageError, match="missing value"):
        opened(table(folder, ["label"], ["cat", "N/A"]), CLASS_LABELS.insist())


def test_ordinary_names_with_a_space_or_a_comma_train_unasked(folder):
    names = ["golden retriever", "sea lion", "tench, Tinca tinca", "Washington, D.C."]
    assert opened(table(folder, ["label"], names), CLASS_LABELS).classes == names


@pytest.mark.parametrize("repeats", [1, 10])
def test_ids_that_start_with_train_are_no_splits(folder, repeats):
    rows = [("p0.png", "cat", f"train_{index // repeats}") for index in range(120)]
    assert len(opened(write_csv(folder / "t.csv", [("image", "label", "patient"), *rows]), CLASS_LABELS)) == 120


def test_cells_beyond_the_header_are_never_dropped_in_silence(folder):
    with pytest.raises(UsageError, match="line 2 has 3 columns where the header has 2"):
        opened(table(folder, ["weight"], [[1, 5], [3, 25]]), NUMBER_LABELS, label_column="weight")
    with pytest.raises(UsageError, match=r"further labels.*--task multilabel"):
        opened(table(folder, ["label"], [["sea", "sun"], ["sun"]]), CLASS_LABELS)
    assert opened(table(folder, ["label"], [["sea", 0.9], ["sun", 0.8]]), CLASS_LABELS).classes == ["sea", "sun"]
    with pytest.raises(UsageError, match="the column a holds 'present'"):
        opened(table(folder, ["a", "b"], [["present"] * 2, ["absent", "present"]]), TAG_LABELS, label_column="a,b")


def classes_of_column(folder, header, values, kind=CLASS_LABELS, **flags):
    rows = [("image", header)] * bool(header) + [("p0.png", value) for value in values]
    samples = opened(write_csv(folder / "t.csv", rows), kind, **flags)
    return match_class_splits(samples, samples, None, None)[0].classes


@pytest.mark.parametrize(
    ("header", "values"),
    [("target", range(30)), ("colonies", range(15)), ("Grade", range(10, 20)), ("lipid", range(12))],
)
def test_whole_numbers_that_may_be_measured_need_a_task(folder, header, values):
    for flags in ({}, {"label_column": header}):
        with pytest.raises(UsageError, match=f"column {header} .*--task regression.*--task classification"):
            classes_of_column(folder, header, [*values] * 3, **flags)
    assert len(classes_of_column(folder, header, [*values] * 3, CLASS_LABELS.insist())) == values.stop
    with settle_reading():
        assert len(classes_of_column(folder, header, [*values] * 3)) == values.stop


@pytest.mark.parametrize(
    ("header", "count"),
    [("", 30), ("label", 30), ("class_number", 30), ("Labels2", 30), ("breed_id", 30), ("target", 10), ("pain", 11)],
)
def test_indices_and_a_few_grades_need_none(folder, header, count):
    assert len(classes_of_column(folder, header, [*range(count)] * 3)) == count


def test_a_list_of_tags_is_passed_over_for_the_one_column_of_classes(tmp_path):
    import datasets

    columns = {"image": [Image.new("RGB", (8, 8))] * 2, "species": ["cat", "dog"], "tags": [["sea", "sun"], ["ice"]]}
    datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "train.parquet")
    assert list(opened(tmp_path / "train.parquet", CLASS_LABELS).classes) == ["cat", "dog"]


def test_a_datasets_classes_that_look_alike(tmp_path):
    write_pets(tmp_path, 1)
    (tmp_path / "dog").rename(tmp_path / "fox.")
    with pytest.raises(UsageError, match=r"look alike.*--literal-labels"):
        opened(ImageFolder(tmp_path), CLASS_LABELS)
    samples = opened(ImageFolder(tmp_path), CLASS_LABELS, literal_labels=True)
    assert (samples.classes, samples.labels.tolist()) == (["cat", "fox", "fox."], [0, 1, 2])


def test_a_datasets_tags_are_passed_over_for_its_class():
    items = [{"image": Image.new("RGB", (8, 8)), "target": name, "tags": ["sea"]} for name in ("cat", "dog")]
    assert list(opened(torch.utils.data.Subset(items, [0, 1]), CLASS_LABELS).classes) == ["cat", "dog"]
