"""Small images with coloured patches, and tables that give each image tags, numbers, a class and a group."""

import csv

import numpy as np
from jobs import USUAL_VIEWS
from PIL import Image

TAGS = ("blue", "green", "red")
COLUMNS = ("tags", *TAGS, "light", "price", "kind", "patient", "part")
SMALL = f"--model test_resnet --img-size 32 --epochs 2 --batch-size 16 --threads 1 --no-report {USUAL_VIEWS}"
FLAGS = {
    "classification": ["--label-column", "kind"],
    "multilabel": ["--task", "multilabel", "--label-column", "tags"],
    "regression": ["--task", "regression", "--label-column", "light", "price"],
}


def read_csv(path, **options):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **options))


def write_csv(path, rows, **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def _split(folder, name, count, generator, tags):
    """Of every ten images, the last two have the same pixels and other labels, which gives every score ties."""
    rows = []
    (folder / name).mkdir(parents=True)
    for index in range(count):
        light = int(generator.integers(20, 120))
        present = [tag for tag in tags if generator.random() < 0.4]
        if index % 10 != 9:
            pixels = light + generator.integers(0, 20, (40, 40, 3))
            for tag in present:
                place = TAGS.index(tag)
                pixels[4 + 11 * place : 14 + 11 * place, 5:35, 2 - place] += 110
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{name}{index:03d}.png")
        kind = ("dark", "dim", "lit")[(light - 20) * 3 // 100]
        answers = [int(tag in present) for tag in TAGS]
        price = 5000 + 250.5 * len(present)
        rows.append([f"{name}/{name}{index:03d}.png", " ".join(present), *answers, light, price, kind])
        rows[-1] += [f"{name[0]}{index // 5}", 1 + index // 5 % 2]
    write_csv(folder / f"{name}.csv", [["image", *COLUMNS], *rows])


def write_patches(folder):
    """train.csv has 100 rows. val.csv has 45, and none is red."""
    generator = np.random.default_rng(0)
    _split(folder, "train", 100, generator, TAGS)
    _split(folder, "val", 45, generator, TAGS[:2])
    return folder


def write_strips(folder, count, seed):
    """Noise, 256 high and 32 wide, with a red or a blue mark in its top sixteenth."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        pixels = generator.integers(60, 160, (256, 32, 3))
        pixels[:16, :, 2 * (index % 2)] += 80
        (folder / ("red", "blue")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / ("red", "blue")[index % 2] / f"{index}.png")
    return folder
