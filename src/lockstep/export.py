"""`lockstep export`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import ExportSettings, InferenceSettings
from lockstep.config.outputs import check_ending, check_outputs, default_output
from lockstep.config.parsing import parse_flags
from lockstep.formats.delivery import Output
from lockstep.formats.ownership import IDENTITY
from lockstep.support import console
from lockstep.support.errors import UsageError


def _default_file(checkpoint: Path) -> Path:
    folder = checkpoint.resolve()
    if (folder.parent / IDENTITY).exists():  # inside best/ or last/, it would outlive the weights that it was made of
        return folder.with_name(f"{folder.name}.onnx")
    return checkpoint / "model.onnx"


def _command(argv: Sequence[str]) -> int:
    settings = ExportSettings(**parse_flags(ExportSettings, argv, "export"))
    if settings.checkpoint is None:
        raise UsageError("Give the run or model folder to export as --checkpoint.")
    if settings.more_checkpoints and not settings.output:
        raise UsageError("An ensemble has no folder of its own. Give the file to write as --output.")
    if (settings.data or settings.val_data) and not settings.int8:
        raise UsageError("Only --int8 reads images. Give it, or remove --data and --val-data.")
    check_values(settings)
    check_ending(settings.output, "--output", (".onnx",))
    check_outputs(settings)
    from lockstep.tasks.registry import open_model

    console.configure()
    chosen = InferenceSettings(
        checkpoint=settings.checkpoint, more_checkpoints=settings.more_checkpoints, calibrated=settings.calibrated
    )
    model = open_model(chosen, settings.model_code)
    output = settings.output
    if output is None and not Path(settings.checkpoint).exists():
        raise UsageError("A downloaded model has no folder of its own. Give the file to write as --output.")
    if output is None:  # only now is --checkpoint known to be a folder
        output = default_output(_default_file(Path(settings.checkpoint)), Output.ONNX)
        check_outputs(dataclasses.replace(settings, output=output))
    verdict = model.export(dataclasses.replace(settings, output=output))
    print(f"Wrote {output}. {verdict}")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
