"""What frozen features say of a data set, for `check --labels`: likely wrong labels, near-duplicates and outliers."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lockstep.config.commands import CheckSettings
from lockstep.data import corrections
from lockstep.data.batches import label_tensor
from lockstep.data.classes import spell_as_source
from lockstep.data.intensity import Bands
from lockstep.data.near_duplicates import SIDE, directions, near_duplicates, nearest, sketch
from lockstep.data.samples import ArrayStore, Samples, join_rows
from lockstep.engine.protocol import Runner
from lockstep.nets.depths import USUAL_DEPTHS, DepthProbe, count_depths
from lockstep.support.console import log
from lockstep.support.machine import parallel_map, usable_cores
from lockstep.tasks.card import thumbnail
from lockstep.tasks.images.head_fit import MOST_IMAGES_OF_A_PROBE, Heads
from lockstep.tasks.images.model import ImageModel
from lockstep.tasks.images.objectives.base import Objective
from lockstep.tasks.images.use.frozen import Pool, open_frozen_model

_JUDGED = ("train", "val")  # the labels of any other split need not mean the same
_NEIGHBOURS = 3  # that each image is compared with
_OUTLIER_DEVIATIONS = 4.0
_WRONG_NUMBER_DEVIATIONS = 3.0
_DEVIATIONS_PER_MEDIAN_ERROR = 1.4826  # of a normal distribution
_MOST_SUSPECTS_SHOWN = 2000
_MOST_SHOWN = 120  # of each other kind
_MOST_COPIES_SHOWN = 6  # of one image


@dataclass(frozen=True)
class Review:
    """Each finding is by its row in the pool."""

    pool: Pool
    suspects: dict[int, dict[str, Any]]  # most suspect first
    copies: list[np.ndarray]  # those across splits first
    outliers: dict[int, dict[str, Any]]

    def crosses_splits(self, rows: np.ndarray) -> bool:
        return len({self.pool.described(row)["split"] for row in rows}) > 1

    def to_json(self) -> dict[str, Any]:
        def paths(rows: np.ndarray) -> list[str]:
            return [self.pool.described(row)["path"] for row in rows]

        return {
            "suspect_labels": [self.pool.described(row) | found for row, found in self.suspects.items()],
            "suggestions_are": "model-labelled",
            "near_duplicates": list(map(paths, self.copies)),
            "near_duplicates_across_splits": list(map(paths, filter(self.crosses_splits, self.copies))),
            "outliers": [self.pool.described(row) | found for row, found in self.outliers.items()],
        }

    def without_decided(self, as_read: Mapping[str, Samples], earlier: Sequence[corrections.Correction]) -> "Review":
        """`as_read` has the judged splits with their own labels, which is how corrections spell them."""
        decided: set[int] = set()
        start = 0
        for split, samples in self.pool.splits.items():
            if earlier and split in _JUDGED and len(samples):
                own = as_read[split].take(as_read[split].places_of(samples))
                decided |= {start + index for index in corrections.find_decided(own, earlier)}
            start += len(samples)
        return dataclasses.replace(
            self, suspects={row: own for row, own in self.suspects.items() if row not in decided}
        )

    def _begin_correction(self, row: int, as_read: Mapping[str, Samples]) -> dict[str, Any]:
        split, samples, index = self.pool.locate(row)
        own = samples.take(np.array([index]))
        source = as_read[split]
        ((image, content),) = corrections.identify_images(own)
        return {"image": image, "content": content, "given": corrections.read_label(source, source.places_of(own)[0])}

    def to_page(self, as_read: Mapping[str, Samples], earlier: Sequence[corrections.Correction]) -> dict[str, Any]:
        """The first of each kind, with their pictures."""

        def shown(row: int) -> dict[str, Any]:
            return self.pool.described(row) | {"image": thumbnail(self.pool.pixels(row))}

        rows = list(self.suspects)[:_MOST_SUSPECTS_SHOWN]
        judged = {split: samples for split, samples in self.pool.splits.items() if split in _JUDGED and rows}
        first = next(iter(self.pool.splits.values()))
        return {
            "images": len(self.pool.features),
            "suspects": [shown(row) | self.suspects[row] for row in rows],
            "copies": [list(map(shown, rows[:_MOST_COPIES_SHOWN])) for rows in self.copies[:_MOST_SHOWN]],
            "outliers": list(map(shown, list(self.outliers)[:_MOST_SHOWN])),
            "review": {
                "format_version": corrections.FORMAT_VERSION,
                "holds": first.kind.holds,
                "classes": first.classes,
                "spellings": {split: spell_as_source(as_read[split], samples) for split, samples in judged.items()},
                "earlier": [own.to_json() for own in earlier],
                "suspects": [self._begin_correction(row, as_read) for row in rows],
            },
        }


def _weigh_doubts(objective: Objective, logits: torch.Tensor, labels: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each image: the probability that its label is wrong, and that of the likeliest answer against it.

    For numbers, both are the largest error.
    """
    targets = objective.targets(labels)
    if objective.label_kind.holds == "numbers":
        errors = (logits - targets).abs().nan_to_num().amax(1).numpy()
        return errors, errors
    answers = objective.answers(logits)
    if objective.label_kind.holds == "tags":
        against = (answers - targets).abs().nan_to_num().amax(1).numpy()
        return against, against
    return (1 - (answers * targets).sum(1)).numpy(), (answers * (1 - targets)).amax(1).numpy()


