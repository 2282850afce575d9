"""The cells of a written prediction."""

from collections.abc import Collection, Sequence

import numpy as np

# What a table of predictions may have beside a column for each output.
_OTHER_COLUMNS: tuple[str, ...] = (
    "path",
    "fold",
    "split",
    "label",
    "labels",
    "probability",
    "true_label",
    "true_labels",
    "correct",
)
_OTHER_COLUMNS += ("reason", "heat_map")


def column_names(names: Sequence[str], prefix: str, taken: Collection[str] = ()) -> list[str]:
    """Each output's own name, after `prefix` if another column may have it."""
    used = {*_OTHER_COLUMNS, *taken}
    columns = []
    for name in names:
        while name in used:
            name = f"{prefix} {name}"
        used.add(name)
        columns.append(name)
    return columns


def exactly(probabilities: np.ndarray) -> list[float]:
    """The shortest decimals that keep fp32 values apart. Rounding would make ties, which change a ranking's scores."""
    return [float(text) for text in probabilities.astype(np.float32).astype(str)]
