"""Stops where the preprocessing or the classes of a model's weights would be a guess."""

from lockstep.config.commands import InferenceSettings
from lockstep.config.fields import flag
from lockstep.config.settings import TrainSettings
from lockstep.data.reading import doubt
from lockstep.nets.classifiers import Architecture, Guess


def input_scaling_guess(architecture: Architecture) -> Guess | None:
    """A state dict does not say whether its Inception or GoogLeNet rescaled its input."""
    if architecture.arguments.get("transform_input") is not False:
        return None
    return Guess(
        f"These weights do not say which input their {architecture.name} takes",
        other_remedy="Those that began as torchvision's published ones take --mean 0.5 --std 0.5. Most others take "
        "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225.",
    )


def require_flags(guess: Guess | None, given: TrainSettings | InferenceSettings) -> None:
    if guess is None:
        return
    names = ["img_size" if name == "input_size" and not given.input_size else name for name in guess.settings]
    if lacking := [flag(name) for name in names if getattr(given, name) is None]:
        doubt(f"{guess.cause}. Give {' and '.join(lacking)}, as the weights were trained. {guess.other_remedy}".strip())


def require_known_input(architecture: Architecture, named_by: str) -> None:
    """For a model whose preprocessing has no flags. `named_by` is the flag that gives the model."""
    if guess := architecture.guess:
        flags = " and ".join(flag(name) for name in guess.settings)
        doubt(f"{guess.cause}. Train it with --config probe and its {flags}, and give that run as {named_by}.")
