"""RefCLIP's YOLOv3, with the parameter names of `yolov3_coco.pth`, its letterbox, and the fusion of its maps."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import DeformConv2d, box_convert

from lockstep.support.errors import UsageError
from lockstep.tasks.grounding.detectors import Detections, Detector, normalize_photos, numbers_like

_GREY = 127

DEFAULT_SIZE = 416
STRIDE = 32
HEAD_KEY = "module_list.19.conv.weight"
_ANCHORS = ((116, 90), (156, 198), (121, 240), (128, 128))
_BOX_VALUES = 5  # the centre's x and y, the width, the height and the objectness
# A GPU always gets this many photos, blank ones if need be: another count would take kernels that round differently.
_PHOTOS_AT_ONCE = 8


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


def classes_of_head(weight: torch.Tensor) -> int:
    """From the tensor at HEAD_KEY, which has a row for each anchor's box values and classes."""
    return len(weight) // len(_ANCHORS) - _BOX_VALUES


def _unit(in_width: int, width: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_width, width, kernel, stride=stride, padding=kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, batch_norm=nn.BatchNorm2d(width), act=nn.LeakyReLU(0.1, inplace=True)))


class _Pairs(nn.Module):
    def __init__(self, width: int, count: int, residual: bool = True) -> None:
        super().__init__()
        pairs = (nn.Sequential(_unit(width, width // 2, 1), _unit(width // 2, width, 3)) for _ in range(count))
        self.module_list = nn.ModuleList(pairs)
        self.residual = residual

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for pair in self.module_list:
            x = x + pair(x) if self.residual else pair(x)
        return x


class _Pyramid(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pools = [x]
        for _ in range(3):  # pooling by 5 twice is pooling by 9, and three times by 13
            pools.append(functional.max_pool2d(pools[-1], kernel_size=5, stride=1, padding=2))
        return torch.cat(pools, dim=1)


def _by_anchor(x: torch.Tensor) -> torch.Tensor:
    """(B, anchors * values, H, W), to (B, H, W, anchors, values)."""
    return x.unflatten(1, (len(_ANCHORS), -1)).permute(0, 3, 4, 1, 2)


class _Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        anchors = len(_ANCHORS)
        self.guide_wh = nn.Conv2d(width, 2 * anchors, 1)
        self.Feature_adaption = nn.ModuleDict(
            {
                "conv_offset": nn.Conv2d(2 * anchors, 18 * anchors, 1, groups=anchors),
                "dconv": DeformConv2d(width, width, 3, padding=1),
            }
        )
        self.conv = nn.Conv2d(width, anchors * (_BOX_VALUES + classes), 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """(B, cells, anchors, 5) rows of centre, size and objectness."""
        guide = self.guide_wh(x)
        offsets = self.Feature_adaption["conv_offset"](guide)
        adapted = self.Feature_adaption["dconv"](x, offsets)
        raw = _by_anchor(self.conv(adapted))
        ys, xs = torch.meshgrid(*(torch.arange(side, device=x.device) for side in x.shape[2:]), indexing="ij")
        cell_corners = torch.stack([xs, ys], dim=-1)[:, :, None]
        centres = (raw[..., :2].sigmoid() + cell_corners) * STRIDE
        sizes = (raw[..., 2:4] + _by_anchor(guide)).exp() * numbers_like(_ANCHORS, raw)
        objectness = raw[..., 4:5].sigmoid()
        return torch.cat([centres, sizes, objectness], dim=-1).flatten(1, 2)


def _layers(classes: int) -> dict[int, nn.Module]:
    """By the original's numbers. The heads at strides 16 and 8 are left out: nothing reads their boxes."""
    layers: dict[int, nn.Module] = {0: _unit(3, 32, 3)}
    # The backbone, Darknet-53.
    for stage, pairs in enumerate((1, 2, 8, 8, 4)):
        width = 64 * 2**stage
        layers[2 * stage + 1] = _unit(width // 2, width, 3, stride=2)
        layers[2 * stage + 2] = _Pairs(width, pairs)
    # The branch at stride 32, and its head.
    layers[11] = _Pairs(1024, 1, residual=False)
    layers[12] = _unit(1024, 512, 1)
    layers[13] = _Pyramid()
    layers[14] = _unit(2048, 512, 1)
    layers[15] = _unit(512, 1024, 3)
    layers[17] = _unit(1024, 512, 1)
    layers[18] = _unit(512, 1024, 3)
    layers[19] = _Head(1024, classes)
    # The branches at strides 16 and 8.
    for first, half in ((20, 256), (29, 128)):
        layers[first] = _unit(2 * half, half, 1)
        layers[first + 2] = _unit(3 * half, half, 1)
        layers[first + 3] = _unit(half, 2 * half, 3)
        layers[first + 5] = _Pairs(2 * half, 1, residual=False)
        layers[first + 6] = _unit(2 * half, half, 1)
        layers[first + 7] = _unit(half, 2 * half, 3)
    return layers


class _Fusion(nn.Module):
    """Merges the three feature maps, from coarse to fine and back, and takes the candidates' cells."""

    def __init__(self) -> None:
        super().__init__()
        hops = (nn.Sequential(_unit(width, 512, 1), _unit(512, 512, 3)) for width in (1024, 1024, 768, 1536))
        self.hops = nn.ModuleList(hops)
        self.out = _unit(1536, 1024, 1)

    def forward(self, detections: Detections) -> torch.Tensor:
        coarse, middle, fine = (detections[f"map{stride}"].permute(0, 3, 1, 2) for stride in (32, 16, 8))
        middle = torch.cat([self._up(0, coarse), middle], dim=1)
        fine = torch.cat([self._up(1, middle), fine], dim=1)
        middle = torch.cat([self._down(2, fine), middle], dim=1)
        coarse = torch.cat([self._down(3, middle), coarse], dim=1)
        cells = self.out(coarse).flatten(2).transpose(1, 2)
        return cells.take_along_dim(detections["cells"][..., None], dim=1)

    def _up(self, hop: int, x: torch.Tensor) -> torch.Tensor:
        return self.hops[hop](functional.interpolate(x, scale_factor=2))

    def _down(self, hop: int, x: torch.Tensor) -> torch.Tensor:
        return self.hops[hop](functional.avg_pool2d(x, 2))


class YoloV3(Detector):
    feature_width = 1024

    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        if size % STRIDE:
            raise UsageError(f"--img-size must be a multiple of {STRIDE} for YOLOv3, and is {size}.")
        self.classes = classes
        self.size = size
        self.module_list = nn.ModuleDict({str(number): layer for number, layer in _layers(classes).items()})

    def _run(self, x: torch.Tensor, first: int, last: int) -> torch.Tensor:
        """The layers numbered `first` to `last`, both included."""
        for number in range(first, last + 1):
            if str(number) in self.module_list:
                x = self.module_list[str(number)](x)
        return x

    def forward(self, x: torch.Tensor) -> tuple[dict[int, torch.Tensor], torch.Tensor]:
        """The feature maps by stride, and the stride-32 boxes."""
        skip8 = self._run(x, 0, 6)
        skip16 = self._run(skip8, 7, 8)
        x = self._run(skip16, 9, 17)
        maps = {32: self._run(x, 18, 18)}
        for first, skip, stride in ((20, skip16, 16), (29, skip8, 8)):
            x = functional.interpolate(self._run(x, first, first), scale_factor=2)
            x = torch.cat([x, skip], dim=1)
            x = self._run(x, first + 2, first + 6)
            maps[stride] = self._run(x, first + 7, first + 7)
        return maps, self._run(maps[32], 19, 19)

    def detect(self, photo: np.ndarray, count: int) -> Detections:
        return self._detect_each([photo], count)[0]

    def _detect_each(self, photos: Sequence[np.ndarray], count: int) -> list[Detections]:
        if count > (self.size // STRIDE) ** 2:
            raise UsageError(f"--candidates {count} is more than the cells of --img-size {self.size}. Lower it.")
        device = next(self.parameters()).device
        at_once = _PHOTOS_AT_ONCE if device.type == "cuda" else 1
        found = []
        for start in range(0, len(photos), at_once):
            group = photos[start : start + at_once]
            letterboxes = [Letterbox(photo.shape[1], photo.shape[0], self.size) for photo in group]
            squares = np.zeros((at_once, self.size, self.size, 3), np.uint8)
            for row, letterbox in enumerate(letterboxes):
                squares[row] = letterbox.apply(group[row])
            together = self._most_confident(normalize_photos(squares, device), count)
            for row, letterbox in enumerate(letterboxes):
                own = {name: values[row] for name, values in together.items()}
                found.append(own | {"boxes": letterbox.to_photo(own["boxes"])})
        return found

    def _most_confident(self, squares: torch.Tensor, count: int) -> Detections:
        maps, boxes = self(squares)
        # Cells are ranked by their anchors' mean objectness, and each gives the box of its best anchor.
        cell_objectness = boxes[..., 4].mean(2)
        cells = cell_objectness.argsort(dim=1, descending=True, stable=True)[:, :count]
        in_cells = boxes.take_along_dim(cells[..., None, None], dim=1)
        best_anchors = in_cells[..., 4:].argmax(2, keepdim=True)
        best = in_cells[..., :4].take_along_dim(best_anchors, dim=2)[:, :, 0]
        found = {"boxes": box_convert(best, "cxcywh", "xyxy"), "cells": cells}
        return found | {f"map{stride}": values.permute(0, 2, 3, 1) for stride, values in maps.items()}

    def create_neck(self) -> nn.Module:
        return _Fusion()

    def description(self) -> dict[str, Any]:
        return {"kind": "yolov3", "classes": self.classes, "size": self.size}
