"""What a loader worker does: turn positions into a batch of uint8 images."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch

from lockstep.config.resolved import Augmentation
from lockstep.data.augment import resize
from lockstep.data.augment.colour import jitter_factors, jitter_image, jitters
from lockstep.data.augment.pipeline import Pipeline
from lockstep.data.augment.policies import apply_policy, create_policy
from lockstep.data.cache import ImageCache
from lockstep.data.decode import Picture, Unreadable, read_picture
from lockstep.data.draws import Stream, seeds, uniform
from lockstep.data.handover import empty_batch, ring_bytes
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import replacement, samples_at
from lockstep.data.samples import Samples
from lockstep.errors import UsageError
from lockstep.machine import parallel_map

SMALL_SIDE = 64  # images up to this size are batched whole
_MAX_REPLACEMENTS = 200

Batch = dict[str, Any]
Fault = tuple[str, str]


def decoding_threads() -> int:
    """torch gives a loader worker one thread. With no workers, decoding takes turns with the network on its cores."""
    return torch.get_num_threads()


def with_replacement(load: Callable[[int], Any], index: int, position: int, size: int, seed: int, epoch: int) -> Any:
    """`load(index)`, or failing that of the first readable stand-in."""
    for attempt in range(_MAX_REPLACEMENTS):
        try:
            return load(index)
        except Unreadable:
            index = replacement(position, attempt, size, seed, epoch)
    raise UsageError("Almost no training image can be read. `lockstep check --data SOURCE` lists the faults.")


def _pad_and_crop(images: np.ndarray, pad: int, mode: str, draws: np.ndarray) -> np.ndarray:
    count, size = images.shape[:2]
    margins = ((0, 0), (pad, pad), (pad, pad), (0, 0))
    padded = np.pad(images, margins, "reflect") if mode == "reflect" else np.pad(images, margins)
    windows = np.lib.stride_tricks.sliding_window_view(
        padded.reshape(count, size + 2 * pad, -1), (size, 3 * size), (1, 2)
    )
    x, y = (draws[:, :2] * (2 * pad + 1)).astype(np.int64).T
    return windows[np.arange(count), y, 3 * x].reshape(images.shape)


def _flip(images: np.ndarray, mirrored: np.ndarray, upended: np.ndarray) -> None:
    size = images.shape[1]
    if size > SMALL_SIDE:
        for i in np.flatnonzero(mirrored):
            cv2.flip(images[i], 1, dst=images[i])
    elif mirrored.any():
        images[mirrored] = cv2.flip(images[mirrored].reshape(-1, size, 3), 1).reshape(-1, size, size, 3)
    if upended.any():
        images[upended] = images[upended, ::-1]


_batch_resizer = functools.lru_cache(maxsize=4)(resize.BatchResizer)


def label_tensor(labels: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(labels)
    return tensor if tensor.is_floating_point() else tensor.long()


@dataclass(kw_only=True)
class TrainImages:
    samples: Samples
    cache: ImageCache | None
    preprocessing: Preprocessing
    augment: Augmentation
    targets_of: Callable[[torch.Tensor], torch.Tensor]  # labels, as rows that can be mixed by their shares
    seed: int
    epochs: int
    on_gpu: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def shared_bytes(self, count: int) -> int:
        return ring_bytes(count, self.preprocessing.size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_block"}

    @functools.cached_property
    def _block(self) -> tuple[np.ndarray, np.ndarray] | None:
        block = self.cache.as_block() if self.cache else None
        return block if block and max(block[0].shape[1:3]) <= SMALL_SIDE else None

    @property
    def jitters_in_workers(self) -> bool:
        """On a CPU, OpenCV on bytes beats torch on floats, unless that would mean a loop over tiny images."""
        return jitters(self.augment) and not self.on_gpu and self._block is None

    def size_at(self, epoch: int) -> int:
        start, final = self.augment.progressive_size, self.preprocessing.size
        ramp_epochs = self.epochs * 3 // 4
        if start is None or epoch >= ramp_epochs:
            return final
        return min(start + int((final - start) * epoch / ramp_epochs) // 8 * 8, final)

    def _boxes(self, widths: np.ndarray, heights: np.ndarray, draws: np.ndarray) -> np.ndarray:
        if self.augment.scale is not None:
            return resize.random_boxes(widths, heights, draws, scale=self.augment.scale, ratio=self.augment.ratio)
        return resize.central_boxes(widths, heights, self.preprocessing.crop_pct)

    def _filters(self, draws: np.ndarray) -> np.ndarray:
        name = self.augment.train_interpolation
        return np.where(draws < 0.5, "bilinear", "bicubic") if name == "random" else np.full(len(draws), name)

    def _open(self, index: int, faults: list[Fault]) -> Picture:
        try:
            return read_picture((self.cache or self.samples).read, index)
        except Unreadable as fault:
            faults.append((self.samples.name(index), str(fault)))
            raise

    def _crop_each(self, out: np.ndarray, indices: np.ndarray, epoch: int, positions: np.ndarray) -> list[Fault]:
        """Fills `out`, and changes `indices` where an image had to be replaced."""
        faults: list[Fault] = []
        draws = uniform(self.seed, epoch, Stream.CROP, positions, 1 + resize.DRAWS_PER_BOX)
        filters = self._filters(draws[:, 0]).tolist()

        def boxes_for(pictures: Sequence[Picture | None], slots: Sequence[int]) -> list[list[int]]:
            widths, heights = np.array([(p.width, p.height) if p else (1, 1) for p in pictures]).T
            return self._boxes(widths, heights, draws[slots, 1:]).tolist()

        def crop(slot: int, index: int, picture: Picture | None = None, box: list[int] | None = None) -> int:
            picture = picture or self._open(index, faults)
            try:
                resize.crop_into(out[slot], picture, box or boxes_for([picture], [slot])[0], filters[slot])
            except Unreadable as fault:
                faults.append((self.samples.name(index), str(fault)))
                raise
            return index

        def try_open(slot: int) -> Picture | None:
            try:
                return self._open(int(indices[slot]), faults)
            except Unreadable:
                return None

        def fill(slots: list[int]) -> None:
            # Boxes are drawn for several images at once, since NumPy's overhead would otherwise rival the resize.
            pictures = [try_open(slot) for slot in slots]
            for slot, picture, box in zip(slots, pictures, boxes_for(pictures, slots), strict=True):
                try:
                    crop(slot, indices[slot], picture, box if picture else None)
                except Unreadable:
                    load = functools.partial(crop, slot)
                    indices[slot] = with_replacement(load, indices[slot], positions[slot], len(self), self.seed, epoch)

        threads = decoding_threads()
        step = min(16, -(-len(out) // threads))
        groups = [list(range(start, min(start + step, len(out)))) for start in range(0, len(out), step)]
        for _ in parallel_map(fill, groups, threads):
            pass
        return faults

    def _crop_block(self, out: np.ndarray, indices: np.ndarray, epoch: int, positions: np.ndarray) -> list[Fault]:
        assert self._block is not None
        block, rows = self._block
        faults: list[Fault] = []

        def readable(index: int) -> int:
            self._open(index, faults)
            return index

        for slot in np.flatnonzero(rows[indices] < 0):
            indices[slot] = with_replacement(readable, indices[slot], positions[slot], len(self), self.seed, epoch)
        images, (height, width), size = block[rows[indices]], block.shape[1:3], out.shape[1]
        draws = uniform(self.seed, epoch, Stream.CROP, positions, 1 + resize.DRAWS_PER_BOX)
        boxes = self._boxes(np.full(len(out), width), np.full(len(out), height), draws[:, 1:])
        if height == width == size and (boxes[:, 2:] == size).all():
            out[:] = images
            return faults
        filters = self._filters(draws[:, 0])
        names = set(filters.tolist())
        for name in names:
            chosen_here = filters == name if len(names) > 1 else slice(None)
            out[chosen_here] = _batch_resizer(max(height, width), size, name)(images[chosen_here], boxes[chosen_here])
        return faults

    def _augmented(self, indices: np.ndarray, epoch: int, positions: np.ndarray) -> tuple[torch.Tensor, list[Fault]]:
        """Changes `indices` where an image had to be replaced."""
        augment = self.augment
        size = self.size_at(epoch)
        batch = empty_batch(len(positions), size)
        images = batch.numpy()
        crop = self._crop_each if self._block is None else self._crop_block
        faults = crop(images, indices, epoch=epoch, positions=positions)
        draws = uniform(self.seed, epoch, Stream.FLIP, positions=positions, count=4)
        if pad := round((augment.pad or 0) * size / self.preprocessing.size):
            images[:] = _pad_and_crop(images, pad, mode=augment.pad_mode, draws=draws[:, 2:])
        mirrored = draws[:, 0] < augment.hflip
        if augment.alternate_flip:
            mirrored_in_first_epoch = uniform(self.seed, 0, Stream.FLIP, positions=indices)[:, 0] < 0.5
            mirrored = mirrored_in_first_epoch ^ bool(epoch % 2)
        _flip(images, mirrored, upended=draws[:, 1] < augment.vflip)
        if augment.aa:
            policy = _policy(augment.aa, size, mean=self.preprocessing.mean, interpolation=augment.train_interpolation)
            apply_policy(policy, images, seeds(self.seed, epoch, Stream.POLICY, positions=positions))
        if self.jitters_in_workers:
            factors = jitter_factors(augment, self.seed, epoch, positions=positions)
            for image, own_factors in zip(images, factors.tolist(), strict=True):
                jitter_image(image, own_factors)
        return batch, faults

    def load(self, epoch: int, positions: np.ndarray) -> Batch:
        indices = samples_at(positions, len(self), seed=self.seed, epoch=epoch, repeats=self.augment.aug_repeats)
        images, faults = self._augmented(indices, epoch, positions)
        labels = label_tensor(self.samples.labels[indices])
        return {"images": images, "labels": labels, "epoch": epoch, "positions": positions, "faults": faults}


@dataclass(kw_only=True)
class PipelineImages(TrainImages):
    """Training images that pass through a caller's transform, in place of our augmentation."""

    pipeline: Pipeline

    def shared_bytes(self, count: int) -> int:
        return ring_bytes(count, self.preprocessing.size, self.pipeline.dtype)

    def _pixels(self, index: int, faults: list[Fault]) -> tuple[int, np.ndarray]:
        picture = self._open(index, faults)
        try:
            # A pipeline that does not set the size itself is given validation's crop.
            return index, picture.pixels() if self.pipeline.size else self.preprocessing.crop(picture)
        except Unreadable as fault:
            faults.append((self.samples.name(index), str(fault)))
            raise

    def _augmented(self, indices: np.ndarray, epoch: int, positions: np.ndarray) -> tuple[torch.Tensor, list[Fault]]:
        faults: list[Fault] = []
        load = functools.partial(self._pixels, faults=faults)

        def readable(slot: int) -> tuple[int, np.ndarray]:
            position = int(positions[slot])
            return with_replacement(
                load, int(indices[slot]), position=position, size=len(self), seed=self.seed, epoch=epoch
            )

        # All are read before any is transformed: a Dataset that draws random numbers would disturb the seeded draws.
        found = list(parallel_map(readable, range(len(indices)), decoding_threads(), chunk=2))
        indices[:] = [index for index, _ in found]
        batch = empty_batch(len(indices), self.preprocessing.size, self.pipeline.dtype)
        own_seeds = seeds(self.seed, epoch, Stream.POLICY, positions=positions)
        for out, (_, pixels), seed in zip(batch.numpy(), found, own_seeds, strict=True):
            self.pipeline.apply_into(out, pixels, seed)
        return batch, faults


