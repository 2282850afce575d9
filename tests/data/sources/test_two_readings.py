"""Where data has two readings, the error names a flag, and that flag gives the reading that it promises."""

import os
import shutil

import pytest
from layouts import WRITERS, Item, counts, items, opened, read_back, save, write_table

from lockstep.config.settings import SourceSettings
from lockstep.data.audit import log_understanding
from lockstep.data.labels import CLASS_LABELS
from lockstep.data.samples import settle_reading
from lockstep.data.sources.opening import open_images, open_source
from lockstep.data.tags import TAG_LABELS
from lockstep.support.errors import UsageError

ITEMS = items()
EACH_FOUR = {"cat": 4, "dog": 4, "fox": 4}


@pytest.fixture
def table(tmp_path):
    """Writes a table of the items, given a function of an item for each column after the path."""

    def write(name="t.csv", everything=ITEMS, **columns):
        save(tmp_path, everything, lambda item: item.file)
        rows = [[item.file, *(cell(item) for cell in columns.values())] for item in everything]
        return write_table(tmp_path / name, ["image", *columns], rows)

    return write


def label(item):
    return item.label


def split(item):
    return item.split


def number(item):
    return item.number


def refused(data, match, **options):
    with pytest.raises(UsageError, match=match):
        opened(data, **options)


def whole(data, kind=CLASS_LABELS, **options):
    return open_source(str(data), SourceSettings(**options), kind)["all"]()


FORMATS = pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])


@FORMATS
@pytest.mark.parametrize("others", [{"x": number}, {}])
def test_y_is_not_the_label_beside_x_or_text(table, name, others):
    data = table(name, **others, y=lambda item: item.number % 4, species=label, split=split)
    refused(data, "several columns.*y, species.*--label-column")
    assert read_back(*opened(data, label_column="species")) == ITEMS


def test_y_alone_is_the_label(table):
    assert whole(table(y=lambda item: item.number % 2, width=number)).classes == ["0", "1"]


def test_ids_that_repeat_are_labels_and_those_that_number_the_rows_are_not(table):
    assert whole(table(Id=label)).classes == whole(table(id=number, species=label)).classes == list(EACH_FOUR)
    refused(table(Id=label, site=lambda item: "ab"[item.number % 2]), "several columns")


@FORMATS
def test_a_fold_is_not_a_label(table, name):
    data = table(name, fold=lambda item: item.number % 3)
    refused(data, "no labels.*fold looks like a split.*--label-column fold")
    assert opened(data, label_column="fold")[0].classes == ["0", "1", "2"]
    found = whole(table(name, species=label, kfold=lambda item: item.number % 5))
    assert found.classes == list(EACH_FOUR) and found.folds and "folds in the column kfold" in found.reading.facts[-1]


@pytest.mark.parametrize("header", ["age", "AgeYears", "reading", "target"])
def test_measurements_are_not_indices(table, header):
    data = table(**{header: lambda item: (25, 40, 90)[item.number % 3]}, split=split)
    refused(data, f"{header}.*measurement.*--literal-labels")
    assert counts(opened(data, literal_labels=True)[0]) == {"25": 4, "40": 4, "90": 4}


def test_numbers_that_never_repeat_are_not_indices(table):
    many = items(train=30)
    refused(table(everything=many, label=lambda item: 1000 + 37 * item.number, split=split), "measurements")


def test_indices_with_gaps_and_grades_still_train(table, messages):
    assert len(opened(table(label=lambda item: (2, 40, 90)[item.number % 3], split=split))[0].classes) == 91
    assert "classes are empty" in messages()
    assert opened(table(score=lambda item: item.number % 3, split=split))[0].classes == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        *(
            (("cat", "dog", "fox"), odd, "several labels")
            for odd in ("cat dog", "cat;fox", "dog, cat", "['cat', 'dog']")
        ),
        *((("cat", "dog", "fox"), odd, "missing value") for odd in ("NA", "?", "null", "-", "-1")),
        (("0", "1", "2"), "0|1", "several labels"),
        (("0", "1", "2"), "unknown", "missing value"),
        (("clear primary", "haze primary", "clear primary road", "haze primary road"), "haze road clear", "several"),
        (("0", "1", "2"), "0.5", "neither one whole number"),
    ],
)
def test_labels_that_are_no_classes(table, usual, odd, cause):
    data = table(label=lambda item: odd if item.number in (4, 5) else usual[item.number % len(usual)])
    refused(data, f"line [0-9]+: the label .*{cause}.*--literal-labels")
    assert set(whole(data, literal_labels=True).classes) == {*usual, odd}


