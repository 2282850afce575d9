# Fits a linear head to the frozen features of DINOv2, and trains nothing else. It needs the 'transformers' extra.
# Source: this project.
# Published: nothing elsewhere.
# Reproduced by this project: yes; docs/performance.md has the scores and their command.
model: hf-hub:facebook/dinov2-small
pretrained: true
head_fit: true
epochs: 0
