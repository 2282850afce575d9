"""What must be said beside a score. Model folders and records store the words, and people are shown their meanings."""

from collections.abc import Mapping, Sequence
from typing import Any

BURSTS = "bursts"
UNCOMPARED = "uncompared"
UNKNOWN_OVERLAP = "unknown_overlap"
TEST_SPLIT = "test_split"
# These say which model a score belongs to, where the served one has trained on every label.
CROSS_VALIDATED = "cross_validated"
BEFORE_REFIT = "before_refit"
UNVALIDATED = "unvalidated"

# What each says of the score, and what to try.
_MEANINGS = {
    BURSTS: (
        "it rests on bursts",
        "Many images are shots of one scene, and their looks do not show them all, so new scenes may score lower. "
        "Name each scene in a --group-column, or give --val-data from another occasion.",
    ),
    UNCOMPARED: (
        "only ids and bytes were compared",
        "The set is too large or too far away for more, so near-copies and bursts may lie on both sides. Name related "
        "images in a --group-column.",
    ),
    UNKNOWN_OVERLAP: (
        "its overlap with training is unknown",
        "The model does not record what it trained on, the ids of its training images are not at hand, or the scored "
        "images lack the --group-column. Score it on images that are surely new.",
    ),
    TEST_SPLIT: (
        "the test split served for validation",
        "It had a say in the model, and is no longer a test. To spare it, give --val-fraction 0.1, and evaluate with "
        "--split test.",
    ),
    CROSS_VALIDATED: (
        "it is cross-validated",
        "Each image was scored by a head that was fitted without its group. The served head is fitted on them all.",
    ),
    BEFORE_REFIT: (
        "it belongs to the model in holdout/",
        "The served model was trained in the same way on those images too, and so has no score of its own.",
    ),
    UNVALIDATED: (
        "it is of training images",
        "It says nothing of new ones. For a score, give --refit in place of --val-fraction 0.",
    ),
}


def format_marks(*, skipped: int, train_overlap: int, marks: Sequence[str] = ()) -> str:
    """What follows a score on a line of the log."""
    counts = {"skipped": skipped, "train_overlap": train_overlap}
    words = [*(f"{name} {count}" for name, count in counts.items() if count), *marks]
    return "".join(f"  {word}" for word in words)


def _meanings(scored: Mapping[str, Any]) -> list[tuple[str, str]]:
    found = []
    if scored.get("train_overlap") and UNVALIDATED not in scored.get("marks", ()):
        overlap = f"{scored['train_overlap']:,} of {scored['samples']:,} validation samples overlap training"
        found.append((overlap, "It is too high. Validate on other images, or give --val-fraction in their place."))
    if scored.get("skipped"):
        found.append((f"{scored['skipped']:,} unreadable, skipped", "`lockstep check` lists the files to mend."))
    return found + [_MEANINGS.get(mark, (mark, "")) for mark in scored.get("marks", ())]


def name_marks(scored: Mapping[str, Any]) -> list[str]:
    """A phrase for each mark of a stored validation."""
    return [phrase for phrase, _ in _meanings(scored)]


def explain_marks(scored: Mapping[str, Any]) -> list[str]:
    """Likewise, with what to try."""
    return [f"Read the score with care: {phrase}. {advice}" for phrase, advice in _meanings(scored)]
