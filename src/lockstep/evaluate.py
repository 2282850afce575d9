"""`lockstep evaluate`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import EvaluateSettings
from lockstep.config.flags import parse_flags
from lockstep.console import log
from lockstep.delivery import write_json_output
from lockstep.errors import UsageError
from lockstep.outputs import check_ending, check_outputs
from lockstep.rows import row_writer

if TYPE_CHECKING:
    from lockstep.engine.protocol import Scored
    from lockstep.tasks.opening import Evaluation


def _review_unreadable(scored: "Scored", limit: float) -> None:
    from lockstep.engine.unreadable import require_few_unreadable

    for name, reason in dict(scored.faults).items():
        log.warning(f"Cannot read {name}: {reason.rstrip('.')}. It is not scored.")
    require_few_unreadable(scored.faults, skipped=scored.skipped, total=scored.samples + scored.skipped, limit=limit)


def _reported(split: str, evaluation: "Evaluation", scored: "Scored", *, with_details: bool) -> dict[str, Any]:
    """Prints a split's results, and returns them for --json."""
    from lockstep.engine.protocol import format_marks, format_scores

    scores = format_scores(scored.scores, evaluation.metrics)
    marks = format_marks(skipped=0, train_overlap=scored.train_overlap)
    log.info(f"{split}  {scores}  samples {scored.samples}  skipped {scored.skipped}{marks}")
    result: dict[str, Any] = {
        **scored.scores,
        "samples": scored.samples,
        "skipped": scored.skipped,
        "images_per_s": scored.samples / scored.seconds,
        "parameters": sum(parameter.numel() for parameter in evaluation.network.parameters()),
    }
    if scored.train_overlap:
        result["train_overlap"] = scored.train_overlap
    if with_details:
        result |= evaluation.details(scored.outputs)
        evaluation.print_details(result)
    flops = f"  {result['flops'] / 1e9:.3g} GFLOPs an image" if "flops" in result else ""
    log.info(f"{result['parameters']:,} parameters{flops}  {result['images_per_s']:,.0f} images/s, loading included")
    return result


def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    """The scores of the first split, and with several, those of each under "splits"."""
    from lockstep.engine.hardware.runtime import joined
    from lockstep.engine.inference import Inference
    from lockstep.tasks.opening import open_model

    with joined() as runtime, contextlib.ExitStack() as stack:
        runner = Inference(settings, runtime)
        evaluations = runner.prepare(lambda: open_model(settings, settings.model_code).evaluations(settings))
        has_several_splits = len(evaluations) > 1
        write = None
        if settings.predictions and runner.writes:
            write = stack.enter_context(row_writer(settings.predictions))
        results = {}
        for split, evaluation in evaluations.items():
            scored = runner.run(evaluation, split)
            _review_unreadable(scored, settings.max_unreadable)
            results[split] = _reported(split, evaluation, scored, with_details=runner.writes)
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
