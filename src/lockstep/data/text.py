"""Cells and headers as people type them."""

import re
import unicodedata

BLANKS = " \t\u00a0\u200b\ufeff\x1a"  # with no-break and zero-width spaces, a byte order mark and DOS's end of file

_WHOLE_NUMBER = re.compile(r"'?([+-]?[0-9]{1,18})([.,]0+(?<![.,]000))?")
_SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-5]")
_MISSING = re.compile(r"|#?n[/.]?a\.?|nan|<na>|null|none|unknown|missing|-+|\?+|#[a-z/0]+[!?]", re.IGNORECASE)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TRUTH |= {"1.000": True, "1,000": True, "0.000": False, "0,000": False}  # among 0 and 1, neither is a thousand


def header_key(name: str) -> str:
    """The same for 'File name', 'file_name' and 'FILENAME'."""
    return re.sub(r"[\W_]+", "", name).casefold()


def words(name: str) -> list[str]:
    """Of 'trainSet_v2': train, set, v and 2."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)]


def whole_number(text: str) -> int | None:
    """Also as spreadsheets and NumPy write one. 1.000 is not taken, since it may be a thousand."""
    text = unicodedata.normalize("NFKC", text)
    if match := _WHOLE_NUMBER.fullmatch(text):
        return int(match[1])
    return int(float(text)) if _SCIENTIFIC.fullmatch(text) and float(text).is_integer() else None


def truth(text: str) -> bool | None:
    """None if `text` is neither a yes nor a no."""
    answer = _TRUTH.get(text.lower())
    return _TRUTH.get(str(whole_number(text))) if answer is None else answer


def is_missing(cell: str) -> bool:
    """Of an id or a fold: whether it is empty, or is what spreadsheets, pandas and people write for nothing."""
    return _MISSING.fullmatch(cell.strip()) is not None
