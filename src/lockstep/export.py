"""`lockstep export`."""

from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.commands import ExportSettings, InferenceSettings
from lockstep.config.flags import parse_flags
from lockstep.errors import UsageError
from lockstep.rows import check_output


def _default_output(checkpoint: Path) -> Path:
    folder = checkpoint.resolve()
    if (folder.parent / "run.json").exists():
        return folder.with_name(
            f"{folder.name}.onnx"
        )  # not inside a run's best/ or last/, which a resume replaces whole
    return checkpoint / "model.onnx"


def _command(argv: Sequence[str]) -> int:
    settings = ExportSettings(**parse_flags(ExportSettings, argv, "export"))
    if settings.checkpoint is None:
        raise UsageError("Give the run or model folder to export as --checkpoint.")
    check_output(settings.output, "--output", suffixes=(".onnx",))
    from lockstep.tasks.opening import open_model

    model = open_model(InferenceSettings(checkpoint=settings.checkpoint), settings.model_code)
    output = Path(settings.output or _default_output(Path(settings.checkpoint)))
    difference = model.export(output)
    print(f"Wrote {output}. Under onnxruntime, its logits are within {difference:.1e} of PyTorch's.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
