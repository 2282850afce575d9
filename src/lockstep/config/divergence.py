"""What to advise when the loss or the weights stop being finite."""

from lockstep.config.fields import flag
from lockstep.config.settings import TrainSettings

_FAR_FROM_USUAL = 1e4  # for a factor whose usual size is about 1


def _suspects(settings: TrainSettings) -> list[str]:
    """The settings that are extreme enough to be the cause at any learning rate."""
    weights = [float(text) for text in settings.class_weights if text != "balanced"]
    is_extreme = {
        "re_value": settings.reprob and settings.remode == "const" and abs(settings.re_value) > _FAR_FROM_USUAL,
        "std": min(settings.std or (1,)) < 1 / _FAR_FROM_USUAL,
        "aux_factor": settings.aux_factor > _FAR_FROM_USUAL,
        "dual_cutout": (settings.dual_cutout or 0) > _FAR_FROM_USUAL,
        "class_weights": max(weights, default=0) > _FAR_FROM_USUAL,
        "color_jitter": max(settings.color_jitter, default=0) > _FAR_FROM_USUAL,
        "weight_decay": (settings.weight_decay or 0) > _FAR_FROM_USUAL,
        "opt_eps": settings.opt_eps is not None and settings.opt_eps < 1e-38,  # which fp32 holds as 0
        "decay_rate": settings.decay_rate > 1 and settings.sched in ("step", "multistep", "exponential"),
    }
    return [flag(name) for name, found in is_extreme.items() if found]


def divergence_remedy(settings: TrainSettings) -> str:
    if suspects := _suspects(settings):
        return f"Remove {' and '.join(suspects)}, or give a value nearer the default."
    return "Lower --lr, or give --clip-grad."
