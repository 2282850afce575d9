"""What a user asks of a training run. `None` leaves a setting open: it is derived, printed and stored in config.yaml.

`fields.py` explains the marks in the types. After a change here, run `python docs/generate_flags.py`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from lockstep.config.fields import (
    AMOUNT,
    ANY_FP32,
    BELOW_ONE,
    CLASS_COUNTS,
    CROP_SHARES,
    DIVISOR,
    EPOCHS,
    MARGINS,
    MULTIPLIER,
    NOT_NEGATIVE,
    ONE_OR_MORE,
    POSITIVE,
    REPEATS,
    SEEDS,
    SHARE,
    SIDES,
    THREAD_COUNTS,
    WORKER_COUNTS,
    ZERO_TO_ONE,
    Follows,
    Mark,
    OnResume,
    Range,
    ReplacedBy,
    YieldsTo,
)

CropMode = Literal["center", "squash", "border"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
Schedule = Literal[
    "cosine",
    "constant",
    "linear",
    "poly",
    "step",
    "multistep",
    "exponential",
    "onecycle",
    "cyclic",
    "tanh",
    "wsd",
    "plateau",
]

MOST_BANDS = 1024
DEFAULT_TASK = "classification"
# The splits that --train-split and --val-split default to, in order.
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test")
BACKBONE = "backbone"  # for --freeze: all but the head
RESTARTING_SCHEDULES = ("cosine", "tanh", "poly", "linear")
WSD_DECAY_SHARE = 0.2
USUAL_SMOOTHING = 0.1

Precision = Literal["no", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run"""

    config: Annotated[str | None, Mark.LAUNCH_PATH, OnResume.THIS_LAUNCH] = None
    """A recipe: a name in recipes/, or a YAML file with these flags as keys. Flags beat the recipe."""
    task: str | None = None
    """classification, multilabel, regression or grounding. Default: classification, if the labels look like it."""
    output: Annotated[str | None, Mark.LAUNCH_PATH, OnResume.THIS_LAUNCH] = None
    """The run folder. Default: runs/TIME-MODEL."""
    resume: Annotated[str | None, Mark.LAUNCH_PATH, OnResume.THIS_LAUNCH] = None
    """'auto' continues the run in --output, or starts it. Or a checkpoint's path."""
    seed: Annotated[int, SEEDS] = 42
    """Decides the initial weights, the order of samples, augmentation and dropout."""
    epochs: Annotated[int | None, EPOCHS, OnResume.FREE] = None
    """Default: 10 when fine-tuning, 20 on the digits, else 100. With --head-fit, 0 trains nothing more."""
    epoch_repeats: Annotated[float, Range(0, 1_000_000)] = 0.0
    """Go through the data this many times in an epoch, in a new order each time. 0 is once."""
    batch_size: Annotated[int | None, ONE_OR_MORE] = None
    """Samples per update, over all processes and accumulation steps. Default: from the data, model and GPU."""
    grad_accum_steps: Annotated[int | Literal["auto"], ONE_OR_MORE, OnResume.FREE] = 1
    """Splits each batch into this many passes, to save memory. 'auto' takes the fewest that should fit."""
    val_batch_size: Annotated[int | None, ONE_OR_MORE, OnResume.HARDWARE] = None
    """Validation images per pass on each process."""
    val_interval: Annotated[int, ONE_OR_MORE, OnResume.FREE] = 1
    """Validate every N epochs, and after the last."""
    eval_metric: Annotated[str | None, Follows("task")] = None
    """The validation score that best/, --early-stop and --keep-policy best follow. Default: by the labels."""
    early_stop: Annotated[int, NOT_NEGATIVE, OnResume.FREE] = 0
    """Stop after this many validations with no better score, nor a lower loss within its noise. 0 never stops."""
    max_time: Annotated[str | None, OnResume.THIS_LAUNCH] = None
    """Save and exit with code 75 before this much time has passed: seconds, 90m, 4h or HH:MM:SS."""
    recipe_epochs: Annotated[int | None, EPOCHS, Mark.NO_FLAG] = None
    """In an update of an earlier run: the epochs of that run's recipe, of which an update takes a part."""
    dry_run: Annotated[bool, OnResume.THIS_LAUNCH] = False
    """Read the data, print the settings, try an update and a validation batch, and estimate the run. Write no run."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Classifier"""

    model: Annotated[str, Mark.NAME_OR_PATH, OnResume.MOVABLE] = "efficientnet_b0"
    """A name from `lockstep models`, USER/NAME on the Hub, a model or transformers folder, or a TF-NAS file."""
    pretrained: bool = False
    """Start from the model's published weights."""
    initial_checkpoint: Annotated[str | None, Mark.PATH, OnResume.MOVABLE] = None
    """Start from a weights file, or a run or model folder. A run also gives its model, preprocessing and recipe."""
    head_fit: bool | None = None
    """First fit the head to frozen features. Default: in some fine-tunes of a new head, unless you give --lr."""
    head_depths: Annotated[int | None, Range(1, 64)] = None
    """The depths whose features a probe's head takes. Default: 4 where the model has them. With 1, it loads in timm."""
    model_kwargs: Annotated[tuple[str, ...], ReplacedBy("model")] = ()
    """Extra arguments of the model, as KEY=LITERAL."""
    num_classes: Annotated[int | None, CLASS_COUNTS, Follows("data")] = None
    """Default: the classes in the data."""
    in_chans: Annotated[int, Range(1, MOST_BANDS), YieldsTo(("input_size",))] = 3
    """1 for greyscale input, or 3. Images of many bands set it themselves."""
    drop: Annotated[float | None, BELOW_ONE, ReplacedBy("model")] = None
    """Dropout before the classifier. Default: the model's."""
    drop_path: Annotated[float | None, BELOW_ONE, ReplacedBy("model")] = None
    """Stochastic depth, also called drop-connect. Default: the model's."""
    drop_block: Annotated[float | None, BELOW_ONE, ReplacedBy("model")] = None
    """DropBlock's rate, for the timm models that have it, such as ResNets."""
    gp: Annotated[str | None, ReplacedBy("model")] = None
    """A timm model's global pooling, such as avg, max, avgmax or token. Default: the model's."""
    bn_momentum: Annotated[float | None, ZERO_TO_ONE] = None
    """How far a batch moves BatchNorm's statistics. Default: the model's."""
    bn_eps: Annotated[float | None, DIVISOR, ReplacedBy("model")] = None
    """BatchNorm's epsilon, for timm's EfficientNets and their kin. Default: the model's."""
    split_bn: Annotated[bool, ReplacedBy("model")] = False
    """Give each of --aug-splits its own BatchNorm. The saved model has the clean split's."""
    head_init_scale: Annotated[float | None, MULTIPLIER, ReplacedBy("model")] = None
    """Multiply the head's initial weights and bias by this. Default: 1; less when a small set is fine-tuned."""
    head_init_bias: Annotated[float | None, ANY_FP32, ReplacedBy("model")] = None
    """The head's initial bias."""
    grad_checkpointing: Annotated[bool, OnResume.FREE] = False
    """Recompute a timm model's activations in the backward pass, to save memory."""
    img_size: Annotated[int | None, SIDES, YieldsTo(("input_size",))] = None
    """Input side in pixels. Default: the model's; from scratch, no larger than the images need."""
    input_size: Annotated[tuple[int, int, int] | None, SIDES, YieldsTo(("img_size",))] = None
    """Channels, height and width, in place of --in-chans and --img-size."""
    mean: Annotated[tuple[float, ...] | None, ZERO_TO_ONE] = None
    """Channel means, from 0 to 1. Default: the model's."""
    std: Annotated[tuple[float, ...] | None, DIVISOR] = None
    """Channel deviations. Default: the model's."""
    crop_pct: Annotated[float | None, CROP_SHARES, YieldsTo(("crop_mode",))] = None
    """The share of the short side that validation keeps. Default: the model's; 1 for small images, squash or border."""
    crop_mode: CropMode | None = None
    """Fit an image to the input by cutting off its ends, stretching it, or adding a border. Default: by the images."""
    interpolation: Interpolation | None = None
    """Validation's resize filter. Default: the model's."""
    intensity_range: Annotated[tuple[float, ...] | None, ANY_FP32, Mark.BOUNDS] = None
    """The values that become black and white in images of over 8 bits, or a pair a band. Default: from the images."""
    tta: bool = False
    """Score with the mean logits of each image and its mirror image."""


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    """Data source"""

    data: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """Class folders, a table, Parquet, Arrow, .npz, IDX, shards, hf:NAME, torchvision:NAME, a URL or 'digits'."""
    image_root: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """The folder that the images of a list, table or annotation file lie under. Default: the file's folder."""
    image_column: str | None = None
    """The column with the images or their paths. Default: detected."""
    label_column: Annotated[str | None, Mark.ROW] = None
    """The column or columns with the labels, by header or by position from 1; or 'one-hot'. Default: detected."""
    label_separator: Annotated[str | None, Mark.FREE_TEXT] = None
    """What stands between the labels in one cell, such as ';' or 'space'; or 'none'. Default: detected."""
    label_pattern: str | None = None
    """A regular expression whose group is the label in each file's name, such as '^([a-z]+)_' for cat_1.jpg."""
    label_values: Annotated[str | None, Mark.ROW] = None
    """What cells mean, as in 'unknown=-1,unsure absent=blank present=seen'."""
    group_column: str | None = None
    """The column whose rows stay on one side of holdouts and folds. Default: detected. 'none' joins no images."""
    fold_column: str | None = None
    """The column that assigns rows to folds, in place of --folds."""
    split_column: str | None = None
    """The column that assigns rows to splits, or 'none'. Default: detected."""
    split_table: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """A second table with each image's split, which shares a name or an id with --data."""
    exclude: Annotated[str | None, Mark.ROW] = None
    """Leave out the files and folders that match any of these globs, such as masks or '*_mask*'."""
    corrections: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """The file that the page of `check --labels --html` saves. It relabels or drops images as they are read."""
    class_depth: Annotated[tuple[int, ...], Range(1, 16)] = ()
    """The depth of the folders that name the classes. Default: 1. With several, their names are joined."""
    first_label: Annotated[int | None, ZERO_TO_ONE] = None
    """Read numbers as places among the classes, counted from this. Labels that have no 0 may need it."""
    literal_labels: bool = False
    """Take each label as a class as it is written, even if it looks like a missing value, a number or another label."""
    bands: Annotated[tuple[int, ...], Range(1, MOST_BANDS)] = ()
    """The bands or pages to use, counted from 1, such as 4 3 2. Default: all, or those of the model."""
    layout: Literal["classes", "splits", "table", "arrow", "shards"] | None = None
    """For a source with two readings: class folders, split folders, a table of labels, Parquet or Arrow, or shards."""
    max_unreadable: Annotated[float, ZERO_TO_ONE, OnResume.FREE] = 0.1
    """The share of the scored images that may be unreadable. 1 also accepts a class with no readable image."""
    cache_dir: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """For caches, downloads and staged data. Default: $LOCKSTEP_CACHE, or ~/.cache/lockstep."""
    shard_cache_gb: Annotated[float, AMOUNT, OnResume.FREE] = 32.0
    """Disk budget for copies of remote shards. A larger set is streamed."""
    endpoint_url: Annotated[str | None, OnResume.LOCATION] = None
    """The address of an S3-compatible store, such as MinIO or Huawei OBS."""

    @property
    def keeps_every_column(self) -> bool:
        """Of a table. Otherwise only those are read that decide labels, splits and groups."""
        return self.split_table is not None

    @property
    def uses_caches(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """Splits and classes"""

    val_data: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """A separate source to validate on."""
    train_list: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """A file of 'path label' rows, in place of --data; or of names alone, which choose among its images."""
    train_root: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """The folder that the paths in --train-list start from."""
    val_list: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """A file of 'path label' rows, in place of --val-data; or of names alone, which choose among those of --data."""
    val_root: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """The folder that the paths in --val-list start from."""
    train_split: str | None = None
    """The split to train on. Default: train."""
    val_split: str | None = None
    """The split to validate on. Default: the first of val, valid, validation and test."""
    val_fraction: Annotated[
        float | None,
        BELOW_ONE,
        Follows("data"),
        YieldsTo(("val_data", "val_list", "val_split", "folds", "fold_column")),
    ] = None
    """Hold out this share of each class for validation. Default: 0.1 if there is no split. 0 trains on all."""
    refit: bool = False
    """Score a run on the holdout, in holdout/ of --output, and then train again on every image."""
    holdout: Annotated[Literal["groups", "hash", "shuffle"] | None, Mark.NO_FLAG] = None
    """How a stored run cut its holdout, so that its config.yaml repeats it. Without it, a run cuts by groups."""
    holdout_parts: Annotated[str | None, Mark.NO_FLAG, Mark.FREE_TEXT] = None
    """Each image's side or fold, as a run cut them. It holds only for the same images and flags."""
    holdout_seed: Annotated[int | None, SEEDS] = None
    """Decides which images those are. Default: that of --initial-checkpoint's run, else --seed."""
    class_map: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """A file with one class name a line in index order, or with an id and a name a line."""
    max_samples: Annotated[int | None, ONE_OR_MORE] = None
    """Use at most this many images of each split, spread over the classes."""


@dataclass(frozen=True, kw_only=True)
class FoldSettings:
    """Cross-validation"""

    folds: Annotated[int | None, Range(2, 1000)] = None
    """Cut the training images into this many folds, and train a run for each, in fold-0/ and so on of --output."""
    fold: Annotated[int | None, Range(0, 1_000_000)] = None
    """Train only this fold, as one job of an array. The last job to finish writes the out-of-fold results."""


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """Sampling"""

    sampler: Literal["shuffle", "balanced"] = "shuffle"
    """Draw each image once an epoch, or each class equally often."""
    shard_block: Annotated[int | None, EPOCHS] = None
    """Shuffle within blocks of this many shards, or with 0 over all. Default: 0, or as --shard-cache-gb allows."""


@dataclass(frozen=True, kw_only=True)
class AugmentSettings:
    """Augmentation"""

    aug: Annotated[bool, ReplacedBy("transform")] = True
    """--no-aug trains on centre crops, whatever the flags for crops, flips, colours, policies and erasing say."""
    crop: Annotated[Literal["resized", "pad", "center"] | None, ReplacedBy("transform")] = None
    """Random resized crop, pad and crop, or none. Default: pad for images up to 64 px, else resized."""
    scale: Annotated[tuple[float, float] | None, SHARE, Mark.BOUNDS, Follows("crop"), ReplacedBy("transform")] = None
    """Range of a resized crop's share of the area. Default: 0.08 1 for large images and 100+ epochs, else 0.35 1."""
    ratio: Annotated[tuple[float, float], DIVISOR, Mark.BOUNDS, ReplacedBy("transform")] = (0.75, 4 / 3)
    """Range of a resized crop's aspect ratio."""
    pad: Annotated[int | None, MARGINS, Follows("crop"), ReplacedBy("transform")] = None
    """Largest shift of pad and crop, in pixels. Default: an eighth of the size; a sixteenth up to 20 epochs."""
    pad_mode: Annotated[Literal["zeros", "reflect"], ReplacedBy("transform")] = "zeros"
    """What fills the padding."""
    hflip: Annotated[float | None, ZERO_TO_ONE, ReplacedBy("transform")] = None
    """Chance of a left-right flip. Default: 0.5; 0 where a mirror changes the training images' labels."""
    vflip: Annotated[float, ZERO_TO_ONE, ReplacedBy("transform")] = 0.0
    """Chance of an upside-down flip."""
    alternate_flip: Annotated[bool, ReplacedBy("transform")] = False
    """Flip each image left-right in every other epoch, in place of at random."""
    train_interpolation: Annotated[
        Literal["bilinear", "bicubic", "nearest", "lanczos", "random"] | None, ReplacedBy("transform")
    ] = None
    """Training's resize filter. Default: bilinear; validation's for small images."""
    color_jitter: Annotated[tuple[float, ...], MULTIPLIER, ReplacedBy("transform")] = ()
    """Brightness, contrast and saturation jitter: one number for all, or three."""
    hue: Annotated[float, Range(0, 0.5), ReplacedBy("transform")] = 0.0
    """Hue jitter, up to 0.5."""
    color_jitter_prob: Annotated[float, ZERO_TO_ONE, ReplacedBy("transform")] = 1.0
    """Chance that an image gets those jitters."""
    grayscale_prob: Annotated[float, ZERO_TO_ONE, ReplacedBy("transform")] = 0.0
    """Chance that an image is turned grey."""
    gaussian_blur_prob: Annotated[float, ZERO_TO_ONE, ReplacedBy("transform")] = 0.0
    """Chance of a blur, with a deviation of 0.1 to 2 px."""
    aa: Annotated[str | None, ReplacedBy("transform")] = None
    """A policy: timm's rand-m9-mstd0.5, augmix-m5-w3, original, originalr, v0, v0r or 3a; or trivial."""
    reprob: Annotated[float, ZERO_TO_ONE, ReplacedBy("transform")] = 0.0
    """Chance of random erasing."""
    remode: Annotated[Literal["pixel", "rand", "const"], ReplacedBy("transform")] = "pixel"
    """Erase with noise, one random colour, or --re-value."""
    recount: Annotated[int, Range(1, 100_000), ReplacedBy("transform")] = 1
    """Most erased regions in one image."""
    re_scale: Annotated[tuple[float, float], SHARE, Mark.BOUNDS, ReplacedBy("transform")] = (0.02, 1 / 3)
    """Range of the erased share of the area."""
    re_ratio: Annotated[tuple[float, float], DIVISOR, Mark.BOUNDS, ReplacedBy("transform")] = (0.3, 1 / 0.3)
    """Range of an erased region's aspect ratio."""
    re_value: Annotated[float, ANY_FP32, ReplacedBy("transform")] = 0.0
    """The value, after normalizing, of --remode const."""
    re_noise: Literal["image", "table"] | None = None
    """Draw erasing's noise for each image, or take it from one table. Default: table on a GPU, else image."""
    aug_splits: Annotated[int, Range(0, 64), ReplacedBy("transform")] = 0
    """Pass this many versions of each crop through the network: a clean one, and others with policies and colours."""
    resplit: Annotated[bool, ReplacedBy("transform")] = False
    """Erase nothing in the clean one of --aug-splits."""
    cutout: Annotated[int, MARGINS, ReplacedBy("transform")] = 0
    """Side of a square that is set to zero after normalizing."""
    dual_cutout: Annotated[float | None, MULTIPLIER, ReplacedBy("transform")] = None
    """Train on two cutouts of each image; the value weighs the squared difference of their logits."""
    mixup: Annotated[float, MULTIPLIER] = 0.0
    """Mixup's alpha."""
    cutmix: Annotated[float, MULTIPLIER] = 0.0
    """CutMix's alpha."""
    cutmix_minmax: Annotated[tuple[float, float] | None, ZERO_TO_ONE, Mark.BOUNDS] = None
    """Turn CutMix on, with each side of its box drawn from this range of shares, in place of by alpha."""
    ricap: Annotated[float, MULTIPLIER] = 0.0
    """RICAP's beta."""
    mixup_prob: Annotated[float, ZERO_TO_ONE] = 1.0
    """Chance that a group of four samples is mixed."""
    mixup_switch_prob: Annotated[float, ZERO_TO_ONE] = 0.5
    """Chance of CutMix, where mixup is on too."""
    mixup_off_epoch: Annotated[int, NOT_NEGATIVE] = 0
    """Stop mixing after this many epochs. 0 never stops."""
    aug_repeats: Annotated[int, REPEATS] = 1
    """Draw each chosen image this many times, augmented anew."""
    progressive_size: Annotated[int | None, SIDES, ReplacedBy("transform")] = None
    """Start at this size and reach --img-size after three quarters of the epochs."""
    transform: Annotated[str | None, Mark.NO_FLAG] = None
    """The name of the pipeline that was given to `fit`."""

    @property
    def cuts(self) -> bool:
        return bool(self.cutmix or self.cutmix_minmax)

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cuts or self.ricap)

    @property
    def splits(self) -> int:
        return max(self.aug_splits, 1)

    @property
    def views(self) -> int:
        """How many times each image passes through the network."""
        return self.splits if self.dual_cutout is None else 2


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """Loss"""

    loss: Annotated[str | None, Follows("task")] = None
    """ce, or balanced, the default if a class is rare. For multilabel, bce or asl. For regression, l2, l1 or huber."""
    smoothing: Annotated[float | None, BELOW_ONE, ReplacedBy("loss")] = None
    """Label smoothing. Default: 0.1; 0 in a short run from a fitted head, and for multilabel, where it aims at 0.5."""
    bce_loss: Annotated[bool, ReplacedBy("loss")] = False
    """Binary cross-entropy in place of cross-entropy."""
    bce_sum: Annotated[bool, ReplacedBy("loss")] = True
    """Sum binary cross-entropy over the classes. --no-bce-sum takes the mean, as timm does by default."""
    bce_target_thresh: Annotated[float | None, BELOW_ONE, ReplacedBy("loss")] = None
    """For binary cross-entropy, turn smoothed or mixed targets above this into 1, and the others into 0."""
    jsd_loss: Annotated[bool, ReplacedBy("loss")] = False
    """Cross-entropy on the clean one of --aug-splits, and the Jensen-Shannon divergence between all of them."""
    class_weights: Annotated[tuple[str, ...], ReplacedBy("loss")] = ()
    """'balanced', or one weight a class in index order."""
    bce_pos_weight: Annotated[tuple[str, ...], ReplacedBy("loss")] = ()
    """For multilabel, the weight of the positives: 'balanced', one number, or one a label in index order."""
    asl_gamma_pos: Annotated[float, Range(0, 100), ReplacedBy("loss")] = 1.0
    """How strongly --loss asl plays down easy positives."""
    asl_gamma_neg: Annotated[float, Range(0, 100), ReplacedBy("loss")] = 4.0
    """How strongly --loss asl plays down easy negatives."""
    asl_clip: Annotated[float, BELOW_ONE, ReplacedBy("loss")] = 0.05
    """The probability below which --loss asl ignores a negative."""
    huber_delta: Annotated[float | None, DIVISOR, ReplacedBy("loss")] = None
    """The error, in the targets' units, at which --loss huber turns linear. Default: each target's deviation."""
    aux_factor: Annotated[float, MULTIPLIER] = 0.0
    """Build the model's auxiliary heads, and add their losses with this weight."""


