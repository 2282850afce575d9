"""`lockstep from-timm`."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from lockstep.cli import run_command
from lockstep.config.checks import check_training, check_values
from lockstep.config.commands import FromTimmSettings
from lockstep.config.fields import flag
from lockstep.config.outputs import check_outputs
from lockstep.config.parsing import parse_flags, parse_mapping
from lockstep.config.recipe import format_recipe
from lockstep.config.settings import TrainSettings
from lockstep.formats.delivery import is_as_written, write_output
from lockstep.support import console
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.workflows.timm_conversion import convert
from lockstep.workflows.timm_flags import Fate, read_command

_DEFAULT_OUTPUT = "recipe.yaml"


def _own_settings(argv: Sequence[str]) -> FromTimmSettings:
    try:
        settings = FromTimmSettings(**parse_flags(FromTimmSettings, argv, "from-timm"))
    except UsageError as error:
        raise UsageError(f"{error} timm's own flags go after a lone --.") from None
    check_values(settings)
    if len(settings.files) > 1:
        raise UsageError(f"Give one args.yaml, and not {some(settings.files)}. timm's own flags go after a lone --.")
    default = Path(_DEFAULT_OUTPUT)
    if settings.output is None and default.exists() and not is_as_written(default):
        raise UsageError(f"{default} exists, and is not as Lockstep wrote it. Move it, or give another --output.")
    settings = dataclasses.replace(settings, output=settings.output or _DEFAULT_OUTPUT)
    check_outputs(settings)
    return settings


def _command(argv: Sequence[str]) -> int:
    end = argv.index("--") if "--" in argv else len(argv)
    settings = _own_settings(argv[:end])
    words = argv[end + 1 :]
    if not words and not settings.files:
        raise UsageError("There is nothing to convert. Give timm's args.yaml, or its flags after a lone --.")
    command = read_command(words, settings.files[0] if settings.files else None)
    if command.file:
        check_outputs(dataclasses.replace(settings, files=(command.file,)))
    console.configure()
    processes = settings.processes or command.processes
    if processes is None:
        log.info("Assumed 1 process. If timm ran on several, give --processes: its -b and its rate go by their number.")
    ledger = convert(command, processes or 1)
    for line in ledger.lines():
        log.info(line)
    if (unsupported := ledger.named(Fate.UNSUPPORTED)) and not settings.allow_partial:
        raise UsageError(
            f"The recipe would not train as timm does, for lack of {some(list(map(flag, unsupported)), 20)}. Remove "
            "them, or give --allow-partial to write it without them."
        )
    values = parse_mapping(TrainSettings, ledger.recipe, "timm's flags")
    check_training(TrainSettings(**values))
    output = str(settings.output)
    write_output(Path(output), format_recipe(values))
    launcher = f"accelerate launch --num_processes {processes}" if (processes or 1) > 1 else "accelerate launch"
    data = "" if "data" in values else " --data DATA"
    log.info(f"Wrote {output}. Train with: {launcher} -m lockstep.train --config {shlex.quote(output)}{data}")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
