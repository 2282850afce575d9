"""Imports the Python file that the user names with --model-code."""

import importlib.util
import sys
from pathlib import Path

from lockstep.errors import UsageError
from lockstep.nets.transformers_library import without_hub_kernels


def import_user_code(path: str | None) -> None:
    if path is None:
        return
    name = f"lockstep_user_{Path(path).stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None or not Path(path).is_file():
        raise UsageError(f"--model-code {path} is not a Python file. Check the path.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # timm's registry looks the module up
    with without_hub_kernels():
        spec.loader.exec_module(module)
