"""What a loader worker does: turn positions into a batch of uint8 images."""

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch

from lockstep.config.settings import Augmentation
from lockstep.data.augment import resize
from lockstep.data.augment.colour import (
    apply_policy,
    create_policy,
    grey_and_blur,
    jitter_factors,
    jitter_image,
    jitters,
)
from lockstep.data.augment.pipeline import Pipeline
from lockstep.data.decode import Picture, Unreadable, read_picture
from lockstep.data.draws import Stream, seeds, uniform
from lockstep.data.image_cache import Block, ImageCache
from lockstep.data.preprocessing import Preprocessing
from lockstep.data.sampler import Order, replacement, samples_at
from lockstep.data.samples import Samples
from lockstep.support.errors import UsageError
from lockstep.support.machine import parallel_map
from lockstep.support.sizes import Size

_LEAST_SHARED_BYTES = 1 << 20  # below this, copying through a pipe is quicker than passing a file descriptor
# A worker is at most two batches ahead, and the trainer holds one, and briefly the one before.
_BUFFERS = 4
_ring: deque[torch.UntypedStorage] = deque()

SMALL_SIDE = 64  # images up to this size are batched whole
_MAX_REPLACEMENTS = 200
_MAX_OPEN_PICTURES = 16  # in one thread
_MIRROR = 1  # cv2.flip's code for left to right
_SPLIT_STRIDE = 1 << 40  # beyond any position

Batch = dict[str, Any]
Fault = tuple[str, str]  # an image's name, and why it cannot be read

_batch_resizer = functools.lru_cache(maxsize=4)(resize.BatchResizer)
_policy = functools.lru_cache(maxsize=4)(create_policy)


