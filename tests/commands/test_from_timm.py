"""`lockstep from-timm`, against timm's own scheduler and optimizer."""

import argparse

import pytest
import timm
import torch
import yaml
from jobs import records, run
from timm.optim import create_optimizer_v2, optimizer_kwargs
from timm.scheduler import create_scheduler_v2, scheduler_kwargs
from timm_commands import COMMANDS, EVERY_FLAG

from lockstep import from_timm
from lockstep.config.checks import idle_settings
from lockstep.config.recipe import apply_recipe
from lockstep.config.settings import TrainSettings
from lockstep.engine.optimization import create_optimizer
from lockstep.engine.schedule import Plan, create_schedule, with_added_epochs
from lockstep.workflows.timm_conversion import convert
from lockstep.workflows.timm_flags import Fate, read_command

UPDATES = 7  # an epoch
SCHEDULES = [
    "--sched cosine --lr-cycle-limit 3 --lr-cycle-mul 1.5 --lr-cycle-decay 0.7 --cooldown-epochs 4 --min-lr 1e-4",
    "--sched cosine --lr-k-decay 1.5 --warmup-prefix --lr-noise 0.3 --lr-noise-pct 0.2 --lr-noise-std 0.5 --seed 3",
    "--sched tanh --lr-cycle-limit 2 --min-lr 1e-4",
    "--sched tanh --warmup-prefix --cooldown-epochs 2",
    "--sched poly --decay-rate 2 --lr-k-decay 2 --lr-cycle-limit 2",
    "--sched wsd --cooldown-epochs 1",
    "--sched wsd --decay-epochs 6 --lr-decay-fn cosine --warmup-prefix --lr-noise 0 0.5",
    "--sched step --decay-epochs 4 --warmup-prefix --min-lr 0.01 --cooldown-epochs 3",
    "--sched multistep --decay-milestones 8 15 40",
    "--sched multistep --decay-milestones 8 15 --warmup-prefix",
    "--sched constant",
]


@pytest.fixture
def converted(tmp_path, monkeypatch, capsys):
    """Gives the exit code, all that was printed, and the settings."""
    monkeypatch.chdir(tmp_path)

    def conversion(line):
        with pytest.raises(SystemExit) as stop:
            from_timm.main(line.split())
        settings = None if stop.value.code else TrainSettings(**apply_recipe(TrainSettings, {"config": "recipe.yaml"}))
        return stop.value.code, "".join(capsys.readouterr()), settings

    return conversion


