"""Reads a run folder, finished or not."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.config.recipe import read_recipe
from lockstep.config.settings import DEFAULT_TASK
from lockstep.config.task_kinds import task_kind
from lockstep.errors import UsageError
from lockstep.files import open_text, read_json, require_version

_FINDINGS_VERSION = 1


@dataclass(frozen=True)
class Score:
    """A metric, as run.json describes it."""

    name: str
    title: str
    unit: str = ""
    higher_is_better: bool = True
    has_curve: bool = True

    def shown(self, value: float) -> str:
        return f"{value:.2f}%" if self.unit == "%" else f"{value:.4g} {self.unit}".rstrip()


# For runs of the first release, whose run.json describes no metric.
_FIRST_SCORES = [Score("top1", "Top-1", "%"), Score("acc_iou50", "Accuracy at IoU 0.5", "%")]


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    records = []
    with open_text(folder / "metrics.jsonl") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a kill can cut the last line short
                records.append(json.loads(line))
    return records


def _read_if_there(path: Path) -> dict[str, Any]:
    found = read_json(path) if path.is_file() else {}
    if not isinstance(found, dict):
        raise UsageError(f"{path} is not a file that Lockstep wrote. Move it, or give another run.")
    return found


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    name: str
    settings: dict[str, str]
    metrics: list[dict[str, Any]]
    findings: dict[str, Any]  # empty until the run has finished, or a callback has stopped it
    scores: list[Score]
    watched: Score  # the one that best/ follows
    template: str  # of its task

    @classmethod
    def read(cls, folder: Path, name: str) -> "RunRecord":
        if not (folder / "metrics.jsonl").is_file():
            raise UsageError(f"{folder} is not a run folder: it has no metrics.jsonl. Give the --output of a run.")
        values = read_recipe(folder / "config.yaml")
        settings = {key: " ".join(value) if isinstance(value, list) else value or "" for key, value in values.items()}
        findings = _read_if_there(folder / "findings.json")
        if findings:
            require_version(findings.get("format_version"), _FINDINGS_VERSION, folder / "findings.json")
        kind = task_kind(settings.get("task") or DEFAULT_TASK)
        identity = _read_if_there(folder / "run.json")
        scores = [Score(**described) for described in identity.get("metrics", [])]
        scores = scores or [score for score in _FIRST_SCORES if score.name == kind.metric]
        watched_name = identity.get("metric", kind.metric)
        return cls(
            name=name,
            settings=settings,
            metrics=read_metrics(folder),
            findings=findings,
            scores=scores,
            watched=next((score for score in scores if score.name == watched_name), Score(watched_name, watched_name)),
            template=kind.template,
        )

    def series(self, split: str, name: str) -> tuple[list[int], list[float]]:
        records = [record for record in self.metrics if record["split"] == split and name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    @property
    def best_score(self) -> float | None:
        _, raw = self.series("val", self.watched.name)
        _, averaged = self.series("val", f"ema_{self.watched.name}")
        best = max if self.watched.higher_is_better else min
        return best(raw + averaged, default=None)

    @property
    def marks(self) -> str:
        """What must be said beside the best score: the samples that it leaves out, and those that were trained on."""
        records = [record for record in self.metrics if record["split"] == "val"]
        names = (self.watched.name, f"ema_{self.watched.name}")
        score = self.best_score
        best = next((record for record in records if score in map(record.get, names)), {})
        marks = []
        if best.get("train_overlap"):
            marks.append(f"{best['train_overlap']:,} of {best['samples']:,} validation samples overlap training")
        if best.get("skipped"):
            marks.append(f"{best['skipped']:,} unreadable, skipped")
        return "; ".join(marks)

    @property
    def is_complete(self) -> bool:
        return bool(self.findings) and self.findings.get("is_complete", True)

    @property
    def steps(self) -> int:
        return max((record["step"] for record in self.metrics), default=0)
