"""The model card in a model folder."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from lockstep.engine.protocol import Metric, Validation
from lockstep.marks import explain_marks


def as_text(text: str) -> str:
    """Keeps a user's words from being read as Markdown or HTML."""
    line = html.escape(" ".join(text.split()), quote=False).encode("utf-8", "backslashreplace").decode()
    return re.sub(r"([\\`*_\[\]|~!])", r"\\\1", line)


def model_card(
    title: str,
    *,
    metadata: Mapping[str, Any],
    facts: Mapping[str, str],
    validation: Validation,
    metrics: Sequence[Metric],
    use: str,
) -> str:
    weights = "averaged (EMA)" if validation.weights == "ema" else "raw"
    rows = {**facts, "Weights": f"{weights}, after {validation.step:,} updates"}
    scores = validation.scores
    for name in (metric.name for metric in metrics if metric.name in scores and not metric.is_hidden):
        rows[f"Validation {name}"] = f"{scores[name]:.4g}"
        if f"{name}_low" in scores:
            rows[f"Validation {name}"] += f" (95% interval {scores[f'{name}_low']:.4g} to {scores[f'{name}_high']:.4g})"
    cautions = ["These scores come from the split that the run was watched on."]
    cautions += explain_marks({"marks": validation.marks})
    if validation.skipped:
        rows["Validation samples skipped"] = f"{validation.skipped:,}, as unreadable"
        cautions.append(f"They leave out {validation.skipped:,} unreadable samples, and cover {validation.samples:,}.")
    if validation.train_overlap:
        rows["Validation overlap with training"] = f"{validation.train_overlap:,} of {validation.samples:,} samples"
        cautions.append("**The model trained on validation images, so they do not show how it does on new ones.**")
    table = "\n".join(f"| {as_text(name)} | {as_text(value)} |" for name, value in rows.items())
    return (
        f"---\n{yaml.safe_dump(dict(metadata))}---\n\n# {as_text(title)}\n\nTrained with Lockstep.\n\n"
        f"| | |\n| --- | --- |\n{table}\n\n"
        f"{' '.join(cautions)}\n\n"
        f"## Use\n\n{use}\n"
    )
