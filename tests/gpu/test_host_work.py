"""Work that is batched for a card gives the results of the plain way."""

import pytest
from cards import needs_cuda_build, run

pytestmark = needs_cuda_build

# Counts the host's waits, as torch's own debug mode sees them.
COUNTING = """
import contextlib, sys, types, warnings
import numpy as np, torch

@contextlib.contextmanager
def counted(waits):
    stand_in = sys.modules.get("stand_in.tensors")
    before = stand_in.waits.total() if stand_in else 0
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    torch.cuda.set_sync_debug_mode(0)
    warned = sum("synchronizing" in str(warning.message) for warning in caught)
    waits.append(stand_in.waits.total() - before if stand_in else warned)

card = torch.device("cuda", 0)
"""


def holds(code):
    run("--version", prelude=COUNTING + code).ok()


def test_many_tensors_come_to_the_host_in_one_copy():
    holds("""
from lockstep.support.tensors import on_host
image = torch.randn(2, 3, 4, 5)
tensors = [image > 0, image.half(), image.to(memory_format=torch.channels_last), image.permute(2, 0, 3, 1)]
tensors += [torch.tensor(7), torch.zeros(0, 3), torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last)]
there = [tensor.to(card) for tensor in tensors]
tree, waits = {"dense": there, "column": there[2][:1, 1, 2, 3], "text": "kept"}, []
with counted(waits):
    back = on_host(tree)
assert waits == [1] and back["text"] == "kept" and back["column"].equal(image[:1, 1, 2, 3])
for copy, tensor in zip(back["dense"], tensors, strict=True):
    assert copy.is_cpu and copy.equal(tensor) and (copy.dtype, copy.stride()) == (tensor.dtype, tensor.stride())
""")


@pytest.mark.parametrize("task", ["quick", "grounding"])
def test_a_validation_batch_and_a_save_wait_once_for_each_part(task, request, tmp_path):
    prelude = """
from lockstep.engine.learner import Learner
from lockstep.engine.scoring import Scoring
def count(owner, name):
    method = getattr(owner, name)
    def counting(*args, **kwargs):
        waits = []
        with counted(waits):
            result = method(*args, **kwargs)
        print(f"{name} waits {waits[0]}", flush=True)
        return result
    setattr(owner, name, counting)
count(Scoring, "_score"), count(Learner, "save")
"""
    flags = [*request.getfixturevalue(task), "--epochs", "1", "--max-samples", "48", "--workers", "0", "--model-ema"]
    flags += ["--cache", "off", "--deterministic", "--output", tmp_path]
    lines = {line for line in run(*flags, prelude=COUNTING + prelude).ok().out.splitlines() if " waits " in line}
    assert lines == {"_score waits 1", "save waits 3"}  # the network, the optimizer and the average


def test_mixing_and_erasing_give_a_cpus_pixels():
    holds("""
from lockstep.config.settings import AugmentSettings
from lockstep.data.augment.device_stage import mix
from lockstep.data.augment.device_stage import erase
images = torch.randn(16, 3, 224, 224).to(memory_format=torch.channels_last)
targets, where = torch.eye(16), (0, 1, np.arange(16, 32))
for mode in ("pixel", "rand", "const"):
    settings = AugmentSettings(ricap=0.3, reprob=0.7, recount=2, remode=mode, re_noise="table")
    here, there, waits = images.clone(), [images.to(card), targets.to(card)], []
    erase(here, settings, *where)
    with counted(waits):
        erase(there[0], settings, *where)
        mixed = mix(*there, settings, *where)
    assert waits == [0] and not here.equal(images)
    assert all(ours.cpu().equal(theirs) for ours, theirs in zip(mixed, mix(here, targets, settings, *where)))
""")


def test_a_photos_detections_do_not_depend_on_its_company_or_on_the_kernels_around():
    holds("""
from lockstep.engine.hardware.precision import training_kernels
from lockstep.tasks.grounding.refclip import rebuild_detector
from lockstep.tasks.grounding.refclip import GroundingModel
on_stand_in = "stand_in" in sys.modules
torch.manual_seed(0)
detector = rebuild_detector({"kind": "yolov3", "classes": 2, "size": 64 if on_stand_in else 416})
for module in detector.modules():
    if isinstance(module, torch.nn.Conv2d):  # so that the photo still shows in the last layer
        torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
model = GroundingModel(None, detector, types.SimpleNamespace(candidates=3, words=[], max_tokens=1))
photos = [np.random.default_rng(seed).integers(0, 256, (40 + seed, 70, 3), np.uint8) for seed in range(9)]
calls, waits = [], []
switches = torch.backends.cudnn, torch.backends.cudnn.conv, torch.backends.cuda.matmul
detector.register_forward_hook(
    lambda *_: calls.append((switches[0].benchmark, switches[1].fp32_precision, switches[2].fp32_precision))
)
alone = {index: model.detect(photos[index], card) for index in (5, 8)}
with training_kernels(card, deterministic=False), counted(waits):
    together = model.detect_each(photos, card)
assert waits == [0] and calls == [(False, "ieee", "ieee")] * 4, (waits, calls)
assert all(together[index][name].equal(value) for index, own in alone.items() for name, value in own.items())
assert not together[5]["map32"].equal(together[6]["map32"])
""")
