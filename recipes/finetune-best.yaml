# Fine-tunes DINOv2 with layer decay, and averages its weights.
# Source: this project.
# Published: nothing elsewhere.
# Reproduced by this project: yes; docs/performance.md has the scores and their command.
model: vit_small_patch14_dinov2.lvd142m
pretrained: true
epochs: 15
val_interval: 5
opt: adamw
weight_decay: 0.05
sched: cosine
clip_grad: 5
model_ema: true
model_ema_decay: 0.97
