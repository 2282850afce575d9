"""`lockstep check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep import console
from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import CheckSettings
from lockstep.config.flags import parse_flags
from lockstep.console import log, print_table
from lockstep.errors import UsageError
from lockstep.files import write_json
from lockstep.rows import check_output

_MOST_SHOWN = 30


def _print_counts(findings: dict[str, Any]) -> None:
    counts = findings["counts"]
    names = list(dict.fromkeys(name for per_class in counts.values() for name in per_class))
    rows = [[name, *(per_class.get(name, 0) for per_class in counts.values())] for name in names]
    if len(rows) > _MOST_SHOWN:
        log.info(f"The {_MOST_SHOWN} smallest classes (--json has them all):")
        rows = sorted(rows, key=lambda row: row[1])[:_MOST_SHOWN]
    totals = [f"all {len(names):,} classes", *(sum(per_class.values()) for per_class in counts.values())]
    print_table(["class", *counts], [*rows, totals])
    for split, sizes in findings["sizes"].items():
        log.info(f"{split} sizes: " + ", ".join(f"{name} {w} x {h}" for name, (w, h) in sizes.items()))


def _print_faults(findings: dict[str, Any]) -> int:
    def listed(groups: list[list[dict[str, str]]]) -> list[str]:
        return [" = ".join(f"{m['path']} ({m['split']}, {m['label']})" for m in group[:4]) for group in groups]

    sections = {
        "Faults of the classes": findings["class_faults"],
        "Unreadable files": [f"{fault['path']}: {fault['reason']}" for fault in findings["unreadable"]],
        "Identical images across splits, which inflate the score": listed(findings["across_splits"]),
        "Identical images under different labels": listed(findings["under_different_labels"]),
    }
    for title, lines in sections.items():
        if lines:
            more = [f"and {len(lines) - _MOST_SHOWN:,} more (--json has them all)"] * (len(lines) > _MOST_SHOWN)
            log.info("\n  ".join([f"{title}: {len(lines):,}", *lines[:_MOST_SHOWN], *more]))
    if findings["harmless_copies"]:
        log.info(f"{findings['harmless_copies']:,} images repeat another of their class and split, which is no fault.")
    return sum(map(len, sections.values()))


def _command(argv: Sequence[str]) -> int:
    settings = CheckSettings(**parse_flags(CheckSettings, argv, "check"))
    check_values(settings)
    check_output(
        settings.json, "--json", inputs=[settings.data, settings.val_data, settings.train_list, settings.val_list]
    )
    if not (settings.data or settings.train_list):
        raise UsageError("There is nothing to check. Give --data.")
    from lockstep.data.audit import audit
    from lockstep.data.classes import matched_splits
    from lockstep.data.sources.training import open_training_data

    console.configure()
    data = open_training_data(settings, settings, settings.seed, needs_validation=False)
    train, val, class_faults = data.train, data.val, []
    try:
        train, val = matched_splits(train, val, settings.class_map, None)
    except UsageError as fault:  # training would stop here; a check goes on to find the rest
        class_faults.append(str(fault))
    others = {name: load() for name, load in data.unused.items()}
    labelled = {name: samples for name, samples in others.items() if len(samples) and samples.labels.min() >= 0}
    for name in others.keys() - labelled.keys():
        log.warning(f"The split {name} has images with no label, and is not checked.")
    findings = audit(
        {"train": train, "val": val} | {f"{name} (unused)": samples for name, samples in labelled.items()}
    ) | {"class_faults": class_faults}
    _print_counts(findings)
    faults = _print_faults(findings)
    log.info(
        f"Found {faults:,} fault{'s' * (faults > 1)}. Mend or remove what is named above." if faults else "No faults."
    )
    if settings.json:
        write_json(Path(settings.json), findings | {"faults": faults})
    return int(faults > 0)


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
