# EfficientNet-B0 on ImageNet, with RandAugment.
# Source: timm's training examples; github.com/huggingface/pytorch-image-models
# Published: top-1 77.7, top-5 95.3.
# Reproduced by this project: no.
model: efficientnet_b0
epochs: 450
batch_size: 768
opt: rmsproptf
opt_eps: 0.001
momentum: 0.9
lr: 0.048
weight_decay: 1.0e-5
sched: step
sched_on_updates: false
decay_epochs: 2.4
decay_rate: 0.97
warmup_epochs: 5
warmup_lr: 1.0e-6
warmup_mode: replace
smoothing: 0.1
drop: 0.2
drop_path: 0.2
model_ema: true
model_ema_decay: 0.9999
img_size: 224
crop: resized
scale: [0.08, 1.0]
hflip: 0.5
train_interpolation: random
aa: rand-m9-mstd0.5
reprob: 0.2
remode: pixel
crop_pct: 0.875
