"""Finds one intensity range for a whole set, or one for each of its bands, from its training images."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from lockstep.data.decode import Picture, Unreadable, read_picture
from lockstep.data.intensity import (
    ANY_FILE,
    EIGHT_BITS,
    SIXTEEN_BITS,
    Bands,
    IntensityRange,
    Remark,
    is_measured,
    typical_values,
    usual_range,
)
from lockstep.data.samples import Samples
from lockstep.support.console import log
from lockstep.support.errors import UsageError, some
from lockstep.support.machine import parallel_map, usable_cores

MEASURED_IMAGES = 512
_MOST_THREADS = 4  # each holds several copies of an image
_STRAY_IMAGES = 0.02  # the share at each end that cannot stretch the range far
_MARGIN = 0.05  # by which a set may overshoot a range and still fit it
_LEAST_SHARE_USED = 1 / 4  # of a range that is kept: 64 levels
_LEAST_SHARE_USED_BY_FEW = 1 / 16  # a few deep photos among 8-bit ones may all be dark; 12 bits use less than this
_LEAST_SHARE_OF_A_MODELS = 1 / 6
_MOST_SHARE_CLIPPED = 0.9  # of an image's values; a CT window clips most of them on purpose
_ENOUGH_TO_JUDGE = 8
_TRIED_FOR_BANDS = 32
_LEAST_SHARE_ALIKE = 0.9
_MEASURED_BANDS = 4096  # over all the images
_FEWEST_MEASURED = 16  # images
_LEAST_DEVIATION = 0.02  # or a band that hardly varies would be all noise
_DIGITS = 5  # to which a range's width is stored


@dataclass(frozen=True)
class _Measured:
    """One deep image."""

    typical: np.ndarray
    darkest: float  # these two ignore lone pixels, and are NaN if it has no measured value
    brightest: float
    is_float: bool
    highest: float  # of the finite values
    implied: IntensityRange  # by which a model with no range would scale it


def _without_lone_pixels(values: np.ndarray, filler: float) -> np.ndarray:
    """A median filter removes hot pixels and dead columns. Unlike a percentile, it keeps a small bright object."""
    values = values.astype(np.float64)
    offsets = np.where(is_measured(values), values - filler, 0).astype(np.float32)
    padded = cv2.copyMakeBorder(offsets, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=(0, 0, 0))
    return cv2.medianBlur(padded, 3)[1:-1, 1:-1].astype(np.float64) + filler


def _measure(values: np.ndarray) -> _Measured:
    typical = typical_values(values)
    smooth = _without_lone_pixels(values, float(np.median(typical))) if len(typical) else np.array(np.nan)
    is_float = values.dtype.kind == "f"
    return _Measured(
        typical=typical,
        darkest=float(smooth.min()),
        brightest=float(smooth.max()),
        is_float=is_float,
        highest=float(values.max(where=np.isfinite(values), initial=0)),
        implied=usual_range(is_float, float(np.nan_to_num(values).max())),
    )


def _round_range(low: float, high: float) -> IntensityRange:
    """So that the range that is printed is the one that is used."""
    decimals = max(_DIGITS - math.ceil(math.log10(high - low)), 0)
    return IntensityRange(round(low, decimals) + 0.0, round(high, decimals) + 0.0)  # the sum turns -0.0 into 0.0


def _find_span(images: Sequence[_Measured]) -> IntensityRange | None:
    """From the lowest value to the highest, without those that lie far from the rest. None if all are one value."""
    images = [image for image in images if len(image.typical)]
    if not images:
        return None
    darkest = [image.darkest for image in images]
    brightest = [image.brightest for image in images]
    values = np.concatenate([darkest, brightest, *(image.typical for image in images)])
    low = np.quantile(darkest, _STRAY_IMAGES, method="higher")
    high = np.quantile(brightest, 1 - _STRAY_IMAGES, method="lower")
    if (width := high - low) > 0:  # otherwise lone pixels are all that there is to see
        values = values[(values >= low - width) & (values <= high + width)]
    return _round_range(float(values.min()), float(values.max())) if np.ptp(values) else None


def _suits(candidate: IntensityRange, spanned: IntensityRange | None, least_share: float) -> bool:
    if spanned is None:
        return True
    share = (spanned.high - spanned.low) / (candidate.high - candidate.low)
    return candidate.holds(spanned, _MARGIN) and share >= least_share


def _is_clipped(image: _Measured, intensity: IntensityRange) -> bool:
    slack = _MARGIN * (intensity.high - intensity.low)
    outside = np.count_nonzero((image.typical < intensity.low - slack) | (image.typical > intensity.high + slack))
    return bool(outside > _MOST_SHARE_CLIPPED * len(image.typical))


@dataclass(frozen=True)
class DeepImages:
    """The deep ones among evenly spaced images of a set."""

    images: Sequence[_Measured]
    tried: int

    @classmethod
    def of(cls, samples: Samples, most: int = MEASURED_IMAGES) -> "DeepImages":
        def measured(index: int) -> _Measured | None:
            try:
                values = read_picture(samples.read, index, intensity=SIXTEEN_BITS).values
            except Unreadable:
                return None
            return None if values is None else _measure(values)

        indices = samples.spread(most)
        found = parallel_map(measured, indices, min(usable_cores(), _MOST_THREADS))
        return cls([image for image in found if image], len(indices))

    @property
    def _are_few(self) -> bool:
        return 2 * len(self.images) < self.tried

    def _usual(self, images: Sequence[_Measured]) -> IntensityRange | None:
        """The range of their type, such as 0 to 1 for floats, if they use enough of it."""
        usual = usual_range(images[0].is_float, max(image.highest for image in images))
        spanned = _find_span(images)
        if spanned is None:  # one value, beside marks that may be white
            value = max((image.brightest for image in images if len(image.typical)), default=0.0)
            return usual if usual.holds(IntensityRange(value, value), _MARGIN) else None
        return (
            usual if _suits(usual, spanned, _LEAST_SHARE_USED_BY_FEW if self._are_few else _LEAST_SHARE_USED) else None
        )

    def misfit(self, intensity: IntensityRange) -> str | None:
        """How they seem to be in other units. Such may lie wholly inside the range, where each looks merely dull."""
        spanned = _find_span(self.images)
        if spanned is None:
            return None
        clipped = sum(_is_clipped(image, intensity) for image in self.images)
        if 2 * clipped >= len(self.images):
            return f"run from {spanned}, far outside"
        least_share = _LEAST_SHARE_USED_BY_FEW if self._are_few else _LEAST_SHARE_OF_A_MODELS
        is_narrow = spanned.high - spanned.low < least_share * (intensity.high - intensity.low)
        return f"run from {spanned}, a small part of" if is_narrow and len(self.images) >= _ENOUGH_TO_JUDGE else None

    def marked(self, intensity: IntensityRange) -> IntensityRange:
        return dataclasses.replace(intensity, is_implied={image.implied for image in self.images} == {intensity})

    def best_range(self, inherited: IntensityRange | None = None) -> IntensityRange | None:
        """`inherited` is that of the model that is fine-tuned. None if no range is needed."""
        floats = [image for image in self.images if image.is_float]
        whole_numbers = [image for image in self.images if not image.is_float]
        usual = [self._usual(images) for images in (floats, whole_numbers) if images]
        if len(usual) != 1 and all(usual):  # none is deep, or both types are there and each fills its own range
            return None
        spanned = _find_span(self.images)
        own = usual[0] if len(usual) == 1 and usual[0] else spanned or SIXTEEN_BITS
        if inherited is None or inherited == own:
            return own
        if _suits(inherited, spanned, _LEAST_SHARE_USED):
            log.info(f"The intensity range of the initial model, {inherited}, fits these images, and is kept.")
            return inherited
        log.warning(
            f"The initial model has the intensity range {inherited}, and these images run from {spanned}, so they get "
            f"their own. To keep the model's, give --intensity-range {inherited.low:.10g} {inherited.high:.10g}."
        )
        return own


def _read_values(samples: Samples, indices: np.ndarray, intensity: IntensityRange) -> list[Picture]:
    def read(index: int) -> Picture | None:
        try:
            return read_picture(samples.read, index, intensity=intensity)
        except Unreadable:
            return None

    return list(filter(None, parallel_map(read, indices, min(usable_cores(), _MOST_THREADS))))


def _count_bands(samples: Samples, *, are_picked: bool) -> int | None:
    """That nearly all the images have; 0 if they differ; None if most are ordinary images."""
    pictures = _read_values(samples, samples.spread(_TRIED_FOR_BANDS), ANY_FILE)
    counts = Counter(picture.pixels().shape[2] for picture in pictures if picture.remarks & Remark.BANDS)
    if 2 * counts.total() <= len(pictures):
        return None
    ((count, images),) = counts.most_common(1)
    if images < _LEAST_SHARE_ALIKE * len(pictures) and not are_picked:
        raise UsageError(
            f"The images of {samples.store.location} differ in their number of bands or pages: "
            f"{some(list(map(str, sorted(counts))))}{', or are plain' * (counts.total() < len(pictures))}. Name those "
            "to use with --bands. For the first page alone, give --bands 1 if it is grey, and --bands 1 2 3 if not."
        )
    return count if images >= _LEAST_SHARE_ALIKE * len(pictures) else 0


def _measure_bands(samples: Samples, bands: Bands, most: int = MEASURED_IMAGES) -> tuple[list[DeepImages], bool]:
    """Each of those bands in evenly spaced images, and whether they all have 8 bits."""
    indices = samples.spread(min(most, max(_MEASURED_BANDS // len(bands.numbers), _FEWEST_MEASURED)))
    by_image = []
    are_bytes = True
    for some_indices in np.array_split(indices, math.ceil(len(indices) / _MOST_THREADS)):
        for picture in _read_values(samples, some_indices, bands):
            if picture.values is not None:
                by_image.append([_measure(band) for band in np.moveaxis(picture.values, 2, 0)])
                are_bytes &= picture.values.dtype == np.uint8
    return [DeepImages(images, len(images)) for images in zip(*by_image, strict=True)], are_bytes


def find_misfit(samples: Samples, intensity: IntensityRange, most: int) -> str | None:
    """As `DeepImages.misfit`. Of many bands, most must be so."""
    if not isinstance(intensity, Bands):
        return DeepImages.of(samples, most).misfit(intensity)
    measured, are_bytes = _measure_bands(samples, intensity, most)
    if are_bytes:
        return "have 8 bits, unlike" if measured and intensity.bounds != EIGHT_BITS.bounds and intensity.count else None
    misfits = list(filter(None, map(DeepImages.misfit, measured, intensity.ranges)))
    return misfits[0] if 2 * len(misfits) > len(measured) else None


def find_bands(
    samples: Samples,
    numbers: Sequence[int] = (),
    bounds: Sequence[float] | None = None,
    inherited: IntensityRange | None = None,
) -> Bands | None:
    """None for ordinary images, unless `numbers` picks some of their bands. `bounds` are those of --intensity-range."""
    count = _count_bands(samples, are_picked=bool(numbers))
    if count is None and not numbers:
        return None
    if isinstance(inherited, Bands) and inherited.count == count:
        numbers = numbers or inherited.numbers
    numbers = numbers or range(1, (count or 0) + 1)
    measured, are_bytes = _measure_bands(samples, Bands.of(numbers, count or 0, [ANY_FILE] * len(numbers)))
    if not measured:
        has = f"have {count}" if count else "are plain images, or pixels in memory"
        raise UsageError(f"--bands names band {max(numbers)}, and those of {samples.store.location} {has}. Check it.")
    if are_bytes:
        ranges = [EIGHT_BITS] * len(numbers)
    elif bounds:
        pairs = [bounds] * len(numbers) if len(bounds) == 2 else np.reshape(bounds, (-1, 2)).tolist()
        if len(pairs) != len(numbers):
            raise UsageError(f"--intensity-range takes one pair of numbers, or one for each of {len(numbers)} bands.")
        ranges = list(map(IntensityRange.given, pairs))
    else:
        ranges = [_find_span(band.images) or band.best_range() or SIXTEEN_BITS for band in measured]
        if isinstance(inherited, Bands) and inherited.numbers == tuple(numbers):
            fits = all(map(_suits, inherited.ranges, ranges, [_LEAST_SHARE_OF_A_MODELS] * len(ranges)))
            ranges = list(inherited.ranges) if fits else ranges
    shares = [
        own.to_bytes(np.concatenate([[own.low], *(image.typical for image in band.images)])) / 255
        for own, band in zip(ranges, measured, strict=True)
    ]
    return dataclasses.replace(
        Bands.of(numbers, count or 0, ranges),
        mean=tuple(round(float(band.mean()), 4) for band in shares),
        std=tuple(max(round(float(band.std()), 4), _LEAST_DEVIATION) for band in shares),
    )
