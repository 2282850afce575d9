"""The one decoder: any image file, of any depth, to upright bytes: RGB, or the bands that a model takes."""

import contextlib
import functools
import io
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image
from PIL import TiffImagePlugin as Tiff
from PIL.ExifTags import Base as Tag

from lockstep.data.bands import is_array, is_tiff, read_array, read_tiff
from lockstep.data.intensity import ANY_FILE, Bands, IntensityRange, Remark, typical_values, usual_range
from lockstep.support.errors import UsageError, brief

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

MAX_PIXELS = 256_000_000
# HEIC is listed so that such photos are reported as unreadable, and not passed over in silence.
EXTENSIONS = frozenset("jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm pbm avif heic heif jp2".split())  # noqa: SIM905

# Pillow's other formats include EPS, which it hands to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")  # JPEG, PNG, GIF, and TIFF in both byte orders

_ORIENTATION_TAG = 0x0112
_UPRIGHT = 1
_SIDEWAYS = (5, 6, 7, 8)  # these swap width and height
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A JPEG's header is a series of segments. Each has 0xFF, a marker byte, and a two-byte length that counts itself.
_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_BASELINE_FRAME = 0xC0
_PROGRESSIVE_FRAME = 0xC2  # 0xC1, between the two, is an extended baseline frame
_SCAN = 0xDA
_EXIF = 0xE1
# Offsets from the start of a segment.
_PAYLOAD = 4
_FRAME_BIT_DEPTH = 4
_FRAME_HEIGHT = 5
_FRAME_WIDTH = 7
_FRAME_CHANNELS = 9
_SEGMENT_HEAD_BYTES = 10  # covers those fields of a frame, and the signature of an EXIF segment

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", message=".*(Corrupt EXIF|corrupt EXIF|Truncated File Read).*")


# The values of an image of over 8 bits, as its file has them. Pillow cuts colour to 8 bits, swaps the bytes of some
# big-endian TIFFs and does not open others, so OpenCV reads those.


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


def _read_tiff_values(image: Any, data: bytes) -> np.ndarray:
    if not has_deep_mode(image) or data.startswith(b"MM"):
        return tiff_values(data, image.tag_v2)
    is_unsigned = _first(image.tag_v2.get(Tag.SampleFormat, _UNSIGNED)) == _UNSIGNED
    values = grey_values(image)
    return values.view(np.uint32) if is_unsigned and image.mode == "I" else values  # Pillow's 32 bits are signed


def deep_values(image: Image.Image, data: bytes) -> np.ndarray:
    """(H, W), (H, W, 3), or (H, W, 4) with 16 bits of alpha. Only a TIFF comes upright."""
    if image.format == "TIFF":
        values = _read_tiff_values(image, data)
    elif has_deep_mode(image):
        values = grey_values(image)
    else:
        values = _read_with_opencv(data)
    if image.mode != "RGB":
        return values
    if image.format == "PPM":  # its header says which value is white, and Pillow goes by that for grey
        return (values * (65535 / _netpbm_white(image))).round().clip(0, 65535).astype(np.uint16)
    return values[..., :3] if image.format == "TIFF" else values  # a TIFF's fourth band need not be alpha


class Unreadable(Exception):
    """Says why a file gives no image."""


