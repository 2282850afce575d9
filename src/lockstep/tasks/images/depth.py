"""An image model's intensity range and bands: how a run chooses them, and how they are shown."""

from pathlib import Path
from typing import Any

import numpy as np

from lockstep.config.settings import TrainSettings
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.image_cache import ImageCache, Survey
from lockstep.data.intensity import Bands, IntensityRange, Remark, Tally, read_intensity
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.range_finding import DeepImages, find_bands, find_misfit
from lockstep.data.samples import Samples, doubt
from lockstep.formats.ownership import WEIGHTS
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import find_model_folder, read_config
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.machine import parallel_map, usable_cores

_MOST_UNCACHED_IMAGES_COUNTED = 2000
_TRIED_FOR_UNITS = 64


def _read_initial_range(asked: TrainSettings, architecture: Architecture) -> IntensityRange | None:
    if not asked.initial_checkpoint:
        return Preprocessing.from_timm(architecture.data_config).intensity if asked.pretrained else None
    path = Path(asked.initial_checkpoint)
    try:
        config = read_config(path.parent if path.name == WEIGHTS else find_model_folder(str(path)))
    except UsageError:  # bare weights; any other fault is reported when they are loaded
        return None
    return read_intensity(config)


def choose_intensity(
    asked: TrainSettings, architecture: Architecture, *, train: Samples, survey: Survey, resuming: bool
) -> IntensityRange | None:
    """None for 8-bit images, and for a run that began with none."""
    if asked.bands or (survey.remarks & Remark.BANDS and not resuming):
        inherited = None if resuming else _read_initial_range(asked, architecture)
        if bands := find_bands(train, asked.bands, asked.intensity_range, inherited):
            return bands
    if asked.intensity_range:
        given = IntensityRange.given(asked.intensity_range)
        deep = DeepImages.of(train)
        if not deep.images:
            log.warning("--intensity-range is for images of over 8 bits, and no training image that was tried is one.")
        return deep.marked(given)
    if resuming or not survey.remarks & Remark.DEEP:
        return None
    deep = DeepImages.of(train)
    inherited = _read_initial_range(asked, architecture)
    found = deep.best_range(None if isinstance(inherited, Bands) else inherited)
    return deep.marked(found) if found else None


def choose_channels(asked: TrainSettings, intensity: IntensityRange | None) -> int:
    count = len(intensity.numbers) if isinstance(intensity, Bands) else 3
    flag = "--input-size" if asked.input_size else "--in-chans"
    if asked.in_chans in (count, 3 if flag == "--in-chans" else count) or (asked.in_chans, count) == (1, 3):
        return asked.in_chans if count == 3 else count
    remedy = "Choose them with --bands." if isinstance(intensity, Bands) else "Give 3, or 1 for grey."
    raise UsageError(f"{flag} gives {asked.in_chans} channels, and the images have {count}. {remedy}")


def list_choices(intensity: IntensityRange | None) -> dict[str, Any]:
    if isinstance(intensity, Bands):
        return {"bands": intensity.numbers, "intensity_range": sum((own.bounds for own in intensity.ranges), ())}
    return {"intensity_range": intensity.bounds if intensity else None}


def warn_of_remarks(
    samples: Samples, what: str, *, cache: ImageCache | None, survey: Survey, intensity: IntensityRange | None
) -> None:
    """A cache has seen every image. Without one, more are read only if the survey has met something."""

    def remarks_on(index: int) -> int:
        try:
            return read_picture(samples.read, index, intensity=intensity).remarks
        except Unreadable:
            return 0

    if cache:
        Tally.of(cache.remarks, samples.name).warn(what, intensity)
    elif survey.remarks:
        indices = samples.spread(_MOST_UNCACHED_IMAGES_COUNTED)
        remarks = np.fromiter(parallel_map(remarks_on, indices, usable_cores()), np.uint8)
        tally = Tally.of(remarks, samples.name, indices)
        tally.is_sample = len(indices) < len(samples)
        tally.warn(what, intensity)


def _misfit(samples: Samples, intensity: IntensityRange) -> str | None:
    return find_misfit(samples, intensity, _TRIED_FOR_UNITS)


def doubt_other_units(samples: Samples, intensity: IntensityRange | None, *, is_given: bool = False) -> None:
    """`is_given` says that `intensity` is that of --intensity-range, and not the model's."""
    if intensity and not is_given and (misfit := _misfit(samples, intensity)):
        doubt(
            f"The images of {samples.store.location} {misfit} the model's intensity range, {intensity}. If they are in "
            "other units than its training images, convert them, or give the same range in their units as "
            f"--intensity-range LOW HIGH. If not, give --intensity-range {intensity.low:.10g} {intensity.high:.10g}."
        )


def doubt_validation_units(
    train: Samples, val: Samples, asked: TrainSettings, intensity: IntensityRange | None
) -> None:
    if intensity is None or asked.intensity_range or val.store is train.store:
        return
    if misfit := _misfit(val, intensity):
        doubt(
            f"The images of {val.store.location} {misfit} the training images' intensity range, {intensity}. If they "
            "are in other units, convert them. If not, give a range for both as --intensity-range LOW HIGH."
        )


def describe_range(intensity: IntensityRange) -> str:
    if isinstance(intensity, Bands):
        each = [f"{number} ({own})" for number, own in zip(intensity.numbers, intensity.ranges, strict=True)]
        return f"{len(each)} of {intensity.count or 'its'} bands, each from black to white: {some(each, 16)}"
    return f"{intensity} becomes black to white, in every image of over 8 bits"


def log_intensity(intensity: IntensityRange | None) -> None:
    if intensity:
        log.info(f"Intensity range: {describe_range(intensity)}.")


def card_facts(intensity: IntensityRange | None) -> dict[str, str]:
    if intensity is None:
        return {}
    if isinstance(intensity, Bands):
        return {"Bands": f"{describe_range(intensity)}. Outside Lockstep, scale and clip each to bytes first"}
    return {
        "Intensity range": f"{describe_range(intensity)}. Outside Lockstep, scale and clip such images to bytes first"
    }
