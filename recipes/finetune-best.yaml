# Fits a head to DINOv2, then fine-tunes with layer decay.
# Source: this project.
# Published: nothing elsewhere.
# Reproduced by this project: yes; docs/performance.md has the scores and their command.
model: vit_small_patch14_dinov2.lvd142m
pretrained: true
epochs: 10
opt: adamw
weight_decay: 0.05
sched: cosine
clip_grad: 5
