"""`lockstep evaluate`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import EvaluateSettings
from lockstep.config.parsing import parse_flags
from lockstep.console import format_scores, log, print_table
from lockstep.files import write_json
from lockstep.rows import check_output, row_writer

_MOST_CLASSES_SHOWN = 20
_MOST_CLASSES_IN_MATRIX = 12


def _print_classes(result: dict[str, Any]) -> None:
    low, high = result["top1_interval"]
    log.info(
        f"top1 is within {low:.2f} to {high:.2f} at 95%  balanced accuracy {result['balanced_accuracy']:.2f}  "
        f"macro F1 {result['macro_f1']:.2f}  calibration error {result['calibration_error']:.2f}"
    )
    rows = classes = result["per_class"]
    if len(rows) > _MOST_CLASSES_SHOWN:
        rows = sorted((row for row in rows if row["samples"]), key=lambda row: row["f1"])[: _MOST_CLASSES_SHOWN // 2]
        log.info("The classes with the lowest F1 (--json has them all):")
    columns = ("class", "precision", "recall", "f1", "samples")
    print_table(columns, [[row[column] for column in columns] for row in rows])
    if len(classes) <= _MOST_CLASSES_IN_MATRIX:
        counts = {(true, predicted): count for true, predicted, count in result["confusion"]}
        matrix = [[a["class"], *(counts.get((a["index"], b["index"]), 0) for b in classes)] for a in classes]
        print_table(["true \\ predicted", *(row["class"][:10] for row in classes)], matrix)


def evaluate(s: EvaluateSettings) -> dict[str, Any]:
    """The scores of the first split, and with several, those of each under "splits"."""
    from lockstep.engine.hardware.runtime import joined
    from lockstep.engine.inference import count_flops, scoring_of
    from lockstep.tasks.images.task import ClassificationScorer
    from lockstep.tasks.saved import open_scorers

    results: dict[str, dict[str, Any]] = {}
    with joined() as runtime, contextlib.ExitStack() as stack:
        scorers = runtime.ranks.node_main_first(lambda: open_scorers(s))
        write = stack.enter_context(row_writer(s.predictions)) if s.predictions and runtime.ranks.is_main else None
        for split, scorer in scorers.items():
            with scoring_of(scorer, s, runtime) as scoring:
                scored = scoring.run(scorer.network, split)
            for name, reason in dict(scored.faults).items():
                log.warning(f"Cannot read {name}: {reason.rstrip('.')}. It is not scored.")
            log.info(f"{split}  {format_scores(scored.scores)}  samples {scored.samples}  skipped {scored.skipped}")
            result: dict[str, Any] = scored.scores | {"samples": scored.samples, "skipped": scored.skipped}
            result["images_per_s"] = scored.samples / scored.seconds
            result["parameters"] = sum(parameter.numel() for parameter in scorer.network.parameters())
            cost = f"{result['parameters']:,} parameters"
            if isinstance(scorer, ClassificationScorer) and runtime.ranks.is_main:
                result["flops"] = count_flops(scorer.network, scorer.model.preprocessing.channels, scorer.image_size)
                result |= scorer.details(scored.outputs)
                cost += f"  {result['flops'] / 1e9:.3g} GFLOPs an image"
                _print_classes(result)
            log.info(f"{cost}  {result['images_per_s']:,.0f} images/s, loading included")
            for row in scorer.rows(scored.outputs) if write else ():
                assert write
                write(row | ({"split": split} if len(scorers) > 1 else {}))
            results[split] = result
        summary = next(iter(results.values())) | ({"splits": results} if len(results) > 1 else {})
        if s.json and runtime.ranks.is_main:
            write_json(Path(s.json), summary)
    return summary


def _command(argv: Sequence[str]) -> int:
    s = EvaluateSettings(**parse_flags(EvaluateSettings, argv, "evaluate"))
    check_values(s)
    check_output(s.json, "--json", inputs=[s.data])
    check_output(s.predictions, "--predictions", (".csv", ".jsonl"), [s.data])
    evaluate(s)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
