# WRN-28-10 with dual cutout on CIFAR-10. Give --data torchvision:cifar10.
# Source: github.com/hysts/pytorch_image_classification
# Published: 2.87% error.
# Reproduced by this project: no.
model: wrn28_10
epochs: 200
batch_size: 128
opt: sgd  # Nesterov
momentum: 0.9
lr: 0.2
weight_decay: 5.0e-4
filter_bias_and_bn: false
sched: cosine
warmup_epochs: 0
cutout: 16
dual_cutout: 0.1
smoothing: 0
img_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
crop: pad
pad: 4
hflip: 0.5
crop_pct: 1.0
