"""`lockstep evaluate`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import EvaluateSettings
from lockstep.config.outputs import check_ending, check_outputs
from lockstep.config.parsing import parse_flags
from lockstep.formats.delivery import row_writer, write_json_output
from lockstep.formats.marks import explain_marks, format_marks
from lockstep.support.console import log, print_table
from lockstep.support.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

    from lockstep.engine.protocol import Metric, Outputs, Scored
    from lockstep.tasks.registry import Evaluation


_MOST_SLICES = 1000


def _review_unreadable(evaluation: "Evaluation", scored: "Scored", limit: float) -> None:
    from lockstep.engine.scoring import require_few_unreadable

    for name, reason in dict(scored.faults).items():
        log.warning(f"Cannot read {name}: {reason.rstrip('.')}. It is not scored.")
    require_few_unreadable(evaluation.val_data, scored.faults, skipped=scored.skipped, limit=limit)


def _slicing_cells(evaluation: "Evaluation", column: str) -> "np.ndarray":
    cells = evaluation.column(column)
    if (count := len(set(cells))) > _MOST_SLICES:
        raise UsageError(f"--by {column} has {count:,} values, and takes up to {_MOST_SLICES:,}. Name another column.")
    return cells


def _score_slices(evaluation: "Evaluation", outputs: "Outputs", column: str) -> dict[str, Any]:
    """Prints the scores of each value of the column, and returns them for --json."""
    from lockstep.data.labels import natural_order
    from lockstep.engine.protocol import select_logged_metrics
    from lockstep.engine.scoring import compute_scores
    from lockstep.engine.uncertainty import add_intervals, take_rows

    cells = _slicing_cells(evaluation, column)[outputs["indices"]]
    # A slice may well have one label alone, and so no value of some score.
    quiet = [dataclasses.replace(metric, is_minor=True) for metric in evaluation.metrics]
    slices: dict[str, Any] = {}
    for value in sorted(set(cells), key=natural_order):
        own = take_rows(outputs, cells == value)
        scores = add_intervals(compute_scores(quiet, own), quiet, own, baseline=evaluation.baseline(own))
        slices[value] = scores | {"samples": len(own["indices"])}
        if overlap := evaluation.train_overlap(own["indices"]):
            slices[value]["train_overlap"] = overlap

    def cell(metric: "Metric", scores: Mapping[str, float]) -> str:
        score, *ends = (scores.get(metric.name + ending) for ending in ("", "_low", "_high"))
        within = (
            " ({} to {})".format(*(metric.spell(end) for end in ends if end is not None)) if None not in ends else ""
        )
        return "none" if score is None else metric.spell(score) + within

    shown = [metric for metric in select_logged_metrics(evaluation.metrics) if metric.has_interval][:2]
    print_table(
        [column, "samples", *(f"{metric.name} (95% interval)" for metric in shown)],
        [
            [value or "(empty)", own["samples"], *(cell(metric, own) for metric in shown)]
            for value, own in slices.items()
        ],
    )
    return slices


def _report_split(split: str, evaluation: "Evaluation", scored: "Scored", settings: EvaluateSettings) -> dict[str, Any]:
    """Prints a split's results, and returns them for --json."""
    from lockstep.engine.protocol import format_scores
    from lockstep.engine.uncertainty import add_intervals, log_intervals

    outputs = scored.outputs
    scores = add_intervals(scored.scores, evaluation.metrics, outputs, baseline=evaluation.baseline(outputs))
    marks = format_marks(skipped=0, train_overlap=scored.train_overlap, marks=evaluation.marks)
    log.info(
        f"{split}  {format_scores(scored.scores, evaluation.metrics)}  samples {scored.samples}  "
        f"skipped {scored.skipped}{marks}"
    )
    log_intervals(scores, evaluation.metrics)
    for line in explain_marks({"marks": evaluation.marks}):
        log.info(f"  {line}")
    result: dict[str, Any] = {
        **scores,
        "samples": scored.samples,
        "skipped": scored.skipped,
        "images_per_s": scored.samples / scored.seconds,
        "parameters": sum(parameter.numel() for parameter in evaluation.network.parameters()),
    }
    if "top1_low" in scores:
        result["top1_interval"] = [scores["top1_low"], scores["top1_high"]]
    if scored.train_overlap:
        result["train_overlap"] = scored.train_overlap
    if evaluation.marks:
        result["marks"] = list(evaluation.marks)
    result |= evaluation.details(outputs)
    evaluation.print_details(result)
    if settings.by:
        result["by"] = {column: _score_slices(evaluation, outputs, column) for column in settings.by}
    flops = f"  {result['flops'] / 1e9:.3g} GFLOPs an image" if "flops" in result else ""
    log.info(f"{result['parameters']:,} parameters{flops}  {result['images_per_s']:,.0f} images/s, loading included")
    return result


def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    """The scores of the first split, and with several, those of each under "splits"."""
    from lockstep.engine.hardware.runtime import join_processes
    from lockstep.engine.scoring import Inference
    from lockstep.tasks.registry import open_model

    with join_processes() as runtime, contextlib.ExitStack() as stack:
        runner = Inference(settings, runtime)
        evaluations = runner.prepare(lambda: open_model(settings, settings.model_code).evaluations(settings))
        for evaluation, column in itertools.product(evaluations.values(), settings.by):
            _slicing_cells(evaluation, column)  # a wrong name must not cost the whole pass
        has_several_splits = len(evaluations) > 1
        write = None
        if settings.predictions and runner.writes:
            write = stack.enter_context(row_writer(settings.predictions))
        results = {}
        for split, evaluation in evaluations.items():
            scored = runner.run(evaluation, split)
            _review_unreadable(evaluation, scored, settings.max_unreadable)
            results[split] = _report_split(split, evaluation, scored, settings) if runner.writes else scored.scores
            if write:
                for row in evaluation.rows(scored.outputs):
                    write(row | {"split": split} if has_several_splits else row)
        summary = dict(next(iter(results.values())))
        if has_several_splits:
            summary["splits"] = results
        if settings.json and runner.writes:
            write_json_output(Path(settings.json), summary)
    return summary


def _command(argv: Sequence[str]) -> int:
    settings = EvaluateSettings(**parse_flags(EvaluateSettings, argv, "evaluate"))
    check_values(settings)
    check_ending(settings.predictions, "--predictions", (".csv", ".jsonl"))
    if settings.probabilities and not settings.predictions:
        raise UsageError("--probabilities adds columns to --predictions, which is missing. Give a file.")
    check_outputs(settings)
    evaluate(settings)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
