"""What `accelerate launch` asks of a job. Each request is met, or stops the job in one line."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

import yaml
from accelerate.utils import TorchDynamoPlugin, parse_flag_from_env

from lockstep.support.errors import UsageError
from lockstep.support.machine import find_launcher

_TO_SHARD = "To shard a large network, use accelerate_configs/fsdp.yaml."
_UNSUPPORTED = {"DeepSpeed": "ACCELERATE_USE_DEEPSPEED", "Megatron-LM": "ACCELERATE_USE_MEGATRON_LM"}
# By the key of the config, and what to do in its place.
_UNSUPPORTED_IN_FSDP = {
    "fsdp_offload_params": "Set it to false, and use more cards.",
    # Accelerate would recompute a block with other random numbers than its dropout drew.
    "fsdp_activation_checkpointing": "Set it to false, and give --grad-checkpointing.",
}
_ACCUMULATION = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


def wants_cpu() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_CPU")


def wants_shards() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP")


def refuse_other_engines() -> None:
    for name, variable in _UNSUPPORTED.items():
        if parse_flag_from_env(variable):
            raise UsageError(f"The launcher is set up for {name}, and Lockstep runs DDP or FSDP2. {_TO_SHARD}")
    if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise UsageError(f"Lockstep takes no parallelism_config. Remove it from the launcher's config. {_TO_SHARD}")


def check_sharding() -> None:
    """Only training shards, so other commands take any FSDP config."""
    if not wants_shards():
        return
    if os.environ.get("FSDP_VERSION", "1") != "2":
        raise UsageError("The launcher is set up for FSDP1. Set fsdp_version: 2, as accelerate_configs/fsdp.yaml does.")
    for key, remedy in _UNSUPPORTED_IN_FSDP.items():
        if parse_flag_from_env(key.upper()):
            raise UsageError(f"Lockstep does not support the launcher's {key}. {remedy}")
    if os.environ.get("FSDP_IGNORED_MODULES"):
        raise UsageError("Lockstep does not support the launcher's fsdp_ignored_modules. Remove it.")


def _read_gpu_ids() -> str | None:
    """From the launcher's command or its config, since it passes on neither "all" nor, on a CPU build, any."""
    if (launcher := find_launcher()) is None:
        return None
    from accelerate.commands.config.config_args import default_config_file

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config_file", "--config-file", default=default_config_file)
    parser.add_argument("--gpu_ids", "--gpu-ids")
    with contextlib.suppress(argparse.ArgumentError, OSError, yaml.YAMLError):
        given, _ = parser.parse_known_args(launcher.cmdline())
        ids = given.gpu_ids or yaml.safe_load(Path(given.config_file).read_bytes()).get("gpu_ids")
        return None if ids is None else str(ids)
    return None


def _asks_for_gpus() -> bool:
    ids = os.environ["CUDA_VISIBLE_DEVICES"] if "CUDA_VISIBLE_DEVICES" in os.environ else _read_gpu_ids()
    if ids is None:
        return "TORCHELASTIC_RUN_ID" in os.environ  # which the launcher starts only for accelerators
    return bool(ids) and not ids.startswith("-1")


def _is_launched() -> bool:
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ  # which `accelerate launch` always sets


def require_gpus_if_asked(device_type: str) -> None:
    if _is_launched() and device_type == "cpu" and not wants_cpu() and _asks_for_gpus():
        raise UsageError(
            "The launcher is set up for GPUs, and torch finds none. Check the driver and torch's build, or use "
            "accelerate_configs/cpu.yaml or multi_cpu.yaml."
        )


def require_processes_if_asked(processes: int, device_type: str) -> None:
    if device_type == "xla":
        raise UsageError("Lockstep does not run on XLA. Use a config for GPUs, or accelerate_configs/cpu.yaml.")
    if not _is_launched() or processes > 1 or "MASTER_ADDR" not in os.environ or "WORLD_SIZE" in os.environ:
        return
    launcher = find_launcher()
    if launcher is None or "MASTER_ADDR" not in launcher.environ():  # so the launcher set it, and not the user
        config = "multi_cpu" if device_type == "cpu" else "multi_gpu"
        raise UsageError(
            f"The launcher was asked for several processes, and started one. Use accelerate_configs/{config}.yaml, "
            "or give it --num_processes 1."
        )


def read_accumulation() -> int | None:
    text = os.environ.get(_ACCUMULATION)
    if text is not None and not (text.isdecimal() and int(text)):
        raise UsageError(f"{_ACCUMULATION} is {text!r}. Set it to 1 or more, or give --grad-accum-steps.")
    return None if text is None else int(text)


def wants_compiling() -> bool:
    return os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"


def read_compile_options() -> dict[str, Any]:
    """For `torch.compile`."""
    if not wants_compiling():
        return {"dynamic": False}
    asked = TorchDynamoPlugin()
    if asked.use_regional_compilation:
        raise UsageError("Lockstep compiles the whole network. Set dynamo_use_regional_compilation to false.")
    options = {"backend": asked.backend.value.lower(), "fullgraph": asked.fullgraph, "dynamic": bool(asked.dynamic)}
    return options if asked.mode == "default" else options | {"mode": asked.mode}
