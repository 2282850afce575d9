"""`lockstep check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.cli import run_command
from lockstep.config.checks import check_values, refuse_foreign_settings
from lockstep.config.commands import CheckSettings, InferenceSettings
from lockstep.config.fields import flag
from lockstep.config.outputs import check_ending, check_outputs
from lockstep.config.parsing import parse_flags
from lockstep.config.settings import DEFAULT_TASK, TrainSettings
from lockstep.formats.delivery import write_json_output, write_output
from lockstep.support import console
from lockstep.support.console import log, print_table
from lockstep.support.errors import UsageError, some

if TYPE_CHECKING:
    from lockstep.data.samples import Samples

_MOST_SHOWN = 30
_MOST_COPIES_SHOWN = 4  # of one image


def _print_targets(targets: dict[str, dict[str, dict[str, float]]]) -> None:
    rows = [
        [f"{name}, {split}", *(f"{value:.6g}" for value in found.values())]
        for split, ranges in targets.items()
        for name, found in ranges.items()
    ]
    print_table(["target", "least", "mean", "most"], rows[:_MOST_SHOWN])


def _print_counts(findings: dict[str, Any], noun: str) -> None:
    counts = findings["counts"]
    names = list(dict.fromkeys(name for per_class in counts.values() for name in per_class))
    rows = [[name, *(per_class.get(name, 0) for per_class in counts.values())] for name in names]
    if len(rows) > _MOST_SHOWN:
        log.info(f"The {_MOST_SHOWN} smallest {noun} (--json has them all):")
        rows = sorted(rows, key=lambda row: row[1])[:_MOST_SHOWN]
    totals = [f"all {len(names):,} classes" if noun == "classes" else "images", *findings["images"].values()]
    print_table(["class" if noun == "classes" else "label", *counts], [*rows, totals])


def _print_sizes(findings: dict[str, Any]) -> None:
    for split, sizes in findings["sizes"].items():
        described = [f"{name} {width} x {height}" for name, (width, height) in sizes.items()]
        log.info(f"{split} sizes: {', '.join(described)}")


def _describe_copies(copies: list[dict[str, str]]) -> str:
    return " = ".join(f"{copy['path']} ({copy['split']}, {copy['label']})" for copy in copies[:_MOST_COPIES_SHOWN])


def _print_section(title: str, lines: list[str]) -> None:
    shown = [f"{title}: {len(lines):,}", *lines[:_MOST_SHOWN]]
    if len(lines) > _MOST_SHOWN:
        shown.append(f"and {len(lines) - _MOST_SHOWN:,} more (--json has them all)")
    log.info("\n  ".join(shown))


def _near_leaks(findings: dict[str, Any]) -> list[str]:
    """Less those that are told as identical."""
    identical = {frozenset(copy["path"] for copy in copies) for copies in findings["across_splits"]}
    groups = findings.get("near_duplicates_across_splits", ())
    return [" ~ ".join(paths[:_MOST_COPIES_SHOWN]) for paths in groups if frozenset(paths) not in identical]


def _print_doubts(findings: dict[str, Any]) -> None:
    """What is worth a look, and no fault."""
    within_a_split = set(map(tuple, findings["near_duplicates"]))
    within_a_split -= set(map(tuple, findings["near_duplicates_across_splits"]))
    sections = {
        "Labels that the model doubts, most suspect first. The suggestions are model-labelled": [
            f"{row['path']}: given {row['given'] or 'none'}, suggested {row['suggested'] or 'none'}, "
            f"score {row['score']:.2f}"
            for row in findings["suspect_labels"]
        ],
        "Near-duplicates within a split": [" ~ ".join(paths[:_MOST_COPIES_SHOWN]) for paths in sorted(within_a_split)],
        "Outliers, which are unlike every other image": [row["path"] for row in findings["outliers"]],
    }
    for title, lines in sections.items():
        _print_section(title, lines)


def _print_faults(findings: dict[str, Any]) -> int:
    """Returns the number of faults."""
    across_splits = [_describe_copies(copies) for copies in findings["across_splits"]]
    under_different_labels = [_describe_copies(copies) for copies in findings["under_different_labels"]]
    sections = {
        "Faults of the classes": findings["class_faults"],
        "Unreadable files": [f"{fault['path']}: {fault['reason']}" for fault in findings["unreadable"]],
        "Identical images across splits, which inflate the score": across_splits,
        "Near-duplicates across splits, which inflate the score": _near_leaks(findings),
        "Identical images under different labels": under_different_labels,
        "Groups in several splits or folds, which inflate the score": [
            f"{found['group']} ({some(found['splits'])})" for found in findings["shared_groups"]
        ],
    }
    for title, lines in sections.items():
        if lines:
            _print_section(title, lines)
    if under_different_labels and "targets" not in findings:
        log.info(
            "If an image may have several labels, one for each class folder that it is in, give --task multilabel."
        )
    if findings["related_to_training"] and not (across_splits or _near_leaks(findings) or findings["shared_groups"]):
        title = "Worth a look: training takes these for near-copies of training images, and will mark its score"
        _print_section(title, findings["related_to_training"])
    if findings["harmless_copies"]:
        log.info(f"{findings['harmless_copies']:,} images repeat another of their class and split, which is no fault.")
    return sum(map(len, sections.values()))


def _print_verdict(faults: int, not_examined: list[str]) -> None:
    if faults:
        noun = "fault" if faults == 1 else "faults"
        log.info(f"Found {faults:,} {noun}. Mend or remove what is named above.")
    elif not_examined:
        log.info(f"No faults in what was read. Not read: {'; '.join(not_examined)}.")
    else:
        log.info("No faults.")


def _only_labelled(splits: dict[str, "Samples"]) -> dict[str, "Samples"]:
    labelled = {name: samples for name, samples in splits.items() if not samples.lacks_label.all()}
    for name in splits.keys() - labelled.keys():
        log.warning(f"The split {name} has images with no label, and is not checked.")
    return {name: part.without(part.lacks_label, "images with no label", warns=True) for name, part in labelled.items()}


def _examine(settings: CheckSettings, objective: Any) -> dict[str, Any]:
    """The findings on every split, including those that training would not use."""
    from lockstep.data.audit import audit, log_understanding, target_ranges
    from lockstep.data.groups import log_groups, relate_split
    from lockstep.data.holdout import ids_in_several
    from lockstep.data.range_finding import DeepImages, find_bands
    from lockstep.data.sources.training import open_training_data
    from lockstep.tasks.images.depth import doubt_validation_units, log_intensity

    kind = objective.label_kind.insist() if settings.task else objective.label_kind
    data = open_training_data(settings, settings, settings.seed, needs_validation=False, kind=kind)
    splits = {"train": data.train, "val": data.val}
    class_faults = []
    matched = None
    try:
        asked = TrainSettings(class_map=settings.class_map)
        matched, splits["train"], splits["val"] = objective.for_training(data.train, data.val, asked)
    except UsageError as fault:  # training would stop here; a check goes on to find the rest
        class_faults.append(str(fault))
    if not len(data.val):
        class_faults.append(f"No class of {data.train.store.location} has two images to hold one out. Give --val-data.")
    unused = {name: load() for name, load in data.unused.items()}
    for name, samples in _only_labelled(unused).items():
        splits[f"{name} (unused)"] = samples
    log_understanding(splits)
    if data.groups:
        log_groups(data.groups)
    left_out = {split: list(map(str, samples.reading.left_out)) for split, samples in splits.items()}
    parts = {(samples.store, part): part for samples in splits.values() for part in samples.reading.left_out}
    not_examined = [str(part) for part in parts.values() if part.warns]
    bands = find_bands(data.train, settings.bands)
    log_intensity(bands)
    try:
        doubt_validation_units(data.train, data.val, TrainSettings(), bands or DeepImages.of(data.train).best_range())
    except UsageError as fault:
        class_faults.append(str(fault))
    findings = audit(splits, bands) | {"class_faults": class_faults, "left_out": left_out, "not_examined": not_examined}
    findings["shared_groups"] = ids_in_several(splits, dealt=data.train_split.samples, options=settings)
    related = [] if data.groups else relate_split(splits["train"], splits["val"], settings).related.tolist()
    findings["related_to_training"] = [splits["val"].name(index) for index, is_so in enumerate(related) if is_so]
    if kind.holds == "numbers":
        findings["targets"] = {split: target_ranges(samples) for split, samples in splits.items() if len(samples)}
    if settings.labels:
        findings |= _review(settings, splits, matched, bands=bands, as_read={"train": data.train, "val": data.val})
    return findings


def _review(
    settings: CheckSettings, splits: dict[str, "Samples"], objective: Any, *, bands: Any, as_read: dict[str, "Samples"]
) -> dict[str, Any]:
    from lockstep.data.corrections import read_corrections
    from lockstep.engine.hardware.runtime import join_processes
    from lockstep.engine.scoring import Inference
    from lockstep.reporting.page import load_script, template
    from lockstep.tasks.images.use import label_review

    with join_processes() as runtime:
        review = label_review.review(
            splits, objective, settings, Inference(InferenceSettings(), runtime, is_rough=True), bands
        )
    earlier = read_corrections(settings.corrections)
    review = review.without_decided(as_read, earlier)
    found = review.to_json()
    if settings.html:
        shown = review.to_page(as_read, earlier)
        title = settings.data or settings.train_list
        page = template("labels.html.jinja").render(shown, title=title, all=found, script=load_script("labels.js"))
        write_output(Path(settings.html), page)
        log.info(f"Wrote {settings.html}. Review the suspects there, and give the file that it saves as --corrections.")
    return found


def _command(argv: Sequence[str]) -> int:
    settings = CheckSettings(**parse_flags(CheckSettings, argv, "check"))
    check_values(settings)
    check_outputs(settings)
    if not (settings.data or settings.train_list):
        raise UsageError("There is nothing to check. Give --data.")
    for name in ("model", "img_size", "html"):
        if getattr(settings, name) and not settings.labels:
            raise UsageError(f"{flag(name)} does nothing without --labels. Give that too.")
    check_ending(settings.html, "--html", (".html", ".htm"))
    console.configure()
    from lockstep.tasks.registry import load_objective

    objective = load_objective(settings.task or DEFAULT_TASK)
    refuse_foreign_settings(settings, objective.task)
    findings = _examine(settings, objective)
    if "targets" in findings:
        _print_targets(findings["targets"])
    else:
        _print_counts(findings, objective.noun)
    _print_sizes(findings)
    if settings.labels:
        _print_doubts(findings)
    faults = _print_faults(findings)
    _print_verdict(faults, findings["not_examined"])
    if settings.json:
        write_json_output(Path(settings.json), findings | {"faults": faults})
    return int(faults > 0)


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
