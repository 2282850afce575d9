# Pre-activation ResNet-20 for 32 px images (He et al. 2016).
family: preact_resnet
blocks: 3
