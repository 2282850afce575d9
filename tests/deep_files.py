"""Writes the files of over 8 bits that Pillow cannot."""

import struct
import zlib

import numpy as np

_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3}


def tiff(values, *, order="<", compressed=False, planar=False, orientation=1):
    """Of (H, W) or (H, W, 3) values of any type."""
    height, width = values.shape[:2]
    channels = 1 if values.ndim == 2 else values.shape[2]
    stored = values.astype(values.dtype.newbyteorder(order))
    strips = [plane.tobytes() for plane in (stored.transpose(2, 0, 1) if planar else [stored])]
    if compressed:
        strips = [zlib.compress(strip) for strip in strips]
    lengths = [len(strip) for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if compressed else 1],
        262: [1 if channels == 1 else 2],
        273: np.cumsum([8, *lengths[:-1]]).tolist(),
        274: [orientation],
        277: [channels],
        278: [height],
        279: lengths,
        284: [2 if planar else 1],
        339: [_SAMPLE_FORMATS[values.dtype.kind]] * channels,
    }
    body = b"".join(strips) + bytes(sum(lengths) % 2)
    entries = b""
    for tag, numbers in tags.items():
        field = struct.pack(f"{order}{len(numbers)}I", *numbers)
        if len(numbers) > 1:
            offset = 8 + len(body)
            body += field
            field = struct.pack(f"{order}I", offset)
        entries += struct.pack(f"{order}HHI", tag, 4, len(numbers)) + field
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def netpbm(values, white=65535):
    kind = b"P5" if values.ndim == 2 else b"P6"
    return b"%s %d %d %d\n" % (kind, values.shape[1], values.shape[0], white) + values.astype(">u2").tobytes()
