"""Flags that took one value in the first release, and now take several without swallowing the paths after them."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lockstep.config.fields import Mark, Setting
from lockstep.config.task_kinds import TASK_KINDS
from lockstep.console import log
from lockstep.errors import UsageError
from lockstep.ownership import is_folds_folder, is_model_folder, is_run_folder

_CHECKPOINT = "--checkpoint"


def joined_row(values: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
    return text.getvalue()


def cells_of_row(row: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([" ".join(row.splitlines())]), [])]


def _by_flag(tokens: Sequence[str], known: Mapping[str, Setting]) -> list[list[str]]:
    """Each flag with the words that follow it. The first group has those before any flag."""
    groups: list[list[str]] = [[]]
    for token in tokens:
        if token.partition("=")[0] in known:
            groups.append([])
        groups[-1].append(token)
    return groups


def _name_and_values(group: Sequence[str]) -> tuple[str, list[str]]:
    name, equals, value = group[0].partition("=")
    return name, [value, *group[1:]] if equals else list(group[1:])


def with_rows_joined(tokens: Sequence[str], known: Mapping[str, Setting], *, takes_paths: bool) -> list[str]:
    """`--label-column a b` becomes `--label-column=a,b`.

    So does `--label-column a --label-column b`, under a task that takes several. Otherwise the last flag counts.
    """
    start, *groups = _by_flag(tokens, known)
    tasks = [values for name, values in map(_name_and_values, groups) if name == "--task"]
    adds_up = bool(tasks) and any(TASK_KINDS[task].has_several_columns for task in tasks[-1] if task in TASK_KINDS)
    so_far: dict[str, list[str]] = {}
    for group in groups:
        name, values = _name_and_values(group)
        if takes_paths or Mark.ROW not in known[name].marks:
            continue
        if adds_up:
            values = list(dict.fromkeys([*so_far.get(name, []), *values]))
        elif name in so_far:
            log.warning(f"{name} is given twice, and the last one counts. For several columns, write {name} A B.")
        so_far[name] = values
        if len(values) > 1:
            if not all(map(str.strip, values)):
                raise UsageError(f"One value of {name} is empty. Give a value, or remove it.")
            group[:] = [f"{name}={joined_row(values)}"]
    return [*start, *itertools.chain(*groups)]


def _holds_models(word: str) -> bool:
    folder = Path(os.path.expanduser(word))
    return bool(word) and (is_run_folder(folder) or is_model_folder(folder) or is_folds_folder(folder))


def without_more_checkpoints(
    tokens: Sequence[str], known: Mapping[str, Setting], *, takes_paths: bool
) -> tuple[list[str], tuple[str, ...]]:
    """Takes out the values of --checkpoint after its first. Where paths may follow, those are the folders of models."""
    start, *groups = _by_flag(tokens, known)
    own = [group for group in groups if _name_and_values(group)[0] == _CHECKPOINT]
    if len(own) > 1:
        log.warning(f"{_CHECKPOINT} is given twice, and the last one counts. To average, write {_CHECKPOINT} A B.")
    more: list[str] = []
    for group in own:
        following = _name_and_values(group)[1][1:]
        more = list(itertools.takewhile(_holds_models, following)) if takes_paths else following
        first = len(group) - len(following)
        del group[first : first + len(more)]
    return [*start, *itertools.chain(*groups)], tuple(more)