@pytest.mark.parametrize(
    "classes",
    [
        ["EU", "NA", "AS"],
        ["+", "-", "?", "7"],
        ["none", "scratch", "donut"],
        ["plus", "minus", "-", "+", "times"],
        ["[background]", "cat", "dog"],
        ["2", "3", "J", "Q"],
        ["a", "A", "b", "B", "."],
        ["A+", "A-", "AB", "AB+"],
        ["bear", "polar bear", "black bear", "brown bear"],
        ["light blue", "dark blue", "light red", "dark red"],
        ["hot dog", "dog", "not hot dog"],
        ["T-shirt/top", "Shirt", "Ankle boot"],
        ["ace of spades", "two of spades", "ace of clubs", "two of clubs", "six of clubs", "six of spades", "joker"],
    ],
)
def test_odd_names_that_are_classes(table, classes):
    assert set(whole(table(label=lambda item: classes[item.number % len(classes)])).classes) == set(classes)


def test_a_stored_run_is_not_stopped(table):
    data = table(label=lambda item: "NA" if item.number < 3 else item.label, is_valid=lambda item: item.split == "val")
    with settle_reading():
        assert counts(whole(data, split_column="none")) == {"cat": 5, "dog": 5, "fox": 5, "NA": 3}


@FORMATS
def test_a_split_column_that_is_not_understood(table, name):
    data = table(name, label=label, partition=lambda item: int(item.split == "val"))
    refused(data, "partition.*looks like a split.*--split-column partition.*--train-split.*--split-column none")
    assert read_back(*opened(data, split_column="partition", train_split="0", val_split="1")) == ITEMS
    assert len(whole(data, split_column="none")) == len(ITEMS)


def test_two_columns_of_splits(table):
    data = table(label=label, split1=split, split2=lambda item: "train" if item.number % 5 else "test")
    refused(data, "several columns of splits.*--split-column")
    assert read_back(*opened(data, split_column="split1")) == ITEMS


def test_is_valid_beside_is_test(table):
    data = table(label=label, is_valid=lambda item: item.number in (12, 13, 14), is_test=lambda item: item.number > 14)
    assert read_back(*opened(data)) == ITEMS[:15]


def test_valid_may_mean_sound(table):
    data = table(label=label, valid=lambda item: item.number > 2)
    refused(data, "Most rows.*--split-column valid")
    assert [len(samples) for samples in opened(data, split_column="valid")] == [3, 15]


def test_a_split_column_with_one_value_divides_nothing(table):
    assert len(whole(table(label=label, is_valid=lambda item: True, partition=lambda item: "test"))) == len(ITEMS)


def test_predict_keeps_the_order_of_a_table_whose_splits_it_was_not_asked_about(table):
    data = table(label=label, is_valid=lambda item: item.number % 3 == 0, partition=lambda item: item.number % 2)
    (samples,) = open_images([data], SourceSettings(), [])
    assert [os.path.basename(samples.name(index)) for index in range(len(samples))] == [item.file for item in ITEMS]
    assert len(open_images([data], SourceSettings(), ["val"])[0]) == 6


def hot(name):
    return lambda item: int(item.label == name)


def test_one_hot_beside_another_column(table):
    data = table(cat=hot("cat"), dog=hot("dog"), fox=hot("fox"), site=lambda item: "ab"[item.number % 2], split=split)
    refused(data, "may be one-hot.*--label-column one-hot")
    assert read_back(*opened(data, label_column="one-hot")) == ITEMS


def test_one_hot_with_classes_that_are_named_as_columns_are(table):
    assert counts(whole(table(train=hot("cat"), x=hot("dog"), y=hot("fox")))) == {"train": 6, "x": 6, "y": 6}


def test_rows_that_are_not_one_hot(table, tmp_path):
    refused(table(cat=hot("cat"), pet=lambda item: int(item.label != "fox")), r"line 2: the label 'cat\|pet'.*several")
    refused(table(cat=hot("cat"), dog=hot("dog")), "6 images .* have no label")
    (tmp_path / "t.csv").write_text("p0.png,1,0\np1.png,0,1\n")
    refused(tmp_path / "t.csv", "add a header row")


