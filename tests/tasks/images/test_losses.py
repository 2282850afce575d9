import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy
from torch.nn.functional import cross_entropy, one_hot

from lockstep.config.settings import LossSettings, TrainSettings
from lockstep.data.samples import Samples
from lockstep.tasks.images.objectives.losses import Criterion, class_weights
from lockstep.tasks.images.objectives.single_label import SingleLabel

_generator = torch.Generator().manual_seed(0)
LOGITS, OTHER = torch.randn(2, 16, 7, generator=_generator)
LABELS = torch.arange(16) % 7
HARD, SOFT = one_hot(LABELS).float(), torch.rand(16, 7, generator=_generator).softmax(1)


def values(targets, views=(LOGITS,), network=lambda x: x, weights=None, dual=None, **settings):
    return Criterion(LossSettings(**settings), weights, dual)(network, list(views), targets)


def test_smoothing_is_timms():
    torch.testing.assert_close(values(HARD, smoothing=0.2)["loss"], LabelSmoothingCrossEntropy(0.2)(LOGITS, LABELS))


def test_soft_targets_and_class_weights_are_torchs():
    weights = torch.arange(1.0, 8)
    expected = cross_entropy(LOGITS, SOFT, weights, label_smoothing=0.1)
    torch.testing.assert_close(values(SOFT, weights=weights, smoothing=0.1)["loss"], expected)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_balanced_loss_learns_the_answer_of_equally_common_classes(smoothing):
    """Three kinds of image. The first is four times as usual in the rare class, and the second is as usual in both."""
    counts = torch.tensor([[95, 20, 0], [380, 20, 0], [475, 10, 0]])
    kinds, labels = torch.cat([torch.tensor([[k, c]] * int(counts[k, c])) for k in range(3) for c in range(2)]).T
    table = torch.zeros(3, 3, requires_grad=True)
    criterion = Criterion(LossSettings(smoothing=smoothing), None, priors=counts.sum(0) / counts.sum())
    optimizer = torch.optim.Adam([table], lr=0.1)
    for _ in range(300):
        optimizer.zero_grad()
        criterion(lambda rows: table[rows], [kinds], one_hot(labels, 3).float())["loss"].backward()
        optimizer.step()
    rare = table.detach().softmax(1)[:, 1]
    assert rare.tolist() == pytest.approx([0.8, 0.5, 2 / 7], abs=0.04 if smoothing else 0.02)
    assert table.softmax(1)[:, 2].max() < 0.04


def test_bce_is_timms():
    expected = BinaryCrossEntropy(0.1, sum_classes=True)(LOGITS, LABELS)
    torch.testing.assert_close(values(HARD, bce_loss=True, smoothing=0.1)["loss"], expected)


def test_balanced_weights_are_scikit_learns():
    labels = np.array([0, 0, 0, 1, 2, 2])
    assert class_weights(["balanced"], labels, 3).tolist() == pytest.approx(
        compute_class_weight("balanced", classes=np.arange(3), y=labels)
    )


def test_auxiliary_heads():
    found = values(HARD, network=lambda x: (x, OTHER, None), smoothing=0, aux_factor=0.1)
    torch.testing.assert_close(found["loss"], cross_entropy(LOGITS, LABELS) + 0.1 * cross_entropy(OTHER, LABELS))


def test_dual_cutout():
    found = values(HARD, (LOGITS, OTHER), smoothing=0, dual=0.1)
    expected = (cross_entropy(LOGITS, LABELS) + cross_entropy(OTHER, LABELS)) / 2 + 0.1 * ((LOGITS - OTHER) ** 2).mean()
    torch.testing.assert_close(found["loss"], expected)
    assert float(found["top1"]) == 100 * float(((LOGITS + OTHER).argmax(1) == LABELS).float().mean())


def test_accuracy_under_mixing_is_weighted_by_the_shares():
    hits = [(LOGITS.argmax(1) == labels).float().mean() for labels in (LABELS, LABELS.flip(0))]
    torch.testing.assert_close(values(0.7 * HARD + 0.3 * HARD.flip(0))["top1"], 70 * hits[0] + 30 * hits[1])


@pytest.mark.parametrize(
    ("options", "by_timms_smoothing"),
    [({}, True), ({"mixup": 1.0}, False), ({"class_weights": ("1",) * 7}, False)],
)
def test_a_run_without_mixing_or_weights_uses_timms_label_smoothing(monkeypatch, options, by_timms_smoothing):
    names = list("abcdefg")
    settings = TrainSettings(smoothing=0.1, **options)
    criterion = SingleLabel(names, names).training_loss(settings, Samples.of(None, LABELS, names), None)
    expected = LabelSmoothingCrossEntropy(0.1)(LOGITS, LABELS)
    torch.testing.assert_close(criterion(lambda x: x, [LOGITS], HARD)["loss"], expected)
    monkeypatch.setattr(LabelSmoothingCrossEntropy, "forward", lambda *_: torch.tensor(-1.0))
    assert (criterion(lambda x: x, [LOGITS], HARD)["loss"] == -1) == by_timms_smoothing
