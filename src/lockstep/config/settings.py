"""The settings of a training run. `None` means: derived, printed at start-up and written to config.yaml."""

from dataclasses import dataclass
from typing import Literal, TypeVar

T = TypeVar("T")
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]

# What a run did before each of these settings existed. A stored run that lacks one continues with this value.
WHEN_NOT_STORED = {"find_unused_parameters": True, "re_noise": "image"}


def chosen(value: T | None) -> T:
    """A setting that has been derived by now."""
    assert value is not None
    return value


@dataclass
class RunSettings:
    """The run"""

    config: str | None = None
    """A recipe: a name in recipes/, or a YAML file with these flags as keys. Flags beat the recipe."""
    task: Literal["classification", "grounding"] = "classification"
    """What is learned."""
    output: str | None = None
    """The run folder. Default: runs/TIME-MODEL."""
    resume: str | None = None
    """'auto' continues the run in --output, or starts it. Or a checkpoint's path."""
    seed: int = 42
    """Decides the initial weights, the order of samples, augmentation and dropout."""
    epochs: int | None = None
    """Default: 10 when fine-tuning, 20 on the digits, else 100."""
    batch_size: int | None = None
    """Samples per update, over all processes and accumulation steps. Default: from the data, model and GPU."""
    grad_accum_steps: int | Literal["auto"] = 1
    """Splits each batch into this many passes, to save memory. 'auto' takes the fewest that should fit."""
    val_batch_size: int | None = None
    """Validation images per pass on each process."""
    val_interval: int = 1
    """Validate every N epochs, and after the last."""
    early_stop: int = 0
    """Stop after this many validations without a better score. 0 never stops."""
    max_time: str | None = None
    """Save and exit with code 75 before this much time has passed: seconds, 90m, 4h or HH:MM:SS."""


@dataclass
class ModelSettings:
    """Classifier"""

    model: str = "efficientnet_b0"
    """A timm name, hf-hub:REPO, torchvision/NAME, a name in models/, a model folder, or a TF-NAS file."""
    pretrained: bool = False
    """Start from the model's published weights."""
    initial_checkpoint: str | None = None
    """Start from the weights in a safetensors or torch file, or a run or model folder."""
    model_kwargs: tuple[str, ...] = ()
    """Extra arguments of the model, as KEY=LITERAL."""
    num_classes: int | None = None
    """Default: the classes in the data."""
    in_chans: int = 3
    """1 for greyscale input, or 3."""
    drop: float | None = None
    """Dropout before the classifier. Default: the model's."""
    drop_path: float | None = None
    """Stochastic depth, also called drop-connect. Default: the model's."""
    img_size: int | None = None
    """Input side in pixels. Default: the model's; from scratch, no larger than the images need."""
    mean: tuple[float, ...] | None = None
    """Channel means, from 0 to 1. Default: the model's."""
    std: tuple[float, ...] | None = None
    """Channel deviations. Default: the model's."""
    crop_pct: float | None = None
    """The share of the short side that validation keeps. Default: the model's; 1 for small images."""
    interpolation: Interpolation | None = None
    """Validation's resize filter. Default: the model's."""
    tta: bool = False
    """Score with the mean logits of each image and its mirror image."""


@dataclass
class SourceSettings:
    """Data source"""

    data: str | None = None
    """Class folders, a list or table, Parquet or Arrow, hf:NAME, torchvision:NAME, s3://..., or 'digits'."""
    image_root: str | None = None
    """The folder that the paths in a list, table or annotation file start from. Default: the file's folder."""
    image_column: str | None = None
    """The column with the images or their paths. Default: detected."""
    label_column: str | None = None
    """The column with the labels. Default: detected."""
    cache_dir: str | None = None
    """For caches, downloads and staged data. Default: $LOCKSTEP_CACHE, or ~/.cache/lockstep."""
    endpoint_url: str | None = None
    """The address of an S3-compatible store, such as MinIO or Huawei OBS."""


@dataclass
class SplitSettings:
    """Splits and classes"""

    val_data: str | None = None
    """A separate source to validate on."""
    train_list: str | None = None
    """A file of 'path label' rows, in place of --data."""
    train_root: str | None = None
    """The folder that the paths in --train-list start from."""
    val_list: str | None = None
    """A file of 'path label' rows, in place of --val-data."""
    val_root: str | None = None
    """The folder that the paths in --val-list start from."""
    train_split: str | None = None
    """The split to train on. Default: train."""
    val_split: str | None = None
    """The split to validate on. Default: the first of val, valid, validation and test."""
    val_fraction: float | None = None
    """Validate on this seeded, stratified share of the training images. Default: 0.1 if there is no split."""
    class_map: str | None = None
    """A text file with one class name a line, in index order."""
    max_samples: int | None = None
    """Use at most this many images of each split, spread over the classes."""


