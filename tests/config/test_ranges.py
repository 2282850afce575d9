"""Every number has a range, which holds however the number is given."""

import math

import pytest
from extremes import SETTINGS, counts, ends_of_range, is_numeric
from jobs import ROOT

from lockstep.config.checks import check_training, check_values, parse_duration
from lockstep.config.fields import Range, settings_of
from lockstep.config.parsing import parse_flags, parse_mapping
from lockstep.config.recipe import apply_recipe
from lockstep.config.settings import TrainSettings
from lockstep.support.errors import UsageError

NUMBERS = [setting for setting in settings_of(TrainSettings).values() if is_numeric(setting)]


def checked(line):
    check_training(TrainSettings(**parse_flags(TrainSettings, line.split(), "train")))


@pytest.mark.parametrize("command", SETTINGS)
def test_every_number_has_a_range_with_two_ends_that_holds_its_default(command):
    numbers = [setting for setting in settings_of(SETTINGS[command]).values() if is_numeric(setting)]
    assert [setting.name for setting in numbers if setting.mark(Range) is None] == []
    assert all(math.isfinite(end) for setting in numbers for end in ends_of_range(setting))
    check_values(SETTINGS[command]())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--batch-size 0", "--batch-size must be 1 or more, and is 0."),
        ("--epochs " + "9" * 401, f"--epochs must be from 0 to 1e18, and is {'9' * 20}... (401 characters)."),
        ("--threads 99999999999", "--threads must be from 1 to 4096, and is 99999999999."),
        ("--num-classes 1000000000", "--num-classes must be from 2 to 10000000, and is 1000000000."),
        ("--warmup-epochs 1e308", "--warmup-epochs must be from 0 to 1e100, and is 1e+308."),
        ("--crop-pct 0.00001", "--crop-pct must be from 0.001 to 2, and is 1e-05."),
        ("--pad 100000", "--pad must be from 0 to 65536, and is 100000."),
        ("--re-value nan", "--re-value must be from -1e38 to 1e38, and is nan."),
        ("--lr -inf", "--lr must be 0 or more, and is -inf."),
        ("--clip-grad 0", "--clip-grad must be above 0, and is 0.0."),
        ("--drop 1", "--drop must be 0 or more and below 1, and is 1.0."),
        ("--in-chans 0", "--in-chans must be from 1 to 1024, and is 0."),
        ("--mean 0.5 128 0.5", "--mean must be from 0 to 1, and is 128.0."),
    ],
    ids=lambda text: text[:20],
)
def test_a_number_out_of_range_is_told_its_range(line, message):
    with pytest.raises(UsageError) as error:
        checked(line)
    assert str(error.value) == message


def test_a_huge_number_may_still_mean_never():
    never = ["early-stop", "val-interval", "max-samples", "checkpoint-steps", "checkpoint-epochs", "keep-checkpoints"]
    never += ["log-interval", "mixup-off-epoch", "val-batch-size", "cache-size", "clip-grad", "decay-epochs"]
    settings = parse_flags(TrainSettings, [f"--{name}={10**30}" for name in never] + [f"--epochs={10**12}"], "train")
    check_training(TrainSettings(**settings))
    assert settings["early_stop"] == 10**30


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 10**401, -(10**401), 10**5000], ids=range(6))
def test_no_keyword_takes_a_number_that_is_not_finite(number):
    for setting in NUMBERS:
        value = [number] * counts(setting)[0] if len(counts(setting)) > 1 or counts(setting) == [2] else number
        with pytest.raises(UsageError, match=setting.spelling) as error:
            check_values(TrainSettings(**parse_mapping(TrainSettings, {setting.name: value}, "fit()")))
        assert len(str(error.value)) < 200


@pytest.mark.parametrize("text", [".nan", "nan", "-.inf", "1e999", "9" * 401, "9" * 5000], ids=lambda text: text[:5])
@pytest.mark.parametrize("name", ["epochs", "lr"])
def test_no_recipe_does(tmp_path, name, text):
    (tmp_path / "r.yaml").write_text(f"{name}: {text}\n")
    with pytest.raises(UsageError, match=f"--{name} (takes|must be)"):
        check_values(TrainSettings(**apply_recipe(TrainSettings, {"config": str(tmp_path / "r.yaml")})))


@pytest.mark.parametrize("text", ["99999999999", "9" * 401 + "h", "9" * 5000 + ":00:00"], ids=lambda text: text[-7:])
def test_a_time_limit_that_no_timer_takes_is_refused(text):
    with pytest.raises(UsageError, match="--max-time must be at most"):
        parse_duration(text)


def test_the_reference_shows_each_range():
    page = (ROOT / "docs/flags.md").read_text()
    assert "| `--hue` | 0 | from 0 to 0.5 |" in page
    assert "| `--val-fraction` |  | 0 or more and below 1 |" in page
