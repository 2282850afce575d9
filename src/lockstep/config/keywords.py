"""The keywords of `lockstep.fit`, for editors. docs/generate_flags.py writes this file."""

# ruff: noqa: E501
# fmt: off

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class FitKeywords(TypedDict, total=False):
    config: str | PathLike[str] | None
    """A recipe: a name in recipes/, or a YAML file with these flags as keys. Flags beat the recipe."""
    task: str | None
    """classification, multilabel, regression or grounding. Default: classification, if the labels look like it."""
    output: str | PathLike[str] | None
    """The run folder. Default: runs/TIME-MODEL."""
    resume: str | PathLike[str] | None
    """'auto' continues the run in --output, or starts it. Or a checkpoint's path."""
    seed: int | None
    """Decides the initial weights, the order of samples, augmentation and dropout."""
    epochs: int | None
    """Default: 10 when fine-tuning, 20 on the digits, else 100. With --head-fit, 0 trains nothing more."""
    epoch_repeats: float | None
    """Go through the data this many times in an epoch, in a new order each time. 0 is once."""
    batch_size: int | None
    """Samples per update, over all processes and accumulation steps. Default: from the data, model and GPU."""
    grad_accum_steps: int | Literal["auto"] | None
    """Splits each batch into this many passes, to save memory. 'auto' takes the fewest that should fit."""
    val_batch_size: int | None
    """Validation images per pass on each process."""
    val_interval: int | None
    """Validate every N epochs, and after the last."""
    eval_metric: str | None
    """The validation score that best/, --early-stop and --keep-policy best follow. Default: by the labels."""
    early_stop: int | None
    """Stop after this many validations with no better score, nor a lower loss within its noise. 0 never stops."""
    max_time: str | float | None
    """Save and exit with code 75 before this much time has passed: seconds, 90m, 4h or HH:MM:SS."""
    recipe_epochs: int | None
    """In an update of an earlier run: the epochs of that run's recipe, of which an update takes a part."""
    dry_run: bool | None
    """Read the data, print the settings, try an update and a validation batch, and estimate the run. Write no run."""
    pretrained: bool | None
    """Start from the model's published weights."""
    initial_checkpoint: str | PathLike[str] | None
    """Start from a weights file, or a run or model folder. A run also gives its model, preprocessing and recipe."""
    head_fit: bool | None
    """First fit the head to frozen features. Default: in some fine-tunes of a new head, unless you give --lr."""
    head_depths: int | None
    """The depths whose features a probe's head takes. Default: 4 where the model has them. With 1, it loads in timm."""
    model_kwargs: str | Sequence[str] | Mapping[str, Any] | None
    """Extra arguments of the model, as KEY=LITERAL."""
    num_classes: int | None
    """Default: the classes in the data."""
    in_chans: int | None
    """1 for greyscale input, or 3. Images of many bands set it themselves."""
    drop: float | None
    """Dropout before the classifier. Default: the model's."""
    drop_path: float | None
    """Stochastic depth, also called drop-connect. Default: the model's."""
    drop_block: float | None
    """DropBlock's rate, for the timm models that have it, such as ResNets."""
    gp: str | None
    """A timm model's global pooling, such as avg, max, avgmax or token. Default: the model's."""
    bn_momentum: float | None
    """How far a batch moves BatchNorm's statistics. Default: the model's."""
    bn_eps: float | None
    """BatchNorm's epsilon, for timm's EfficientNets and their kin. Default: the model's."""
    split_bn: bool | None
    """Give each of --aug-splits its own BatchNorm. The saved model has the clean split's."""
    head_init_scale: float | None
    """Multiply the head's initial weights and bias by this. Default: 1; less when a small set is fine-tuned."""
    head_init_bias: float | None
    """The head's initial bias."""
    grad_checkpointing: bool | None
    """Recompute a timm model's activations in the backward pass, to save memory."""
    img_size: int | None
    """Input side in pixels. Default: the model's; from scratch, no larger than the images need."""
    input_size: Sequence[int] | None
    """Channels, height and width, in place of --in-chans and --img-size."""
    mean: float | Sequence[float] | None
    """Channel means, from 0 to 1. Default: the model's."""
    std: float | Sequence[float] | None
    """Channel deviations. Default: the model's."""
    crop_pct: float | None
    """The share of the short side that validation keeps. Default: the model's; 1 for small images, squash or border."""
    crop_mode: Literal["center", "squash", "border"] | None
    """Fit an image to the input by cutting off its ends, stretching it, or adding a border. Default: by the images."""
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] | None
    """Validation's resize filter. Default: the model's."""
    intensity_range: float | Sequence[float] | None
    """The values that become black and white in images of over 8 bits, or a pair a band. Default: from the images."""
    tta: bool | None
    """Score with the mean logits of each image and its mirror image."""
    image_root: str | PathLike[str] | None
    """The folder that the images of a list, table or annotation file lie under. Default: the file's folder."""
    image_column: str | None
    """The column with the images or their paths. Default: detected."""
    label_column: str | Sequence[str] | None
    """The column or columns with the labels, by header or by position from 1; or 'one-hot'. Default: detected."""
    label_separator: str | None
    """What stands between the labels in one cell, such as ';' or 'space'; or 'none'. Default: detected."""
    label_pattern: str | None
    """A regular expression whose group is the label in each file's name, such as '^([a-z]+)_' for cat_1.jpg."""
    label_values: str | None
    """What cells mean, as in 'unknown=-1,unsure absent=blank present=seen'."""
    group_column: str | None
    """The column whose rows stay on one side of holdouts and folds. Default: detected. 'none' joins no images."""
    fold_column: str | None
    """The column that assigns rows to folds, in place of --folds."""
    split_column: str | None
    """The column that assigns rows to splits, or 'none'. Default: detected."""
    split_table: str | PathLike[str] | None
    """A second table with each image's split, which shares a name or an id with --data."""
    exclude: str | None
    """Leave out the files and folders that match any of these globs, such as masks or '*_mask*'."""
    corrections: str | PathLike[str] | None
    """The file that the page of `check --labels --html` saves. It relabels or drops images as they are read."""
    class_depth: int | Sequence[int] | None
    """The depth of the folders that name the classes. Default: 1. With several, their names are joined."""
    first_label: int | None
    """Read numbers as places among the classes, counted from this. Labels that have no 0 may need it."""
    literal_labels: bool | None
    """Take each label as a class as it is written, even if it looks like a missing value, a number or another label."""
    bands: int | Sequence[int] | None
    """The bands or pages to use, counted from 1, such as 4 3 2. Default: all, or those of the model."""
    layout: Literal["classes", "splits", "table", "arrow", "shards"] | None
    """For a source with two readings: class folders, split folders, a table of labels, Parquet or Arrow, or shards."""
    max_unreadable: float | None
    """The share of the scored images that may be unreadable. 1 also accepts a class with no readable image."""
    cache_dir: str | PathLike[str] | None
    """For caches, downloads and staged data. Default: $LOCKSTEP_CACHE, or ~/.cache/lockstep."""
    shard_cache_gb: float | None
    """Disk budget for copies of remote shards. A larger set is streamed."""
    endpoint_url: str | None
    """The address of an S3-compatible store, such as MinIO or Huawei OBS."""
    train_list: str | PathLike[str] | None
    """A file of 'path label' rows, in place of --data; or of names alone, which choose among its images."""
    train_root: str | PathLike[str] | None
    """The folder that the paths in --train-list start from."""
    val_list: str | PathLike[str] | None
    """A file of 'path label' rows, in place of --val-data; or of names alone, which choose among those of --data."""
    val_root: str | PathLike[str] | None
    """The folder that the paths in --val-list start from."""
    train_split: str | None
    """The split to train on. Default: train."""
    val_split: str | None
    """The split to validate on. Default: the first of val, valid, validation and test."""
    val_fraction: float | None
    """Hold out this share of each class for validation. Default: 0.1 if there is no split. 0 trains on all."""
    refit: bool | None
    """Score a run on the holdout, in holdout/ of --output, and then train again on every image."""
    holdout: Literal["groups", "hash", "shuffle"] | None
    """How a stored run cut its holdout, so that its config.yaml repeats it. Without it, a run cuts by groups."""
    holdout_parts: str | None
    """Each image's side or fold, as a run cut them. It holds only for the same images and flags."""
    holdout_seed: int | None
    """Decides which images those are. Default: that of --initial-checkpoint's run, else --seed."""
    class_map: str | PathLike[str] | None
    """A file with one class name a line in index order, or with an id and a name a line."""
    max_samples: int | None
    """Use at most this many images of each split, spread over the classes."""
    folds: int | None
    """Cut the training images into this many folds, and train a run for each, in fold-0/ and so on of --output."""
    fold: int | None
    """Train only this fold, as one job of an array. The last job to finish writes the out-of-fold results."""
    sampler: Literal["shuffle", "balanced"] | None
    """Draw each image once an epoch, or each class equally often."""
    shard_block: int | None
    """Shuffle within blocks of this many shards, or with 0 over all. Default: 0, or as --shard-cache-gb allows."""
    aug: bool | None
    """--no-aug trains on centre crops, whatever the flags for crops, flips, colours, policies and erasing say."""
    crop: Literal["resized", "pad", "center"] | None
    """Random resized crop, pad and crop, or none. Default: pad for images up to 64 px, else resized."""
    scale: Sequence[float] | None
    """Range of a resized crop's share of the area. Default: 0.08 1 for large images and 100+ epochs, else 0.35 1."""
    ratio: Sequence[float] | None
    """Range of a resized crop's aspect ratio."""
    pad: int | None
    """Largest shift of pad and crop, in pixels. Default: an eighth of the size; a sixteenth up to 20 epochs."""
    pad_mode: Literal["zeros", "reflect"] | None
    """What fills the padding."""
    hflip: float | None
    """Chance of a left-right flip. Default: 0.5; 0 where a mirror changes the training images' labels."""
    vflip: float | None
    """Chance of an upside-down flip."""
    alternate_flip: bool | None
    """Flip each image left-right in every other epoch, in place of at random."""
    train_interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos", "random"] | None
    """Training's resize filter. Default: bilinear; validation's for small images."""
    color_jitter: float | Sequence[float] | None
    """Brightness, contrast and saturation jitter: one number for all, or three."""
    hue: float | None
    """Hue jitter, up to 0.5."""
    color_jitter_prob: float | None
    """Chance that an image gets those jitters."""
    grayscale_prob: float | None
    """Chance that an image is turned grey."""
    gaussian_blur_prob: float | None
    """Chance of a blur, with a deviation of 0.1 to 2 px."""
    aa: str | None
    """A policy: timm's rand-m9-mstd0.5, augmix-m5-w3, original, originalr, v0, v0r or 3a; or trivial."""
    reprob: float | None
    """Chance of random erasing."""
    remode: Literal["pixel", "rand", "const"] | None
    """Erase with noise, one random colour, or --re-value."""
    recount: int | None
    """Most erased regions in one image."""
    re_scale: Sequence[float] | None
    """Range of the erased share of the area."""
    re_ratio: Sequence[float] | None
    """Range of an erased region's aspect ratio."""
    re_value: float | None
    """The value, after normalizing, of --remode const."""
    re_noise: Literal["image", "table"] | None
    """Draw erasing's noise for each image, or take it from one table. Default: table on a GPU, else image."""
    aug_splits: int | None
    """Pass this many versions of each crop through the network: a clean one, and others with policies and colours."""
    resplit: bool | None
    """Erase nothing in the clean one of --aug-splits."""
    cutout: int | None
    """Side of a square that is set to zero after normalizing."""
    dual_cutout: float | None
    """Train on two cutouts of each image; the value weighs the squared difference of their logits."""
    mixup: float | None
    """Mixup's alpha."""
    cutmix: float | None
    """CutMix's alpha."""
    cutmix_minmax: Sequence[float] | None
    """Turn CutMix on, with each side of its box drawn from this range of shares, in place of by alpha."""
    ricap: float | None
    """RICAP's beta."""
    mixup_prob: float | None
    """Chance that a group of four samples is mixed."""
    mixup_switch_prob: float | None
    """Chance of CutMix, where mixup is on too."""
    mixup_off_epoch: int | None
    """Stop mixing after this many epochs. 0 never stops."""
    aug_repeats: int | None
    """Draw each chosen image this many times, augmented anew."""
    progressive_size: int | None
    """Start at this size and reach --img-size after three quarters of the epochs."""
    smoothing: float | None
    """Label smoothing. Default: 0.1; 0 in a short run from a fitted head, and for multilabel, where it aims at 0.5."""
    bce_loss: bool | None
    """Binary cross-entropy in place of cross-entropy."""
    bce_sum: bool | None
    """Sum binary cross-entropy over the classes. --no-bce-sum takes the mean, as timm does by default."""
    bce_target_thresh: float | None
    """For binary cross-entropy, turn smoothed or mixed targets above this into 1, and the others into 0."""
    jsd_loss: bool | None
    """Cross-entropy on the clean one of --aug-splits, and the Jensen-Shannon divergence between all of them."""
    class_weights: str | Sequence[str] | Sequence[float] | None
    """'balanced', or one weight a class in index order."""
    bce_pos_weight: str | Sequence[str] | float | Sequence[float] | None
    """For multilabel, the weight of the positives: 'balanced', one number, or one a label in index order."""
    asl_gamma_pos: float | None
    """How strongly --loss asl plays down easy positives."""
    asl_gamma_neg: float | None
    """How strongly --loss asl plays down easy negatives."""
    asl_clip: float | None
    """The probability below which --loss asl ignores a negative."""
    huber_delta: float | None
    """The error, in the targets' units, at which --loss huber turns linear. Default: each target's deviation."""
    aux_factor: float | None
    """Build the model's auxiliary heads, and add their losses with this weight."""
    kd_model_name: str | Sequence[str] | PathLike[str] | None
    """The teacher: a run, model or folds folder, several to average, or a pretrained model's name."""
    kd_temperature: float | None
    """Divides the logits of teacher and student before they are compared."""
    distill_loss_weight: float | None
    """The weight of the teacher's loss. Default: 1, or what --task-loss-weight leaves of 1."""
    task_loss_weight: float | None
    """The weight of the labels' loss beside a teacher. Default: 1."""
    unlabelled: str | PathLike[str] | None
    """More images to learn from. A teacher answers for them, or else the labels spread to them in the head fit."""
    keeps_scored_unlabelled: bool | None
    """Whether a stored run trains on the copies of validation images among those."""
    opt: str | None
    """A timm optimizer. 'sgd' is Nesterov, 'momentum' is plain."""
    lr: float | None
    """Peak learning rate. Default: from --lr-base, or else from the optimizer, model and batch size."""
    lr_base: float | None
    """The peak rate for a batch of --lr-base-size, which is scaled to --batch-size."""
    lr_base_size: int | None
    """The batch size that --lr-base is for."""
    lr_base_scale: Literal["linear", "sqrt"] | None
    """How --lr-base follows the batch size. Default: sqrt if the optimizer's name has 'ada' or 'lamb', else linear."""
    weight_decay: float | None
    """Default: from --weight-decay-total, or else 0.05 where the optimizer decouples it, and 1e-4 where not."""
    weight_decay_total: float | None
    """The weight decay times the run's updates. With it, a larger set or a longer run shrinks the weights no more."""
    momentum: float | None
    """For the optimizers that have one."""
    opt_eps: float | None
    """Default: the optimizer's."""
    opt_betas: float | Sequence[float] | None
    """Default: the optimizer's."""
    opt_kwargs: str | Sequence[str] | Mapping[str, Any] | None
    """Extra arguments of the optimizer, as KEY=LITERAL."""
    filter_bias_and_bn: bool | None
    """Exempt biases and norms from weight decay."""
    layer_decay: float | None
    """Multiply the learning rate by this for each layer below the head. Default: in some fine-tunes, by the depth."""
    layer_decay_no_opt_scale: float | None
    """Do not train the layers that --layer-decay leaves less than this share. Default: the lowest, for a small set."""
    freeze: str | Sequence[str] | None
    """Patterns of parameters that are not trained, such as 'conv1.*' 'layer1.*'; or 'backbone', all but the head."""
    freeze_bn: bool | None
    """Keep BatchNorm's statistics as they are. Default: when a small set fine-tunes from a fitted head."""
    head_lr_scale: float | None
    """Multiply the learning rate of the head by this. Default: 1, but a fine-tune may choose another."""
    clip_grad: float | None
    """The limit for gradients."""
    clip_mode: Literal["norm", "value", "agc"] | None
    """It limits their joint norm, each value, or each unit's norm as a share of its weights' (all but the head's)."""
    loss_scale: float | None
    """A static loss scale for fp16. Default: dynamic."""
    model_ema: bool | None
    """Keep and score an average of the weights too."""
    model_ema_decay: float | None
    """The average's decay per update."""
    model_ema_warmup: bool | None
    """Limit the decay at update t to (t + 1) / (t + 10)."""
    sched: Literal["cosine", "constant", "linear", "poly", "step", "multistep", "exponential", "onecycle", "cyclic", "tanh", "wsd", "plateau"] | None
    """The shape of the schedule."""
    sched_on_updates: bool | None
    """Change the rate at every update, and not only at every epoch."""
    warmup_epochs: float | None
    """Default: a tenth of the run, at most 5 epochs; three tenths for onecycle."""
    warmup_lr: float | None
    """Where the warm-up starts."""
    warmup_mode: Literal["before", "replace", "prefix", "scale"] | None
    """The warm-up precedes the decay, replaces its start (timm), adds to --epochs, or scales the decay (TF-NAS)."""
    min_lr: float | None
    """The floor after the warm-up."""
    decay_epochs: float | None
    """Epochs per decay of step and exponential; per half cycle of cyclic; of wsd's decay, or its share (0.2)."""
    decay_milestones: float | Sequence[float] | None
    """The epochs at which multistep decays."""
    decay_rate: float | None
    """The factor of step, multistep, exponential and plateau; the power of poly."""
    patience_epochs: int | None
    """plateau decays after more than this many validations without a better score."""
    lr_decay_fn: Literal["1-sqrt", "linear", "cosine", "power", "exp"] | None
    """The shape of wsd's decay."""
    lr_k_decay: float | None
    """cosine and poly go by the time to this power."""
    lr_cycle_limit: int | None
    """The cycles of cosine, tanh, poly or linear. --epochs is the first, and the others add to it."""
    lr_cycle_mul: float | None
    """Each cycle is this many times as long as the one before."""
    lr_cycle_decay: float | None
    """Each cycle peaks at this share of the one before."""
    cooldown_epochs: int | None
    """Add this many epochs at --min-lr to cosine, tanh, poly, linear or wsd."""
    lr_noise: float | Sequence[float] | None
    """Shake the rate from this share of --epochs on, or between two shares."""
    lr_noise_pct: float | None
    """The most that the noise moves the rate, as a share of it."""
    lr_noise_std: float | None
    """The noise's deviation before that limit."""
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] | None
    """'auto' takes the launcher's bf16 or fp16, else the fastest safe choice."""
    workers: int | None
    """Loader processes for each training process. Default: from the cores and the device."""
    threads: int | None
    """Compute threads for each training process. Default: from the cores."""
    cache: Literal["auto", "off", "raw", "jpeg"] | None
    """Keep training images in a memory-mapped file, decoded or as small JPEGs."""
    cache_size: int | None
    """The short side that cached images are shrunk to. Default: twice --img-size."""
    channels_last: bool | None
    """Keep convolutions in channels-last memory order."""
    fused_kernels: bool | None
    """On a CPU, run BatchNorm, activations, depthwise convolutions and squeeze-and-excite in Lockstep's own kernels."""
    compile: bool | None
    """Run the network through torch.compile, with the launcher's dynamo options, which also turn it on."""
    cuda_graphs: bool | None
    """Replay each forward and backward pass as a CUDA graph, so that a large GPU does not wait for the host."""
    find_unused_parameters: bool | None
    """Make DDP search each pass for unused parameters. Default: if the network has some, or is your own code."""
    sync_bn: bool | None
    """Share BatchNorm's batch statistics between GPUs."""
    deterministic: bool | None
    """Use deterministic GPU kernels and no autotuning, for bit-identical weights."""
    checkpoint_epochs: int | None
    """Save every N epochs, and after the last."""
    checkpoint_steps: int | None
    """Also save every N updates."""
    keep_checkpoints: int | None
    """How many checkpoints to keep. 0 keeps all. Default: two, and the last one alone when the run has finished."""
    keep_policy: Literal["latest", "best"] | None
    """Keep the latest ones, or the best-scoring ones and the newest."""
    upload_to: str | None
    """Mirror the run to this URL, such as s3://bucket/run. --resume auto looks there too."""
    log_interval: int | None
    """Updates between train records. Each epoch also ends with one."""
    log_with: Literal["wandb", "tensorboard"] | Sequence[Literal["wandb", "tensorboard"]] | None
    """Trackers. Nothing leaves the machine unless asked."""
    log_images: bool | None
    """Send grids of training and validation images to the trackers."""
    log_histograms: bool | None
    """Send parameter histograms to the trackers at each validation."""
    wandb_project: str | None
    """The W&B project."""
    wandb_entity: str | None
    """The W&B user or team."""
    wandb_name: str | None
    """The W&B run's name. Default: the run folder's."""
    wandb_group: str | None
    """The W&B run's group. Default: for folds and a sweep's trials, the name of their folder."""
    wandb_tags: str | Sequence[str] | None
    """The W&B run's tags."""
    wandb_artifact: bool | None
    """Log best/ as a W&B model artifact."""
    note: str | None
    """Free text, kept with the settings."""
    report: bool | None
    """Write report.html at the end."""
    detector: str | PathLike[str] | None
    """The frozen detector: a YOLOv3 weights file, or a DETR's Hub name or folder."""
    word_vectors: str | PathLike[str] | None
    """Frozen word vectors in GloVe's text format. Default: learn the embeddings."""
    max_tokens: int | None
    """Phrases are cut to this many words."""
    candidates: int | None
    """The most confident detections that a phrase chooses from."""
    text_width: int | None
    """Width of the text encoder and of the space that phrases and candidates share."""
    attention_layers: int | None
    """Self-attention layers of the text encoder."""
    mask_same_image: bool | None
    """Leave out negatives that show the phrase's own photo."""
    detector_cache_gb: float | None
    """Disk budget for the detector's outputs. Photos past it are recomputed."""
    model_code: str | PathLike[str] | None
    """A Python file to import, which registers a timm model or a detector. Never taken from a file."""
