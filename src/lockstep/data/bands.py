"""Images of any number of bands: reads them from TIFFs and NumPy's files, and fits them to what takes three."""

import io
import logging
import math
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from lockstep.config.settings import MOST_BANDS

MOST_VALUES = 2**30  # of one image, over all its bands
_MOST_PAGES = 65_536  # tifffile writes an array with its bands last as a page a row
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NPY_START = b"\x93NUMPY"
_ZIP_START = b"PK\x03\x04"
_GREY_OR_RGB = (1, 2)  # TIFF's photometric interpretations
_ALPHAS = ((1,), (2,))  # and its extra samples
_LEAST_SHARE_OF_AN_ALPHA = 0.5  # of its pixels, that are wholly clear or wholly opaque

# Each prints a line for a file that it then refuses, or reads well.
for _name in ("tifffile", "PIL.TiffImagePlugin"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


def is_tiff(data: bytes) -> bool:
    return data.startswith(_TIFF_STARTS)


def is_array(data: bytes) -> bool:
    return data.startswith((_NPY_START, _ZIP_START))


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of a .npy file, which is left at its first value. Raises ValueError for a pickle."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never loaded, since that could run code")
    return shape, dtype


def _refuse_size(bands: int, values: int) -> None:
    if bands > MOST_BANDS:
        raise ValueError(f"its {bands:,} bands are over the limit of {MOST_BANDS:,}")
    if not 0 < values <= MOST_VALUES:
        raise ValueError(f"its {values:,} values are outside the limit of {MOST_VALUES:,} for an image")


def has_bands_first(shape: tuple[int, ...]) -> bool:
    """Of three sides, two equal ones are the image's. Otherwise the bands are the fewer."""
    first, middle, last = shape
    return first != middle and (middle == last or first < last)


def _as_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"it holds {values.dtype}, and an image holds real numbers")
    if values.dtype.kind == "b":
        return values * np.uint8(255)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _read_npy(file: IO[bytes]) -> np.ndarray:
    shape, _ = read_header(file)
    if len(shape) not in (2, 3):
        raise ValueError(f"its array has the shape {shape}, and an image has two or three sides")
    is_first = len(shape) == 3 and has_bands_first(shape)
    _refuse_size(1 if len(shape) == 2 else shape[0 if is_first else 2], math.prod(shape))
    file.seek(0)
    values = _as_numbers(np.lib.format.read_array(file, allow_pickle=False))
    return np.moveaxis(values, 0, 2) if is_first else np.atleast_3d(values)


def read_array(data: bytes) -> np.ndarray:
    """(H, W, bands), of a .npy file or an .npz of one array."""
    if data.startswith(_NPY_START):
        return _read_npy(io.BytesIO(data))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if len(names := archive.namelist()) != 1:
            raise ValueError(f"it holds {len(names)} arrays or files, and an image is one array")
        with archive.open(names[0]) as file:
            return _read_npy(file)


def encode_array(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, values, allow_pickle=False)
    return file.getvalue()


def encode_tiff(values: np.ndarray) -> bytes:
    """Of (H, W, bands) values."""
    import tifffile

    file = io.BytesIO()
    colours: Any = "rgb" if values.shape[2] == 3 else "minisblack"
    layout: Any = "contig" if values.shape[2] > 1 else None
    tifffile.imwrite(
        file, values if layout else values[..., 0], photometric=colours, planarconfig=layout, metadata=None
    )
    return file.getvalue()


def _read_page(page: Any) -> np.ndarray:
    try:
        planes = page.asarray(squeeze=False, maxworkers=1)  # by separate sample, depth, row, column and sample
    except (ImportError, ValueError) as error:
        if "imagecodecs" in str(error):
            raise ValueError("its compression needs another package. Run pip install imagecodecs") from None
        raise
    return planes.transpose(2, 3, 0, 1, 4).reshape(page.imagelength, page.imagewidth, -1)


def _is_transparency(page: Any, values: np.ndarray) -> bool:
    """Many programs mark any fourth band as alpha, so its values must look the part too."""
    if tuple(page.extrasamples) not in _ALPHAS or values.dtype.kind != "u":
        return False
    return np.isin(values[..., -1], (0, np.iinfo(values.dtype).max)).mean() >= _LEAST_SHARE_OF_AN_ALPHA


def read_tiff(data: bytes, *, unless_ordinary: bool = False) -> np.ndarray | None:
    """(H, W, bands), page after page. Previews and masks are no bands, nor are pages of another size.

    An ordinary image is one page of grey or colour, with any transparency.
    """
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data), is_ome=False) as file:
        first: Any = file.pages.first
        if len(file.pages) > _MOST_PAGES:
            raise ValueError(f"its pages are over the limit of {_MOST_PAGES:,}")
        pages: list[Any] = [page.aspage() for page in file.pages]
        size = (first.imagelength, first.imagewidth)
        pages = [page for page in pages if (page.imagelength, page.imagewidth) == size]
        pages = [first, *(page for page in pages[1:] if not (page.is_reduced or page.is_mask))]
        count = sum(page.samplesperpixel * page.imagedepth for page in pages)
        is_plain = first.photometric not in _GREY_OR_RGB or count == (1, 3)[first.photometric - 1]
        if unless_ordinary and len(pages) == 1 and (is_plain or count == 3):
            return None
        are_rows = file.is_shaped and count == len(pages) and size[1] < min(count, size[0])
        _refuse_size(size[1] if are_rows else count, count * math.prod(size))
        values = _as_numbers(np.concatenate([_read_page(page) for page in pages], axis=2))
        if unless_ordinary and len(pages) == 1 and count in (2, 4) and _is_transparency(first, values):
            return None
    return np.moveaxis(values, 2, 0) if are_rows else values


def by_threes(pixels: np.ndarray, change: Callable[[np.ndarray, list[int]], np.ndarray]) -> np.ndarray:
    """Puts (H, W, bands) bytes through what takes RGB. `change` is also told which bands it has."""
    count = pixels.shape[2]
    triples = [[min(band, count - 1) for band in range(start, start + 3)] for start in range(0, count, 3)]
    changed = [change(np.ascontiguousarray(pixels[..., bands]), bands) for bands in triples]
    return np.concatenate(changed, axis=2)[..., :count]


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Bytes with the bands last, to look at. Each colour is the mean of a third of them, so that every band shows."""
    count = pixels.shape[-1]
    if count <= 3:
        return pixels if count == 3 else np.ascontiguousarray(pixels[..., [0, count - 1, count - 1]])
    thirds = [part.mean(-1) for part in np.array_split(pixels, 3, axis=-1)]
    return np.stack(thirds, axis=-1).round().astype(np.uint8)
