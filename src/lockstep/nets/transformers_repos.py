"""Reads what a repository or folder in transformers' format says of its model. No code of theirs is run."""

import json
from typing import Any

from PIL.Image import Resampling

from lockstep.errors import UsageError, brief
from lockstep.nets.transformers_library import import_transformers
from lockstep.nets.transformers_net import has_own_classifier

# These describe the published head or the machine that saved it.
_NOT_KEPT = ("_name_or_path", "architectures", "auto_map", "id2label", "label2id", "dtype", "problem_type")
_UNSUPPORTED_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top", "do_color_quantize")
_LEAST_SQUASHED_SIDE = 384  # from which ConvNeXt's processor does not crop
_FILTERS = {Resampling.NEAREST: "nearest", Resampling.BICUBIC: "bicubic", Resampling.LANCZOS: "lanczos"}


def is_in_their_format(config: Any) -> bool:
    return isinstance(config, dict) and "model_type" in config and "architecture" not in config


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
    if not (has_own_classifier(config) or is_tower) or model_type == "timm_wrapper":
        raise UsageError(
            f"{origin} holds a {model_type} model of transformers, which is neither an image classifier nor a backbone "
            "or tower for one. Give another --model, such as hf-hub:facebook/dinov2-small."
        )
    entries = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in entries.items() if key not in _NOT_KEPT}


def published_labels(published: dict[str, Any]) -> list[str]:
    """Empty for a backbone, whose weights have no head."""
    if not any("ForImageClassification" in name for name in published.get("architectures") or ()):
        return []
    count = published.get("num_labels") or 2  # transformers leaves out its default
    names = published.get("id2label") or {str(place): str(place) for place in range(count)}
    return [names[place] for place in sorted(names, key=int)]


def _sizes(processor: Any) -> dict[str, Any]:
    size = dict(processor.size)
    crop = dict(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    if short_side := size.get("shortest_edge"):
        if crop:
            return {"input_size": [3, crop["height"], crop["width"]], "crop_pct": _share(crop["height"], short_side)}
        input_size = [3, short_side, short_side]
        crop_pct = getattr(processor, "crop_pct", None)
        if crop_pct and short_side >= _LEAST_SQUASHED_SIDE:
            return {"input_size": input_size, "crop_pct": 1.0, "crop_mode": "squash"}
        return {"input_size": input_size, "crop_pct": crop_pct or 1.0}
    crop = crop or size
    crop_pct = _share(crop["height"], size["height"])
    return {"input_size": [3, crop["height"], crop["width"]], "crop_pct": crop_pct, "crop_mode": "squash"}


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
    return sizes | {"mean": per_channel(mean), "std": per_channel(std), "interpolation": interpolation}, ""