def test_a_yes_or_no_label_beside_a_flag_is_not_one_hot(table):
    assert whole(table(label=hot("cat"), checked=lambda item: 1 - hot("cat")(item))).classes == ["0", "1"]


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_lists_of_labels_are_not_passed_over(table, name):
    data = table(name, labels=lambda item: [item.label, "pet"], source=lambda item: ("web", "phone")[item.number % 2])
    refused(data, "one label a row|several labels")


def test_a_cell_may_span_lines(table, tmp_path):
    data = table(label=label, note=lambda item: 'was:\n\np1.png,cat\n"\n' if item.number == 3 else "", split=split)
    assert read_back(*opened(data)) == ITEMS
    (tmp_path / "t.csv").write_text('image,label,note\np0.png,cat,"a\nb"\np1.png,NA,\n')
    refused(data, "line 4: the label 'NA'")
    (tmp_path / "t.csv").write_text('image,label\np0.png,"cat\np1.png,dog"\np2.png,fox\n')
    refused(data, "line 2: .* spans lines")


@pytest.mark.parametrize("later", ["", '"7 inch'])
def test_a_quote_that_is_never_closed_swallows_no_rows(table, tmp_path, later, messages):
    data = table()
    (tmp_path / "t.csv").write_text(f'image,label,note\np0.png,cat,"6 inch\np1.png,dog,\np2.png,fox,{later}\n')
    assert counts(whole(data)) == {"cat": 1, "dog": 1, "fox": 1}
    assert "line 2 opens a quote" in messages()


@pytest.mark.parametrize("separator", [" ", ", ", "\t"])
@pytest.mark.parametrize("header", [False, True])
def test_a_list_with_several_label_columns(table, tmp_path, separator, header):
    table()
    rows = [["path", "fine", "coarse"]] * header + [[item.file, item.number % 4, item.number % 2] for item in ITEMS]
    (tmp_path / "l.txt").write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    refused(tmp_path / "l.txt", "several columns.*--label-column.*position")
    assert [len(whole(tmp_path / "l.txt", label_column=position).classes) for position in "23"] == [4, 2]
    refused(tmp_path / "l.txt", "column of images", label_column="1")
    refused(tmp_path / "l.txt", "--label-column 4 is not in", label_column="4")


def test_a_list_whose_last_word_is_the_split(table, tmp_path):
    table()
    (tmp_path / "l.txt").write_text("".join(f"{item.file} {item.label} {item.split}\n" for item in ITEMS))
    assert read_back(*opened(tmp_path / "l.txt")) == ITEMS


def test_ids(tmp_path):
    save(tmp_path, ITEMS, lambda item: f"train/{item.number}.png")
    save(tmp_path, ITEMS[::-1], lambda item: f"test/{17 - item.number}.png")
    data = tmp_path / "train.txt"
    data.write_text("".join(f"{item.number} {item.number % 3}\n" for item in ITEMS))
    assert whole(data).name(5) == str(tmp_path / "train/5.png")
    shutil.copy(data, tmp_path / "labels.txt")
    refused(tmp_path / "labels.txt", "test or .*train.*--image-root")
    assert whole(tmp_path / "labels.txt", image_root=str(tmp_path / "train")).labels.tolist() == [0, 1, 2] * 6
    shutil.copy(tmp_path / "train/5.png", tmp_path / "train/5.jpg")
    refused(data, "5.jpg, 5.png")
    (tmp_path / "train/5.jpg").unlink()
    (tmp_path / "train/5.png").unlink()
    refused(data, "line 6: '5' is not the id of an image")


def test_a_folder_whose_labels_are_in_tables_is_read_by_them(tmp_path):
    WRITERS["kaggle"](tmp_path, ITEMS, {})
    assert read_back(*opened(tmp_path)) == ITEMS
    (tmp_path / "train_images").rename(tmp_path / "train")
    (tmp_path / "val_images").rename(tmp_path / "test")
    assert read_back(*opened(tmp_path)) == ITEMS
    assert len(whole(tmp_path / "train.csv")) == 12


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test1"),
        ("train2017", "val2017"),
        ("seg_train", "seg_test"),
        ("cat", "dog", "val"),
        ("cat", "dog", "test"),
        ("cat", "dog", "valid"),
        ("control", "Testing"),
        ("dev", "test"),
        ("TrainSet", "dev"),
    ],
)
def test_flat_split_folders_are_not_classes(tmp_path, folders):
    save(tmp_path, ITEMS, lambda item: f"{folders[item.number % len(folders)]}/{item.file}")
    refused(tmp_path, "look like splits.*--layout classes")
    assert set(opened(tmp_path, layout="classes")[0].classes) == set(folders)


