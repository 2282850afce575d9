"""Reads a run folder, finished or not."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.config.fields import settings_of
from lockstep.config.recipe import read_recipe
from lockstep.config.settings import DEFAULT_TASK, USUAL_SMOOTHING, TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.formats.marks import name_marks
from lockstep.formats.migrations import upgrade_identity
from lockstep.formats.ownership import FINDINGS, IDENTITY, METRICS, RUN_CONFIG
from lockstep.support.errors import UsageError
from lockstep.support.files import open_text, read_json, require_version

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

    def signed(self, value: float) -> float:
        return value if self.higher_is_better else -value

    def beside(self, scores: Mapping[str, float]) -> str:
        """Its interval and its baseline, as far as `scores` has them."""
        low, high, baseline = (scores.get(f"{self.name}_{ending}") for ending in ("low", "high", "baseline"))
        digits = ".1f" if self.unit == "%" else ".3g"
        words = [] if low is None else [f"95% interval {low:{digits}} to {high:{digits}}"]
        return ", ".join(words if baseline is None else [*words, f"baseline {baseline:{digits}}"])


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    records = []
    with open_text(folder / METRICS) as file:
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
    given: list[str]  # the settings that flags or a recipe gave

    @classmethod
    def read(cls, folder: Path, name: str) -> "RunRecord":
        if not (folder / METRICS).is_file():
            raise UsageError(f"{folder} is not a run folder: it has no metrics.jsonl. Give the --output of a run.")
        values = read_recipe(folder / RUN_CONFIG)
        settings = {key: " ".join(value) if isinstance(value, list) else value or "" for key, value in values.items()}
        settings.pop("holdout_parts", None)
        findings = _read_if_there(folder / FINDINGS)
        if findings:
            require_version(findings.get("format_version"), _FINDINGS_VERSION, folder / FINDINGS)
        task = settings.get("task") or DEFAULT_TASK
        kind = task_kind(task)
        identity = upgrade_identity(_read_if_there(folder / IDENTITY), task=task, settings=settings)
        scores = [Score(**described) for described in identity["metrics"]]
        watched_name = identity.get("metric", kind.metric)
        return cls(
            name=name,
            settings=settings,
            metrics=read_metrics(folder),
            findings=findings,
            scores=scores,
            watched=next((score for score in scores if score.name == watched_name), Score(watched_name, watched_name)),
            template=kind.template,
            given=identity["given"],
        )

    def series(self, split: str, name: str) -> tuple[list[int], list[float]]:
        records = [record for record in self.metrics if record["split"] == split and name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    def score(self, name: str) -> Score:
        return next((score for score in self.scores if score.name == name), Score(name, name, "%"))

    def score_in(self, validation: Mapping[str, Any]) -> float:
        """The watched one of a record: the better of the raw and the averaged weights'."""
        names = (self.watched.name, f"ema_{self.watched.name}")
        return max((validation[name] for name in names if name in validation), key=self.watched.signed)

    @property
    def _served(self) -> Mapping[str, Any]:
        """The validation of best/. Until the run has finished, that has the highest score."""
        if self.findings:
            return self.findings["best"]
        validations = [record for record in self.metrics if record["split"] == "val" and self.watched.name in record]
        best = max(validations, key=lambda record: self.watched.signed(self.score_in(record)), default=None)
        if best is None:
            return {"scores": {}}
        return best | {"scores": {self.watched.name: self.score_in(best)}, "marks": best.get("marks", "").split()}

    @property
    def served_scores(self) -> Mapping[str, float]:
        return self._served["scores"]

    @property
    def best_score(self) -> float | None:
        return self.served_scores.get(self.watched.name)

    @property
    def marks(self) -> str:
        """What must be said beside that score."""
        return "; ".join(name_marks(self._served))

    @property
    def changed_settings(self) -> dict[str, str]:
        """Those that were given and are no defaults, and those that the data turned from their usual values."""
        kind = task_kind(self.settings.get("task") or DEFAULT_TASK)
        usual = {"hflip": 0.5, "crop_mode": "center", "eval_metric": kind.metric, "loss": next(iter(kind.losses), None)}
        defaults = {name: setting.default for name, setting in settings_of(TrainSettings).items()}
        defaults |= {"smoothing": USUAL_SMOOTHING, **kind.defaults, **usual}

        def is_default(name: str, text: str) -> bool:
            default = defaults.get(name)
            return text.lower() == " ".join(map(str, default if isinstance(default, tuple) else [default])).lower()

        shown = {name: text for name, text in self.settings.items() if name in self.given or name in usual}
        return {name: text for name, text in shown.items() if text and not is_default(name, text)}

    @property
    def is_complete(self) -> bool:
        return bool(self.findings) and self.findings.get("is_complete", True)

    @property
    def steps(self) -> int:
        return max((record["step"] for record in self.metrics), default=0)
