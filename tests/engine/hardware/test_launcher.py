"""Each kind of file that `accelerate config` writes, through Accelerate's own launcher."""

import json
import os

import pytest
import torch
import yaml
from jobs import ROOT, free_port, run, shell

from lockstep.support import machine

ONE = {"distributed_type": "NO", "num_processes": 1}
TWO = {"num_processes": 2}
FSDP = {"distributed_type": "FSDP", "num_processes": 2, "gpu_ids": "-1,-1"}
FSDP2 = {"fsdp_version": 2, "fsdp_reshard_after_forward": True}
EAGER = {**ONE, "use_cpu": True, "dynamo_config": {"dynamo_backend": "EAGER", "dynamo_use_fullgraph": True}}

# The config, further flags, and the words of the summary or of the refusal.
HONOURED = {
    "cpu": ({**ONE, "use_cpu": True}, "", "processes  1,"),
    "any device": (ONE, "", "processes  1,"),
    "our multi_cpu": ("multi_cpu", "", "processes  2,"),
    "bf16": ({**ONE, "use_cpu": True, "mixed_precision": "bf16"}, "", "precision  bf16"),
    "affinity": ({**ONE, "use_cpu": True, "enable_cpu_affinity": True, "debug": True}, "", "processes  1,"),
    "dynamo": (EAGER, "", "compiled by eager"),
    "dynamo, overruled": ({**EAGER, "dynamo_config": {"dynamo_backend": "TVM"}}, "--no-compile", "processes  1,"),
}
REFUSED = {
    "multi_cpu": ({**TWO, "distributed_type": "MULTI_CPU", "use_cpu": True}, "accelerate_configs/multi_cpu.yaml"),
    "one gpu": ({**ONE, "gpu_ids": "0"}, "torch finds none"),
    "our multi_gpu": ("multi_gpu", "torch finds none"),
    "our fsdp": ("fsdp", "torch finds none"),
    **{
        kind: ({**TWO, "distributed_type": f"MULTI_{kind}"}, "torch finds none")
        for kind in ("XPU", "NPU", "MLU", "HPU", "MUSA", "SDAA")
    },
    "fp16": ({**ONE, "use_cpu": True, "mixed_precision": "fp16"}, "fp16 needs a GPU"),
    "fsdp1": ({**FSDP, "fsdp_config": {"fsdp_version": 1}}, "fsdp_version: 2"),
    "fsdp2 on cpus": ({**FSDP, "fsdp_config": FSDP2}, "FSDP needs GPUs"),
    "offload": ({**FSDP, "fsdp_config": FSDP2 | {"fsdp_offload_params": True}}, "fsdp_offload_params"),
    "recomputing": ({**FSDP, "fsdp_config": FSDP2 | {"fsdp_activation_checkpointing": True}}, "--grad-checkpointing"),
    "tensor parallel": (
        {**FSDP, "fsdp_config": FSDP2, "parallelism_config": {"parallelism_config_tp_size": 2}},
        "parallelism_config",
    ),
    "regional": (
        {**EAGER, "dynamo_config": {"dynamo_backend": "EAGER", "dynamo_use_regional_compilation": True}},
        "dynamo_use_regional_compilation",
    ),
}
# The launcher itself stops without their packages, so these give what it would export.
OTHER_ENGINES = {
    "DeepSpeed": ({"ACCELERATE_USE_DEEPSPEED": "true"}, "fsdp.yaml"),
    "Megatron-LM": ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "fsdp.yaml"),
    "fp8": ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "bf16"),
}

# Writes down what the launcher would start, in place of starting it.
RECORDING = """
import json, os
from accelerate.commands import launch
def record(environment, count):
    print(json.dumps([environment, count]), flush=True)
launch._run_subprocess = lambda command, environment, quiet: record(environment, 1)
launch._run_torchrun = lambda args: record(dict(os.environ, TORCHELASTIC_RUN_ID="none"), int(args.nproc_per_node))
launch.main()
os._exit(0)
"""


