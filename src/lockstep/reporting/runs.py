"""Reads a run folder, finished or not."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.config.recipe import read_recipe
from lockstep.errors import UsageError
from lockstep.files import open_text, read_json, require_version

_FINDINGS_VERSION = 1


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    records = []
    with open_text(folder / "metrics.jsonl") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a kill can cut the last line short
                records.append(json.loads(line))
    return records


@dataclass
class RunRecord:
    name: str
    settings: dict[str, str]
    metrics: list[dict[str, Any]]
    findings: dict[str, Any]  # empty until the run has finished

    @classmethod
    def read(cls, folder: Path, name: str) -> "RunRecord":
        if not (folder / "metrics.jsonl").is_file():
            raise UsageError(f"{folder} is not a run folder: it has no metrics.jsonl. Give the --output of a run.")
        values = read_recipe(folder / "config.yaml")
        settings = {key: " ".join(value) if isinstance(value, list) else value or "" for key, value in values.items()}
        findings = read_json(folder / "findings.json") if (folder / "findings.json").is_file() else {}
        if findings:
            require_version(findings.get("format_version"), _FINDINGS_VERSION, folder / "findings.json")
        return cls(name, settings, read_metrics(folder), findings)

    def series(self, split: str, name: str) -> tuple[list[int], list[float]]:
        records = [record for record in self.metrics if record["split"] == split and name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    @property
    def metric(self) -> str:
        return "acc_iou50" if self.settings.get("task") == "grounding" else "top1"

    @property
    def best_score(self) -> float | None:
        return max(self.series("val", self.metric)[1] + self.series("val", f"ema_{self.metric}")[1], default=None)

    @property
    def steps(self) -> int:
        return max((record["step"] for record in self.metrics), default=0)
