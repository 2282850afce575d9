# A good CIFAR-10 model in minutes on a CPU. Tuned on held-out training images.
# Source: this project, with ideas from github.com/KellerJordan/cifar10-airbench
# Published: nothing elsewhere.
# Reproduced by this project: yes; docs/performance.md has the accuracy, the time and their command.
model: fastnet_wide
epochs: 12
val_interval: 2
checkpoint_epochs: 2
batch_size: 128
opt: nmuon
momentum: 0.6
lr: 0.04
weight_decay_total: 220  # 0.24 on a fifth of CIFAR-10, and 0.047 on all of it
sched: linear
warmup_epochs: 0.3
smoothing: 0.2
img_size: 32
crop: pad
pad: 2
pad_mode: reflect
alternate_flip: true
tta: true
