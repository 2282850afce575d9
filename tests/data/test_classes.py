"""Class maps, and how numbers are matched to names."""

import pytest
from layouts import counts, items, opened, read_back, save

from lockstep.config.settings import SourceSettings
from lockstep.data.class_map import ClassMap, read_class_map
from lockstep.data.classes import match_classes, match_tags
from lockstep.data.labels import CLASS_LABELS
from lockstep.data.samples import settle_reading
from lockstep.data.sources.opening import open_source
from lockstep.data.tags import TAG_LABELS
from lockstep.support.errors import UsageError

ITEMS = items()
NAMES = ["cat", "dog", "fox"]


def class_map(tmp_path, text):
    (tmp_path / "map.txt").write_text(text)
    return str(tmp_path / "map.txt")


def lists(tmp_path, first):
    save(tmp_path, ITEMS, lambda item: item.file)
    for split in ("train", "val"):
        rows = [f"{item.file} {NAMES.index(item.label) + first}\n" for item in ITEMS if item.split == split]
        (tmp_path / f"{split}.txt").write_text("".join(rows))
    return {"train_list": str(tmp_path / "train.txt"), "val_list": str(tmp_path / "val.txt")}


@pytest.mark.parametrize(
    "text",
    [
        "name\ncat\ndog\nfox",
        "Class Name\ncat\ndog\nfox",
        "Our classes\n\nlabel\ncat\ndog\nfox",
        "# in index order\ncat\ndog\nfox",
        '"cat";;\n"dog";;\n;;\n"fox";;',
        "2,fox\n0,cat\n1,dog",
        "id;name\n0;cat\n1;dog\n2;fox",
        "Nr\tTier\n0\tcat\n1\tdog\n2\tfox",
        "0 cat\n1 dog\n2 fox",
        "0: cat\n1: dog\n2: fox",
        "cat 0\nfox 2\ndog 1",
        "name,id\ncat,0\ndog,1\nfox,2",
        "notes,Class ID,Name\nchecked,0,cat\n,2,fox\nnew,1,dog",
        '["cat", "dog ", "fox"]',
        '{\n "1": "dog",\n "0": "cat",\n "2": "fox"\n}',
        '{"cat": 0, "dog": 1, "fox": 2}',
    ],
)
def test_the_many_ways_to_write_one_class_map(tmp_path, text):
    train, val = opened(**lists(tmp_path, first=0), class_map=class_map(tmp_path, text))
    assert (train.classes, read_back(train, val)) == (NAMES, ITEMS)


@pytest.mark.parametrize(
    "names",
    [
        ["Boeing 737", "Boeing 747"],
        ["2 euro", "5 euro", "10 euro"],
        ["tench, Tinca tinca", "goldfish, Carassius"],
        ["type 0", "type 1", "type 2"],
        ["stage 1", "stage 2"],
        ["normal", "stage 1", "stage 2"],
        ["0", "1", "2"],
    ],
)
def test_names_with_numbers_and_commas_stay_whole(tmp_path, names):
    assert read_class_map(class_map(tmp_path, "\n".join(names))) == ClassMap(names)


def test_the_data_settles_what_is_a_name(tmp_path):
    assert read_class_map(class_map(tmp_path, "1 euro\n2 cent"), known={"1 euro"}).names == ["1 euro", "2 cent"]
    coins = ["1 euro", "2 pounds", "3 dollars"]
    assert read_class_map(class_map(tmp_path, "\n".join(coins)), known={"0", "1", "2"}).names == coins
    path = class_map(tmp_path, "label\nbox\ncap")
    for evidence in ({"known": {"label", "box"}}, {"known": {"0", "1", "2"}}, {"count": 3}):
        assert read_class_map(path, **evidence).names == ["label", "box", "cap"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0,cat\ndog\n2,fox", "not in every row"),
        ("0,cat\n0,dog", "one id to two"),
        ("cat,dog,fox", "one class name a line"),
        ('{"cat": [0]}', "must hold"),
        ('["cat", " "]', "empty name"),
        ("id,wnid,name\n0,n01440764,cat\n1,n01443537,dog", "several columns"),
        ("cat\ndog\ncat", "twice"),
    ],
)
def test_a_bad_class_map_is_named(tmp_path, text, words):
    with pytest.raises(UsageError, match=f"map.txt.*{words}"):
        read_class_map(class_map(tmp_path, text))


def test_a_first_line_that_may_be_a_heading_stops(tmp_path):
    data = lists(tmp_path, first=0)
    path = class_map(tmp_path, "Tiere\ncat\ndog\nfox")
    with pytest.raises(UsageError, match=r"If 'Tiere' is a heading, remove it.*--first-label 0"):
        opened(**data, class_map=path)
    for flags in ({"first_label": 0}, {"num_classes": 4}):
        assert counts(opened(**data, class_map=path, **flags)[0]) == {"Tiere": 4, "cat": 4, "dog": 4, "fox": 0}


@pytest.mark.parametrize(
    "text", ["name\ncat\ndog\nfox\nowl", "0 cat\n1 dog\n2 fox\n3 owl", '["cat", "dog", "fox", "owl"]']
)
def test_a_last_class_may_be_empty_where_no_heading_can_hide(tmp_path, text):
    assert read_back(*opened(**lists(tmp_path, first=0), class_map=class_map(tmp_path, text))) == ITEMS


