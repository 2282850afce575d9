"""What the decoder notices of an image that it can read, and the warnings that a count of those leads to."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from lockstep.console import log
from lockstep.data.intensity import IntensityRange

_MOST_SHARE_FLATTENED = 0.1  # any set may have a few blank frames


class Remark(enum.IntEnum):
    """Each is a bit of a picture's `remarks`."""

    MORE_FRAMES = 1
    DEEP = 2
    OUTSIDE_RANGE = 4
    FLATTENED = 8


@dataclass
class Tally:
    images: int = 0
    counts: dict[Remark, int] = field(default_factory=dict)
    examples: dict[Remark, str] = field(default_factory=dict)
    is_sample: bool = False  # there are more images than were looked at

    @classmethod
    def of(cls, remarks: np.ndarray, name: Callable[[int], str], indices: np.ndarray | None = None) -> "Tally":
        tally = cls()
        tally.add(remarks, name, indices)
        return tally

    def add(self, remarks: np.ndarray, name: Callable[[int], str], indices: np.ndarray | None = None) -> None:
        """`remarks` has those of each image. `name` takes an image's entry in `indices`, or else its place."""
        self.images += len(remarks)
        for remark in Remark:
            places = np.flatnonzero(remarks & remark.value)
            if len(places):
                self.counts[remark] = self.counts.get(remark, 0) + len(places)
                self.examples.setdefault(remark, name(int(places[0] if indices is None else indices[places[0]])))

    def _warnings(self, intensity: IntensityRange | None) -> Iterable[tuple[Remark, str, str]]:
        """Each with what the images are or do, and what follows from it."""
        yield (
            Remark.MORE_FRAMES,
            "have several pages or frames",
            "Only the first is read. To use another, save it as a file of its own.",
        )
        if intensity is None:
            yield (
                Remark.DEEP,
                "have over 8 bits",
                "The model has no intensity range, so whole numbers are taken to run to 65535, and floats to 1 or to "
                "255. If these run over another range, give it as --intensity-range LOW HIGH.",
            )
            return
        remedy = (
            "If they are in other units than the training images, convert them, or give --intensity-range LOW HIGH."
        )
        yield Remark.OUTSIDE_RANGE, f"lie far outside the intensity range, {intensity}", f"They are clipped. {remedy}"
        if self.counts.get(Remark.FLATTENED, 0) > _MOST_SHARE_FLATTENED * self.counts.get(Remark.DEEP, 0):
            yield Remark.FLATTENED, f"keep almost no contrast in the intensity range, {intensity}", remedy

    def warn(self, what: str, intensity: IntensityRange | None) -> None:
        """`what` names the images, as "validation images" does."""
        whole = f"{self.images:,} {what}" + (" that were tried" if self.is_sample else "")
        for remark, finding, consequence in self._warnings(intensity):
            if count := self.counts.get(remark):
                log.warning(f"{count:,} of {whole} {finding}, such as {self.examples[remark]}. {consequence}")
