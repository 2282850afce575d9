"""`lockstep models`."""

import contextlib
import fnmatch
from collections.abc import Sequence

from lockstep.cli import run_command
from lockstep.config.commands import ModelsSettings
from lockstep.config.parsing import parse_flags
from lockstep.support import console
from lockstep.support.console import log, print_table
from lockstep.support.errors import UsageError, suggestion
from lockstep.support.files import list_bundled

_RECOMMENDED = {
    "vit_small_patch14_dinov2": "--config finetune-best and probe, at 224 px",
    "efficientnet_b0": "the default, and --config finetune; fast on a CPU",
    "mobilenetv3_large_100": "small and fast to serve",
    "resnet18": "a small baseline",
    "resnet50": "the usual baseline",
    "convnext_tiny": "for a GPU",
    "fastnet_wide": "--config cifar10-fast",
}
_MOST_COUNTED = 40  # each takes building the network


def _describe(name: str, *, is_counted: bool) -> list[str]:
    import timm
    import torch

    from lockstep.nets.classifiers import build_classifier, find_architecture

    architecture = find_architecture(name)
    parameters = ""
    if is_counted:
        # A few networks compute with their tensors as they are built.
        for device in ("meta", "cpu"):
            with contextlib.suppress(UsageError), torch.device(device):
                network = build_classifier(architecture, architecture.num_classes or 1, pretrained=False)
                parameters = f"{sum(map(torch.numel, network.parameters())) / 1e6:,.1f} M"
                break
    weights = "none" if architecture.source is None else "yes"
    if architecture.family == "timm" and architecture.source:
        weights = timm.models.get_pretrained_cfg(name).tag or weights
    return [name, parameters, str(architecture.trained_size), weights, _RECOMMENDED.get(name, "")]


def _command(argv: Sequence[str]) -> int:
    settings = ModelsSettings(**parse_flags(ModelsSettings, argv, "models"))
    import timm
    import torchvision

    console.configure()
    known = [*_RECOMMENDED, *list_bundled("models"), *timm.list_models()]
    if settings.patterns:
        known += timm.list_pretrained()
    known += [f"torchvision/{name}" for name in torchvision.models.list_models(torchvision.models)]
    patterns = [f"*{pattern.lower()}*" for pattern in settings.patterns or [""]]
    names = [name for name in dict.fromkeys(known) if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    if not names:
        wanted = settings.patterns[0]
        raise UsageError(f"No model matches {wanted}.{suggestion(wanted, known)} --model also takes a Hub repository.")
    rows = [_describe(name, is_counted=place < _MOST_COUNTED) for place, name in enumerate(names)]
    print_table(["Model", "Parameters", "Input", "Weights", "Recommended"], rows)
    if len(names) > _MOST_COUNTED:
        log.info(f"Of {len(names):,} models, the first {_MOST_COUNTED} have their size. Narrow them with a pattern.")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    run_command(_command, argv)


if __name__ == "__main__":
    main()