def _find_suspects(pool: Pool, objective: Objective, copies: list[np.ndarray]) -> dict[int, dict[str, Any]]:
    """By heads that never saw the image. As many are taken as those expect to be wrong where they disagree."""
    parts = [samples for split, samples in pool.splits.items() if split in _JUDGED]
    if sum(map(len, parts)) < 2:
        return {}
    labels = parts[0].labels if len(parts) == 1 else join_rows(parts[0].labels, parts[1].labels)
    # Copies share a fold. Otherwise each would vouch for the other's label.
    owners = np.arange(len(labels))
    for group in copies:
        owners[group[group < len(labels)]] = group[0]
    samples = Samples(ArrayStore(np.zeros(0), "all splits"), owners, labels, parts[0].classes, kind=parts[0].kind)
    model = dataclasses.replace(pool.model, objective=objective)
    heads = Heads(model=model, samples=samples, features=pool.features[: len(labels)], groups=owners)

    scores, against, losses = np.zeros((3, len(labels)))
    answers = {}
    for array, rows in heads.by_fold():
        logits, given = torch.from_numpy(array), label_tensor(labels[rows])
        outputs = {name: tensor.numpy() for name, tensor in objective.per_sample(logits, given).items()}
        losses[rows] = outputs["loss"]
        scores[rows], against[rows] = _weigh_doubts(objective, logits, given)
        for place in model.presenter.worst_rows(outputs):
            answers[int(rows[place])] = model.presenter.mistake(outputs, place)["predicted"]
    disputed = np.array(sorted(answers), np.int64)
    if samples.kind.holds == "class":  # no head can name the class of its only image
        disputed = disputed[np.bincount(labels)[labels[disputed]] > 1]
    if samples.kind.holds == "numbers":  # every number is a little wrong
        scores /= np.sqrt(np.square(scores).mean()) or 1
        count = int((scores[disputed] > _WRONG_NUMBER_DEVIATIONS).sum())
    else:
        count = round(against[disputed].sum())
    ordered = disputed[np.lexsort((-losses[disputed], -scores[disputed]))][:count].tolist()
    return {
        row: {"suggested": answers[row], "score": float(scores[row]), "loss": float(losses[row])} for row in ordered
    }


def _outliers(distances: np.ndarray) -> dict[int, dict[str, Any]]:
    """By the distance to the farthest of the neighbours, so that a stray image's copy does not hide it."""
    if not distances.size:
        return {}
    loneliness = distances[:, -1]
    typical = np.median(loneliness)
    deviation = _DEVIATIONS_PER_MEDIAN_ERROR * np.median(np.abs(loneliness - typical))
    rows = np.flatnonzero(loneliness > typical + _OUTLIER_DEVIATIONS * deviation)
    ordered = rows[np.argsort(-loneliness[rows], kind="stable")]
    return {int(row): {"distance": float(loneliness[row])} for row in ordered}


def _with_depths(model: ImageModel, images: int) -> ImageModel:
    """A run's own features stay, and so do those of a set too large to hold several depths of."""
    if model.history.train or images > MOST_IMAGES_OF_A_PROBE or count_depths(model.network) < USUAL_DEPTHS:
        return model
    return dataclasses.replace(model, network=DepthProbe(model.network, USUAL_DEPTHS, 1))


def review(
    splits: Mapping[str, Samples],
    objective: Objective | None,
    settings: CheckSettings,
    runner: Runner,
    bands: Bands | None = None,
) -> Review:
    """`splits` begins with train and val. With no `objective`, their labels do not mean the same."""
    model = open_frozen_model(settings.model, settings.img_size, splits["train"], bands)
    pool = Pool.of(splits, _with_depths(model, sum(map(len, splits.values()))), runner)
    count = len(pool.features)
    sketches = parallel_map(lambda row: sketch(pool.pixels(row)), range(count), usable_cores(), chunk=16)
    features = pool.model.keep_last_depth(pool.features)
    neighbours, distances = nearest(directions(features, features.mean(0)), count=_NEIGHBOURS)
    copies = near_duplicates(np.fromiter(sketches, (np.uint8, (SIDE, SIDE)), count), neighbours)
    if objective is None:
        log.warning("Wrong labels are not looked for until the faults of the classes are mended.")
    suspects = _find_suspects(pool, objective, copies) if objective else {}
    found = Review(pool, suspects, copies, _outliers(distances))
    copies.sort(key=found.crosses_splits, reverse=True)
    return found
