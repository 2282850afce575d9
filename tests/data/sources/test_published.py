"""Sets as they are published. Each is read rightly, or is refused with a remedy, which the test follows."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import ROOT, run, shell
from remedies import counts, follow, picture, read, refusal, remedy, text, whole
from scipy.io import savemat

from lockstep.data.samples import settle_reading
from lockstep.data.sources.finding import PathIndex
from lockstep.data.sources.json_tables import MOST_DEPTH

KINDS = ("ash", "elm", "oak")
TEN_EACH = dict.fromkeys(KINDS, 10)
SEEDED = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def kind_of(number):
    return KINDS[number % 3]


def labels_by_stem(samples):
    stems = [os.path.basename(samples.name(index)).rpartition(".")[0] for index in range(len(samples))]
    assert all(os.path.isfile(samples.name(index)) for index in range(len(samples)))
    return dict(zip(stems, (samples.classes[label] for label in samples.labels), strict=True))


def mask(path, number):
    pixels = np.zeros((24, 24))
    pixels[number % 7 : 12, 3 : 9 + number % 11] = 255
    return picture(path, pixels=pixels)


RIGHT = {f"t{number}": kind_of(number) for number in range(30)}


def scatter(root, folder_of):
    for number in range(30):
        picture(root / folder_of(number) / f"t{number}.png", number)


# Folders against tables


def test_numbered_parts_are_no_classes_and_their_table_labels_them(tmp_path):
    scatter(tmp_path, lambda number: f"scans_part_{1 + number % 2}")
    assert "scans_part_1, scans_part_2 would be classes" in refusal("--data", tmp_path)
    assert len(follow("--data", tmp_path, by="--layout").train.classes) == 2
    text(tmp_path / "notes.csv", ["id,label", *(f"{stem},{kind}" for stem, kind in RIGHT.items())])
    assert labels_by_stem(whole("--data", tmp_path)) == RIGHT


def test_a_table_that_disagrees_with_the_folders_stops_and_one_that_repeats_them_does_not(tmp_path):
    scatter(tmp_path, lambda number: ("north", "south")[number % 2])
    text(tmp_path / "trees.csv", ["file,species", *(f"{stem}.png,{kind}" for stem, kind in RIGHT.items())])
    assert labels_by_stem(follow("--data", tmp_path, by="--layout table").train_split.samples) == RIGHT
    assert follow("--data", tmp_path, by="--layout classes").train.classes == ["north", "south"]
    with settle_reading():
        assert whole("--data", tmp_path).classes == ["north", "south"]
    text(tmp_path / "trees.csv", ["file,side,age", *(f"t{n}.png,{n % 2},{n % 7}" for n in range(30))])
    assert whole("--data", tmp_path).classes == ["north", "south"]


def test_a_table_for_each_split_and_a_test_table_with_no_labels(tmp_path):
    for split, numbers in (("train", range(30)), ("test", range(12))):
        for number in numbers:
            picture(tmp_path / f"{split}_images" / f"t{number}.png", number + (split == "test"))
    text(tmp_path / "train.csv", ["id,site,label", *(f"t{n},{'ab'[n % 2]},{kind_of(n)}" for n in range(30))])
    text(tmp_path / "test.csv", ["id,site", *(f"t{n},{'ab'[n % 2]}" for n in range(12))])
    data = read("--data", tmp_path)
    assert data.holdout and labels_by_stem(data.train_split.samples) == RIGHT
    assert "train_images" in data.train.name(0)


def test_several_tables_are_named_with_a_command_that_works(tmp_path):
    scatter(tmp_path, lambda _: "images")
    for name in ("a.csv", "b.csv"):
        text(tmp_path / name, ["id,label", *(f"{stem},{kind}" for stem, kind in RIGHT.items())])
    assert labels_by_stem(whole(*remedy(refusal("--data", tmp_path), "--data"))) == RIGHT


@pytest.mark.parametrize("name", ["no_label", "_unlabeled", "Unlabelled"])
def test_a_folder_for_the_unlabelled_is_no_class(tmp_path, name):
    scatter(tmp_path, lambda number: ("ash", "elm", name)[number % 3])
    assert counts(follow("--data", tmp_path, by="--exclude").train_split.samples) == {"ash": 10, "elm": 10}


def test_folders_with_the_same_telling_names_stop_and_those_that_count_up_do_not(tmp_path):
    for number in range(10):
        for place, folder in enumerate(("colour", "thermal")):
            picture(tmp_path / "twins" / folder / f"scene_{7919 * number + 50_000}.png", place)
            picture(tmp_path / "plain" / folder / f"image_{number:04}.png", place)
    assert "hold the same file names" in refusal("--data", tmp_path / "twins")
    assert (
        follow("--data", tmp_path / "twins", by="--layout").train.classes == whole("--data", tmp_path / "plain").classes
    )


# Masks


@pytest.mark.parametrize(
    ("photo", "its_mask"),
    [
        ("{kind}/{kind} ({n}).png", "{kind}/{kind} ({n})_mask.png"),
        ("{kind}/images/{kind}-{n}.png", "{kind}/masks/{kind}-{n}.png"),
        ("{kind}/photo_{n}.png", "{kind}/outline_{n}.png"),
        ("{kind}/x{n}.jpg", "{kind}/x{n}.png"),
    ],
)
def test_masks_among_the_photos_are_left_out_by_the_remedy(tmp_path, photo, its_mask):
    for number in range(30):
        picture(tmp_path / photo.format(kind=kind_of(number), n=number), number)
        mask(tmp_path / its_mask.format(kind=kind_of(number), n=number), number)
    assert "Segmentation is not supported" in refusal("--data", tmp_path)
    samples = follow("--data", tmp_path, by="--exclude").train_split.samples
    assert {samples.name(index) for index in range(30)} == {
        str(tmp_path / photo.format(kind=kind_of(number), n=number)) for number in range(30)
    }
    assert counts(samples) == TEN_EACH


def test_a_segmentation_set_stops_check_and_drawings_alone_do_not(tmp_path):
    for number in range(20):
        picture(tmp_path / "set/images" / f"{number}.png", number)
        mask(tmp_path / "set/targets" / f"{number}.png", number)
        mask(tmp_path / "drawings" / KINDS[number % 2] / f"{number // 2}.png", number)
    result = run("check", "--data", tmp_path / "set")
    assert result.code == 2 and "Segmentation is not supported" in result.err and "--exclude" not in result.err
    assert counts(whole("--data", tmp_path / "drawings", "--group-column", "none")) == {"ash": 10, "elm": 10}


@pytest.mark.parametrize(("notes", "masks"), [("annotations", "trimaps"), ("extra", "shapes")])
def test_a_list_among_the_annotations_finds_the_photos(tmp_path, notes, masks):
    scatter(tmp_path, lambda _: "images")
    for number in range(30):
        mask(tmp_path / notes / masks / f"t{number}.png", number)
    rows = [
        "#Image CLASS-ID SIZE and more",
        "#ID: 1:3 Class",
        "#and the rest are remarks",
        *(f"t{n} {n % 3} {n % 2}" for n in range(30)),
    ]
    flags = ["--data", text(tmp_path / notes / "list.txt", rows)]
    data = (
        read(*flags, "--label-column", 2) if masks == "trimaps" else follow(*flags, "--label-column", 2, by="--image")
    )
    assert data.train.store.root == str(tmp_path / "images") and counts(data.train_split.samples) == dict.fromkeys(
        "012", 10
    )
    if masks == "trimaps":
        assert "--label-column" in refusal(*flags)


def test_exclude_takes_names_folders_and_paths_of_a_table_and_not_the_roots_own_name(tmp_path):
    root = tmp_path / "oak"
    scatter(root, kind_of)
    table = text(tmp_path / "t.csv", [f"{kind}/{stem}.png,{kind}" for stem, kind in RIGHT.items()])
    for source in (["--data", root], ["--data", table, "--image-root", root]):
        assert whole(*source, "--exclude", "OAK").classes == ["ash", "elm"]
        assert counts(whole(*source, "--exclude", "ash/t2*", "--exclude", "t1.png")) == {"ash": 7, "elm": 9, "oak": 10}


# Finding files


@pytest.mark.parametrize(
    "cell",
    [
        "{}",
        "{}.png",
        "/srv/upload/7/{}.png",
        "C:\\old\\{}.png",
        "https://host/a%20b/{}.png",
        "/data/local-files/?d={}.png",
    ],
)
def test_a_row_finds_its_file_anywhere_under_the_root(tmp_path, cell):
    scatter(tmp_path, lambda number: f"disk{number // 28}/deep/er")
    table = text(tmp_path / "t.csv", ["image,label", *(f"{cell.format(stem)},{kind}" for stem, kind in RIGHT.items())])
    assert labels_by_stem(whole("--data", table)) == RIGHT


def test_ids_whose_first_rows_all_lie_in_one_folder(tmp_path):
    for number in range(90):
        picture(tmp_path / f"images_{number // 80}" / f"t{number}.png", number)
    table = text(tmp_path / "t.csv", ["id,label", *(f"t{n},{kind_of(n)}" for n in range(90))])
    assert labels_by_stem(whole("--data", table)) == {f"t{n}": kind_of(n) for n in range(90)}


def test_two_candidates_are_both_named(tmp_path):
    scatter(tmp_path, lambda number: f"a/{number % 2}")
    other = picture(tmp_path / "thumbs/t7.png")
    table = text(tmp_path / "t.csv", ["image,label", *(f"{stem}.png,{kind}" for stem, kind in RIGHT.items())])
    message = refusal("--data", table)
    assert str(other) in message and str(tmp_path / "a/1/t7.png") in message
    for flags in (["--exclude", "thumbs"], ["--image-root", tmp_path / "a"]):
        assert labels_by_stem(whole("--data", table, *flags)) == RIGHT


def test_a_deleted_file_does_not_take_its_namesake(tmp_path):
    rows = [f"/old/{kind}/{number}.png,{kind}" for kind in KINDS for number in range(4)]
    for place, row in enumerate(rows[1:], 1):
        picture(tmp_path / "new" / row[5:].partition(",")[0], place)
    samples = whole("--data", text(tmp_path / "t.csv", rows))
    assert not os.path.exists(samples.name(0)) and samples.name(4) == str(tmp_path / "new/elm/0.png")


PARTS = st.lists(st.sampled_from("abc"), min_size=1, max_size=4)


@SEEDED
@given(st.lists(PARTS, max_size=12), PARTS)
def test_the_index_gives_the_paths_that_share_the_longest_end(paths, cell):
    shared = [
        max(n for n in range(5) if n <= min(len(path), len(cell)) and path[len(path) - n :] == cell[len(cell) - n :])
        for path in paths
    ]
    longest = max(shared, default=0)
    is_deleted = longest == 1 < len(cell) and any(path[-2:-1] == cell[-2:-1] for path in paths)
    expected = [place for place, length in enumerate(shared) if 0 < length == longest and not is_deleted]
    index = PathIndex("/".join(path) + ".png" for path in paths)
    assert index.find("/".join(cell)) == index.find("\\".join(cell) + ".PNG") == expected


# Splits apart from the labels


def stems(samples):
    return set(labels_by_stem(samples))


def test_lists_of_names_take_their_labels_from_the_folders_or_the_table(tmp_path):
    scatter(tmp_path / "images", kind_of)
    table = text(tmp_path / "t.csv", ["id,label", *(f"{stem},{kind}" for stem, kind in RIGHT.items())])
    train = text(tmp_path / "meta/first.txt", [f"{kind_of(n)}/t{n}" for n in range(18)])
    val = text(tmp_path / "meta/second.txt", [f"{kind_of(n)}/t{n}" for n in range(18, 27)])
    lists = ["--train-list", train, "--val-list", val]
    for data in (
        read("--data", table, *lists),
        read("--data", tmp_path / "images", *lists),
        follow(*lists, by="--image"),
    ):
        assert labels_by_stem(data.train) == {f"t{n}": kind_of(n) for n in range(18)}
        assert labels_by_stem(data.val) == {f"t{n}": kind_of(n) for n in range(18, 27)}
    data = read("--data", table, "--val-list", val)
    assert stems(data.train) == RIGHT.keys() - stems(data.val) and len(data.val) == 9
    assert "in both" in refusal("--data", table, "--train-list", val, "--val-list", val)
    assert "names alone" in refusal("--data", table, "--train-list", table)


def test_a_second_table_is_joined_by_a_number_that_only_the_first_table_has(tmp_path):
    scatter(tmp_path / "images", kind_of)
    text(tmp_path / "images.txt", [f"{n + 1} {kind_of(n)}/t{n}.png" for n in range(30)])
    text(tmp_path / "train_test_split.txt", [f"{n + 1} {int(n % 5 > 1)}" for n in reversed(range(30))])
    text(tmp_path / "classes.txt", [f"{n + 1} {kind}" for n, kind in enumerate(KINDS)])
    data = follow("--data", tmp_path, by="--split-table")
    assert labels_by_stem(data.val) == {f"t{n}": kind_of(n) for n in range(30) if n % 5 <= 1}
    assert len(data.train) == 18 and follow("--data", tmp_path, by="--split-column").holdout


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_a_second_table_is_joined_by_name_or_by_patient(tmp_path, separator):
    scatter(tmp_path, lambda _: "images")
    table = text(tmp_path / "t.csv", ["id,patient,label", *(f"t{n},p{n // 3},{kind_of(n)}" for n in range(30))])
    by_name = [("file", "split"), *((f"t{n}.png", "train" if n < 21 else "val") for n in range(30))]
    by_patient = [("patient", "set"), *((f"p{n}", "train" if n < 7 else "val") for n in range(10))]
    for rows in (by_name, by_patient):
        data = read("--data", table, "--split-table", text(tmp_path / "s.txt", [*map(separator.join, rows), "end"]))
        assert stems(data.val) == {f"t{n}" for n in range(21, 30)} and len(data.train) == 21
    assert "share no id" in refusal("--data", table, "--split-table", text(tmp_path / "s.txt", ["q1,train", "q2,val"]))


# Labels in names


@pytest.mark.parametrize("form", ["{kind}.{n}.png", "{kind}_{n:03}.png", "{kind} ({n}).png", "{n}_{kind}_x.png"])
def test_the_suggested_pattern_gives_the_classes(tmp_path, form):
    for number in range(30):
        picture(tmp_path / "train" / form.format(kind=kind_of(number), n=number), number)
        picture(tmp_path / "test1" / f"{number}.png", number)
    for folder in (tmp_path, tmp_path / "train"):
        assert counts(follow("--data", folder, by="--label-pattern").train_split.samples) == TEN_EACH


def test_the_suggested_pattern_gives_the_numbers(tmp_path):
    for number in range(30):
        picture(
            tmp_path / ("faces", "crop_part1")[number % 2] / f"{20 + number}_{number % 2}_2017{number:09}.jpg.chip.jpg"
        )
    samples = follow("--data", tmp_path, by="--task regression").train_split.samples
    assert sorted(samples.labels.ravel()) == list(range(20, 50))
    both = whole("--data", tmp_path, "--task", "regression", "--label-pattern", r"^(?P<age>\d+)_(?P<sex>\d)")
    assert both.classes == ["age", "sex"] and (both.labels[:, 0] % 2 == both.labels[:, 1]).all()
    for pattern, cause in (("(", "no regular expression"), ("a", "0 groups"), ("^(z)", "No name matches")):
        assert cause in refusal("--data", tmp_path, "--label-pattern", pattern)


# JSON


def task(stem, kinds):
    result = [{"type": "choices", "from_name": "tree", "value": {"choices": kinds}}]
    return {
        "id": int(stem[1:]),
        "data": {"image": f"/data/upload/1/{stem}.png"},
        "annotations": [{"result": result}] * 2,
    }


DOCUMENTS = {
    "records": [{"image": f"{stem}.png", "choice": kind, "lead_time": 1.5} for stem, kind in RIGHT.items()],
    "tasks": [task(stem, [kind]) for stem, kind in RIGHT.items()],
    "mapping": RIGHT,
    "mapping of records": {f"{stem}.png": {"label": kind, "width": 24} for stem, kind in RIGHT.items()},
    "indices": {"classes": KINDS, "labels": {stem: KINDS.index(kind) for stem, kind in RIGHT.items()}},
    "samples": {"samples": [{"filepath": f"/x/{stem}.png", "truth": {"label": kind}} for stem, kind in RIGHT.items()]},
    "pairs": {"labels": [[f"{stem}.png", kind] for stem, kind in RIGHT.items()]},
    "by class": {own: [stem for stem, kind in RIGHT.items() if kind == own] for own in KINDS},
    "by column": {"image": list(RIGHT), "label": list(RIGHT.values())},
    "by split": {"train": [{"file": f"{stem}.png", "class": kind} for stem, kind in RIGHT.items()]},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("form", DOCUMENTS)
def test_each_form_of_json_gives_the_same_labels(tmp_path, form, indent):
    scatter(tmp_path, lambda _: "data")
    text(tmp_path / "labels.json", [json.dumps(DOCUMENTS[form], indent=indent)])
    assert labels_by_stem(whole("--data", tmp_path / "labels.json")) == RIGHT
    assert labels_by_stem(whole("--data", tmp_path)) == RIGHT


@pytest.fixture(scope="module")
def eight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    for number in range(8):
        picture(folder / f"t{number}.png", number)
    return folder


@SEEDED
@given(st.lists(st.none() | st.sets(st.sampled_from(["sea", "polar bear", 'a "b", c', "é"])), min_size=6, max_size=6))
def test_lists_in_json_keep_their_names_and_a_task_that_nobody_did_has_no_label(eight, answers):
    answers = [{"sea"}, {"sea", "é"}, *answers]
    records = [{"image": f"t{n}.png", "choices": None if own is None else sorted(own)} for n, own in enumerate(answers)]
    table = text(eight / "export.json", [json.dumps(records)])
    samples = whole("--data", table, "--task", "multilabel", "--val-data", table)
    found = [{samples.classes[place] for place in np.flatnonzero(row)} for row in np.asarray(samples.labels)]
    assert found == [own for own in answers if own is not None]


def test_several_choices_in_a_cell_of_a_csv(tmp_path):
    scatter(tmp_path, lambda _: "media")
    cells = ['"{""choices"": [""ash"", ""elm""]}"' if n < 6 else kind_of(n) for n in range(30)]
    table = text(
        tmp_path / "t.csv", ["image,choice", *(f"/data/upload/t{n}.png,{cell}" for n, cell in enumerate(cells))]
    )
    assert counts(follow("--data", table, by="--task multilabel").train_split.samples) == {
        "ash": 14,
        "elm": 14,
        "oak": 8,
    }


@pytest.mark.parametrize("depth", [MOST_DEPTH + 2, 100_000])
def test_deep_json_is_refused(tmp_path, depth):
    message = refusal("--data", text(tmp_path / "t.json", ['[{"a": ' + "[" * depth + "1" + "]" * depth + "}]"]))
    assert "t.json" in message and ("nests over" in message or "not valid JSON" in message)


# Many labels


def test_copies_in_several_class_folders_are_one_image_with_several_labels(tmp_path):
    scatter(tmp_path, kind_of)
    for number in range(0, 30, 6):
        shutil.copy(tmp_path / f"ash/t{number}.png", tmp_path / f"oak/copy{number}.png")
    samples = whole("--data", tmp_path, "--task", "multilabel")
    assert len(samples) == 30 and counts(samples) == {"ash": 10, "elm": 10, "oak": 15}
    assert len(whole("--data", tmp_path, "--task", "multilabel", "--group-column", "none")) == 35


def test_a_header_with_no_name_for_the_files_above_minus_ones(tmp_path):
    scatter(tmp_path, lambda _: "faces")
    signs = np.random.default_rng(0).choice([-1, 1], (30, 4))
    rows = [f"t{n}.png " + " ".join(f"{sign:2}" for sign in own) for n, own in enumerate(signs)]
    table = text(tmp_path / "attributes.txt", ["30", "5_Shadow Bald Male Smiling ", *rows])
    samples = whole("--data", table, "--task", "multilabel")
    assert (
        samples.classes == ["5_Shadow", "Bald", "Male", "Smiling"] and (np.asarray(samples.labels) == (signs > 0)).all()
    )
    smiles = int((signs[:, 3] > 0).sum())
    assert counts(whole("--data", table, "--label-column", "Smiling")) == {"1": smiles, "-1": 30 - smiles}
    bare = whole("--data", text(table, rows), "--task", "multilabel")
    assert (np.asarray(bare.labels) == (signs > 0)).all()


# What has no reader


def example(message, *arguments):
    (script,) = [word for word in message.split() if word.startswith("examples/")]
    shell(sys.executable, ROOT / script, *arguments).ok()


def test_matlab_labels_become_a_table(tmp_path):
    for number in range(30):
        picture(tmp_path / "jpg" / f"image_{number:03}.jpg", number)
    savemat(tmp_path / "labels.mat", {"labels": np.arange(30) % 3})
    records = [(number % 3, f"image_{number:03}.jpg") for number in range(30)]
    savemat(tmp_path / "notes.mat", {"annotations": np.array(records, [("class", "O"), ("fname", "O")])})
    assert "labels.mat is a MATLAB file" in run("check", "--data", tmp_path).text
    for name in ("labels", "notes"):
        source, table = tmp_path / f"{name}.mat", tmp_path / f"{name}.csv"
        example(refusal("--data", source), source, tmp_path / "jpg", table)
        assert labels_by_stem(whole("--data", table)) == {f"image_{n:03}": str(n % 3) for n in range(30)}


@pytest.mark.parametrize("joint", [",", " "])
def test_pixels_in_a_csv_become_an_npz(tmp_path, joint):
    pixels = np.random.default_rng(0).integers(256, size=(30, 81))
    header = ",".join(f"pixel{place}" for place in range(81)) if joint == "," else "pixels"
    table = text(
        tmp_path / "t.csv", [f"kind,{header}", *(f"{kind_of(n)},{joint.join(map(str, pixels[n]))}" for n in range(30))]
    )
    example(refusal("--data", table), table, "kind", tmp_path / "t.npz")
    samples = whole("--data", tmp_path / "t.npz")
    assert counts(samples) == TEN_EACH and (samples.read(4)[..., 0].ravel() == pixels[4]).all()


def test_cocos_json_becomes_a_table(tmp_path):
    scatter(tmp_path, lambda _: "images")
    coco = {
        "images": [{"id": n, "file_name": f"t{n}.png"} for n in range(30)],
        "annotations": [{"image_id": n, "category_id": n % 3} for n in range(30)],
        "categories": [{"id": n, "name": kind} for n, kind in enumerate(KINDS)],
    }
    source = text(tmp_path / "coco.json", [json.dumps(coco)])
    example(refusal("--data", source), source, tmp_path / "t.jsonl")
    assert labels_by_stem(whole("--data", tmp_path / "t.jsonl")) == RIGHT


@pytest.mark.slow
def test_two_images_a_row_become_a_dataset(tmp_path):
    scatter(tmp_path, lambda _: ".")
    pairs = [(f"t{n}.png", f"t{(n + 3) % 30}.png", kind_of(n)) for n in range(30)]
    columns = text(tmp_path / "columns.csv", ["front,side,label", *map(",".join, pairs)])
    rows = [f"{first};{second},{kind}" for first, second, kind in pairs]
    assert "two_images.py" in refusal("--data", columns) and "two_images.py" in refusal(
        "--data", text(tmp_path / "b.csv", rows)
    )
    joined = text(tmp_path / "joined.csv", ["image,label", *rows])
    example(refusal("--data", joined), joined, tmp_path / "run")
    assert json.loads((tmp_path / "run/best/config.json").read_text())["label_names"] == list(KINDS)


# Traps that lie beside those above


@pytest.mark.parametrize("resized", ["small/t{}.png", "small/t{}.tif"])
def test_a_table_whose_ids_are_in_two_folders_stops(tmp_path, resized):
    scatter(tmp_path, lambda _: "original")
    for number in range(30):
        picture(tmp_path / resized.format(number), number)
    table = text(tmp_path / "t.csv", ["id,label", *(f"{stem},{kind}" for stem, kind in RIGHT.items())])
    assert "Name one with --image-root" in refusal("--data", tmp_path)
    assert labels_by_stem(whole("--data", table, "--image-root", tmp_path / "original")) == RIGHT


def test_a_confidence_counts_where_no_image_has_two_rows(tmp_path):
    scatter(tmp_path, lambda _: "images")
    table = text(tmp_path / "t.csv", ["id,label,confidence", *(f"t{n},{kind_of(n)},{int(n >= 6)}" for n in range(30))])
    assert counts(whole("--data", table, "--task", "multilabel")) == dict.fromkeys(KINDS, 8)


def test_one_hot_tables_for_each_split(tmp_path):
    scatter(tmp_path, lambda _: "images")
    rows = [f"t{n}," + ",".join(str(int(kind == kind_of(n))) for kind in KINDS) for n in range(30)]
    text(tmp_path / "train.csv", ["image,ash,elm,oak", *rows[:21]])
    text(tmp_path / "val.csv", ["image,ash,elm,oak", *rows[21:]])
    data = read("--data", tmp_path)
    assert labels_by_stem(data.train) | labels_by_stem(data.val) == RIGHT and len(data.val) == 9


def test_lists_of_names_beside_a_table_or_beside_lists_with_labels(tmp_path):
    scatter(tmp_path, lambda _: "images")
    text(tmp_path / "train_val_list.txt", [f"t{n}.png" for n in range(21)])
    text(tmp_path / "test_list.txt", [f"t{n}.png" for n in range(21, 30)])
    text(tmp_path / "entries.csv", ["image,label", *(f"{stem}.png,{kind}" for stem, kind in RIGHT.items())])
    joined = read(*remedy(refusal("--data", tmp_path), "--data"))
    text(tmp_path / "kind_train.txt", [f"t{n} {kind_of(n)}" for n in range(21)])
    text(tmp_path / "kind_test.txt", [f"t{n} {kind_of(n)}" for n in range(21, 30)])
    for data in (joined, read("--data", tmp_path)):
        assert labels_by_stem(data.train) | labels_by_stem(data.val) == RIGHT and len(data.val) == 9


def test_versions_of_a_set_lead_to_one_and_numbered_tracks_are_plain_classes(tmp_path):
    for number in range(30):
        for version in ("colour", "grey"):
            picture(tmp_path / "set" / version / kind_of(number) / f"{7919 * number:x}_leaf.png", number)
        picture(tmp_path / "signs" / kind_of(number) / f"{number // 15:05}_{number // 3 % 5:05}.png", number)
    assert counts(whole(*remedy(refusal("--data", tmp_path / "set"), "--data"))) == TEN_EACH
    assert counts(whole("--data", tmp_path / "signs")) == TEN_EACH


def test_plain_numbers_suggest_no_pattern_and_files_of_bands_are_no_classes(tmp_path):
    for number in range(30):
        picture(tmp_path / "flat" / f"{1990 + number}.png", number)
        picture(tmp_path / "patches" / f"p{number // 3}" / f"p{number // 3}_B0{number % 3}.tif", number)
    assert "For the classes" not in refusal("--data", tmp_path / "flat")
    assert "one band of an image" in refusal("--data", tmp_path / "patches")


def test_an_export_with_predictions_renamed_uploads_and_splits_as_tags(tmp_path):
    scatter(tmp_path, lambda _: "photos")
    tasks = [task(stem, [kind]) | {"predictions": task(stem, ["fir"])["annotations"]} for stem, kind in RIGHT.items()]
    for number, own in enumerate(tasks):
        own |= {"data": {"image": f"/data/upload/1/{number:08x}-t{number}.png"}, "tags": [("val", "train")[number > 8]]}
    data = read("--data", text(tmp_path / "export.json", [json.dumps(tasks)]))
    assert labels_by_stem(data.train) | labels_by_stem(data.val) == RIGHT and len(data.val) == 9
