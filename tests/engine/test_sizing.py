"""The default batch, its split, and the room for handing batches over."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from cards import needs_cuda_build, stand_in
from hypothesis import given
from hypothesis import strategies as st
from jobs import assert_same_run, run, signal_at

from lockstep.engine.hardware.runtime import SharedRoom
from lockstep.engine.protocol import Needs
from lockstep.engine.resolve import Limits, rehearse, split_batch

TINY_NETWORK = ["--model", "fastnet", "--model-kwargs", "widths=[8]", "--threads", "1", "--no-report"]


def planned(samples, fitting, gpus=1, multiple=1, batch_size=None, grad_accum_steps=1):
    limits = Limits(processes=gpus, on_gpu=True, least_share=2, most_share=fitting)
    return split_batch(
        batch_size, grad_accum_steps, needs=Needs(64, 1e-3, 0.1, multiple), samples=samples, limits=limits
    )


@pytest.mark.parametrize(
    ("samples", "fitting", "gpus", "batch_size"),
    [
        (1_281_167, 5000, 1, 512),
        (1_281_167, 5000, 8, 4096),
        (1_281_167, 600, 1, 256),
        (1_281_167, 100, 1, 64),
        (1_281_167, 20, 2, 32),
        (1_281_167, 1, 1, 2),
        (30_000, 5000, 1, 256),
        (5000, 5000, 1, 64),
    ],
)
def test_the_default_batch_follows_the_card_and_the_data(samples, fitting, gpus, batch_size):
    assert planned(samples, fitting, gpus).batch_size == batch_size


@given(st.integers(1, 64), st.integers(1, 300), st.integers(1, 3), st.sampled_from([1, 4]))
def test_auto_takes_the_fewest_passes_that_fit(groups, fitting, gpus, multiple):
    batch_size = 4 * groups * gpus
    plan = planned(10**6, fitting, gpus, multiple, batch_size=batch_size, grad_accum_steps="auto")
    possible = [
        passes for passes in range(1, 2 * groups + 1) if batch_size % (passes * gpus * multiple) == 0
    ]  # two samples a pass at least
    fit = [passes for passes in possible if batch_size // (passes * gpus) <= fitting]
    assert plan.passes == (fit[0] if fit else possible[-1])


def test_a_rehearsal_counts_what_the_backward_pass_keeps():
    network = torch.nn.Sequential(torch.nn.Linear(100, 300), torch.nn.ReLU(), torch.nn.Linear(300, 1))
    task = SimpleNamespace(network=network, blank_loss=lambda copy, count, _: copy(torch.zeros(count, 100)).sum())
    task.head_parameters = tuple
    assert rehearse(task, []).sample_bytes == 4 * (100 + 300)  # each layer's input
    frozen = rehearse(task, ["0"])
    assert (frozen.sample_bytes, frozen.trained_bytes, frozen.parameter_bytes) == (4 * 300, 4 * 301, 4 * 30601)
    assert network[0].weight.requires_grad


@needs_cuda_build
def test_a_split_is_derived_from_the_card_and_kept_on_resume(photos, tmp_path):
    def setting(name):
        return yaml.safe_load((tmp_path / "config.yaml").read_text())[name]

    flags = "--img-size 32 --batch-size 24 --mixed-precision no --workers 0 --epochs 1 --resume auto --output"
    flags = ["train.py", *TINY_NETWORK, "--data", photos, *flags.split()]
    # With 2 MB to spare, of which a sample takes about a tenth.
    small, large = stand_in(memory_bytes=int((2**30 + 2e6) / 0.8)), stand_in()
    assert run(*flags, tmp_path, prelude=small + signal_at(1)).code == 143
    assert setting("grad_accum_steps") == 1
    assert run(*flags, tmp_path, "--grad-accum-steps", "auto", prelude=small + signal_at(2)).code == 143
    passes = setting("grad_accum_steps")
    assert passes > 1 and "--grad-accum-steps from 1 to auto" in (tmp_path / "log.txt").read_text()
    assert run(*flags, tmp_path, "--grad-accum-steps", "auto", prelude=large + signal_at(3)).code == 143
    assert setting("grad_accum_steps") == passes  # the card has the same name
    assert "x 1 passes x 24" in run(*flags, tmp_path).ok().out  # on a CPU, with room for all


# /dev/shm as Docker makes it.
SMALL_ROOM = """
import shutil, types, torch
shutil.disk_usage = lambda folder: types.SimpleNamespace(free=64 << 20)
share = torch.UntypedStorage._new_shared
def within_room(size):
    if 4 * 4 * size > 64 << 20:  # four workers, with four buffers each
        raise RuntimeError("unable to allocate shared memory(shm) for file: No space left on device (28)")
    return share(size)
torch.UntypedStorage._new_shared = within_room
"""


@pytest.fixture(scope="module")
def large_batches(photos):
    flags = "--img-size 224 --batch-size 48 --epochs 1 --workers 4 --cache off --threads 1 --no-report"
    network = ["--model", "vit_tiny_patch16_224", "--model-kwargs", "depth=1", "patch_size=112", "embed_dim=12"]
    return ["train.py", *flags.split(), *network, "--data", photos]


def test_with_little_shared_memory_batches_go_through_pipes(large_batches, photos, tmp_path):
    assert "/dev/shm" not in run(*large_batches, "--output", tmp_path / "a").ok().out
    out = run(*large_batches, "--output", tmp_path / "b", prelude=SMALL_ROOM).ok().out
    assert out.count("/dev/shm has 64 MB free") == 1 and "--shm-size" in out
    assert_same_run(tmp_path / "a", tmp_path / "b")

    scoring = ["evaluate.py", "--checkpoint", tmp_path / "a", "--data", photos, "--workers", "4", "--val-batch-size"]
    assert "/dev/shm has 64 MB free" in run(*scoring, "50", prelude=SMALL_ROOM).ok().out
    filled_later = SMALL_ROOM.replace("free=64", "free=64000")
    run(*scoring, "50", prelude=filled_later).refused("Out of shared memory", "--shm-size", code=1)


def test_the_room_is_shared_between_loaders_and_processes(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    room = SharedRoom(processes=2)
    assert [room.claim(size) for size in (300, 101, 100, 0)] == [True, False, True, True]
    room.release(300)
    assert room.claim(300)


@pytest.mark.parametrize(
    ("flags", "decay"),
    [
        ("--max-samples 100 --epochs 2", 0.1),  # 20 updates
        ("--max-samples 200 --epochs 2", 0.05),
        ("--max-samples 200 --epochs 4", 0.025),
        ("--max-samples 100 --epochs 2 --lr 0.5", 0.04),  # which takes 2% of a weight in an update
        ("--max-samples 100 --epochs 2 --weight-decay 0.3", 0.3),
    ],
)
def test_a_total_weight_decay_is_shared_among_the_updates(tmp_path, flags, decay):
    recipe = ["--config", "finetune", "--no-pretrained", "--lr", "0.01", "--batch-size", "10", "--img-size", "16"]
    given = [*recipe, *TINY_NETWORK, "--weight-decay-total", "2", *flags.split(), "--output", tmp_path / "run"]
    run("train.py", *given).ok()
    saved = torch.load(max(tmp_path.glob("run/checkpoints/step-*/optimizer.bin")), weights_only=True)
    assert max(group["weight_decay"] for group in saved["param_groups"]) == pytest.approx(decay)