@dataclass(frozen=True, kw_only=True)
class DistillationSettings:
    """Distillation"""

    kd_model_name: Annotated[tuple[str, ...], Mark.PATH, OnResume.LOCATION] = ()
    """The teacher: a run, model or folds folder, several to average, or a pretrained model's name."""
    kd_temperature: Annotated[float, Range(0.01, 100)] = 4.0
    """Divides the logits of teacher and student before they are compared."""
    distill_loss_weight: Annotated[float | None, MULTIPLIER] = None
    """The weight of the teacher's loss. Default: 1, or what --task-loss-weight leaves of 1."""
    task_loss_weight: Annotated[float | None, MULTIPLIER] = None
    """The weight of the labels' loss beside a teacher. Default: 1."""
    unlabelled: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """More images to learn from. A teacher answers for them, or else the labels spread to them in the head fit."""
    keeps_scored_unlabelled: Annotated[bool, Mark.NO_FLAG] = False
    """Whether a stored run trains on the copies of validation images among those."""

    @property
    def teaches_unlabelled(self) -> bool:
        return bool(self.unlabelled and self.kd_model_name)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimizer"""

    opt: str = "adamw"
    """A timm optimizer. 'sgd' is Nesterov, 'momentum' is plain."""
    lr: Annotated[float | None, MULTIPLIER, OnResume.FREE, YieldsTo(("lr_base",))] = None
    """Peak learning rate. Default: from --lr-base, or else from the optimizer, model and batch size."""
    lr_base: Annotated[float | None, MULTIPLIER] = None
    """The peak rate for a batch of --lr-base-size, which is scaled to --batch-size."""
    lr_base_size: Annotated[int, REPEATS] = 256
    """The batch size that --lr-base is for."""
    lr_base_scale: Literal["linear", "sqrt"] | None = None
    """How --lr-base follows the batch size. Default: sqrt if the optimizer's name has 'ada' or 'lamb', else linear."""
    weight_decay: Annotated[float | None, MULTIPLIER, YieldsTo(("weight_decay_total",))] = None
    """Default: from --weight-decay-total, or else 0.05 where the optimizer decouples it, and 1e-4 where not."""
    weight_decay_total: Annotated[float | None, MULTIPLIER] = None
    """The weight decay times the run's updates. With it, a larger set or a longer run shrinks the weights no more."""
    momentum: Annotated[float, BELOW_ONE] = 0.9
    """For the optimizers that have one."""
    opt_eps: Annotated[float | None, MULTIPLIER] = None
    """Default: the optimizer's."""
    opt_betas: Annotated[tuple[float, ...] | None, BELOW_ONE] = None
    """Default: the optimizer's."""
    opt_kwargs: tuple[str, ...] = ()
    """Extra arguments of the optimizer, as KEY=LITERAL."""
    filter_bias_and_bn: bool = True
    """Exempt biases and norms from weight decay."""
    layer_decay: Annotated[float | None, SHARE] = None
    """Multiply the learning rate by this for each layer below the head. Default: in some fine-tunes, by the depth."""
    layer_decay_no_opt_scale: Annotated[float | None, ZERO_TO_ONE] = None
    """Do not train the layers that --layer-decay leaves less than this share. Default: the lowest, for a small set."""
    freeze: tuple[str, ...] = ()
    """Patterns of parameters that are not trained, such as 'conv1.*' 'layer1.*'; or 'backbone', all but the head."""
    freeze_bn: bool | None = None
    """Keep BatchNorm's statistics as they are. Default: when a small set fine-tunes from a fitted head."""
    head_lr_scale: Annotated[float | None, Range(1e-6, 1e6)] = None
    """Multiply the learning rate of the head by this. Default: 1, but a fine-tune may choose another."""
    clip_grad: Annotated[float | None, POSITIVE, OnResume.FREE] = None
    """The limit for gradients."""
    clip_mode: Annotated[Literal["norm", "value", "agc"], OnResume.FREE] = "norm"
    """It limits their joint norm, each value, or each unit's norm as a share of its weights' (all but the head's)."""
    loss_scale: Annotated[float | None, DIVISOR, OnResume.FREE] = None
    """A static loss scale for fp16. Default: dynamic."""
    model_ema: bool = False
    """Keep and score an average of the weights too."""
    model_ema_decay: Annotated[float, BELOW_ONE] = 0.9998
    """The average's decay per update."""
    model_ema_warmup: bool = True
    """Limit the decay at update t to (t + 1) / (t + 10)."""

    def compute_given_lr(self, batch_size: int) -> float | None:
        """The peak rate, if the user chose it in either way."""
        if self.lr is not None or self.lr_base is None:
            return self.lr
        is_adaptive = "ada" in self.opt.lower() or "lamb" in self.opt.lower()
        takes_root = self.lr_base_scale == "sqrt" if self.lr_base_scale else is_adaptive
        ratio = batch_size / self.lr_base_size
        return self.lr_base * (ratio**0.5 if takes_root else ratio)


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """Learning-rate schedule"""

    sched: Schedule = "cosine"
    """The shape of the schedule."""
    sched_on_updates: bool = True
    """Change the rate at every update, and not only at every epoch."""
    warmup_epochs: Annotated[float | None, AMOUNT] = None
    """Default: a tenth of the run, at most 5 epochs; three tenths for onecycle."""
    warmup_lr: Annotated[float, NOT_NEGATIVE] = 1e-6
    """Where the warm-up starts."""
    warmup_mode: Literal["before", "replace", "prefix", "scale"] = "before"
    """The warm-up precedes the decay, replaces its start (timm), adds to --epochs, or scales the decay (TF-NAS)."""
    min_lr: Annotated[float, MULTIPLIER] = 0.0
    """The floor after the warm-up."""
    decay_epochs: Annotated[float, POSITIVE] = 30.0
    """Epochs per decay of step and exponential; per half cycle of cyclic; of wsd's decay, or its share (0.2)."""
    decay_milestones: Annotated[tuple[float, ...], NOT_NEGATIVE, Follows("sched")] = ()
    """The epochs at which multistep decays."""
    decay_rate: Annotated[float, POSITIVE] = 0.1
    """The factor of step, multistep, exponential and plateau; the power of poly."""
    patience_epochs: Annotated[int, EPOCHS] = 10
    """plateau decays after more than this many validations without a better score."""
    lr_decay_fn: Literal["1-sqrt", "linear", "cosine", "power", "exp"] = "1-sqrt"
    """The shape of wsd's decay."""
    lr_k_decay: Annotated[float, Range(0.01, 10)] = 1.0
    """cosine and poly go by the time to this power."""
    lr_cycle_limit: Annotated[int, Range(1, 1000)] = 1
    """The cycles of cosine, tanh, poly or linear. --epochs is the first, and the others add to it."""
    lr_cycle_mul: Annotated[float, Range(1, 100)] = 1.0
    """Each cycle is this many times as long as the one before."""
    lr_cycle_decay: Annotated[float, SHARE] = 0.5
    """Each cycle peaks at this share of the one before."""
    cooldown_epochs: Annotated[int, EPOCHS, OnResume.FREE] = 0
    """Add this many epochs at --min-lr to cosine, tanh, poly, linear or wsd."""
    lr_noise: Annotated[tuple[float, ...], ZERO_TO_ONE] = ()
    """Shake the rate from this share of --epochs on, or between two shares."""
    lr_noise_pct: Annotated[float, Range(0.01, 1)] = 0.67
    """The most that the noise moves the rate, as a share of it."""
    lr_noise_std: Annotated[float, Range(0, 10)] = 1.0
    """The noise's deviation before that limit."""


