# TF-NAS's retraining on ImageNet. Give the architecture too: --model path/to/model.config
# Source: Hu, Wu and He, ECCV 2020; github.com/AberHu/TF-NAS
# Published: top-1 76.87, top-5 93.11, with the authors' TF-NAS-A config. The default below is not that network.
# Reproduced by this project: no.
model: tfnas_example
epochs: 250
batch_size: 512
opt: momentum
momentum: 0.9
lr: 0.2
weight_decay: 1.0e-5
filter_bias_and_bn: false
clip_grad: 5
sched: cosine
sched_on_updates: false
warmup_epochs: 5
warmup_mode: scale
smoothing: 0.1
drop: 0.2
drop_path: 0.2
img_size: 224
crop: resized
scale: [0.08, 1.0]
hflip: 0.5
color_jitter: [0.4, 0.4, 0.4]
hue: 0.2
train_interpolation: bilinear
interpolation: bilinear
crop_pct: 0.875
