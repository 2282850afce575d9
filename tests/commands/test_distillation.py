"""Learning from a teacher."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from jobs import assert_same_run, records, run, signal_at, weights
from PIL import Image
from torch.nn import functional

from lockstep.config.settings import TrainSettings
from lockstep.data.preprocessing import Preprocessing
from lockstep.support.errors import UsageError
from lockstep.support.sizes import Size
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objectives.single_label import SingleLabel
from lockstep.tasks.images.setup import create_task
from lockstep.tasks.images.teacher import Teacher


def teacher_of(folder, **settings):
    """For a student that has the classes in another order, and another size and normalization."""
    classes = ["red", "blue", "green"]
    preprocessing = Preprocessing.from_timm(
        {
            "input_size": (3, 64, 64),
            "mean": (0.1, 0.2, 0.3),
            "std": (0.9,) * 3,
            "crop_pct": 1,
            "interpolation": "bicubic",
        }
    )
    student = ImageModel(
        network=torch.nn.Flatten(), preprocessing=preprocessing, objective=SingleLabel(classes, classes)
    )
    teacher = Teacher.of(TrainSettings(kd_model_name=(str(folder),), **settings), student, train=None)
    teacher.model.network.eval()
    return teacher


def test_the_teacher_sees_its_own_size_and_normalization_and_answers_in_the_students_order(trained):
    teacher = teacher_of(trained)
    assert teacher.model.preprocessing.size == Size(32, 32)
    pixels = torch.randint(256, (4, 64, 64, 3), generator=torch.Generator().manual_seed(0))
    network = timm.create_model(f"local-dir:{trained}/best", pretrained=True).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    shrunk = functional.interpolate(pixels.permute(0, 3, 1, 2) / 255, 32, mode="bilinear", antialias=True)
    expected = network((shrunk - mean) / std)[:, [2, 0, 1]]
    assert torch.allclose(teacher.logits(teacher.student.preprocessing.normalize(pixels)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "task_weight", "weight"),
    [({}, 1, 1), ({"task_loss_weight": 0.25}, 0.25, 0.75), ({"task_loss_weight": 2, "distill_loss_weight": 3}, 2, 3)],
)
def test_the_loss_is_hintons_with_timms_weights(trained, settings, task_weight, weight):
    logits, taught = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    wanted = (taught / 2).softmax(1)
    divergence = (wanted * (wanted / (logits / 2).softmax(1)).log()).sum(1).mean()
    found = teacher_of(trained, kd_temperature=2, **settings).loss(torch.tensor(0.7), logits, taught)
    assert float(found["loss"]) == pytest.approx(task_weight * 0.7 + weight * 4 * float(divergence), rel=1e-5)


def test_a_resume_with_an_ensemble_and_unlabelled_images_is_exact(quick, trained, unbroken, make_images, tmp_path):
    shutil.copytree(unbroken, tmp_path / "second")
    flags = [*quick, "--kd-model-name", trained, tmp_path / "second", "--mixup", "1", "--resume", "auto"]
    flags += ["--unlabelled", make_images(tmp_path / "more", 44, seed=5), "--output"]
    assert "and 44 unlabelled images" in run(*flags, tmp_path / "whole").ok().out
    assert records(tmp_path / "whole")[-1]["step"] == 2 * (144 // 24)
    assert all(record["distill_loss"] > 0 for record in records(tmp_path / "whole", "train"))
    checkpoint = "checkpoints/step-00000012"
    assert weights(tmp_path / "whole", checkpoint).keys() == weights(unbroken).keys()

    assert run(*flags, tmp_path / "parts", prelude=signal_at(7)).code == 143
    (tmp_path / "second/best").rename(tmp_path / "kept")
    shutil.copytree(trained / "best", tmp_path / "second/best")
    run(*flags, tmp_path / "parts").refused("--kd-model-name")
    shutil.rmtree(tmp_path / "second/best")
    (tmp_path / "kept").rename(tmp_path / "second/best")
    run(*flags, tmp_path / "parts").ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(("task", "metric"), [("multilabel", "map"), ("regression", "r2")])
def test_a_student_learns_tags_and_numbers_from_the_teacher_alone(on_patches, patches, learned, tmp_path, task, metric):
    flags = [*on_patches(task), "--val-data", patches / "val.csv", "--epochs", "15", "--lr", "0.004"]
    flags += ["--val-interval", "15", "--kd-model-name", learned(task), "--task-loss-weight", "0"]
    run(*flags, "--output", tmp_path).ok()
    assert records(tmp_path, "val")[-1][metric] > 0.9 * records(learned(task), "val")[-1][metric] > 0


def test_a_pretrained_teacher_gets_a_fitted_head_in_every_launch(quick, body, tmp_path):
    flags = [*quick, "--kd-model-name", f"local-dir:{body}", "--resume", "auto", "--output"]
    assert "Fitted the teacher's head" in run(*flags, tmp_path / "whole", processes=2).ok().out
    assert run(*flags, tmp_path / "parts", prelude=signal_at(3), processes=2).code == 143
    run(*flags, tmp_path / "parts", processes=2).ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_an_unreadable_unlabelled_file_is_named(quick, trained, make_images, tmp_path):
    more = make_images(tmp_path / "more", 19, seed=5)
    (more / "bad.jpg").write_text("no image")
    assert (
        "bad.jpg"
        in run(*quick, "--kd-model-name", trained, "--unlabelled", more, "--output", tmp_path / "run").ok().out
    )


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
def test_the_teacher_sees_deep_images_in_its_own_range_or_the_run_stops(prefix, trained, photos, tmp_path):
    folder = shutil.copytree(trained / "best", tmp_path / "teacher")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intensity_range": [500, 2500]}))
    values = np.random.default_rng(0).integers(1000, 4000, (32, 32)).astype(np.uint16)
    for name in ("blue", "green", "red"):
        (tmp_path / "deep" / name).mkdir(parents=True)
        Image.fromarray(values).save(tmp_path / "deep" / name / "0.png")

    def seen(data, *bounds):
        """The teacher's input for the first image, from 0 to 1; and the student's."""
        flags = {"data": str(data), "val_data": str(data), "cache": "off", "intensity_range": bounds, "img_size": 32}
        asked = TrainSettings(model="test_resnet", kd_model_name=(f"{prefix}{folder}",), **flags)
        task = create_task(asked, on_gpu=False, resuming=False)
        pixels = task.val_data.load(np.arange(1))["images"]
        inputs = []
        task.teacher.model.network.eval().register_forward_pre_hook(lambda _, given: inputs.extend(given))
        task.teacher.logits(task.model.preprocessing.normalize(pixels))
        return task.teacher.model.preprocessing.denormalize(inputs[0])[0, ..., 0] / 255, pixels[0, ..., 0] / 255

    assert seen(tmp_path / "deep", 1000, 4000)[0] == pytest.approx(((values - 500) / 2000).clip(0, 1), abs=0.006)
    assert np.allclose(*seen(photos / "val", 1000, 4000), atol=0.003)
    with pytest.raises(UsageError, match="--intensity-range 500 2500"):
        seen(tmp_path / "deep", 0, 65535)
    shutil.copy(photos / "val/red/2.png", tmp_path / "deep/red")
    with pytest.raises(UsageError, match="--intensity-range 500 2500"):
        seen(tmp_path / "deep", 1000, 4000)
    assert np.allclose(*seen(tmp_path / "deep", 500, 2500), atol=0.003)


def test_a_teacher_of_other_classes_or_another_task_is_refused(quick, learned, photos):
    run(*quick, "--kd-model-name", learned("classification")).refused("lacks the classes", "blue")
    run(*quick, "--kd-model-name", learned("regression")).refused("is for regression")
    run(*quick, "--unlabelled", photos).refused("--kd-model-name")