def test_labels_that_start_at_one(tmp_path, messages):
    data = lists(tmp_path, first=1)
    assert opened(**data)[0].classes == ["0", "1", "2", "3"]
    assert "validation: 0. If the labels start at 1, give --first-label 1" in messages()
    assert counts(opened(**data, first_label=1)[0]) == {"1": 4, "2": 4, "3": 4}
    data["class_map"] = class_map(tmp_path, "cat\ndog\nfox")
    with pytest.raises(UsageError, match=r"label 3 .* give --first-label 1\.$"):
        opened(**data)
    assert read_back(*opened(**data, first_label=1)) == ITEMS
    assert read_back(*opened(**data | {"class_map": class_map(tmp_path, "1 cat\n2 dog\n3 fox")})) == ITEMS
    with pytest.raises(UsageError, match="remove --first-label"):
        opened(**lists(tmp_path, first=0), first_label=1)


def test_synsets_with_their_names(tmp_path):
    save(tmp_path / "d", ITEMS, lambda item: f"{item.split}/n0000000{2 - NAMES.index(item.label)}/{item.file}")
    path = class_map(tmp_path, "n00000002 cat\nn00000001 dog\nn00000000 fox")
    assert read_back(*opened(tmp_path / "d", class_map=path)) == ITEMS


def matched(tmp_path, folders, classes, **options):
    save(tmp_path, ITEMS[: len(folders)], lambda item: f"{folders[item.number]}/{item.file}")
    return match_classes(open_source(str(tmp_path), SourceSettings(**options))["all"](), classes, "the model")


THOUSAND = [f"class {index}" for index in range(1000)]


def test_folders_named_by_index(tmp_path):
    samples = matched(tmp_path, ["0", "2", "010", "999"], THOUSAND)
    assert samples.labels.tolist() == [0, 2, 10, 999]
    assert "2 is 'class 2'" in samples.reading.facts[-1]


@pytest.mark.parametrize("folders", [["0", "1", "2"], ["1", "5", "7"]])
def test_numbered_folders_that_may_be_another_count(tmp_path, folders):
    with pytest.raises(UsageError, match="--first-label 0 or --first-label 1"):
        matched(tmp_path, folders, THOUSAND)
    first = int(folders[0])
    assert matched(tmp_path, folders, THOUSAND, first_label=first).labels.tolist() == [int(n) - first for n in folders]


def listed(tmp_path, labels, name="l.txt"):
    save(tmp_path, ITEMS[: len(labels)], lambda item: item.file)
    (tmp_path / name).write_text("".join(f"p{row}.png {label}\n" for row, label in enumerate(labels)))
    return str(tmp_path / name)


def read(path, kind=CLASS_LABELS, **options):
    return open_source(path, SourceSettings(**options), kind)["all"]()


def test_numbers_that_are_both_names_and_indices(tmp_path):
    path = listed(tmp_path, [1, 2])
    grades = ["1", "2", "3"]
    with pytest.raises(UsageError, match=r"names, give --literal-labels.*indices, give --first-label 0"):
        match_classes(read(path), grades, "the model")
    assert match_classes(read(path, literal_labels=True), grades, "the model").labels.tolist() == [0, 1]
    assert match_classes(read(path, first_label=0), grades, "the model").labels.tolist() == [1, 2]
    assert match_classes(read(path), grades, "the model", ids=grades).labels.tolist() == [0, 1]


@pytest.mark.parametrize("labels", [[1, 2, 3], [1, 3], [2]])
def test_labels_that_may_count_from_zero_or_from_one(tmp_path, labels):
    path = listed(tmp_path, labels)
    classes = [*NAMES, "owl"]
    for kind, match in ((CLASS_LABELS, match_classes), (TAG_LABELS, match_tags)):
        with pytest.raises(UsageError, match=r"--first-label 0.*--first-label 1"):
            match(read(path, kind), classes, "the model")
    for first in (0, 1):
        assert (match_classes(read(path, first_label=first), classes, "the model").labels + first).tolist() == labels
    with settle_reading():
        assert match_classes(read(path), classes, "the model").labels.tolist() == labels


def test_indices_whose_start_is_known_need_no_flag(tmp_path):
    assert match_classes(read(listed(tmp_path, [3, 993])), THOUSAND, "the model").labels.tolist() == [3, 993]
    part = read(listed(tmp_path, [0, 1, 2])).take([1, 2])
    assert match_classes(part, NAMES, "the model").labels.tolist() == [1, 2]
    data = lists(tmp_path, first=0) | {"val_list": listed(tmp_path, [1, 2])}
    assert opened(**data, class_map=class_map(tmp_path, "cat\ndog\nfox"))[1].labels.tolist() == [1, 2]


def test_a_model_remembers_that_labels_with_no_zero_count_from_it(tmp_path):
    data = lists(tmp_path, first=1)
    with pytest.raises(UsageError, match=r"If 1 is 'cat', give --first-label 0"):
        opened(**data, class_map=class_map(tmp_path, "owl\ncat\ndog\nfox"))
    for text, flags in (("owl\ncat\ndog\nfox", {"first_label": 0}), ("0 owl\n1 cat\n2 dog\n3 fox", {})):
        train, _ = opened(**data, class_map=class_map(tmp_path, text), **flags)
        val = match_classes(read(data["val_list"]), train.classes, "the model", train.reading.label_ids)
        assert read_back(train, val) == ITEMS
