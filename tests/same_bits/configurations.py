"""The runs that are compared. Between them, they take every task, source, augmentation and schedule."""

from dataclasses import dataclass

# Every run keeps a checkpoint in the middle of its second epoch, with log sums that are not yet recorded.
HALFWAY_STEP = 5
COMMON = f"--checkpoint-steps {HALFWAY_STEP} --keep-checkpoints 0 --log-interval 3 --threads 1 --no-report"

_FOUR_UPDATES = "--max-samples 48 --batch-size 12 --epochs 2"
_EFFICIENTNET = f"--model test_efficientnet --img-size 32 --drop 0.2 --drop-path 0.1 {_FOUR_UPDATES}"
_RESNET = f"--model preact_resnet20 --model-kwargs blocks=1 --img-size 24 {_FOUR_UPDATES}"
_GROUNDING = """--task grounding --data {scenes}/refs.json --model-code {detector} --detector shapes --candidates 4
    --text-width 32 --attention-layers 1 --lr 5e-3 --max-samples 64 --batch-size 16 --epochs 2"""
_PHRASES = "{scenes}/refs.json --split val --model-code {detector}"
_PATCHES = f"--model test_resnet --img-size 32 {_FOUR_UPDATES} --data {{patches}}/train.csv"
_ON_PATCHES = "--data {patches}/val.csv --by part"


@dataclass(frozen=True)
class Configuration:
    flags: str
    processes: int = 1
    predicted: str = "{photos}/val/red"  # what `predict` is given
    evaluated: str = ""  # likewise `evaluate`, if it is run

    @property
    def output(self):
        return "predicted.json" if "--task grounding" in self.flags else "predicted.jsonl"


CONFIGURATIONS = {
    "folders-mixup-cutmix-average": Configuration(
        _EFFICIENTNET
        + """ --data {photos} --cache raw --crop resized --mixup 0.4 --cutmix 1 --mixup-prob 0.9 --color-jitter 0.4
        --hue 0.1 --reprob 0.7 --remode pixel --recount 3 --model-ema --mixed-precision no""",
    ),
    "digits-ricap-two-processes": Configuration(
        _RESNET
        + """ --data digits --max-samples 64 --batch-size 16 --ricap 0.3 --mixup-prob 0.8 --color-jitter 0.3 --hue 0.05
        --reprob 0.6 --remode rand --recount 2 --cutout 6 --grad-accum-steps 2 --opt sgd --sched onecycle
        --model-ema --mixed-precision no""",
        processes=2,
    ),
    "grounding-average": Configuration(
        _GROUNDING + " --model-ema --clip-grad 1 --mixed-precision no", predicted=_PHRASES
    ),
    "grounding-two-processes": Configuration(
        _GROUNDING + " --mask-same-image --grad-accum-steps 2 --workers 1 --sched linear",
        processes=2,
        predicted=_PHRASES,
    ),
    "digits-defaults": Configuration(f"--model efficientnet_b0 {_FOUR_UPDATES}"),
    "digits-recipe": Configuration(f"--config cifar10-fast --data digits {_FOUR_UPDATES}"),
    "folders-uncached-workers": Configuration(
        _EFFICIENTNET
        + """ --data {photos} --cache off --workers 2 --crop resized --train-interpolation random --vflip 0.3
        --aa rand-m7-mstd0.5 --reprob 0.8 --remode const --re-value 0.5 --recount 3 --sched step --decay-epochs 1"""
    ),
    "held-out-jpeg-cache-progressive": Configuration(
        _EFFICIENTNET
        + """ --data {photos}/train --val-fraction 0.2 --cache jpeg --cache-size 48 --crop resized --epochs 3
        --progressive-size 16 --cutmix 1 --mixup-off-epoch 2 --opt rmsproptf --sched exponential --decay-epochs 1"""
    ),
    "lists-dual-cutout": Configuration(
        _RESNET
        + """ --train-list {lists}/train.txt --train-root {photos} --val-list {lists}/val.txt --val-root {photos}
        --cache raw --crop pad --pad 3 --pad-mode reflect --cutout 8 --dual-cutout 0.1 --opt momentum
        --sched multistep --decay-milestones 1 --warmup-epochs 0.5 --warmup-mode scale --no-channels-last"""
    ),
    "table-grey-accumulation": Configuration(
        _RESNET
        + """ --data {lists}/labels.csv --image-root {photos} --cache off --in-chans 1 --crop center --mixup 0.8
        --grad-accum-steps 3 --bce-loss --class-weights balanced --clip-grad 1 --sched poly --decay-rate 2 --tta"""
    ),
    "parquet-transformer": Configuration(
        _FOUR_UPDATES
        + """ --model test_vit --img-size 32 --data {parquet} --cache jpeg --aa trivial --aug-repeats 2 --workers 1
        --layer-decay 0.8 --drop-path 0.1 --sched cyclic --decay-epochs 1 --mixed-precision bf16 --threads 2"""
    ),
    "folders-three-processes": Configuration(
        _EFFICIENTNET
        + """ --data {photos} --cache raw --ricap 1 --reprob 0.5 --recount 2 --model-ema --no-model-ema-warmup
        --model-ema-decay 0.9 --warmup-mode replace --warmup-epochs 0.5 --min-lr 1e-5 --mixed-precision no""",
        processes=3,
    ),
    "many-labels": Configuration(
        _PATCHES + " --task multilabel --label-column tags --loss asl --sampler balanced --cutmix 1",
        evaluated=_ON_PATCHES + " --label-column tags",
    ),
    "numbers": Configuration(
        _PATCHES + " --task regression --label-column light price --loss huber --mixup 0.2",
        evaluated=_ON_PATCHES + " --label-column light price",
    ),
    "folds": Configuration(_PATCHES + " --label-column kind --folds 2", evaluated=_ON_PATCHES + " --label-column kind"),
    "rare-class-head-fit": Configuration(
        "--model {body} --pretrained --data {lists}/rare.csv --image-root {photos} --batch-size 12 --epochs 2"
    ),
    "shards": Configuration(_RESNET + " --data {shards} --shard-block 2", evaluated="--data {shards}"),
    "teacher-unlabelled": Configuration(
        _RESNET + " --data {photos}/train --kd-model-name {teacher} --unlabelled {patches}/val --kd-temperature 2"
    ),
    "16-bit": Configuration(_RESNET + " --data {deep} --in-chans 1", predicted="{deep}", evaluated="--data {deep}"),
    "transformers": Configuration(
        _FOUR_UPDATES + " --config finetune-best --model {dinov2} --img-size 32 --data {photos}",
        evaluated="--data {photos}",
    ),
}
