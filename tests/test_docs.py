"""Runs the commands of the README and docs/, in order and shortened, beside small stand-ins for their files."""

import json
import re
import runpy
import shlex
import shutil

import pytest
import torch
from jobs import ROOT, run
from patches import read_csv, write_csv, write_strips

from lockstep.nets.classifiers import build_classifier, find_architecture
from lockstep.tasks.grounding.yolo import YoloV3

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?```(bash|python)\n((?s:.*?))```")
SHORT = {"epochs": 1, "max_samples": 12, "batch_size": 4, "img_size": 32}
SHORT_FIT = f"import lockstep; fit = lockstep.fit; lockstep.fit = lambda **s: fit(**s | {SHORT}, report=False)\n"


def blocks(page):
    return [(language, text) for skipped, language, text in BLOCK.findall(page.read_text()) if not skipped]


def stand_ins(folder, text, photos, scenes, trained):
    for name, target in {
        "photos": photos,
        "cifar10": photos,
        "images": scenes,
        "photo.jpg": photos / "val/blue/0.jpg",
    }.items():
        (folder / name).symlink_to(target)
    shutil.copytree(photos, folder / "imagenet")
    classes = ["blue", "green", "red"]
    for name, split in (("train.txt", "train"), ("val.txt", "val"), ("imagenet/list.txt", "val")):
        rows = [
            f"{path.relative_to(photos)} {classes.index(path.parent.name)}\n"
            for path in sorted(photos.glob(f"{split}/*/*"))
        ]
        (folder / name).write_text("".join(rows))
    (folder / "labels.csv").write_text("path,label\n" + (folder / "train.txt").read_text().replace(" ", ","))
    if "--output runs/pets" not in text:
        for name in ("pets", "other"):
            shutil.copytree(trained, folder / "runs" / name)
    shutil.copy(ROOT / "models/tfnas_example.json", folder / "model.config")
    torch.save(
        build_classifier(find_architecture("tfnas_example"), 3, False).state_dict(), folder / "model_best.pth.tar"
    )
    entries = json.loads((scenes / "refs.json").read_text())["val"][:4]
    for name in ("refs.json", "refcoco.json"):
        (folder / name).write_text(json.dumps(dict.fromkeys(("train", "val", "testA", "testB"), entries)))
    if "yolov3_coco.pth" in text:
        torch.save(YoloV3(80, 416).state_dict(), folder / "yolov3_coco.pth")
        (folder / "glove.840B.300d.txt").write_text("the" + " 0.5" * 300)


def job_stand_ins(folder, patches):
    """For the pages on many labels, numbers, folds and oblong images."""
    for name in ("train", "val"):
        (folder / name).symlink_to(patches / name)
    (folder / "test").symlink_to(patches / "val")
    rows = read_csv(patches / "train.csv")
    for name, columns in {
        "tags.csv": {"tags": "tags"},
        "columns.csv": {"sea": "blue", "sunset": "red", "trees": "green"},
        "cells.csv": {"defect": "light", "area": "price", "wafer": "patient"},
        "train.csv": {"label": "kind", "patient": "patient", "fold": "part"},
    }.items():
        write_csv(
            folder / name, [["image", *columns], *([row["image"], *map(row.get, columns.values())] for row in rows)]
        )
    write_csv(folder / "sample_submission.csv", [["id", "label"], ["val003", "dim"], ["val001", "dim"]])
    write_strips(folder / "receipts", 20, seed=0)


def run_line(line, folder):
    words, processes = shlex.split(line, comments=True), 1
    if words[:2] == ["accelerate", "launch"]:
        words = words[2:]
        if words[0] == "--config_file":
            assert (ROOT / words[1]).is_file()
            words, processes = words[2:], 2 if "multi" in words[1] else 1
        if words[0] == "-m":
            words = [words[1].removeprefix("lockstep."), *words[2:]]
    else:
        assert words.pop(0) == "lockstep", f"mark the block of this command as not run: {line}"
    if words[0] == "cache":  # not the one that other tests are using
        words += ["--cache-dir", "cache"]
    if words[0] in ("train.py", "train", "sweep"):
        short = SHORT | ({"img_size": 160} if "yolov3" in line else {})
        if "--input-size" in words:
            del short["img_size"]
        words += [*(f"--{name}={value}" for name, value in short.items()), "--no-report"]
    elif words[0].startswith("evaluate"):
        words += ["--max-samples", "6"]
    if words[0] == "check" and "--task" in words:  # some of the stand-in's images repeat under other labels
        assert "Identical images" in run(*words, cwd=folder).out
        return
    run(*words, processes=processes, cwd=folder).ok()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_commands_run(page, photos, scenes, trained, patches, tmp_path):
    job_stand_ins(tmp_path, patches)
    stand_ins(tmp_path, page.read_text(), photos, scenes, trained)
    for language, text in blocks(page):
        if language == "python":
            run("--version", prelude=SHORT_FIT + text, cwd=tmp_path).ok()
        else:
            for line in text.replace("\\\n", " ").splitlines():
                run_line(line, tmp_path)


def test_the_flag_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs/generate_flags.py"))["reference"]()
    assert (ROOT / "docs/flags.md").read_text() == reference, "run python docs/generate_flags.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
