"""An image model's intensity range: how a run chooses it, and how it is stored and shown."""

from pathlib import Path

import numpy as np

from lockstep.config.settings import TrainSettings
from lockstep.data.decode import Unreadable, read_picture
from lockstep.data.image_cache import ImageCache, Survey
from lockstep.data.intensity import IntensityRange, Remark, Tally
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.range_finding import DeepImages
from lockstep.data.samples import Samples, doubt
from lockstep.formats.ownership import WEIGHTS
from lockstep.nets.classifiers import Architecture
from lockstep.nets.folder import INTENSITY_RANGE, find_model_folder, read_config
from lockstep.support.console import log
from lockstep.support.errors import UsageError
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
    return IntensityRange.given(config[INTENSITY_RANGE]) if config.get(INTENSITY_RANGE) else None


def choose_intensity(
    asked: TrainSettings, architecture: Architecture, *, train: Samples, survey: Survey, resuming: bool
) -> IntensityRange | None:
    """None for 8-bit images, and for a run that began with none."""
    if asked.intensity_range:
        given = IntensityRange.given(asked.intensity_range)
        deep = DeepImages.of(train)
        if not deep.images:
            log.warning("--intensity-range is for images of over 8 bits, and no training image that was tried is one.")
        return deep.marked(given)
    if resuming or not survey.remarks & Remark.DEEP:
        return None
    deep = DeepImages.of(train)
    found = deep.best_range(_read_initial_range(asked, architecture))
    return deep.marked(found) if found else None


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
    return DeepImages.of(samples, most=_TRIED_FOR_UNITS).misfit(intensity)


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
    return f"{intensity} becomes black to white, in every image of over 8 bits"


def log_intensity(intensity: IntensityRange | None) -> None:
    if intensity:
        log.info(f"Intensity range: {describe_range(intensity)}.")


def card_facts(intensity: IntensityRange | None) -> dict[str, str]:
    if intensity is None:
        return {}
    return {
        "Intensity range": f"{describe_range(intensity)}. Outside Lockstep, scale and clip such images to bytes first"
    }
