# ResNet-18 on ImageNet, as PyTorch's example trains it.
# Source: github.com/pytorch/examples, imagenet/main.py
# Published: the example states no accuracy. torchvision's ResNet-18 weights have top-1 69.76, top-5 89.08.
# Reproduced by this project: no.
model: torchvision/resnet18
epochs: 90
batch_size: 256
opt: momentum
momentum: 0.9
lr: 0.1
weight_decay: 1.0e-4
filter_bias_and_bn: false
sched: multistep
sched_on_updates: false
decay_milestones: [30, 60]
decay_rate: 0.1
warmup_epochs: 0
smoothing: 0
img_size: 224
crop: resized
scale: [0.08, 1.0]
hflip: 0.5
train_interpolation: bilinear
crop_pct: 0.875
