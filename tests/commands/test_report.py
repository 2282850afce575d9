import json
import shutil

import numpy as np
import pytest
from browsers import open_browser
from jobs import run
from patches import read_csv, write_csv

from lockstep.tasks.images.objectives.single_label import compute_detailed_metrics

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture
def opened():
    """Opens a report, and fails on any request, console message, dialog or broken picture."""
    with open_browser() as browser:

        def open_report(path):
            page, events = browser.new_page(), []
            page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
            for kind in ("console", "pageerror", "dialog"):
                page.on(kind, lambda event: events.append(event))
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            assert page.locator("script").count() == 0
            assert page.evaluate(
                "document.images.length > 0 && [...document.images].every(image => image.naturalWidth > 0)"
            )
            return page

        yield open_report


def test_a_runs_own_report_shows_hostile_names_as_text(quick, photos, tmp_path, opened):
    names = {"red": HOSTILE, "green": "$\\frac{猫}$", "blue": '"><img src=x onerror=alert(1)>'}
    with open(tmp_path / "t.tsv", "w", encoding="utf-8") as file:
        for path in sorted(photos.glob("*/*/*")):
            label = names[path.parent.name].replace('"', '""')
            file.write(f'{path}\t"{label}"\t{path.parts[-3]}\n' if file.tell() else "path\tlabel\tsplit\n")
    run(*quick, "--data", tmp_path / "t.tsv", "--report", "--note", HOSTILE, "--output", tmp_path / "run").ok()
    page = opened(tmp_path / "run/report.html")
    text = page.inner_text("body")
    assert all(name in text for name in names.values())
    sections = (
        "Curves",
        "Confusion",
        "Worst classes",
        "Most confident mistakes",
        "Augmented samples",
        "Where the time went",
        "Settings",
    )
    assert all(section in text for section in sections)
    assert HOSTILE not in (tmp_path / "run/best/README.md").read_text()


def test_a_thousand_classes(trained, tmp_path, opened):
    folder, generator = shutil.copytree(trained, tmp_path / "run"), np.random.default_rng(0)
    labels, names = np.repeat(np.arange(1000), 20), [f"class {index}" for index in range(1000)]
    predictions = np.where(generator.random(20_000) < 0.7, labels, generator.integers(0, 1000, 20_000))
    predictions[labels == 417] = 902
    findings = json.loads((folder / "findings.json").read_text()) | {"classes": names}
    (folder / "findings.json").write_text(
        json.dumps(findings | compute_detailed_metrics(labels, predictions, generator.random(20_000), names))
    )
    run("report", folder).ok()
    page = opened(folder / "report.html")
    assert page.locator("img[alt='The most confused classes']").count() == 1
    assert "class 417\tclass 902\t20" in page.inner_text("body")
    assert (folder / "report.html").stat().st_size < 2**21


def test_several_runs_show_what_differs_finished_or_not(trained, unbroken, tmp_path, opened):
    unfinished = shutil.copytree(unbroken, tmp_path / "unfinished")
    (unfinished / "findings.json").unlink()
    with open(unfinished / "metrics.jsonl", "a") as file:
        file.write('{"split": "tra')
    run("report", trained, unfinished, cwd=tmp_path).ok()
    table = opened(tmp_path / "report.html").inner_text("#comparison")
    assert "epochs\t8\t2" in table and "not finished" in table and "img_size" not in table
    run("report", tmp_path).refused("not a run folder")


def test_a_grounding_report_shows_boxes(grounded, opened):
    page = opened(grounded / "report.html")
    assert "A random candidate" in page.inner_text("body") and page.locator(".wide figure").count() >= 12


def test_reports_on_tags_and_on_numbers(learned, opened):
    text = opened(learned("multilabel") / "report.html").inner_text("body")
    assert all(
        words in text
        for words in ("Macro F1 at 0.5", "at cross-fitted thresholds", "over 2 of 3 labels", "Worst images")
    )
    page = opened(learned("regression") / "report.html")
    assert page.locator("img[alt$='predicted against true, and residuals']").count() == 2
    assert page.locator(".gallery figure").count() == 24


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_report_on_folds_has_their_spread_and_shows_hostile_names_as_text(
    on_patches, patches, tmp_path, opened, task
):
    rows = [(row["image"], row["light"], row["blue"] + HOSTILE) for row in read_csv(patches / "train.csv")[:40]]
    table = write_csv(tmp_path / "t.csv", [("image", HOSTILE, "kind"), *rows])
    flags = [*on_patches("classification")[:-2], "--data", table, "--image-root", patches, "--folds", "2"]
    flags += ["--task", task, "--label-column", "2" if task == "regression" else "3", "--output", tmp_path / "cv"]
    run(*flags, "--fold", "0").ok()
    run("report", tmp_path / "cv").ok()
    assert "when every fold has finished" in opened(tmp_path / "cv/report.html").inner_text("body")
    run(*flags, "--fold", "1").ok()
    run("report", tmp_path / "cv").ok()
    page = opened(tmp_path / "cv/report.html")
    scores = json.loads((tmp_path / "cv/scores.json").read_text())
    assert "\t".join(f"{scores[name]['loss']:.4g}" for name in ("mean", "std", "pooled")) in page.inner_text("#folds")
    assert HOSTILE in page.inner_text("body")