@dataclass
class AugmentSettings:
    """Augmentation"""

    crop: Literal["resized", "pad", "center"] | None = None
    """Random resized crop, pad and crop, or none. Default: pad for images up to 64 px, else resized."""
    scale: tuple[float, float] | None = None
    """Range of a resized crop's share of the area. Default: 0.08 1 for 100 epochs or more, else 0.35 1."""
    ratio: tuple[float, float] = (0.75, 4 / 3)
    """Range of a resized crop's aspect ratio."""
    pad: int | None = None
    """Largest shift of pad and crop, in pixels. Default: an eighth of the image size."""
    pad_mode: Literal["zeros", "reflect"] = "zeros"
    """What fills the padding."""
    hflip: float | None = None
    """Chance of a left-right flip. Default: 0.5; 0 on the digits and MNIST."""
    vflip: float = 0.0
    """Chance of an upside-down flip."""
    alternate_flip: bool = False
    """Flip each image left-right in every other epoch, in place of at random."""
    train_interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos", "random"] | None = None
    """Training's resize filter. Default: bilinear; validation's for small images."""
    color_jitter: tuple[float, ...] = ()
    """Brightness, contrast and saturation jitter: one number for all, or three."""
    hue: float = 0.0
    """Hue jitter, up to 0.5."""
    aa: str | None = None
    """A policy: timm's rand-m9-mstd0.5, augmix-m5-w3, original, originalr, v0, v0r or 3a; or trivial."""
    reprob: float = 0.0
    """Chance of random erasing."""
    remode: Literal["pixel", "rand", "const"] = "pixel"
    """Erase with noise, one random colour, or --re-value."""
    recount: int = 1
    """Most erased regions in one image."""
    re_scale: tuple[float, float] = (0.02, 1 / 3)
    """Range of the erased share of the area."""
    re_ratio: tuple[float, float] = (0.3, 1 / 0.3)
    """Range of an erased region's aspect ratio."""
    re_value: float = 0.0
    """The value, after normalizing, of --remode const."""
    re_noise: Literal["image", "table"] | None = None
    """Draw erasing's noise for each image, or take it from one table. Default: table on a GPU, else image."""
    cutout: int = 0
    """Side of a square that is set to zero after normalizing."""
    dual_cutout: float | None = None
    """Train on two cutouts of each image; the value weighs the squared difference of their logits."""
    mixup: float = 0.0
    """Mixup's alpha."""
    cutmix: float = 0.0
    """CutMix's alpha."""
    ricap: float = 0.0
    """RICAP's beta."""
    mixup_prob: float = 1.0
    """Chance that a group of four samples is mixed."""
    mixup_switch_prob: float = 0.5
    """Chance of CutMix, where mixup is on too."""
    mixup_off_epoch: int = 0
    """Stop mixing after this many epochs. 0 never stops."""
    aug_repeats: int = 1
    """Draw each chosen image this many times, augmented anew."""
    progressive_size: int | None = None
    """Start at this size and reach --img-size after three quarters of the epochs."""

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix or self.ricap)


@dataclass
class LossSettings:
    """Classification loss"""

    smoothing: float = 0.1
    """Label smoothing."""
    bce_loss: bool = False
    """Binary cross-entropy in place of cross-entropy."""
    class_weights: tuple[str, ...] = ()
    """'balanced', or one weight a class in index order."""
    aux_factor: float = 0.0
    """Build the model's auxiliary heads, and add their losses with this weight."""


@dataclass
class OptimizerSettings:
    """Optimizer"""

    opt: str = "adamw"
    """A timm optimizer. 'sgd' is Nesterov, 'momentum' is plain."""
    lr: float | None = None
    """Peak learning rate. Default: from the optimizer, model and batch size."""
    weight_decay: float | None = None
    """Default: 0.05 where the optimizer decouples it, else 1e-4."""
    momentum: float = 0.9
    """For the optimizers that have one."""
    opt_eps: float | None = None
    """Default: the optimizer's."""
    opt_betas: tuple[float, ...] | None = None
    """Default: the optimizer's."""
    opt_kwargs: tuple[str, ...] = ()
    """Extra arguments of the optimizer, as KEY=LITERAL."""
    filter_bias_and_bn: bool = True
    """Exempt biases and norms from weight decay."""
    layer_decay: float | None = None
    """Multiply the learning rate by this for each layer below the head."""
    freeze: tuple[str, ...] = ()
    """Patterns of parameters that are not trained, such as 'conv1.*' 'layer1.*'."""
    clip_grad: float | None = None
    """Largest gradient norm."""
    loss_scale: float | None = None
    """A static loss scale for fp16. Default: dynamic."""
    model_ema: bool = False
    """Keep and score an average of the weights too."""
    model_ema_decay: float = 0.9998
    """The average's decay per update."""
    model_ema_warmup: bool = True
    """Limit the decay at update t to (t + 1) / (t + 10)."""


