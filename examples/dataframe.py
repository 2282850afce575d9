"""Trains on a pandas DataFrame of paths and labels, and adds a scikit-learn metric.

python examples/dataframe.py
"""

from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import f1_score

import lockstep


def macro_f1(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    return f1_score(targets, outputs.argmax(1), average="macro")


paths = sorted(Path("photos").glob("*/*/*"))
frame = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
is_val = pd.Series([path.parts[-3] == "val" for path in paths])

run = lockstep.fit(model="resnet18", data=frame[~is_val], val_data=frame[is_val], metrics={"f1": macro_f1}, epochs=10)
print(f"best F1 {run.best['f1']:.3f}")

validation = frame[is_val]
predictions = lockstep.load(run).predict(validation["path"])
print(validation.assign(said=[prediction.label for prediction in predictions]).head())
