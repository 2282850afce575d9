"""Finds the image and label columns of a table."""

from collections.abc import Sequence

from lockstep.data.text import header_key
from lockstep.errors import UsageError, suggestion

IMAGE_HEADERS = ("image", "img", "path", "imagepath", "imgpath", "filepath", "filename", "file", "imagename", "imageid")
# The first two win over the rest, as in CIFAR-100's fine_label beside coarse_label.
LABEL_HEADERS = ("label", "finelabel", "labels", "class", "classname", "classid", "category", "target", "y")
SPLIT_HEADERS = ("split", "subset", "set")
NO_COLUMN = ""  # in place of a column's name, says that none is to be used


def find_column(
    names: Sequence[str], wanted: str | None, usual: Sequence[str], possible: Sequence[int], flag: str, source: object
) -> int | None:
    """The column that the user named, or else the only one of `possible` with a `usual` header, or the only one."""
    keys = [header_key(name) for name in names]
    listing = ", ".join(name or "(no header)" for name in names)
    if wanted == NO_COLUMN:
        return None
    if wanted is not None:
        if header_key(wanted) not in keys:
            raise UsageError(f"{flag} {wanted} is not in {source}.{suggestion(wanted, names)} It has: {listing}.")
        if wanted in names:  # the exact spelling wins, since two headers may have one key
            return names.index(wanted)
        return keys.index(header_key(wanted))
    preferred = usual[:2]
    for headers in (preferred, usual):
        named = [column for column in possible if keys[column] in headers]
        if len(named) == 1:
            return named[0]
    if len(possible) > 1:
        raise UsageError(
            f"{source} has several columns that could serve ({listing}). Name one with {flag}, "
            "after adding a header row if there is none."
        )
    return possible[0] if possible else None
