"""Numbers that are in range, and ask for more than this machine has. Refused early where that is certain."""

import contextlib
import errno
import resource
from collections.abc import Iterator

import psutil

from lockstep.config.fields import flag
from lockstep.config.settings import TrainSettings
from lockstep.config.task_kinds import task_kind
from lockstep.support.errors import LockstepError, RunError, UsageError
from lockstep.support.machine import total_memory

_BYTES_A_PIXEL = 15  # three channels, as bytes and as floats
_BYTES_A_PILLOW_PIXEL = 4
_MOST_WASTED_BYTES = 2e9  # on pixels that are made only to be cut away
_NETWORK_SIZES = ("num_classes", "text_width", "attention_layers")
_OTHER_SIZES = ("img_size", "candidates", "batch_size", "val_batch_size", "workers")
# How torch, NumPy, OpenCV, oneDNN and the dynamic loader say it.
_SIGNS_OF_NO_MEMORY = (
    "out of memory",
    "allocate memory",
    "not enough memory",
    "bad_alloc",
    "Unable to allocate",
    "Insufficient memory",
    "failed to map segment",
)


def _memory_limit() -> float:
    """In bytes: what no process here can exceed, however idle the machine is."""
    limit = total_memory() + psutil.swap_memory().total
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    return limit if address_space == resource.RLIM_INFINITY else min(limit, address_space)


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def require_memory(least_bytes: float, subject: str, remedy: str) -> None:
    if least_bytes > (limit := _memory_limit()):
        raise UsageError(
            f"{subject} needs at least {_gigabytes(least_bytes)} of memory, and there is {_gigabytes(limit)}. {remedy}"
        )


def require_room_for_image(pixels: int, flag_and_value: str) -> None:
    require_memory(pixels * _BYTES_A_PIXEL, f"One image of {flag_and_value}", "Lower it.")


def require_room_for_crop(size: int, crop_pct: float) -> None:
    side = round(size / crop_pct)
    if crop_pct < 0.5 and side**2 * _BYTES_A_PILLOW_PIXEL > _MOST_WASTED_BYTES:
        raise UsageError(
            f"--crop-pct {crop_pct:g} would enlarge each image to {side:,} px, in "
            f"{_gigabytes(side**2 * _BYTES_A_PILLOW_PIXEL)}, to keep {size} px of it. Give a share such as 0.875."
        )


def require_room_for_padding(pad: int, *, size: int, count: int) -> None:
    """`count` images are padded at once."""
    padded_bytes = count * (size + 2 * pad) ** 2 * 3
    if pad > size and padded_bytes > _MOST_WASTED_BYTES:
        raise UsageError(
            f"--pad {pad} is more than the images' {size} px, and would take {_gigabytes(padded_bytes)} a batch. "
            f"Give a shift such as --pad {size // 8}."
        )


def smaller_network(settings: TrainSettings) -> str:
    """The remedy where the weights take the memory, whatever the batch."""
    kind = task_kind(settings.task_name)
    sizes = [f"{flag(name)} ({getattr(settings, name)})" for name in _NETWORK_SIZES if kind.takes(name)]
    remedies = [f"lower {' or '.join(sizes)}"] if sizes else []
    if kind.takes("model"):
        remedies.append("choose a smaller --model")
    return f"Make the network smaller{': ' if remedies else ''}{', or '.join(remedies)}."


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return error is not None and any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def _is_out_of_processes(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.EAGAIN)
    return "can't start new thread" in str(error) or "Too many open files" in str(error)


@contextlib.contextmanager
def exhaustion_explained() -> Iterator[None]:
    """For whatever no nearer handler has advice on."""
    flags = ", ".join(map(flag, _NETWORK_SIZES + _OTHER_SIZES))
    out_of_memory = f"Out of memory. Choose a smaller model, or lower what you gave of {flags}."
    try:
        yield
    except UsageError as error:
        if is_out_of_memory(error.__cause__):  # taken for a fault of the model or of a file
            raise UsageError(out_of_memory) from error
        raise
    except LockstepError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(out_of_memory) from error
        if _is_out_of_processes(error):
            raise RunError(
                "The system allows no more processes, threads or open files. Lower --workers or --threads."
            ) from error
        raise