@pytest.mark.parametrize(
    "folders",
    [
        ("valid", "invalid"),
        ("valid", "not valid", "blurred"),
        ("train", "test_tube", "bus"),
        ("steam_train", "contest"),
    ],
)
def test_classes_that_only_sound_like_splits(tmp_path, folders):
    save(tmp_path, ITEMS, lambda item: f"{folders[item.number % len(folders)]}/{item.file}")
    assert set(whole(tmp_path).classes) == set(folders)


def test_nested_class_folders_say_their_depth(tmp_path, messages):
    places = ["pets/cat", "pets/dog", "wild/cat", "wild/owl"]
    save(tmp_path, items(train=10), lambda item: f"{places[item.number % 4]}/{item.file}")
    assert counts(whole(tmp_path)) == {"pets": 8, "wild": 8}
    assert "read at depth 1" in (said := messages()) and "--class-depth 2" in said
    assert counts(whole(tmp_path, class_depth=(2,))) == {"cat": 8, "dog": 4, "owl": 4}
    assert "--class-depth 1 2" in messages()
    assert counts(whole(tmp_path, class_depth=(1, 2))) == dict.fromkeys(places, 4)
    assert counts(whole(tmp_path, class_depth=(1,))) == {"pets": 8, "wild": 8} and messages() == ""
    refused(tmp_path, "no folder of images at --class-depth 3", class_depth=(3,))


def test_splits_inside_class_folders(tmp_path):
    save(tmp_path, ITEMS, lambda item: f"{item.label}/{item.split}/{item.file}")
    refused(tmp_path, "look like splits.*--class-depth 1")
    assert counts(whole(tmp_path, class_depth=(1,))) == {"cat": 6, "dog": 6, "fox": 6}


def test_a_train_folder_beside_class_folders(tmp_path):
    places = ["cat", "dog", "train/fox", "train/owl"]
    save(tmp_path, ITEMS, lambda item: f"{places[item.number % 4]}/{item.file}")
    refused(tmp_path, "leaves out cat, dog.*--layout splits or --layout classes")
    assert opened(tmp_path, layout="splits")[0].classes == ["fox", "owl"]
    assert opened(tmp_path, layout="classes")[0].classes == ["cat", "dog", "train"]


@pytest.mark.parametrize(
    "names", [("cat", "Cat", "CAT"), ("cat", "cat."), ("sea lion", "Sea_lion", "sea-lion"), ("a", "a.")]
)
def test_one_name_in_several_spellings(table, tmp_path, names):
    def spelled(item):
        return names[item.number % len(names)]

    save(tmp_path / "folders", ITEMS, lambda item: f"{spelled(item)}/{item.file}")
    for data in (table(label=spelled), table("t.parquet", label=spelled), tmp_path / "folders"):
        for kind, flags in ((CLASS_LABELS, {}), (TAG_LABELS, {"label_separator": "none"})):
            with pytest.raises(UsageError, match=r"look alike.*--literal-labels"):
                whole(data, kind, **flags)
            assert set(whole(data, kind, literal_labels=True, **flags).classes) == set(names)
            assert set(whole(data, kind.knowing(names), **flags).classes) == set(names)
        with settle_reading():
            assert set(whole(data).classes) == set(names)
        assert len(open_images([str(data)], SourceSettings(), ["all"])[0]) == len(ITEMS)


def test_spellings_that_differ_between_splits(table, tmp_path):
    def spelled(item):
        return item.label.title() if item.split == "val" else item.label

    refused(table(label=spelled, split=split), "look alike.*'Cat' / 'cat'")
    save(tmp_path / "folders", ITEMS, lambda item: f"{item.split}/{spelled(item)}/{item.file}")
    refused(tmp_path / "folders", "lacks: 'Cat'.*Rename")


