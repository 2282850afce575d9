"""What a caller hands to `fit` that no flag can hold. It travels beside the settings, which store only its names."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.support.errors import UsageError

# Gets a record of metrics.jsonl, and returns True to stop the run.
Callback = Callable[[dict[str, Any]], object]

_PREFIX = "python:"
_LONGEST_SHOWN = 80
_NAMED = ("model", "data", "val_data", "transform", "loss")  # each has a setting of the same name


def names_object(value: object) -> bool:
    """Whether a setting's value stands for a caller's object."""
    return isinstance(value, str) and value.startswith(_PREFIX)


def name_of(value: object) -> str:
    """Of a function or a class, or else of the value's class."""
    while isinstance(value, functools.partial):
        value = value.func
    return value.__name__ if callable(value) and hasattr(value, "__name__") else type(value).__name__


def short_repr(value: object) -> str:
    """Its repr, short enough for a message."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to write an integer of over 4,300 digits
        return "a number of thousands of digits"
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:20]}... ({len(text):,} characters)"


def describe_value(value: object) -> str:
    """What came, for a message."""
    if isinstance(value, type):
        return f"the class {value.__name__} itself"
    if value is None or isinstance(value, str | int | float):
        return short_repr(value)
    kind = type(value).__name__
    if isinstance(value, Mapping):
        return f"a {kind} with the keys {', '.join(map(repr, value))}"
    if isinstance(value, tuple | list):
        return f"a {kind} of length {len(value)}"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {kind} of {str(value.dtype).removeprefix('torch.')} with the shape {list(value.shape)}"
    return f"an object of type {kind}"


def _require_function(value: object, where: str, expected: str, *, arguments: int | None = None) -> None:
    """`arguments` is for a function that is not tried before training, where a mistake would cost an epoch."""
    if not callable(value) or isinstance(value, type):
        raise UsageError(f"{where} takes {expected}, and got {describe_value(value)}.")
    if arguments is None:
        return
    with contextlib.suppress(ValueError):  # a built-in function may have no signature
        signature = inspect.signature(value)
        try:
            signature.bind(*range(arguments))
        except TypeError:
            raise UsageError(f"{where} takes {expected}, and got {name_of(value)}{signature}.") from None


@dataclass(frozen=True, kw_only=True)
class Objects:
    """The code that uses each object checks it further, since that takes torch."""

    model: Any = None
    data: Any = None
    val_data: Any = None
    transform: Any = None
    loss: Any = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        if self.transform is not None:
            _require_function(self.transform, "transform=", "a torchvision or albumentations pipeline")
        if self.loss is not None:
            _require_function(self.loss, "loss=", "a function of (outputs, targets), such as nn.CrossEntropyLoss()")
        if not isinstance(self.metrics, Mapping) or not all(isinstance(name, str) for name in self.metrics):
            raise UsageError(f"metrics= takes a dict of functions by name, and got {describe_value(self.metrics)}.")
        for name, function in self.metrics.items():
            _require_function(function, f"metrics[{name!r}]", "a function of (outputs, targets)", arguments=2)
        if not isinstance(self.callbacks, list | tuple):
            raise UsageError(f"callbacks= takes a list of functions, and got {describe_value(self.callbacks)}.")
        for index, callback in enumerate(self.callbacks):
            _require_function(callback, f"callbacks[{index}]", "a function of one record", arguments=1)

    @property
    def names(self) -> dict[str, str]:
        """As settings, such as `{"loss": "python:focal_loss"}`."""
        given = {keyword: getattr(self, keyword) for keyword in _NAMED}
        return {keyword: _PREFIX + name_of(value) for keyword, value in given.items() if value is not None}

    def require_all_in(self, settings: Mapping[str, Any]) -> None:
        """A stored run may name objects that this launch was not given."""
        lacking = [
            f"{keyword}={settings[keyword].removeprefix(_PREFIX)}"
            for keyword in _NAMED
            if getattr(self, keyword) is None
            and (names_object(settings[keyword]) or (keyword == "transform" and settings[keyword]))
        ]
        if lacking:
            raise UsageError(
                f"These settings need Python objects, of which only the names are stored: {', '.join(lacking)}. "
                "Call lockstep.fit with the same objects again."
            )


NO_OBJECTS = Objects()