def as_timm_reads(line):
    """Only what its scheduler and optimizer take, with its script's defaults."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    numbers = {"lr": None, "weight-decay": 2e-5, "opt-eps": None, "decay-epochs": None, "decay-rate": 0.1}
    numbers |= {"warmup-lr": 1e-5, "min-lr": 0, "lr-cycle-mul": 1, "lr-cycle-decay": 0.5, "lr-k-decay": 1}
    numbers |= {"lr-noise-pct": 0.67, "lr-noise-std": 1}
    counts = {"epochs": 300, "warmup-epochs": 5, "cooldown-epochs": 0, "lr-cycle-limit": 1, "seed": 42}
    for kind, defaults in ((float, numbers), (int, counts), (str, {"opt": "sgd", "sched": "cosine", "model": None})):
        for name, default in defaults.items():
            parser.add_argument(f"--{name}", type=kind, default=default)
    parser.add_argument("--lr-decay-fn")
    parser.add_argument("--lr-noise", type=float, nargs="+")
    parser.add_argument("--decay-milestones", type=int, nargs="+", default=[90, 180, 270])
    parser.add_argument("--warmup-prefix", action="store_true")
    parser.add_argument("--sched-on-updates", action="store_true")
    return parser.parse_known_args(line.split())[0]


def assert_timms_rates(line, settings):
    args = as_timm_reads(line)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.lr)
    scheduler, epochs = create_scheduler_v2(optimizer, **scheduler_kwargs(args), updates_per_epoch=UPDATES)
    expected = []
    for epoch in range(epochs):
        for update in range(UPDATES):
            expected.append(optimizer.param_groups[0]["lr"])
            scheduler.step_update(epoch * UPDATES + update + 1)
        scheduler.step(epoch + 1)
    plan = with_added_epochs(Plan(UPDATES, 1, settings.epochs), settings)
    rates = list(map(create_schedule(settings, settings.lr, plan), range(plan.total_steps)))
    # By update, timm's multistep decays one update before the epoch begins.
    every = UPDATES if args.sched == "multistep" and args.sched_on_updates else 1
    assert rates[::every] == pytest.approx(expected[::every], rel=1e-12)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_published_command_has_timms_rates_and_groups(name, converted):
    processes, line = COMMANDS[name]
    code, text, settings = converted(f"-- ./distributed_train.sh {processes} --data-dir /imagenet {line}")
    assert code == 0 and "Not supported:\n  nothing" in text and "Assumed" not in text, text
    assert_timms_rates(line, settings)
    assert idle_settings(settings) == []

    args = as_timm_reads(line)
    with torch.device("meta"):
        network = timm.create_model(args.model)
    theirs = create_optimizer_v2(network, **optimizer_kwargs(argparse.Namespace(**vars(args), momentum=0.9)))
    ours = create_optimizer(network, settings, torch.device("meta"))

    def described(optimizer):
        return [group | {"params": list(map(id, group["params"]))} for group in optimizer.param_groups]

    assert type(ours) is type(theirs) and described(ours) == described(theirs)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_published_command_trains(name, converted, photos, tmp_path):
    converted(f"--processes {COMMANDS[name][0]} -- {photos} {COMMANDS[name][1]}")
    small = "--img-size 32 --batch-size 8 --epochs 1 --max-samples 16 --workers 0 --threads 1 --no-report"
    run("train", "--config", tmp_path / "recipe.yaml", *small.split(), "--output", tmp_path / "run").ok()
    assert records(tmp_path / "run", "val")[0]["step"] == 2


@pytest.mark.parametrize("ticks", ["", "--sched-on-updates"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_is_timms(schedule, ticks, converted):
    line = f"--lr 0.2 --epochs 20 --warmup-epochs 3 {schedule} {ticks}"
    assert_timms_rates(line, converted(f"-- {line}")[2])


def test_no_flag_of_timms_script_is_dropped():
    def fate_and_recipe(words):
        ledger = convert(read_command(words, None), 1)
        return ledger.fates, ledger.recipe

    _, plain = fate_and_recipe([])
    lines = [f"--{entry.strip()}".split() for entry in EVERY_FLAG.split(";")]
    assert len(lines) > 190
    for words in lines:
        fates, recipe = fate_and_recipe(words)
        fate, text = fates[words[0][2:].replace("-", "_")]
        assert text, words
        if fate is Fate.CARRIED:
            assert recipe != plain, words
    together, _ = fate_and_recipe([word for words in lines for word in words])
    assert len(together) == len(lines)


def test_timms_defaults_are_written_out_and_the_batch_and_rate_follow_the_processes(converted):
    _, text, plain = converted("-- photos")
    assert "Assumed 1 process" in text
    assert (plain.model, plain.opt, plain.epochs, plain.lr, plain.weight_decay) == ("resnet50", "sgd", 300, 0.05, 2e-5)
    assert (plain.color_jitter, plain.scale, plain.img_size, plain.sched_on_updates) == ((0.4,), (0.08, 1), 224, False)
    _, _, scaled = converted("--processes 4 -- -b 32 --grad-accum 2 --opt adamw --lr-base 1e-3 --lr-base-size 64")
    assert (scaled.batch_size, scaled.grad_accum_steps, scaled.lr) == (256, 2, 2e-3)
    _, _, short = converted("-- /--data-dir imagenet/ --jsd --aug-sp 3 --aa v0")
    assert short.jsd_loss and short.data == "imagenet/" and short.color_jitter == ()
    for launcher in ("torchrun --nnodes 2 --nproc_per_node=3 train.py", "bash distributed_train.sh 6"):
        assert converted(f"-- {launcher} photos -b 10")[2].batch_size == 60
    assert not converted("-- --bce-loss")[2].bce_sum
    shards = converted("-- --dataset wds/x --data-dir d --train-split t-{0..3}.tar|40 --val-split v.tar|5")[2]
    assert (shards.data, shards.val_data) == ("d/t-{0..3}.tar", "d/v.tar")


def test_args_yaml_gives_what_the_flags_do(converted, tmp_path):
    written = {"model": "resnet18", "batch_size": 8, "lr": None, "amp": False, "scale": [0.5, 1.0], "resume": ""}
    written |= {"opt_kwargs": {"dampening": 0}, "pretrained_cfg_overlay": {}, "torchscript": False, "ancient": False}
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(written))
    by_flags = converted("-- --model resnet18 -b 8 --scale 0.5 1 --opt-kwargs dampening=0")[2]
    assert converted("args.yaml")[2] == converted("-- -c args.yaml")[2] == by_flags
    assert converted("args.yaml -- -b 16")[2].batch_size == 16
    assert "also an input" in converted("--output args.yaml -- -c args.yaml")[1]
    (tmp_path / "args.yaml").write_text("futuristic: 3")
    assert converted("args.yaml")[0] == 2


@pytest.mark.parametrize("flags", ["--naflex-loader", "--torchscript", "--dataset tfds/imagenet2012"])
def test_an_unsupported_flag_stops_unless_a_partial_recipe_is_allowed(flags, converted, tmp_path):
    code, text, _ = converted(f"-- {flags}")
    assert code == 2 and f"Not supported:\n  {flags.split()[0]}" in text and "--allow-partial" in text
    assert not (tmp_path / "recipe.yaml").exists()
    assert converted(f"--allow-partial -- {flags}")[0] == 0


def test_mistakes_are_named_and_an_edited_recipe_stays(converted, tmp_path):
    assert "Did you mean --epochs" in converted("-- --epocs 3")[1]
    assert "after a lone --" in converted("--model resnet18")[1]
    (tmp_path / "recipe.yaml").write_text("epochs: 1")
    assert converted("-- photos")[0] == 2 and (tmp_path / "recipe.yaml").read_text() == "epochs: 1"
