"""Models of the transformers library, which is an extra, in the shape of timm's. No code from a repository is run."""

import contextlib
import copy
import functools
import inspect
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.Image import Resampling
from timm.data import create_transform
from timm.models import adapt_input_conv
from torch import nn
from torch.overrides import TorchFunctionMode
from torchvision.transforms.functional import center_crop

from lockstep.nets.library_view import LibraryView, describe_processor
from lockstep.support.errors import UsageError, brief, missing_extra, some
from lockstep.support.tensors import State

_KERNELS = "USE_HUB_KERNELS"

MEAN_OF_PATCHES = "avg"  # as timm's --gp has it
_BLOCK_NUMBER = re.compile(r"\.(?:stages?|layers?|blocks?)\.(\d+)")
_TOKENS = ("cls_token", "mask_token", "register_tokens", "position_embeddings", "position_embedding.weight")

# These describe the published head or the machine that saved it.
_NOT_KEPT = ("_name_or_path", "architectures", "auto_map", "id2label", "label2id", "dtype", "problem_type")
_UNSUPPORTED_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top", "do_color_quantize")
_LEAST_SQUASHED_SIDE = 384  # from which ConvNeXt's processor does not crop
_DISTILLED = "WithTeacher"  # ends the name of a classifier that averages two heads
_MOST_MEAN_PIXEL_ERROR = 0.02  # on a scale of 0 to 1. A crop that is 3% off gives more
_FILTERS = {Resampling.NEAREST: "nearest", Resampling.BICUBIC: "bicubic", Resampling.LANCZOS: "lanczos"}


def import_transformers(needed_by: str, extra: str = "transformers") -> Any:
    try:
        import transformers
    except ImportError as error:
        raise missing_extra(needed_by, extra) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    """A model that is made in here never fetches any. The caller's other models stay as they are."""
    before = os.environ.get(_KERNELS)
    os.environ[_KERNELS] = "NO"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_KERNELS]
        else:
            os.environ[_KERNELS] = before


def stop_hub_kernels(network: nn.Module) -> None:
    """For one that was made elsewhere, which would fetch them as it changes between training and evaluation."""
    for module in network.modules():
        if getattr(module, "_use_kernels", False):
            module._use_kernels = False  # type: ignore[assignment]  # the public setter may fetch the kernels


def with_own_attention(config: Any) -> Any:
    """A config may name a Hub repository for its attention, or a package that transformers replaces with one."""
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            with_own_attention(part)
    return config


def has_own_classifier(config: Any) -> bool:
    """Otherwise it is a tower, whose pooled output gets a head of ours."""
    return type(config) in import_transformers("This model").MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def _load_pretrained(kind: Any, source: str, config: Any) -> tuple[nn.Module, list[str]]:
    """The model, and the names of the tensors that `source` did not fill."""
    model, report = kind.from_pretrained(
        source,
        config=with_own_attention(config),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
        weights_only=True,
    )
    return model, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])


