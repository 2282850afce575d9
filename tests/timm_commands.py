"""The settings of timm's training guide and of "ResNet strikes back" (Wightman et al.), and its script's flags."""

_RMSPROP = "--sched step --decay-epochs 2.4 --opt rmsproptf --opt-eps .001 --warmup-lr 1e-6 --weight-decay 1e-5 "
_RMSPROP += "--drop-path 0.2 --aa rand-m9-mstd0.5 --remode pixel --amp"
_EMA = f"{_RMSPROP} --model-ema --model-ema-decay 0.9999"
_450 = "--epochs 450 -j 8"
_STRIKES = "--model resnet50 -b 512 --opt lamb --sched cosine --warmup-epochs 5 --bce-loss --bce-target-thresh 0.2 "
_STRIKES += "--cutmix 1.0 --amp --lr 5e-3 --aa rand-m7-mstd0.5-inc1 --crop-pct 0.95"

# By name: the number of processes, and the flags but for the data.
COMMANDS = {
    "seresnet34": (
        4,
        "--model seresnet34 --sched cosine --epochs 150 --warmup-epochs 5 --lr 0.4 --reprob 0.5 --remode pixel "
        "--batch-size 256 --amp -j 4",
    ),
    "b2": (2, f"--model efficientnet_b2 -b 128 {_EMA} {_450} --decay-rate .97 --drop 0.3 --reprob 0.2 --lr .016"),
    "mixnet": (
        2,
        f"--model mixnet_xl -b 128 {_EMA} {_450} --decay-rate .969 --drop 0.3 --reprob 0.3 --lr .016 --dist-bn reduce",
    ),
    "seresnext": (
        2,
        "--model seresnext26t_32x4d --lr 0.1 --warmup-epochs 5 --epochs 160 --weight-decay 1e-4 --sched cosine "
        "--reprob 0.4 --remode pixel -b 112",
    ),
    "b0": (2, f"--model efficientnet_b0 -b 384 {_EMA} {_450} --decay-rate .97 --drop 0.2 --reprob 0.2 --lr .048"),
    "jsd": (
        2,
        "-b 64 --model resnet50 --sched cosine --epochs 200 --lr 0.05 --amp --remode pixel --reprob 0.6 --aug-splits 3 "
        "--aa rand-m9-mstd0.5-inc1 --resplit --split-bn --loss jsd --dist-bn reduce",
    ),
    "es": (8, f"--model efficientnet_es -b 128 {_RMSPROP} {_450} --decay-rate .97 --drop 0.2 --reprob 0.2 --lr .064"),
    "mobilenet": (
        2,
        f"--model mobilenetv3_large_100 -b 512 {_EMA} --epochs 600 -j 7 --decay-rate .973 --drop 0.2 --reprob 0.2 "
        "--lr .064 --lr-noise 0.42 0.9",
    ),
    "resnext": (
        8,
        "--model resnext50_32x4d --lr 0.6 --warmup-epochs 5 --epochs 240 --weight-decay 1e-4 --sched cosine "
        "--reprob 0.4 --recount 3 --remode pixel --aa rand-m7-mstd0.5-inc1 -b 192 -j 6 --amp --dist-bn reduce",
    ),
    "a1": (
        4,
        f"{_STRIKES} --epochs 600 --weight-decay 0.01 --smoothing 0.1 --drop-path 0.05 --aug-repeats 3 --mixup 0.2",
    ),
    "a2": (
        4,
        f"{_STRIKES} --epochs 300 --weight-decay 0.02 --smoothing 0 --drop-path 0.05 --aug-repeats 3 --mixup 0.1",
    ),
    "a3": (
        4,
        f"{_STRIKES} --epochs 100 --weight-decay 0.02 --smoothing 0 --mixup 0.1 --lr 8e-3 --img-size 160 "
        "--aa rand-m6-mstd0.5-inc1",
    ),
}