@dataclass(frozen=True, kw_only=True)
class HardwareSettings:
    """Speed"""

    mixed_precision: Annotated[Literal["auto", "no", "bf16", "fp16"], OnResume.HARDWARE] = "auto"
    """'auto' takes the launcher's bf16 or fp16, else the fastest safe choice."""
    workers: Annotated[int | None, WORKER_COUNTS, OnResume.HARDWARE] = None
    """Loader processes for each training process. Default: from the cores and the device."""
    threads: Annotated[int | None, THREAD_COUNTS, OnResume.HARDWARE] = None
    """Compute threads for each training process. Default: from the cores."""
    cache: Literal["auto", "off", "raw", "jpeg"] = "auto"
    """Keep training images in a memory-mapped file, decoded or as small JPEGs."""
    cache_size: Annotated[int | None, ONE_OR_MORE, Follows("cache")] = None
    """The short side that cached images are shrunk to. Default: twice --img-size."""
    channels_last: bool = True
    """Keep convolutions in channels-last memory order."""
    fused_kernels: Annotated[bool, OnResume.HARDWARE] = True
    """On a CPU, run BatchNorm, activations, depthwise convolutions and squeeze-and-excite in Lockstep's own kernels."""
    compile: Annotated[bool, OnResume.FREE] = False
    """Run the network through torch.compile, with the launcher's dynamo options, which also turn it on."""
    cuda_graphs: Annotated[bool, OnResume.FREE] = False
    """Replay each forward and backward pass as a CUDA graph, so that a large GPU does not wait for the host."""
    find_unused_parameters: Annotated[bool | None, OnResume.FREE] = None
    """Make DDP search each pass for unused parameters. Default: if the network has some, or is your own code."""
    sync_bn: Annotated[bool, OnResume.FREE] = False
    """Share BatchNorm's batch statistics between GPUs."""
    deterministic: Annotated[bool, OnResume.FREE] = False
    """Use deterministic GPU kernels and no autotuning, for bit-identical weights."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    """Checkpoints"""

    checkpoint_epochs: Annotated[int, ONE_OR_MORE, OnResume.FREE] = 1
    """Save every N epochs, and after the last."""
    checkpoint_steps: Annotated[int, NOT_NEGATIVE, OnResume.FREE] = 0
    """Also save every N updates."""
    keep_checkpoints: Annotated[int | None, NOT_NEGATIVE, OnResume.FREE] = None
    """How many checkpoints to keep. 0 keeps all. Default: two, and the last one alone when the run has finished."""
    keep_policy: Annotated[Literal["latest", "best"], OnResume.FREE] = "latest"
    """Keep the latest ones, or the best-scoring ones and the newest."""
    upload_to: Annotated[str | None, OnResume.THIS_RUN] = None
    """Mirror the run to this URL, such as s3://bucket/run. --resume auto looks there too."""


