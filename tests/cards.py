"""Runs the real scripts on a CUDA card if there is one, and else on the stand-in."""

import jobs
import pytest
import torch

HAS_CARD = torch.cuda.is_available()
HAS_BF16 = not HAS_CARD or torch.cuda.get_device_capability() >= (8, 0)  # and TF32, which came with it
needs_bf16 = pytest.mark.skipif(not HAS_BF16, reason="this card has no bf16")
needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a CUDA GPU: the stand-in has no kernels")
needs_cuda_build = pytest.mark.skipif(torch.version.cuda is None, reason="the stand-in needs a CUDA build of torch")

# Several processes share the one card, which NCCL refuses and gloo allows.
_SHARED_CARD = """
import os, torch.distributed
os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is told to use a card for each process
start_group = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **options: start_group("gloo", **options)
"""

# After the first two updates of a launch, a wait raises. Recording a graph for a new shape may wait.
NO_WAITS = """
import torch, warnings
from lockstep.engine.learner import Learner
warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
unwatched_update, updates = Learner.update, []
def watched_update(self, step, batches):
    updates.append(step)
    torch.cuda.set_sync_debug_mode("error" if len(updates) > 2 else 0)
    try:
        return unwatched_update(self, step, batches)
    finally:
        torch.cuda.set_sync_debug_mode(0)
Learner.update = watched_update
"""


def stand_in(**options):
    """A prelude."""
    return f"import stand_in; stand_in.install(**{options!r})\n"


def run(*argv, prelude="", processes=1, **options):
    if not HAS_CARD:
        prelude = stand_in() + prelude
    elif processes > torch.cuda.device_count():
        prelude = _SHARED_CARD + prelude
    return jobs.run(*argv, prelude=prelude, processes=processes, **options)
