"""`lockstep pick`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import InferenceSettings, PickSettings
from lockstep.config.outputs import check_ending, check_outputs, is_free_for
from lockstep.config.parsing import parse_flags
from lockstep.formats.delivery import Output, is_as_written, row_writer, write_output
from lockstep.support.console import log
from lockstep.support.errors import UsageError


def _fill_defaults(settings: PickSettings) -> PickSettings:
    if not (settings.data and settings.count and settings.output):
        raise UsageError("Give images, a number and a file: lockstep pick --data IMAGES --count 40 --output picks.csv.")
    if settings.checkpoint and (settings.model or settings.img_size):
        raise UsageError("--checkpoint gives the model and its size. Remove --model and --img-size.")
    output = Path(settings.output)
    if output.suffix.lower() != ".csv":
        raise UsageError(f"--output {output} must end in .csv.")
    check_ending(settings.html, "--html", (".html", ".htm"))
    if output.is_file() and output.stat().st_size and not is_as_written(output):
        raise UsageError(f"--output {output} may hold your labels, and would be overwritten. Give another file.")
    sheet = output.with_suffix(".html")
    if not settings.html and not is_free_for(sheet, Output.REPORT):
        raise UsageError(f"{sheet} exists, and Lockstep did not write it. Give another file as --html.")
    return dataclasses.replace(settings, html=settings.html or str(sheet))


def _command(argv: Sequence[str]) -> int:
    settings = _fill_defaults(PickSettings(**parse_flags(PickSettings, argv, "pick")))
    check_values(settings)
    check_outputs(settings)
    from lockstep.engine.hardware.runtime import join_processes
    from lockstep.engine.scoring import Inference
    from lockstep.reporting.page import template
    from lockstep.tasks.images.use.picking import pick_images

    with join_processes() as runtime:
        picks = pick_images(settings, Inference(InferenceSettings(), runtime, is_rough=True))
        if runtime.ranks.is_main:
            with row_writer(settings.output) as write:
                for pick in picks:
                    write({"image": pick["path"], "label": ""})
            page = template("picks.html.jinja").render(title=Path(str(settings.output)).name, picks=picks)
            write_output(Path(str(settings.html)), page)
    file = "add the rows to your earlier picks. Give those" if settings.checkpoint else "give the file"
    log.info(
        f"Wrote {len(picks):,} picks to {settings.output}, and their pictures to {settings.html}. Fill in the column "
        f"label, and {file} to `lockstep train --config probe` as --data, with all images as --unlabelled."
    )
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
