"""Fits a photo into a square, and maps boxes there and back."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from lockstep.tasks.grounding.nets.detectors import numbers_like

_GREY = 127


@dataclass(frozen=True)
class Letterbox:
    width: int
    height: int
    size: int

    @property
    def inner(self) -> tuple[int, int]:
        """The photo's width and height inside the square, truncated."""
        longest = max(self.width, self.height)
        width = max(self.width * self.size // longest, 1)
        height = max(self.height * self.size // longest, 1)
        return width, height

    @property
    def corner(self) -> tuple[int, int]:
        """The photo's left and top inside the square."""
        width, height = self.inner
        return (self.size - width) // 2, (self.size - height) // 2

    def apply(self, photo: np.ndarray) -> np.ndarray:
        width, height = self.inner
        left, top = self.corner
        square = np.full((self.size, self.size, 3), _GREY, np.uint8)
        square[top : top + height, left : left + width] = cv2.resize(photo, self.inner, interpolation=cv2.INTER_LINEAR)
        return square

    def _scale(self, boxes: torch.Tensor) -> torch.Tensor:
        width, height = self.inner
        x_scale = width / self.width
        y_scale = height / self.height
        return numbers_like([x_scale, y_scale, x_scale, y_scale], boxes)

    def _offset(self, boxes: torch.Tensor) -> torch.Tensor:
        left, top = self.corner
        return numbers_like([left, top, left, top], boxes)

    def to_square(self, boxes: torch.Tensor) -> torch.Tensor:
        """Of (left, top, right, bottom) rows."""
        return boxes * self._scale(boxes) + self._offset(boxes)

    def to_photo(self, boxes: torch.Tensor) -> torch.Tensor:
        return (boxes - self._offset(boxes)) / self._scale(boxes)
