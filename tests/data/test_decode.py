import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from lockstep.data.decode import Unreadable, open_picture

GRADIENT = np.stack([*np.meshgrid(np.arange(64) * 4, np.arange(48) * 5), np.full((48, 64), 90)], -1).astype(np.uint8)


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, kind, **options)
    return buffer.getvalue()


def decoded(data):
    picture = open_picture(data)
    pixels = picture.pixels()
    assert pixels.shape == (picture.height, picture.width, 3)
    assert pixels.dtype == np.uint8
    return pixels.astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(GRADIENT, kind, exif=exif)
    assert np.array_equal(decoded(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
    assert decoded(data).shape[0] == (48 if orientation < 5 else 64)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("P", "PNG", {}),
        ("P", "GIF", {}),
        ("RGB", "BMP", {}),
        ("RGB", "WEBP", {}),
        ("CMYK", "TIFF", {}),
    ],
)
def test_formats_keep_their_colours(mode, kind, options):
    image = Image.fromarray(GRADIENT).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert np.abs(decoded(encoded(image, kind, **options)) - GRADIENT).mean() < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_grey(kind):
    assert np.abs(decoded(encoded(GRADIENT[..., 0], kind)) - GRADIENT[..., :1]).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled(kind):
    assert (decoded(encoded(GRADIENT[..., 0].astype(np.uint16) * 257, kind)) == GRADIENT[..., :1]).all()


def test_transparency_is_on_white():
    assert decoded(encoded(Image.new("RGBA", (2, 2), (0, 0, 255, 128)), "PNG"))[0, 0].tolist() == [127, 127, 255]
    assert (decoded(encoded(Image.new("LA", (2, 2), (0, 0)), "PNG")) == 255).all()
    assert (decoded(encoded(Image.new("P", (2, 2), 0), "PNG", transparency=0)) == 255).all()


@pytest.mark.parametrize("rows", [None, 4])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_truncated_file_is_unreadable_whatever_the_crop(kind, rows):
    data = encoded(np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8), kind)
    with pytest.raises(Unreadable, match="truncated"):
        open_picture(data[: len(data) // 2]).pixels(rows=rows)


@pytest.mark.parametrize("data", [b"", b"text", b"\xff\xd8\xff", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"])
def test_other_files_are_unreadable(data):
    with pytest.raises(Unreadable):
        decoded(data)


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_decoding_only_the_top_gives_the_same_rows(reduction):
    picture = open_picture(encoded(np.random.default_rng(0).integers(0, 255, (333, 211, 3), np.uint8), "JPEG"))
    top = picture.pixels(reduction, rows=17, fast=True)
    assert len(top) == 17
    assert np.array_equal(top, picture.pixels(reduction, fast=True)[:17])


@pytest.mark.parametrize("side", [17_000, 60_000])
def test_over_256_megapixels_is_refused_from_the_header(side):
    jpeg, png = bytearray(encoded(GRADIENT, "JPEG")), bytearray(encoded(GRADIENT, "PNG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    tracemalloc.start()
    for data in (jpeg, png):
        with pytest.raises(Unreadable, match="256 megapixels"):
            open_picture(bytes(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
