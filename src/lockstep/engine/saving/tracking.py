"""W&B and TensorBoard, through Accelerate's trackers. One that fails warns once, and training goes on."""

import base64
import configparser
import contextlib
import dataclasses
import io
import json
import os
import shlex
import threading
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import TensorBoardTracker, WandBTracker
from PIL import Image
from torch import nn

from lockstep.config.settings import TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.engine.protocol import Validation
from lockstep.formats.ownership import METRICS, MODEL_CONFIG, json_object, read_if_file
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief
from lockstep.support.files import read_json

_ALIASES = {"run": "online", "dryrun": "offline"}
_LOCAL_MODES = ("offline", "disabled")

_ABOUT_A_MODEL = ("task", "architecture", "scores", "samples", "marks", "label_names", "epoch", "weights")
_MOST_CONFUSION_CELLS = 10_000
_CLOSING_TIME_S = 120.0
_HURRIED_CLOSING_TIME_S = 3.0  # after a stop or a failure


def _read_wandb_mode() -> str:
    import wandb

    settings = wandb.setup().settings
    # wandb reads the environment once a process, and a caller may change it between two fits.
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    # `wandb offline` writes under $WANDB_DIR, but wandb reads its files before it looks at that variable.
    workspace = configparser.ConfigParser()
    workspace.read(settings.settings_workspace)
    written = workspace.get("default", "mode", fallback="")
    return written if written in _LOCAL_MODES else settings.mode


def wandb_mode() -> str:
    """A `mode` for `wandb.init`, under which it never prompts."""
    import wandb

    asked = _read_wandb_mode()
    mode = _ALIASES.get(asked, asked)
    if mode in _LOCAL_MODES:
        return mode
    # Online with no login, wandb would wait at a prompt for ever.
    return mode if wandb.login(prompt=False, verify=False) else "offline"


def _name_for_trackers(record: Mapping[str, Any]) -> dict[str, Any]:
    split = record["split"]
    values = {f"{split}/{name}": value for name, value in record.items() if name not in ("split", "step", "epoch")}
    return values | {"epoch": record["epoch"]}


def _select_settings(settings: TrainSettings) -> dict[str, Any]:
    kind = task_kind(settings.task_name)
    return {name: value for name, value in vars(settings).items() if kind.takes(name) and name != "holdout_parts"}


def _number_or_text(value: object) -> int | float | str:
    if isinstance(value, int | float | str):
        return value
    return str(value)