def train_under(config, flags, tmp_path):
    file = ROOT / f"accelerate_configs/{config}.yaml"
    if isinstance(config, dict):
        file = tmp_path / "launcher.yaml"
        usual = {"compute_environment": "LOCAL_MACHINE", "mixed_precision": "no", "num_machines": 1, "use_cpu": False}
        file.write_text(yaml.safe_dump(usual | config))
    arguments = ["launch", "--config_file", str(file), "train.py"]
    environment, count = json.loads(run("--version", prelude=f"import sys; sys.argv = {arguments}{RECORDING}").ok().out)
    return run(*flags, "--epochs", "1", "--max-samples", "24", env=environment, processes=count)


@pytest.mark.skipif(torch.cuda.is_available() or torch.version.cuda is None, reason="needs a CUDA build, and no card")
@pytest.mark.parametrize("kind", [*HONOURED, *REFUSED, *OTHER_ENGINES])
def test_every_config_is_honoured_or_stops_in_one_line(quick, tmp_path, kind):
    if kind in HONOURED:
        config, flags, words = HONOURED[kind]
        out = train_under(config, [*quick, "--model", "test_resnet", *flags.split()], tmp_path).ok().out
        assert words in out and ("compiled" in out) == ("compiled" in words)
        return
    config, words = (REFUSED | OTHER_ENGINES)[kind]
    result = train_under(config, quick, tmp_path) if kind in REFUSED else run(*quick, env=config).refused(kind)
    assert result.refused(words).err.count("\n") == result.err.count("error: ")


def test_the_compiler_gets_the_launchers_options(quick):
    asked = {"BACKEND": "INDUCTOR", "MODE": "reduce-overhead", "USE_FULLGRAPH": "True"}
    prelude = "import torch; torch.compile = lambda function, **options: print(sorted(options.items())) or function"
    environment = {f"ACCELERATE_DYNAMO_{name}": value for name, value in asked.items()}
    out = run(*quick, "--epochs", "1", env=environment | {"ACCELERATE_USE_CPU": "true"}, prelude=prelude).ok().out
    assert "[('backend', 'inductor'), ('dynamic', False), ('fullgraph', True), ('mode', 'reduce-overhead')]" in out


def test_accumulation_comes_from_the_launchers_variable(quick):
    out = run(*quick, "--epochs", "1", env={"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "3"}).ok().out
    assert "24 = 1 processes x 3 passes x 8" in out


def test_one_process_under_torchrun_trains_with_an_unused_parameter(quick, tmp_path):
    (tmp_path / "own.py").write_text(
        "import timm, torch\n@timm.models.register_model\ndef spare(pretrained=False, num_classes=3, **_):\n"
        "    network = timm.create_model('test_resnet', num_classes=num_classes)\n"
        "    network.unused = torch.nn.Parameter(torch.zeros(2))\n    return network\n"
    )
    group = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environment = {name: str(value) for name, value in group.items()} | {"ACCELERATE_USE_CPU": "true"}
    run(*quick, "--model", "spare", "--model-code", tmp_path / "own.py", env=environment).ok()


@pytest.mark.parametrize(("neighbours", "share"), [([0, 0, 0, 0], 4), ([0, 0, 16, 16], 8), ([0, 16, 32, 48], 16)])
def test_cores_are_divided_among_the_processes_that_may_use_them(monkeypatch, neighbours, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(machine, "Path", lambda _: ROOT / "no quota")
    assert machine.usable_cores([set(range(first, first + 16)) for first in neighbours]) == share


@pytest.mark.slow
@pytest.mark.parametrize("config", ["cpu", "multi_cpu"])
def test_a_mistake_is_told_again_below_the_launchers_traceback(config):
    launcher = ["accelerate", "launch", "--config_file", f"accelerate_configs/{config}.yaml"]
    result = shell(*launcher, "--main_process_port", free_port(), "train.py", "--epoks", "3")
    assert result.code and "error: Unknown flag --epoks" in "".join(result.err.splitlines()[-4:])


@pytest.mark.parametrize(
    ("module", "flags"),
    [("optuna", "sweep"), ("tensorboard", "train --log-with tensorboard"), ("datasets", "train --data hf:a/b")],
)
def test_a_missing_extra_is_named(module, flags):
    prelude = f"import sys; sys.modules[{module!r}] = None"
    run(*flags.split(), "--output", "new", prelude=prelude).refused("pip install", module.replace("optuna", "sweep"))