@dataclass(frozen=True, kw_only=True)
class LoggingSettings:
    """Logging"""

    log_interval: Annotated[int, ONE_OR_MORE, OnResume.FREE] = 50
    """Updates between train records. Each epoch also ends with one."""
    log_with: Annotated[tuple[Literal["wandb", "tensorboard"], ...], OnResume.FREE] = ()
    """Trackers. Nothing leaves the machine unless asked."""
    log_images: Annotated[bool, OnResume.FREE] = False
    """Send grids of training and validation images to the trackers."""
    log_histograms: Annotated[bool, OnResume.FREE] = False
    """Send parameter histograms to the trackers at each validation."""
    wandb_project: Annotated[str, OnResume.FREE] = "lockstep"
    """The W&B project."""
    wandb_entity: Annotated[str | None, OnResume.FREE] = None
    """The W&B user or team."""
    wandb_name: Annotated[str | None, OnResume.FREE] = None
    """The W&B run's name. Default: the run folder's."""
    wandb_group: Annotated[str | None, OnResume.FREE] = None
    """The W&B run's group. Default: for folds and a sweep's trials, the name of their folder."""
    wandb_tags: Annotated[tuple[str, ...], OnResume.FREE] = ()
    """The W&B run's tags."""
    wandb_artifact: Annotated[bool, OnResume.FREE] = False
    """Log best/ as a W&B model artifact."""
    note: Annotated[str | None, Mark.FREE_TEXT, OnResume.FREE] = None
    """Free text, kept with the settings."""
    report: Annotated[bool, OnResume.FREE] = True
    """Write report.html at the end."""


