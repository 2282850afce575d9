"""Writes one labelled set in each layout that Lockstep reads. A writer returns the settings that open it."""

import csv
import io
import json
import shutil
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lockstep.config.settings import TrainSettings
from lockstep.data.classes import match_class_splits
from lockstep.data.decode import read_picture
from lockstep.data.sources.training import open_training_data


@dataclass(frozen=True)
class Item:
    number: int  # which its pixels spell
    label: str
    split: str  # train or val

    @property
    def file(self):
        return f"p{self.number}.png"

    @property
    def png(self):
        encoded = io.BytesIO()
        Image.new("RGB", (4, 4), (self.number % 256, self.number // 256, 0)).save(encoded, "PNG")
        return encoded.getvalue()


def items(classes=("cat", "dog", "fox"), train=12, val=6):
    splits = ["train"] * train + ["val"] * val
    return [Item(number, classes[number % len(classes)], split) for number, split in enumerate(splits)]


def opened(data=None, **options):
    settings = TrainSettings(data=data and str(data), **options)
    found = open_training_data(settings, settings, settings.seed)
    return match_class_splits(found.train, found.val, settings.class_map, settings.num_classes)


def read_back(train, val):
    """The items that two splits hold, by their pixels."""
    found = []
    for split, samples in (("train", train), ("val", val)):
        for index, label in enumerate(samples.labels):
            red, green, _ = read_picture(samples.read, index).pixels()[0, 0].tolist()
            found.append(Item(red + 256 * green, samples.classes[label], split))
    return sorted(found, key=lambda item: item.number)


def save(root, everything, place):
    for item in everything:
        path = root / place(item)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(item.png)


def write_table(path, header, rows, *, delimiter=",", encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        lines = [json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows]
        path.write_text("".join(lines), encoding=encoding)
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        columns = dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    else:
        with open(path, "w", newline="", encoding=encoding) as file:
            csv.writer(file, delimiter=delimiter, **dialect).writerows([header, *rows] if header else rows)
    return str(path)


def classes_of(everything):
    return sorted({item.label for item in everything}, key=lambda name: (name.lower(), name))


def part(everything, split):
    return [item for item in everything if item.split == split]


def split_folders(root, everything, form):
    save(root, everything, lambda item: f"{item.split}/{item.label}/{item.file}")
    return {"data": root}


def nested_folders(root, everything, form):
    groups = {name: f"group{index % 2}" for index, name in enumerate(classes_of(everything))}
    save(root, everything, lambda item: f"{item.split}/{groups[item.label]}/{item.label}/{item.file}")
    return {"data": root, "class_depth": (2,)}


def numbered_folders(root, everything, form):
    classes = classes_of(everything)
    save(root / "d", everything, lambda item: f"{item.split}/{classes.index(item.label)}/{item.file}")
    return {"data": root / "d", "class_map": write_table(root / "map.csv", ["name"], [[n] for n in classes], **form)}


def archive(root, everything, form):
    split_folders(root / "d", everything, form)
    return {"data": shutil.make_archive(root / "set", "zip", root, "d")}


def tiny_imagenet(root, everything, form):
    save(root, part(everything, "train"), lambda item: f"train/{item.label}/images/{item.file}")
    save(root, part(everything, "val"), lambda item: f"val/images/{item.file}")
    save(root, everything[:2], lambda item: f"test/images/{item.file}")
    rows = [[item.file, item.label, item.number, 0, 3, 3] for item in part(everything, "val")]
    write_table(root / "val/val_annotations.txt", None, rows, delimiter="\t")
    return {"data": root}


def _with_split_column(suffix, header, cell):
    def write(root, everything, form):
        save(root, everything, lambda item: f"images/{item.file}")
        rows = [[f"images/{item.file}", item.label, cell(item), 'a "note",\non two lines'] for item in everything]
        return {"data": write_table(root / f"labels{suffix}", ["path", "label", header, "note"], rows, **form)}

    return write


def _metadata(name, place):
    def write(root, everything, form):
        for split in ("train", "val"):
            save(root / split, part(everything, split), place)
            rows = [[place(item), item.label] for item in part(everything, split)]
            write_table(root / split / name, ["file_name", "label"], rows, **form)
        return {"data": root}

    return write


def metadata_above_splits(root, everything, form):
    save(root, everything, lambda item: f"{item.split}/{item.file}")
    rows = [[f"{item.split}/{item.file}", item.label] for item in everything]
    write_table(root / "metadata.csv", ["file_name", "label"], rows, **form)
    return {"data": root}


def _one_hot(item, classes):
    return [int(item.label == name) for name in classes]


def roboflow(root, everything, form):
    classes = classes_of(everything)[::-1]
    for split, folder in (("train", "train"), ("val", "valid")):
        save(root / folder, part(everything, split), lambda item: item.file)
        rows = [[item.file, *_one_hot(item, classes)] for item in part(everything, split)]
        write_table(root / folder / "_classes.csv", ["filename", *classes], rows, **form)
    return {"data": root}


def one_hot_parquet(root, everything, form):
    classes = classes_of(everything)
    rows = [[item.png, *_one_hot(item, classes), item.split == "val"] for item in everything]
    return {"data": write_table(root / "set.parquet", ["image", *classes, "is_valid"], rows)}


def parquet_files(root, everything, form):
    for split, name in (("train", "train"), ("val", "test")):
        rows = [[item.png, item.label] for item in part(everything, split)]
        write_table(root / f"train_test_v2_{name}.parquet", ["image", "label"], rows)
    return {"data": root}


def kaggle(root, everything, form):
    tables = {}
    for split in ("train", "val"):
        save(root / f"{split}_images", part(everything, split), lambda item: item.file)
        rows = [[f"p{item.number}", item.label] for item in part(everything, split)]
        tables[split] = write_table(root / f"{split}.csv", ["id", "breed"], rows, **form)
    return {"data": tables["train"], "val_data": tables["val"]}


def _lists(cells, class_map, **options):
    def write(root, everything, form):
        classes = classes_of(everything)
        save(root, everything, lambda item: f"images/{item.file}")
        for split in ("train", "val"):
            lines = [f"images/{item.file} {cells(classes.index(item.label))}\n" for item in part(everything, split)]
            (root / f"{split}.txt").write_text("".join(lines), encoding=form.get("encoding"))
        lists = {"train_list": str(root / "train.txt"), "val_list": str(root / "val.txt")}
        return lists | options | {"class_map": write_table(root / "map.csv", *class_map(classes), **form)}

    return write


def _names(classes):
    return None, [[name] for name in classes]


def _ids_and_names(classes):
    return ["id", "name"], [[5 * index + 1, name] for index, name in enumerate(classes)][::-1]


def _names_and_indices(classes):
    return None, [[name, index] for index, name in enumerate(classes)]


WRITERS = {
    "split folders": split_folders,
    "nested folders": nested_folders,
    "numbered folders": numbered_folders,
    "archive": archive,
    "tiny imagenet": tiny_imagenet,
    "csv with split": _with_split_column(".csv", "split", lambda item: item.split),
    "csv with subset": _with_split_column(".csv", "Subset", lambda item: item.split.upper()),
    "csv with is_valid": _with_split_column(".csv", "is_valid", lambda item: item.split == "val"),
    "csv with is_train": _with_split_column(".csv", "is_training_image", lambda item: int(item.split == "train")),
    "csv with any header": _with_split_column(".csv", "usage", lambda item: item.split),
    "jsonl with partition": _with_split_column(".jsonl", "partition", lambda item: item.split),
    "jsonl with is_valid": _with_split_column(".jsonl", "is_valid", lambda item: item.split == "val"),
    "parquet with split": _with_split_column(".parquet", "split", lambda item: item.split),
    "metadata.jsonl": _metadata("metadata.jsonl", lambda item: item.file),
    "metadata.jsonl in shards": _metadata("metadata.jsonl", lambda item: f"part{item.number % 2}/{item.file}"),
    "metadata.csv in folders": _metadata("metadata.csv", lambda item: f"{'ab'[item.number % 5 > 0]}/{item.file}"),
    "metadata.csv in class folders": _metadata("metadata.csv", lambda item: f"{item.label}/{item.file}"),
    "metadata above splits": metadata_above_splits,
    "roboflow": roboflow,
    "one-hot parquet": one_hot_parquet,
    "parquet files": parquet_files,
    "kaggle": kaggle,
    "lists": _lists(str, _names),
    "lists from 1": _lists(lambda index: index + 1, _names, first_label=1),
    "lists of ids": _lists(lambda index: 5 * index + 1, _ids_and_names),
    "lists of two columns": _lists(lambda index: f"{index % 2} {index}", _names_and_indices, label_column="3"),
}


def counts(samples):
    return dict(zip(samples.classes, np.bincount(samples.labels, minlength=len(samples.classes)).tolist(), strict=True))
