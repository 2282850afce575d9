"""`fit` with a caller's module, loss, metrics and callbacks."""

import copy
import inspect
import json
import os
import pydoc
import random
import signal

import cards
import cv2
import numpy as np
import pytest
import torch
import yaml
from accelerate import PartialState
from accelerate.state import AcceleratorState
from cards import needs_cuda_build
from jobs import assert_same_run, launch, records, run, saved_steps, signal_at, weights
from own_objects import fit, focal_loss, network
from PIL import Image
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

import lockstep
from lockstep.config.fields import settings_of
from lockstep.config.settings import TrainSettings

LEARNS = {"loss": focal_loss, "epochs": 5, "lr": 0.05, "batch_size": 16, "log_interval": 4}
PLAIN = v2.Compose(
    [
        v2.Resize(16, interpolation=v2.InterpolationMode.BILINEAR),
        v2.CenterCrop(16),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def macro_f1(outputs, targets):
    return f1_score(targets, outputs.argmax(1), average="macro")


@pytest.fixture(scope="module")
def learned(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned") / "run"
    return fit(photos, folder, metrics={"f1": macro_f1}, report=True, **LEARNS)


def test_it_learns_and_plain_torch_gives_its_scores(learned, photos):
    own = network(seed=1)
    own.load_state_dict(weights(learned, "best"))
    paths = sorted(photos.glob("val/*/*"))
    labels = torch.tensor([["blue", "green", "red"].index(path.parent.name) for path in paths])
    with torch.no_grad():
        logits = own.eval()(torch.stack([PLAIN(Image.open(path)) for path in paths]))
    assert learned.finished and learned.best["top1"] > 80
    assert learned.best["top1"] == pytest.approx(100 * (logits.argmax(1) == labels).float().mean().item())
    assert learned.best["loss"] == pytest.approx(focal_loss(logits, labels).item(), rel=1e-4)
    assert learned.best["f1"] == pytest.approx(macro_f1(logits, labels))
    predictions = lockstep.load(learned, model=network(seed=2)).predict(paths)
    tempered = logits / json.loads((learned.path / "best/config.json").read_text())["temperature"]
    assert [p.probability for p in predictions] == pytest.approx(tempered.softmax(1).amax(1).tolist(), abs=1e-4)
    assert f"<span>f1</span><b>{learned.best['f1']:.4g}</b>" in (learned.path / "report.html").read_text()


def test_the_callers_loss_is_what_is_minimized(photos, tmp_path):
    def wrong_on_purpose(outputs, targets):
        return functional.cross_entropy(outputs, (targets + 1) % 3)

    assert fit(photos, tmp_path, **LEARNS | {"loss": wrong_on_purpose}).metrics[-1]["top1"] < 10


def test_an_interrupt_saves_and_the_same_objects_resume_bit_for_bit(learned, photos, tmp_path):
    def interrupt(record):
        if (record["split"], record["step"]) == ("train", 16):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fit(photos, tmp_path, metrics={"f1": macro_f1}, callbacks=[interrupt], **LEARNS)
    assert saved_steps(tmp_path)[-1] == 16
    fit(photos, tmp_path, metrics={"f1": macro_f1}, model=network(seed=5), **LEARNS)
    assert_same_run(learned.path, tmp_path)


def test_callbacks_see_each_record_and_a_stopped_run_continues_exactly(learned, photos, tmp_path):
    seen = []

    def fit_until(split, step):
        def stop(record):
            return torch.tensor((record["split"], record["step"]) == (split, step))

        def noted(record):
            seen.append(record)
            if record["split"] == "val":
                assert json.loads((tmp_path / "last/config.json").read_text())["step"] == record["step"]
            return len(seen)  # a true value, but not True

        return fit(photos, tmp_path, metrics={"f1": macro_f1}, callbacks=[stop, noted], **LEARNS)

    assert (fit_until("train", 4).finished, saved_steps(tmp_path), (tmp_path / "best").exists()) == (False, [4], False)
    stopped = fit_until("val", 12)
    assert not stopped.finished and stopped.metrics[-1]["step"] == 12 and (tmp_path / "findings.json").exists()
    at_last_validation = weights(tmp_path)
    assert not fit_until("train", 16).finished
    assert all(torch.equal(tensor, weights(tmp_path)[name]) for name, tensor in at_last_validation.items())
    assert fit_until("val", 30).finished
    assert seen == records(tmp_path, timings=True)
    assert_same_run(learned.path, tmp_path)


def test_a_callback_that_raises_loses_no_work(learned, photos, tmp_path):
    def broken(record):
        if record["step"] == 12:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(photos, tmp_path, metrics={"f1": macro_f1}, callbacks=[broken], **LEARNS)
    assert saved_steps(tmp_path)[-1] == 12
    assert not fit(
        photos, tmp_path, metrics={"f1": macro_f1}, callbacks=[lambda _: True], report=True, **LEARNS
    ).finished
    assert "Not finished" in (tmp_path / "report.html").read_text()
    fit(photos, tmp_path, metrics={"f1": macro_f1}, **LEARNS)
    assert_same_run(learned.path, tmp_path)


@needs_cuda_build
@pytest.mark.parametrize(
    "loss",
    [
        "torch.nn.CrossEntropyLoss(weights)",
        "functools.partial(torch.nn.functional.cross_entropy, weight=weights.cuda())",
    ],
)
def test_on_a_card_a_loss_may_hold_tensors_and_the_generator_is_kept(photos, tmp_path, loss):
    prelude = f"""
import functools, own_objects, torch
weights = torch.tensor([1.0, 2, 3])
torch.manual_seed(7)
before = torch.cuda.get_rng_state()
own = own_objects.network().cuda()
own_objects.fit({str(photos)!r}, {str(tmp_path)!r}, model=own, loss={loss}, grad_accum_steps="auto", workers=0)
assert torch.cuda.get_rng_state().equal(before) and own[0].weight.is_cuda
"""
    assert "trial pass on the CPU failed" not in cards.run("--version", prelude=prelude).ok().out


@pytest.mark.slow
def test_two_launched_processes_agree_resume_exactly_and_can_fit_again(photos, tmp_path):
    out = launch("tests/own_objects.py", photos, tmp_path / "a", "twice", config="multi_cpu").ok().out
    assert "rank 0 saw 8 records, and said red" in out and "rank 1 saw 0 records, and said red" in out
    assert out.count("finished: False") == 2 and "precision  bf16" in out and "processes  2" in out
    assert max(record["top1"] for record in records(tmp_path / "a", "val")) > 80
    script = ["tests/own_objects.py", photos, tmp_path / "b"]
    assert run(*script, processes=2, prelude=signal_at(6, rank=1)).code == 143
    run(*script, "twice", processes=2).ok()
    assert_same_run(tmp_path / "a", tmp_path / "b")
    # Each process built another module. All must have started from the first one's, their averages included.
    run("tests/own_objects.py", photos, tmp_path / "c", "alike", processes=2).ok()
    assert_same_run(tmp_path / "a", tmp_path / "c")


def test_a_process_group_and_an_accelerator_of_the_caller_survive(photos, tmp_path):
    prelude = f"""
import accelerate, own_objects, torch
accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
own_objects.fit({str(photos)!r}, {str(tmp_path)!r}, epochs=1)
print(f"sum {{accelerator.reduce(torch.ones(1)).item()}} {{accelerator.mixed_precision}}", flush=True)
"""
    assert run("--version", prelude=prelude, processes=2).ok().out.count("sum 2.0 bf16") == 2


def test_the_caller_finds_everything_as_it_was(photos, tmp_path):
    def observed():
        generators = random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)]
        layout = [(p.tolist(), p.stride(), p.requires_grad, p.grad) for p in [*own.parameters(), *own.buffers()]]
        modules = [(module.training, sorted(vars(module))) for module in own.modules()]
        return (
            generators,
            handlers,
            layout,
            modules,
            torch.get_num_threads(),
            cv2.getNumThreads(),
            torch.is_grad_enabled(),
        )

    own = network().eval()
    cv2.setNumThreads(2)
    for precision, threads in (("bf16", 1), ("no", 2)):
        with torch.no_grad():
            before = copy.deepcopy(observed())
            changes = {"model": own, "mixed_precision": precision, "threads": threads, "freeze": "0", "aa": "trivial"}
            result = fit(photos, tmp_path / precision, epochs=1, **changes)
            lockstep.load(result, model=own).predict(photos / "val/red/2.png")
            assert observed() == before
        assert yaml.safe_load((tmp_path / precision / "config.yaml").read_text())["mixed_precision"] == precision
    assert not PartialState._shared_state and not AcceleratorState._shared_state


class Flattens(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.convolution = nn.Conv2d(channels, 4, 3, stride=2)
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        x = self.convolution(x)
        return self.head(x.view(len(x), -1))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_module_that_flattens_with_view_and_has_a_lazy_layer(photos, tmp_path, channels):
    result = fit(photos, tmp_path, model=Flattens(channels), in_chans=channels, tta=True)
    predictions = lockstep.load(result, model=Flattens(channels)).predict(photos / "val/red")
    recall = json.loads((tmp_path / "findings.json").read_text())["per_class"][2]["recall"]
    assert 100 * np.mean([prediction.label == "red" for prediction in predictions]) == pytest.approx(recall)


@pytest.mark.parametrize(("mixing", "expected"), [({}, (torch.int64, 1)), ({"mixup": 1.0}, (torch.float32, 2))])
def test_a_loss_gets_class_indices_or_with_mixing_shares(photos, tmp_path, mixing, expected):
    seen = set()

    class Weighted(nn.CrossEntropyLoss):
        def forward(self, outputs, targets):
            seen.add((targets.dtype, targets.ndim))
            return super().forward(outputs, targets)

    fit(photos, tmp_path, loss=Weighted(torch.tensor([1.0, 2, 3])), epochs=1, **mixing)
    assert seen == {expected}


def test_a_metric_that_raises_costs_no_epoch(photos, tmp_path):
    with pytest.raises(lockstep.UsageError, match="'f1'"):
        fit(photos, tmp_path, metrics={"f1": f1_score})
    assert saved_steps(tmp_path) == [4]
    mended = fit(photos, tmp_path, metrics={"f1": macro_f1})
    assert [record["step"] for record in mended.metrics if "f1" in record] == [4, 8]


def test_predict_takes_an_image_in_any_form(learned, photos):
    classifier = lockstep.load(learned, model=network())
    path = photos / "val/red/2.png"
    tensor = v2.functional.to_image(Image.open(path))
    forms = [path.read_bytes(), tensor, tensor / 255, tensor[None], np.array([str(path)], object)]
    assert [classifier.predict(form) for form in forms] == [classifier.predict(path)] * 5
    with pytest.raises(lockstep.UsageError, match="one RGBA image, or four grey ones"):
        classifier.predict(torch.zeros(4, 16, 16))
    with pytest.raises(lockstep.UsageError, match="device='gpu' cannot be used"):
        lockstep.load(learned, model=network(), device="gpu")


def test_a_metric_that_is_undefined_is_left_out(photos, tmp_path, messages):
    assert "odd" not in fit(photos, tmp_path, metrics={"odd": lambda *_: float("nan")}, epochs=1).best
    assert "The metric odd is nan" in messages()


def test_a_recipe_gives_way_to_objects_and_a_keyword_does_not(photos, tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: resnet18\ndrop: 0.5\nsmoothing: 0.3\naa: trivial\nclip_grad: 2\n")
    objects = {"loss": focal_loss, "transform": v2.RandomHorizontalFlip()}
    fit(photos, tmp_path / "run", config=tmp_path / "recipe.yaml", epochs=1, **objects)
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert [stored[name] for name in ("drop", "smoothing", "aa", "clip_grad")] == [None, 0, None, 2]
    assert [stored[name] for name in ("model", "loss")] == ["python:Sequential", "python:focal_loss"]
    for keyword in ({"drop": 0.5}, {"smoothing": 0.1}, {"hflip": 0.5}):
        with pytest.raises(lockstep.UsageError, match=f"{next(iter(keyword))}= does nothing with your own"):
            fit(photos, tmp_path / "other", **objects, **keyword)


def test_a_stored_run_never_goes_on_without_its_objects(learned, photos, tmp_path):
    with pytest.raises(lockstep.UsageError, match="only the names are stored: loss=focal_loss"):
        fit(photos, learned.path, **LEARNS | {"loss": None})
    with pytest.raises(lockstep.UsageError, match="--loss from python:focal_loss to python:CrossEntropyLoss"):
        fit(photos, learned.path, **LEARNS | {"loss": nn.CrossEntropyLoss()})
    with pytest.raises(lockstep.UsageError, match="transform= from None to python:RandomHorizontalFlip"):
        fit(photos, learned.path, transform=v2.RandomHorizontalFlip(), **LEARNS)
    partly_frozen = network()
    partly_frozen[0].requires_grad_(False)
    with pytest.raises(lockstep.UsageError, match=r"The model has changed.*others are frozen"):
        fit(photos, learned.path, model=partly_frozen, **LEARNS)
    with pytest.raises(lockstep.UsageError, match=r"your own module \(Sequential\).*model="):
        lockstep.load(learned)
    with pytest.raises(lockstep.UsageError, match=r"differs in 1\.bias"):
        lockstep.load(learned, model=nn.Sequential(*network()[:1], nn.Identity(), *network()[2:]))
    run("train.py", "--config", learned.path / "config.yaml", "--output", tmp_path).refused("model=Sequential")


class GivesDict(nn.Sequential):
    def forward(self, x):
        return {"logits": super().forward(x)}


class Squeezes(nn.Sequential):
    def forward(self, x):
        return super().forward(x).squeeze()


class Learnable(nn.PReLU):
    def forward(self, outputs, targets):
        return functional.cross_entropy(super().forward(outputs), targets)


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ({"model": network(outputs=10)}, r"must give 3 logits.*\[2, 3\].*gave a Tensor of float32 .*\[2, 10\]"),
        ({"model": GivesDict(*network())}, "gave a dict with the keys 'logits'"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(5, 3))}, r"cannot take images of 16 px.*\[2, 3, 16, 16\]"),
        ({"model": nn.Sequential}, "takes a name, a path or an nn.Module, and got the class Sequential"),
        ({"model": network().requires_grad_(False)}, "require a gradient, and this Sequential has none"),
        ({"model": Squeezes(*network())}, r"shape \[1, 3\] for a batch of 1. It gave .* \[3\]. Keep one row"),
        ({"loss": "focal"}, r"--loss focal is not a loss for classification.*also takes a function"),
        ({"loss": 3}, r"loss= takes a function of \(outputs, targets\).*got 3"),
        ({"loss": nn.CrossEntropyLoss}, "got the class CrossEntropyLoss itself"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one number.*gave a Tensor of float32 with the shape \[8\]"),
        ({"loss": nn.BCEWithLogitsLoss()}, r"the targets, a Tensor of int64 with the shape \[8\].*raised ValueError"),
        ({"loss": lambda outputs, targets: outputs.detach().sum()}, "has a gradient"),
        ({"loss": Learnable()}, "has the parameter weight"),
        ({"metrics": [macro_f1]}, "dict of functions by name, and got a list"),
        ({"metrics": {"top1": macro_f1}}, "cannot add 'top1'"),
        ({"metrics": {"each": lambda outputs, targets: targets}}, r"'each'\] must give one number, and gave a Tensor"),
        ({"metrics": {"one": lambda outputs: 1}}, r"function of \(outputs, targets\), and got <lambda>\(outputs\)"),
        ({"metrics": {"f1": f1_score}}, r"'f1'\] must take the outputs.*\[101, 3\], and then the targets.*ValueError"),
        ({"callbacks": [lambda: None]}, r"function of one record, and got <lambda>\(\)"),
        ({"callbacks": print}, "takes a list of functions"),
        ({"task": "grounding", "detector": "x"}, "is for classification"),
    ],
)
def test_a_wrong_object_is_named_with_what_was_expected_and_what_came(photos, tmp_path, objects, words):
    with pytest.raises(lockstep.UsageError, match=words):
        fit(photos, tmp_path, **objects)


def test_help_and_the_signature_show_every_keyword():
    names = {*settings_of(TrainSettings), "metrics", "callbacks"}
    assert inspect.signature(lockstep.fit).parameters.keys() == names
    shown = pydoc.render_doc(lockstep.fit, renderer=pydoc.plaintext)
    assert all(f"    {name}: " in shown for name in names)
    assert "smoothing: Label smoothing." in shown
