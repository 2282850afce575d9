# Fine-tunes a pretrained model on your own classes. The rate, batch and image size follow from model and data.
# Source: this project.
# Published: nothing elsewhere.
# Reproduced by this project: yes; docs/performance.md has the accuracy and its command.
model: efficientnet_b0.ra_in1k
pretrained: true
epochs: 18
val_interval: 3
opt: adamw
weight_decay: 0.05
sched: cosine
clip_grad: 5
