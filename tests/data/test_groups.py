"""Related images stay on one side of Lockstep's own cuts, and count as overlap across a user's."""

import shutil
import tarfile

import numpy as np
import pytest
from pets import rows_of, write_parquet, write_pets, write_table
from pictures import picture, save
from PIL import Image, ImageOps

from lockstep.config.settings import TrainSettings
from lockstep.data import groups, near_duplicates
from lockstep.data.holdout import Holdout
from lockstep.data.ids import Sureness, judge_column, plain_spelling
from lockstep.data.labels import CLASS_LABELS
from lockstep.data.sources import training
from lockstep.data.tags import TAG_LABELS
from lockstep.support.errors import UsageError

EDITS = {
    "same": lambda image: image,
    "small": lambda image: image.resize((50, 50)),
    "mirrored": ImageOps.mirror,
    "cropped": lambda image: image.crop((5, 2, 70, 68)),
}


def opened(data, kind=CLASS_LABELS, **options):
    settings = TrainSettings(data=str(data), **options)
    return training.open_training_data(settings, settings, settings.seed, kind=kind, folding=settings)


def names(samples):
    return [samples.name(index).rpartition("/")[2] for index in range(len(samples))]


def owners(samples):
    return {name.partition("_")[0] for name in names(samples)}


def leaked(data):
    return owners(data.train) & owners(data.val)


