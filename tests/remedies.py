"""Follows the remedy of an error, as a user would."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

from lockstep.config.commands import CheckSettings
from lockstep.config.parsing import parse_flags
from lockstep.data.sources.training import open_training_data
from lockstep.support.errors import UsageError
from lockstep.tasks.registry import load_objective


def picture(path, kind=0, pixels=None):
    """Noise of its own, tinted by `kind`."""
    if pixels is None:
        pixels = np.random.default_rng(list(str(path.name).encode() + bytes([kind]))).integers(0, 90, (24, 24, 3))
        pixels[..., kind % 3] += 150
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)
    return path


def text(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def read(*flags):
    """What `train` would train and validate on."""
    settings = CheckSettings(**parse_flags(CheckSettings, list(map(str, flags)), "check"))
    kind = load_objective(settings.task or "classification").label_kind
    return open_training_data(settings, settings, 0, kind=kind.insist() if settings.task else kind)


def whole(*flags):
    """Before any holdout."""
    return read(*flags).train_split.samples


def refusal(*flags):
    with pytest.raises(UsageError) as caught:
        read(*flags)
    return str(caught.value)


def remedy(message, first_flag):
    """The flags from that one, which follows "give", to the end of its sentence."""
    return shlex.split(re.search(rf"[gG]ive ({re.escape(first_flag)}.*?)\.(?: [A-Z]|$)", message)[1])


def follow(*flags, by):
    """`flags` are refused, and are then given again with the remedy that starts with `by`."""
    return read(*flags, *remedy(refusal(*flags), by))


def counts(samples):
    found = samples.kind.counts(samples.labels, len(samples.classes)).tolist()
    return {name: count for name, count in zip(samples.classes, found, strict=True) if count}
