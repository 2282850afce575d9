"""Uses a grounding model: one phrase in one photo, or pseudo-labels for a whole annotation file."""

from typing import Any

import numpy as np
import torch

from lockstep.console import log
from lockstep.engine.protocol import Outputs
from lockstep.errors import UsageError, some
from lockstep.kernels import tf32
from lockstep.tasks.grounding.data.referring import words_of
from lockstep.tasks.grounding.task import GroundingModel, GroundingScorer, as_bbox, choose, stacked


def locate(model: GroundingModel, photo: np.ndarray, phrase: str, device: torch.device) -> list[float]:
    """(left, top, right, bottom) in the photo's pixels."""
    if not words_of(phrase):
        raise UsageError('The phrase is empty. Give words, such as "the dog on the left".')
    if unknown := model.vocabulary.unknown_words(phrase):
        log.warning(f"The model does not know these words: {some(unknown)}.")
    tokens = torch.from_numpy(model.vocabulary.encode([phrase])).to(device)
    with torch.no_grad(), tf32(False):
        return choose(model.network.to(device), stacked([model.detect(photo, device)]), tokens)[0][0].tolist()


def pseudo_labels(scorer: GroundingScorer, entries: list[Any], outputs: Outputs) -> list[dict[str, Any]]:
    """One entry a phrase, since two phrases of one entry may be given different boxes."""
    phrases = scorer.val_data.referrals.phrases
    return [
        entries[scorer.val_data.entry_of(index)] | {"bbox": as_bbox(box), "refs": [str(phrases[index])]}
        for index, box in zip(outputs["indices"], outputs["box"], strict=True)
    ]
