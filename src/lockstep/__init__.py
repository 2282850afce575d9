"""Train image models with Hugging Face Accelerate. The names in `__all__` are the whole public API."""

from typing import TYPE_CHECKING, Any

from lockstep.support.errors import RunError, UsageError

if TYPE_CHECKING:
    from lockstep.api import Classifier, Grounder, Prediction, Regressor, Run, Tagger, Tags, fit, load
    from lockstep.tasks.grounding.detectors import Detector, register_detector

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "Detector",
    "Grounder",
    "Prediction",
    "Regressor",
    "Run",
    "RunError",
    "Tagger",
    "Tags",
    "UsageError",
    "fit",
    "load",
    "register_detector",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and flag errors never wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    from importlib import import_module

    module = "lockstep.tasks.grounding.detectors" if name in ("Detector", "register_detector") else "lockstep.api"
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]  # for completion in a notebook