_policy = functools.lru_cache(maxsize=4)(create_policy)


@dataclass
class EvalImages:
    """Unaugmented images. An unreadable one is left out and reported: nothing stands in for it."""

    samples: Samples
    preprocessing: Preprocessing
    cache: ImageCache | None = None
    exif: bool = True

    def __len__(self) -> int:
        return len(self.samples)

    def shared_bytes(self, count: int) -> int:
        return ring_bytes(count, self.preprocessing.size)

    def _pixels(self, index: int) -> Any:
        try:
            if self.cache:
                return self.cache.read(index)
            return self.preprocessing.crop(read_picture(self.samples.read, index, self.exif))
        except Unreadable as fault:
            return (self.samples.name(index), str(fault))

    def load(self, indices: np.ndarray) -> Batch:
        results = list(parallel_map(self._pixels, indices.tolist(), 1 if self.cache else decoding_threads(), chunk=2))
        readable = np.array([isinstance(result, np.ndarray) for result in results])
        images = empty_batch(int(readable.sum()), self.preprocessing.size)
        if readable.any():
            np.stack([result for result in results if isinstance(result, np.ndarray)], out=images.numpy())
        return {
            "images": images,
            "labels": label_tensor(self.samples.labels[indices[readable]]),
            "indices": indices[readable],
            "faults": [result for result in results if isinstance(result, tuple)],
        }
