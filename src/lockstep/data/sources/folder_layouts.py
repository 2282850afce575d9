"""Tells what a folder is: splits, classes, a mere holder of images, or images with a table of their labels."""

import dataclasses
import functools
import os
import re
import shlex
import statistics
from collections import defaultdict
from collections.abc import Sequence

from lockstep.config.settings import TRAIN_NAMES, VAL_NAMES, SourceSettings
from lockstep.data.labels import LabelKind, header_key
from lockstep.data.samples import WHOLE, Samples, Splits, doubt, is_settled
from lockstep.data.sources.columns import NO_COLUMN
from lockstep.data.sources.folder_tables import label_files, list_files, open_label_file, open_other_tables
from lockstep.data.sources.folders import (
    Entry,
    Exclusion,
    class_folders,
    entries,
    holds_images,
    is_folder,
    open_unlabelled_folder,
)
from lockstep.data.sources.masks import doubt_masks
from lockstep.data.sources.other_formats import BAND_FILES, describe_format
from lockstep.data.sources.path_labels import find_class_folders, is_part, suggest_pattern
from lockstep.data.sources.split_names import IGNORED, is_held_out, is_training, names_a_split, other_words, split_word
from lockstep.support.errors import UsageError, some

_MAX_UNUSUAL_SPLITS = 5  # more folders than this are taken for classes
_MAX_DOUBTED_FOLDERS = 20  # among more, one called test may be a word of a vocabulary
_UNLABELLED = re.compile("(no|un|not|to|without)(label(s|led|ed)?|annotated)|unsorted|unclassified|uncategori[sz]ed")
_BAND_FILE = re.compile(r"[/_-](b\d\d|b8a|band_?\d+|v[vh])\.tiff?$", re.IGNORECASE)
_NAMES_TRIED = 200
_LEAST_SHARE_REPEATED = 0.8
_FEWEST_REPEATED = 8
_AS_CLASSES = "If they are classes, give --layout classes."


def _holds_folders(entry: Entry) -> bool:
    return any(map(is_folder, entries(entry.path)))


def _has_deeper_classes(samples: Samples) -> bool:
    deeper = find_class_folders(samples, SourceSettings(class_depth=(2,)))
    return deeper is not None and sum(bool(name) and not is_part(name) for name in deeper.spellings) > 1


def _hint(samples: Samples, folders: Sequence[str], kind: LabelKind) -> str:
    """Where the labels may be, for images whose folders give none."""
    tables = list(dict.fromkeys(str(table) for folder in folders for table in list_files(folder)))
    others = [describe_format(str(file)) for folder in folders for file in list_files(folder, (".mat", ".xlsx", ".h5"))]
    has_deeper = len(samples.classes) < 2 and _has_deeper_classes(samples)
    sentences = [
        "For the folders one level down, give --class-depth 2." if has_deeper else suggest_pattern(samples, kind),
        *others[:1],
    ]
    if tables:
        sentences.append(
            f"If a table such as {some(tables, 3)} holds the labels, give that file in place of the folder."
        )
    return " ".join(filter(None, sentences))


def _count_up(stems: set[str]) -> bool:
    """As image_1 to image_80 do, or a camera's four digits, which any class folder may hold."""
    forms = {re.sub("[0-9]+", "0", stem) for stem in stems}
    numbers = [int(digits[-18:]) for stem in stems for digits in re.findall("[0-9]+", stem)]
    return 2 * len(forms) <= len(stems) and bool(numbers) and max(numbers) <= 10 * len(stems) + 10_000


def _find_repeated_names(samples: Samples) -> list[str]:
    """Two of a few class folders that hold the same telling names, as two versions of one set do."""
    if len(samples.classes) > _MAX_DOUBTED_FOLDERS or len(samples) > 10**6:
        return []
    stems = defaultdict(set)
    for label, path in zip(samples.labels.tolist(), samples.store.paths(samples.rows) or (), strict=True):
        stems[samples.classes[label]].add(path.rpartition("/")[2].rpartition(".")[0])
    for first, own in stems.items():
        for second, other in stems.items():
            least = max(_LEAST_SHARE_REPEATED * max(len(own), len(other)), _FEWEST_REPEATED)
            if first < second and len(own & other) >= least and not _count_up(own):
                return [first, second]
    return []


