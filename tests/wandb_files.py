"""Reads what W&B has logged offline."""

import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers."""
    data, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + HEADER : at + HEADER + length], at + HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""
