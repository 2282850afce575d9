"""Words to ids, and word vectors in GloVe's text format."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from lockstep.errors import UsageError
from lockstep.files import open_text
from lockstep.tasks.grounding.data.referring import words_of

SPECIAL = ("PAD", "UNK", "CLS")  # in capitals, which no lower-cased word can match
_PADDING = 0
UNKNOWN = 1


class Vocabulary:
    def __init__(self, words: Sequence[str], max_tokens: int) -> None:
        self.words = list(words)
        self.max_tokens = max_tokens
        self._ids = {word: index for index, word in enumerate(words)}

    @classmethod
    def of(cls, phrases: Iterable[str], max_tokens: int) -> "Vocabulary":
        words = {word for phrase in phrases for word in words_of(phrase)}
        return cls([*SPECIAL, *sorted(words)], max_tokens)

    def unknown_words(self, phrase: str) -> list[str]:
        return [word for word in words_of(phrase) if word not in self._ids]

    def encode(self, phrases: Iterable[str]) -> np.ndarray:
        """(phrases, tokens) ids, padded with zeros to the longest of them."""
        rows = [[self._ids.get(word, UNKNOWN) for word in words_of(phrase)[: self.max_tokens]] for phrase in phrases]
        longest = max(map(len, rows), default=0)
        padded = [row + [_PADDING] * (longest - len(row)) for row in rows]
        return np.array(padded, np.int64).reshape(len(rows), longest)  # two dimensions, even with no phrases


def read_word_vectors(path: Path, words: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """A row for each of `words`, and the words that the file lacks, whose rows are zero."""
    wanted = {word: index for index, word in enumerate(words) if word not in SPECIAL}
    vectors = None
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if vectors is None:
                fields = line.split()
                if not fields or (len(fields) == 2 and all(field.isdecimal() for field in fields)):
                    continue  # word2vec's header of two counts
                vectors = np.zeros((len(words), len(fields) - 1), np.float32)
            # Most lines are not wanted, so only the start is split to find the word.
            start = line[:200].split(None, 1)
            if not start or start[0] not in wanted:
                continue
            fields = line.split()
            width = vectors.shape[1]
            if len(fields) > width + 1 and not _is_number(fields[1]):
                continue  # glove.840B has entries such as "at name@domain.com"
            if len(fields) != width + 1 or not width or not all(map(_is_number, fields[1:])):
                raise UsageError(f"{path}, line {number} is not a word and {width} numbers. Is the file whole?")
            vectors[wanted.pop(fields[0])] = fields[1:]
    found_none = len(wanted) == len(words) - len(SPECIAL)
    if vectors is None or found_none:
        raise UsageError(f"--word-vectors {path} has none of the phrases' words. Give a file in GloVe's text format.")
    return vectors, list(wanted)


def _is_number(text: str) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False
