"""Compares two output folders bit for bit, by their stored files alone."""

import json

import numpy as np
import torch
import yaml
from safetensors.torch import load_file

# These differ between any two launches.
INCIDENTAL_KEYS = {"images_per_s", "data_wait", "seconds"}
INCIDENTAL_FILES = {"log.txt", "manifest.json", "run.json", "folds.json", "random_states_0.pkl"}
STATE_KEYS = ("fingerprint", "parameters", "progress")
DESCRIPTIONS = (".json", ".yaml")  # a later commit may add keys to these


def checkpoints(run):
    return sorted(run.glob("checkpoints/step-????????"))


def read_records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def _leaves(value, path):
    """Each tensor and plain value under its path, in a form that is equal only where every bit is."""
    if isinstance(value, torch.Tensor):
        return {path: (value.dtype, value.shape, value.contiguous().flatten().view(torch.uint8).numpy().tobytes())}
    if isinstance(value, np.ndarray):
        return {path: (value.dtype, value.shape, value.tobytes())}
    if isinstance(value, dict) and value:
        children = [(key, child) for key, child in value.items() if key not in INCIDENTAL_KEYS]
    elif isinstance(value, list | tuple) and value:
        children = enumerate(value)
    else:
        return {path: repr(value)}  # as numbers, 0.0 equals -0.0 and NaN differs from itself
    leaves = {}
    for key, child in children:
        leaves |= _leaves(child, f"{path}/{key}")
    return leaves


def _read(file):
    if file.name == "state.json":
        return {key: json.loads(file.read_text())[key] for key in STATE_KEYS}
    if file.name == "optimizer.bin":
        return torch.load(file, weights_only=True)["state"]
    readers = {
        ".safetensors": load_file,
        ".npz": lambda file: dict(np.load(file)),
        ".jsonl": read_records,
        ".json": lambda file: json.loads(file.read_text()),
        ".yaml": lambda file: yaml.safe_load(file.read_text()),
    }
    return readers.get(file.suffix, lambda file: file.read_bytes())(file)


def _files(folder):
    def counts(file):
        is_incidental = file.name in INCIDENTAL_FILES or file.name.startswith((".", "random_states", "findings"))
        return file.is_file() and not is_incidental

    return {str(file.relative_to(folder)): file for file in folder.rglob("*") if counts(file)}


def differences(reference, current):
    """The paths, such as run/last/model.safetensors/fc.weight, at which `current` is not `reference`."""
    expected_files, found_files = _files(reference), _files(current)
    paths = sorted(expected_files.keys() ^ found_files.keys())
    for name in sorted(expected_files.keys() & found_files.keys()):
        expected, found = (_leaves(_read(files[name]), name) for files in (expected_files, found_files))
        compared = expected.keys() if name.endswith(DESCRIPTIONS) else expected.keys() | found.keys()
        if name.endswith("config.yaml"):  # a setting that is gone has no value to compare
            compared &= found.keys()
        paths += sorted(path for path in compared if found.get(path) != expected.get(path))
    return paths
