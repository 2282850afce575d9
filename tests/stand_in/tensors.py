"""Tensors stay plain CPU tensors. A tag on the storage says that they are on the card."""

import collections
import contextlib
import os
import traceback
import types

import torch
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")

state = types.SimpleNamespace(device=GPU, failure=None, process=None, sync_debug_mode=0, is_recording=False)
waits = collections.Counter()  # (what, the nearest line of Lockstep's) -> times that the host would have waited
card_generator = torch.Generator()

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__", "equal"}
_READS |= {"nonzero", "unique", "masked_select", "allclose", "bincount"}
_MAY_MIX = {"_has_compatible_shallow_copy_type", "__set__", "copy_", "_foreach_copy_", "is_set_to", "__get__"}
_DRAWS = {"bernoulli", "bernoulli_", "dropout", "dropout2d", "normal_", "rand", "rand_like", "randint", "randn"}
_DRAWS |= {"randn_like", "randperm", "uniform_", "multi_head_attention_forward", "scaled_dot_product_attention"}


def _tensors_in(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def start_card():
    if state.failure:
        raise RuntimeError(state.failure)
    if os.getpid() != state.process:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def _tagged(result):
    start_card()
    for tensor in _tensors_in(result):
        if tensor.dtype == torch.float64 and state.device != GPU:
            raise TypeError(f"{state.device.type} does not support float64")
        tensor.untyped_storage().on_card = True
    return result


def wait(what):
    if state.is_recording:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    if state.sync_debug_mode == "error" and what != "synchronize":
        raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
    frames = (frame for frame, _ in traceback.walk_stack(None))
    ours = next((frame for frame in frames if "/lockstep/" in frame.f_code.co_filename), None)
    waits[what, ours and f"{ours.f_code.co_filename.rpartition('/lockstep/')[2]}:{ours.f_lineno}"] += 1


@contextlib.contextmanager
def drawing_on_card():
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(card_generator.get_state())
    try:
        yield
    finally:
        card_generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)  # "cuda" stays without an index, and so differs from a tensor's device

    device = property(lambda self: self._device)


def _is_the_card(device):
    assert device.type in (state.device.type, "cpu", "meta"), f"this machine has no {device}"
    return device.type == state.device.type


def _moved(tensor, device, *, dtype=None, non_blocking=False, copy=False, layout=None):
    to_card = on_card(tensor) if device is None else _is_the_card(device)
    crosses = to_card != on_card(tensor)
    if crosses and not non_blocking:
        wait("copy to the card" if to_card else "copy to the host")
    moved = tensor.to(dtype=dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)
    return _tagged(moved) if to_card else moved


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and on_card(tensor):
        return {"device": state.device, "is_cuda": state.device == GPU, "is_cpu": False}[name]
    return _tagged(getter(tensor)) if name == "grad" and on_card(tensor) else getter(tensor)


def _check_call_on_card(name, args, kwargs):
    tensors = _tensors_in((*args, *kwargs.values()))
    on_host = [tensor for tensor in tensors if not on_card(tensor) and tensor.ndim]  # a 0-dim one counts as a number
    is_in_place = name.endswith("_") and not name.endswith("__")
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if name in _READS:
        wait(name)
    if name in ("__getitem__", "__setitem__") and on_card(args[0]):
        if on_host or any(index.dtype == torch.bool for index in _tensors_in(args[1])):
            wait("host or mask index")
    elif name in _MAY_MIX:
        if name == "copy_" and on_host and not kwargs.get("non_blocking"):
            wait("copy_ across")
    elif on_host or (is_in_place and not on_card(tensors[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! ({name})")


def _refuse_if_deterministic(gradient):
    if torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("upsample_bicubic2d_backward_out_cuda does not have a deterministic implementation")


class Mode(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        if name in ("cpu", "cuda"):
            return _moved(args[0], CPU if name == "cpu" else GPU, non_blocking=kwargs.get("non_blocking", False))
        if name in ("to", "type_as") and isinstance(args[0], torch.Tensor):
            copy = kwargs.pop("copy", False)
            target = args[1:]
            if target and isinstance(target[0], torch.Tensor):
                target = (state.device if on_card(target[0]) else CPU, target[0].dtype, *target[1:])
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*target, **kwargs)
            if device is None or device.type != "meta":
                return _moved(args[0], device, dtype=dtype, non_blocking=non_blocking, copy=copy, layout=layout)

        there = any(map(on_card, _tensors_in((*args, *kwargs.values()))))
        goes_through_nccl = name in ("all_reduce", "all_gather", "broadcast") and kwargs.get("group") is None
        if goes_through_nccl and not there and torch.cuda.is_available():
            raise RuntimeError("No backend type associated with device type cpu")
        if there:
            _check_call_on_card(name, args, kwargs)
            if name in _MAY_MIX:
                return function(*args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            there = _is_the_card(torch.device(kwargs["device"]))
            kwargs["device"] = CPU if there else kwargs["device"]
        if there and name in ("tensor", "as_tensor", "new_tensor") and not isinstance(args[-1], torch.Tensor):
            wait("tensor from host data")
        if (generator := kwargs.get("generator")) is not None and _is_the_card(generator.device) != there:
            raise RuntimeError(f"Expected the generator to be on the tensor's device, but found {generator.device}")
        with drawing_on_card() if there and name in _DRAWS else contextlib.nullcontext():
            result = function(*args, **kwargs)
        if there and name == "interpolate" and kwargs.get("mode") == "bicubic" and result.requires_grad:
            result.register_hook(_refuse_if_deterministic)
        return _tagged(result) if there else result