def test_metadata_that_holds_no_labels_leaves_the_folders_as_classes(tmp_path, messages):
    save(tmp_path, ITEMS, lambda item: f"{item.label}/{item.file}")
    captions = [[f"{item.label}/{item.file}", f"shot {item.number}"] for item in ITEMS]
    write_table(tmp_path / "metadata.jsonl", ["file_name", "text"], captions)
    assert whole(tmp_path).classes == list(EACH_FOUR)
    rows = [[f"{item.label}/{item.file}", "ab"[item.number % 2]] for item in ITEMS]
    write_table(tmp_path / "metadata.jsonl", ["file_name", "text"], rows)
    refused(tmp_path, "metadata.jsonl names 18 of the 18 images.*--layout table.*--layout classes")
    assert whole(tmp_path, layout="table").classes == whole(tmp_path, label_column="text").classes == ["a", "b"]
    write_table(tmp_path / "metadata.jsonl", ["file_name", "label"], rows)
    assert whole(tmp_path).classes == ["a", "b"] and "give --layout classes" in messages()
    assert whole(tmp_path, layout="classes").classes == list(EACH_FOUR)


def test_tiny_imagenet_that_a_script_has_sorted(tmp_path):
    WRITERS["tiny imagenet"](tmp_path, ITEMS, {})
    shutil.rmtree(tmp_path / "val/images")
    save(tmp_path / "val", ITEMS[12:], lambda item: f"{item.label}/images/{item.file}")
    assert read_back(*opened(tmp_path)) == ITEMS


def test_a_parquet_file_does_not_hide_a_folder(tmp_path):
    save(tmp_path, ITEMS, lambda item: f"{item.label}/{item.file}")
    write_table(tmp_path / "sample.parquet", ["image", "label"], [[item.png, item.label] for item in ITEMS[:6]])
    for read in (whole, lambda data, **options: open_images([str(data)], SourceSettings(**options), [])[0]):
        with pytest.raises(UsageError, match=r"--layout arrow.*--layout classes"):
            read(tmp_path)
        assert [len(read(tmp_path, layout=layout)) for layout in ("arrow", "classes")] == [6, 18]


def test_a_file_name_with_two_splits(tmp_path):
    for name in ("a_train_test", "b_val"):
        write_table(tmp_path / f"{name}.parquet", ["image", "label"], [[item.png, item.label] for item in ITEMS])
    refused(tmp_path, "may mean the split train or test")


def test_a_split_file_with_a_split_column(table, tmp_path):
    for name in ("train.parquet", "test.parquet"):
        table(name, label=label, subset=lambda item: "ab"[item.number % 2])
    assert [len(samples) for samples in opened(tmp_path)] == [18, 18]
    table("train.parquet", label=label, split=split)
    refused(tmp_path, "divides it into train, val.*alone as --data.*--split-column none")
    assert read_back(*opened(tmp_path / "train.parquet")) == ITEMS


def test_all_that_is_left_out_is_counted(tmp_path, messages):
    save(tmp_path, ITEMS, lambda item: f"{item.label}/{item.file}")
    save(tmp_path, [Item(50, "", "")], lambda item: item.file)
    (tmp_path / "owl").mkdir()
    for name in ("cat/a.tga", "dog/b.TGA", "dog/c.dcm", "dog/c.xml", "fox/.DS_Store"):
        (tmp_path / name).write_bytes(b"x")
    log_understanding({"all": whole(tmp_path)})
    said = messages()
    assert f"warning: Left out of {tmp_path}: 3 files in formats that are not read (2 .tga, 1 .dcm)" in said
    for words in ("1 images in no class folder", "are not classes (owl)", "not images (1 .xml)", "1 hidden"):
        assert words in said
    assert "class folders at depth 1" in said and "cat (6), dog (6), fox (6)" in said


def test_images_that_metadata_does_not_list_are_counted(tmp_path, messages):
    WRITERS["metadata.jsonl"](tmp_path, ITEMS, {})
    save(tmp_path / "train", [Item(50, "", ""), Item(51, "", "")], lambda item: item.file)
    log_understanding({"train": opened(tmp_path)[0]})
    assert "2 images that it does not list (p50.png, p51.png)" in messages()


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    """Root may read anything, so the system's refusal is simulated."""
    stat = os.stat

    def refusing(path, **options):
        if str(path).startswith(f"{tmp_path}/"):
            raise PermissionError(13, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refusing)
    refused(tmp_path, f"Cannot read {tmp_path}.*Permission denied")
    with pytest.raises(UsageError, match="Permission denied"):
        open_images([str(tmp_path)], SourceSettings(), [])


