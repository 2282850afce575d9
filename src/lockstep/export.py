"""`lockstep export`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.commands import ExportSettings, InferenceSettings
from lockstep.config.flags import parse_flags
from lockstep.errors import UsageError
from lockstep.outputs import check_ending, check_outputs, default_output
from lockstep.ownership import IDENTITY
from lockstep.recognition import Output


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
    check_ending(settings.output, "--output", (".onnx",))
    check_outputs(settings)
    from lockstep.tasks.opening import open_model

    model = open_model(
        InferenceSettings(checkpoint=settings.checkpoint, more_checkpoints=settings.more_checkpoints),
        settings.model_code,
    )
    output = settings.output
    if output is None:  # only now is --checkpoint known to be a folder
        output = default_output(_default_file(Path(settings.checkpoint)), Output.ONNX)
        check_outputs(dataclasses.replace(settings, output=output))
    difference = model.export(Path(output))
    print(f"Wrote {output}. Under onnxruntime, its {model.output_name} are within {difference:.1e} of PyTorch's.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
