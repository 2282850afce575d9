"""How many samples a pass can take, from the sizes of the device and the network, and never from free memory."""

from torch import nn

from lockstep.config.settings import OptimizerSettings
from lockstep.engine.rehearsal import Rehearsal

_USABLE_SHARE = 0.8  # the rest is for the allocator's gaps, cuDNN's workspaces and batches on their way
_RESERVED_BYTES = 1 << 30  # the CUDA context and its libraries
_COPIES_OF_WEIGHTS = 3  # the network, its scoring copy and its average
_COPIES_OF_TRAINED = 4  # the gradients, a graph's or DDP's copy of them, and Adam's two moments
_HALF_PRECISION_SHARE = 0.7  # norms, softmax and residual sums stay in fp32


def least_state_bytes(network: nn.Module, settings: OptimizerSettings) -> int:
    """What training is certain to hold, whatever the batch."""
    copies_of_weights = 3 if settings.model_ema else 2  # with the scoring copy
    copies_of_trained = 3 if settings.opt in ("adam", "adamw") else 1  # the gradients, and Adam's two moments
    parameters = list(network.parameters())
    trained = [] if settings.freeze else [parameter for parameter in parameters if parameter.requires_grad]
    weight_bytes = sum(parameter.nbytes for parameter in parameters)
    return copies_of_weights * weight_bytes + copies_of_trained * sum(parameter.nbytes for parameter in trained)


def samples_that_fit(network: Rehearsal, total_bytes: int, precision: str) -> int:
    state_bytes = _COPIES_OF_WEIGHTS * network.parameter_bytes + _COPIES_OF_TRAINED * network.trained_bytes
    room = _USABLE_SHARE * total_bytes - _RESERVED_BYTES - state_bytes
    sample_bytes = network.sample_bytes * (1 if precision == "no" else _HALF_PRECISION_SHARE)
    return max(int(room / sample_bytes), 1)
