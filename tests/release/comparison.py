"""Compares two run folders bit for bit, by their stored files alone."""

import json

import torch
import yaml
from safetensors.torch import load_file

TIMINGS = ("images_per_s", "data_wait", "seconds")
ADDED_SCORES = ("balanced_accuracy", "macro_f1", "auroc", "kappa")  # which the release does not record


def checkpoints(run):
    return sorted(run.glob("checkpoints/step-????????"))


def read_records(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def _without_timings(values):
    return {name: value for name, value in values.items() if name.removeprefix("ema_") not in (*TIMINGS, *ADDED_SCORES)}


def _leaves(value, path):
    """Each tensor and plain value under its path, in a form that is equal only where every bit is."""
    if isinstance(value, torch.Tensor):
        content = value.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return {path: (value.dtype, value.shape, content)}
    if isinstance(value, dict) and value:
        children = value.items()
    elif isinstance(value, list | tuple) and value:
        children = enumerate(value)
    else:
        return {path: repr(value)}  # as numbers, 0.0 equals -0.0 and NaN differs from itself
    leaves = {}
    for key, child in children:
        leaves |= _leaves(child, f"{path}/{key}")
    return leaves


def _results(run):
    """What was computed. Both sides must have the same keys."""
    final = checkpoints(run)[-1]
    parts = {
        "records": [_without_timings(record) for record in read_records(run)],
        "best": load_file(final / "best.model.safetensors"),  # the highest-scoring, which the release also served
        "last": load_file(run / "last/model.safetensors"),
        "checkpoints": [path.name for path in checkpoints(run)],
        "model": load_file(final / "model.safetensors"),
        "buffers": load_file(final / "buffers.safetensors"),
        "optimizer": torch.load(final / "optimizer.bin", weights_only=True)["state"],
    }
    if (final / "average.safetensors").exists():
        parts["average"] = load_file(final / "average.safetensors")
    return _leaves(parts, "")


def _descriptions(run):
    """What is said of the run. A later version may add keys."""
    state = json.loads((checkpoints(run)[-1] / "state.json").read_text())
    parts = {
        "config.yaml": yaml.safe_load((run / "config.yaml").read_text()),
        "best-config": json.loads((checkpoints(run)[-1] / "best.config.json").read_text()),
        "last-config": json.loads((run / "last/config.json").read_text()),
        "fingerprint": state["fingerprint"],
        "progress": _without_timings(state["progress"]),
    }
    return _leaves(parts, "")


def differences(released, current):
    """The paths, such as /last/fc.weight, at which the run in `current` is not the one in `released`."""
    expected = _results(released)
    found = _results(current)
    added = [path for path in found if path not in expected]
    expected |= _descriptions(released)
    found |= _descriptions(current)
    return added + [path for path in expected if found.get(path) != expected[path]]
