"""Opens a saved or published model, whichever task it is for."""

from collections.abc import Mapping

from lockstep.config.commands import EvaluateSettings, InferenceSettings
from lockstep.config.parsing import flag
from lockstep.errors import UsageError
from lockstep.nets.folder import read_config
from lockstep.nets.user_code import import_user_code
from lockstep.tasks.grounding.setup import grounding_scorers, open_grounding_model
from lockstep.tasks.grounding.task import GroundingModel, GroundingScorer
from lockstep.tasks.images.inference import classification_scorers, open_classifier, saved_model_folder
from lockstep.tasks.images.task import ClassificationScorer, ClassifierModel

_FOR_CLASSIFIERS = ("num_classes", "class_map", "img_size", "mean", "std", "crop_pct", "interpolation", "tta")


def open_model(s: InferenceSettings, model_code: str | None) -> ClassifierModel | GroundingModel:
    import_user_code(model_code)
    folder = saved_model_folder(s)
    if folder is None or read_config(folder)["task"] == "classification":
        return open_classifier(s)
    for name in _FOR_CLASSIFIERS:
        if getattr(s, name) != getattr(InferenceSettings, name):
            raise UsageError(f"{flag(name)} is for classifiers, and {folder} holds a grounding model. Remove it.")
    return open_grounding_model(folder)


def open_scorers(s: EvaluateSettings) -> Mapping[str, ClassificationScorer | GroundingScorer]:
    model = open_model(s, s.model_code)
    return classification_scorers(model, s) if isinstance(model, ClassifierModel) else grounding_scorers(model, s)
