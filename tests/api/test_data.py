"""`fit` with a caller's data sets and transform."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from jobs import assert_same_run, records, weights
from own_objects import QUICK, fit, network
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import lockstep
from lockstep.config.objects import Objects
from lockstep.config.settings import SourceSettings, TrainSettings
from lockstep.data.augment.device_stage import network_inputs
from lockstep.data.draws import Stream, seeds
from lockstep.data.labels import CLASS_LABELS
from lockstep.data.sampler import samples_at
from lockstep.data.samples import settle_reading
from lockstep.data.sources.own_dataset import dataset_samples
from lockstep.tasks.images.setup import create_task

CLASSES = ["blue", "green", "red"]
MEAN, STD = (0.2, 0.3, 0.4), (0.5, 0.25, 0.2)
PIXELS = np.zeros((8, 8, 3), np.uint8)
ARRAYS = datasets.Features(
    label=datasets.ClassLabel(names=CLASSES), pixel_values=datasets.Array3D((16, 16, 3), "uint8")
)
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.fixture(scope="module")
def lossless(tmp_path_factory):
    """PNG files that need no resizing, so that every form of data, cached or not, gives the same pixels."""
    folder = tmp_path_factory.mktemp("lossless")
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        for index in range(24):
            (folder / split / CLASSES[index % 3]).mkdir(parents=True, exist_ok=True)
            pixels = generator.integers(0, 256, (16, 16, 3), np.uint8)
            Image.fromarray(pixels).save(folder / split / CLASSES[index % 3] / f"{index:02}.png")
    return folder


def task_for(**given):
    model = network(channels=given.get("in_chans", 3))
    objects = Objects(model=model, **{name: given.pop(name, None) for name in ("data", "val_data", "transform")})
    return create_task(TrainSettings(**objects.names, **given), on_gpu=False, resuming=False, objects=objects)


class Items:
    def __init__(self, items, **attributes):
        self.items = items
        vars(self).update(attributes)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def frame(folder):
    """With an index that is no position, as filtering leaves one."""
    rows = [(index, path, CLASSES[label]) for index, (path, label) in enumerate(ImageFolder(folder).samples)]
    return pd.DataFrame(rows, columns=["id", "file", "label"], index=range(50, 2, -2))


def hub_set(folder):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)})
    pairs = list(ImageFolder(folder))[::-1]
    backwards = datasets.Dataset.from_dict(
        dict(zip(features, map(list, zip(*pairs, strict=True)), strict=True)), features
    )
    return backwards.select(range(23, -1, -1))


FORMS = {
    "folder": ImageFolder,
    "folder of tensors": lambda folder: ImageFolder(folder, transforms.ToTensor()),
    "subset": lambda folder: Subset(Subset(ImageFolder(folder), range(23, -1, -1)), range(23, -1, -1)),
    "list of names": lambda folder: [(np.asarray(image), CLASSES[label]) for image, label in ImageFolder(folder)],
    "tensors": lambda folder: TensorDataset(
        torch.stack([v2.functional.to_image(image) for image, _ in ImageFolder(folder)]),
        torch.tensor(ImageFolder(folder).targets),
    ),
    "dicts with stale targets": lambda folder: Items(
        [{"image": path, "label": label, "id": 7} for path, label in ImageFolder(folder).samples],
        targets=[0] * 24,
        classes=CLASSES,
    ),
    "concatenation": lambda folder: Subset(ImageFolder(folder), range(5)) + Subset(ImageFolder(folder), range(5, 24)),
    "datasets of arrays": lambda folder: (
        hub_set(folder)
        .map(lambda row: {"pixel_values": np.asarray(row["img"])}, remove_columns="img", features=ARRAYS)
        .with_format("torch")
    ),
    "frame of paths": frame,
    "frame of images": lambda folder: frame(folder).assign(file=[image for image, _ in ImageFolder(folder)]),
    "datasets": hub_set,
    "datasets with a transform": lambda folder: hub_set(folder).with_transform(
        lambda rows: {"pixel_values": [np.asarray(image) for image in rows["img"]], "label": rows["label"]}
    ),
}


@pytest.fixture(scope="module")
def from_files(lossless, tmp_path_factory):
    output = tmp_path_factory.mktemp("from-files")
    return lockstep.fit(**QUICK | {"model": network(), "data": lossless, "batch_size": 8, "output": output})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_data_trains_the_same_weights(lossless, from_files, tmp_path, form):
    data = {"data": FORMS[form](lossless / "train"), "val_data": FORMS[form](lossless / "val")}
    result = fit(lossless, tmp_path, batch_size=8, **data)
    assert records(result) == records(from_files)
    assert all(torch.equal(tensor, weights(result)[name]) for name, tensor in weights(from_files).items())
    assert lockstep.load(result, model=network()).classes == (list("012") if form == "tensors" else CLASSES)


def test_pixels_in_nested_lists_are_read_as_arrays():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3))
    data = datasets.Dataset.from_dict({"pixel_values": pixels.tolist(), "label": [0, 1, 2]}).with_format("torch")
    task = task_for(data=data, val_data=data, img_size=8)
    assert np.array_equal(task.val_data.load(np.arange(3))["images"], pixels)


def test_labels_are_those_that_the_items_have_and_names_match_by_name(lossless):
    task = task_for(data=ImageFolder(lossless / "train", target_transform=lambda label: 2 - label), val_fraction=0.25)
    assert task.model.objective.classes == list("012") and task.train_data.samples.labels[0] == 2
    reds = ImageFolder(lossless / "val")
    reds.classes = ["red"]
    reds.samples = [(path, 0) for path, label in reds.samples if label == 2]
    assert task_for(data=ImageFolder(lossless / "train"), val_data=reds).val_data.samples.labels.tolist() == [2] * 8


def test_the_parts_of_a_concatenation_are_matched_by_name():
    first = Items([(PIXELS, 0), (PIXELS, 1)], classes=["cat", "dog"])
    second = Items([(PIXELS, 0), (PIXELS, 1)], classes=["dog", "fox"])
    task = task_for(data=Subset(ConcatDataset([first, second]), [3, 2, 1, 0]), val_data=ConcatDataset([second]))
    assert task.model.objective.classes == ["cat", "dog", "fox"]
    assert (task.train_data.samples.labels.tolist(), task.val_data.samples.labels.tolist()) == ([2, 1, 1, 0], [1, 2])
    with pytest.raises(lockstep.UsageError, match="one has no names"):
        task_for(data=ConcatDataset([first, second, [(PIXELS, 0)]]))


def test_names_follow_a_datasets_classes_and_labels_that_do_not_are_named(messages):
    by_name = Items([(PIXELS, name) for name in "abc"], classes=list("cab"))
    assert task_for(data=by_name, val_data=by_name).train_data.samples.labels.tolist() == [1, 2, 0]
    from_one = Items([(PIXELS, 1), (PIXELS, 2)], classes=["cat", "dog"])
    assert task_for(data=from_one, val_data=from_one).model.objective.classes == list("012")
    assert "do not index its `classes`" in messages()


def test_bare_numbers_beside_classes_that_are_other_numbers_are_refused():
    pairs = [(PIXELS, label) for label in range(3)]
    as_image_folder_sorts = Items(pairs, classes=["1", "10", "2"])
    for data, val_data in ((as_image_folder_sorts, pairs), (pairs, as_image_folder_sorts)):
        with pytest.raises(lockstep.UsageError, match="are bare numbers"):
            task_for(data=data, val_data=val_data)
    assert task_for(data=Items(pairs, classes=list("zyx")), val_data=pairs).val_data.samples.labels.tolist() == [
        0,
        1,
        2,
    ]


def test_a_step_that_prediction_would_lack_is_named(lossless, messages):
    task_for(data=ImageFolder(lossless / "train", v2.Compose(TO_FLOATS)), transform=v2.RandomGrayscale(0.5))
    assert "warning" not in messages()
    with pytest.raises(lockstep.UsageError, match=r"turns every image grey.*in_chans=1"):
        task_for(data=ImageFolder(lossless / "train"), transform=v2.Grayscale(3))
    task_for(data=ImageFolder(lossless / "train"), transform=v2.Grayscale(3), in_chans=1)


def read_with(folder, transform):
    return dataset_samples(ImageFolder(folder, transform), "data", options=SourceSettings(), kind=CLASS_LABELS)


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        (v2.Resize((8, 8)), "Resize"),
        (ImageOps.invert, "invert"),
        (v2.Compose([v2.RandomHorizontalFlip(), v2.Grayscale(3), *TO_FLOATS]), "Grayscale"),
        (transforms.Compose([transforms.ToTensor(), lambda image: image.flip(0)]), "<lambda>"),
    ],
)
def test_a_step_inside_a_dataset_stops_all_but_a_resumed_run(lossless, transform, name):
    with pytest.raises(lockstep.UsageError, match=rf"data has a transform of its own \({name}\).*img_size="):
        read_with(lossless / "train", transform)
    with settle_reading():
        assert len(read_with(lossless / "train", transform)) == 24


def test_steps_that_keep_the_pixels_or_only_draw_may_stay_inside(lossless):
    for steps in ([lambda image: image.convert("RGB"), np.array], [v2.RandomCrop(8), transforms.ToTensor()]):
        assert len(read_with(lossless / "train", transforms.Compose(steps))) == 24


@pytest.mark.parametrize("name", ["stretches", "published"])
def test_validation_sees_what_a_pipeline_with_no_randomness_gives(photos, name):
    transform = {
        "stretches": transforms.Compose(
            [transforms.Resize((40, 40)), transforms.CenterCrop(32), transforms.ToTensor()]
        ),
        "published": ResNet18_Weights.DEFAULT.transforms(),
    }[name]
    folder = ImageFolder(photos / "train")
    task = task_for(data=folder, val_data=folder, transform=transform, crop_pct=0.875 if name == "published" else None)
    (trained_on,), _ = network_inputs(task.train_data, task.train_data.load(0, np.arange(6)))
    scored_on = task.val_data.preprocessing.normalize(
        task.val_data.load(samples_at(np.arange(6), 100, 42, 0))["images"]
    )
    torch.testing.assert_close(trained_on, scored_on, atol=1e-4, rtol=0)


def test_a_frames_split_column_and_a_dataset_dicts_splits_are_used(lossless):
    joined = pd.concat(
        [frame(lossless / "train").assign(split="train"), frame(lossless / "val")[:9].assign(split="Val")]
    )
    by_split = datasets.DatasetDict(train=hub_set(lossless / "train"), test=hub_set(lossless / "val").select(range(9)))
    for data in (joined, by_split):
        task = task_for(data=data)
        assert (len(task.train_data), len(task.val_data)) == (24, 9)


def test_only_files_are_cached_and_changed_data_is_refused_on_resume(lossless, tmp_path):
    items = FORMS["list of names"](lossless / "train")
    assert [task_for(data=data).choices["cache"] for data in (items, frame(lossless / "train"))] == ["off", "raw"]
    assert task_for(data=frame(lossless / "train"), val_data=items).val_data.cache is None
    fit(lossless, tmp_path, data=items, batch_size=8, epochs=1)
    with pytest.raises(lockstep.UsageError, match="has changed"):
        fit(lossless, tmp_path, data=[(255 - image, label) for image, label in items], batch_size=8)


def test_a_dataset_that_draws_random_numbers_is_named_and_still_resumes(lossless, tmp_path, messages):
    generator = np.random.default_rng()
    noisy = ImageFolder(
        lossless / "train", lambda image: np.asarray(image) // generator.integers(1, 99, dtype=np.uint8)
    )
    fit(lossless, tmp_path, data=noisy, batch_size=8, epochs=1)
    assert "data gives another image each time" in messages()
    assert fit(lossless, tmp_path, data=noisy, batch_size=8).metrics[-1]["step"] == 6


class Endless(IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([{"text": "a", "label": 0}] * 4, r"data\[0\] must be a pair.*It is a dict with the keys 'text', 'label'"),
        ([PIXELS] * 4, r"must be a pair.*It is a ndarray of uint8 with the shape \[8, 8, 3\]"),
        ([(PIXELS, 0), (PIXELS, 1, 2)], r"data\[1\] must be a pair.*a tuple of length 3"),
        ([(PIXELS, torch.eye(2)[0])] * 4, r"label of data\[0\] must be one number or name.*shape \[2\]"),
        ([(PIXELS, 0.5)] * 4, r"data\[0\]: the label '0.5' is neither"),
        ([(torch.zeros(10), index % 2) for index in range(8)], r"image of data\[0\] must be a path.*shape \[10\]"),
        ([(torch.full((3, 8, 8), -2.0), index % 2) for index in range(8)], "floats from -2 to -2.*mean= and std="),
        ([], "is empty"),
        (DataLoader([1]), "DataLoader. Give its .dataset"),
        (Endless(), "map-style Dataset"),
        (pd.DataFrame({"age": [1], "label": [0]}), "none of age, label has any"),
        (pd.DataFrame({"path": ["a.png"]}), "a column of labels"),
        (pd.DataFrame({"path": ["a.png"], "age": [1], "sex": [0]}), "several columns"),
        (pd.DataFrame({"path": ["a.png", "b.png"], "label": [None, None]}), "no label"),
    ],
)
def test_wrong_data_is_named_with_what_was_expected_and_what_came(tmp_path, data, words):
    with pytest.raises(lockstep.UsageError, match=words):
        lockstep.fit(**QUICK, model=network(outputs=2), data=data, output=tmp_path)


def albumentations():
    import albumentations as library

    steps = [library.RandomCrop(12, 12), library.HorizontalFlip(), library.RandomBrightnessContrast(p=1)]
    return library.Compose([*steps, library.Normalize(MEAN, STD), library.pytorch.ToTensorV2()])


PIPELINES = {
    "v2": lambda: v2.Compose([v2.RandomResizedCrop(12), *TO_FLOATS, v2.Normalize(MEAN, STD), v2.RandomErasing(1)]),
    "v2 for tensors": lambda: v2.Compose([v2.RandomCrop(12), TO_FLOATS[1], v2.Normalize(MEAN, STD)]),
    "albumentations": albumentations,
}


@pytest.mark.parametrize("name", PIPELINES)
def test_the_network_gets_what_the_pipeline_gives_and_validation_is_normalized_alike(lossless, name):
    import random

    folder = ImageFolder(lossless / "train")
    task = task_for(data=folder, val_data=folder, transform=PIPELINES[name]())
    positions = np.arange(4, 12)
    (inputs,), _ = network_inputs(task.train_data, task.train_data.load(1, positions))
    pipeline = PIPELINES[name]()
    for ours, index, seed in zip(
        inputs, samples_at(positions, 24, 42, 1), seeds(42, 1, Stream.POLICY, positions), strict=True
    ):
        image, _ = folder[index]
        torch.manual_seed(seed)
        if name == "albumentations":
            pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
            theirs = pipeline(image=np.asarray(image))["image"]
        else:
            theirs = pipeline(image if name == "v2" else v2.functional.to_image(image))
        torch.testing.assert_close(ours, theirs.as_subclass(torch.Tensor), atol=1e-5, rtol=0)
    preprocessing = task.val_data.preprocessing
    assert (preprocessing.size, preprocessing.mean, preprocessing.std) == ((12, 12), MEAN, STD)


@pytest.mark.parametrize("name", ["v2", "albumentations"])
def test_a_pipeline_resumes_exactly_whatever_the_workers(lossless, tmp_path, name):
    def train(output, **changes):
        return fit(lossless, tmp_path / output, transform=PIPELINES[name](), img_size=None, batch_size=8, **changes)

    train("a", log_interval=2)
    assert not train("b", log_interval=2, workers=1, callbacks=[lambda record: record["step"] == 4]).finished
    train("b", workers=2)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_large_float_batches_come_whole_through_shared_memory(lossless):
    from lockstep.engine.loading import Loader

    transform = v2.Compose([v2.RandomResizedCrop(128), *TO_FLOATS])
    images = task_for(data=ImageFolder(lossless / "train"), transform=transform).train_data
    loader = Loader(images.load, [(0, np.arange(8))], workers=1, device=torch.device("cpu"))
    (batch,) = loader
    assert batch["images"].is_shared() and torch.equal(batch["images"], images.load(0, np.arange(8))["images"])
    assert images.shared_bytes(8) == 4 * batch["images"].nbytes
    loader.close()


def test_a_pipeline_that_keeps_the_size_gets_validations_crop(photos, tmp_path):
    folder = ImageFolder(photos / "train")
    task = task_for(data=folder, val_data=folder, transform=v2.RandomHorizontalFlip(1), img_size=16)
    order = samples_at(np.arange(6), 100, 42, 0)
    assert torch.equal(task.train_data.load(0, np.arange(6))["images"], task.val_data.load(order)["images"].flip(2))
    fit(photos, tmp_path, transform=v2.RandomHorizontalFlip(1), epochs=1)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["transform"] == "python:RandomHorizontalFlip"


@pytest.mark.parametrize(
    ("transform", "more", "words"),
    [
        (v2.RandomCrop(12), {}, "img_size= is 16, and transform= has 12"),
        (v2.Resize((16, 12)), {}, "img_size= is 16, and transform= has 16 px high and 12 wide"),
        (v2.Resize(12), {}, "must give images of 16 x 16 px, and gave one of 12 x 12"),
        (v2.RandomCrop(99), {}, "failed on a training image of 16 x 16 px: ValueError"),
        (v2.Compose([*TO_FLOATS, lambda x: 2 * x - 1]), {}, "floats from 0 to 1 before any Normalize.*gave -1 to 1"),
        (v2.Compose([*TO_FLOATS, v2.Normalize(MEAN, STD)]), {"mean": 0.5}, "mean= is .*transform= has"),
        (lambda image: (image, image), {}, "must give one image.*gave a tuple of length 2"),
        ([v2.RandomCrop(12)], {}, "pipeline, and got a list of length 1"),
    ],
)
def test_a_wrong_transform_is_named(lossless, tmp_path, transform, more, words):
    with pytest.raises(lockstep.UsageError, match=words):
        fit(lossless, tmp_path, transform=transform, batch_size=8, **more)
