# Pre-activation ResNet-20 on Fashion-MNIST. Give the folder of its four IDX files as --data.
# Source: github.com/hysts/pytorch_image_classification
# Published: 5.04% error at the last epoch, the median of three runs.
# Reproduced by this project: yes, with 4.88% error in one run; docs/performance.md has its command.
model: preact_resnet20
epochs: 200
batch_size: 128
opt: sgd  # Nesterov
momentum: 0.9
lr: 0.2
weight_decay: 1.0e-4
filter_bias_and_bn: false
sched: cosine
warmup_epochs: 0
smoothing: 0
in_chans: 1
img_size: 28
mean: [0.2860]
std: [0.3530]
crop: pad
pad: 4
hflip: 0.5
crop_pct: 1.0
