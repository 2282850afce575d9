"""Imports transformers, which is an extra."""

from typing import Any

from lockstep.errors import missing_extra


def import_transformers(needed_by: str, extra: str = "transformers") -> Any:
    try:
        import transformers
    except ImportError as error:
        raise missing_extra(needed_by, extra) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
