"""A network of the transformers library, with the methods by which timm's optimizers know a model."""

import inspect
import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from lockstep.errors import UsageError, some
from lockstep.nets.transformers_library import import_transformers, with_own_attention

MEAN_OF_PATCHES = "avg"  # as timm's --gp has it
_BLOCK_NUMBER = re.compile(r"\.(?:stages?|layers?|blocks?)\.(\d+)")
_TOKENS = ("cls_token", "mask_token", "register_tokens", "position_embeddings", "position_embedding.weight")


def has_own_classifier(config: Any) -> bool:
    """Otherwise it is a tower, whose pooled output gets a head of ours."""
    return type(config) in import_transformers("This model").MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def _loaded(kind: Any, source: str, config: Any) -> tuple[nn.Module, list[str]]:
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
        is_tower = not has_own_classifier(own)
        if global_pool and (global_pool != MEAN_OF_PATCHES or not is_tower):
            raise TypeError(f"{own.model_type} has no pooling called {global_pool}")
        self._averages_patches = bool(global_pool)
        kind = transformers.AutoModel if is_tower else transformers.AutoModelForImageClassification
        new: list[str] = []
        if source is None:
            self.model = kind.from_config(with_own_attention(own), dtype=torch.float32, trust_remote_code=False)
        else:
            self.model, new = _loaded(kind, source, own)
        self._is_grey = in_chans == 1 and getattr(own, "num_channels", 3) == 3
        resamples = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if resamples else {}
        self.head = nn.Linear(own.hidden_size, num_classes) if is_tower else None
        self._refuse_new_body(new, source)
        if is_tower:
            self._has_published_head = bool(source and global_pool and self._takes_head_of(source))
        else:
            self._has_published_head = all(key.endswith("num_batches_tracked") for key in new)
        if drop_rate:
            self.get_classifier().register_forward_pre_hook(_dropping(drop_rate))

    @torch.no_grad()
    def _takes_head_of(self, source: str) -> bool:
        """Of a classifier that is built on this tower, as CLIP's. Its logits prove that the two pool alike."""
        transformers = import_transformers(source)
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.num_labels != self.num_classes or not has_own_classifier(config):
            return False
        whole, new = _loaded(transformers.AutoModelForImageClassification, source, config)
        head = getattr(whole, "classifier", None)
        if new or not isinstance(head, nn.Linear):
            return False
        self.get_classifier().load_state_dict(head.state_dict())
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
            return self.head(output.pooler_output.flatten(1))
        patches = math.prod(side // self.model.config.patch_size for side in images.shape[2:])
        return self.head(output.last_hidden_state[:, -patches:].mean(1))  # a class token comes before them

    def get_classifier(self) -> nn.Module:
        return self.head or [module for module in self.model.modules() if isinstance(module, nn.Linear)][-1]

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
