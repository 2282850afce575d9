"""The values of an image of over 8 bits, as its file has them.

Pillow cuts colour to 8 bits, swaps the bytes of some big-endian TIFFs and does not open others, so OpenCV reads those.
"""

import io
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as Tiff
from PIL.ExifTags import Base as Tag

_PNG_BIT_DEPTH = 24  # its offset in the file
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_JPEG_2000_BIT_DEPTH = 42  # its offset from there; the byte holds the depth less one

_BIG_TIFF = 43
_LONG = 4  # the TIFF type
_UNSIGNED = 1
_SEPARATE_PLANES = 2
_GREY = 1
_RGB = 2
_TAGS_OF_ALL_PLANES = (
    Tag.ImageWidth,
    Tag.ImageLength,
    Tag.BitsPerSample,
    Tag.Compression,
    Tag.Orientation,
    Tag.RowsPerStrip,
    Tag.Predictor,
    Tag.TileWidth,
    Tag.TileLength,
    Tag.SampleFormat,
)
_TAGS_BY_PLANE = (Tag.StripOffsets, Tag.StripByteCounts, Tag.TileOffsets, Tag.TileByteCounts)


def _first(value: Any) -> int:
    return int(value[0] if isinstance(value, tuple) else value)


def has_deep_mode(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def _netpbm_white(image: Any) -> int:
    arguments = image.tile[0][3]
    return arguments[-1] if isinstance(arguments, tuple) else 255


def is_deep(image: Any, data: bytes) -> bool:
    """`image` was opened from `data`, and is not loaded yet."""
    if image.mode not in ("RGB", "RGBA"):
        return has_deep_mode(image)
    if image.format == "PNG":
        return data[_PNG_BIT_DEPTH] == 16
    if image.format == "TIFF":
        return _first(image.tag_v2.get(Tag.BitsPerSample, 1)) == 16
    if image.format == "JPEG2000":
        return data[data.find(_JPEG_2000_START) + _JPEG_2000_BIT_DEPTH] == 15
    return image.format == "PPM" and _netpbm_white(image) > 255


def _read_with_opencv(data: bytes) -> np.ndarray:
    logging = cv2.utils.logging
    if logging.getLogLevel() > logging.LOG_LEVEL_FATAL:  # it would print a line for each tag that it does not know
        logging.setLogLevel(logging.LOG_LEVEL_FATAL)
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.itemsize == 1:
        raise ValueError("its values of over 8 bits are damaged, or stored in a way that is not supported")
    if values.ndim == 2:
        return values
    return values[..., [2, 1, 0, 3][: values.shape[2]]]  # OpenCV has blue first


def _with_directory(data: bytes, tags: Mapping[int, Sequence[int]]) -> bytes:
    """The TIFF `data`, with `tags` in place of its own."""
    order = "<" if data.startswith(b"II") else ">"
    body = data[8:] + bytes(len(data) % 2)
    entries = []
    for tag, numbers in sorted(tags.items()):
        content = struct.pack(f"{order}{len(numbers)}I", *numbers)
        if len(numbers) > 1:  # the entry then holds only their offset
            offset = 8 + len(body)
            body += content
            content = struct.pack(f"{order}I", offset)
        entries.append(struct.pack(f"{order}HHI", tag, _LONG, len(numbers)) + content)
    header = data[:2] + struct.pack(f"{order}HI", 42, 8 + len(body))
    return b"".join((header, body, struct.pack(f"{order}H", len(entries)), *entries, bytes(4)))


def tiff_values(data: bytes, tags: Tiff.ImageFileDirectory_v2) -> np.ndarray:
    """Upright."""
    count = tags.get(Tag.SamplesPerPixel, 1)
    if count == 1 or tags.get(Tag.PlanarConfiguration) != _SEPARATE_PLANES:
        return _read_with_opencv(data)
    # Both libraries garble deep colours that are stored one after the other, so each is read as a grey image.
    shared: dict[int, Sequence[int]] = {tag: [_first(tags[tag])] for tag in _TAGS_OF_ALL_PLANES if tag in tags}
    shared[Tag.PhotometricInterpretation] = [_GREY]
    planes = []
    for plane in range(min(count, 4)):
        own = dict(shared)
        for tag in tags.keys() & _TAGS_BY_PLANE:
            own[tag] = np.reshape(tags[tag], (count, -1))[plane].tolist()
        planes.append(_read_with_opencv(_with_directory(data, own)))
    return np.stack(planes, axis=-1)


def deep_tiff_tags(data: bytes) -> Tiff.ImageFileDirectory_v2 | None:
    """Those of its first page, if `data` is a deep TIFF that is plain grey or RGB."""
    if len(data) < 16 or data[:4] not in Tiff.PREFIXES:
        return None
    tags = Tiff.ImageFileDirectory_v2(data[: 16 if data[2] == _BIG_TIFF else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    layout = (tags.get(Tag.PhotometricInterpretation), tags.get(Tag.SamplesPerPixel, 1))
    has_deep_samples = _first(tags.get(Tag.BitsPerSample, 1)) in (16, 32, 64)
    return tags if has_deep_samples and layout in ((_GREY, 1), (_RGB, 3)) else None


def grey_values(image: Image.Image) -> np.ndarray:
    image.load()
    values = np.asarray(image)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _opened_tiff_values(image: Any, data: bytes) -> np.ndarray:
    if not has_deep_mode(image) or data.startswith(b"MM"):
        return tiff_values(data, image.tag_v2)
    is_unsigned = _first(image.tag_v2.get(Tag.SampleFormat, _UNSIGNED)) == _UNSIGNED
    values = grey_values(image)
    return values.view(np.uint32) if is_unsigned and image.mode == "I" else values  # Pillow's 32 bits are signed


def deep_values(image: Image.Image, data: bytes) -> np.ndarray:
    """(H, W), (H, W, 3), or (H, W, 4) with 16 bits of alpha. Only a TIFF comes upright."""
    if image.format == "TIFF":
        values = _opened_tiff_values(image, data)
    elif has_deep_mode(image):
        values = grey_values(image)
    else:
        values = _read_with_opencv(data)
    if image.mode != "RGB":
        return values
    if image.format == "PPM":  # its header says which value is white, and Pillow goes by that for grey
        return (values * (65535 / _netpbm_white(image))).round().clip(0, 65535).astype(np.uint16)
    return values[..., :3] if image.format == "TIFF" else values  # a TIFF's fourth band need not be alpha
