"""`lockstep predict`."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import PredictSettings
from lockstep.config.parsing import parse_flags
from lockstep.console import log
from lockstep.errors import UsageError
from lockstep.files import write_text, writing
from lockstep.rows import check_output, row_writer

if TYPE_CHECKING:
    from lockstep.engine.hardware.runtime import Runtime
    from lockstep.tasks.grounding.task import GroundingModel
    from lockstep.tasks.images.task import ClassifierModel


def _label_images(model: "ClassifierModel", s: PredictSettings, runtime: "Runtime") -> None:
    from lockstep.data.sources.opening import open_images
    from lockstep.engine.inference import scoring_of
    from lockstep.tasks.images.inference import TopClasses

    if s.text or s.draw:
        raise UsageError("--text and --draw are for grounding models, and this is a classifier. Remove them.")
    check_output(s.output, "--output", (".csv", ".jsonl"), s.paths)
    sources = [
        samples for samples in runtime.ranks.node_main_first(lambda: open_images(s.paths, s, s.split)) if samples
    ]
    if not sources:
        raise UsageError(f"There are no images in {' or '.join(s.paths)}. Check the path.")
    path_width = max(len(samples.name(index)) for samples in sources for index in samples.spread(256))
    writer = row_writer(s.output, path_width, min(max(map(len, model.names)), 24))
    done = skipped = 0
    with writer if runtime.ranks.is_main else contextlib.nullcontext(lambda row: None) as write:
        for samples in sources:
            scorer = TopClasses(model, samples, s.top_k)
            with scoring_of(scorer, s, runtime) as scoring:
                for outputs, faults in scoring.stream(model.network, "predicting"):
                    for name, reason in faults:
                        log.warning(f"Cannot read {name}: {reason.rstrip('.')}.")
                    for row in scorer.rows(outputs) if outputs else ():
                        write(row)
                        done += 1
                    skipped += len(faults)
        if not done:
            raise UsageError("None of the images can be read. Check the paths and the files.")
    if s.output or skipped:
        log.info(f"Labelled {done:,} images, and skipped {skipped:,}." + (f" Wrote {s.output}." if s.output else ""))


def _find_phrase(model: "GroundingModel", s: PredictSettings, runtime: "Runtime") -> None:
    from PIL import Image

    from lockstep.data.decode import read_photo
    from lockstep.tasks.grounding.inference import locate
    from lockstep.tasks.grounding.task import as_bbox
    from lockstep.tasks.pictures import PREDICTED, with_boxes

    if s.text is None:
        raise UsageError('A grounding model needs a phrase, such as --text "the dog on the left", or a .json file.')
    check_output(s.draw, "--draw", (".jpg", ".jpeg", ".png", ".webp"), s.paths)
    check_output(s.output, "--output", (".json", ".jsonl"))
    if s.draw and len(s.paths) > 1:
        raise UsageError("--draw takes one photo. Give one at a time.")
    lines = []
    for path in s.paths if runtime.ranks.is_main else ():
        photo = read_photo(path)
        box = locate(model, photo, s.text, runtime.device)
        lines.append(json.dumps({"path": path, "text": s.text, "bbox": as_bbox(box)}))
        print(lines[-1])
        if s.draw:
            with writing(s.draw, "Give another --draw."):
                Image.fromarray(with_boxes(photo, {PREDICTED: box}, s.text)).save(s.draw)
    if s.output and lines:
        write_text(Path(s.output), "\n".join(lines) + "\n")


def _write_pseudo_labels(model: "GroundingModel", s: PredictSettings, runtime: "Runtime") -> None:
    from lockstep.engine.inference import scoring_of
    from lockstep.tasks.grounding.inference import pseudo_labels
    from lockstep.tasks.grounding.setup import open_annotations, phrase_scorer

    if s.output is None or len(s.paths) > 1 or s.text or s.draw:
        raise UsageError("Pseudo-labels take one annotation file, and another as --output, with no --text or --draw.")
    check_output(s.output, "--output", (".json",), s.paths)
    annotations = runtime.ranks.node_main_first(lambda: open_annotations(s.paths[0], s))
    labelled = {}
    for split in s.split or [name for name in annotations.splits if annotations.content[name]]:
        scorer = phrase_scorer(model, annotations, split, s, with_boxes=False, most=None)
        with scoring_of(scorer, s, runtime) as scoring:
            scored = scoring.run(model.network, split)
        for name, reason in dict(scored.faults).items():
            log.warning(f"Cannot read {name}: {reason.rstrip('.')}. Its phrases are left out.")
        entries = [entry for _, entry in annotations.entries(split, "--split")]
        labelled[split] = pseudo_labels(scorer, entries, scored.outputs)
    if runtime.ranks.is_main:
        write_text(Path(s.output), json.dumps(labelled) + "\n")
    log.info(f"Wrote {sum(map(len, labelled.values())):,} model-labelled boxes to {s.output}.")


def _command(argv: Sequence[str]) -> int:
    s = PredictSettings(**parse_flags(PredictSettings, argv, "predict"))
    check_values(s)
    s.paths += (s.data,) if s.data else ()
    if not s.paths:
        raise UsageError("There is nothing to label. Give images, folders or a data source after the flags.")
    from lockstep.engine.hardware.runtime import joined
    from lockstep.tasks.images.task import ClassifierModel
    from lockstep.tasks.saved import open_model

    with joined(log_to_stderr=True) as runtime:
        model = runtime.ranks.node_main_first(lambda: open_model(s, s.model_code))
        if isinstance(model, ClassifierModel):
            _label_images(model, s, runtime)
        elif s.paths[0].lower().endswith(".json"):
            _write_pseudo_labels(model, s, runtime)
        else:
            _find_phrase(model, s, runtime)
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
