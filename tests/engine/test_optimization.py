import io
import math

import pytest
import timm
import torch
from jobs import ROOT, records, run

from lockstep.config.recipe import apply_recipe
from lockstep.config.settings import TrainSettings
from lockstep.engine.learner import Ema, _reseed_optimizer
from lockstep.engine.optimization import choose_rates, create_optimizer, freeze, needs_second_derivatives
from lockstep.engine.protocol import Needs
from lockstep.engine.schedule import Plan, create_schedule
from lockstep.support.errors import UsageError

CPU = torch.device("cpu")
STEPS = 10  # an epoch


def cosine(t, length):
    return (1 + math.cos(math.pi * t / length)) / 2


def refclip(e):
    return 1e-7 + (1e-4 - 1e-7) * e / 3 if e < 3 else 1e-6 + (1e-4 - 1e-6) * cosine(e - 3, 22)


# Of the epoch, with its fraction.
PUBLISHED = {
    "tfnas-imagenet": lambda e: 0.2 * cosine(int(e), 250) * min((int(e) + 1) / 5, 1),
    "resnet18-imagenet": lambda e: 0.1 * 0.1 ** (int(e) // 30),
    "efficientnet_b0-imagenet": lambda e: (
        1e-6 + (0.048 - 1e-6) * int(e) / 5 if e < 5 else 0.048 * 0.97 ** (int(e) * 10 // 24)
    ),
    "resnet110-preact-cifar10": lambda e: 0.1 if e < 80 else 0.01 if e < 120 else 0.001,
    "wrn28-10-dual-cutout-cifar10": lambda e: 0.2 * cosine(e, 200),
    "cifar10-fast": lambda e: 1e-6 + (0.04 - 1e-6) * e / 0.3 if e < 0.3 else 0.04 * (12 - e) / 11.7,
    "resnet20-preact-fashion": lambda e: 0.2 * cosine(e, 200),
    "refclip-refcoco": refclip,
    "refclip-referit": refclip,
}


def rates(s):
    plan = Plan(STEPS, 1, s.epochs)
    return list(map(create_schedule(s, s.lr, plan), range(plan.total_steps)))


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_recipes_follow_their_published_schedule(recipe):
    found = rates(TrainSettings(**apply_recipe(TrainSettings, {"config": recipe})))
    assert found == pytest.approx([PUBLISHED[recipe](step / STEPS) for step in range(len(found))], rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_recipes_state_their_provenance_and_train(path, photos, tmp_path):
    assert all(f"# {field}" in path.read_text() for field in ("Source:", "Published:", "Reproduced by this project:"))
    if path.stem.startswith("refclip"):
        return  # trained in tasks/grounding/test_grounding.py
    shrunk = [
        "--batch-size",
        "4",
        "--img-size",
        "16" if "cifar" in path.stem else "32",
        "--epochs",
        "1",
        "--max-samples",
        "12",
    ]
    run("train.py", "--config", path.stem, "--data", photos, *shrunk, "--no-report", "--output", tmp_path).ok()
    assert [(row["split"], row["step"]) for row in records(tmp_path)] == [("train", 3), ("val", 3)]


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"sched": "cosine", "min_lr": 0.1}, lambda e: 0.1 + 0.9 * cosine(e - 2, 8)),
        ({"sched": "cosine", "warmup_mode": "replace"}, lambda e: cosine(e, 10)),
        ({"sched": "constant"}, lambda e: 1),
        ({"sched": "linear"}, lambda e: 1 - (e - 2) / 8),
        ({"sched": "poly", "decay_rate": 2.0}, lambda e: (1 - (e - 2) / 8) ** 2),
        ({"sched": "exponential", "decay_rate": 0.5, "decay_epochs": 2.0}, lambda e: 0.5 ** (e / 2)),
        ({"sched": "step", "decay_epochs": 3.0, "min_lr": 0.005}, lambda e: max(0.1 ** (e // 3), 0.005)),
        ({"sched": "multistep", "decay_milestones": (4, 7)}, lambda e: 0.1 ** ((e >= 4) + (e >= 7))),
        ({"sched": "cyclic", "decay_epochs": 4.0}, lambda e: abs(e - 6) / 4),
    ],
)
@pytest.mark.parametrize("by_update", [True, False])
def test_schedules(options, formula, by_update):
    s = TrainSettings(lr=1.0, epochs=10, warmup_epochs=2, warmup_lr=0, sched_on_updates=by_update, **options)
    epochs = [step / STEPS if by_update else step // STEPS for step in range(100)]
    assert rates(s) == pytest.approx([e / 2 if e < 2 else formula(e) for e in epochs])


@pytest.mark.parametrize("sched", ["cosine", "linear"])
def test_a_decay_of_one_tick_stays_at_its_peak_in_silence(sched, caplog):
    s = TrainSettings(lr=1.0, epochs=2, sched=sched, warmup_epochs=1, warmup_lr=0.1, sched_on_updates=False)
    assert rates(s) == [0.1] * STEPS + [1.0] * STEPS
    assert caplog.messages == []


def test_onecycle_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    theirs, expected = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 101, pct_start=31 / 101), []
    for _ in range(100):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        theirs.step()
    assert rates(
        TrainSettings(lr=1.0, epochs=10, sched="onecycle", warmup_epochs=3, warmup_lr=0.04, min_lr=4e-6)
    ) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_every_timm_optimizer_trains_and_resumes_exactly():
    names = [name for name in timm.optim.list_optimizers() if not name.startswith(("bnb", "fused"))]

    def start(name):
        torch.manual_seed(0)
        network = torch.nn.Sequential(
            torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(16, 3)
        )
        s = TrainSettings(opt=name)
        choose_rates(s, Needs(8, 1e-3, 0.05), 8)
        return network.to(memory_format=torch.channels_last), create_optimizer(network, s, CPU)

    def steps(name, network, optimizer, numbers):
        for step in numbers:
            torch.manual_seed(step)
            network(torch.randn(8, 3, 4, 4)).square().mean().backward(create_graph=needs_second_derivatives(name))
            _reseed_optimizer(optimizer, 0, step)
            optimizer.step()
            optimizer.zero_grad()

    failed = {}
    for name in [*names, "lookahead_adam"]:
        try:
            (network, optimizer), (resumed, fresh), file = start(name), start(name), io.BytesIO()
            steps(name, network, optimizer, range(7))
            assert not torch.equal(network[0].weight, resumed[0].weight)
            torch.save(optimizer.state_dict(), file)
            resumed.load_state_dict(network.state_dict())
            fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            steps(name, network, optimizer, range(7, 14))
            steps(name, resumed, fresh, range(7, 14))
            assert all(map(torch.equal, network.parameters(), resumed.parameters()))
        except Exception as error:
            failed[name] = repr(error)[:200]
    assert len(names) > 50
    assert failed == {}


def test_optimizer_options():
    network = timm.create_model("test_vit")

    def groups(**options):
        return create_optimizer(network, TrainSettings(lr=0.1, weight_decay=0.5, **options), CPU).param_groups

    assert all(group["fused"] for group in groups())
    assert not groups(opt="sgd", mixed_precision="fp16")[0]["fused"]
    assert [p.ndim for group in groups() if group["weight_decay"] for p in group["params"] if p.ndim == 1] == []
    assert {group["weight_decay"] for group in groups(filter_bias_and_bn=False)} == {0.5}
    assert (groups(opt="sgd")[0]["nesterov"], groups(opt="momentum")[0]["nesterov"]) == (True, False)
    assert groups(opt_kwargs=("amsgrad=True",))[0]["amsgrad"] is True
    assert sorted({group["lr_scale"] for group in groups(layer_decay=0.5)})[-3:] == [0.25, 0.5, 1]
    for options in ({"opt": "adamww"}, {"opt": "sgd", "opt_eps": 0.1}, {"opt_kwargs": ("nope=1",)}):
        with pytest.raises(UsageError, match="--opt"):
            groups(**options)


def test_frozen_layers_keep_their_weights_and_statistics():
    network = timm.create_model("test_resnet")
    freeze(network, ["conv1", "bn1.*"])
    network(torch.randn(2, 3, 32, 32)).sum().backward()
    assert network.bn1.weight.grad is None and network.bn1.num_batches_tracked == 0
    assert network.layer1[0].bn1.num_batches_tracked == 1
    with pytest.raises(UsageError, match="layer9 matches no parameter"):
        freeze(network, ["layer9"])


def test_the_average_warms_up():
    network = torch.nn.Linear(1, 1, bias=False)
    average, expected = Ema(network, TrainSettings(model_ema_decay=0.5)), network.weight.item()
    for step in range(20):
        network.weight.data.fill_(step)
        average.update(network, step)
        decay = min(0.5, (step + 1) / (step + 10))
        expected = decay * expected + (1 - decay) * step
        assert average.module.weight.item() == pytest.approx(expected, abs=1e-5)
