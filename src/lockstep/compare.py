"""`lockstep compare`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import CompareSettings, EvaluateSettings
from lockstep.config.fields import settings_of
from lockstep.config.outputs import check_ending, check_outputs
from lockstep.config.parsing import parse_flags
from lockstep.formats.delivery import write_json_output, write_output
from lockstep.support.console import log, print_table
from lockstep.support.errors import UsageError

_MOST_ROWS_SHOWN = 12


def _print(result: dict[str, Any]) -> None:
    rows = [[row["name"], row["samples"], f"{row['a']:.3g}", f"{row['b']:.3g}"] for row in result["by_output"]]
    if len(rows) > _MOST_ROWS_SHOWN:
        log.info("Where the errors changed most (--json has them all):")
    print_table(["", "images", *(f"{side}'s {result['errors']}" for side in "AB")], rows[:_MOST_ROWS_SHOWN])
    for side in "ab":
        own = result[side]
        log.info(
            f"{side.upper()}: {own['model']}  {own['parameters']:,} parameters  {own['flops'] / 1e9:.3g} GFLOPs an "
            f"image  {own['images_per_s']:,.0f} images/s, loading included"
        )
    log.info("\n".join([*result["cautions"], result["sentence"]]))


def _command(argv: Sequence[str]) -> int:
    settings = CompareSettings(**parse_flags(CompareSettings, argv, "compare"))
    if len(settings.models) != 2 or not settings.data:
        raise UsageError("Give two runs or model folders, and labelled images: lockstep compare A B --data SOURCE.")
    check_values(settings)
    check_ending(settings.html, "--html", (".html", ".htm"))
    check_outputs(settings)
    from lockstep.engine.hardware.runtime import join_processes
    from lockstep.engine.scoring import Inference, require_few_unreadable
    from lockstep.reporting.page import template
    from lockstep.tasks.images.use.comparison import Comparison, open_evaluations

    shared = {name: value for name, value in vars(settings).items() if name in settings_of(EvaluateSettings)}
    shared["split"] = (settings.split,) if settings.split else ()
    scoring = EvaluateSettings(**shared)
    with join_processes() as runtime:
        runner = Inference(scoring, runtime)
        each = [dataclasses.replace(scoring, checkpoint=model) for model in settings.models]
        evaluations = runner.prepare(lambda: open_evaluations(each))
        comparison = Comparison(evaluations, settings)
        scored = [runner.run(evaluation, side) for evaluation, side in zip(evaluations, "AB", strict=True)]
        for evaluation, own in zip(evaluations, scored, strict=True):
            require_few_unreadable(evaluation.val_data, own.faults, skipped=own.skipped, limit=settings.max_unreadable)
        if runner.writes:
            result, pictures = comparison.conclude(scored)
            _print(result)
            if settings.json:
                write_json_output(Path(settings.json), result)
            if settings.html:
                page = template("comparison.html.jinja").render(title="Comparison", result=result, pictures=pictures)
                write_output(Path(settings.html), page)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
