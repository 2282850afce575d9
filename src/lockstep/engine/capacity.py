"""How many samples a pass can take, from the sizes of the device and the network, and never from free memory."""

from lockstep.engine.rehearsal import Rehearsal

_USABLE_SHARE = 0.8  # the rest is for the allocator's gaps, cuDNN's workspaces and batches on their way
_RESERVED_BYTES = 1 << 30  # the CUDA context and its libraries
_COPIES_OF_WEIGHTS = 3  # the network, its scoring copy and its average
_COPIES_OF_TRAINED = 4  # the gradients, a graph's or DDP's copy of them, and Adam's two moments
_HALF_PRECISION_SHARE = 0.7  # norms, softmax and residual sums stay in fp32


def samples_that_fit(network: Rehearsal, total_bytes: int, precision: str) -> int:
    state_bytes = _COPIES_OF_WEIGHTS * network.parameter_bytes + _COPIES_OF_TRAINED * network.trained_bytes
    room = _USABLE_SHARE * total_bytes - _RESERVED_BYTES - state_bytes
    sample_bytes = network.sample_bytes * (1 if precision == "no" else _HALF_PRECISION_SHARE)
    return max(int(room / sample_bytes), 1)
