"""torch.compile, set up so that a batch's kernels depend on its shape alone, and a resumed run stays exact.

By default torch makes other kernels once it has met a second shape, and stops compiling after eight. Either way, a
launch that starts in the middle of progressive resizing would round differently.
"""

from collections.abc import Callable
from typing import Any

import torch

from lockstep.errors import RunError

_NO_LIMIT = 1_000_000


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config, exc

    forward = torch.compile(function, dynamic=False)

    def call(*inputs: Any, **options: Any) -> Any:
        try:
            with config.patch(recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT):
                return forward(*inputs, **options)
        except exc.TorchDynamoException as error:
            reason = str(error).split("\n\n")[0]
            raise RunError(f"torch.compile failed: {reason}\nTrain with --no-compile.") from error

    return call
