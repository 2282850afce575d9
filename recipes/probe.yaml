# Fits a linear head to the frozen features of DINOv2, and trains nothing else.
# Source: this project.
# Published: nothing elsewhere.
# Reproduced by this project: yes; docs/performance.md has the scores and their command.
model: vit_small_patch14_dinov2.lvd142m
pretrained: true
head_fit: true
epochs: 0
