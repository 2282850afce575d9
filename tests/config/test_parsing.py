import re
import sys

import pytest
from jobs import ROOT, shell

from lockstep.config.aliases import ALIASES, EXPANSIONS, REPLACED
from lockstep.config.checks import check_training, idle_settings, literal_arguments, parse_duration
from lockstep.config.commands import PredictSettings
from lockstep.config.fields import settings_of
from lockstep.config.parsing import parse_flags, parse_mapping
from lockstep.config.recipe import apply_recipe
from lockstep.config.settings import TrainSettings
from lockstep.support.errors import UsageError


def parse(line):
    return apply_recipe(TrainSettings, parse_flags(TrainSettings, line.split(), "train"))


@pytest.mark.parametrize("flags", ["--split val", "--mean 0.5 0.5 0.5", "--checkpoint a"])
def test_two_dashes_end_a_flags_values(flags, trained):
    given = parse_flags(PredictSettings, ["first.jpg", *flags.split(), "--", str(trained)], "predict")
    assert given == parse_flags(PredictSettings, ["first.jpg", str(trained), *flags.split()], "predict")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--log-with wandb tensorbord", "and got 'tensorbord'"),
        ("--clip-mode nrom", "takes norm, value or agc,"),
        ("--epochs --epochs 2", "--epochs takes INT, and got nothing"),
    ],
)
def test_a_wrong_value_is_named(line, words):
    with pytest.raises(UsageError, match=words):
        parse(line)


def test_only_what_was_given_is_returned():
    assert parse("--batch_size 8 --lr=1e-3 --no-report") == {"batch_size": 8, "lr": 0.001, "report": False}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("-a resnet50 -j 4 -p 5 --wd 0.1", "--model resnet50 --workers 4 --log-interval 5 --weight-decay 0.1"),
        ("--label_smooth 0.2 --drop_connect_rate 0.3 --grad_clip 5", "--smoothing 0.2 --drop-path 0.3 --clip-grad 5"),
        ("--epoch_size 3 --image_resize 64 --in_channels 1", "--epochs 3 --img-size 64 --in-chans 1"),
        ("--amp --log-wandb --torchcompile", "--mixed-precision auto --log-with wandb --compile"),
        ("--sync_bn True --channels_last False --no-report=true", "--sync-bn --no-channels-last --no-report"),
    ],
)
def test_old_flags_are_aliases(old, new):
    assert parse(old) == parse(new)


def test_every_flag_that_people_bring_is_known_and_documented(shared):
    page = (shared / "reference/recipes.md").read_text().partition("## Flags that people bring")[2]
    flags = {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", page)}
    own = {"--" + name.replace("_", "-") for name in vars(TrainSettings())}
    assert len(flags) > 50
    assert flags - own - ALIASES.keys() - EXPANSIONS.keys() - REPLACED.keys() == set()
    table = (ROOT / "docs/training.md").read_text().replace("_", "-")
    assert [flag for flag in flags - own if f"`{flag}`" not in table] == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--batchsize 4", "Did you mean --batch-size"),
        ("-b 64", "per process"),
        ("--opt_level O1", "--mixed-precision"),
        ("--lr fast", "--lr takes FLOAT"),
        ("--sched cosin", "cosine"),
        ("--config finetun", "Did you mean finetune"),
        ("--lr nan", "--lr must be"),
        ("--epochs 0", "--epochs 0 would train nothing"),
        ("--scale 1 0.5", "lower bound first"),
        ("--ricap 0.3 --mixup 1", "--ricap"),
        ("--dual-cutout 0.1", "--cutout"),
        ("--sched multistep", "--decay-milestones"),
        ("--detector x", "for grounding"),
        ("--task grounding --mixup 1", "--mixup is for classification"),
        ("--config refclip-refcoco --data x.json", "--detector"),
        ("--max-time soon", "--max-time"),
        ("--opt-kwargs nesterov", "KEY=VALUE"),
    ],
)
def test_mistakes_name_the_flag(line, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        check_training(TrainSettings(**parse(line)))


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/x", "s3://key:hun/ter2@bucket/x", "s3://b/x?secret=hunter2"])
def test_a_url_with_credentials_is_refused_without_repeating_them(url):
    with pytest.raises(UsageError, match="AWS_SECRET_ACCESS_KEY") as error:
        check_training(TrainSettings(upload_to=url))
    assert "ter2" not in str(error.value)


def test_flags_beat_the_recipe(tmp_path):
    (tmp_path / "r.yaml").write_text("lr: 1e-3\nepochs: 7\nmixed_precision: no\ncache: off\npretrained: yes\n")
    expected = {"lr": 0.001, "epochs": 2, "mixed_precision": "no", "cache": "off", "pretrained": False}
    assert parse(f"--epochs 2 --config {tmp_path}/r.yaml --no-pretrained") == expected


def test_a_flag_displaces_the_keys_that_depend_on_it():
    values = parse("--config resnet18-imagenet --sched cosine --crop center")
    assert not {"decay_milestones", "scale"} & values.keys()
    assert "decay_milestones" in parse("--config resnet18-imagenet --sched multistep")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_recipes_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "r.yaml").write_text("---\nbatch-size: 8\n\nnote: café\n", encoding=encoding, newline=newline)
    assert parse(f"--config {tmp_path}/r.yaml") == {"batch_size": 8, "note": "café"}


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epocs: 3", "Did you mean epochs"),
        ("epochs: 3\nepochs: 4", "line 2: epochs is set twice"),
        ("lr: 0,1", "--lr takes FLOAT"),
        ("epochs: 2.5", "--epochs takes INT"),
        ("pretrained: maybe", "true or false"),
        ("opt: {name: sgd}", "flat"),
        ("note: !!python/object/apply:os.getcwd []", "flat"),
        ("model_code: x.py", "--model-code"),
        ("format_version: 2", "Upgrade"),
        ("lr: [", "not valid YAML"),
        ("", "no settings"),
        pytest.param("a: " + "[" * 5000, "not valid YAML", id="deep"),
        pytest.param(BOMB, "1 MB", id="aliases"),
        pytest.param("note: " + "x" * 2**20, "1 MB", id="large"),
    ],
)
def test_bad_recipes_name_the_file_and_cause(tmp_path, text, words):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"(?s)r.yaml.*{words}"):
        parse(f"--config {tmp_path}/r.yaml")