def ring_bytes(count: int, shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> int:
    """The shared memory that one worker takes."""
    batch_bytes = count * math.prod(shape) * dtype.itemsize
    if batch_bytes < _LEAST_SHARED_BYTES:
        return 0
    return _BUFFERS * batch_bytes


def _may_share() -> bool:
    """The loader says whether there is room."""
    worker = torch.utils.data.get_worker_info()
    return worker is not None and getattr(worker.dataset, "shares_memory", False)


def _next_buffer(needed_bytes: int) -> torch.UntypedStorage:
    """The oldest buffer if the ring is full and that one is large enough, or else a new one."""
    storage = _ring.popleft() if len(_ring) == _BUFFERS else None
    if storage is None or storage.nbytes() < needed_bytes:
        storage = torch.UntypedStorage._new_shared(needed_bytes)  # as torch's default_collate does
    _ring.append(storage)
    return storage


def empty_batch(count: int, image_shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """In a worker, its values are valid until it has begun four more batches.

    There they are shared with the training process, so handing them over copies nothing, and reused,
    since faulting new pages in costs as much as a resize.
    """
    shape = (count, *image_shape)
    needed_bytes = math.prod(shape) * dtype.itemsize
    if not _may_share() or needed_bytes < _LEAST_SHARED_BYTES:
        return torch.empty(shape, dtype=dtype)
    shared_bytes = torch.empty(0, dtype=torch.uint8).set_(_next_buffer(needed_bytes))
    return shared_bytes[:needed_bytes].view(dtype).view(shape)


def decoding_threads() -> int:
    """torch gives a loader worker one thread. With no workers, decoding takes turns with the network on its cores."""
    return torch.get_num_threads()


def with_replacement(load: Callable[[int], Any], index: int, position: int, size: int, seed: int, epoch: int) -> Any:
    """`load(index)`, or failing that of the first readable stand-in."""
    for attempt in range(_MAX_REPLACEMENTS):
        try:
            return load(index)
        except Unreadable:
            index = replacement(position, attempt, size=size, seed=seed, epoch=epoch)
    raise UsageError("Almost no training image can be read. `lockstep check --data SOURCE` lists the faults.")


def _pad_and_crop(images: np.ndarray, pad: int, mode: str, draws: np.ndarray) -> np.ndarray:
    """Shifts each image by up to `pad` pixels. `draws` has a column for x and one for y."""
    count, height, width, planes = images.shape
    margins = ((0, 0), (pad, pad), (pad, pad), (0, 0))
    padded = np.pad(images, margins, "reflect") if mode == "reflect" else np.pad(images, margins)
    # A view of every possible crop, so that one indexing takes them all. A row of pixels is a flat run of bytes in
    # it.
    byte_rows = padded.reshape(count, height + 2 * pad, -1)
    windows = np.lib.stride_tricks.sliding_window_view(byte_rows, (height, planes * width), axis=(1, 2))
    x, y = (draws[:, :2] * (2 * pad + 1)).astype(np.int64).T
    return windows[np.arange(count), y, planes * x].reshape(images.shape)


def _flip(images: np.ndarray, mirrored: np.ndarray, upended: np.ndarray) -> None:
    """In place."""
    height, width, planes = images.shape[1:]
    if planes != 3:
        images[mirrored] = images[mirrored, :, ::-1]
    elif max(height, width) > SMALL_SIDE:
        for slot in np.flatnonzero(mirrored):
            cv2.flip(images[slot], _MIRROR, dst=images[slot])
    elif mirrored.any():
        stacked = images[mirrored].reshape(-1, width, 3)  # one tall image, so that small ones share a call
        images[mirrored] = cv2.flip(stacked, _MIRROR).reshape(-1, height, width, 3)
    if upended.any():
        images[upended] = images[upended, ::-1]


def _slot_groups(count: int, threads: int) -> list[list[int]]:
    """The places of a batch, in runs that are short enough to give every thread one."""
    length = min(_MAX_OPEN_PICTURES, math.ceil(count / threads))
    return [list(range(start, min(start + length, count))) for start in range(0, count, length)]


def split_positions(positions: np.ndarray, split: int) -> np.ndarray:
    """What a version of --aug-splits draws by, so that it differs from the others."""
    return positions + split * _SPLIT_STRIDE


def label_tensor(labels: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(np.asarray(labels))
    return tensor if tensor.is_floating_point() else tensor.long()


@dataclass(kw_only=True)
class TrainImages:
    samples: Samples
    cache: ImageCache | None
    preprocessing: Preprocessing
    augment: Augmentation
    targets_of: Callable[[torch.Tensor], torch.Tensor]  # labels, as rows that can be mixed; NaN where unknown
    seed: int
    epochs: int
    epoch_repeats: float = 1.0  # an `epoch` that is given to a method counts rounds through the data
    on_gpu: bool = False
    crop_mode: str = "center"  # of training, which a model's own way to validate does not change
    order: Order | None = None
    has_unknown: bool = False  # among the targets
    labelled: Samples | None = None  # those of `samples` that have labels, unless all have

    def __len__(self) -> int:
        return len(self.samples)

    def lost_by_class(self, unreadable: Collection[str]) -> dict[str, tuple[int, int]]:
        return (self.labelled or self.samples).counts_among(unreadable)

    def shared_bytes(self, count: int) -> int:
        return ring_bytes(count * self.augment.splits, self.preprocessing.shape)

    def __getstate__(self) -> dict[str, Any]:
        # The block is a view of the whole cache, which pickling would copy to every worker.
        return {name: value for name, value in vars(self).items() if name != "_block"}

    @functools.cached_property
    def _block(self) -> Block | None:
        """All images as one array, if they are cached so and are small enough to be cropped by batch."""
        fills_a_square = self.preprocessing.size.is_square and self.crop_mode != "border"
        block = self.cache.as_block() if self.cache and fills_a_square and self.preprocessing.shape[2] == 3 else None
        if block is None or max(block.images.shape[1:3]) > SMALL_SIDE:
            return None
        return block

    @property
    def jitters_in_workers(self) -> bool:
        """On a CPU, OpenCV on bytes beats torch on floats, unless that would mean a loop over tiny images."""
        return jitters(self.augment) and not self.on_gpu and self._block is None

    def size_at(self, epoch: int) -> Size:
        """Progressive resizing grows the long side in steps of 8 pixels, over the first three quarters of the run."""
        start = self.augment.progressive_size
        final = self.preprocessing.size
        ramp_epochs = int(self.epochs * self.epoch_repeats) * 3 // 4
        if start is None or epoch >= ramp_epochs:
            return final
        growth = int((max(final) - start) * epoch / ramp_epochs)
        return final.with_long_side(min(start + growth // 8 * 8, max(final)))

    def _boxes(self, widths: np.ndarray, heights: np.ndarray, draws: np.ndarray) -> np.ndarray:
        scale = self.augment.scale
        keeps_ends = self.crop_mode != "center"
        aspect = self.preprocessing.size.width / self.preprocessing.size.height
        if scale is None:
            return resize.central_boxes(widths, heights, self.preprocessing.crop_pct, None if keeps_ends else aspect)
        if keeps_ends:
            return resize.draw_trimmed_boxes(widths, heights, draws, scale=scale, ratio=self.augment.ratio)
        least, most = self.augment.ratio
        return resize.random_boxes(widths, heights, draws, scale=scale, ratio=(least * aspect, most * aspect))

    def _crop_into(self, out: np.ndarray, picture: Picture, box: list[int], *, interpolation: str) -> None:
        if self.crop_mode == "border":
            out = resize.inside_border(out, box, self.preprocessing.border_colour)
        resize.crop_into(out, picture, box, interpolation)

    def _crop_draws(self, epoch: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, the name of its resizing filter and the draws for its box."""
        draws = uniform(self.seed, epoch, Stream.CROP, positions=positions, count=1 + resize.DRAWS_PER_BOX)
        if self.augment.train_interpolation == "random":
            filters = np.where(draws[:, 0] < 0.5, "bilinear", "bicubic")
        else:
            filters = np.full(len(draws), self.augment.train_interpolation)
        return filters, draws[:, 1:]

    def _with_replacement(self, load: Callable[[int], Any], index: int, *, epoch: int, position: int) -> Any:
        return with_replacement(load, index, position=position, size=len(self), seed=self.seed, epoch=epoch)

    def _open(self, index: int, faults: list[Fault]) -> Picture:
        try:
            return read_picture((self.cache or self.samples).read, index, intensity=self.preprocessing.intensity)
        except Unreadable as fault:
            faults.append((self.samples.name(index), str(fault)))
            raise

    def _crop_each(self, out: np.ndarray, indices: np.ndarray, epoch: int, positions: np.ndarray) -> list[Fault]:
        """Fills `out`, and changes `indices` where an image had to be replaced. A slot is a place in the batch."""
        faults: list[Fault] = []
        filters, box_draws = self._crop_draws(epoch, positions)
        filter_names = filters.tolist()

        def boxes_for(pictures: Sequence[Picture | None], slots: Sequence[int]) -> list[list[int]]:
            # An unreadable image keeps its row, with a size that only has to be valid.
            sizes = [(picture.width, picture.height) if picture else (1, 1) for picture in pictures]
            widths, heights = np.array(sizes).T
            return self._boxes(widths, heights, box_draws[slots]).tolist()

        def crop(slot: int, index: int, picture: Picture | None = None, box: list[int] | None = None) -> int:
            """Returns `index`. A picture comes with its box; without one, both are made here."""
            if picture is None or box is None:
                picture = self._open(index, faults)
                box = boxes_for([picture], [slot])[0]
            try:
                self._crop_into(out[slot], picture, box, interpolation=filter_names[slot])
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
                    crop(slot, indices[slot], picture=picture, box=box)
                except Unreadable:
                    load = functools.partial(crop, slot)
                    indices[slot] = self._with_replacement(load, indices[slot], epoch=epoch, position=positions[slot])

        threads = decoding_threads()
        for _ in parallel_map(fill, _slot_groups(len(out), threads), threads):
            pass  # the map is lazy, and `fill` writes its results to `out`
        return faults

    def _crop_block(self, out: np.ndarray, indices: np.ndarray, epoch: int, positions: np.ndarray) -> list[Fault]:
        """As `_crop_each`, for the whole batch at once."""
        block = self._block
        assert block is not None
        faults: list[Fault] = []

        def readable(index: int) -> int:
            self._open(index, faults)
            return index

        for slot in np.flatnonzero(block.rows[indices] < 0):
            indices[slot] = self._with_replacement(readable, indices[slot], epoch=epoch, position=positions[slot])
        images = block.images[block.rows[indices]]
        height, width = images.shape[1:3]
        count, size = out.shape[:2]
        filters, box_draws = self._crop_draws(epoch, positions)
        boxes = self._boxes(np.full(count, width), np.full(count, height), box_draws)
        if height == width == size and (boxes[:, 2:] == size).all():  # nothing to crop or to resize
            out[:] = images
            return faults
        names = set(filters.tolist())
        for name in names:
            chosen = filters == name if len(names) > 1 else slice(None)  # unlike a mask, a slice copies nothing
            resizer = _batch_resizer(max(height, width), size, name)
            out[chosen] = resizer(images[chosen], boxes[chosen])
        return faults

    def _shift_and_flip(self, images: np.ndarray, indices: np.ndarray, *, epoch: int, positions: np.ndarray) -> None:
        """In place."""
        augment = self.augment
        draws = uniform(self.seed, epoch, Stream.FLIP, positions=positions, count=4)  # mirror, upend, shift x and y
        height = images.shape[1]
        if pad := round((augment.pad or 0) * height / self.preprocessing.size.height):  # less while images are smaller
            images[:] = _pad_and_crop(images, pad, mode=augment.pad_mode, draws=draws[:, 2:])
        if augment.alternate_flip:
            mirrored_in_first_epoch = uniform(self.seed, 0, Stream.FLIP, positions=indices)[:, 0] < 0.5
            mirrored = mirrored_in_first_epoch ^ bool(epoch % 2)
        else:
            mirrored = draws[:, 0] < augment.hflip
        _flip(images, mirrored, upended=draws[:, 1] < augment.vflip)

    def _recolour(self, images: np.ndarray, *, epoch: int, positions: np.ndarray) -> None:
        """In place: all that the clean one of --aug-splits is spared."""
        augment = self.augment
        if augment.aa:
            mean = self.preprocessing.mean
            policy = _policy(augment.aa, min(images.shape[1:3]), mean=mean, interpolation=augment.train_interpolation)
            apply_policy(policy, images, seeds(self.seed, epoch, Stream.POLICY, positions=positions))
        if self.jitters_in_workers:
            factors = jitter_factors(augment, self.seed, epoch, positions=positions)
            for image, own_factors in zip(images, factors.tolist(), strict=True):
                jitter_image(image, own_factors)
        grey_and_blur(images, augment, seed=self.seed, epoch=epoch, positions=positions)

    def _augment(self, indices: np.ndarray, epoch: int, positions: np.ndarray) -> tuple[torch.Tensor, list[Fault]]:
        """Changes `indices` where an image had to be replaced. Any splits follow one another in the batch."""
        splits = self.augment.splits
        batch = empty_batch(splits * len(positions), (*self.size_at(epoch), self.preprocessing.shape[2]))
        images, *copies = batch.numpy().reshape(splits, len(positions), *batch.shape[1:])
        if self._block is None:
            faults = self._crop_each(images, indices, epoch=epoch, positions=positions)
        else:
            faults = self._crop_block(images, indices, epoch=epoch, positions=positions)
        self._shift_and_flip(images, indices, epoch=epoch, positions=positions)
        if not copies:
            self._recolour(images, epoch=epoch, positions=positions)
        for split, copy in enumerate(copies, start=1):
            copy[:] = images
            self._recolour(copy, epoch=epoch, positions=split_positions(positions, split))
        return batch, faults

    def load(self, epoch: int, positions: np.ndarray) -> Batch:
        if self.order:
            self.order.prepare(self.seed, epoch, place=int(positions[-1]) // self.augment.aug_repeats)
        return self.batch_at(epoch, positions)

    def batch_at(self, epoch: int, positions: np.ndarray) -> Batch:
        """By itself, as for a picture: no shard is copied for the batches after it."""
        repeats = self.augment.aug_repeats
        indices = samples_at(positions, len(self), seed=self.seed, epoch=epoch, repeats=repeats, order=self.order)
        if self.cache is None:
            self.samples.read_ahead(indices)
        images, faults = self._augment(indices, epoch, positions)
        labels = label_tensor(self.samples.labels[indices])
        return {"images": images, "labels": labels, "epoch": epoch, "positions": positions, "faults": faults}


@dataclass(kw_only=True)
class PipelineImages(TrainImages):
    """Training images that pass through a caller's transform, in place of our augmentation."""

    pipeline: Pipeline

    def shared_bytes(self, count: int) -> int:
        return ring_bytes(count, self.preprocessing.shape, self.pipeline.dtype)

    def _pixels(self, index: int, faults: list[Fault]) -> tuple[int, np.ndarray]:
        picture = self._open(index, faults)
        try:
            if self.pipeline.size:
                return index, picture.pixels()
            # A pipeline that does not set the size itself is given validation's crop.
            return index, self.preprocessing.crop(picture)
        except Unreadable as fault:
            faults.append((self.samples.name(index), str(fault)))
            raise

    def _augment(self, indices: np.ndarray, epoch: int, positions: np.ndarray) -> tuple[torch.Tensor, list[Fault]]:
        faults: list[Fault] = []
        load = functools.partial(self._pixels, faults=faults)

        def readable(slot: int) -> tuple[int, np.ndarray]:
            return self._with_replacement(load, int(indices[slot]), epoch=epoch, position=int(positions[slot]))

        # All are read before any is transformed: a Dataset that draws random numbers would disturb the seeded draws.
        found = list(parallel_map(readable, range(len(indices)), decoding_threads(), chunk=2))
        indices[:] = [index for index, _ in found]
        batch = empty_batch(len(indices), self.preprocessing.shape, self.pipeline.dtype)
        own_seeds = seeds(self.seed, epoch, Stream.POLICY, positions=positions)
        for out, (_, pixels), seed in zip(batch.numpy(), found, own_seeds, strict=True):
            self.pipeline.apply_into(out, pixels, seed)
        return batch, faults


@dataclass
class EvalImages:
    """Unaugmented images. An unreadable one is left out and reported: nothing stands in for it."""

    samples: Samples
    preprocessing: Preprocessing
    cache: ImageCache | None = None  # of finished crops
    exif: bool = True
    shrunk: ImageCache | None = None  # training's, which is quicker to read than the files

    def __len__(self) -> int:
        return len(self.samples)

    def lost_by_class(self, unreadable: Collection[str]) -> dict[str, tuple[int, int]]:
        return self.samples.counts_among(unreadable)

    def shared_bytes(self, count: int) -> int:
        return ring_bytes(count, self.preprocessing.shape)

    def _pixels(self, index: int, remarks: dict[int, int]) -> bytes | np.ndarray | Fault:
        try:
            if self.cache:
                return self.cache.read(index)
            read = (self.shrunk or self.samples).read
            picture = read_picture(read, index, self.exif, intensity=self.preprocessing.intensity)
            remarks[index] = picture.remarks
            return self.preprocessing.crop(picture)
        except Unreadable as fault:
            return (self.samples.name(index), str(fault))

    def load(self, indices: np.ndarray) -> Batch:
        threads = 1 if self.cache else decoding_threads()  # the cache holds finished crops
        if self.cache is None and self.shrunk is None:
            self.samples.read_ahead(indices)
        remarks: dict[int, int] = {}
        read = functools.partial(self._pixels, remarks=remarks)
        results = list(parallel_map(read, indices.tolist(), threads, chunk=2))
        readable = np.array([isinstance(result, np.ndarray) for result in results])
        images = empty_batch(int(readable.sum()), self.preprocessing.shape)
        if readable.any():
            np.stack([result for result in results if isinstance(result, np.ndarray)], out=images.numpy())
        return {
            "images": images,
            "labels": label_tensor(self.samples.labels[indices[readable]]),
            "indices": indices[readable],
            "remarks": np.array([remarks.get(index, 0) for index in indices[readable].tolist()], np.uint8),
            "faults": [result for result in results if isinstance(result, tuple)],
        }
