"""The words by which folders, files and cells name a split."""

import re

from lockstep.data.text import words

_TRAINING = {"train", "training", "trainval", "trn"}
_HELD_OUT = {"val", "valid", "validation", "validate", "test", "testing", "dev", "eval", "evaluation", "holdout", "tst"}
_AFFIX = re.compile(r"[0-9]+|[a-z]|set|data|dataset|images?|imgs?|dir|split|folder|files|public|private")


def split_word(name: str) -> str | None:
    """The first word of `name` that names a split, as in seg_train or testset."""
    stems = (re.sub(r"(?<=...)(set|data|images)$", "", word) for word in words(name))
    return next((stem for stem in stems if stem in _TRAINING or stem in _HELD_OUT), None)


def other_words(name: str) -> list[str]:
    """What `name` says beside a split, a number and the likes of 'images'."""
    return [word for word in words(name) if not split_word(word) and not _AFFIX.fullmatch(word)]


def names_a_split(name: str) -> bool:
    """True of train2017 and PublicTest, and not of test_tube."""
    return split_word(name) is not None and not other_words(name)


def is_training(name: str) -> bool:
    return split_word(name) in _TRAINING


def is_held_out(name: str) -> bool:
    return split_word(name) in _HELD_OUT
