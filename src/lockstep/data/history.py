"""What a model folder records of the images that its model trained and validated on."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lockstep.config.fields import settings_of
from lockstep.config.parsing import parse_mapping
from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.groups import Relations
from lockstep.data.holdout import Holdout, pack_parts, set_digest, unpack_parts
from lockstep.data.ids import NO_GROUPS
from lockstep.data.labels import words
from lockstep.data.overlap import (
    Overlap,
    Sketch,
    decode_hashes,
    encode_hashes,
    find_overlap,
    find_shared_images,
    short_hashes,
)
from lockstep.data.samples import WHOLE, Samples
from lockstep.formats.marks import TEST_SPLIT
from lockstep.formats.migrations import list_former_readings, upgrade_history
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief

FORMAT_VERSION = 1
TOO_HIGH = "The score is too high, and is marked with train_overlap."
# The settings that decide how a source is read. None is a path.
READING_OPTIONS = (
    "image_column",
    "label_column",
    "label_separator",
    "label_pattern",
    "label_values",
    "exclude",
    "split_column",
    "group_column",
    "fold_column",
    "class_depth",
    "first_label",
    "literal_labels",
    "layout",
)
_LANDMARKS = 16


def collect_reading_options(settings: SourceSettings) -> dict[str, Any]:
    defaults = settings_of(SourceSettings)
    values = {name: getattr(settings, name) for name in READING_OPTIONS}
    return {name: value for name, value in values.items() if value != defaults[name].default}


def _landmarks(samples: Samples) -> np.ndarray:
    """The contents of a few images, which stay the same few when rows are added or put in another order."""
    names = identity.name_hashes(samples)
    chosen = np.arange(min(_LANDMARKS, len(samples)))
    if names is not None and len(samples) > _LANDMARKS:
        lowest = np.flatnonzero(names <= np.partition(names, _LANDMARKS)[_LANDMARKS])
        chosen = lowest[np.argsort(names[lowest], kind="stable")[:_LANDMARKS]]
    return short_hashes(samples.take(chosen))


@dataclass(frozen=True)
class NamedSplit:
    """A whole split of a source, before any holdout or cap."""

    name: str
    samples: Samples
    blank: Samples | None = None  # its rows that have no label, which `samples` lacks


@dataclass(frozen=True, kw_only=True)
class SplitRecord:
    name: str  # in its source; for a holdout, that of the split that it was cut from
    landmarks: str  # of that whole split
    images: int  # that the run used
    fingerprint: str  # of those

    @classmethod
    def of(cls, split: NamedSplit, used: Samples, landmarks: str | None = None) -> Self:
        landmarks = landmarks or encode_hashes(_landmarks(split.samples))
        return cls(name=split.name, landmarks=landmarks, images=len(used), fingerprint=used.fingerprint)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        decode_hashes(stored["landmarks"])  # so that damage shows now
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})

    def is_exactly(self, samples: Samples) -> bool:
        return len(samples) == self.images and samples.fingerprint == self.fingerprint

    def is_found_in(self, samples: Samples) -> bool:
        """Whether `samples` is this split, give or take some images, wherever it lies and however it is labelled."""
        known = decode_hashes(self.landmarks)
        return 2 * int(identity.is_among(known, _landmarks(samples)).sum()) >= max(int(np.count_nonzero(known)), 1)


@dataclass(frozen=True, kw_only=True)
class History:
    """Of a published model, nothing is known."""

    is_unrecorded: bool = False  # Lockstep trained it, and kept no more than its holdout
    holdout: Holdout | None = None
    train: SplitRecord | None = None
    val: SplitRecord | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    readings: tuple[Mapping[str, Any], ...] = ({},)  # further options, of which one gives the run's reading
    trained: tuple[Sketch, ...] = ()  # the run's own images, then those of the models that it started from
    related: tuple[Sketch, ...] = ()  # validation images that share a group with a training image
    validated: tuple[Sketch, ...] = ()  # the validation images, unless it trained on them
    groups: str = ""  # of the validation images: a digest of that set, and each one's group, packed
    marks: tuple[str, ...] = ()  # of any score on the run's validation images

    @classmethod
    def from_config(cls, config: Mapping[str, Any], where: object) -> Self:
        if "scores" not in config:  # another tool wrote it, and may use the same keys for something else
            return cls()
        try:
            stored_holdout, splits = upgrade_history(config)
            holdout = Holdout.from_json(stored_holdout, where) if stored_holdout else None
            if not splits:
                return cls(is_unrecorded=True, holdout=holdout, readings=list_former_readings(config))
            if splits["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{where} records its splits in a newer format. Upgrade Lockstep.")
            options = {name: splits["options"][name] for name in READING_OPTIONS if name in splits["options"]}
            return cls(
                holdout=holdout,
                train=SplitRecord.from_json(splits["train"]),
                val=SplitRecord.from_json(splits["val"]),
                options=parse_mapping(SourceSettings, options, str(where)) if options else {},
                trained=tuple(map(Sketch.from_json, splits["trained"])),
                related=tuple(map(Sketch.from_json, splits["related"])),
                validated=tuple(map(Sketch.from_json, splits["validated"])),
                groups=str(splits["groups"]),
                marks=tuple(map(str, splits["marks"])),
                readings=list_former_readings(config),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"The holdout or the splits in {where} are damaged: {brief(error)}. Restore the file, or remove those "
                "two keys."
            ) from error

    def to_config(self) -> dict[str, Any]:
        stored = dataclasses.asdict(self)
        del stored["is_unrecorded"], stored["holdout"], stored["readings"]
        return {
            "holdout": self.holdout and self.holdout.to_json(),
            "splits": {"format_version": FORMAT_VERSION, **stored},
        }

    def groups_of(self, scored: Samples) -> np.ndarray | None:
        """None unless these are the run's validation images."""
        digest, _, packed = self.groups.partition(":")
        return unpack_parts(scored, packed) if packed and digest == set_digest(scored) else None

    def overlap(self, scored: Samples, whole: Callable[[], Samples] | None = None) -> Overlap:
        """Warns if there is any. `whole` gives the split that `scored` was cut from, if it was."""
        # A few images of a large set may all be missing from its sketch.
        may_be_missed = not all(sketch.is_whole for sketch in self.trained)
        if whole and may_be_missed and self.train and self.train.is_exactly(whole()):
            found = Overlap(np.ones(len(scored), bool))
        else:
            found = find_overlap((*self.trained, *self.related), scored)
        if described := found.described(scored):
            log.warning(f"{described} are images that the model trained on, or are related to some. {TOO_HIGH}")
        return found


