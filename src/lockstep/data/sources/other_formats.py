"""Names what Lockstep has no reader for, and the example that turns it into something that it reads."""

import re
from collections.abc import Sequence
from pathlib import Path

from lockstep.data.decode import EXTENSIONS
from lockstep.data.sources.masks import NO_SEGMENTATION
from lockstep.support.errors import UsageError

_AS_A_DATASET = "Open it with its own library, and give lockstep.fit a Dataset, as examples/two_images.py does."
_BY_ENDING = {
    ".mat": ("a MATLAB file", "examples/table_from_matlab.py makes a table of its labels in a few lines."),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), ("a spreadsheet", "Save it as CSV.")),
    **dict.fromkeys((".h5", ".hdf5"), ("an HDF5 file", _AS_A_DATASET)),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), ("a pickle, which could run code", _AS_A_DATASET)),
    **dict.fromkeys((".tfrecord", ".tfrecords", ".tfrec"), ("a TFRecord file", _AS_A_DATASET)),
    **dict.fromkeys((".dcm", ".nii", ".nii.gz"), ("a DICOM or NIfTI scan", _AS_A_DATASET)),
}
_FEWEST_PIXELS = 64
_IMAGE = re.compile(rf"\.(?:{'|'.join(EXTENSIONS)})(?=$|[\s;,|\"'])", re.IGNORECASE)

PIXELS_IN_ROWS = "If its rows hold pixels, examples/arrays_from_csv.py makes an .npz of them in a few lines."
BAND_FILES = "Stack the bands of each image in one TIFF or .npy, or join them as examples/two_images.py does."
TWO_IMAGES = (
    "A model takes one image. To give it both, examples/two_images.py joins them in a Dataset in a few lines. If one "
    f"is a mask: {NO_SEGMENTATION}"
)


def describe_format(path: str) -> str | None:
    for ending, (what, remedy) in _BY_ENDING.items():
        if path.lower().endswith(ending):
            return f"{path} is {what}. {remedy}"
    return None


def refuse_coco(path: Path) -> UsageError:
    return UsageError(
        f"{path} is in COCO's format, with annotations apart from images. Detection is not supported. For labels of "
        "whole images, examples/table_from_coco.py makes a table in a few lines."
    )


def refuse_pixels(head: Sequence[str], path: Path) -> None:
    """For a table whose first lines name no image."""
    if head and (count := len(re.findall(r"[0-9.]+", head[-1]))) >= _FEWEST_PIXELS:
        raise UsageError(f"{path} names no image, and has rows of {count:,} numbers. {PIXELS_IN_ROWS}")


def count_images(cell: str) -> int:
    return len(_IMAGE.findall(cell))