def _doubt_class_names(samples: Samples, around: Sequence[str], kind: LabelKind) -> None:
    folder = samples.store.location
    classes = [name for name in samples.classes if name not in kind.known]
    if unlabelled := [name for name in classes if _UNLABELLED.fullmatch(header_key(name))]:
        doubt(
            f"In {folder}, {some(unlabelled)} would be a class, and seems to hold images with no label. To leave them "
            f"out, give --exclude {shlex.join(unlabelled)}. {_AS_CLASSES}"
        )
    paths = list(samples.store.paths(samples.rows[samples.spread(_NAMES_TRIED)]) or ())
    if classes and paths and all(map(_BAND_FILE.search, paths)):
        doubt(f"In {folder}, each file seems to be one band of an image, as {paths[0]}. {BAND_FILES} {_AS_CLASSES}")
    parts = list(filter(is_part, classes))
    if parts and len(classes) > 1 and (len(classes) <= _MAX_DOUBTED_FOLDERS or 2 * len(parts) > len(classes)):
        finding = f"{some(parts)} would be classes, and seem only to hold images, or a part of them"
    elif kind.holds == "class" and classes and (twins := _find_repeated_names(samples)):
        finding = f"{' and '.join(twins)} would be classes, and hold the same file names, as versions of one set do"
        if _has_deeper_classes(samples):
            version = shlex.quote(os.path.join(folder, twins[0]))
            doubt(f"In {folder}, {finding}. For the classes in one of them, give --data {version}. {_AS_CLASSES}")
    else:
        return
    remedy = _hint(samples, around, kind) or "List the images with their labels in a table, and give that as --data."
    doubt(f"In {folder}, {finding}. {remedy} {_AS_CLASSES}")


def _classes(folder: str, options: SourceSettings, kind: LabelKind, *, top: str) -> Samples:
    """`top` is the source's folder, of which `folder` may be a split."""
    if options.layout == "table":
        raise UsageError(f"--layout table needs a table in {folder} that names its images. Give another as --data.")
    around = [folder, top]
    exclusion = Exclusion(options.exclude, top)
    if options.label_pattern:
        samples = open_unlabelled_folder(folder, exclusion)
    else:
        samples = class_folders(folder, options.class_depth, exclusion)
    is_labelled = bool(samples.classes or options.label_pattern) and options.label_column != NO_COLUMN
    if is_labelled and options.layout != "classes" and not is_settled():
        doubt_masks(samples)
        _doubt_class_names(samples, around, kind)
    if len(samples.classes) > 1 or samples.reading.hint:
        return samples
    return dataclasses.replace(samples, reading=dataclasses.replace(samples.reading, hint=_hint(samples, around, kind)))


def _split(folder: str, options: SourceSettings, kind: LabelKind) -> Samples:
    listed = open_label_file(folder, options, kind)
    if listed is not None and len(listed) == 1:
        return next(iter(listed.values()))()
    if listed is not None:
        raise UsageError(
            f"The split {folder} has the splits {', '.join(listed)} in it. To use those, give that folder as --data. "
            f"To ignore a column of them, give --split-column {IGNORED}."
        )
    return _classes(folder, options, kind, top=os.path.dirname(folder))


def _are_unusual_splits(children: list[Entry]) -> bool:
    """Recognises the likes of training_set/ and test_set/. As classes, they would teach a model to tell them apart."""
    mentions_training = any(word in entry.name.lower() for entry in children for word in (*TRAIN_NAMES, "trn"))
    if not mentions_training or len(children) > _MAX_UNUSUAL_SPLITS:
        return False
    return all(_holds_folders(entry) or label_files(entry.path) for entry in children)


