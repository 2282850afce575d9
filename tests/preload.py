"""What the fork server of `jobs.py` imports, so that no job has to."""

import contextlib
import gc
import importlib

from torch import nn

from lockstep.engine.hardware.precision import use_fused_kernels

MODULES = """
lockstep.train lockstep.evaluate lockstep.predict lockstep.api lockstep.engine.session
lockstep.tasks.images.setup lockstep.tasks.images.use.inference lockstep.tasks.images.objectives.single_label
lockstep.tasks.images.objectives.multi_label lockstep.tasks.images.objectives.regression lockstep.tasks.grounding.task
fsspec jinja2 matplotlib.figure matplotlib.backends.backend_svg pydantic.type_adapter
scipy.special sklearn.datasets sklearn.linear_model sklearn.metrics sklearn.model_selection
torch._dynamo torch._inductor.compile_fx torch.export torch.onnx._internal.exporter._compat
onnxscript.function_libs.torch_lib.ops optuna jobs
"""

for name in MODULES.split():
    with contextlib.suppress(ImportError):  # `make gpu-check` runs without the extras
        importlib.import_module(name)
with contextlib.suppress(ImportError):
    use_fused_kernels(nn.Identity(), "bf16")  # loads them
gc.freeze()  # or a job's first full collection would copy every page that it shares
