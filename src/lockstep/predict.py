"""`lockstep predict`."""

from collections.abc import Sequence

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import PredictSettings
from lockstep.config.outputs import check_outputs
from lockstep.config.parsing import parse_flags
from lockstep.support.errors import UsageError


def _command(argv: Sequence[str]) -> int:
    settings = PredictSettings(**parse_flags(PredictSettings, argv, "predict"))
    check_values(settings)
    if not settings.sources:
        raise UsageError("There is nothing to label. Give images, folders or a data source after the flags.")
    check_outputs(settings)
    from lockstep.engine.hardware.runtime import join_processes
    from lockstep.engine.scoring import Inference
    from lockstep.tasks.registry import open_model

    with join_processes(log_to_stderr=True) as runtime:
        runner = Inference(settings, runtime)
        model = runner.prepare(lambda: open_model(settings, settings.model_code))
        model.predict(settings, runner)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
