"""CUDA graphs. As on a card, a replay runs no Python of the network's, and uses the memory that was recorded."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from stand_in import tensors


class Graph:
    def __init__(self):
        self.operations = []

    def replay(self):
        assert self.operations, "replayed after reset"
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad(), tensors.drawing_on_card():
            for operation, args, kwargs, recorded in self.operations:
                for target, result in zip(recorded, tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(target, torch.Tensor) and target.data_ptr() != result.data_ptr():
                        target.copy_(result)

    def reset(self):
        self.operations = []


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # Aliases, which keep the memory and the shape that the tensors have now.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, tree_leaves(result)))
            self.graph.operations.append((operation, *aliases))
        return result


@contextlib.contextmanager
def recording(graph, pool=None, stream=None, capture_error_mode="global"):
    torch.cuda.synchronize()
    tensors.state.is_recording = True
    try:
        with _Recorder(graph):
            yield
    finally:
        tensors.state.is_recording = False