def test_a_stray_word_in_a_one_hot_table_is_named(table):
    data = table(cat=lambda item: "n/a" if item == ITEMS[3] else hot("cat")(item), dog=hot("dog"), fox=hot("fox"))
    refused(data, "line 5: the one-hot column cat holds 'n/a'")


def test_one_hot_and_split_cells_as_other_programs_write_them(table):
    def as_numpy_writes(name):
        return lambda item: f"{hot(name)(item):.18e}"

    wide = {"train": "ｔｒａｉｎ", "val": "Val."}
    data = table(**{name: as_numpy_writes(name) for name in EACH_FOUR}, split=lambda item: wide[item.split])
    assert read_back(*opened(data)) == ITEMS


def test_a_lone_test_folder_is_a_class_only_for_a_run_or_model_that_has_it(tmp_path):
    classes = ["control", "test"]
    save(tmp_path, ITEMS, lambda item: f"{classes[item.number % 2]}/{item.file}")
    refused(tmp_path, "--layout classes", class_depth=(1,))
    assert whole(tmp_path, CLASS_LABELS.knowing(classes)).classes == classes
    with settle_reading():
        assert whole(tmp_path).classes == classes


def test_among_many_classes_a_test_folder_is_told_by_its_size(tmp_path):
    words = [*(f"word{number}" for number in range(23)), "test"]
    save(tmp_path, items(words, train=24, val=0), lambda item: f"{item.label}/{item.file}")
    assert len(whole(tmp_path).classes) == 24
    save(tmp_path / "test", ITEMS, lambda item: item.file)
    refused(tmp_path, "test would be classes.*--layout classes")


def test_columns_that_only_sound_like_splits_or_labels(table):
    assert len(whole(table(label=label, split_hair=lambda item: item.number % 2))) == len(ITEMS)
    assert whole(table(y=lambda item: item.number % 2, source=lambda item: "web")).classes == ["0", "1"]
    refused(table(label=label, test=lambda item: int(item.number > 2)), "Most rows.*--split-column none")


def test_splits_under_other_words(table):
    staged = table(label=label, stage=lambda item: "query" if item.number == 17 else item.split)
    assert read_back(*opened(staged)) == ITEMS[:17]
    assert read_back(*opened(table(label=label, is_training_img=lambda item: int(item.split == "train")))) == ITEMS
    data = table(label=label, phase=lambda item: {"train": "tr", "val": "te"}[item.split])
    refused(data, "phase.*looks like a split")
    assert read_back(*opened(data, split_column="phase", train_split="tr", val_split="te")) == ITEMS


def test_a_split_column_inside_a_split_folder(tmp_path):
    save(tmp_path / "train", ITEMS, lambda item: item.file)
    rows = [[item.file, item.label, item.split] for item in ITEMS]
    write_table(tmp_path / "train/metadata.csv", ["file_name", "label", "split"], rows)
    refused(tmp_path, "has the splits train, val in it.*give that folder")
    assert read_back(*opened(tmp_path / "train")) == ITEMS


def test_a_validation_table_whose_ids_are_in_several_folders(tmp_path):
    for folder in ("train", "test"):
        save(tmp_path, ITEMS, lambda item, folder=folder: f"{folder}/{item.number}.png")
    data = write_table(tmp_path / "val.csv", ["id", "label"], [[item.number, item.label] for item in ITEMS])
    refused(data, "test or .*train.*--image-root")
    shutil.copytree(tmp_path / "test", tmp_path / "valid")
    assert whole(data).name(0) == str(tmp_path / "valid/0.png")


def test_captions_are_not_classes(table):
    data = table(text=lambda item: f"a photo, number {item.number % 12}", split=split)
    refused(data, "column text .* repeats.*--label-column")
    assert len(opened(data, label_column="text")[0].classes) == 12


def test_splits_one_folder_further_down(tmp_path):
    save(tmp_path, ITEMS, lambda item: f"data/{item.split}/{item.label}/{item.file}")
    refused(tmp_path, f"Give {tmp_path}/data as --data")
    for name, short in (("train", "trn"), ("val", "tst")):
        (tmp_path / "data" / name).rename(tmp_path / "data" / short)
    refused(tmp_path / "data", "--train-split")
    assert read_back(*opened(tmp_path / "data", train_split="trn", val_split="tst")) == ITEMS
