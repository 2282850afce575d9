"""A stand-in for a CUDA card. After `install()`, the code's real `device.type == "cuda"` branches run on the CPU.

It shows that tensors are on the right device, where the host would wait, and what a graph would replay. It has no
kernels and no asynchrony, and it does not check backward passes or other threads. It needs a CUDA build of torch.
"""

import contextlib
import os
import types

import accelerate
import timm  # noqa: F401 - these look at torch.cuda as they are imported, and must see the real one
import torch
import torch._dynamo
import torchvision  # noqa: F401

from stand_in import graphs, tensors

NAME = "Stand-in GPU"


def _nothing(*args, **kwargs):
    return None


def _is_visible():
    return os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _flatten_parameters(self):
    """As cuDNN does: every weight of an RNN becomes a view of one buffer."""
    weights = self._flat_weights
    if all(isinstance(weight, torch.Tensor) and weight.is_cuda for weight in weights):
        flat = torch.cat([weight.detach().flatten() for weight in weights])
        for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.data = part.view_as(weight)


def _record_stream(tensor, stream):
    assert tensor.is_cuda, "record_stream on a CPU tensor"


def _set_sync_debug_mode(mode):
    torch._C._cuda_set_sync_debug_mode(0)  # for its warning
    tensors.state.sync_debug_mode = mode


def _install_card(capability, memory_bytes):
    cuda = torch.cuda
    # Classes, since libraries write `torch.cuda.Stream | None`.
    cuda.Stream = type("Stream", (), dict.fromkeys(("__init__", "wait_stream", "is_capturing"), _nothing))
    cuda.Event = type("Event", (), dict.fromkeys(("__init__", "record", "synchronize"), _nothing))
    answers = {
        "current_device": 0,
        "current_stream": cuda.Stream(),
        "empty_cache": None,
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        "get_device_capability": capability,
        "get_device_name": NAME,
        "max_memory_allocated": 0,
        "get_device_properties": types.SimpleNamespace(L2_cache_size=50 << 20, total_memory=memory_bytes),
        "is_current_stream_capturing": False,
        "set_device": None,
        "stream": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        setattr(cuda, name, lambda *args, _answer=answer, **kwargs: _answer)
    cuda.is_available = _is_visible
    cuda.device_count = lambda: int(_is_visible())
    cuda.is_bf16_supported = lambda including_emulation=True: including_emulation or capability >= (8, 0)
    cuda.synchronize = lambda *args: tensors.wait("synchronize")
    cuda.get_sync_debug_mode = lambda: tensors.state.sync_debug_mode
    cuda.set_sync_debug_mode = _set_sync_debug_mode
    cuda.CUDAGraph = graphs.Graph
    cuda.graph = graphs.recording
    cuda.graph_pool_handle = object
    # Optimizers and the DataLoader ask here.
    torch.accelerator.current_stream = cuda.current_stream
    torch.accelerator.current_device_index = cuda.current_device
    torch.accelerator.set_device_index = _nothing


def _install_generator():
    def get_state(*device):
        tensors.start_card()
        return tensors.card_generator.get_state()

    cuda = torch.cuda
    cuda.manual_seed = cuda.manual_seed_all = tensors.card_generator.manual_seed
    cuda.get_rng_state = get_state
    cuda.get_rng_state_all = lambda: [get_state()]
    cuda.set_rng_state_all = lambda states: cuda.set_rng_state(*states)
    cuda.set_rng_state = lambda state, *device: tensors.card_generator.set_state(state)
    torch.Generator = tensors.Generator


def _install_what_cpp_would_see_through():
    begin_autocast = torch.autocast.__init__
    group = torch._C._group_tensors_by_device_and_dtype

    def on_the_cpu(self, device_type, dtype=None, *args, **kwargs):
        begin_autocast(self, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)

    def grouped(lists, *args):
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in group(lists, *args).items()}

    torch.autocast.__init__ = on_the_cpu
    torch._C._group_tensors_by_device_and_dtype = grouped
    torch.Tensor.pin_memory = lambda self, *_: self.clone()  # also in the loader's pinning thread, which has no mode
    torch.Tensor.record_stream = _record_stream  # its argument parser would refuse the stand-in stream
    torch.nn.RNNBase.flatten_parameters = _flatten_parameters
    accelerate.utils.imports.TORCH_DISTRIBUTED_BACKENDS["cuda"] = "gloo"
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"


def install(capability=(9, 0), memory_bytes=80 << 30, failure=None):
    """With `failure`, the card is seen, and any use of it raises that message."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    tensors.state.failure = failure
    tensors.state.process = os.getpid()
    _install_card(capability, memory_bytes)
    _install_generator()
    _install_what_cpp_would_see_through()
    tensors.Mode().__enter__()


def install_mps():
    """An accelerator with no float64, on a machine where any real call of CUDA fails."""
    tensors.state.device = torch.device("mps", 0)
    tensors.state.process = os.getpid()
    generator = tensors.card_generator
    torch.backends.mps.is_available = torch.backends.mps.is_built = torch.mps.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("mps")
    torch.accelerator.current_stream = lambda *device: types.SimpleNamespace(is_capturing=_nothing)
    torch.mps.device_count = lambda: 1
    torch.mps.manual_seed = generator.manual_seed
    torch.mps.get_rng_state = lambda *device: generator.get_state()
    torch.mps.set_rng_state = lambda state, *device: generator.set_state(state)
    torch.Generator = tensors.Generator
    _install_what_cpp_would_see_through()
    tensors.Mode().__enter__()
