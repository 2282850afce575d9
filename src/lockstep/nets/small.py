"""Networks for small images: pre-activation and wide ResNets, and a net built for time to accuracy."""

from collections.abc import Sequence

import torch
from timm.layers import DropPath
from torch import nn
from torch.nn import functional


def _conv(in_width: int, width: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_width, width, size, stride, size // 2, bias=False)


class _PreActBlock(nn.Module):
    def __init__(self, in_width: int, width: int, stride: int, activates_shortcut: bool, drop_path: float) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(in_width), _conv(in_width, width, stride=stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), _conv(width, width)
        self.shortcut = _conv(in_width, width, 1, stride) if in_width != width else nn.Identity()
        self.activates_shortcut = activates_shortcut
        self.drop_path = DropPath(drop_path)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated = functional.relu(self.bn1(x), inplace=True)
        branch = self.conv2(functional.relu(self.bn2(self.conv1(activated)), inplace=True))
        return self.drop_path(branch) + self.shortcut(activated if self.activates_shortcut else x)


class PreActResNet(nn.Module):
    """Three stages of `blocks` basic blocks (He et al. 2016). Widened, it is a WRN (Zagoruyko and Komodakis)."""

    def __init__(
        self,
        blocks: int,
        widen: int = 1,
        base_width: int = 16,
        num_classes: int = 10,
        in_chans: int = 3,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.stem = _conv(in_chans, base_width)
        layers, in_width = [], base_width
        for index in range(3 * blocks):
            stage, place = divmod(index, blocks)
            width, stride = base_width * widen * 2**stage, 2 if stage and not place else 1
            shared = index == 0 or (widen > 1 and in_width != width)
            layers.append(_PreActBlock(in_width, width, stride, shared, drop_path_rate * (index + 1) / (3 * blocks)))
            in_width = width
        self.blocks = nn.Sequential(*layers)
        self.norm, self.drop, self.fc = (
            nn.BatchNorm2d(in_width),
            nn.Dropout(drop_rate),
            nn.Linear(in_width, num_classes),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_in" if widen > 1 else "fan_out")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc(self.drop(functional.relu(self.norm(self.blocks(self.stem(x)))).mean((2, 3))))


class FastNet(nn.Module):
    """A fixed whitening layer, then stages of two convolutions that start as the identity.

    The ideas are those of Keller Jordan's cifar10-airbench, at widths that suit a CPU.
    """

    def __init__(
        self,
        widths: Sequence[int],
        logit_scale: float = 0.125,
        pool_size: int = 2,
        num_classes: int = 10,
        in_chans: int = 3,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        in_width = 8 * in_chans  # each direction of a 2x2 patch, with both signs
        self.whiten = nn.Conv2d(in_chans, in_width, 2)
        self.whiten.requires_grad_(False)
        layers: list[nn.Module] = []
        for width in widths:
            first, second = _conv(in_width, width), _conv(width, width)
            for conv in (first, second):
                nn.init.dirac_(conv.weight.data[: conv.in_channels])
            layers += [first, nn.MaxPool2d(pool_size, 2), nn.BatchNorm2d(width, momentum=0.4), nn.GELU()]
            layers += [second, nn.BatchNorm2d(width, momentum=0.4), nn.GELU()]
            in_width = width
        self.stages = nn.Sequential(*layers)
        self.drop, self.head = nn.Dropout(drop_rate), nn.Linear(in_width, num_classes, bias=False)
        self.logit_scale = logit_scale

    @torch.no_grad()
    def initialize_from(self, inputs: torch.Tensor) -> None:
        patches = functional.unfold(inputs.double(), 2).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + 5e-4).sqrt()).T
        self.whiten.weight.copy_(torch.cat([filters, -filters]).reshape(self.whiten.weight.shape))
        assert self.whiten.bias is not None
        self.whiten.bias.zero_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.stages(functional.gelu(self.whiten(x))).amax((2, 3))
        return self.head(self.drop(features)) * self.logit_scale
