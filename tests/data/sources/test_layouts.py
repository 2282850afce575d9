"""One set, however it is laid out and saved, gives the same samples, classes and splits."""

import csv

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import WRITERS, Item, classes_of, items, opened, read_back, save

from lockstep.config.objects import Objects
from lockstep.config.settings import TrainSettings
from lockstep.data.classes import match_class_splits
from lockstep.data.sources.training import open_training_data

NAMES = ["cat", "Dog", "sea lion", "tench, Tinca", "émeu", "猫", "n01440764", "o'clock", "x-ray", "Boeing 737"]
FORMS = st.fixed_dictionaries(
    {
        "delimiter": st.sampled_from(",;\t|"),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        "lineterminator": st.sampled_from(["\n", "\r\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
)


@st.composite
def labelled_sets(draw):
    classes = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=4, unique=True))
    rows = [(name, split) for name in classes for split in ("train", "train", "train", "val")]
    rows += draw(st.lists(st.tuples(st.sampled_from(classes), st.just("train")), max_size=4))
    return [Item(number, *row) for number, row in enumerate(draw(st.permutations(rows)))]


@pytest.mark.parametrize("layout", WRITERS)
@settings(max_examples=12)
@given(everything=labelled_sets(), form=FORMS)
def test_every_layout_gives_the_same_set(tmp_path_factory, layout, everything, form):
    train, val = opened(**WRITERS[layout](tmp_path_factory.mktemp("set"), everything, form))
    assert read_back(train, val) == everything
    assert train.classes == val.classes == classes_of(everything)


@pytest.mark.parametrize("layout", ["csv with is_valid", "jsonl with partition", "parquet with split", "roboflow"])
def test_a_sorted_table_is_not_judged_by_its_first_rows(tmp_path, layout):
    labels = ["cat"] * 70 + ["dog"] * 3
    everything = [Item(number, label, "train") for number, label in enumerate(labels)]
    everything += [Item(80, "cat", "val"), Item(81, "dog", "val")]
    assert read_back(*opened(**WRITERS[layout](tmp_path, everything, {}))) == everything


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_a_dataframe_is_read_as_a_table_is(tmp_path, is_one_hot):
    save(tmp_path, items(), lambda item: item.file)
    rows = [(str(tmp_path / item.file), item.label, item.split == "val") for item in items()]
    frame = pd.DataFrame(rows, columns=["path", "label", "is_valid"])
    if is_one_hot:
        frame = pd.get_dummies(frame, columns=["label"], prefix="", prefix_sep="")
    asked = TrainSettings(data="<DataFrame>")
    found = open_training_data(asked, asked, 0, objects=Objects(data=frame))
    assert read_back(*match_class_splits(found.train, found.val, None, None)) == items()
