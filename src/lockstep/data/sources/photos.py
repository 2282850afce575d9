"""The images that a caller asks a loaded model about."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lockstep.data.decode import Picture
from lockstep.data.in_memory import ImageLike, is_one_image, picture_of
from lockstep.data.intensity import IntensityRange
from lockstep.data.remarks import Tally
from lockstep.data.sources.folders import unlabelled_folder


def each_picture(images: ImageLike | Iterable[ImageLike], intensity: IntensityRange | None = None) -> Iterator[Picture]:
    """`images` is one image, a folder, or any number of images."""
    listed: Any = images
    if isinstance(images, str | os.PathLike) and os.path.isdir(images):
        samples = unlabelled_folder(os.fspath(images))
        listed = map(samples.name, range(len(samples)))
    elif is_one_image(images):
        listed = [images]
    remarks = []
    names = []
    for place, image in enumerate(listed):
        picture = picture_of(image, intensity)
        remarks.append(picture.remarks)
        names.append(os.fspath(image) if isinstance(image, str | os.PathLike) else f"images[{place}]")
        yield picture
    Tally.of(np.array(remarks, np.uint8), names.__getitem__).warn("images", intensity)


def each_photo(images: ImageLike | Iterable[ImageLike]) -> Iterator[np.ndarray]:
    """As upright (H, W, 3) bytes."""
    return (picture.pixels() for picture in each_picture(images))
