"""The trained part of RefCLIP (Jin et al., CVPR 2023), and its loss."""

import torch
from torch import nn
from torch.nn import functional

from lockstep.tasks.grounding.nets.detectors import Detections, Detector

WORD_WIDTH = 300
_HEADS = 8
_DROPOUT = 0.1


class TextEncoder(nn.Module):
    def __init__(self, words: int, word_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, word_width)
        self.gru = nn.GRU(word_width, width, batch_first=True)
        self.attention = nn.ModuleList(
            nn.TransformerEncoderLayer(width, _HEADS, dim_feedforward=4 * width, dropout=_DROPOUT, batch_first=True)
            for _ in range(layers)
        )
        self.pooling = nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, 1))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        padding = tokens == 0
        with torch.autocast(tokens.device.type, enabled=False):  # cuDNN's GRU would drop to fp16 under bf16
            x = self.gru(self.embedding(tokens))[0]
        for layer in self.attention:
            x = layer(x, src_key_padding_mask=padding)
        weights = self.pooling(x).float().masked_fill(padding[..., None], -torch.inf).softmax(1)
        return self.out((weights * x).sum(1))


class RefClip(nn.Module):
    """Holds no part of the detector, so that it stays out of the optimizer, the average and the checkpoints."""

    def __init__(self, detector: Detector, words: int, word_width: int, text_width: int, attention_layers: int) -> None:
        super().__init__()
        self.text = TextEncoder(words, word_width, width=text_width, layers=attention_layers)
        self.neck = detector.create_neck()
        self.projection = nn.Linear(detector.feature_width, text_width)

    def forward(self, detections: Detections, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(B, candidates, width) and (B, width), whose dot products are the scores."""
        return self.projection(self.neck(detections)), self.text(tokens)


def contrastive_loss(
    candidates: torch.Tensor, phrases: torch.Tensor, photos: torch.Tensor | None = None
) -> torch.Tensor:
    """Each phrase's best score in its own image, against the two best in every other.

    Given `photos`, other rows that show the same photo are no negatives.
    """
    scores = torch.einsum("pd,icd->pic", phrases, candidates)  # (phrases, images, candidates)
    best, second = scores.topk(2, dim=-1).values.unbind(-1)
    own_row = torch.eye(len(phrases), dtype=torch.bool, device=phrases.device)
    same_photo = own_row if photos is None else photos[:, None] == photos
    best = best.masked_fill(same_photo & ~own_row, -torch.inf)
    second = second.masked_fill(same_photo, -torch.inf)
    logits = torch.cat([best, second], dim=1)
    return functional.cross_entropy(logits, torch.arange(len(phrases), device=phrases.device))