# Each flag of the script at timm's commit 0fcdb00, with a value that is not its default.
EVERY_FLAG = """
task multilabel; data-dir d; dataset tfds/x; train-split a; val-split b; train-num-samples 5; val-num-samples 5;
dataset-download; class-map m.txt; input-img-mode L; input-key i; target-key t; target-format multihot;
dataset-trust-remote-code; model resnet18; pretrained; pretrained-path w.pth; pretrained-cfg-overlay a=1;
initial-checkpoint w.pth; resume last.pth; no-resume-opt; num-classes 5; gp max; img-size 64; in-chans 1;
input-size 3 64 32; crop-pct 0.5; mean 0.5; std 0.5; interpolation nearest; batch-size 4; validation-batch-size 4;
channels-last; fuser te; grad-accum-steps 2; grad-checkpointing; fast-norm; model-kwargs a=1; head-init-scale 0.1;
head-init-bias 1; torchcompile-mode max-autotune; torchscript; torchcompile; device cpu; amp; amp-dtype bfloat16;
model-dtype bfloat16; no-ddp-bb; synchronize-step; local_rank 1; device-modules m; opt adamw; opt-eps 0.1;
opt-betas 0.5 0.5; momentum 0.5; weight-decay 0.5; clip-grad 1; clip-mode agc; layer-decay 0.5;
layer-decay-min-scale 0.1; layer-decay-no-opt-scale 0.1; opt-kwargs a=1; sched rsqrt; sched-on-updates; lr 0.3;
lr-base 0.3; lr-base-size 64; lr-base-scale sqrt; lr-noise 0.5; lr-noise-pct 0.5; lr-noise-std 0.5; lr-cycle-mul 2;
lr-cycle-decay 0.3; lr-cycle-limit 2; lr-k-decay 2; lr-decay-fn exp; lr-stable-timescale 2; warmup-lr 0.001;
min-lr 0.001; epochs 9; epoch-repeats 2; start-epoch 1; stop-epoch 2; decay-milestones 3; decay-epochs 3;
warmup-epochs 1; warmup-prefix; cooldown-epochs 1; patience-epochs 1; decay-rate 0.5; no-aug; train-crop-mode rkrc;
scale 0.5 1; ratio 1 1; hflip 0.1; vflip 0.1; color-jitter 0.1; color-jitter-prob 0.5; grayscale-prob 0.5;
gaussian-blur-prob 0.5; aa v0; aug-repeats 2; aug-splits 2; loss poly; class-stats s.json; loss-pos-weight neg_pos;
loss-class-weight inv_freq; loss-weight-power 2; loss-weight-beta 0.5; loss-weight-max 2; bce-sum;
bce-target-thresh 0.2; asl-gamma-pos 2; asl-gamma-neg 2; asl-clip 0.1; asl-reduction sum; poly-epsilon 1; poly-gamma 1;
poly-alpha 1; twoway-tp 2; twoway-tn 2; db-neg-scale 1; db-init-bias 1; db-focal-gamma 1; bce-loss; jsd-loss;
bce-pos-weight 2; reprob 0.5; remode const; recount 2; resplit; mixup 1; cutmix 1; cutmix-minmax 0.2 0.8;
mixup-prob 0.5; mixup-switch-prob 0.1; mixup-mode elem; mixup-off-epoch 2; smoothing 0.2; train-interpolation bicubic;
drop 0.1; drop-connect 0.1; drop-path 0.1; drop-block 0.1; bn-momentum 0.5; bn-eps 0.1; sync-bn; dist-bn broadcast;
split-bn; model-ema; model-ema-force-cpu; model-ema-force-fp32; model-ema-decay 0.5; model-ema-warmup; seed 1;
worker-seeding part; log-interval 1; val-interval 2; recovery-interval 2; checkpoint-hist 1; save-epochs 1; workers 1;
persistent-workers; no-persistent-workers; save-images; pin-mem; no-prefetcher; output o; experiment e;
eval-metric top5; multilabel-threshold 0.3; tta 2; use-multi-epochs-loader; log-wandb; wandb-project p; wandb-tags t;
wandb-resume-id r; train-img-sizes 32 64; train-batch-sizes 4 2; train-size-probs 0.5 0.5;
train-size-schedule progressive; train-size-schedule-spread 1; train-size-random-mix 0.5; train-batches-per-epoch 2;
variable-batch-loss-scale sqrt; naflex-loader; naflex-train-seq-lens 4; naflex-max-seq-len 4; naflex-patch-sizes 4;
naflex-patch-size-probs 1; naflex-loss-scale sqrt; naflex-patchify-channels-first; kd-model-name resnet18;
kd-distill-type feature; kd-loss-type mse; distill-loss-weight 0.5; task-loss-weight 0.5; kd-temperature 2;
kd-student-feature-dim 2; kd-teacher-feature-dim 2; kd-token-distill-type hard
"""