def _are_splits(folder: str, children: list[Entry], options: SourceSettings) -> bool:
    named = [entry for entry in children if entry.name.lower() in (*TRAIN_NAMES, *VAL_NAMES)]
    names = [entry.name.lower() for entry in named]
    has_both = not set(names).isdisjoint(TRAIN_NAMES) and not set(names).isdisjoint(VAL_NAMES)
    if options.label_pattern and any(names_a_split(entry.name) and is_training(entry.name) for entry in children):
        return True
    if options.layout == "classes" and not has_both:
        return False
    if not named:
        return _are_unusual_splits(children)
    # CIFAR-100 has a class called train: beside other names, a split's counts only where it holds folders itself.
    if len(named) < len(children) and not any(_holds_folders(entry) or label_files(entry.path) for entry in named):
        return False
    if len(set(names)) < len(names):
        raise UsageError(f"{folder} has split folders that differ only in letter case. Keep one of each.")
    flat = [entry.name for entry in children if not split_word(entry.name) and holds_images(entry.path)]
    if len(named) == 1 and len(flat) > 1:
        doubt(
            f"The folder {named[0].name} of {folder} may be a split, which leaves out {some(flat)}, or a class beside "
            "them. Give --layout splits or --layout classes.",
        )
    return True


def _looking_like_splits(names: Sequence[str]) -> list[str]:
    """Of folders that would be classes. One called train may be a class, and valid may stand beside invalid."""
    training = [other_words(name) for name in names if is_training(name)]
    paired = [other_words(name) for name in names if is_held_out(name) and other_words(name) in training]
    if paired:  # as train2017 and val2017, or train_cats and test_cats
        return [name for name in names if split_word(name) and other_words(name) in paired]
    held_out = [name for name in names if names_a_split(name) and is_held_out(name)]
    if len(names) == 2 or any("valid" in name.lower() for name in names if name not in held_out):
        return [name for name in held_out if split_word(name) != "valid"]
    return held_out


def _find_outsized(names: list[str], children: list[Entry]) -> list[str]:
    """Those of `names` that hold much more than a class does, as a split of many classes would."""
    sizes = {entry.name: len(entries(entry.path)) for entry in children}
    usual = statistics.median(sizes.values())
    return [name for name in names if sizes[name] > 2 * usual]


def _doubt_classes(folder: str, children: list[Entry], options: SourceSettings, kind: LabelKind) -> None:
    if options.layout == "classes" or options.label_pattern or max(options.class_depth, default=1) > 1:
        return
    names = [entry.name for entry in children]
    are_many = len(names) > _MAX_DOUBTED_FOLDERS
    splits = _looking_like_splits(names) if len(names) > 1 else []
    splits = [name for name in splits if name not in kind.known]
    if splits and are_many:
        splits = _find_outsized(splits, children)
    if splits:
        trained = [entry.path for entry in children if is_training(entry.name)] or [folder]
        hint = _hint(open_unlabelled_folder(trained[0]), [folder], kind)
        doubt(
            f"In {folder}, {some(splits)} would be classes, and look like splits. Move them out, put each split's "
            "images in one folder a class, or list them with their labels in a table. If they are classes, give "
            f"--layout classes. {hint}".rstrip(),
        )
    if are_many or options.class_depth:
        return
    if listing := [entry.name for entry in children if label_files(entry.path)]:
        doubt(
            f"In {folder}, {some(listing)} would be classes, and hold files of labels. To read each as a split, give "
            "--layout splits and --train-split. If they are classes, give --layout classes.",
        )


def folder_splits(folder: str, options: SourceSettings, kind: LabelKind) -> Splits:
    if options.layout != "splits" and (listed := open_label_file(folder, options, kind)) is not None:
        return listed
    if (listed := open_other_tables(folder, options, kind)) is not None:
        return listed
    exclusion = Exclusion(options.exclude, folder)
    children = [entry for entry in entries(folder) if is_folder(entry) and not exclusion.covers(entry.path)]
    if children and (options.layout == "splits" or _are_splits(folder, children, options)):
        return {entry.name: functools.partial(_split, entry.path, options, kind) for entry in children}
    _doubt_classes(folder, children, options, kind)
    return {WHOLE: functools.partial(_classes, folder, options, kind, top=folder)}
