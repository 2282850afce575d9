"""The working tree computes what another commit does, bit for bit: `make same-bits REF=COMMIT`.

Both are driven by their command line and judged by their stored files, so the source may be rearranged freely.
"""

import functools
import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image
from pyarrow import parquet
from same_bits.comparison import checkpoints, differences, read_records
from same_bits.configurations import COMMON, CONFIGURATIONS, HALFWAY_STEP
from same_bits.launcher import Launcher
from shards import samples_of, write_shards

WORKING_TREE = Path(__file__).resolve().parents[2]
SINGLE_RUNS = [name for name, configuration in CONFIGURATIONS.items() if "--folds" not in configuration.flags]


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The other commit's source tree."""
    command = ["git", "archive", os.environ["LOCKSTEP_REF"]]
    archive = subprocess.run(command, cwd=WORKING_TREE, stdout=subprocess.PIPE, check=True)
    folder = tmp_path_factory.mktemp("reference")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def launcher():
    launcher = Launcher()
    yield launcher
    launcher.close()


def write_deep_images(folder):
    generator = np.random.default_rng(0)
    for number in range(60):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        values = generator.integers(1000, 3000, (32, 32)) + 500 * (number % 2)
        Image.fromarray(values.astype(np.uint16)).save(folder / "ab"[number % 2] / f"{number}.png")
    return folder


def write_dinov2(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    crop = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessor(**crop).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def places(photos, scenes, patches, body, unbroken, tmp_path_factory):
    """The paths that the configurations name."""
    lists = tmp_path_factory.mktemp("lists")
    tables = tmp_path_factory.mktemp("parquet")
    shards = tmp_path_factory.mktemp("shards")
    table = ["path,label,split"]
    for split in ("train", "val"):
        files = sorted(photos.glob(f"{split}/*/*"))
        classes = sorted({file.parent.name for file in files})
        labels = [classes.index(file.parent.name) for file in files]
        rows = [f"{file.relative_to(photos)} {label}" for file, label in zip(files, labels, strict=True)]
        (lists / f"{split}.txt").write_text("\n".join(rows))
        table += [f"{file.relative_to(photos)},{file.parent.name},{split}" for file in files]
        images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
        parquet.write_table(pa.table({"image": images, "label": labels}), tables / f"{split}.parquet")
        write_shards(shards / split / "%03d.tar", samples_of(photos / split, shuffled=True), 20)
    (lists / "labels.csv").write_text("\n".join(table))
    (lists / "rare.csv").write_text("\n".join(row for n, row in enumerate(table) if "red" not in row or n % 7 == 0))
    given = {"photos": photos, "scenes": scenes, "patches": patches, "body": body, "teacher": unbroken}
    return given | {
        "lists": lists,
        "parquet": tables,
        "shards": shards,
        "deep": write_deep_images(tmp_path_factory.mktemp("deep")),
        "dinov2": write_dinov2(tmp_path_factory.mktemp("dinov2")),
        "detector": WORKING_TREE / "tests/scenes.py",
    }


class Case:
    """One configuration. Every tree works under the same path, since outputs may hold it."""

    def __init__(self, launcher, configuration, places, folder):
        self._launcher = launcher
        self._configuration = configuration
        self._places = places
        self._folder = folder
        self._work = folder / "work"

    def _run(self, tree, command, cache, processes=1):
        words = [word.format(**self._places, work=self._work) for word in command.split()]
        self._launcher.run(tree, words, cache=self._folder / cache, processes=processes)

    def compute(self, tree, name, *, cache, more=""):
        own = self._configuration
        self._run(tree, f"train {COMMON} {own.flags} --output {{work}}/run {more}", cache, own.processes)
        self._run(tree, f"predict {own.predicted} --checkpoint {{work}}/run --output {{work}}/{own.output}", cache)
        if own.evaluated:
            outputs = "--json {work}/scores.json --predictions {work}/scored.csv"
            self._run(tree, f"evaluate {own.evaluated} --checkpoint {{work}}/run {outputs}", cache)
        return self._work.rename(self._folder / name)

    def begin(self, tree):
        self.expected = self.compute(tree, "expected", cache="shared-cache")

    def repeat(self, tree, name="repeated"):
        return self.compute(tree, name, cache=f"{name}-cache")

    def continue_half(self, tree, name="continued"):
        """With the same command, and the cache that the reference left."""
        whole, run = self.expected / "run", self._work / "run"
        run.mkdir(parents=True)
        for file in ("config.yaml", "run.json"):
            shutil.copy(whole / file, run)
        halfway = whole / f"checkpoints/step-{HALFWAY_STEP:08d}"
        assert halfway in checkpoints(whole)[:-1]
        for checkpoint in checkpoints(whole):
            if checkpoint <= halfway:
                shutil.copytree(checkpoint, run / "checkpoints" / checkpoint.name)
        shutil.copy(halfway / "metrics.jsonl", run)
        continued = self.compute(tree, name, cache="shared-cache", more="--resume auto")
        # A run that started over would end in the same weights, but could not repeat the timings.
        first_half = read_records(halfway / "metrics.jsonl")
        assert first_half
        assert read_records(continued / "run/metrics.jsonl")[: len(first_half)] == first_half
        return continued


@pytest.fixture(scope="session")
def cases(reference, launcher, places, tmp_path_factory):
    @functools.cache
    def begin(name):
        case = Case(launcher, CONFIGURATIONS[name], places, tmp_path_factory.mktemp(name))
        case.begin(reference)
        return case

    return begin


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_fresh_run_and_a_continued_one_equal_the_reference(name, cases):
    case = cases(name)
    assert differences(case.expected, case.repeat(WORKING_TREE)) == []
    if name in SINGLE_RUNS:
        assert differences(case.expected, case.continue_half(WORKING_TREE)) == []


def copy_tree(tree, folder):
    for part in ("src", "models", "recipes"):
        shutil.copytree(tree / part, folder / part)
    return folder


def test_a_half_run_keeps_the_values_of_a_recipe_that_has_changed(cases, tmp_path):
    upgraded = copy_tree(WORKING_TREE, tmp_path)
    (upgraded / "recipes/cifar10-fast.yaml").write_text("model: fastnet\nlr: 0.5\nsmoothing: 0\nmixup: 1\n")
    case = cases("digits-recipe")
    assert differences(case.expected, case.continue_half(upgraded, "upgraded")) == []


def test_one_changed_constant_in_the_pixel_arithmetic_is_found(cases, tmp_path):
    source = copy_tree(WORKING_TREE, tmp_path) / "src/lockstep/data/preprocessing.py"
    text = source.read_text()
    assert text.count("(255 * std)") == 1
    source.write_text(text.replace("(255 * std)", "(255.0001 * std)"))
    case = cases("folders-mixup-cutmix-average")
    found = "\n".join(differences(case.expected, case.repeat(tmp_path, "changed")))
    parts = ("metrics.jsonl", "best/model", "last/model", "/average.", "/buffers.", "optimizer.bin", "predicted.jsonl")
    assert [part for part in parts if part not in found] == []


def test_a_tree_that_runs_the_code_of_another_is_found(launcher, tmp_path):
    """A tree with no source falls back on the installed package, and would always agree with it."""
    with pytest.raises(AssertionError, match="imported another tree's"):
        launcher.run(tmp_path, ["--help"], cache=tmp_path)
