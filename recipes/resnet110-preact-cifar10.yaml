# Pre-activation ResNet-110 on CIFAR-10. Give --data torchvision:cifar10.
# Source: github.com/hysts/pytorch_image_classification
# Published: 6.47% error.
# Reproduced by this project: no.
model: preact_resnet110
epochs: 160
batch_size: 128
opt: sgd  # Nesterov
momentum: 0.9
lr: 0.1
weight_decay: 1.0e-4
filter_bias_and_bn: false
sched: multistep
sched_on_updates: false
decay_milestones: [80, 120]
decay_rate: 0.1
warmup_epochs: 0
smoothing: 0
img_size: 32
mean: [0.4914, 0.4822, 0.4465]
std: [0.2470, 0.2435, 0.2616]
crop: pad
pad: 4
hflip: 0.5
crop_pct: 1.0
