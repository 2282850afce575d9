"""The page of `check --labels` in a real browser, and the file that it saves."""

import json
import shutil

import numpy as np
import pytest
import xxhash
from browsers import open_browser
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import run
from patches import read_csv, write_csv
from PIL import Image

from lockstep.config.settings import SourceSettings
from lockstep.data.corrections import apply_corrections, read_label
from lockstep.data.sources.opening import open_images, open_source
from lockstep.support.errors import UsageError
from lockstep.tasks.registry import load_objective

HOSTILE = "</script><b>cat"
COLOURS = {HOSTILE: (170, 60, 60), "dog": (60, 170, 60), "fox": (60, 60, 170)}


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


def review(browser, file, act):
    """What the page saves after `act`."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: request.url.startswith(("data:", "file:")) or events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.goto(file.as_uri())
    act(page)
    with page.expect_download() as download:
        page.keyboard.press("s")
    assert not events
    download.value.save_as(file.with_suffix(".json"))
    return file.with_suffix(".json")


def labels_of(table, corrections, task="classification"):
    options = SourceSettings(corrections=str(corrections))
    samples = open_source(str(table), options, load_objective(task).label_kind)["all"]()
    return {samples.name(index): read_label(samples, index) for index in range(len(samples))}


def write_corrections(file, *entries):
    listed = [
        {"image": image.name, "content": xxhash.xxh3_64_hexdigest(image.read_bytes()), "given": was, "action": action}
        | ({"label": label[0]} if label else {})
        for image, was, action, *label in entries
    ]
    file.write_text(json.dumps({"format_version": 1, "corrections": listed}))
    return file


@pytest.mark.parametrize("numbered", [False, True])
def test_a_review_from_the_keyboard_reaches_every_command_and_changes_no_file(browser, body, quick, tmp_path, numbered):
    generator = np.random.default_rng(0)
    written = {name: str(place) if numbered else name for place, name in enumerate(COLOURS)}
    truth = {}
    for index in range(120):
        name = list(COLOURS)[index % 3]
        blotches = Image.fromarray((COLOURS[name] + generator.integers(-40, 40, (16, 16, 1))).astype(np.uint8))
        blotches.resize((48, 48)).save(tmp_path / f"{index}.png")
        truth[str(tmp_path / f"{index}.png")] = written[name]
    spoiled = truth | {str(tmp_path / f"{index}.png"): written["dog"] for index in range(0, 18, 3)}
    table = write_csv(tmp_path / "t.csv", [["image", "label"], *spoiled.items()])
    (tmp_path / "names.txt").write_text("\n".join(COLOURS))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    check = ["check", "--data", table, "--labels", "--model", body, *["--class-map", tmp_path / "names.txt"] * numbered]
    run(*check, "--html", tmp_path / "first.html", "--json", tmp_path / "found.json").ok()
    suspects = [row["path"] for row in json.loads((tmp_path / "found.json").read_text())["suspect_labels"]]
    assert len(suspects) >= 5 and all(spoiled[path] != truth[path] for path in suspects)

    def decide(page):
        assert "score 0." in page.inner_text("#suspects figure") and HOSTILE in page.inner_text("#suspects figure")
        for key in ("r", "K", "d", "e"):
            page.keyboard.press(key)
        page.keyboard.type("dks\n")  # no such class, and no commands here
        assert "3 of" in page.inner_text("#progress")
        page.fill("#entry input", "fox")
        for key in ("Enter", "d", "ArrowLeft", "ArrowRight"):
            page.keyboard.press(key)
        page.locator("#suspects figure").nth(4).click()
        page.keyboard.press("u")

    saved = review(browser, tmp_path / "first.html", decide)
    expected = spoiled | {suspects[0]: written[HOSTILE], suspects[3]: written["fox"]}
    del expected[suspects[2]]
    assert labels_of(table, saved) == expected

    run(*check, "--corrections", saved, "--html", tmp_path / "second.html", "--json", tmp_path / "found.json").ok()
    others = [row["path"] for row in json.loads((tmp_path / "found.json").read_text())["suspect_labels"]]
    assert others and not set(others) & set(suspects[:4])
    both = review(browser, tmp_path / "second.html", lambda page: page.click("text=Drop"))
    del expected[others[0]]
    assert labels_of(table, both) == expected
    assert before == {file: file.read_bytes() for file in before}
    if not numbered:
        out = run(*quick, "--data", table, "--corrections", both, "--output", tmp_path / "run").ok().out
        assert "5 of the 5 corrections apply, and 2 labels change" in out
        flags = ["--data", table, "--corrections", both, "--split", "all", "--predictions", tmp_path / "p.csv"]
        run("evaluate", "--checkpoint", tmp_path / "run", *flags).ok()
        assert {row["path"]: row["true_label"] for row in read_csv(tmp_path / "p.csv")} == expected
        run(*quick, "--corrections", both, "--output", tmp_path / "other").refused("applies to these images")


@pytest.mark.parametrize(
    ("task", "column", "wrong", "typed", "expected"),
    [
        ("regression", "light", "400", "12.5", {"light": 12.5}),
        ("multilabel", "tags", "blue green red", "red|blue", ["blue", "red"]),
    ],
)
def test_a_number_and_tags_are_corrected(browser, learned, patches, tmp_path, task, column, wrong, typed, expected):
    rows = [row for index, row in enumerate(read_csv(patches / "train.csv")) if index % 10 != 9]
    spoiled = next(row for row in rows if not row["tags"])
    spoiled[column] = wrong
    table = write_csv(tmp_path / "t.csv", [["image", column], *([patches / row["image"], row[column]] for row in rows)])
    flags = ["--task", task, "--labels", "--model", learned(task), "--html", tmp_path / "page.html"]
    assert "Labels that the model doubts" in run("check", "--data", table, *flags).text
    path = str(patches / spoiled["image"])
    found = labels_of(
        table, review(browser, tmp_path / "page.html", lambda page: page.keyboard.type(f"e{typed}\n")), task
    )
    assert found[path] == expected
    suggested = labels_of(table, review(browser, tmp_path / "page.html", lambda page: page.keyboard.press("r")), task)
    assert suggested | {path: expected} == found
    assert suggested[path]["light"] < 200 if task == "regression" else len(suggested[path]) < 3


def test_a_correction_needs_its_name_content_and_label_wherever_the_set_lies(photos, tmp_path):
    root = shutil.copytree(photos / "train", tmp_path / "moved")
    copied, edited, renamed = sorted(root.glob("red/*"))[:3]
    entries = [(copied, "blue", "drop"), (edited, "red", "drop"), (renamed, "red", "relabel", "amber")]
    file = write_corrections(tmp_path / "c.json", *entries, *((own, "green", "drop") for own in root.glob("green/*")))
    shutil.copy(copied, root / "blue")
    shutil.copy(renamed, root / "red/other.png")
    edited.write_bytes(edited.read_bytes() + b"!")
    found = labels_of(root, file)
    expected = {str(own): own.parent.name for own in root.glob("[br]*/*") if own != root / "blue" / copied.name}
    assert found == expected | {str(renamed): "amber"}
    options = SourceSettings(corrections=str(file))
    assert open_source(str(root), options)["all"]().classes == ["amber", "blue", "red"]
    assert len(open_images([str(root / "green")], options, ())[0]) == 0


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["", "red", "0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(key=st.sampled_from(["image", "content", "given", "action", "label", "other"]), value=JSON)
def test_any_entry_is_applied_or_refused_by_name(photos, tmp_path_factory, key, value):
    samples = open_source(str(photos / "train"), SourceSettings())["all"]()
    file = tmp_path_factory.getbasetemp() / "any.json"
    write_corrections(file, (next(photos.glob("train/red/*")), "red", "relabel", "blue"))
    stored = json.loads(file.read_text())
    stored["corrections"][0][key] = value
    file.write_text(json.dumps(stored))
    try:
        corrected = apply_corrections(samples, str(file))
    except UsageError as error:
        assert f"Correction 1 of {file}" in str(error)
    else:
        assert sum(read_label(corrected, index) != read_label(samples, index) for index in range(100)) <= 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,label", "not valid JSON"),
        ("[]", "holds no corrections"),
        ('{"format_version": 2, "corrections": []}', "Upgrade"),
        ('{"corrections": []}', "has no version"),
    ],
)
def test_another_file_is_refused(photos, tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        labels_of(photos / "train", tmp_path / "c.json")


def test_a_relabelled_image_does_not_make_subjects_of_the_class_folders(photos, quick, tmp_path):
    image = min(photos.glob("train/red/*"))
    file = write_corrections(tmp_path / "c.json", (image, "red", "relabel", "green"))
    file.write_text(file.read_text().replace(image.name, f"train\\\\red\\\\{image.name}"))
    out = run(*quick, "--data", photos / "train", "--corrections", file, "--dry-run").ok().out
    assert "1 labels change" in out and "by folder" not in out


def test_a_misspelt_label_stops_unless_it_is_meant(photos, tmp_path):
    file = write_corrections(tmp_path / "c.json", (min(photos.glob("train/red/*")), "red", "relabel", "gren"))
    flags = ["--data", photos / "train", "--corrections", file]
    run("check", *flags).refused("Did you mean green", "--literal-labels")
    assert "gren (1)" in run("check", *flags, "--literal-labels").out
