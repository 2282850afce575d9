"""Sets a saved network up for scoring or prediction, and measures it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lockstep.config.commands import InferenceSettings
from lockstep.engine.hardware.crowding import sharing_cores
from lockstep.engine.hardware.precision import requested_precision, to_channels_last
from lockstep.engine.hardware.runtime import Runtime, keep_freed_memory
from lockstep.engine.protocol import Scorer
from lockstep.engine.scoring import Scoring


@contextlib.contextmanager
def scoring_of(scorer: Scorer, s: InferenceSettings, runtime: Runtime) -> Iterator[Scoring]:
    """With the defaults of training's validation, so that a logged score comes out again."""
    precision = requested_precision(s.mixed_precision, runtime.device)
    batch_size = s.val_batch_size or runtime.default_val_batch(scorer.image_size)
    workers = runtime.default_workers(len(scorer.val_data) <= batch_size) if s.workers is None else s.workers
    torch.set_num_threads(s.threads or runtime.default_threads(workers))
    to_channels_last(scorer.network.to(runtime.device).eval())
    with contextlib.ExitStack() as stack:
        if runtime.device.type == "cpu":
            keep_freed_memory()
            stack.enter_context(sharing_cores(torch.get_num_threads()))
        yield stack.enter_context(contextlib.closing(Scoring(scorer, runtime, batch_size, workers, precision)))


def count_flops(network: nn.Module, channels: int, size: int) -> int:
    """Of one image's forward pass. A multiply-add counts as two."""
    inputs = torch.zeros(2, channels, size, size, device=next(network.parameters()).device)
    # The counter knows the plain attention kernel, and not the CPU's fused one.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(inputs)
    return counter.get_total_flops() // 2