def cuts(data, **options):
    return [opened(data, **options), *(opened(data, folds=3, fold=fold, **options) for fold in range(3))]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Forty pictures, each twice, and the two copies of some under different labels."""
    folder = tmp_path_factory.mktemp("copies")
    for number in range(40):
        name, edit = list(EDITS.items())[number // 2 % 4]
        save(picture(number), folder / "ab"[number % 2] / f"{number}_first.png")
        ending = "png" if name == "same" else "jpg"
        save(
            edit(picture(number)), folder / "ab"[(number + (number > 31)) % 2] / f"{number}_{name}.{ending}", quality=60
        )
    return folder


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    """24 patients with four images each, which look no more alike than any others."""
    folder = tmp_path_factory.mktemp("visits")
    generator = np.random.default_rng(0)
    for number in range(96):
        save(generator.integers(0, 256, (16, 16, 3)), folder / "images" / f"{number // 4}_{number % 4}.png")
    return folder


def table_of(visits, header, cell, name="t.csv"):
    rows = [(f"images/{n // 4}_{n % 4}.png", "ab"[n // 4 % 2], cell(n // 4, n % 4)) for n in range(96)]
    return write_table(visits / name, rows, f"image,label,{header}")


def test_copies_of_every_kind_stay_on_one_side_unless_the_user_opts_out(copies):
    found = cuts(copies)
    assert [leaked(data) for data in found] == [set()] * 4
    assert len(found[0].val) == 8 and found[0].groups.numbers.max() + 1 == 40
    assert sorted(name for data in found[1:] for name in names(data.val)) == sorted(p.name for p in copies.glob("*/*"))
    assert leaked(opened(copies, group_column="none"))


def test_unrelated_pictures_are_not_joined_and_keep_the_holdout_of_their_names(tmp_path):
    for number in range(60):
        save(picture(number), tmp_path / "abc"[number % 3] / f"{number}.png")
    data = opened(tmp_path)
    assert (data.groups.facts, data.groups.marks) == ((), ())
    assert names(data.val) == names(opened(tmp_path, holdout="hash").val)


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("patient_id", lambda patient, shot: f"p{patient}"),
        ("Lesion ID", lambda patient, shot: f"{'0' * (shot % 2)}{patient}"),
        ("video", lambda patient, shot: f"{'pP'[shot % 2]}{'-' * (shot // 2)}{patient}"),
        ("Versuchsperson", lambda patient, shot: f"VP{patient:03d}"),
        ("wafer", lambda patient, shot: f"{patient}{'.0' * (shot % 2)}"),
    ],
)
def test_a_repeating_id_is_a_group_however_it_is_spelled(visits, header, cell):
    table = table_of(visits, header, cell)
    for data in (*cuts(table), opened(table, group_column=header)):
        assert not leaked(data) and data.groups.numbers.max() + 1 == 24
    assert header in data.groups.facts[0] and (" = " in data.groups.facts[0]) == (cell(1, 0) != cell(1, 1))


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("wafer", lambda patient, shot: ("mono", "poly")[shot % 2]),
        ("site_id", lambda patient, shot: shot),
        ("patient_age", lambda patient, shot: 20 + patient),
        ("image_id", lambda patient, shot: f"im{4 * patient + shot}"),
        ("patient", lambda patient, shot: ("", "NaN", "n/a", "unknown")[shot]),
    ],
)
def test_kinds_measurements_and_missing_ids_join_nothing(visits, header, cell):
    assert opened(table_of(visits, header, cell)).groups.facts == ()


def test_headers_and_spellings():
    subjects = ["PatientID", "anon_patient_id", "subject", "id_video", "bcr_patient_barcode", "usubjid", "video_file"]
    assert {judge_column(header, []) for header in subjects} == {Sureness.SUBJECT}
    assert all(judge_column(header, []) for header in ("StudyInstanceUID", "RID", "source_image", "hospital_patient"))
    others = ("patient_age", "width", "casement", "class_id", "has_lesion", "frame_idx")
    assert {judge_column(header, ["12", "40"]) for header in others} == {None}
    assert judge_column("of", ["rec_3.mp4", "rec_12.mp4"]) and not judge_column("taken", ["2020-01-02", "2020-01-03"])
    assert plain_spelling("José AB-CD3") == plain_spelling("jose abcd03") and not plain_spelling("-1.0")
    assert len({plain_spelling(cell) for cell in ("p3", "P03", "p-3", "P 3")}) == 1
    assert len({plain_spelling(cell) for cell in ("1_23", "12_3", "123", "p123")}) == 4


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("visit,patient_id", lambda patient, shot: f"{shot % 3},{patient}"),
        ("sequence,patient", lambda patient, shot: f"{('T1', 'T2', 'FLAIR')[shot % 3]},{patient}"),
        ("session,cow_id", lambda patient, shot: f"{shot},{patient}"),
        ("frame_idx,cow_id", lambda patient, shot: f"{(patient + shot) % 12},{patient}"),
        ("batch,wafer", lambda patient, shot: f"{patient % 2},{patient}"),
    ],
)
def test_a_counter_or_a_kind_gives_way_to_the_id(visits, header, cell):
    data = opened(table_of(visits, header, cell))
    assert not leaked(data) and data.groups.numbers.max() + 1 == 24
    assert not groups.relate_split(data.train, data.val, TrainSettings()).related.any()


def test_eight_cows_are_ids_and_two_guesses_that_cross_stop(visits):
    assert opened(table_of(visits, "cow_id", lambda patient, shot: patient % 8)).groups.numbers.max() + 1 == 8
    table = table_of(visits, "take_no,cow_id", lambda patient, shot: f"{(patient + shot) % 12},{patient}")
    with pytest.raises(UsageError, match=r"cow_id and take_no both look like ids.*--group-column"):
        opened(table)
    assert not leaked(opened(table, group_column="cow_id"))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("{label}/{zoom}X/n{patient}", {}),
        ("{label}/n{patient}/{zoom}X", {}),
        ("{label}/site{site}/p{patient}", {}),
        ("site{site}/n{patient}", {}),
        ("{name}/{label}", {"class_depth": (2,)}),
    ],
)
def test_patient_folders_are_found_among_other_levels(visits, tmp_path, layout, options):
    rows = []
    for patient, shot in np.ndindex(24, 4):
        cells = {"label": "ab"[patient % 2], "zoom": 10 << shot % 3, "site": patient % 3, "name": chr(99 + patient) * 3}
        file = tmp_path / "set" / layout.format(patient=patient, **cells) / f"{patient}_{shot}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        rows.append((shutil.copy(visits / "images" / file.name, file), cells["label"]))
    data = opened(tmp_path / "set" if "label" in layout else write_table(tmp_path / "t.csv", rows), **options)
    assert not leaked(data) and data.groups.sure_numbers.max() + 1 == 24


def test_a_holdout_of_mostly_untagged_images_has_a_tag(visits):
    rows = [(f"images/{n // 4}_{n % 4}.png", "a b" * (n % 24 == 0)) for n in range(96)]
    data = opened(write_table(visits / "t.csv", rows, "image,tags"), TAG_LABELS, label_separator="space")
    assert len(data.val) == 10 and len(data.val.kind.memberships(data.val.labels)[0]) >= 2


def test_patient_folders_are_groups_in_any_layout(tmp_path):
    pets = write_pets(tmp_path / "pets", 20, name="{label}{number}.bmp")
    for file in list(pets.glob("*/*")):
        patient = f"{file.parent.name}{int(file.stem[3:]) // 4}"
        (file.parent / patient).mkdir(exist_ok=True)
        file.rename(file.parent / patient / f"{patient}_{file.name}")
    table = write_table(tmp_path / "t.csv", rows_of(pets, root=tmp_path))
    found = [opened(data) for data in (pets, table, write_parquet(tmp_path / "t.parquet", pets, name=str))]
    assert not leaked(found[0]) and len(found[0].val) == 12
    assert all(sorted(names(data.val)) == sorted(names(found[0].val)) for data in found[:2])
    assert found[2].groups.numbers.max() + 1 == 15


def test_groups_that_leave_no_fair_holdout_stop_and_the_named_flags_work(visits):
    table = table_of(visits, "patient", lambda patient, shot: patient % 4)
    with pytest.raises(UsageError, match=r"50% of the images.*--val-fraction 0\.5.*--group-column none"):
        opened(table)
    assert len(opened(table, val_fraction=0.5).val) == 48
    table = table_of(visits, "video", lambda patient, shot: patient % 2)
    with pytest.raises(UsageError, match=r"no group that can be held out.*--group-column none"):
        opened(table)
    assert len(opened(table, group_column="none").val) == 10


def test_the_bursts_of_real_photos_are_joined_and_marked(shared, tmp_path):
    with tarfile.open(shared / "data/groceries.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    data = opened(tmp_path / "groceries/train")
    assert data.groups.marks == ("bursts",) and data.groups.numbers.max() < 810 / 2
    assert len(np.unique(data.val.labels)) == len(np.unique(data.train.labels)) == 81
    # Its validation photos were taken apart from these.
    given = opened(tmp_path / "groceries")
    relations = groups.relate_split(given.train, given.val, TrainSettings())
    assert not relations.marks and not relations.related.any()


def test_shaky_shots_of_one_scene_stay_together(tmp_path):
    generator = np.random.default_rng(0)
    for scene in range(30):
        for shot in range(4):
            turned = picture(scene, 90).rotate(generator.uniform(-8, 8), Image.Resampling.BILINEAR)
            left, top = generator.integers(6, 18, 2).tolist()
            pixels = np.asarray(turned.crop((left, top, left + 66, top + 66))) + generator.normal(0, 6, (66, 66, 3))
            save(pixels, tmp_path / "ab"[scene % 2] / f"{scene}_{shot}.png")
    assert [leaked(data) for data in cuts(tmp_path, cache="off")[:2]] == [set()] * 2


def test_a_colour_that_is_the_label_is_no_burst(photos):
    assert opened(photos / "train").groups.facts == ()


def test_a_given_split_stays_and_its_shared_ids_and_near_copies_are_found(copies, visits, tmp_path):
    files = sorted(copies.glob("*/*"))
    rows = [(file, file.parent.name, "val" if file.stem.endswith(("small", "cropped")) else "train") for file in files]
    rows += [(save(picture(100 + n), tmp_path / f"new{n}_.png"), "a", "val") for n in range(5)]
    table = table_of(
        visits, "patient,split", lambda patient, shot: f"{patient},{'val' if 4 * patient + shot < 10 else 'train'}"
    )
    for source, expected in (
        (write_table(tmp_path / "t.csv", rows, "path,label,split"), [1] * 20 + [0] * 5),
        (table, [0] * 8 + [1] * 2),
    ):
        data = opened(source)
        assert groups.relate_split(data.train, data.val, TrainSettings()).related.tolist() == expected
        assert not groups.relate_split(data.train, data.val, TrainSettings(group_column="none")).related.any()


def test_past_the_limit_only_ids_and_bytes_count_and_the_score_is_marked(copies, monkeypatch):
    monkeypatch.setattr(groups, "MOST_COMPARED", 79)
    found = opened(copies).groups
    assert found.marks == ("uncompared",) and found.numbers.max() + 1 == 70


def test_a_stored_holdout_is_never_cut_again(copies, tmp_path, monkeypatch):
    data = opened(copies)
    stored = Holdout.from_json(data.holdout.to_json())
    monkeypatch.setattr(training, "hold_out_groups", None)
    table = write_table(tmp_path / "t.csv", [(file, file.parent.name) for file in sorted(copies.glob("*/*"))[::-1]])
    again = opened(table, holdout_parts=data.holdout_parts)
    assert (
        sorted(names(again.val))
        == sorted(names(stored.cut_again(again.train_split.samples)[1]))
        == sorted(names(data.val))
    )
    assert stored.cut_again(data.train) is None
    monkeypatch.undo()
    assert names(opened(copies, holdout_parts=data.holdout_parts, holdout_seed=1).val) != names(data.val)
    with pytest.raises(UsageError, match="unknown method 'clusters'"):
        Holdout.from_json(stored.to_json() | {"method": "clusters"})
    with pytest.raises(UsageError, match="damaged"):
        opened(copies, holdout_parts=data.holdout_parts[:-6])


def test_a_holdout_takes_what_it_is_to_spare_last(tmp_path):
    pets = write_pets(tmp_path, 20)
    settings = TrainSettings(data=str(pets))
    data = training.open_training_data(settings, settings, 0, spare=lambda samples: (samples.rows % 10 > 0, None))
    assert data.val.rows.tolist() == [0, 10, 20, 30, 40, 50]


@pytest.mark.parametrize("count", [5, 200, 3000])
def test_many_labels_get_the_holdout_that_was_asked_for(visits, tmp_path, count):
    generator = np.random.default_rng(0)
    shares = 1 / np.arange(1, count + 1)
    rows = [
        (f"{n}.png", " ".join(f"t{k}" for k in set(generator.choice(count, 4, p=shares / shares.sum()))))
        for n in range(600)
    ]
    shutil.copy(visits / "images/0_0.png", tmp_path / "0.png")
    table = write_table(tmp_path / "t.csv", rows, "image,tags")
    for fraction in (0.1, 0.25):
        assert len(opened(table, TAG_LABELS, val_fraction=fraction, label_separator="space").val) == 600 * fraction


def test_a_column_of_folds_gives_the_holdout_and_a_stray_in_it_is_named(visits):
    table = table_of(visits, "kfold", lambda patient, shot: 1 + patient % 3)
    assert owners(opened(table).val) == {str(patient) for patient in range(0, 24, 3)}
    assert len(opened(table, val_fraction=0.25).val) == 24
    for stray in ("NaN", "n/a", "#DIV/0!", "x"):
        table = table_of(visits, "kfold", lambda patient, shot, stray=stray: patient % 3 if patient + shot else stray)
        with pytest.raises(UsageError, match=r"line 2 .* has no fold"):
            opened(table, fold_column="kfold", fold=0)


def test_the_search_of_a_large_set_finds_close_pairs_and_is_exact_in_a_small_one():
    generator = np.random.default_rng(0)
    points = generator.normal(size=(2000, 40))
    points = np.concatenate([points, points + 0.15 * generator.normal(size=points.shape)])
    points = np.rint(near_duplicates.UNIT * points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    rows, _ = near_duplicates.nearby(points, count=4)
    assert np.mean(rows[:2000, 0] == 2000 + np.arange(2000)) > 0.99
    rows, distances = near_duplicates.nearby(points[:300], count=4)
    products = points[:300].astype(np.int64) @ points[:300].astype(np.int64).T
    assert np.array_equal(rows, np.argsort(-products, axis=1)[:, 1:5])
    assert distances == pytest.approx(1 - np.take_along_axis(products, rows, 1) / near_duplicates.UNIT**2)