@dataclass(frozen=True, kw_only=True)
class GroundingSettings:
    """Grounding"""

    detector: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """The frozen detector: a YOLOv3 weights file, or a DETR's Hub name or folder."""
    word_vectors: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """Frozen word vectors in GloVe's text format. Default: learn the embeddings."""
    max_tokens: Annotated[int, ONE_OR_MORE] = 15
    """Phrases are cut to this many words."""
    candidates: Annotated[int, Range(2, 1_000_000)] = 17
    """The most confident detections that a phrase chooses from."""
    text_width: Annotated[int, Range(8, 65_536)] = 512
    """Width of the text encoder and of the space that phrases and candidates share."""
    attention_layers: Annotated[int, Range(0, 10_000)] = 3
    """Self-attention layers of the text encoder."""
    mask_same_image: bool = False
    """Leave out negatives that show the phrase's own photo."""
    detector_cache_gb: Annotated[float, AMOUNT, OnResume.FREE] = 64.0
    """Disk budget for the detector's outputs. Photos past it are recomputed."""


@dataclass(frozen=True, kw_only=True)
class CodeSettings:
    """Your own code"""

    model_code: Annotated[str | None, Mark.PATH, OnResume.LOCATION] = None
    """A Python file to import, which registers a timm model or a detector. Never taken from a file."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    RunSettings,
    ModelSettings,
    SourceSettings,
    SplitSettings,
    FoldSettings,
    SamplerSettings,
    AugmentSettings,
    LossSettings,
    DistillationSettings,
    OptimizerSettings,
    ScheduleSettings,
    HardwareSettings,
    CheckpointSettings,
    LoggingSettings,
    GroundingSettings,
    CodeSettings,
):
    """Train an image model. With no --data, trains on scikit-learn's handwritten digits."""

    @property
    def uses_caches(self) -> bool:
        return self.cache != "off"

    @property
    def task_name(self) -> str:
        return self.task or DEFAULT_TASK

    @property
    def is_update(self) -> bool:
        return self.recipe_epochs is not None

    @property
    def has_folds(self) -> bool:
        return bool(self.folds or self.fold_column)


@dataclass(frozen=True, kw_only=True)
class Resolved(TrainSettings):
    """What a run does: built once, from what was asked and from the task's and the engine's choices.

    Only the settings of every task are narrowed. Those of one task stay None in a run of another.
    """

    task: str = field()
    output: str = field()
    epochs: int = field()
    batch_size: int = field()
    grad_accum_steps: int = field()
    val_batch_size: int = field()
    lr: float = field()
    weight_decay: float = field()
    warmup_epochs: float = field()
    mixed_precision: Precision = field()
    workers: int = field()
    threads: int = field()


@dataclass(frozen=True, kw_only=True)
class Augmentation(AugmentSettings):
    """`scale` is set if and only if the crop is "resized", and `pad` if and only if it is "pad"."""

    crop: Literal["resized", "pad", "center"] = field()
    hflip: float = field()
    train_interpolation: Interpolation | Literal["random"] = field()
    re_noise: Literal["image", "table"] = field()
