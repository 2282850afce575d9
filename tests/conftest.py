import functools
import gc
import os
import sys
import tarfile
import tempfile
from pathlib import Path

# Before torch is imported. Tests run side by side, where spinning threads would starve each other.
_scratch = tempfile.TemporaryDirectory(prefix="lockstep-tests-")
for _name in [name for name in os.environ if name.startswith(("WANDB_", "AWS_", "ACCELERATE_"))]:
    del os.environ[_name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every launched process would compile the package again
os.environ.update(
    OMP_WAIT_POLICY="PASSIVE",
    OPENBLAS_NUM_THREADS="1",
    TORCH_CPP_LOG_LEVEL="ERROR",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    LOCKSTEP_CACHE=f"{_scratch.name}/cache",
    HF_DATASETS_CACHE=f"{_scratch.name}/datasets",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    NO_ALBUMENTATIONS_UPDATE="1",  # or importing it asks PyPI for its newest version
    NETRC=f"{_scratch.name}/no-netrc",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CONFIG_DIR=_scratch.name,
    WANDB_CACHE_DIR=_scratch.name,
    WANDB_DATA_DIR=_scratch.name,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ACCESS_KEY_ID="dummy-key-id",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
)

import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402
from jobs import ROOT, USUAL_VIEWS, run  # noqa: E402
from PIL import Image  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

collect_ignore = [] if "LOCKSTEP_REF" in os.environ else ["same_bits"]

CLASSES = ("blue", "green", "red")


def pytest_collection_finish():
    gc.freeze()  # a full collection would walk all that the test files have imported


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("LOCKSTEP_TEST_DATA") or ROOT.parent / "shared")
    if not folder.is_dir():
        pytest.skip("needs the reference files and images: put them in ../shared or $LOCKSTEP_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def imagenet(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    with tarfile.open(shared / "data/imagenet.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "imagenet"


@pytest.fixture(scope="session")
def fill(shared):
    """The module that makes the weights and inputs of the expected outputs."""
    import runpy
    from types import SimpleNamespace

    return SimpleNamespace(**runpy.run_path(str(shared / "reference/fill.py")))


def write_images(folder, count, seed, sides=(40, 90)):
    """Noise of mixed sizes, tinted just enough that a class can be learned but not at once."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        pixels = generator.integers(0, 120, (*generator.integers(*sides, 2), 3)) + generator.integers(0, 60, 3)
        pixels[..., 2 - index % 3] += 60
        (folder / CLASSES[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(
            folder / CLASSES[index % 3] / f"{index}.{'png' if index % 4 else 'jpg'}"
        )
    return folder


@pytest.fixture(scope="session")
def make_images():
    return write_images


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """100 training and 101 validation images."""
    folder = tmp_path_factory.mktemp("photos")
    write_images(folder / "train", 100, 0)
    write_images(folder / "val", 101, 1)
    return folder


@pytest.fixture(scope="session")
def quick(photos):
    """train.py, for two epochs of four updates of a small network with BatchNorm, dropout and drop-path."""
    flags = "--model test_efficientnet --img-size 32 --epochs 2 --batch-size 24 --drop 0.2 --drop-path 0.1"
    flags += f" {USUAL_VIEWS} --log-interval 3 --threads 1 --no-report --keep-checkpoints 2"
    return ["train.py", *flags.split(), "--data", photos]


@pytest.fixture(scope="session")
def unbroken(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    run(*quick, "--output", folder).ok()
    return folder


@pytest.fixture(scope="session")
def trained(quick, tmp_path_factory):
    """A run that has learned enough for its predictions to differ, with its report."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    run(*quick, "--epochs", "8", "--batch-size", "16", "--lr", "0.0018", "--report", "--output", folder).ok()
    return folder


@pytest.fixture
def messages(capsys):
    """Reads what Lockstep has logged in this process."""
    from lockstep.support import console

    console.configure()
    return lambda: capsys.readouterr().out


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from scenes import write_scenes

    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="session")
def grounding(scenes):
    flags = "--task grounding --detector shapes --candidates 4 --text-width 32 --attention-layers 1 --batch-size 32"
    flags += " --lr 5e-3 --epochs 2 --mixed-precision no --model-ema --clip-grad 1 --threads 1 --no-report"
    return ["train.py", *flags.split(), "--model-code", ROOT / "tests/scenes.py", "--data", scenes / "refs.json"]


@pytest.fixture(scope="session")
def grounded(grounding, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grounded") / "run"
    run(*grounding, "--epochs", "10", "--report", "--log-with", "tensorboard", "--log-images", "--output", folder).ok()
    return folder


@pytest.fixture(scope="session")
def patches(tmp_path_factory):
    from patches import write_patches

    return write_patches(tmp_path_factory.mktemp("patches"))


@pytest.fixture(scope="session")
def on_patches(patches):
    """Gives train.py for a task, with no validation source."""
    from patches import FLAGS, SMALL

    return lambda task: ["train.py", *SMALL.split(), "--data", patches / "train.csv", *FLAGS[task]]


@pytest.fixture(scope="session")
def learned(on_patches, patches, tmp_path_factory):
    """Gives a task's run, which has learned enough for its predictions to differ, with its report."""

    @functools.cache
    def run_of(task):
        folder = tmp_path_factory.mktemp(task) / "run"
        flags = [
            "--val-data",
            patches / "val.csv",
            "--epochs",
            "15",
            "--lr",
            "0.004",
            "--val-interval",
            "5",
            "--val-batch-size",
            "1",  # so that images with the same pixels tie to the last bit
            "--report",
        ]
        run(*on_patches(task), *flags, "--output", folder).ok()
        return folder

    return run_of


@pytest.fixture(scope="session")
def body(tmp_path_factory):
    """A timm folder that stands in for a pretrained model: seven classes, and statistics that suit real images."""
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=7, zero_init_last=False)
    with torch.no_grad():
        for _ in range(30):
            network(torch.randn(16, 3, 1, 1) + torch.randn(16, 3, 32, 32) / 2)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 1.0}
    folder = tmp_path_factory.mktemp("body")
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return folder
