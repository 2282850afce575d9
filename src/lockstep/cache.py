"""`lockstep cache`."""

import time
from collections.abc import Sequence

from lockstep.cli import run_command
from lockstep.config.checks import check_values
from lockstep.config.commands import CacheSettings
from lockstep.config.parsing import parse_flags
from lockstep.formats.caches import Entry, entries
from lockstep.support import console
from lockstep.support.console import log, print_table
from lockstep.support.errors import UsageError
from lockstep.support.files import cache_root, writing

_DAY_S = 86_400
_DEFAULT_DAYS = 30.0


def _size(found: Sequence[Entry]) -> str:
    return f"{sum(entry.bytes for entry in found) / 1e6:,.1f} MB"


def _idle_days(entry: Entry) -> float:
    return max(time.time() - entry.last_used, 0) / _DAY_S


def _list(found: list[Entry]) -> None:
    rows = [
        (entry.path.relative_to(entry.root), _size([entry]), _idle_days(entry), "yes" if entry.is_in_use else "no")
        for entry in found
    ]
    if rows:
        print_table(("Entry", "Size", "Days since use", "In use"), rows)


def _remove(found: list[Entry], *, days: float | None, most_bytes: float | None) -> None:
    left_bytes = sum(entry.bytes for entry in found)
    removed = []
    for entry in found:
        is_old = days is not None and _idle_days(entry) >= days
        is_over = most_bytes is not None and left_bytes > most_bytes
        if not (is_old or is_over):
            continue
        if entry.remove():
            removed.append(entry)
            left_bytes -= entry.bytes
        else:
            log.info(f"Kept {entry.path}, which is in use by a running job.")
    log.info(f"Removed {len(removed):,} entries, of {_size(removed)}.")


def _command(argv: Sequence[str]) -> int:
    settings = CacheSettings(**parse_flags(CacheSettings, argv, "cache"))
    check_values(settings)
    if settings.action not in (("list",), ("prune",), ("clear",)):
        raise UsageError("Give one action: lockstep cache list, lockstep cache prune or lockstep cache clear.")
    (action,) = settings.action
    has_limit = settings.days is not None or settings.max_gb is not None
    if has_limit and action != "prune":
        raise UsageError(f"--days and --max-gb are for prune. Remove them, or give prune in place of {action}.")
    console.configure()
    root = cache_root(settings.cache_dir)
    with writing(root, "Give --cache-dir a folder that you can write to."):
        if action == "list":
            _list(entries(settings.cache_dir))
        elif action == "clear":
            _remove(entries(settings.cache_dir), days=0, most_bytes=None)
        else:
            most_bytes = None if settings.max_gb is None else settings.max_gb * 1e9
            days = settings.days if has_limit else _DEFAULT_DAYS
            _remove(entries(settings.cache_dir), days=days, most_bytes=most_bytes)
        left = entries(settings.cache_dir)
    log.info(f"{root} holds {len(left):,} entries, of {_size(left)}.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