@dataclass
class ScheduleSettings:
    """Learning-rate schedule"""

    sched: Literal["cosine", "constant", "linear", "poly", "step", "multistep", "exponential", "onecycle", "cyclic"] = (
        "cosine"
    )
    """The shape of the schedule."""
    sched_on_updates: bool = True
    """Change the rate at every update, and not only at every epoch."""
    warmup_epochs: float | None = None
    """Default: a tenth of the run, at most 5 epochs; three tenths for onecycle."""
    warmup_lr: float = 1e-6
    """Where the warm-up starts."""
    warmup_mode: Literal["before", "replace", "scale"] = "before"
    """The warm-up comes before the decay, replaces its start as in timm, or scales it as in TF-NAS."""
    min_lr: float = 0.0
    """The floor after the warm-up."""
    decay_epochs: float = 30.0
    """Epochs per decay of step and exponential; per half cycle of cyclic."""
    decay_milestones: tuple[float, ...] = ()
    """The epochs at which multistep decays."""
    decay_rate: float = 0.1
    """The factor of step, multistep and exponential; the power of poly."""


@dataclass
class HardwareSettings:
    """Speed"""

    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = "auto"
    """'auto' takes the launcher's bf16 or fp16, else the fastest safe choice."""
    workers: int | None = None
    """Loader processes for each training process. Default: from the cores and the device."""
    threads: int | None = None
    """Compute threads for each training process. Default: from the cores."""
    cache: Literal["auto", "off", "raw", "jpeg"] = "auto"
    """Keep training images in a memory-mapped file, decoded or as small JPEGs."""
    cache_size: int | None = None
    """The short side that cached images are shrunk to. Default: twice --img-size."""
    channels_last: bool = True
    """Keep convolutions in channels-last memory order."""
    compile: bool = False
    """Run the network through torch.compile; with CUDA graphs on one GPU, the loss too."""
    cuda_graphs: bool = False
    """Replay each forward and backward pass as a CUDA graph, so that a large GPU does not wait for the host."""
    find_unused_parameters: bool | None = None
    """Make DDP search each pass for unused parameters. Default: if the network has some, or is your own code."""
    sync_bn: bool = False
    """Share BatchNorm's batch statistics between GPUs."""
    deterministic: bool = False
    """Use deterministic GPU kernels and no autotuning, for bit-identical weights."""


@dataclass
class CheckpointSettings:
    """Checkpoints"""

    checkpoint_epochs: int = 1
    """Save every N epochs, and after the last."""
    checkpoint_steps: int = 0
    """Also save every N updates."""
    keep_checkpoints: int = 2
    """How many checkpoints to keep. 0 keeps all."""
    keep_policy: Literal["latest", "best"] = "latest"
    """Keep the latest ones, or the best-scoring ones and the newest."""
    upload_to: str | None = None
    """Mirror the run to this URL, such as s3://bucket/run. --resume auto looks there too."""


@dataclass
class LoggingSettings:
    """Logging"""

    log_interval: int = 50
    """Updates between train records. Each epoch also ends with one."""
    log_with: tuple[Literal["wandb", "tensorboard"], ...] = ()
    """Trackers. Nothing leaves the machine unless asked."""
    log_images: bool = False
    """Send grids of training and validation images to the trackers."""
    log_histograms: bool = False
    """Send parameter histograms to the trackers at each validation."""
    wandb_project: str = "lockstep"
    """The W&B project."""
    wandb_entity: str | None = None
    """The W&B user or team."""
    wandb_name: str | None = None
    """The W&B run's name. Default: the run folder's."""
    wandb_tags: tuple[str, ...] = ()
    """The W&B run's tags."""
    wandb_artifact: bool = False
    """Log best/ as a W&B model artifact."""
    note: str | None = None
    """Free text, kept with the settings."""
    report: bool = True
    """Write report.html at the end."""


@dataclass
class GroundingSettings:
    """Grounding"""

    detector: str | None = None
    """The frozen detector: a YOLOv3 weights file, or a DETR's Hub name or folder."""
    word_vectors: str | None = None
    """Frozen word vectors in GloVe's text format. Default: learn the embeddings."""
    max_tokens: int = 15
    """Phrases are cut to this many words."""
    candidates: int = 17
    """The most confident detections that a phrase chooses from."""
    text_width: int = 512
    """Width of the text encoder and of the space that phrases and candidates share."""
    attention_layers: int = 3
    """Self-attention layers of the text encoder."""
    mask_same_image: bool = False
    """Leave out negatives that show the phrase's own photo."""
    detector_cache_gb: float = 64.0
    """Disk budget for the detector's outputs. Photos past it are recomputed."""


@dataclass
class CodeSettings:
    """Your own code"""

    model_code: str | None = None
    """A Python file to import, which registers a timm model or a detector. Never taken from a file."""


@dataclass
class TrainSettings(
    RunSettings,
    ModelSettings,
    SourceSettings,
    SplitSettings,
    AugmentSettings,
    LossSettings,
    OptimizerSettings,
    ScheduleSettings,
    HardwareSettings,
    CheckpointSettings,
    LoggingSettings,
    GroundingSettings,
    CodeSettings,
):
    """Train an image model. With no --data, trains on scikit-learn's handwritten digits."""
