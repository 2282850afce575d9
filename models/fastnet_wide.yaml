# FastNet at the widths of cifar10-airbench: the network of the cifar10-fast recipe.
family: fastnet
widths: [64, 256, 256]
pool_size: 3
logit_scale: 0.04
