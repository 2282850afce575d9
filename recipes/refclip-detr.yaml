# RefCLIP on DETR's queries, which needs no manual download. Give --data and --image-root.
# Source: this project's variant of Jin et al., CVPR 2023.
# Published: nothing elsewhere.
# Reproduced by this project: on a tiny set only; docs/grounding.md has the figures.
task: grounding
detector: facebook/detr-resnet-50
img_size: 480
candidates: 17
text_width: 128
attention_layers: 1
mask_same_image: true
epochs: 40
batch_size: 64
mixed_precision: "no"
opt: adamw
lr: 1.0e-3
weight_decay: 0.05
clip_grad: 1
model_ema: true
