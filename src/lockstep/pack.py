"""`lockstep pack`."""

import os
from collections.abc import Sequence
from pathlib import Path

from lockstep import console
from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import PackSettings
from lockstep.config.flags import parse_flags
from lockstep.config.settings import DEFAULT_TASK
from lockstep.console import log
from lockstep.errors import UsageError
from lockstep.files import atomic_folder, writing


def _free_folder(output: str | None) -> Path:
    if not output or "://" in output:
        raise UsageError("Give a new local folder for the shards as --output. To upload them, copy that folder.")
    folder = Path(os.path.realpath(output))
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"--output {output} exists, and is not an empty folder. Give another, or remove it.")
    return folder


def _command(argv: Sequence[str]) -> int:
    settings = PackSettings(**parse_flags(PackSettings, argv, "pack"))
    check_values(settings)
    if not settings.data:
        raise UsageError("There is nothing to pack. Give a source as --data.")
    folder = _free_folder(settings.output)
    from lockstep.data.samples import WHOLE
    from lockstep.data.sources.opening import open_source
    from lockstep.data.sources.shards.packing import write_shards
    from lockstep.data.sources.splits import named_split, require_labels
    from lockstep.data.understanding import log_understanding
    from lockstep.tasks.opening import objective_of

    console.configure()
    kind = objective_of(settings.task or DEFAULT_TASK).label_kind
    source = open_source(settings.data, settings, kind.insisted() if settings.task else kind)
    splits = {}
    for name in settings.split or source:
        samples = named_split(source, name, flag="--split", location=settings.data)
        if not len(samples) or not samples.lacks_label.all():  # a test split may have no labels at all
            require_labels(samples)
        splits["train" if name == WHOLE else name] = samples
    log_understanding(splits)
    with writing(folder, "Make room, or give another --output."), atomic_folder(folder) as partial:
        write_shards(splits, partial, settings)
    log.info(f"Wrote {settings.output}. Give it as --data.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