class _Wandb:
    def __init__(self, settings: TrainSettings, folder: Path, run_id: str, step: int, job_type: str = "train") -> None:
        import wandb

        self._wandb = wandb
        mode = wandb_mode()
        if mode == "disabled":
            raise UsageError("W&B is disabled. To use it, run `wandb enabled` and unset WANDB_MODE")
        agents_id = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
        self._tracker = WandBTracker(
            settings.wandb_project,
            id=agents_id or run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=str(folder),
            entity=settings.wandb_entity,
            name=settings.wandb_name or folder.resolve().name,
            tags=list(settings.wandb_tags) or None,
            group=settings.wandb_group,
            job_type=job_type,
            notes=settings.note,
            settings=wandb.Settings(silent=True, console="off"),
        )
        self._tracker.start()
        self._tracker.store_init_configuration(_select_settings(settings))
        # W&B drops a `step=` lower than the last, which a resume can bring, so the step is a field.
        self._tracker.run.define_metric("*", step_metric="step")
        self._receipt = folder / "wandb" / "sent-through-step"
        self._step = step
        if (folder / METRICS).exists():
            self._catch_up(folder, online=mode == "online")
        if mode == "offline":
            log.info(
                f"W&B logs offline. To upload: wandb login && wandb sync {shlex.quote(str(folder))}/wandb/offline-run-*"
            )
        elif mode == "online":
            log.info(f"W&B: {self._tracker.run.url}")

    def _last_sent_step(self, online: bool) -> int:
        if online:
            return self._tracker.run.summary.get("step", 0)
        if not self._receipt.exists():
            return 0
        return int(self._receipt.read_text() or 0)

    def _catch_up(self, folder: Path, online: bool) -> None:
        """Launchers signal W&B's service too, which then drops what it had not written. That is sent again."""
        sent = self._last_sent_step(online)
        for record in map(json.loads, (folder / METRICS).read_text().splitlines()):
            if record["step"] > sent:
                self.scalars(_name_for_trackers(record), record["step"])

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        self._step = step
        self._tracker.log({**values, "step": step})

    def summarize(self, scores: Mapping[str, Any], step: int) -> None:
        self.scalars(scores, step)  # which W&B's sweep agent reads
        self._tracker.run.summary.update(dict(scores))

    def pictures(self, pictures: Mapping[str, np.ndarray], step: int) -> None:
        self.scalars({name: self._wandb.Image(Image.fromarray(picture)) for name, picture in pictures.items()}, step)

    def histograms(self, values: Mapping[str, np.ndarray], step: int) -> None:
        self.scalars({name: self._wandb.Histogram(numbers) for name, numbers in values.items()}, step)

    def _confusion_plot(self, findings: Mapping[str, Any]) -> Any:
        names = findings["classes"]
        largest_first = sorted(findings["confusion"], key=lambda cell: -cell[2])
        cells = largest_first[:_MOST_CONFUSION_CELLS]
        rows = [[names[true], names[predicted], count] for true, predicted, count in cells]
        columns = ["Actual", "Predicted", "nPredictions"]
        table = self._wandb.Table(columns=columns, data=rows)
        return self._wandb.plot_table("wandb/confusion_matrix/v1", table, {column: column for column in columns})

    def _mistakes_table(self, mistakes: list[dict[str, Any]]) -> Any:
        rows = []
        for mistake in mistakes:
            pictures = {
                name: self._wandb.Image(Image.open(io.BytesIO(base64.b64decode(mistake[name]))))
                for name in ("image", "heat_map")
                if name in mistake
            }
            rows.append([(mistake | pictures).get(name) for name in mistakes[0]])
        return self._wandb.Table(columns=list(mistakes[0]), data=rows)

    def results(self, findings: Mapping[str, Any], model: Path | None, step: int) -> None:
        tables = {}
        if "confusion" in findings:
            tables["val/confusion"] = self._confusion_plot(findings)
        for key in ("per_label", "per_target"):
            if rows := findings.get(key):
                tables[f"val/{key}"] = self._wandb.Table(
                    columns=list(rows[0]), data=[list(row.values()) for row in rows]
                )
        if mistakes := findings.get("mistakes"):
            tables["val/mistakes"] = self._mistakes_table(mistakes)
        self.scalars(tables, step)
        if model:
            self._log_model(model)

    def _log_model(self, folder: Path) -> None:
        config = read_json(folder / MODEL_CONFIG)
        facts = {key: config[key] for key in _ABOUT_A_MODEL if key in config}
        artifact = self._wandb.Artifact(f"model-{self._tracker.run.id}", type="model", metadata=facts)
        artifact.add_dir(str(folder))
        self._tracker.run.log_artifact(artifact, aliases=["latest", "best", f"epoch-{config['epoch']}"])

    def close(self, exit_code: int) -> None:
        try:
            self._tracker.run.finish(exit_code=exit_code)
        except Exception:
            with contextlib.suppress(Exception):
                self._wandb.teardown()  # or it would try at exit, and print a traceback
            if not exit_code:
                raise
        else:
            self._receipt.write_text(str(self._step))


class _TensorBoard:
    def __init__(self, settings: TrainSettings, folder: Path, run_id: str, step: int) -> None:
        # purge_step hides what a killed launch logged past its last checkpoint.
        self._tracker = TensorBoardTracker("tensorboard", folder, purge_step=step + 1 if step else None)
        self._tracker.start()
        plain = {name: _number_or_text(value) for name, value in _select_settings(settings).items()}
        self._tracker.store_init_configuration(plain)

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        self._tracker.log(dict(values), step=step)

    summarize = scalars

    def pictures(self, pictures: Mapping[str, np.ndarray], step: int) -> None:
        self._tracker.log_images({name: picture[None] for name, picture in pictures.items()}, step, dataformats="NHWC")

    def histograms(self, values: Mapping[str, np.ndarray], step: int) -> None:
        for name, numbers in values.items():
            self._tracker.writer.add_histogram(name, numbers, step)

    def results(self, findings: Mapping[str, Any], model: Path | None, step: int) -> None:
        """TensorBoard has no tables or artifacts; report.html shows the findings."""

    def close(self, exit_code: int) -> None:
        self._tracker.finish()


