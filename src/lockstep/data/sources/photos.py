"""The images that a caller asks a loaded model about."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lockstep.data.in_memory import ImageLike, is_one_image, photo_of
from lockstep.data.sources.folders import unlabelled_folder


def each_photo(images: ImageLike | Iterable[ImageLike]) -> Iterator[np.ndarray]:
    """As upright (H, W, 3) bytes. `images` is one image, a folder, or any number of images."""
    listed: Any = images
    if isinstance(images, str | os.PathLike) and os.path.isdir(images):
        samples = unlabelled_folder(os.fspath(images))
        listed = map(samples.name, range(len(samples)))
    elif is_one_image(images):
        listed = [images]
    return map(photo_of, listed)
