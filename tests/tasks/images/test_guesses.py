"""Preprocessing and classes are never guessed."""

import json
import shutil

import pytest
import torchvision
import transformers
from safetensors.torch import save_file

from lockstep.config.commands import EmbedSettings, InferenceSettings
from lockstep.config.objects import NO_OBJECTS
from lockstep.config.settings import TrainSettings
from lockstep.support.errors import UsageError
from lockstep.tasks.images.use.label_review import review
from lockstep.tasks.registry import create_task, open_model

HALVES = {"mean": (0.5,), "std": (0.5,)}


def opened(**settings):
    return open_model(InferenceSettings(**settings), model_code=None).model


def task_of(photos, resuming=False, **settings):
    asked = TrainSettings(data=str(photos), cache="off", max_samples=6, **settings)
    return create_task(asked, on_gpu=False, resuming=resuming, objects=NO_OBJECTS)


def test_a_model_with_no_image_processor_needs_its_statistics(photos, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    model = {"model": str(tmp_path), "pretrained": True}
    for use in (opened, lambda **settings: task_of(photos, **settings).model):
        with pytest.raises(UsageError, match=r"image processor .* Give --std and --img-size,"):
            use(**model, mean=(0.5,))
        assert use(**model, **HALVES, img_size=32).preprocessing.std == (0.5,) * 3
    assert task_of(photos, resuming=True, **model) and task_of(photos, model=str(tmp_path))
    with pytest.raises(UsageError, match="give that run as --kd-model-name"):
        task_of(photos, model="test_resnet", kd_model_name=(str(tmp_path),))
    with pytest.raises(UsageError, match="give that run as --model"):
        review({"train": None}, None, EmbedSettings(**model), runner=None)


@pytest.mark.parametrize("architecture", ["resnet18", "unknown_to_timm"])
def test_a_weights_file_beside_another_models_config_needs_its_flags(architecture, body, tmp_path):
    file = shutil.copy(body / "model.safetensors", tmp_path / "mine.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture}))
    (tmp_path / "names.txt").write_text("\n".join("abcdefg"))
    named = {"model": "test_resnet", "checkpoint": str(file), "num_classes": 7}
    with pytest.raises(UsageError, match="Give --img-size and --mean and --std and --class-map,"):
        opened(**named)
    model = opened(**named, **HALVES, input_size=(3, 24, 24), class_map=str(tmp_path / "names.txt"))
    assert (model.objective.classes, model.preprocessing.size.side) == (list("abcdefg"), 24)


def test_bare_weights_of_a_googlenet_need_their_statistics(photos, tmp_path):
    network = torchvision.models.googlenet(num_classes=3, aux_logits=False, init_weights=False)
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    named = {"model": "torchvision/googlenet", "img_size": 32}
    with pytest.raises(UsageError, match=r"--mean 0\.5 --std 0\.5"):
        opened(**named, checkpoint=str(tmp_path / "w.safetensors"), num_classes=3)
    named["initial_checkpoint"] = str(tmp_path / "w.safetensors")
    with pytest.raises(UsageError, match=r"--mean 0\.5 --std 0\.5"):
        task_of(photos, **named)
    assert task_of(photos, **named, **HALVES).choices["mean"] == (0.5,) * 3