class Trackers:
    def __init__(self) -> None:
        self._open: dict[str, _Wandb | _TensorBoard] = {}
        self._failed: dict[str, _Wandb | _TensorBoard] = {}

    def start(self, settings: TrainSettings, folder: Path, run_id: str, step: int) -> None:
        for name in dict.fromkeys(settings.log_with):
            tracker_type = _Wandb if name == "wandb" else _TensorBoard
            try:
                self._open[name] = tracker_type(settings, folder, run_id=run_id, step=step)
            except Exception as error:
                log.warning(f"The tracker {name} did not start: {brief(error)}. Training goes on without it.")

    def __bool__(self) -> bool:
        return bool(self._open)

    def _each(self, action: Callable[[_Wandb | _TensorBoard], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                log.warning(f"The tracker {name} failed: {brief(error)}. Training goes on without it.")
                self._failed[name] = self._open.pop(name)

    def record(self, record: Mapping[str, Any]) -> None:
        self._each(lambda tracker: tracker.scalars(_name_for_trackers(record), record["step"]))

    def pictures(self, pictures: Mapping[str, np.ndarray], step: int) -> None:
        self._each(lambda tracker: tracker.pictures(pictures, step))

    def histograms(self, network: nn.Module, step: int) -> None:
        values = {
            f"parameters/{name}": parameter.detach().float().cpu().numpy().ravel()
            for name, parameter in network.named_parameters()
        }
        self._each(lambda tracker: tracker.histograms(values, step))

    def results(self, served: Validation, findings: Mapping[str, Any], model: Path | None, step: int) -> None:
        scores = {f"best/{name}": score for name, score in served.scores.items()} | {"best/epoch": served.epoch}
        self._each(lambda tracker: tracker.summarize(scores, step))
        self._each(lambda tracker: tracker.results(findings, model, step))

    def close(self, exit_code: int) -> None:
        """Waits a limited time: a launcher's signal also ends W&B's service, which `finish` would then wait for."""

        def finish() -> None:
            self._each(lambda tracker: tracker.close(exit_code))
            for tracker in self._failed.values():
                with contextlib.suppress(Exception):
                    tracker.close(exit_code)

        closing = threading.Thread(target=finish, daemon=True)
        closing.start()
        closing.join(_CLOSING_TIME_S if exit_code == 0 else _HURRIED_CLOSING_TIME_S)
        if closing.is_alive():
            log.warning("A tracker did not finish in time. What it has not sent is in the run folder.")


def name_group(given: Mapping[str, Any], folder: Path, member: Path) -> dict[str, str]:
    """The settings that put the run `member`, a fold or a trial, into the W&B group of `folder`."""
    if "wandb" not in given.get("log_with", ()):
        return {}
    name = (given.get("wandb_name") or folder.resolve().name).removesuffix(f"-{member.name}")
    return {"wandb_name": f"{name}-{member.name}", "wandb_group": given.get("wandb_group") or name}


def send_pooled(
    settings: TrainSettings, folder: Path, scores: Mapping[str, float], findings: Mapping[str, Any]
) -> None:
    """As one more run of the group of `folder`, whose scores go in the same columns as each member's."""
    if not (names := name_group(vars(settings), folder, Path("pooled"))):
        return
    receipt = folder / "wandb" / "pooled.json"
    sent = json_object(read_if_file(receipt))
    if sent.get("scores") == scores:
        return
    try:
        run_id = sent.get("id") or uuid.uuid4().hex[:8]
        tracker = _Wandb(dataclasses.replace(settings, **names), folder, run_id, step=0, job_type="pooled")  # type: ignore[arg-type]
        tracker.summarize({f"best/{name}": score for name, score in scores.items()}, step=0)
        tracker.results(findings, None, step=0)
        tracker.close(0)
        receipt.write_text(json.dumps({"id": run_id, "scores": scores}))
    except Exception as error:
        log.warning(f"The pooled result did not reach W&B: {brief(error)}. It is in {folder}.")