class _ResamplingByProducts(TorchFunctionMode):
    """Bicubic resampling as two matrix products, since its own backward pass has no deterministic kernel on CUDA.

    The weights keep their published grid, so one model still serves any size.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is not nn.functional.interpolate or options["mode"] != "bicubic" or not args[0].requires_grad:
            return function(*args, **options)
        grid, size = args[0], options.pop("size")

        def resample_identity(old: int, new: int) -> torch.Tensor:
            identity = torch.eye(old, dtype=grid.dtype, device=grid.device)
            return function(identity[None, None], size=(new, old), **options)[0, 0]

        rows, columns = map(resample_identity, grid.shape[2:], size)
        with torch.autocast(grid.device.type, enabled=False):
            return (rows @ grid @ columns.T).contiguous(memory_format=torch.channels_last)


def _resample_positions(embeddings: Any, *inputs: Any, **options: Any) -> torch.Tensor:
    with _ResamplingByProducts():
        return type(embeddings).interpolate_pos_encoding(embeddings, *inputs, **options)


class TransformersNet(nn.Module):
    def __init__(
        self,
        config: dict[str, Any],
        num_classes: int,
        *,
        source: str | None = None,
        in_chans: int = 3,
        drop_rate: float = 0.0,
        global_pool: str | None = None,
        **overrides: Any,
    ) -> None:
        """`source` is a repository or folder with published weights. `overrides` are entries of the config."""
        super().__init__()
        transformers = import_transformers("This model")
        own = transformers.AutoConfig.for_model(**config)
        for key, value in overrides.items():
            if not hasattr(own, key):
                raise TypeError(f"the config of {own.model_type} has no {key}")
            setattr(own, key, value)
        own.num_labels = self.num_classes = num_classes
        own.architectures = own.architectures or []  # which choose among the classifiers of DeiT and LeViT
        is_tower = not has_own_classifier(own)
        if global_pool and (global_pool != MEAN_OF_PATCHES or not is_tower):
            raise TypeError(f"{own.model_type} has no pooling called {global_pool}")
        self._averages_patches = bool(global_pool)
        kind = transformers.AutoModel if is_tower else transformers.AutoModelForImageClassification
        new: list[str] = []
        if source is None:
            self.model = kind.from_config(with_own_attention(own), dtype=torch.float32, trust_remote_code=False)
        else:
            self.model, new = _load_pretrained(kind, source, own)
        self._is_grey = in_chans == 1 and getattr(own, "num_channels", 3) == 3
        resamples = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if resamples else {}
        for module in self.model.modules():
            if hasattr(type(module), "interpolate_pos_encoding"):
                module.interpolate_pos_encoding = functools.partial(_resample_positions, module)
        self.head = nn.Linear(own.hidden_size, num_classes) if is_tower else None
        self._refuse_new_body(new, source)
        if is_tower:
            self._has_published_head = bool(source and global_pool and self._takes_head_of(source))
        else:
            self._has_published_head = all(key.endswith("num_batches_tracked") for key in new)
        for head in self._list_heads() if drop_rate else ():
            head.register_forward_pre_hook(_dropping(drop_rate))
        if in_chans not in (1, 3):
            self._widen_stem(in_chans)

    def _widen_stem(self, in_chans: int) -> None:
        """Its RGB weights are repeated over the bands, as timm does."""
        stem = next((module for module in self.model.modules() if isinstance(module, nn.Conv2d)), None)
        if stem is None or stem.in_channels != 3:
            raise UsageError(f"{self.model.config.model_type} cannot take {in_chans} bands. Give 3 with --bands.")
        stem.in_channels = in_chans
        stem.weight = nn.Parameter(adapt_input_conv(in_chans, stem.weight.detach()))
        for module in self.model.modules():
            if getattr(module, "num_channels", None) == 3:  # which it checks each input against
                module.num_channels = in_chans  # type: ignore[assignment]

    @torch.no_grad()
    def _takes_head_of(self, source: str) -> bool:
        """Of a classifier that is built on this tower, as CLIP's. Its logits prove that the two pool alike."""
        transformers = import_transformers(source)
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.num_labels != self.num_classes or not has_own_classifier(config):
            return False
        whole, new = _load_pretrained(transformers.AutoModelForImageClassification, source, config)
        head = getattr(whole, "classifier", None)
        if new or not isinstance(head, nn.Linear):
            return False
        self._list_heads()[0].load_state_dict(head.state_dict())
        side = self.model.config.image_size
        pixels = torch.randn(1, 1, side, side, generator=torch.Generator().manual_seed(0)).expand(-1, 3, -1, -1)
        return torch.allclose(self(pixels), whole(pixel_values=pixels).logits, rtol=1e-3, atol=1e-3)

    def require_published_head(self, source: object) -> None:
        if not self._has_published_head:
            raise UsageError(
                f"Lockstep cannot use the head of {source}, and a random one would take its place. Give another "
                "--model, or train a new head on it with --head-fit."
            )

    def _refuse_new_body(self, new: list[str], source: str | None) -> None:
        body = f"{self.model.base_model_prefix}." if self.head is None else ""
        if lacking := [key for key in new if key.startswith(body) and not key.endswith("num_batches_tracked")]:
            raise UsageError(f"{source} has no weights for {some(lacking, 3)}, which would be random. Give another.")

    def refuse_other_names(self, saved: Collection[str], origin: object, *, saved_by: str | None) -> None:
        """transformers renames tensors from time to time, and translates only the names that were published."""
        if lacking := [name for name, _ in self.named_parameters() if name not in saved]:
            raise UsageError(
                f"{origin} lacks {some(lacking, 3)}. It was saved with transformers {saved_by}, which may name them "
                f"in another way. Run pip install transformers=={saved_by}, or restore the file."
            )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pixels = images.expand(-1, 3, -1, -1) if self._is_grey else images
        output = self.model(pixel_values=pixels, **self._arguments)
        if self.head is None:
            return output.logits
        if not self._averages_patches:
            if getattr(output, "pooler_output", None) is None:
                raise UsageError(f"{self.model.config.model_type} has no pooled output. Give --gp {MEAN_OF_PATCHES}.")
            return self.head(output.pooler_output.flatten(1))
        patches = math.prod(side // self.model.config.patch_size for side in images.shape[2:])
        return self.head(output.last_hidden_state[:, -patches:].mean(1))  # a class token comes before them

    def _list_heads(self) -> list[nn.Module]:
        layers: list[nn.Module] = [module for module in self.modules() if isinstance(module, nn.Linear)]
        return layers[-2:] if type(self.model).__name__.endswith(_DISTILLED) else layers[-1:]

    def get_classifier(self) -> nn.Module | tuple[nn.Module, ...]:
        first, *others = self._list_heads()
        return (first, *others) if others else first

    def _fix_positions(self, state: Mapping[str, torch.Tensor], size: Sequence[int]) -> State:
        """At the input size, for a model that resamples them only when it is told to. A pipeline never tells it."""
        fixed = {}
        for name, module in self.named_modules() if self._arguments else ():
            resample = getattr(type(module), "interpolate_pos_encoding", None)
            positions = state.get(f"{name}.position_embeddings")
            if resample and positions is not None and len(inspect.signature(resample).parameters) == 4:
                holder = copy.copy(module)
                holder._parameters = {**module._parameters, "position_embeddings": nn.Parameter(positions)}
                fixed[f"{name}.position_embeddings"] = resample(holder, positions[:, :0], *size).detach().contiguous()
        return fixed

    def view_for_library(
        self, state: Mapping[str, torch.Tensor], data_config: Mapping[str, Any], *, classes: list[str], problem: str
    ) -> LibraryView:
        """Empty for a tower, for which transformers has no classifier."""
        if self.head is not None:
            return LibraryView()
        channels, *size = data_config["input_size"]
        config = {key: value for key, value in _list_entries(self.model.config).items() if key not in _NOT_KEPT}
        config |= {"architectures": [type(self.model).__name__.removeprefix("FSDP")], "problem_type": problem}
        config |= {
            "id2label": dict(enumerate(classes)),
            "label2id": {name: place for place, name in enumerate(classes)},
        }
        if channels > 1:
            config["num_channels"] = channels
        is_resized = size != np.broadcast_to(config.get("image_size", size), 2).tolist()
        if positions := self._fix_positions(state, size) if is_resized else {}:
            config["image_size"] = size[0] if size[0] == size[1] else size
        return LibraryView("model.", positions, config, describe_processor(data_config))

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith(_TOKENS)}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], tuple[float, ...]]:
        """Gives a parameter's depth: its stage and block. What has none comes before them all, or after."""
        depths: dict[str, tuple[float, ...]] = {}
        outside = -1.0
        for name, _ in self.named_parameters():
            numbers = tuple(map(float, _BLOCK_NUMBER.findall(name)[:2]))
            if numbers:
                outside = math.inf
            depths[name] = numbers or (outside,)
        return depths.__getitem__


