"""Cells and headers as people type them."""

import re

BLANKS = " \t\u00a0\u200b\ufeff\x1a"  # with no-break and zero-width spaces, a byte order mark and DOS's end of file


def header_key(name: str) -> str:
    """The same for 'File name', 'file_name' and 'FILENAME'."""
    return re.sub(r"[\W_]+", "", name).casefold()
