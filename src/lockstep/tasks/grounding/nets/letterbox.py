"""Fits a photo into a square, and maps boxes there and back."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from lockstep.tasks.grounding.nets.detectors import numbers_like


@dataclass(frozen=True)
class Letterbox:
    width: int
    height: int
    size: int

    @property
    def inner(self) -> tuple[int, int]:
        """The photo's width and height inside the square, truncated."""
        longest = max(self.width, self.height)
        return max(self.width * self.size // longest, 1), max(self.height * self.size // longest, 1)

    @property
    def corner(self) -> tuple[int, int]:
        return (self.size - self.inner[0]) // 2, (self.size - self.inner[1]) // 2

    def apply(self, photo: np.ndarray) -> np.ndarray:
        (width, height), (left, top) = self.inner, self.corner
        square = np.full((self.size, self.size, 3), 127, np.uint8)
        square[top : top + height, left : left + width] = cv2.resize(photo, self.inner, interpolation=cv2.INTER_LINEAR)
        return square

    def _scale(self, boxes: torch.Tensor) -> torch.Tensor:
        return numbers_like([self.inner[0] / self.width, self.inner[1] / self.height] * 2, boxes)

    def to_square(self, boxes: torch.Tensor) -> torch.Tensor:
        """Of (left, top, right, bottom) rows."""
        return boxes * self._scale(boxes) + numbers_like(self.corner * 2, boxes)

    def to_photo(self, boxes: torch.Tensor) -> torch.Tensor:
        return (boxes - numbers_like(self.corner * 2, boxes)) / self._scale(boxes)
