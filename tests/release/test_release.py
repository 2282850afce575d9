"""The working tree trains what the release trained, bit for bit.

Both are driven by their command line and judged by their stored files, so the source may be rearranged freely.
`make release-check` sets LOCKSTEP_RELEASE_CHECK, which selects every configuration and not only the quick ones.
"""

import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
from jobs import run as run_now
from jobs import shell
from pyarrow import parquet
from release.comparison import checkpoints, differences, read_records
from release.configurations import COMMON, CONFIGURATIONS, HALFWAY_STEP
from release.launcher import Launcher

RELEASE = "c0bf3705e6b78f5e1a32a82be60312ea56ec6f94"
WORKING_TREE = Path(__file__).resolve().parents[2]
IS_WHOLE_CHECK = bool(os.environ.get("LOCKSTEP_RELEASE_CHECK"))
SELECTED = [name for name, configuration in CONFIGURATIONS.items() if configuration.quick or IS_WHOLE_CHECK]


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The release's source tree."""
    # Whoever asks for the whole check must not take a skip for a pass.
    give_up = pytest.fail if IS_WHOLE_CHECK else pytest.skip
    if shutil.which("git") is None:
        give_up(f"needs git, to read the release {RELEASE}")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=WORKING_TREE, capture_output=True)
    if archive.returncode:
        give_up(f"needs the release {RELEASE} in git's history (try git fetch --unshallow): {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def launcher(release):
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture(scope="session")
def places(release, photos, scenes, tmp_path_factory):
    """The paths that the configurations name."""
    lists = tmp_path_factory.mktemp("lists")
    shards = tmp_path_factory.mktemp("parquet")
    table = ["path,label,split"]
    for split in ("train", "val"):
        files = sorted(photos.glob(f"{split}/*/*"))
        classes = sorted({file.parent.name for file in files})
        labels = [classes.index(file.parent.name) for file in files]
        rows = [f"{file.relative_to(photos)} {label}" for file, label in zip(files, labels, strict=True)]
        (lists / f"{split}.txt").write_text("\n".join(rows))
        table += [f"{file.relative_to(photos)},{file.parent.name},{split}" for file in files]
        images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
        parquet.write_table(pa.table({"image": images, "label": labels}), shards / f"{split}.parquet")
    (lists / "labels.csv").write_text("\n".join(table))
    # The release's copy, since code that users wrote for the release has to keep working.
    detector = release / "tests/scenes.py"
    return {"photos": photos, "scenes": scenes, "lists": lists, "parquet": shards, "detector": detector}


class ReleasedRun:
    """A configuration as the release trained it, and the two ways in which another tree can arrive at the same."""

    def __init__(self, launcher, configuration, places, folder):
        self._train = functools.partial(launcher.train, processes=configuration.processes)
        self._flags = [word.format(**places) for word in f"{COMMON} {configuration.flags}".split()]
        self._cache = folder / "cache"
        self.folder = folder / "run"

    def train(self, tree):
        self._train(tree, [*self._flags, "--output", self.folder], cache=self._cache)

    def repeat(self, tree, folder):
        """From config.yaml, where a default that has changed since makes no difference, and with an empty cache."""
        flags = ["--config", self.folder / "config.yaml", "--output", folder / "run"]
        if "--model-code" in self._flags:
            flags += ["--model-code", self._flags[self._flags.index("--model-code") + 1]]
        self._train(tree, flags, cache=folder / "cache")
        return folder / "run"

    def continue_half(self, tree, folder):
        """With the same command, and the cache that the release left."""
        run = folder / "run"
        run.mkdir()
        for name in ("config.yaml", "run.json"):
            shutil.copy(self.folder / name, run)
        halfway = self.folder / f"checkpoints/step-{HALFWAY_STEP:08d}"
        assert halfway in checkpoints(self.folder)[:-1]
        for checkpoint in checkpoints(self.folder):
            if checkpoint <= halfway:
                shutil.copytree(checkpoint, run / "checkpoints" / checkpoint.name)
        shutil.copy(halfway / "metrics.jsonl", run)
        if self._cache.exists():
            shutil.copytree(self._cache, folder / "cache")
        self._train(tree, [*self._flags, "--output", run, "--resume", "auto"], cache=folder / "cache")
        # A run that started over would end in the same weights, but could not repeat the timings.
        first_half = read_records(halfway)
        assert first_half
        assert read_records(run)[: len(first_half)] == first_half
        return run


@pytest.fixture(scope="session")
def released(release, launcher, places, tmp_path_factory):
    @functools.cache
    def trained(name):
        run = ReleasedRun(launcher, CONFIGURATIONS[name], places, tmp_path_factory.mktemp(name))
        run.train(release)
        return run

    return trained


@pytest.mark.parametrize("name", SELECTED)
def test_a_fresh_run_equals_the_release(name, released, tmp_path):
    run = released(name)
    assert differences(run.folder, run.repeat(WORKING_TREE, tmp_path)) == []


@pytest.mark.parametrize("name", SELECTED)
def test_a_released_half_run_ends_as_the_release_ends_it(name, released, tmp_path):
    run = released(name)
    assert differences(run.folder, run.continue_half(WORKING_TREE, tmp_path)) == []


def test_a_released_half_run_keeps_the_values_of_a_recipe_that_has_changed(released, tmp_path):
    upgraded = tmp_path / "upgraded"
    for folder in ("src", "models", "recipes"):
        shutil.copytree(WORKING_TREE / folder, upgraded / folder)
    shutil.copy(WORKING_TREE / "train.py", upgraded)
    (upgraded / "recipes/cifar10-fast.yaml").write_text("model: fastnet\nlr: 0.5\nsmoothing: 0\nmixup: 1\n")
    run = released("digits-recipe")
    assert differences(run.folder, run.continue_half(upgraded, tmp_path)) == []


def test_the_release_refuses_the_new_models_cleanly_and_opens_the_rest(release, learned, on_patches, patches, tmp_path):
    flags = [word for word in on_patches("classification") if word not in ("--img-size", "32")]
    run_now(*flags, "--input-size", "3", "48", "32", "--output", tmp_path / "oblong").ok()
    run_now(*flags, "--crop-mode", "border", "--folds", "2", "--fold", "0", "--output", tmp_path / "cv").ok()
    code = """
import sys, lockstep
assert sys.argv[1] in lockstep.__file__
for folder in sys.argv[3:]:
    try:
        print(lockstep.load(folder).predict(sys.argv[2])[0].probability)
    except lockstep.UsageError as error:
        print(error)
"""
    folders = [learned("multilabel"), learned("regression"), tmp_path / "oblong", tmp_path / "cv/fold-0"]
    photo = patches / "val/val000.png"
    result = shell(sys.executable, "-P", "-c", code, release, photo, *folders, env={"PYTHONPATH": str(release / "src")})
    *refusals, probability = result.ok().out.splitlines()
    assert ["has format version 2" in line for line in refusals] == [True] * 3
    run_now("predict", "--checkpoint", folders[-1], photo, "--no-calibrated", "--output", tmp_path / "p.jsonl").ok()
    assert float(probability) == pytest.approx(json.loads((tmp_path / "p.jsonl").read_text())["probability"], abs=1e-5)


def test_one_changed_constant_in_the_pixel_arithmetic_is_found(release, released, tmp_path):
    """The release is what gets changed, because its text stays where it is."""
    changed = shutil.copytree(release, tmp_path / "changed")
    source = changed / "src/lockstep/data/preprocessing.py"
    text = source.read_text()
    assert text.count("(255 * std)") == 1
    source.write_text(text.replace("(255 * std)", "(255.0001 * std)"))
    run = released("folders-mixup-cutmix-average")
    found = differences(run.folder, run.repeat(changed, tmp_path))
    parts = {path.split("/")[1] for path in found}
    assert parts >= {"records", "best", "last", "model", "average", "buffers", "optimizer"}


def test_a_tree_that_runs_the_code_of_another_is_found(release, launcher, tmp_path):
    """A script with no source beside it falls back on the installed package, and would always agree with it."""
    shutil.copy(release / "train.py", tmp_path)
    with pytest.raises(AssertionError, match="imported another tree's"):
        launcher.train(tmp_path, ["--help"], cache=tmp_path, processes=1)
