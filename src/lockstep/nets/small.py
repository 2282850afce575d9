"""Networks for small images: pre-activation and wide ResNets, and a net built for time to accuracy."""

from collections.abc import Sequence

import torch
from timm.layers import BatchNormAct2d, DropPath
from torch import nn
from torch.nn import functional

_RESNET_STAGES = 3
_WHITENING_EPSILON = 5e-4  # keeps directions with almost no variance from being amplified


def _conv(in_width: int, width: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_width, width, kernel_size=size, stride=stride, padding=size // 2, bias=False)


class _PreActBlock(nn.Module):
    def __init__(self, in_width: int, width: int, *, stride: int, activates_shortcut: bool, drop_path: float) -> None:
        super().__init__()
        self.bn1 = BatchNormAct2d(in_width)
        self.conv1 = _conv(in_width, width, stride=stride)
        self.bn2 = BatchNormAct2d(width)
        self.conv2 = _conv(width, width)
        self.shortcut = _conv(in_width, width, size=1, stride=stride) if in_width != width else nn.Identity()
        self.activates_shortcut = activates_shortcut
        self.drop_path = DropPath(drop_path)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated = self.bn1(x)
        branch = self.conv1(activated)
        branch = self.conv2(self.bn2(branch))
        shortcut_input = activated if self.activates_shortcut else x
        return self.drop_path(branch) + self.shortcut(shortcut_input)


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
        is_wide = widen > 1
        block_count = _RESNET_STAGES * blocks
        layers = []
        in_width = base_width
        for index in range(block_count):
            stage, place = divmod(index, blocks)
            width = base_width * widen * 2**stage
            downsamples = stage > 0 and place == 0
            block = _PreActBlock(
                in_width,
                width,
                stride=2 if downsamples else 1,
                activates_shortcut=index == 0 or (is_wide and in_width != width),
                drop_path=drop_path_rate * (index + 1) / block_count,
            )
            layers.append(block)
            in_width = width
        self.blocks = nn.Sequential(*layers)
        self.norm = BatchNormAct2d(in_width)
        self.drop = nn.Dropout(drop_rate)
        self.fc = nn.Linear(in_width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_in" if is_wide else "fan_out")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.stem(x))
        features = self.norm(x).mean((2, 3))
        return self.fc(self.drop(features))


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
        self.whiten = nn.Conv2d(in_chans, in_width, kernel_size=2)
        self.whiten.requires_grad_(False)
        layers: list[nn.Module] = []
        for width in widths:
            first = _conv(in_width, width)
            second = _conv(width, width)
            for conv in (first, second):
                nn.init.dirac_(conv.weight.data[: conv.in_channels])
            layers += [first, nn.MaxPool2d(pool_size, stride=2), nn.BatchNorm2d(width, momentum=0.4), nn.GELU()]
            layers += [second, nn.BatchNorm2d(width, momentum=0.4), nn.GELU()]
            in_width = width
        self.stages = nn.Sequential(*layers)
        self.drop = nn.Dropout(drop_rate)
        self.head = nn.Linear(in_width, num_classes, bias=False)
        self.logit_scale = logit_scale

    @torch.no_grad()
    def initialize_from(self, inputs: torch.Tensor) -> None:
        """Sets the first layer's filters to whiten the 2x2 patches of `inputs`."""
        patches = functional.unfold(inputs.double(), kernel_size=2).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + _WHITENING_EPSILON).sqrt()).T
        self.whiten.weight.copy_(torch.cat([filters, -filters]).reshape(self.whiten.weight.shape))
        assert self.whiten.bias is not None
        self.whiten.bias.zero_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.stages(functional.gelu(self.whiten(x))).amax((2, 3))
        return self.head(self.drop(features)) * self.logit_scale
