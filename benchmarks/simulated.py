"""Validations of a simulated model, whose true score is that of 100,000 groups. The images of a group err together."""

import numpy as np

from lockstep.engine.protocol import GROUP, Outputs
from lockstep.engine.uncertainty import interval
from lockstep.tasks.images.objectives.multi_label import MultiLabel
from lockstep.tasks.images.objectives.regression import Regression
from lockstep.tasks.images.objectives.single_label import SingleLabel

OBJECTIVES = (MultiLabel(list("abc"), list("abc")), Regression, SingleLabel(list("ab"), list("ab")))
METRICS = {metric.name: metric for objective in OBJECTIVES for metric in objective.metrics}
VALIDATIONS = 200


def simulate(name: str, generator: np.random.Generator, *, groups: int, size: int) -> Outputs:
    """`size` is that of a group, on average."""
    owners = np.repeat(np.arange(groups), 1 + generator.poisson(size - 1, groups))
    width = 3 if name == "map" else 1
    noise = 0.85 * generator.normal(size=(groups, width))[owners] + 0.53 * generator.normal(size=(len(owners), width))
    outputs = {"indices": np.arange(len(owners)), GROUP: owners}
    if name in ("mae", "r2"):
        truth = generator.normal(size=(groups, 1))[owners]
        return outputs | {"label": truth, "values": truth + noise / 1.5}
    truth = (generator.random((groups, width)) < 0.3)[owners].astype(int)
    logits = 2 * truth - 1 + noise
    if name == "map":
        return outputs | {"label": truth, "probabilities": 1 / (1 + np.exp(-logits))}
    said = (logits[:, 0] > 0).astype(int)
    return outputs | {"label": truth[:, 0], "prediction": said, "top1": 100.0 * (said == truth[:, 0])}


def coverage(name: str, *, groups: int, size: int, knows_groups: bool = True) -> float:
    """How often the interval holds the truth, in percent."""
    metric = METRICS[name]
    generator = np.random.default_rng(0)
    truth = metric.compute(simulate(name, generator, groups=100_000, size=size))
    covered = 0
    for _ in range(VALIDATIONS):
        outputs = simulate(name, generator, groups=groups, size=size)
        if not knows_groups:
            del outputs[GROUP]
        low, high = interval(metric, outputs, metric.compute(outputs)) or (0, 0)
        covered += low <= truth <= high
    return 100 * covered / VALIDATIONS
