"""torch.compile and CUDA graphs: a pass is prepared once for each shape, and then replayed."""

import contextlib
import functools
import gc
import operator
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lockstep.engine.hardware.launcher import read_compile_options
from lockstep.support.console import log
from lockstep.support.errors import LockstepError, RunError, brief
from lockstep.support.tensors import copy_all

_NO_LIMIT = 1_000_000

_MOST_SHAPES = 8  # each keeps a copy of the inputs and of the gradients
# Replays are so cheap that the host would get seconds ahead, pile up batches, and be late for a stop.
_MOST_PASSES_QUEUED = 3


class Buffers:
    def __init__(self, network: nn.Module) -> None:
        self._places = [
            (module, name) for module in network.modules() for name, _ in module.named_buffers(recurse=False)
        ]
        self._tensors = self.current()
        self._values: list[torch.Tensor] = []

    def current(self) -> list[torch.Tensor]:
        """Looked up anew, as a module may put another tensor in a buffer's place."""
        return [getattr(module, name) for module, name in self._places]

    @property
    def were_replaced(self) -> bool:
        """Whether a buffer has become another tensor since this was made, or since `remember`."""
        return not all(map(operator.is_, self._tensors, self.current()))

    @torch.no_grad()
    def remember(self) -> None:
        if self._values and not self.were_replaced:
            copy_all(self._values, self._tensors)
        else:
            self._tensors = self.current()
            self._values = [tensor.clone() for tensor in self._tensors]

    @torch.no_grad()
    def restore(self) -> None:
        copy_all(self._tensors, self._values)
        for (module, name), tensor in zip(self._places, self._tensors, strict=True):
            setattr(module, name, tensor)


# torch.compile, set up so that a batch's kernels depend on its shape alone, and a resumed run stays exact. By default
# torch makes other kernels once it has met a second shape, and stops compiling after eight. Either way, a launch that
# starts in the middle of progressive resizing would round differently.