def _dropping(rate: float) -> Callable[[nn.Module, tuple[torch.Tensor]], torch.Tensor]:
    return lambda head, inputs: nn.functional.dropout(inputs[0], rate, training=head.training)


def is_in_their_format(config: Any) -> bool:
    return isinstance(config, dict) and "model_type" in config and "architecture" not in config


def _list_entries(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def image_config(published: dict[str, Any], origin: object) -> dict[str, Any]:
    """The config of the part that takes images: the whole model, or its image tower."""
    transformers = import_transformers(f"{origin}, which is in transformers' format,")
    model_type = published["model_type"]
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        cause = "needs code from its repository, which Lockstep does not run" if "auto_map" in published else "is new"
        raise UsageError(
            f"{origin} holds a {model_type} model, which {cause}: transformers {transformers.__version__} does not "
            "know it. Upgrade transformers, or give another --model."
        )
    config = transformers.AutoConfig.for_model(**published)
    config = getattr(config, "vision_config", None) or config
    is_tower = type(config) in transformers.MODEL_MAPPING and hasattr(config, "patch_size")
    if hasattr(config, "mask_ratio"):
        raise UsageError(
            f"{origin} holds a {model_type} model, which hides patches at random and has no classifier. Give timm's "
            "version as --model, such as vit_base_patch16_224.mae."
        )
    if not (has_own_classifier(config) or is_tower) or model_type == "timm_wrapper":
        raise UsageError(
            f"{origin} holds a {model_type} model of transformers, which is neither an image classifier nor a backbone "
            "or tower for one. Give another --model, such as facebook/dinov2-small."
        )
    entries = {key: value for key, value in _list_entries(config).items() if key not in _NOT_KEPT}
    distilled = [name for name in config.architectures or () if name.endswith(_DISTILLED)]
    return entries | ({"architectures": distilled} if distilled else {})


def read_published_labels(published: dict[str, Any]) -> list[str]:
    """Empty for a backbone, whose weights have no head."""
    if not any("ForImageClassification" in name for name in published.get("architectures") or ()):
        return []
    count = published.get("num_labels") or 2  # transformers leaves out its default
    names = published.get("id2label") or {str(place): str(place) for place in range(count)}
    return [names[place] for place in sorted(names, key=int)]


def _draw_probe() -> Image.Image:
    """Smooth, so that filters hardly differ on it, and crops do."""
    blotches = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((640, 480), Resampling.BICUBIC)


def _process(processor: Any, **options: Any) -> torch.Tensor:
    return processor(_draw_probe(), return_tensors="pt", **options)["pixel_values"][0]


def _sizes(processor: Any) -> dict[str, Any]:
    """Some processors enlarge an image beyond their `size`, so it is measured."""
    input_size = list(_process(processor).shape)
    side = input_size[1]
    if getattr(processor, "do_center_crop", False):
        _, height, width = _process(processor, do_center_crop=False).shape
        sizes = {"input_size": input_size, "crop_pct": _share(side, height)}
        return sizes if 3 * width // 4 in range(height - 1, height + 2) else sizes | {"crop_mode": "squash"}
    crop_pct = getattr(processor, "crop_pct", None)
    if dict(processor.size).get("shortest_edge") and not (crop_pct and side >= _LEAST_SQUASHED_SIDE):
        return {"input_size": [3, side, side], "crop_pct": crop_pct or 1.0}
    return {"input_size": input_size, "crop_pct": 1.0, "crop_mode": "squash"}


def _agrees(processor: Any, known: dict[str, Any]) -> bool:
    ours = create_transform(**{**known, "input_size": tuple(known["input_size"])})(_draw_probe())
    theirs = center_crop(_process(processor), list(ours.shape[1:]))  # one that keeps the image's shape does not crop
    return float(((ours - theirs).abs().mean((1, 2)) * torch.tensor(known["std"])).max()) < _MOST_MEAN_PIXEL_ERROR


def _share(cropped: int, resized: int) -> float:
    """timm floors size / crop_pct, so the quotient must not fall a hair short of the resize."""
    return min(int(cropped / resized * 1e6) / 1e6, 1.0)


def data_config(source: str, config: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Its image processor's steps, in timm's terms; and if they are unknown, why."""
    transformers = import_transformers(source)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        sizes = _sizes(processor)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        side = config.get("image_size")
        cause = f"The image processor of {source} cannot be read ({brief(error).partition('. ')[0]})"
        return {"input_size": [3, side, side]} if isinstance(side, int) else {}, cause
    for step in _UNSUPPORTED_STEPS:
        if getattr(processor, step, False):
            raise UsageError(f"The image processor of {source} has {step}, which Lockstep lacks. Give timm's version.")
    # What a processor's value of 1 is, where Lockstep's runs from 0 to 1.
    unit = 1 / (255 * processor.rescale_factor) if processor.do_rescale else 1 / 255
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)

    def per_channel(values: Any) -> list[float]:
        return [round(value * unit, 9) for value in (values if isinstance(values, list | tuple) else [values] * 3)]

    interpolation = _FILTERS.get(processor.resample, "bilinear")
    known = sizes | {"mean": per_channel(mean), "std": per_channel(std), "interpolation": interpolation}
    if not _agrees(processor, known):
        return sizes, f"The image processor of {source} gives other pixels than Lockstep would"
    return known, ""
