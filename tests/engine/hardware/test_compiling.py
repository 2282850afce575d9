import functools

import torch
from jobs import run

from lockstep.engine.hardware.graphs import compile_static


def test_every_size_gets_kernels_of_its_own(monkeypatch):
    shapes = []

    def backend(graph, inputs):
        shapes.append([tuple(x.shape) if isinstance(x, torch.Tensor) else "symbolic" for x in inputs])
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    forward, sizes = compile_static(torch.nn.ReLU()), range(16, 112, 8)
    for size in [*sizes, *sizes]:
        assert torch.equal(forward(-torch.ones(2, size)), torch.zeros(2, size))
    assert shapes == [[(2, size)] for size in sizes]


def test_a_missing_compiler_names_the_remedy(quick, tmp_path):
    absent = f"from torch._inductor import config; config.cpp.cxx = ({str(tmp_path / 'absent')!r},)"
    options = {"prelude": absent, "env": {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}}
    flags = [*quick, "--model", "test_resnet", "--compile", "--resume", "auto", "--output", tmp_path / "run"]
    run(*flags, **options).refused("C++ compiler", "--no-compile", code=1)
    run(*flags, "--no-compile", "--epochs", "1", **options).ok()