def compile_static(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config, exc

    options = read_compile_options()
    compile_once = functools.cache(lambda: torch.compile(function, **options))

    def call(*inputs: Any, **keywords: Any) -> Any:
        try:
            with config.patch(recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT):
                return compile_once()(*inputs, **keywords)
        except exc.TorchDynamoException as error:
            reason = str(error).split("\n\n")[0]
            raise RunError(f"torch.compile failed: {reason}\nTrain with --no-compile.") from error

    return call


# CUDA graphs: a pass is recorded once for each shape, and then replayed with one launch forward and one backward. A
# replay runs the kernels that the code would have launched, with the same random numbers, so it changes no result. To
# autograd it is one operation, which leaves accumulation, loss scaling and DDP to Accelerate.


class _Unrecordable(Exception):
    """Says what the network does that a replay would not."""


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Every pass of a graphed network runs on one stream of its own, in order with the work before and after.

    The default stream cannot be recorded, and autograd ties each parameter to the stream that first used it. All else
    stays on the default stream, where some kernels run whatever they are told, as torchvision's deformable ones did.
    """
    if stream is None:
        yield
        return
    outer = torch.cuda.current_stream()
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


@contextlib.contextmanager
def _waits_refused() -> Iterator[None]:
    """Finds a wait before recording does: torch does not recover well from a recording that failed."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise _Unrecordable("the network waits for the GPU in the middle of a pass") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _without_trace(network: nn.Module, device: torch.device) -> Iterator[Callable[[], None]]:
    """Puts buffers and generators back. Yields a check that the passes so far changed nothing on the host."""
    buffers = Buffers(network)
    buffers.remember()
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state()

    def require_unchanged_host() -> None:
        if buffers.were_replaced:
            raise _Unrecordable("the network replaces one of its buffers")
        same_in_python = random.getstate() == python_state
        same_in_numpy = all(map(np.array_equal, numpy_state, np.random.get_state()))
        same_in_torch = torch.get_rng_state().equal(torch_state)
        if not (same_in_python and same_in_numpy and same_in_torch):
            raise _Unrecordable("the network draws random numbers on the CPU")

    try:
        with torch.random.fork_rng([device]):
            yield require_unchanged_host
    finally:
        buffers.restore()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _differentiable(leaves: Sequence[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def _copy_if_tensor(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    return leaf


class _Recording:
    """The two graphs of one shape, and the tensors that they read and write."""

    def __init__(self, function: Callable[..., Any], network: nn.Module, inputs: tuple, pool: Any) -> None:
        leaves, nesting = tree_flatten(inputs)
        self.inputs = [leaf.clone() for leaf in leaves]
        arguments = tree_unflatten(self.inputs, nesting)
        device = self.inputs[0].device
        trained = _differentiable(list(network.parameters()))

        def warm_up() -> None:
            outputs = _differentiable(tree_leaves(function(*arguments)))
            torch.autograd.grad(outputs, trained, [torch.ones_like(output) for output in outputs], allow_unused=True)

        self.forward = torch.cuda.CUDAGraph()
        self.backward = torch.cuda.CUDAGraph()
        # Only this thread is held to the rules of recording: the loader's goes on pinning memory.
        options = {"pool": pool, "stream": torch.cuda.current_stream(device), "capture_error_mode": "thread_local"}
        with _without_trace(network, device):
            warm_up()  # compiles and autotunes, which may wait and draw numbers
            with _without_trace(network, device) as require_unchanged_host, _waits_refused():
                warm_up()
                require_unchanged_host()
            with torch.cuda.graph(self.forward, **options):
                self.results, self.nesting = tree_flatten(function(*arguments))
            self.output_gradients = [torch.zeros_like(output) for output in _differentiable(self.results)]
            with torch.cuda.graph(self.backward, **options):
                gradients = torch.autograd.grad(
                    _differentiable(self.results), trained, self.output_gradients, allow_unused=True
                )
        # A parameter that the pass does not use gets no gradient, and so no weight decay.
        pairs = zip(trained, gradients, strict=True)
        self.parameters = [parameter for parameter, gradient in pairs if gradient is not None]
        self.gradients = [gradient for gradient in gradients if gradient is not None]

    def replay(self, inputs: Sequence[torch.Tensor]) -> Any:
        copy_all(self.inputs, inputs)
        return tree_unflatten(list(_Replay.apply(self, *self.parameters)), self.nesting)

    def release(self) -> None:
        self.forward.reset()
        self.backward.reset()


class _Replay(torch.autograd.Function):
    """Hands out copies, since the next replay overwrites what the graphs wrote."""

    @staticmethod
    def forward(context: Any, recording: _Recording, *parameters: torch.Tensor) -> tuple[Any, ...]:
        context.recording = recording
        recording.forward.replay()
        results = [_copy_if_tensor(result) for result in recording.results]
        pairs = zip(results, recording.results, strict=True)
        context.mark_non_differentiable(
            *(copy for copy, result in pairs if isinstance(result, torch.Tensor) and not result.requires_grad)
        )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        recording = context.recording
        pairs = zip(gradients, recording.results, strict=True)
        copy_all(recording.output_gradients, [gradient for gradient, result in pairs if _differentiable([result])])
        recording.backward.replay()
        copies = torch._foreach_mul(recording.gradients, 1.0)  # far fewer launches than a clone of each
        return None, *copies


class Graphed:
    """Stands in for `function`, which takes nested tensors and runs `network` in training mode.

    Each call's backward pass must come before the next call, and both within `on_stream`.
    """

    def __init__(self, function: Callable[..., Any], network: nn.Module) -> None:
        gc.collect()  # an earlier run's graphs must not be freed in the middle of a recording
        self._function = function
        self._network = network
        self._recordings: dict[tuple, _Recording] = {}
        self._pool: Any = None  # the memory that the recordings share
        self._most_values = 0  # in the inputs of any recording
        self._has_given_up = False
        self._parameters = list(network.parameters())
        self._addresses: list[int] = []  # of the parameters, as the recordings have them
        self._queued: deque[torch.cuda.Event] = deque()

    def __call__(self, *inputs: Any) -> Any:
        leaves, nesting = tree_flatten(inputs)
        # The nesting is part of the shape, because a dict's tensors come in the order of its keys.
        shape = (str(nesting), *((leaf.shape, leaf.stride(), leaf.dtype) for leaf in leaves))
        if self._recordings and self._addresses != self._current_addresses():
            self._give_up("the optimizer moves the weights in memory")
        if shape not in self._recordings and not self._has_given_up:
            self._record(shape, inputs)
        if shape not in self._recordings:
            return self._function(*inputs)
        self._limit_queue()
        return self._recordings[shape].replay(leaves)

    def _current_addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._parameters]

    def _give_up(self, cause: str) -> None:
        self._forget()
        self._has_given_up = True
        log.warning(f"Training goes on without CUDA graphs: {cause}.")

    def _forget(self) -> None:
        for recording in self._recordings.values():
            recording.release()
        self._recordings.clear()
        self._pool = None

    def _record(self, shape: tuple, inputs: tuple) -> None:
        values = sum(leaf.numel() for leaf in tree_leaves(inputs))
        if values > self._most_values:
            self._forget()  # a larger pass cannot reuse the blocks of a smaller one, so their memory would add up
            self._most_values = values
        if len(self._recordings) == _MOST_SHAPES:
            return
        try:
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            self._recordings[shape] = _Recording(self._function, self._network, inputs=inputs, pool=self._pool)
            self._addresses = self._current_addresses()
        except LockstepError:
            raise
        except Exception as error:  # if the network itself is at fault, the plain call raises it again
            self._give_up(brief(error).rstrip("."))

    def _limit_queue(self) -> None:
        """The GPU has whole passes to work on while the host sleeps here."""
        self._queued.append(torch.cuda.Event(blocking=True))
        self._queued[-1].record()
        if len(self._queued) > _MOST_PASSES_QUEUED:
            self._queued.popleft().synchronize()
