"""`lockstep pack`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import PackSettings
from lockstep.config.parsing import parse_flags
from lockstep.config.settings import DEFAULT_TASK
from lockstep.support import console
from lockstep.support.console import log
from lockstep.support.errors import UsageError
from lockstep.support.files import is_url, writing

if TYPE_CHECKING:
    from lockstep.data.samples import Samples


def _folder(output: str | None) -> Path:
    folder = Path(os.path.realpath(output or "/"))
    if not folder.name or is_url(output):
        raise UsageError("Give a new local folder for the shards as --output. To upload them, copy that folder.")
    return folder


def _splits(settings: PackSettings) -> dict[str, "Samples"]:
    from lockstep.config.settings import TRAIN_NAMES
    from lockstep.data.classes import training_classes
    from lockstep.data.samples import WHOLE
    from lockstep.data.sources.opening import open_source
    from lockstep.data.sources.splits import load_split, require_labels
    from lockstep.tasks.registry import load_objective

    assert settings.data
    kind = load_objective(settings.task or DEFAULT_TASK).label_kind
    source = open_source(settings.data, settings, kind.insist() if settings.task else kind)
    splits = {}
    for name in settings.split or source:
        samples = load_split(source, name, flag="--split", location=settings.data)
        if not len(samples) or not samples.lacks_label.all():  # a test split may have no labels at all
            samples = require_labels(samples)
            if kind.holds == "class" and name.lower() in (*TRAIN_NAMES, WHOLE):
                training_classes(samples, None, None, fewest=1)  # a shard's classes are past doubting
        splits["train" if name == WHOLE else name] = samples
    return splits


def _version(splits: dict[str, "Samples"]) -> dict[str, object]:
    """Changes with anything that would be packed."""

    def of_split(samples: "Samples") -> object:
        kept = (samples.groups, samples.folds, *samples.columns.values())
        columns = [(coded.spellings, coded.codes.tobytes()) for coded in kept if coded]
        return samples.fingerprint, samples.stamp, columns

    return {name: of_split(samples) for name, samples in splits.items()}


def _refuse_changes(before: dict[str, object], settings: PackSettings) -> None:
    log.disabled = True  # all that it has to say of the source has been said
    try:
        after = _version(_splits(settings))
    finally:
        log.disabled = False
    if after != before:
        raise UsageError(
            f"--data {settings.data} changed while it was packed, so nothing was written. Run the command again when "
            "nothing writes to it."
        )


def _command(argv: Sequence[str]) -> int:
    settings = PackSettings(**parse_flags(PackSettings, argv, "pack"))
    check_values(settings)
    if not settings.data:
        raise UsageError("There is nothing to pack. Give a source as --data.")
    folder = _folder(settings.output)
    from lockstep.data.audit import log_understanding
    from lockstep.data.sources.shards.packing import REMEDY, shards_folder, write_shards

    console.configure()
    with shards_folder(folder) as partial:
        splits = _splits(settings)
        log_understanding(splits)
        before = _version(splits)
        with writing(folder, REMEDY):
            write_shards(splits, partial, settings)
        _refuse_changes(before, settings)
    log.info(f"Wrote {settings.output}. Give it as --data.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
