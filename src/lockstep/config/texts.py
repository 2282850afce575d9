"""What every text and path goes through on its way in, from a flag, a recipe or a keyword."""

import os
from collections.abc import Mapping
from typing import Any

from lockstep.config.fields import Mark, Setting, settings_of
from lockstep.config.settings import TrainSettings
from lockstep.errors import UsageError

# In bytes, as Linux has them. Past these, even asking whether a file exists is an error.
_LONGEST_PATH = 4095
_LONGEST_NAME = 255


def _refuse_empty(text: str, setting: Setting) -> None:
    if text.strip() or Mark.FREE_TEXT in setting.marks:
        return
    subject = f"One of the {setting.name}" if setting.is_positional else setting.spelling
    raise UsageError(f"{subject} is empty, as it would be from a variable that is not set. Give a value, or remove it.")


def _encoded(text: str, setting: Setting) -> bytes:
    try:
        encoded = os.fsencode(text) if setting.is_path else text.encode(errors="replace")
    except UnicodeEncodeError as error:
        raise UsageError(f"{setting.spelling} holds {text[error.start]!a}, which no path can. Remove it.") from None
    if b"\0" in encoded:
        raise UsageError(f"{setting.spelling} holds a NUL character. Remove it.")
    return encoded


def _refuse_overlong(text: str, setting: Setting) -> None:
    encoded = _encoded(text, setting)
    if len(encoded) > _LONGEST_PATH:
        raise UsageError(f"{setting.spelling} is {len(encoded):,} bytes long. Give at most {_LONGEST_PATH:,}.")
    longest_name = max(map(len, encoded.split(b"/")))
    is_local = setting.is_path and "://" not in text
    if is_local and longest_name > _LONGEST_NAME and not os.path.lexists(text):  # some file systems allow more
        raise UsageError(
            f"{setting.spelling} holds a name of {longest_name:,} bytes, and a file's name has at most "
            f"{_LONGEST_NAME}. Shorten it."
        )


def _with_home(path: str, setting: Setting) -> str:
    """A shell leaves the ~ alone in `--json=~/a.json` and in quotes, and a recipe never meets a shell."""
    expanded = os.path.expanduser(path)
    if not expanded.startswith("~"):
        return expanded
    first, separator, _ = path.partition(os.sep)
    if separator and not os.path.lexists(first):
        raise UsageError(
            f"{setting.spelling} {path} starts with {first}, which is no user's home. For your own, write ~/ first."
        )
    # A name such as ~draft.csv. pathlib would take it for a user's, and positional paths are printed as typed.
    return path if setting.is_positional else os.path.abspath(path)


def checked_text(text: str, setting: Setting) -> str:
    _refuse_empty(text, setting)
    if Mark.FREE_TEXT in setting.marks:
        return text
    _refuse_overlong(text, setting)
    return _with_home(text, setting) if setting.is_path else text


def with_checked_texts(value: Any, setting: Setting, *, is_stored: bool = False) -> Any:
    """The first release took blank texts, and stored them."""
    if isinstance(value, tuple):
        return tuple(with_checked_texts(item, setting, is_stored=is_stored) for item in value)
    if not isinstance(value, str) or (is_stored and not value.strip()):
        return value
    return checked_text(value, setting)


def without_empty_texts(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The first release took an empty text for a setting that was not given."""
    known = settings_of(TrainSettings)
    return {name: None if value == "" and known[name].default is None else value for name, value in stored.items()}
