"""Joins related images into groups: those that share an id, copies, and bursts of one scene.

A holdout or a fold takes whole groups, an interval counts them, and a group on both sides of a split is overlap.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lockstep.config.settings import SourceSettings
from lockstep.data import identity
from lockstep.data.ids import NO_GROUPS, find_ids
from lockstep.data.look_alikes import LEAST_SHARE_IN_BURSTS, NO_LINKS, find_links
from lockstep.data.near_duplicates import components
from lockstep.data.samples import FileStore, Samples
from lockstep.formats.caches import load_or_compute_arrays
from lockstep.formats.marks import BURSTS, UNCOMPARED
from lockstep.support.console import log
from lockstep.support.errors import some

FORMAT_VERSION = 1  # of the cached links
MOST_COMPARED = 200_000  # images. Of more, only ids and bytes are used
_LARGEST_LOOSE_BURST = 30
_MOST_OF_A_CLASS = 0.8  # look-alikes that cover more are how the class looks


@dataclass(frozen=True)
class Groups:
    """Of some sets, end to end."""

    numbers: np.ndarray  # of each sample's group
    sure_numbers: np.ndarray  # likewise, without bursts
    common_bursts: np.ndarray  # pairs of samples
    facts: tuple[str, ...]  # what was joined
    marks: tuple[str, ...]  # for a score on a part of these

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "Groups":
        return cls(numbers, numbers, NO_LINKS["common_bursts"], facts=(), marks=())


class Relations(NamedTuple):
    """Of the images that are scored."""

    related: np.ndarray  # whether each surely shares a group with a training image
    groups: np.ndarray  # a number that those of one group share
    marks: Sequence[str]
    train_groups: np.ndarray


def _same_files(parts: Sequence[Samples]) -> np.ndarray:
    """Rows that repeat a path, which even --group-column none keeps together."""
    if len(parts) > 1 or not isinstance(parts[0].store, FileStore):
        return NO_LINKS["copies"]
    paths = identity.path_hashes(parts[0])
    assert paths is not None
    return identity.equal_pairs(paths)


def _can_compare(parts: Sequence[Samples]) -> bool:
    return sum(map(len, parts)) <= MOST_COMPARED and not any(samples.store.is_streamed for samples in parts)


def _compare(parts: Sequence[Samples]) -> dict[str, np.ndarray]:
    if not _can_compare(parts):
        # Across a given split, `overlap.find_shared_images` compares the bytes of a large set for less.
        return NO_LINKS | {"bytes": identity.find_same_bytes(parts) if len(parts) == 1 else NO_LINKS["copies"]}
    same_bytes = identity.find_same_bytes(parts)
    # In the order of their names, and each file once, so that any layout of one set gives the same groups.
    order = np.argsort(np.concatenate([identity.image_keys(samples) for samples in parts]), kind="stable")
    _, firsts = np.unique(components(len(order), same_bytes)[order], return_index=True)
    return find_links(parts, order[np.sort(firsts)]) | {"bytes": same_bytes}


def _links(parts: Sequence[Samples], options: SourceSettings) -> dict[str, np.ndarray]:
    if not options.uses_caches or not all(samples.store.can_be_cached for samples in parts):
        return _compare(parts)
    sources = [(samples.stamp, samples.fingerprint) for samples in parts]
    key = ascii((FORMAT_VERSION, _can_compare(parts), sources))
    return load_or_compute_arrays(options.cache_dir, "groups", key, functools.partial(_compare, parts))


def _class_sizes(parts: Sequence[Samples]) -> np.ndarray:
    """For each sample. Without classes, the whole set stands for one."""
    if parts[0].kind.holds != "class":
        return np.full(sum(map(len, parts)), sum(map(len, parts)))
    labels = np.concatenate([part.kind.strata(part.labels) for part in parts])
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return counts[classes]


def _sizes(numbers: np.ndarray) -> np.ndarray:
    """Of each sample's group."""
    return np.bincount(numbers)[numbers]


