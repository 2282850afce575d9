"""Flags that people bring from TF-NAS, PyTorch's ImageNet example, MindCV and timm."""

# The same meaning under another name. An alias counts only in a command that has its target and not its name.
ALIASES = {
    "-a": "--model",
    "--arch": "--model",
    "--model-path": "--model",
    "--config-path": "--model",
    "-j": "--workers",
    "--num-parallel-workers": "--workers",
    "-p": "--log-interval",
    "--print-freq": "--log-interval",
    "--wd": "--weight-decay",
    "--learning-rate": "--lr",
    "--save": "--output",
    "--outpath": "--output",
    "--ckpt-save-dir": "--output",
    "--grad-clip": "--clip-grad",
    "--label-smooth": "--smoothing",
    "--label-smoothing": "--smoothing",
    "--dropout-rate": "--drop",
    "--drop-connect-rate": "--drop-path",
    "--drop-connect": "--drop-path",
    "--step": "--decay-milestones",
    "--gamma": "--decay-rate",
    "--data-dir": "--data",
    "--data-url": "--data",
    "--train-url": "--upload-to",
    "--epoch-size": "--epochs",
    "--image-resize": "--img-size",
    "--ckpt-path": "--initial-checkpoint",
    "--keep-checkpoint-max": "--keep-checkpoints",
    "--in-channels": "--in-chans",
    "--torchcompile": "--compile",
    "--batch-size": "--val-batch-size",
    "--val-list": "--data",
    "--val-root": "--image-root",
    "--val-data": "--data",
    "--val-split": "--split",
    "--topk": "--top-k",
    "--target-key": "--label-column",
}

# Switches that stand for a flag and its value.
EXPANSIONS = {
    "--amp": ("--mixed-precision", "auto"),
    "--log-wandb": ("--log-with", "wandb"),
}

_PRECISION = "Use --mixed-precision: 'no' for O0; 'auto', 'bf16' or 'fp16' for the other levels."
_EVALUATE = "Use evaluate.py, or lockstep evaluate."
_LAUNCHER = "Start the script with accelerate launch, which takes --num_processes and --gpu_ids."

# Flags whose meaning differs, and what replaces them.
REPLACED = {
    "-b": "Use --batch-size, the total over all processes. timm's -b is per process: multiply it by their number.",
    "-e": _EVALUATE,
    "--evaluate": _EVALUATE,
    "--snapshot": "Use --initial-checkpoint for another tool's weights, or --resume for a Lockstep run.",
    "--start-epoch": "Use --resume: the position comes from the checkpoint.",
    "--opt-level": _PRECISION,
    "--amp-level": _PRECISION,
    "--amp-dtype": "Use --mixed-precision bf16 or fp16.",
    "--lr-scheduler": "Use --sched. For steplr with milestones: --sched multistep --decay-milestones 30 60.",
    "--gpus": _LAUNCHER,
    "--local-rank": _LAUNCHER,
    "--ckpt-save-policy": "Use --keep-policy: 'latest' for latest_k, 'best' for top_k; --keep-checkpoints 0 keeps all.",
    "--reading": "Remove it. If the data then has two readings, the error names the flag that chooses.",
    "--arithmetic": "Remove it: the warm-up and label smoothing are timm's.",
    "--holdout": "Remove it: a stored run keeps its holdout. For no groups, give --group-column none.",
    "--warmup-prefix": "Use --warmup-mode prefix; or the default, before, where the warm-up counts towards --epochs.",
}
