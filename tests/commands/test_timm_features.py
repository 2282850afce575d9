"""The training features that timm's script has, against timm's and torchvision's parts, and through a resume."""

import json

import numpy as np
import pytest
import timm
import torch
import yaml
from jobs import assert_same_run, records, run, signal_at, weights
from timm.loss import BinaryCrossEntropy, JsdCrossEntropy
from timm.scheduler import PlateauLRScheduler
from timm.utils import dispatch_clip_grad
from torch.nn.functional import one_hot
from torchvision.transforms.v2 import functional

from lockstep.config.settings import AugmentSettings, LossSettings, TrainSettings
from lockstep.data.augment.colour import grey_and_blur, jitter_factors
from lockstep.data.augment.device_stage import mix, network_inputs
from lockstep.tasks.images.objectives.losses import Criterion
from lockstep.tasks.images.setup import create_task

RESUMED = {
    "splits": "--aug-splits 3 --jsd-loss --split-bn --resplit --reprob 0.5 --aa rand-m5 --model-ema --workers 1",
    "colours": "--color-jitter 0.4 --color-jitter-prob 0.5 --grayscale-prob 0.3 --gaussian-blur-prob 0.3 "
    "--cutmix-minmax 0.2 0.8 --bce-loss --no-bce-sum --bce-target-thresh 0.2 --clip-grad 0.02 --clip-mode agc "
    "--gp max --bn-eps 0.01 --bn-momentum 0.3 --grad-checkpointing --head-init-scale 0.1 --head-init-bias -1 "
    "--sched tanh --lr-cycle-limit 2 --cooldown-epochs 1 --lr-noise 0.2 --lr-base 0.01 --epoch-repeats 1.5",
    "plateau": "--sched plateau --patience-epochs 0 --epochs 5 --warmup-epochs 0 --no-aug --lr 1e-4 --eval-metric top5",
}


def task_of(photos, **settings):
    asked = TrainSettings(model="test_resnet", data=str(photos), img_size=32, **settings)
    return create_task(asked, on_gpu=False, resuming=False)


@pytest.mark.parametrize(("name", "step", "processes"), [("splits", 5, 2), ("colours", 16, 1), ("plateau", 14, 1)])
def test_each_keeps_exact_resume_and_a_model_that_timm_loads(name, step, processes, quick, tmp_path):
    flags = [*quick, *RESUMED[name].split(), "--resume", "auto", "--output"]
    out = run(*flags, tmp_path / "whole", processes=processes).ok().out
    assert "does nothing" not in out
    assert run(*flags, tmp_path / "parts", processes=processes, prelude=signal_at(step)).code == 143
    run(*flags, tmp_path / "parts", processes=processes).ok()
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    network = timm.create_model(f"local-dir:{tmp_path / 'whole/last'}", pretrained=True)
    assert network.state_dict().keys() == weights(tmp_path / "whole").keys()

    if name == "colours":
        assert (network.bn1.eps, network.global_pool.pool_type) == (0.01, "max")
        assert records(tmp_path / "whole", "val")[-1]["step"] == (2 * 2 + 1) * 6
        assert yaml.safe_load((tmp_path / "whole/config.yaml").read_text())["lr"] == 0.01 * (24 / 256) ** 0.5
    if name == "plateau":
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
        with pytest.warns(FutureWarning):
            scheduler = PlateauLRScheduler(optimizer, patience_t=0)
        rates = {record["epoch"]: record["lr"] for record in records(tmp_path / "whole", "train")}
        for record in records(tmp_path / "whole", "val"):
            assert rates[record["epoch"]] == pytest.approx(optimizer.param_groups[0]["lr"], abs=1.1e-8)
            scheduler.step(record["epoch"], record["top5"])
        assert rates[4] < 1e-4


@pytest.mark.parametrize("mode", ["value", "agc"])
def test_clipping_is_timms(mode, quick, tmp_path):
    """With plain SGD at a rate of 1, one update moves the weights by the gradient."""
    flags = [*quick, "--epochs", "1", "--max-samples", "24", "--opt", "momentum", "--weight-decay", "0"]
    flags += ["--warmup-epochs", "0", "--mixed-precision", "no"]
    for name, more in {
        "start": "--lr 0",
        "free": "--lr 1",
        "clipped": f"--lr 1 --clip-grad 0.01 --clip-mode {mode}",
    }.items():
        run(*flags, *more.split(), "--bn-momentum", "0", "--output", tmp_path / name).ok()
    start, free, clipped = (weights(tmp_path / name) for name in ("start", "free", "clipped"))
    names = [name for name, _ in timm.create_model("test_efficientnet").named_parameters()]
    parameters = [torch.nn.Parameter(start[name]) for name in names]
    for name, parameter in zip(names, parameters, strict=True):
        parameter.grad = start[name] - free[name]
    dispatch_clip_grad(parameters[:-2] if mode == "agc" else parameters, 0.01, mode)
    for name, parameter in zip(names, parameters, strict=True):
        torch.testing.assert_close(start[name] - clipped[name], parameter.grad, atol=1e-5, rtol=1e-3)
    assert not torch.equal(free["conv_stem.weight"], clipped["conv_stem.weight"])


def test_the_losses_are_timms():
    views = list(torch.randn(3, 8, 5, generator=torch.Generator().manual_seed(0)))
    labels = torch.arange(8) % 5
    settings = LossSettings(jsd_loss=True, smoothing=0.1)
    ours = Criterion(settings, None, splits=3)(lambda x: x, views, one_hot(labels).float())
    torch.testing.assert_close(ours["loss"], JsdCrossEntropy(3)(torch.cat(views), labels.repeat(3)))
    mixed = views[1].softmax(1)
    settings = LossSettings(bce_loss=True, bce_sum=False, bce_target_thresh=0.2, smoothing=0)
    expected = BinaryCrossEntropy(0, target_threshold=0.2)(views[0], mixed)
    torch.testing.assert_close(Criterion(settings, None)(lambda x: x, views[:1], mixed)["loss"], expected)


