# RefCLIP on ReferItGame. Give --data, --image-root, --detector yolov3_vg.pth and --word-vectors.
# Source: Jin et al., CVPR 2023; github.com/kingthreestones/RefCLIP
# Published: 39.58.
# Reproduced by this project: no.
task: grounding
epochs: 25
batch_size: 64
mixed_precision: "no"
opt: adam
opt_betas: [0.9, 0.98]
opt_eps: 1.0e-9
lr: 1.0e-4
weight_decay: 0
clip_grad: 0.15
sched: cosine
warmup_epochs: 3
warmup_lr: 1.0e-7
min_lr: 1.0e-6
model_ema: true
model_ema_decay: 0.9997
img_size: 416
max_tokens: 20
candidates: 34
attention_layers: 1
