"""Intervals and the paired test, against simulations with a known truth and against scipy."""

import numpy as np
import pytest
from scipy import stats
from simulated import METRICS, coverage

from lockstep.engine.protocol import Metric, MetricFailure
from lockstep.engine.uncertainty import add_intervals, interval, wins_beyond_noise

TOP1 = METRICS["top1"]
LOSS = Metric.mean("loss", "Loss", higher_is_better=False)


def rows(**columns):
    return {"indices": np.arange(len(next(iter(columns.values()))))} | {k: np.array(v) for k, v in columns.items()}


@pytest.mark.parametrize(("groups", "size"), [(30, 1), (15, 6)])
@pytest.mark.parametrize("name", ["top1", "balanced_accuracy", "map", "r2"])
def test_an_interval_covers_the_truth(name, groups, size):
    assert coverage(name, groups=groups, size=size) >= 90


def test_an_interval_that_ignored_the_groups_would_not():
    assert coverage("top1", groups=15, size=6, knows_groups=False) < 85


@pytest.mark.parametrize(("hits", "count"), [(20, 20), (0, 7), (31, 50)])
def test_without_groups_that_of_top1_is_wilsons(hits, count):
    outputs = rows(top1=100.0 * (np.arange(count) < hits))
    expected = 100 * np.array(stats.binomtest(hits, count).proportion_ci(method="wilson"))
    assert interval(TOP1, outputs, 100 * hits / count) == pytest.approx(expected)


def test_that_of_a_mean_is_students():
    losses = np.random.default_rng(0).normal(5, 1, 40)
    expected = stats.t.interval(0.95, 39, losses.mean(), stats.sem(losses))
    assert interval(LOSS, rows(loss=losses), losses.mean()) == pytest.approx(expected)


def test_a_callers_metric_that_refuses_a_subset_has_no_interval():
    def whole_only(outputs):
        if len(outputs["loss"]) < 5:
            raise MetricFailure("needs all")
        return 1.0

    metric = Metric("mine", "mine", whole_only)
    assert add_intervals({"mine": 1.0}, [metric], rows(loss=[1] * 5), baseline=None, watched="mine") == {"mine": 1.0}


@pytest.mark.parametrize(("fixed", "broken"), [(0, 0), (3, 0), (4, 0), (6, 0), (7, 3), (12, 2), (30, 24), (40, 15)])
def test_the_paired_test_agrees_with_mcnemars(fixed, broken):
    first = 100.0 * np.repeat([1, 0, 1], [fixed, broken, 100 - fixed - broken])
    second = 100.0 * np.repeat([0, 1, 1], [fixed, broken, 100 - fixed - broken])
    expected = fixed > 0 and stats.binomtest(fixed, fixed + broken, alternative="greater").pvalue < 0.05
    assert wins_beyond_noise(TOP1, rows(top1=first), rows(top1=second)) == expected
    assert not wins_beyond_noise(TOP1, rows(top1=second), rows(top1=first))


def test_one_patient_or_the_best_of_many_tries_is_not_enough():
    first, second = (rows(top1=100.0 * (np.arange(60) >= wrong)) for wrong in (0, 6))
    assert wins_beyond_noise(TOP1, first, second)
    assert not wins_beyond_noise(TOP1, first, second, candidates=10)
    patients = {"group": np.arange(60) // 6}
    assert not wins_beyond_noise(TOP1, first | patients, second | patients)


def test_less_is_better_for_a_loss_and_only_common_samples_count():
    losses = np.random.default_rng(0).exponential(1, 30)
    lower, higher = rows(loss=losses), rows(loss=[*(1.1 * losses), -1000])
    assert wins_beyond_noise(LOSS, lower, higher) and not wins_beyond_noise(LOSS, higher, lower)