def test_a_run_smooths_by_a_tenth_by_default(quick, tmp_path):
    def loss_of(name, *flags):
        run(*quick, "--epochs", "1", *flags, "--output", tmp_path / name).ok()
        return records(tmp_path / name, "train")[-1]["loss"]

    assert loss_of("default") == loss_of("tenth", "--smoothing", "0.1") != loss_of("none", "--smoothing", "0")


def test_the_first_split_is_the_clean_crop_and_the_others_differ(photos):
    def views(**settings):
        images = task_of(photos, **settings).train_data
        return network_inputs(images, images.load(1, np.arange(8)))[0]

    clean, second, third = views(aug_splits=3, aa="rand-m9", reprob=1.0, resplit=True, color_jitter=(0.4,))
    assert torch.equal(clean, views()[0])
    assert not torch.equal(clean, second) and not torch.equal(second, third)
    assert not torch.equal(clean, views(aug_splits=2, reprob=1.0)[0])
    assert torch.equal(views(aug=False, aa="v0", reprob=1.0, vflip=1.0)[0], views(crop="center", hflip=0.0)[0])


def test_greying_blur_and_jitter_come_at_their_chances_by_torchvisions_formulas():
    place = {"seed": 0, "epoch": 0, "positions": np.arange(400)}
    image = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    planes = torch.from_numpy(image).permute(2, 0, 1)

    def changed(**settings):
        images = np.repeat(image[None], 400, axis=0)
        grey_and_blur(images, AugmentSettings(**settings), **place)
        return [torch.from_numpy(each).permute(2, 0, 1).int() for each in images if (each != image).any()]

    grey = changed(grayscale_prob=0.25)
    assert 75 < len(grey) < 125 and (grey[0] - functional.rgb_to_grayscale(planes, 3)).abs().max() <= 1
    blurred = changed(gaussian_blur_prob=0.5)
    theirs = [functional.gaussian_blur(planes, 23, sigma) for sigma in np.linspace(0.1, 2, 191).tolist()]
    assert 150 < len(blurred) < 220 and min((blurred[0] - each).abs().max() for each in theirs) <= 2
    factors = jitter_factors(AugmentSettings(color_jitter=(0.4,), color_jitter_prob=0.25), **place)
    assert 75 < (factors != (1, 1, 1, 0)).any(axis=1).sum() < 125


def test_cutmix_minmax_bounds_each_side_and_the_target_follows_the_area():
    inputs = (torch.arange(200.0) % 4 > 1).float().view(-1, 1, 1, 1).expand(-1, 1, 20, 40).contiguous()
    targets = one_hot(inputs[:, 0, 0, 0].long()).float()
    images, mixed = mix(inputs, targets, AugmentSettings(cutmix_minmax=(0.25, 0.5)), 0, 0, np.arange(200))
    boxes = (images != inputs)[:, 0]
    assert set(boxes.any(2).sum(1).tolist()) == set(range(5, 10))
    assert set(boxes.any(1).sum(1).tolist()) <= set(range(10, 20))
    torch.testing.assert_close(mixed[:, 1], images.mean((1, 2, 3)))


def test_the_head_and_the_blocks_are_set_as_asked(photos):
    plain, asked = (task_of(photos, **more).network for more in ({}, {"head_init_scale": 0.5, "head_init_bias": -2.0}))
    assert torch.equal(asked.fc.weight, plain.fc.weight / 2) and (asked.fc.bias == -2).all()
    network = task_of(photos, drop_block=0.1, grad_checkpointing=True).network
    assert network.grad_checkpointing and "DropBlock2d" in repr(network)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--jsd-loss", "--aug-splits 3"),
        ("--aug-splits 2 --mixup 1", "cannot be combined"),
        ("--sched wsd --decay-epochs 30", "longer than the run"),
        ("--model test_resnet --bn-eps 0.1", "--bn-eps"),
        ("--lr-cycle-limit 1000 --lr-cycle-mul 100", "no end"),
    ],
)
def test_what_cannot_work_is_refused(flags, words, quick):
    run(*quick, *flags.split()).refused(words)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_dry_run_estimates_and_writes_no_run(quick, tmp_path, processes):
    out = run(*quick, "--dry-run", "--sched", "wsd", "--output", "run", processes=processes, cwd=tmp_path).ok().out
    assert "  batch_size: 24\n" in out and "  decay_epochs: 0.2\n" in out
    assert "for 8 updates of" in out and "2 validations of" in out and "Estimated memory" in out
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_leaves_a_run_alone_and_meets_what_training_would(quick, unbroken, grounding):
    def listing():
        return json.dumps({str(path): path.stat().st_mtime_ns for path in unbroken.rglob("*")})

    before = listing()
    assert "a fold" in run(*quick, "--data", quick[-1] / "train", "--folds", "2", "--dry-run").out
    run(*quick, "--dry-run", "--resume", "auto", "--output", unbroken).ok()
    run(*quick, "--dry-run", "--output", unbroken).refused("already holds a run")
    run("train", "--dry-run", "--resume", unbroken).refused("as --config")
    assert listing() == before
    run(*grounding, "--dry-run").ok()
    run(*quick, "--dry-run", "--opt-kwargs", "betas=(0.5,)").refused("--opt-kwargs")