def _is_a_test(split: NamedSplit) -> bool:
    """By its name, or by that of its file or folder."""
    name = Path(split.samples.store.location).stem if split.name == WHOLE else split.name
    return not {"test", "testing", "testset"}.isdisjoint(words(name)) and len(words(name)) <= 3


class RunHistory:
    """The history of a run in training, and the overlap of its validation images with it."""

    def __init__(
        self,
        train: Samples,
        val: Samples,
        *,
        train_split: NamedSplit,
        val_split: NamedSplit,
        holdout: Holdout | None = None,
        options: Mapping[str, Any] | None = None,
        relations: Relations | None = None,
        trains_on_val: bool = False,
    ) -> None:
        """With `trains_on_val`, other weights are scored or the score is marked, so no overlap is looked for."""
        unrelated = Relations(np.zeros(len(val), bool), np.arange(len(val)), (), np.arange(len(train)))
        related, self.val_groups, marks, self.train_groups = relations or unrelated
        sketch = Sketch.of(train)
        train_record = SplitRecord.of(train_split, train)
        val_record = SplitRecord.of(val_split, val, train_record.landmarks if holdout else None)
        if trains_on_val:
            related = np.zeros(len(val), bool)
        self.overlap = Overlap(related) if trains_on_val else find_shared_images(train, val, sketch)
        self.inherited: list[dict[str, Any]] = []
        self._val = val
        self._trains_on_val = trains_on_val
        remedy = "For a fair one, validate on other images."
        if described := self.overlap.described(val):
            log.warning(f"Validation overlaps training: {described} are also training images. {TOO_HIGH} {remedy}")
        only_related = related & ~self.overlap.certain
        if described := Overlap(only_related).described(val):
            log.warning(
                f"Validation overlaps training: {described} share an id with a training image, or are near-copies of "
                f"one. {TOO_HIGH} {remedy} If they are not related, give --group-column {NO_GROUPS}."
            )
        self.overlap |= Overlap(only_related)
        self.record = History(
            holdout=None if trains_on_val else holdout,
            train=train_record,
            val=val_record,
            options=options or {},
            trained=(sketch,),
            related=(Sketch.of(val.take(only_related)),) if only_related.any() else (),
            validated=() if trains_on_val else (Sketch.of(val),),
            groups=f"{set_digest(val)}:{pack_parts(val, self.val_groups)}" if relations else "",
            marks=(*marks, *([TEST_SPLIT] if val_split is not train_split and _is_a_test(val_split) else [])),
        )

    def inherit(self, sketches: tuple[Sketch, ...], remedy: str = "", whose: str = "the initial model") -> None:
        """Adds what the weights that the run began with had trained on, or its teacher."""
        # No overlap with the run's own images was looked for if it trains on all, so an equal set must still count.
        known = self.record.trained[1:] if self._trains_on_val else self.record.trained
        new = tuple(sketch for sketch in sketches if sketch not in known)
        found = find_overlap(new, self._val)
        if described := found.described(self._val):
            log.warning(
                f"Validation overlaps earlier training: {described} are images that {whose} trained on, or share "
                f"their ids. {TOO_HIGH} {remedy}".rstrip()
            )
        self.overlap |= found
        self.inherited += map(dataclasses.asdict, new)
        self.record = dataclasses.replace(self.record, trained=self.record.trained + new)

    def inherit_mark(self, mark: str) -> None:
        self.inherited.append({"mark": mark})
        self.record = dataclasses.replace(self.record, marks=tuple(dict.fromkeys((*self.record.marks, mark))))

    def restore(self, inherited: Sequence[Mapping[str, Any]]) -> None:
        """From a checkpoint, since the initial model may be gone."""
        self.inherit(tuple(Sketch.from_json(entry) for entry in inherited if "mark" not in entry))
        for entry in inherited:
            if "mark" in entry:
                self.inherit_mark(entry["mark"])