def _join_bursts(numbers: np.ndarray, pairs: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """Pair by pair, while a group stays within its samples' `largest`. Colours alone could chain a whole class."""
    leaders = list(range(numbers.max(initial=0) + 1))
    sizes = np.bincount(numbers).tolist()

    def leader_of(group: int) -> int:
        while leaders[group] != group:
            leaders[group] = group = leaders[leaders[group]]
        return group

    for (first, second), most in zip(numbers[pairs].tolist(), largest[pairs[:, 0]].tolist(), strict=True):
        first, second = sorted((leader_of(first), leader_of(second)))
        if first != second and sizes[first] + sizes[second] <= most:
            leaders[second] = first
            sizes[first] += sizes[second]
    return np.unique(np.array([leader_of(group) for group in range(len(leaders))])[numbers], return_inverse=True)[1]


def _describe_joins(what: str, joined: np.ndarray, before: np.ndarray | None = None) -> list[str]:
    """A fact, if `joined` has larger groups than there were."""
    count = np.count_nonzero(_sizes(joined) > (1 if before is None else _sizes(before)))
    return [f"{count:,} {what}"] if count else []


def find_groups(parts: Sequence[Samples], options: SourceSettings) -> Groups:
    """The labels of `parts` must mean the same."""
    count = sum(map(len, parts))
    pairs = _same_files(parts)
    if options.group_column == NO_GROUPS or not count:
        return Groups.of_numbers(components(count, pairs))

    facts = []
    for ids in find_ids(parts, options):
        own = identity.equal_pairs(ids.hashes)
        pairs = np.concatenate([pairs, own])
        twins = f" ({some(ids.twin_spellings, 2)}: each is one group)" if ids.twin_spellings else ""
        facts += _describe_joins(f"by {ids.title}{twins}", components(count, own))

    links = _links(parts, options)
    class_sizes = _class_sizes(parts)
    look_alikes = _sizes(components(count, links["copies"]))
    is_a_class = look_alikes > np.maximum(_MOST_OF_A_CLASS * class_sizes, _LARGEST_LOOSE_BURST)
    copies = np.concatenate([links["bytes"], links["copies"][~is_a_class[links["copies"][:, 0]]]])
    facts += _describe_joins("as copies or near-copies", components(count, copies))
    sure = components(count, np.concatenate([pairs, copies]))

    # Where ids or copies account for the bursts, nothing rests on finding them by their colours.
    open_bursts = links["common_bursts"][np.diff(sure[links["common_bursts"]])[:, 0] != 0]
    has_bursts = len(np.unique(open_bursts)) >= LEAST_SHARE_IN_BURSTS * count / 2
    # A class keeps two groups, so that it can be scored.
    largest = np.minimum(np.maximum(class_sizes // 4, _LARGEST_LOOSE_BURST), class_sizes - 1)
    numbers = _join_bursts(sure, np.concatenate([links["shots"], open_bursts]), largest)
    if has_bursts or not len(links["common_bursts"]):
        numbers = _join_bursts(numbers, links["bursts"], np.minimum(largest, _LARGEST_LOOSE_BURST))
    facts += _describe_joins("as likely shots of one scene", numbers, sure)

    has_bursts |= bool(is_a_class.any())
    marks = [mark for mark, applies in ((BURSTS, has_bursts), (UNCOMPARED, not _can_compare(parts))) if applies]
    return Groups(numbers, sure, open_bursts, facts=tuple(facts), marks=tuple(marks))


def log_groups(groups: Groups) -> None:
    if groups.facts:
        log.info(
            f"groups: {len(groups.numbers):,} images in {groups.numbers.max() + 1:,} groups. Joined: "
            f"{'; '.join(groups.facts)}. --group-column {NO_GROUPS} opts out."
        )


def _relations(groups: Groups, val: Samples, *, scored: np.ndarray, trained: np.ndarray) -> Relations:
    log_groups(groups)
    # Numbered in the order of their names, and so alike in any layout.
    order = np.argsort(identity.image_keys(val), kind="stable")
    _, firsts, numbers = np.unique(groups.numbers[scored][order], return_index=True, return_inverse=True)
    renumbered = np.argsort(np.argsort(firsts))[numbers][np.argsort(order)]
    related = np.isin(groups.sure_numbers[scored], groups.sure_numbers[trained])
    return Relations(related, renumbered, groups.marks, train_groups=groups.numbers[trained])


def relate_holdout(groups: Groups, whole: Samples, *, train: Samples, val: Samples) -> Relations:
    """`groups` are those of `whole`, which both were cut from."""
    return _relations(groups, val, scored=whole.places_of(val), trained=whole.places_of(train))


def relate_split(train: Samples | None, val: Samples, options: SourceSettings) -> Relations:
    """For a split that the user gave. Bursts that stay on one side of it do not bear on the score."""
    groups = find_groups([train, val] if train else [val], options)
    trained, scored = np.split(np.arange(len(groups.numbers)), [len(train or ())])
    across = groups.common_bursts[(groups.common_bursts >= len(trained)).sum(1) == 1]
    has_bursts_across = len(np.unique(across.max(1))) >= LEAST_SHARE_IN_BURSTS * len(val)
    marks = [mark for mark in groups.marks if train and (mark != BURSTS or has_bursts_across)]
    return _relations(groups, val, scored=scored, trained=trained)._replace(marks=marks)