def has_image_extension(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in EXTENSIONS


def has_array_extension(name: str) -> bool:
    return name[-4:].lower() in (".npy", ".npz")


def looks_like_image(start: bytes) -> bool:
    is_webp = start[8:12] == b"WEBP"
    is_bmp = start[:2] == b"BM" and start[6:10] == bytes(4)  # text may begin with BM, but lacks the reserved zeros
    return start.startswith(_SIGNATURES) or is_webp or is_bmp


@dataclass
class Picture:
    """Pixels, or a JPEG that is decoded on request. Either way its upright size is known."""

    source: bytes | np.ndarray
    width: int
    height: int
    orientation: int = _UPRIGHT
    height_offset: int = 0  # where a baseline JPEG's header holds its height; 0 for any other picture
    remarks: int = 0  # a sum of Remarks
    values: np.ndarray | None = None  # those of a deep image before an intensity range made them bytes, without alpha

    def largest_reduction(self, at_most: float) -> int:
        """JPEGs decode quickly at a half, a quarter or an eighth of their size."""
        if not isinstance(self.source, bytes):
            return 1
        return next(reduction for reduction in (8, 4, 2, 1) if reduction <= max(at_most, 1))

    def pixels(self, reduction: int = 1, rows: int | None = None, fast: bool = False) -> np.ndarray:
        """(H, W, 3 or bands) bytes at 1/`reduction` of the size, of which only the first `rows` need be there.

        `fast` repeats colour samples in place of interpolating them, which validation never does.
        """
        if isinstance(self.source, np.ndarray):
            return self.source
        try:
            return self._decode_jpeg(self.source, reduction, rows=rows, fast=fast)
        except ValueError:
            pass  # Pillow accepts more, and says better what is wrong
        pixels = _decode_file(self.source, exif=self.orientation != _UPRIGHT, intensity=None).pixels()
        return np.asarray(Image.fromarray(pixels).reduce(reduction)) if reduction > 1 else pixels

    def decoded(self) -> "Picture":
        """One whose `pixels` cannot fail."""
        return Picture(self.pixels(), self.width, self.height, remarks=self.remarks)

    def _decode_jpeg(self, data: bytes, reduction: int, rows: int | None, fast: bool) -> np.ndarray:
        if self.orientation in _SIDEWAYS:
            stored_width = self.height
            stored_height = self.width
        else:
            stored_width = self.width
            stored_height = self.height
        strict = True
        if rows and self.height_offset and self.orientation == _UPRIGHT and data.endswith(_END_OF_IMAGE):
            # A header that claims fewer rows stops the decoder there. It then warns of the unread data, so
            # the end marker stands in for its check that the file is whole.
            stored_height = min(stored_height, rows * reduction)
            strict = False
            view = memoryview(data)  # so that the file is copied once, by the join
            offset = self.height_offset
            data = b"".join((view[:offset], stored_height.to_bytes(2, "big"), view[offset + 2 :]))
        # The decoder rounds a reduced size up, and picks the smallest scale that gives the least size asked for.
        height = (stored_height + reduction - 1) // reduction
        width = (stored_width + reduction - 1) // reduction
        least_size = {"min_height": height, "min_width": width} if reduction > 1 else {}
        pixels = simplejpeg.decode_jpeg(data, fastupsample=fast, strict=strict, **least_size)
        if pixels.shape[:2] != (height, width):
            raise ValueError("the decoder chose another scale")
        if self.orientation == _UPRIGHT:
            return pixels
        return np.asarray(Image.fromarray(pixels).transpose(_TURNS[self.orientation]))


def _orientation(read_exif: Callable[[], Image.Exif]) -> int:
    try:
        value = read_exif().get(_ORIENTATION_TAG, _UPRIGHT)
    except Exception:  # damaged metadata is no reason to lose the pixels
        return _UPRIGHT
    return int(value) if value in range(1, 9) else _UPRIGHT


def _apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == _UPRIGHT else image.transpose(_TURNS[orientation])


def _picture_of(image: Image.Image, remarks: int) -> Picture:
    return Picture(np.asarray(image), image.width, image.height, remarks=remarks)


def _scale_to_bytes(values: np.ndarray, intensity: IntensityRange, orientation: int = _UPRIGHT) -> Picture:
    """Of a deep image's (H, W), (H, W, 3) or (H, W, 4) values."""
    has_alpha = values.shape[2:] == (4,)
    colours = values[..., :3] if has_alpha else values
    levels = intensity.to_bytes(colours)
    if has_alpha:
        levels = np.dstack([levels, (values[..., 3] >> 8).astype(np.uint8)])
    picture = _picture_of(_apply_orientation(_to_rgb(Image.fromarray(levels)), orientation), Remark.DEEP)
    picture.values = colours
    typical = typical_values(colours)
    if intensity.misses(typical):
        picture.remarks |= Remark.OUTSIDE_RANGE
    elif intensity.flattens(typical):
        picture.remarks |= Remark.FLATTENED
    return picture


def _has_more_frames(image: Image.Image) -> bool:
    try:
        # The other pictures in a camera's JPEG are previews.
        return image.format != "MPO" and getattr(image, "is_animated", False)
    except Exception:  # a GIF is searched for its second frame, and damage there does not spoil the first
        return False


def _decode_opened(image: Image.Image, data: bytes, *, exif: bool, intensity: IntensityRange | None) -> Picture:
    _refuse_size(*image.size)
    has_depth = is_deep(image, data)
    if has_depth and intensity:
        values = deep_values(image, data)
        is_to_turn = exif and image.format != "TIFF"
        read_exif = functools.partial(Image.Image.getexif, image)  # a PNG's own method would decode it again
        picture = _scale_to_bytes(values, intensity, _orientation(read_exif) if is_to_turn else _UPRIGHT)
    else:
        picture = _picture_of(upright_rgb(image) if exif else _to_rgb(image), Remark.DEEP if has_depth else 0)
    if _has_more_frames(image):
        picture.remarks |= Remark.MORE_FRAMES
    if image.format == "TIFF" and getattr(image, "tag_v2", {}).get(Tag.ExtraSamples, image.mode in ("LA", "RGBA")):
        picture.remarks |= Remark.BANDS
    return picture


def _read_any_bands(data: bytes, exif: bool) -> np.ndarray:
    """(H, W, bands). An alpha counts as one."""
    if is_array(data):
        return read_array(data)
    if is_tiff(data) and (values := read_tiff(data)) is not None:
        return values
    image = _open_with_pillow(data)
    _refuse_size(*image.size)
    if is_deep(image, data):
        return np.atleast_3d(deep_values(image, data))
    turned = _apply_orientation(image, _orientation(image.getexif) if exif else _UPRIGHT)
    return np.atleast_3d(np.asarray(turned if turned.mode in ("L", "LA", "RGBA") else turned.convert("RGB")))


def _decode_bands(values: np.ndarray, bands: Bands, remarks: int = 0) -> Picture:
    picked = bands.pick(values)
    return Picture(bands.to_bytes(picked), values.shape[1], values.shape[0], remarks=remarks, values=picked)


def _decode_unchosen_bands(values: np.ndarray, intensity: IntensityRange | None) -> Picture:
    count = values.shape[2]
    if intensity is not ANY_FILE:
        raise Unreadable(f"it has {count} bands, and the model takes RGB. Choose three with --bands, or train on them")
    return _decode_bands(values, Bands.of(range(1, count + 1), count, [ANY_FILE] * count), Remark.BANDS)


def _decode_array(values: np.ndarray, intensity: IntensityRange | None) -> Picture:
    if values.shape[2] not in (1, 3):
        return _decode_unchosen_bands(values, intensity)
    values = np.ascontiguousarray(values[..., 0] if values.shape[2] == 1 else values)
    if values.dtype == np.uint8:
        return _picture_of(_to_rgb(Image.fromarray(values)), 0)
    return _scale_to_bytes(values, intensity or usual_range(values.dtype.kind == "f", np.nan_to_num(values).max()))


def _decode_other_tiff(data: bytes, intensity: IntensityRange) -> Picture | None:
    """One that Pillow does not open, such as of 64-bit or coloured floats."""
    if (tags := deep_tiff_tags(data)) is None:
        return None
    _refuse_size(tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
    picture = _scale_to_bytes(tiff_values(data, tags), intensity)
    if tags.next:
        picture.remarks |= Remark.MORE_FRAMES
    return picture


@contextlib.contextmanager
def _faults_as_unreadable() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise Unreadable("it is over the limit of 256 megapixels") from error
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise a dozen types on damaged files
        raise Unreadable(brief(error)) from error


def _open_with_pillow(data: bytes) -> Image.Image:
    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.UnidentifiedImageError as error:
        raise Unreadable("it is not an image in a supported format" if data else "it is empty") from error


def _decode_tiff(data: bytes, *, exif: bool, intensity: IntensityRange | None) -> Picture:
    """A model that takes RGB gets the first page's colours, where Pillow can give them."""
    if intensity is ANY_FILE and (values := read_tiff(data, unless_ordinary=True)) is not None:
        return _decode_unchosen_bands(values, intensity)
    try:
        image = _open_with_pillow(data)
    except Unreadable:
        if intensity and (picture := _decode_other_tiff(data, intensity)):
            return picture
        values = read_tiff(data)
        assert values is not None
        return _decode_array(values, intensity)
    return _decode_opened(image, data, exif=exif, intensity=intensity)


def _decode_file(data: bytes, *, exif: bool, intensity: IntensityRange | None) -> Picture:
    with _faults_as_unreadable():
        if isinstance(intensity, Bands):
            return _decode_bands(_read_any_bands(data, exif), intensity)
        if is_array(data):
            return _decode_array(read_array(data), intensity)
        if is_tiff(data):
            return _decode_tiff(data, exif=exif, intensity=intensity)
        return _decode_opened(_open_with_pillow(data), data, exif=exif, intensity=intensity)


def _to_rgb(image: Image.Image) -> Image.Image:
    """A deep image gets here only if there is no intensity range. Stored models depend on this arithmetic."""
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        scale = 255 if values.max() <= 1 else 1  # floats run to 1 or to 255
        image = Image.fromarray((values * scale).clip(0, 255).round().astype(np.uint8))
    elif image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values = np.asarray(image)
        white = 65535 if values.max() <= 65535 else 2**31 - 1  # 16 bits, or signed 32
        image = Image.fromarray((values.clip(0).astype(np.float32) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image


def _open_jpeg(data: bytes, exif: bool) -> Picture | None:
    """Reads a grey or three-channel JPEG's header, several times faster than Pillow."""
    orientation = _UPRIGHT
    frame = 0  # where the segment that holds the size starts, once it is found
    start = len(_START_OF_IMAGE)
    while start + _SEGMENT_HEAD_BYTES <= len(data) and data[start] == 0xFF and data[start + 1] != _SCAN:
        marker = data[start + 1]
        length = data[start + 2] << 8 | data[start + 3]
        end = start + 2 + length
        if _BASELINE_FRAME <= marker <= _PROGRESSIVE_FRAME:
            frame = start
        elif exif and marker == _EXIF and orientation == _UPRIGHT and data.startswith(b"Exif\0\0", start + _PAYLOAD):
            orientation = _orientation(functools.partial(_parse_exif, data[start + _PAYLOAD : end]))
        start = end
    if not frame or data[start : start + 2] != _START_OF_SCAN:
        return None
    if data[frame + _FRAME_BIT_DEPTH] != 8 or data[frame + _FRAME_CHANNELS] not in (1, 3):
        return None
    stored_height = data[frame + _FRAME_HEIGHT] << 8 | data[frame + _FRAME_HEIGHT + 1]
    stored_width = data[frame + _FRAME_WIDTH] << 8 | data[frame + _FRAME_WIDTH + 1]
    height_offset = frame + _FRAME_HEIGHT if data[frame + 1] == _BASELINE_FRAME else 0
    if orientation in _SIDEWAYS:
        return Picture(
            data, width=stored_height, height=stored_width, orientation=orientation, height_offset=height_offset
        )
    return Picture(data, width=stored_width, height=stored_height, orientation=orientation, height_offset=height_offset)


def _parse_exif(segment: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(segment)
    return exif


def _refuse_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise Unreadable(f"{width} x {height} pixels is outside the limit of 256 megapixels")


def open_picture(source: bytes | np.ndarray, exif: bool = True, intensity: IntensityRange | None = None) -> Picture:
    """`source` is a file's content, finished bytes, or a deep image's values. `intensity` changes no 8-bit value."""
    if isinstance(source, bytes):
        if source[:2] == _START_OF_IMAGE and not isinstance(intensity, Bands) and (picture := _open_jpeg(source, exif)):
            _refuse_size(picture.width, picture.height)
            return picture
        return _decode_file(source, exif=exif, intensity=intensity)
    if source.dtype == np.uint8:
        return Picture(source, source.shape[1], source.shape[0])
    if intensity:
        return _scale_to_bytes(source, intensity)
    return _picture_of(_to_rgb(Image.fromarray(source)), Remark.DEEP)


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # also turns a TIFF upright, and drops its tag
    return _apply_orientation(_to_rgb(image), _orientation(image.getexif))


def upright_values(image: Image.Image) -> np.ndarray:
    """Of an image in one of Pillow's deep modes."""
    image.load()
    return grey_values(_apply_orientation(image, _orientation(image.getexif)))


def require_picture(path: str, intensity: IntensityRange | None = None) -> Picture:
    """Decoded. For a file that the user named, where skipping it is no answer."""
    try:
        return read_picture(lambda _: Path(path).read_bytes(), 0, intensity=intensity).decoded()
    except Unreadable as fault:
        raise UsageError(f"Cannot read {path}: {fault}. Check the path and the file.") from None


def read_photo(path: str) -> np.ndarray:
    return require_picture(path).pixels()


def read_picture(
    read: Callable[[int], bytes | np.ndarray], index: int, exif: bool = True, *, intensity: IntensityRange | None = None
) -> Picture:
    try:
        return open_picture(read(index), exif, intensity)
    except OSError as error:
        raise Unreadable(error.strerror or brief(error)) from error
