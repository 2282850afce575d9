"""What `predict --like` writes, with no model."""

import csv

import numpy as np
import pytest

from lockstep.data.samples import FileStore, Samples
from lockstep.tasks.images.objectives.multi_label import MultiLabel
from lockstep.tasks.images.objectives.single_label import SingleLabel
from lockstep.tasks.images.use.submission import Submission


def submitted(folder, objective, example, outputs):
    """The labels of a submission whose sample has `example` in every row."""
    count = len(next(iter(outputs.values())))
    store = FileStore(str(folder), "test")
    rows = [["@id", "-label"]]
    for number in range(count):
        store.append(f"-{number}x.png")
        rows.append([f"-{number}x", example])
    with open(folder / "sample.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    sources = [Samples.unlabelled(store, count)]
    submission = Submission(str(folder / "sample.csv"), sources, objective, locations=["test"], as_probability=False)
    submission.add(0, outputs | {"indices": np.arange(count)})
    submission.write(folder / "said.csv")
    with open(folder / "said.csv", newline="") as file:
        written = list(csv.reader(file))
    assert written[0] == rows[0] and [row[0] for row in written] == [row[0] for row in rows]
    return [row[1] for row in written[1:]]


@pytest.mark.parametrize(
    ("example", "kept", "guarded"),
    [
        ("-ve", ["-ve", "+ve", "+/-", "-1.5"], ["=1+1", "+1+1", "-cmd|' /C calc'!A0", "@SUM(A1)", "=ve", "\tve"]),
        ("unsure", ["unsure", "-ve", "++"], ["@home"]),
        ("-ve (weak)", ["-ve (weak)", "+ve (weak)"], ["+SUM (A1)"]),
        ("@home", ["@home", "@work"], ["@SUM(A1)"]),
        ("=(a)", ["=(a)"], ["=(b)"]),
    ],
)
def test_a_label_is_spelled_as_in_the_sample_and_a_formula_stays_guarded(example, kept, guarded, tmp_path):
    names = kept + guarded
    labels = submitted(tmp_path, SingleLabel(names, names), example, {"classes": np.arange(len(names))[:, None]})
    assert labels == kept + [f"'{name}" for name in guarded]


def test_so_are_many_labels(tmp_path):
    names = ["+ve", "-ve", "=1+1"]
    objective = MultiLabel(names, names)
    objective.thresholds = np.full(3, 0.5)
    outputs = {"probabilities": np.array([[1, 1, 0], [0, 1, 1]])}
    assert submitted(tmp_path, objective, "-ve", outputs) == ["+ve -ve", "'-ve =1+1"]
