"""Fills in the settings that depend on the task and the hardware."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torchvision.ops import DeformConv2d

from lockstep.config.checks import idle_settings
from lockstep.config.settings import TrainSettings
from lockstep.console import log
from lockstep.engine.capacity import samples_that_fit
from lockstep.engine.hardware.precision import fastest_precision
from lockstep.engine.hardware.runtime import Runtime
from lockstep.engine.optimization import choose_rates, needs_second_derivatives
from lockstep.engine.plan import Limits, Plan, make_plan
from lockstep.engine.protocol import Task
from lockstep.engine.rehearsal import Rehearsal, always_does_the_same, rehearse
from lockstep.engine.saving.resume import FROM_HARDWARE
from lockstep.engine.schedule import default_warmup_epochs


def _limits(s: TrainSettings, task: Task, runtime: Runtime, rehearsal: Callable[[], Rehearsal | None]) -> Limits:
    ranks = runtime.ranks
    on_gpu = runtime.device.type == "cuda"
    has_batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in task.network.modules())
    least_share = 2 if has_batch_norm and not (s.sync_bn and ranks.count > 1) else 1
    most_share = None
    goes_by_memory = (on_gpu and s.batch_size is None) or s.grad_accum_steps == "auto"
    if goes_by_memory and (network := rehearsal()):
        most_share = min(ranks.gather(samples_that_fit(network, runtime.memory_bytes, s.mixed_precision)))
    return Limits(processes=ranks.count, on_gpu=on_gpu, least_share=least_share, most_share=most_share)


def _obstacle_to_graphs(s: TrainSettings, network: nn.Module, limits: Limits) -> str | None:
    if not limits.on_gpu:
        return "without a CUDA GPU"
    if needs_second_derivatives(s.opt):
        return f"with --opt {s.opt}, which takes second derivatives"
    if s.sync_bn and limits.processes > 1:
        return "with --sync-bn, which talks to the other processes in the middle of a pass"
    if any(isinstance(module, DeformConv2d) for module in network.modules()):
        return "with deformable convolutions, whose kernels a recording can miss"
    return None


def derive(s: TrainSettings, task: Task, runtime: Runtime) -> Plan:
    rehearsal = functools.cache(lambda: rehearse(task, s.freeze))  # one CPU process has no need of it
    if s.mixed_precision == "auto":
        s.mixed_precision = fastest_precision(task.network, task.image_size, runtime.device)  # type: ignore[assignment]
    limits = _limits(s, task, runtime, rehearsal=rehearsal)
    plan = make_plan(s, task.needs, len(task.train_data), limits=limits)
    choose_rates(s, task.needs, plan.batch_size)
    if s.warmup_epochs is None:
        s.warmup_epochs = default_warmup_epochs(s.sched, plan.epochs)
    for warning in idle_settings(s):
        log.warning(warning)
    if s.cuda_graphs and (obstacle := _obstacle_to_graphs(s, task.network, limits)):
        log.warning(f"--cuda-graphs does nothing {obstacle}.")
        s.cuda_graphs = False
    if s.find_unused_parameters is None and plan.processes > 1:
        seen = rehearsal() if always_does_the_same(task.network) else None
        s.find_unused_parameters = seen is None or not seen.uses_every_parameter
    s.workers = runtime.default_workers(task.needs.light_loading) if s.workers is None else s.workers
    s.threads = s.threads or runtime.default_threads(s.workers)
    s.val_batch_size = s.val_batch_size or runtime.default_val_batch(task.image_size)
    # Nodes may differ in cores. config.yaml holds one value, and all must agree on precision and batches.
    vars(s).update(runtime.ranks.broadcast({name: getattr(s, name) for name in FROM_HARDWARE}))
    torch.set_num_threads(s.threads)
    return plan
