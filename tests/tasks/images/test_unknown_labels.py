"""A label that is unknown adds nothing to the loss, mixing, the head fit, thresholds or scores."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import assert_same_run, records, run, signal_at
from patches import SMALL, TAGS, read_csv, write_csv
from remedies import counts, follow, picture, refusal, remedy, text, whole
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score, f1_score, r2_score, roc_auc_score
from torch.nn import functional

from lockstep.config.settings import AugmentSettings, TrainSettings
from lockstep.data.augment.device_stage import mix
from lockstep.tasks.images.objectives import linear, multi_label
from lockstep.tasks.images.objectives.base import Targets
from lockstep.tasks.images.objectives.losses import TagLoss, number_losses


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unknown")
    for number in range(24):
        picture(folder / f"{number}.png", number)
    return folder


def table_of(folder, header, rows):
    return text(folder / "t.csv", [f"image,{header}", *(f"{n}.png,{row}" for n, row in enumerate(rows))])


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(*[st.sampled_from([1, 0, -1])] * 3), max_size=7), st.sampled_from(["", "?", "-1.0", "unsure"])
)
def test_blanks_and_mapped_cells_are_unknown_and_an_empty_row_is_left_out(folder, rows, mark):
    rows = [(1, 0, 0), (0, 1, 1), (0, 0, 0), (1, 1, 0), *rows]
    table = table_of(folder, "a,b,c", [",".join(mark if cell < 0 else str(cell) for cell in row) for row in rows])
    flags = ["--data", table, "--val-data", table, "--task", "multilabel", "--label-column", "a", "b", "c"]
    is_refused = mark and any(-1 in row for row in rows)
    samples = follow(*flags, by="--label-values").train if is_refused else whole(*flags)
    assert samples.labels.tolist() == [list(row) for row in rows if row != (-1, -1, -1)]


def test_one_remedy_settles_the_columns_the_minus_ones_and_the_blanks(folder):
    cells = ["1.0", "0.0", "-1.0", ""]
    rows = [f"{'mf'[n % 2]},{n + 30},{'1.0' if n % 2 else ''},{cells[n % 4]},{cells[n // 6]}" for n in range(24)]
    table = table_of(folder, "sex,age,none,edema,fracture", rows)
    for task in ([], ["--task", "multilabel"]):
        samples = follow("--data", table, *task, by="--task multilabel").train_split.samples
        assert counts(samples) == {"edema": 6, "fracture": 6, "none": 12} and samples.unknown_cells == 12
    flags = ["--data", table, "--task", "multilabel", "--label-column", "none", "edema", "--label-values", "unknown=-1"]
    assert remedy(refusal(*flags), "--label-values") == ["--label-values", "absent=blank"]
    assert whole(*flags, "--label-values", "unknown=blank").unknown_cells == 6 + 6 + 12 - 2 * 6
    assert "two meanings" in refusal(*flags, "absent=-1") and "takes present=" in refusal(*flags[:-1], "maybe=2")


def test_rows_with_no_class_are_counted_and_minus_one_is_asked_about(folder):
    samples = whole("--data", table_of(folder, "label", ["ash", "elm", ""] * 8))
    assert counts(samples) == {"ash": 8, "elm": 8} and "8 images with no label" in str(samples.reading.left_out[0])
    flags = ["--data", table_of(folder, "label", [0, 1, -1] * 8)]
    assert counts(follow(*flags, by="--label-values").train_split.samples) == {"0": 8, "1": 8}
    assert len(whole(*flags, "--literal-labels").classes) == 3
    assert (
        len(follow("--data", table_of(folder, "label", ["ash", "elm", "N/A"] * 8), by="--label-v").train.classes) == 2
    )


def test_a_long_table_with_a_confidence(folder):
    rows = [
        f"{n}.png,{'abc'[(n + shift) % 3]},{confidence}" for n in range(24) for shift, confidence in enumerate((0.9, 0))
    ]
    flags = ["--data", text(folder / "long.csv", ["ImageID,LabelName,Confidence", *rows]), "--task", "multilabel"]
    assert whole(*flags).labels.tolist() == [np.roll([1, 0, -1], n).tolist() for n in range(24)]
    assert whole(*flags, "--label-values", "absent=blank").labels.tolist() == np.eye(3)[np.arange(24) % 3].tolist()


def with_shares(targets):
    return torch.cat([targets.nan_to_num(0), targets.isnan().float()], dim=1)


def test_a_mixed_loss_is_that_of_each_images_known_labels_by_its_share():
    torch.manual_seed(0)
    targets = torch.randint(2, (8, 5)).float().where(torch.rand(8, 5) > 0.4, torch.nan)
    logits = torch.randn(8, 5)
    place = {"settings": AugmentSettings(mixup=1.0), "seed": 0, "epoch": 0, "positions": np.arange(8)}
    _, mixed = mix(torch.zeros(8, 3, 4, 4), with_shares(targets), **place)
    _, shares = mix(torch.zeros(8, 3, 4, 4), torch.eye(8), **place)
    expected = sum(
        shares[row, source] * functional.binary_cross_entropy_with_logits(logits[row, tag], targets[source, tag])
        for row, source, tag in np.ndindex(8, 8, 5)
        if not targets[source, tag].isnan()
    )
    loss = TagLoss(TrainSettings(task="multilabel", smoothing=0.0), np.zeros((8, 5)), None)
    assert loss(lambda _: logits, [logits], mixed)["loss"] == pytest.approx(float(expected) / 8, rel=1e-4)


@pytest.mark.parametrize("name", ["bce", "asl", "l2", "l1", "huber"])
def test_an_unknown_output_has_no_gradient(name):
    targets = torch.tensor([[1.0, torch.nan], [torch.nan, 0.0]])
    logits = torch.full((2, 2), 0.3, requires_grad=True)
    if name in ("bce", "asl"):
        loss = TagLoss(TrainSettings(task="multilabel", loss=name), np.zeros((2, 2)), None)
        loss(lambda _: logits, [logits], with_shares(targets))["loss"].backward()
    else:
        number_losses(name, logits, Targets.of(with_shares(targets), 2), torch.ones(2)).sum().backward()
    assert torch.equal(logits.grad == 0, targets.isnan())


def test_scores_and_thresholds_are_those_of_the_known_cells():
    generator = np.random.default_rng(0)
    truth = generator.integers(2, size=(400, 3))
    said = (0.2 * truth + 0.3 * generator.random(truth.shape)).astype(np.float32)
    known = generator.random(truth.shape) > 0.3
    marked = np.where(known, truth, -1).astype(np.int8)
    pairs = [(truth[known[:, tag], tag], said[known[:, tag], tag]) for tag in range(3)]
    for ours, theirs in (
        (multi_label.mean_average_precision, average_precision_score),
        (multi_label.auroc, roc_auc_score),
    ):
        assert ours(marked, said) == pytest.approx(100 * np.mean([theirs(*pair) for pair in pairs]))
    assert multi_label.micro_f1(marked, said > 0.25) == pytest.approx(100 * f1_score(truth[known], said[known] > 0.25))
    alone = [multi_label.fit_thresholds(own[:, None], shares[:, None])[0] for own, shares in pairs]
    assert multi_label.fit_thresholds(marked, said).tolist() == alone and max(alone) < 0.5


@pytest.mark.parametrize(
    ("fits", "peer"), [(linear.sigmoid_fits, LogisticRegression(C=1)), (linear.ridge_fits, Ridge(1))]
)
def test_each_output_of_a_head_is_fitted_to_its_known_images(fits, peer):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(80, 4))
    targets = (features[:, :2] > generator.normal(size=(80, 2))).astype(float)
    targets[generator.random(targets.shape) < 0.3] = np.nan
    found = fits()(linear.Examples(features, targets, np.ones(80)), 1.0)
    for weight, column in zip(found.weight, targets.T, strict=True):
        known = ~np.isnan(column)
        assert weight == pytest.approx(peer.fit(features[known], column[known]).coef_.ravel(), abs=1e-3)


@pytest.mark.parametrize(("task", "columns"), [("multilabel", TAGS), ("regression", ("light", "price"))])
def test_a_run_with_blanks_resumes_packs_and_scores_the_known_cells(patches, body, tmp_path, task, columns):
    generator = np.random.default_rng(0)
    tables = []
    for name in ("train.csv", "val.csv"):
        rows = [
            {"image": patches / row["image"], **{key: "" if generator.random() < 0.3 else row[key] for key in columns}}
            for row in read_csv(patches / name)
        ]
        write_csv(tmp_path / name, [rows[0], *(row.values() for row in rows)])
        tables.append(tmp_path / name)
    data = ["--task", task, "--data", tables[0], "--label-column", *columns]
    flags = ["train.py", *SMALL.split(), "--model", body, "--pretrained", "--head-fit", "--mixup", "0.4", *data]
    flags += ["--val-data", tables[1], "--resume", "auto", "--report", "--output"]
    assert "cells, which add nothing" in run(*flags, tmp_path / "whole").ok().out
    assert run(*flags, tmp_path / "parts", prelude=signal_at(3)).code
    run(*flags, tmp_path / "parts").ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    scoring = ["--data", tables[1], "--predictions", tmp_path / "p.csv", "--json", tmp_path / "s.json"]
    run("evaluate", "--checkpoint", tmp_path / "whole/last", *scoring).ok()
    truth = {row["image"]: row for row in read_csv(tables[1])}
    pairs = [
        [
            (float(truth[row["path"]][key]), float(row[key]))
            for row in read_csv(tmp_path / "p.csv")
            if truth[row["path"]][key]
        ]
        for key in columns
        if key != "red"  # which no validation image has
    ]
    metric, peer, unit = ("map", average_precision_score, 100) if task == "multilabel" else ("r2", r2_score, 1)
    expected = unit * np.mean([peer(*zip(*own, strict=True)) for own in pairs])
    assert json.loads((tmp_path / "s.json").read_text())[metric] == pytest.approx(expected, abs=1e-3)
    assert records(tmp_path / "whole", "val")[-1][metric] == pytest.approx(expected, abs=1e-3)

    run("pack", *data, "--output", tmp_path / "shards").ok()
    packed, plain = whole(*data[:3], tmp_path / "shards", *data[4:]), whole(*data)
    assert (len(packed), packed.unknown_cells) == (len(plain), plain.unknown_cells)
