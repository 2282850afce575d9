"""The settings of the commands that use a data set or a finished run."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lockstep.config.fields import (
    AMOUNT,
    ANY_FP32,
    CLASS_COUNTS,
    CROP_SHARES,
    DIVISOR,
    ONE_OR_MORE,
    SEEDS,
    SIDES,
    THREAD_COUNTS,
    WORKER_COUNTS,
    ZERO_TO_ONE,
    Mark,
    Range,
    flag,
)
from lockstep.config.settings import (
    CodeSettings,
    CropMode,
    GroundingSettings,
    Interpolation,
    SourceSettings,
    SplitSettings,
)

FEATURE_MODEL = "resnet18.a1_in1k"
JUDGING_MODEL = "vit_small_patch14_dinov2.lvd142m"  # of check --labels and pick
JUDGING_SIDE = 224


@dataclass(frozen=True, kw_only=True)
class InferenceSettings:
    """Model"""

    checkpoint: Annotated[str | None, Mark.PATH] = None
    """A run, model or folds folder, hf-hub:REPO or a W&B artifact; several to average. With --model, a weights file."""
    more_checkpoints: Annotated[tuple[str, ...], Mark.PATH, Mark.NO_FLAG] = ()
    """The values of --checkpoint after the first."""
    model: Annotated[str | None, Mark.NAME_OR_PATH] = None
    """A model by name, with --pretrained or a weights file as --checkpoint."""
    pretrained: bool = False
    """Use the published weights of --model."""
    num_classes: Annotated[int | None, CLASS_COUNTS] = None
    """The width of the head in a weights file. Default: the model's."""
    class_map: Annotated[str | None, Mark.PATH] = None
    """The names of the model's classes, one a line, in index order."""
    img_size: Annotated[int | None, SIDES] = None
    """Input side in pixels. Default: the model's."""
    input_size: Annotated[tuple[int, int, int] | None, SIDES] = None
    """Channels, height and width, in place of --img-size."""
    mean: Annotated[tuple[float, ...] | None, ZERO_TO_ONE] = None
    """Channel means, from 0 to 1. Default: the model's."""
    std: Annotated[tuple[float, ...] | None, DIVISOR] = None
    """Channel deviations. Default: the model's."""
    crop_pct: Annotated[float | None, CROP_SHARES] = None
    """The share of the short side that is kept. Default: the model's."""
    crop_mode: CropMode | None = None
    """Fit an image to the input by cutting off its ends, stretching it, or adding a border. Default: the model's."""
    interpolation: Interpolation | None = None
    """The resize filter. Default: the model's."""
    intensity_range: Annotated[tuple[float, float] | None, ANY_FP32, Mark.BOUNDS] = None
    """The values that become black and white in images of over 8 bits. Default: the model's."""
    tta: Literal["auto", "on", "off"] = "auto"
    """Average each image with its mirror image. 'auto' does as the run's validation did."""
    calibrated: bool | None = None
    """Divide a classifier's logits by its stored temperature. Default: yes, but evaluate scores as training did."""
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = "auto"
    """'auto' takes the launcher's bf16 or fp16, else fp32, in which training validates."""
    val_batch_size: Annotated[int | None, ONE_OR_MORE] = None
    """Images per pass on each process."""
    workers: Annotated[int | None, WORKER_COUNTS] = None
    """Loader processes for each process. Default: from the cores and the device."""
    threads: Annotated[int | None, THREAD_COUNTS] = None
    """Compute threads for each process. Default: from the cores."""
    fused_kernels: bool = True
    """On a CPU, use Lockstep's own kernels: to evaluate, and else for enough images to repay loading them."""
    detector_cache_gb: Annotated[float, AMOUNT] = GroundingSettings.detector_cache_gb
    """Grounding: disk budget for the detector's outputs, for each split. 0 stores none."""

    @property
    def is_calibrated(self) -> bool:
        return self.calibrated is not False

    @property
    def needs_head(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class ScoringSettings:
    """Scoring"""

    split: tuple[str, ...] = ()
    """The splits to score, or 'all' for a source with none. Default: the validation split."""
    max_samples: Annotated[int | None, ONE_OR_MORE] = None
    """Score at most this many images, spread over the classes."""
    by: tuple[str, ...] = ()
    """Also score each value of these columns of the table, such as a site or a device."""
    exif: bool = True
    """Turn photos upright by their EXIF tag. --no-exif scores a classifier as timm's validate.py does."""
    json: Annotated[str | None, Mark.WRITTEN] = None
    """Write the scores to this file."""
    predictions: Annotated[str | None, Mark.WRITTEN] = None
    """Write each image's prediction, and the table's other columns, to this .csv or .jsonl file."""
    probabilities: bool = False
    """Give --predictions a column for every class. A multilabel model's always has them."""


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(InferenceSettings, SourceSettings, ScoringSettings, CodeSettings):
    """Score a trained or pretrained model."""

    @property
    def is_calibrated(self) -> bool:
        return bool(self.calibrated)

    @property
    def keeps_every_column(self) -> bool:
        return bool(self.by or self.predictions or self.split_table)


@dataclass(frozen=True, kw_only=True)
class ComparisonSettings:
    """Comparison"""

    models: Annotated[tuple[str, ...], Mark.PATH, Mark.POSITIONAL] = ()
    """A and B: each a run, model or folds folder."""
    split: str | None = None
    """The split to score. Default: the validation split."""
    max_samples: Annotated[int | None, ONE_OR_MORE] = None
    """Score at most this many images, spread over the classes."""
    eval_metric: str | None = None
    """The score that decides. Default: top1, map, or mae; with several targets, r2."""
    json: Annotated[str | None, Mark.WRITTEN] = None
    """Write the result to this file."""
    html: Annotated[str | None, Mark.WRITTEN] = None
    """Write a page with the images that B fixed and broke to this file."""


@dataclass(frozen=True, kw_only=True)
class CompareSettings(ComparisonSettings, SourceSettings, CodeSettings):
    """Score two models on the images that neither trained on, and tell whether the second is better."""


@dataclass(frozen=True, kw_only=True)
class PredictionSettings:
    """Prediction"""

    paths: Annotated[tuple[str, ...], Mark.PATH, Mark.POSITIONAL] = ()
    """Images, folders or any data source. For grounding: a photo, or an annotation file."""
    split: tuple[str, ...] = ()
    """The splits to label. Default: all of them."""
    top_k: Annotated[int, ONE_OR_MORE] = 3
    """How many classes to give for each image."""
    probabilities: bool = False
    """Write a column for every class or label."""
    min_confidence: Annotated[float | None, ZERO_TO_ONE] = None
    """Leave the label empty where its probability is below this."""
    unknown: bool = False
    """Leave the answer empty for an image that is far from the training images in feature space."""
    explain: Annotated[str | None, Mark.LAUNCH_PATH] = None
    """Write a heat map of each image into this folder."""
    like: Annotated[str | None, Mark.PATH] = None
    """A sample submission. --output then has its ids, order and columns."""
    output: Annotated[str | None, Mark.WRITTEN] = None
    """Write a .csv or .jsonl file in place of the table. For an annotation file: the .json to write."""
    text: str | None = None
    """Grounding: the phrase to find in the photo."""
    draw: Annotated[str | None, Mark.WRITTEN] = None
    """Grounding: write the photo with its box to this image file."""


@dataclass(frozen=True, kw_only=True)
class PredictSettings(PredictionSettings, InferenceSettings, SourceSettings, CodeSettings):
    """Label images, or find the object that a phrase refers to."""

    @property
    def sources(self) -> tuple[str, ...]:
        """--data is one more path. With none, a sample submission's ids lead to the images, as any table's do."""
        given = (*self.paths, self.data) if self.data else self.paths
        return given or ((self.like,) if self.like else ())

    @property
    def review_flags(self) -> list[str]:
        """Those that were given, of the flags that add columns for a person to look at."""
        given = {"min_confidence": self.min_confidence is not None, "unknown": self.unknown, "explain": self.explain}
        return [flag(name) for name, value in given.items() if value]


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings:
    """Embedding"""

    paths: Annotated[tuple[str, ...], Mark.PATH, Mark.POSITIONAL] = ()
    """Images, folders or any data source."""
    split: tuple[str, ...] = ()
    """The splits to embed. Default: all of them."""
    output: Annotated[str | None, Mark.WRITTEN] = None
    """A .parquet file, or a .npy file, beside which NAME.paths.txt lists the images."""
    paths_file: Annotated[str | None, Mark.WRITTEN, Mark.NO_FLAG] = None
    """That list."""


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(EmbeddingSettings, InferenceSettings, SourceSettings, CodeSettings):
    """Write the features of images. With no --checkpoint, they are a pretrained --model's; by default resnet18's."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.paths, self.data) if self.data else self.paths

    @property
    def needs_head(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """Check"""

    task: str | None = None
    """As for training: classification, multilabel or regression."""
    seed: Annotated[int, SEEDS] = 42
    """The training run's seed, which decides --val-fraction and --max-samples."""
    json: Annotated[str | None, Mark.WRITTEN] = None
    """Write the findings, with every faulty file, to this file."""
    labels: bool = False
    """Also look for likely wrong labels, near-duplicates and outliers, with a model's frozen features."""
    model: Annotated[str | None, Mark.NAME_OR_PATH] = None
    """For --labels: the pretrained model, or the run, that gives the features. Default: DINOv2-small."""
    img_size: Annotated[int | None, SIDES] = None
    """For --labels: the input side in pixels. Default: the model's, and 224 for DINOv2."""
    html: Annotated[str | None, Mark.WRITTEN] = None
    """For --labels: write a page on which to keep, relabel or drop each suspect, and save --corrections."""


@dataclass(frozen=True, kw_only=True)
class CheckSettings(SourceSettings, SplitSettings, AuditSettings):
    """Look for faults in a data set. Exits with 1 if there are any."""


@dataclass(frozen=True, kw_only=True)
class PickingSettings:
    """Picking"""

    count: Annotated[int | None, Range(1, 10_000)] = None
    """How many images to choose."""
    output: Annotated[str | None, Mark.WRITTEN] = None
    """The .csv file to write, with an empty column for the labels."""
    html: Annotated[str | None, Mark.WRITTEN] = None
    """The contact sheet to write. Default: beside --output."""
    checkpoint: Annotated[str | None, Mark.PATH] = None
    """A run on the labels so far. Its features are used, and the picks are unlike the images that it has."""
    model: Annotated[str | None, Mark.NAME_OR_PATH] = None
    """The pretrained model that gives the features. Default: DINOv2-small."""
    img_size: Annotated[int | None, SIDES] = None
    """Its input side in pixels. Default: the model's, and 224 for DINOv2."""
    split: tuple[str, ...] = ()
    """The splits to choose from. Default: all of them."""
    max_samples: Annotated[int, ONE_OR_MORE] = 20_000
    """Choose among at most this many images, drawn at random."""
    seed: Annotated[int, SEEDS] = 42
    """Decides that draw, and where the clusters start."""


@dataclass(frozen=True, kw_only=True)
class PickSettings(PickingSettings, SourceSettings):
    """Choose the images that are best to label: the most typical one of each cluster of features."""


@dataclass(frozen=True, kw_only=True)
class ReportingSettings:
    """Report"""

    runs: Annotated[tuple[str, ...], Mark.PATH, Mark.POSITIONAL] = ()
    """Run folders, which are overlaid, or one folds folder."""
    output: Annotated[str | None, Mark.WRITTEN] = None
    """The file to write. Default: RUN/report.html for one run, ./report.html for several."""


@dataclass(frozen=True, kw_only=True)
class ReportSettings(ReportingSettings):
    """Write an HTML report on one run or several."""


@dataclass(frozen=True, kw_only=True)
class OnnxSettings:
    """Export"""

    checkpoint: Annotated[str | None, Mark.PATH] = None
    """A run folder (its best/) or a model folder; several, or a folds folder, to average."""
    more_checkpoints: Annotated[tuple[str, ...], Mark.PATH, Mark.NO_FLAG] = ()
    """The values of --checkpoint after the first."""
    output: Annotated[str | None, Mark.WRITTEN] = None
    """The file to write. Default: model.onnx in --checkpoint."""
    end_to_end: bool = False
    """Take one RGB image of any size as bytes, and give probabilities: the file holds all of the preprocessing."""
    int8: bool = False
    """Quantize on training images, and print the change in score, size and speed. Default --data: the run's."""
    val_data: Annotated[str | None, Mark.PATH] = None
    """For --int8: a separate source to score on."""
    calibrated: bool = True
    """Divide a classifier's logits by its stored temperature."""


@dataclass(frozen=True, kw_only=True)
class ExportSettings(OnnxSettings, SourceSettings, CodeSettings):
    """Write an image model as ONNX, checked against PyTorch."""


@dataclass(frozen=True, kw_only=True)
class UploadSettings:
    """Upload"""

    checkpoint: Annotated[str | None, Mark.PATH] = None
    """A run folder (its best/) or a model folder."""
    more_checkpoints: Annotated[tuple[str, ...], Mark.PATH, Mark.NO_FLAG] = ()
    """The values of --checkpoint after the first."""
    repo: str | None = None
    """The repository, as USER/NAME."""
    public: bool = False
    """Make a new repository public, or upload to one that is."""


@dataclass(frozen=True, kw_only=True)
class PushSettings(UploadSettings):
    """Upload a model and its card to the Hugging Face Hub, with no image, path or hash of its training data."""


@dataclass(frozen=True, kw_only=True)
class ListingSettings:
    """Listing"""

    patterns: Annotated[tuple[str, ...], Mark.POSITIONAL] = ()
    """Parts of names, which may hold * and ?. With any, each set of weights has a row."""


@dataclass(frozen=True, kw_only=True)
class ModelsSettings(ListingSettings):
    """List the names that --model takes, with the recommended ones first."""


@dataclass(frozen=True, kw_only=True)
class ConversionSettings:
    """Conversion"""

    files: Annotated[tuple[str, ...], Mark.PATH, Mark.POSITIONAL] = ()
    """timm's args.yaml. Its flags go after a lone --, and beat the file."""
    processes: Annotated[int | None, Range(1, 1_000_000)] = None
    """The number of processes that timm ran on. Default: 1."""
    output: Annotated[str | None, Mark.WRITTEN] = None
    """The recipe to write. Default: recipe.yaml."""
    allow_partial: bool = False
    """Write the recipe even if it lacks flags that change the result."""


@dataclass(frozen=True, kw_only=True)
class FromTimmSettings(ConversionSettings):
    """Write a recipe that trains as a command of timm's train.py does."""


@dataclass(frozen=True, kw_only=True)
class PackingSettings:
    """Packing"""

    output: Annotated[str | None, Mark.LAUNCH_PATH] = None
    """A new folder for the shards and their _info.json."""
    task: str | None = None
    """As for training: classification, multilabel or regression."""
    split: tuple[str, ...] = ()
    """The splits to pack. Default: all of them."""
    short_side: Annotated[int | None, SIDES] = None
    """Shrink larger images to this short side, as JPEG. Default: keep every file's bytes."""
    shard_mb: Annotated[float, Range(0.001, 1e9)] = 200.0
    """Begin a new shard at this size."""
    seed: Annotated[int, SEEDS] = 42
    """Decides the order."""


@dataclass(frozen=True, kw_only=True)
class PackSettings(PackingSettings, SourceSettings):
    """Write any source as shuffled WebDataset shards."""


@dataclass(frozen=True, kw_only=True)
class CleaningSettings:
    """Cache"""

    action: Annotated[tuple[str, ...], Mark.POSITIONAL] = ()
    """list, prune or clear."""
    days: Annotated[float | None, AMOUNT] = None
    """prune removes what has not been used for this long. Default: 30, unless --max-gb is given."""
    max_gb: Annotated[float | None, AMOUNT] = None
    """prune removes the least recently used, until the rest is no larger."""
    cache_dir: Annotated[str | None, Mark.PATH] = None
    """Default: $LOCKSTEP_CACHE, or ~/.cache/lockstep."""


@dataclass(frozen=True, kw_only=True)
class CacheSettings(CleaningSettings):
    """List or remove caches. One that a running job uses is left alone."""


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """Search"""

    output: Annotated[str | None, Mark.LAUNCH_PATH] = None
    """The sweep's folder. The same command continues it, or adds a worker to it."""
    search: tuple[str, ...] = ()
    """Ranges, such as lr=1e-4:1e-2:log mixup=0:0.8 opt=adamw,sgd. Default: the rate, weight decay and smoothing."""
    trials: Annotated[int | None, ONE_OR_MORE] = None
    """How many in all. Default: 20, or as many as --max-time allows."""
    max_time: str | None = None
    """Save and stop before this much time has passed: seconds, 90m, 4h or HH:MM:SS."""
    prune: bool = True
    """Stop a trial that falls behind the median of the finished ones."""


@dataclass(frozen=True, kw_only=True)
class SweepSettings(SearchSettings):
    """Search for the best values of some flags. Any other flag is train's, and holds for every trial."""
