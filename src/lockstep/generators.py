"""The global random generators of Python, NumPy and torch, from which other people's code draws."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed_host_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def host_generators_kept() -> Iterator[None]:
    """Whatever the block seeds or draws, the generators go on afterwards as if it had not run."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def device_generators_kept(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Of every device of that type, since `torch.manual_seed` seeds them all."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.random.fork_rng(range(torch.get_device_module(device).device_count()), device_type=device.type)
