"""`lockstep embed`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import FEATURE_MODEL, EmbedSettings
from lockstep.config.outputs import check_outputs
from lockstep.config.parsing import parse_flags
from lockstep.support.errors import UsageError, require_extra


def _fill_defaults(settings: EmbedSettings) -> EmbedSettings:
    if not settings.sources:
        raise UsageError("There is nothing to embed. Give images, folders or a data source after the flags.")
    output = Path(settings.output or "")
    if output.suffix.lower() not in (".npy", ".parquet"):
        raise UsageError("Give the file to write as --output, ending in .npy or .parquet.")
    if output.suffix.lower() == ".parquet":
        require_extra("Writing Parquet", "datasets", "pyarrow")
    else:
        settings = dataclasses.replace(settings, paths_file=str(output.with_suffix(".paths.txt")))
    if settings.checkpoint is None:
        settings = dataclasses.replace(settings, model=settings.model or FEATURE_MODEL, pretrained=True)
    return settings


def _command(argv: Sequence[str]) -> int:
    settings = _fill_defaults(EmbedSettings(**parse_flags(EmbedSettings, argv, "embed")))
    check_values(settings)
    check_outputs(settings)
    from lockstep.engine.hardware.runtime import join_processes
    from lockstep.engine.scoring import Inference
    from lockstep.tasks.registry import open_model

    with join_processes(log_to_stderr=True) as runtime:
        runner = Inference(settings, runtime)
        runner.prepare(lambda: open_model(settings, settings.model_code)).embed(settings, runner)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