def test_extra_arguments_are_literals_and_never_code():
    pairs = ["a=1e-3", "b=(1, 2)", "c=true", "d=relu", "e=__import__('os').getpid()"]
    assert literal_arguments(pairs, "x") == {"a": 0.001, "b": (1, 2), "c": True, "d": "relu", "e": pairs[-1][2:]}


def test_settings_without_effect_are_named():
    s = TrainSettings(**parse("--gamma 0.5 --model-ema-decay 0.9 --epochs 3 --warmup-epochs 5"))
    assert [warning.split()[0] for warning in idle_settings(s)] == [
        "--decay-rate",
        "--model-ema-decay",
        "--warmup-epochs",
    ]


def test_durations():
    assert [parse_duration(text) for text in ("90", "1.5m", "2h", "01:00:05", "1-00:00:00")] == [
        90,
        90,
        7200,
        3605,
        86400,
    ]


@pytest.mark.parametrize("command", ["train", "evaluate", "predict", "check", "report", "export"])
def test_help_does_not_import_torch(command):
    result = shell(sys.executable, "-X", "importtime", "-m", "lockstep", command, "--help").ok()
    assert f"lockstep {command}" in result.out
    assert not re.search(r"\| +torch$", result.err, re.MULTILINE)


@pytest.mark.parametrize(
    ("spelling", "value"), [("--{}", True), ("--no-{}", False), ("--{}=false", False), ("--{} on", True)]
)
def test_a_switch_that_may_be_left_open(spelling, value):
    name = "find_unused_parameters"
    assert parse(spelling.format(name) + " --seed 1") == {name: value, "seed": 1}
    assert parse_mapping(TrainSettings, {name: value}, "fit()") == {name: value}


def test_a_stored_config_that_lacks_a_setting_gets_the_old_behaviour():
    stored = apply_recipe(TrainSettings, {"config": str(ROOT / "tests/stored/format-1/config.yaml")})
    assert (stored["head_fit"], stored["re_noise"]) == (False, "image")
    assert "re_noise" not in parse("--config finetune")


def read_help(capsys, *words):
    with pytest.raises(SystemExit) as exited:
        parse_flags(TrainSettings, ["--epochs", "3", "--help", *words], "train")
    assert exited.value.code == 0
    return capsys.readouterr().out


def test_help_is_one_screen_and_its_topics_hold_every_flag(capsys):
    first = read_help(capsys)
    assert len(first.splitlines()) <= 40 and len(re.findall("^  --", first, re.MULTILINE)) == 20
    assert "finetune-best" in first and first.count("lockstep train --") == 2
    topics = re.findall(r"\w+", first.partition("--help TOPIC:")[2])
    by_topic = "".join(read_help(capsys, topic) for topic in topics)
    whole = read_help(capsys, "all")
    flags = {setting.spelling for setting in settings_of(TrainSettings).values() if setting.is_flag}
    for text in (whole, by_topic):
        assert set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) == flags and "None" not in text
    assert read_help(capsys, "augmentation") == read_help(capsys, "mixup") != whole
    assert "--model-ema " in read_help(capsys, "model-ema") and "--wandb-name" in read_help(capsys, "wandb")
    with pytest.raises(UsageError, match="no topic colours"):
        read_help(capsys, "colours")
