# A sweep for W&B's agent. In the checkout: `wandb sweep examples/wandb_sweep.yaml`, then the `wandb agent` line it prints.
program: train.py
method: bayes
metric: {name: best/top1, goal: maximize}  # the served model's, which may be the average of the weights
parameters:
  model: {value: resnet18}
  data: {value: photos}
  epochs: {value: 10}
  lr: {distribution: log_uniform_values, min: 0.0001, max: 0.01}
  model_ema: {values: [true, false]}
  scale: {values: [[0.08, 1.0], [0.35, 1.0]]}
command: ["${env}", "${interpreter}", "${program}", "${args}"]
