"""`lockstep export`."""

from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.commands import ExportSettings, InferenceSettings
from lockstep.config.parsing import parse_flags
from lockstep.errors import UsageError
from lockstep.rows import check_output


def _command(argv: Sequence[str]) -> int:
    s = ExportSettings(**parse_flags(ExportSettings, argv, "export"))
    if s.checkpoint is None:
        raise UsageError("Give the run or model folder to export as --checkpoint.")
    check_output(s.output, "--output", (".onnx",))
    from lockstep.tasks.images.onnx_export import export_onnx
    from lockstep.tasks.images.task import ClassifierModel
    from lockstep.tasks.saved import open_model

    model = open_model(InferenceSettings(checkpoint=s.checkpoint), s.model_code)
    if not isinstance(model, ClassifierModel):
        raise UsageError(f"{s.checkpoint} holds a grounding model, and only classifiers export. Use lockstep predict.")
    folder = Path(s.checkpoint)
    # Not inside a run's best/ or last/, which a resume replaces whole.
    is_inside_run = (folder.resolve().parent / "run.json").exists()
    default = folder.resolve().with_name(f"{folder.resolve().name}.onnx") if is_inside_run else folder / "model.onnx"
    output = Path(s.output or default)
    difference = export_onnx(model, output)
    print(f"Wrote {output}. Under onnxruntime, its logits are within {difference:.1e} of PyTorch's.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
