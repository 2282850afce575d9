"""The one decoder: any image file to upright RGB bytes."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from lockstep.errors import UsageError, brief

MAX_PIXELS = 256_000_000
# HEIC is listed so that such photos are reported as unreadable, and not passed over in silence.
EXTENSIONS = frozenset("jpg jpeg jpe jfif png webp bmp tif tiff gif ppm pgm pbm avif heic heif jp2".split())  # noqa: SIM905

# Pillow's other formats include EPS, which it hands to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BASELINE, _SCAN, _EXIF = 0xC0, 0xDA, 0xE1

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", message=".*(Corrupt EXIF|corrupt EXIF|Truncated File Read).*")


class Unreadable(Exception):
    """Says why a file gives no image."""


def has_image_extension(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in EXTENSIONS


def looks_like_image(start: bytes) -> bool:
    is_bmp = start[:2] == b"BM" and start[6:10] == bytes(4)
    return start.startswith(_SIGNATURES) or start[8:12] == b"WEBP" or is_bmp


@dataclass
class Picture:
    """Pixels, or a JPEG that is decoded on request. Either way its upright size is known."""

    source: bytes | np.ndarray
    width: int
    height: int
    orientation: int = 1
    height_offset: int = 0  # where a baseline JPEG's header holds its height

    def largest_reduction(self, at_most: float) -> int:
        """JPEGs decode quickly at a half, a quarter or an eighth of their size."""
        return next(n for n in (8, 4, 2, 1) if n <= max(at_most, 1)) if isinstance(self.source, bytes) else 1

    def pixels(self, reduction: int = 1, rows: int | None = None, fast: bool = False) -> np.ndarray:
        """(H, W, 3) bytes at 1/`reduction` of the size, of which only the first `rows` need be there.

        `fast` repeats colour samples in place of interpolating them, which validation never does.
        """
        if isinstance(self.source, np.ndarray):
            return self.source
        try:
            return self._decode_jpeg(self.source, reduction, rows, fast)
        except ValueError:
            pass  # Pillow accepts more, and says better what is wrong
        image = _decode_with_pillow(self.source, self.orientation != 1)
        return np.asarray(image.reduce(reduction) if reduction > 1 else image)

    def _decode_jpeg(self, data: bytes, reduction: int, rows: int | None, fast: bool) -> np.ndarray:
        width, height = (self.width, self.height) if self.orientation < 5 else (self.height, self.width)
        strict = True
        if rows and self.height_offset and self.orientation == 1 and data.endswith(b"\xff\xd9"):
            # A header that claims fewer rows stops the decoder there. It then warns of the unread data, so
            # the end marker stands in for its check that the file is whole.
            height, strict = min(height, rows * reduction), False
            at, view = self.height_offset, memoryview(data)
            data = b"".join((view[:at], height.to_bytes(2, "big"), view[at + 2 :]))
        shape = (-(-height // reduction), -(-width // reduction))
        least = {"min_height": shape[0], "min_width": shape[1]} if reduction > 1 else {}
        pixels = simplejpeg.decode_jpeg(data, fastupsample=fast, strict=strict, **least)
        if pixels.shape[:2] != shape:
            raise ValueError("the decoder chose another scale")
        return (
            pixels if self.orientation == 1 else np.asarray(Image.fromarray(pixels).transpose(_TURNS[self.orientation]))
        )


def _orientation(exif: Callable[[], Image.Exif]) -> int:
    try:
        value = exif().get(_ORIENTATION, 1)
    except Exception:  # damaged metadata is no reason to lose the pixels
        return 1
    return int(value) if value in range(1, 9) else 1


def _decode_with_pillow(data: bytes, exif: bool) -> Image.Image:
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        _refuse_size(*image.size)
        return upright_rgb(image) if exif else _to_rgb(image).copy()
    except Image.DecompressionBombError as error:
        raise Unreadable("it is over the limit of 256 megapixels") from error
    except Image.UnidentifiedImageError as error:
        raise Unreadable("it is not an image in a supported format" if data else "it is empty") from error
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise a dozen types on damaged files
        raise Unreadable(brief(error)) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * (255 if values.max() <= 1 else 1)).clip(0, 255).round().astype(np.uint8))
    elif image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        values = np.asarray(image)
        top = 65535 if values.max() <= 65535 else 2**31 - 1
        image = Image.fromarray((values.clip(0).astype(np.float32) * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _open_jpeg(data: bytes, exif: bool) -> Picture | None:
    """Reads a grey or three-channel JPEG's header, several times faster than Pillow."""
    at, orientation, frame = 2, 1, 0
    while at + 10 <= len(data) and data[at] == 0xFF and data[at + 1] != _SCAN:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if _BASELINE <= marker <= 0xC2:
            frame = at
        elif exif and marker == _EXIF and data[at + 4 : at + 10] == b"Exif\0\0" and orientation == 1:
            orientation = _orientation(lambda: _parse_exif(data[at + 4 : end]))  # noqa: B023 - called at once
        at = end
    if not frame or data[at : at + 2] != b"\xff\xda" or data[frame + 4] != 8 or data[frame + 9] not in (1, 3):
        return None
    height, width = data[frame + 5] << 8 | data[frame + 6], data[frame + 7] << 8 | data[frame + 8]
    if orientation > 4:
        width, height = height, width
    return Picture(data, width, height, orientation, frame + 5 if data[frame + 1] == _BASELINE else 0)


def _parse_exif(segment: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(segment)
    return exif


def _refuse_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise Unreadable(f"{width} x {height} pixels is outside the limit of 256 megapixels")


def open_picture(source: bytes | np.ndarray, exif: bool = True) -> Picture:
    if isinstance(source, bytes):
        if source[:2] == b"\xff\xd8" and (picture := _open_jpeg(source, exif)):
            _refuse_size(picture.width, picture.height)
            return picture
        source = np.asarray(_decode_with_pillow(source, exif))
    return Picture(source, source.shape[1], source.shape[0])


def upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # also turns a TIFF upright, and drops its tag
    orientation, rgb = _orientation(image.getexif), _to_rgb(image)
    return rgb if orientation == 1 else rgb.transpose(_TURNS[orientation])


def read_photo(path: str) -> np.ndarray:
    """For a file that the user named, where skipping it is no answer."""
    try:
        return read_picture(lambda _: Path(path).read_bytes(), 0).pixels()
    except Unreadable as fault:
        raise UsageError(f"Cannot read {path}: {fault}. Check the path and the file.") from None


def read_picture(read: Callable[[int], bytes | np.ndarray], index: int, exif: bool = True) -> Picture:
    try:
        return open_picture(read(index), exif)
    except OSError as error:
        raise Unreadable(error.strerror or brief(error)) from error
